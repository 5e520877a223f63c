import json
from unittest import mock

import pytest

from riffle8.tools.compile import Build
from riffle8.tools.main_loop import main_loop_of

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


@pytest.mark.releases
def test_it_reports_a_turn_of_the_main_loop(riffle8):
    arguments = ("--arch", "gfx950", "--m", "4096", "--shape", "4096x4096", "--dtype", "bf16")
    (kernel,) = json.loads(riffle8("compile", *arguments, "--json")[1])["kernels"]
    loop, out = kernel["main_loop"], riffle8("compile", *arguments)[1]
    # Two steps of 64 elements, on a tile of 256 x 256, by eight waves.
    fetched, operations = 2 * 64 * (256 + 256) * 2, 2 * 64 * 256 * 256 * 2
    assert (loop["fetched_bytes"], loop["operations"]) == (fetched, operations)
    assert "in each wave: 128 matrix, 48 LDS, 16 memory, " in out
    assert f"fetch {fetched} bytes for {operations} operations, 0.00781 for each" in out


def test_the_main_loop_is_the_one_that_multiplies_with_all_of_its_blocks():
    code = """
.LBB0_1:                                ; =>This Inner Loop Header: Depth=1
    global_load_b128 v[0:3], v[4:5], off
    global_load_b128 v[0:3], v[4:5], off
    s_cbranch_scc1 .LBB0_1
.LBB0_2:                                ;   in Loop: Header=BB0_3 Depth=1
    global_load_d16_hi_u8 v0, v[4:5], off
    ds_load_b64 v[0:1], v2
.LBB0_3:                                ; =>This Inner Loop Header: Depth=1
    buffer_load_ushort v0, v1, s[0:3], 0 offen
    s_waitcnt vmcnt(0)
; %bb.4:                                ;   in Loop: Header=BB0_3 Depth=1
    global_load_lds_dwordx3 v[4:5], off
    v_wmma_i32_16x16x16_iu8 v[0:7], v[8:11], v[12:15], v[0:7]
    s_cbranch_scc1 .LBB0_2
; %bb.5:
    v_wmma_i32_16x16x16_iu8 v[0:7], v[8:11], v[12:15], v[0:7]
"""
    loop = main_loop_of(code, waves=4, lanes=32)
    counts = {"matrix": 1, "lds": 1, "memory": 3, "vector": 0, "wait": 1, "scalar": 1}
    assert (loop.instructions, loop.fetched_bytes) == (counts, 4 * 32 * (1 + 2 + 12))
    assert loop.operations == 4 * 2 * 16**3
    assert main_loop_of(code.rpartition(".LBB0_2")[2], 4, 32) is None


def test_a_load_counts_though_it_loops_over_the_lanes_addresses():
    code = """
.LBB0_1:                                ; =>This Loop Header: Depth=1
    v_mfma_f32_16x16x16_bf16 v[0:3], v[4:5], v[6:7], v[0:3]
.LBB0_2:                                ;   Parent Loop BB0_1 Depth=1
                                        ; =>  This Inner Loop Header: Depth=2
    v_readfirstlane_b32 s0, v8
    buffer_load_dwordx4 v[4:7], v9, s[0:3], 0 offen
    s_cbranch_execnz .LBB0_2
; %bb.3:                                ;   in Loop: Header=BB0_1 Depth=1
    s_cbranch_scc1 .LBB0_1
"""
    assert main_loop_of(code, waves=2, lanes=64).fetched_bytes == 2 * 64 * 16


def test_a_product_that_is_left_to_the_reference_is_named(riffle8):
    arguments = ("--m", "1", "--shape", "256x256", "--dtype", "fp8,bf16", "--block", "column")
    status, out, err = riffle8("compile", "--arch", "gfx942", "--weight-only", *arguments)
    assert (status, out.splitlines()[-1]) == (0, "1 kernels for gfx942: 0 failed, 0 spill")
    assert "no GPU kernel takes" in err
    assert "not gpu.linear: " in err


@pytest.mark.matrix
@pytest.mark.releases
@pytest.mark.parametrize("arch", ["sm_87", "sm_103", "sm_121", "gfx1153"])
def test_it_builds_for_the_listed_architectures_relatives(riffle8, arch):
    arguments = ("--m", "4096", "--shape", "4096x4096", "--dtype", "fp8", "--experts", "2")
    status, out, _ = riffle8("compile", "--arch", arch, *arguments)
    assert status == 0
    assert f"1 kernels for {arch}: 0 failed" in out


def test_it_builds_weight_only_products_over_experts(riffle8):
    arguments = ("--arch", "gfx942", "--m", "8", "--shape", "256x256", "--dtype", "int8")
    out = riffle8("compile", *arguments, "--weight-only", "--experts", "4", "--json")[1]
    (kernel,) = json.loads(out)["kernels"]
    assert kernel["kernel"] == "cdna.grouped_linear"
    assert list(kernel["matrix_instructions"]) == ["v_mfma_f32_16x16x16_bf16"]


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
        (("--arch", "gfx1199"), "cannot compile for gfx1199"),
        (("--arch", "gfx942", "--dtype", "fp32"), "weights of 8 or 16 bits, not float32"),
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
