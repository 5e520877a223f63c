import json
from unittest import mock

import pytest

from riffle8.tools.compile import Build

pytest.importorskip("triton")

HALF = ("--m", "1,100", "--shape", "256x256", "--dtype", "bf16")


def test_it_reports_instructions_registers_spills_and_lds(riffle8):
    status, out, _ = riffle8("compile", "--arch", "gfx942:sramecc+:xnack-", *HALF)
    report = json.loads(riffle8("compile", "--arch", "gfx942", *HALF, "--json")[1])
    large, small = report["kernels"]
    assert (status, report["arch"]) == (0, "gfx942")
    assert (large["kernel"], small["kernel"]) == ("cdna.linear_large_m", "cdna.linear_small_m")
    (mnemonic, count), *others = large["matrix_instructions"].items()
    assert (mnemonic, others) == ("v_mfma_f32_16x16x16_bf16", [])
    assert f"{count} x {mnemonic}" in out
    assert f"{large['registers']} registers, 0 bytes spilled, 16384 bytes of LDS" in out
    assert out.endswith("2 kernels for gfx942: 0 failed, 0 spill\n")


@pytest.mark.matrix
def test_it_builds_a_models_kernels_for_nvidia_too(riffle8):
    arguments = ("--arch", "sm_90", "--m", "16", "--shape", "256x256", "--dtype", "int8")
    status, out, _ = riffle8("compile", *arguments, "--json")
    built = {each["kernel"]: each for each in json.loads(out)["kernels"]}
    assert status == 0
    assert {"gpu.quantize", "gpu.add_rmsnorm_quantize", "gpu.rotary"} < set(built)
    assert all(
        "s32.s8.s8" in name for name in built["hopper.linear_small_m"]["matrix_instructions"]
    )
    assert all(0 < each["registers"] <= 255 for each in built.values())


def test_a_kernel_that_does_not_build_fails_the_command(riffle8):
    with mock.patch.object(Build, "compile", side_effect=RuntimeError("no such pass")):
        status, out, err = riffle8("compile", "--arch", "gfx950", *HALF)
    assert (status, out.splitlines()[-1]) == (1, "2 kernels for gfx950: 2 failed, 0 spill")
    assert "cdna.linear_small_m could not be built: RuntimeError: no such pass" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--arch", "mi300"), "unknown architecture 'mi300'"),
        (("--arch", "sm_900"), "cannot compile for sm_900"),
        (("--arch", "cpu"), "cpu is no GPU"),
        (("--arch", "gfx942", "--dtype", "fp4"), "--dtype takes"),
        (("--arch", "gfx942", "--backend", "hopper"), "needs an sm_90 GPU"),
        (("--arch", "gfx942", "--backend", "rocm"), "unknown backend 'rocm'"),
        (("--arch", "gfx90a", "--dtype", "bf16"), "no GPU kernel takes"),
    ],
)
def test_a_mistake_gets_one_line(riffle8, arguments, message):
    status, out, err = riffle8("compile", *arguments)
    assert (status, out, len(err.splitlines())) == (1, "", 1)
    assert message in err
