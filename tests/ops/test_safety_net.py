"""A GPU that riffle8 has never run on is tried once, and a backend that fails there gives way."""

import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch

import riffle8 as r8
from riffle8 import backends
from riffle8.hardware import Capabilities
from riffle8.ops import safety_net
from tests.support import assert_product, kernels
from tests.support.amd_emulator import emulate

pytest.importorskip("triton")


@pytest.fixture
def untried():
    with (
        mock.patch.object(safety_net, "_tried", set()),
        mock.patch.object(backends, "_ruled_out", {}),
        emulate("gfx942") as amd,
    ):
        yield amd


def quantized(rows):
    with r8.use_backend("reference"):
        return r8.quantize(torch.randn(rows, 128))


def miscompile(amd, kernel):
    """Launches of kernels with this in their name read one operand as e5m2."""
    run = amd.run
    amd.run = lambda launch: run(
        replace(launch, assembly=launch.assembly.replace("_fp8_fp8", "_fp8_bf8"))
        if kernel in launch.name
        else launch
    )


def test_the_first_weight_of_a_format_is_the_only_one_to_cost_a_trial(untried):
    w, state = quantized(48), torch.get_rng_state()
    with warnings.catch_warnings(action="error"):
        r8.preshuffle(w)
    tried = {launch.name for launch in untried.launches}
    assert {"_linear_small_m_kernel", "_linear_large_m_kernel", "_linear_kernel"} <= tried
    assert torch.equal(torch.get_rng_state(), state)
    untried.launches.clear()
    assert kernels(quantized(5), r8.preshuffle(w)) == ["cdna.linear_small_m"]
    assert not untried.launches


@pytest.mark.parametrize(
    ("faulty", "successor"),
    [("small_m", "gpu.linear"), ("large_m", "gpu.linear"), ("linear", "reference.linear")],
)
def test_a_wrong_result_rules_out_its_backend(untried, faulty, successor):
    miscompile(untried, faulty)
    with pytest.warns(UserWarning, match="failed its trial on gfx942.*differs from the reference"):
        x, w = quantized(5), r8.preshuffle(quantized(48))
    assert kernels(x, w) == [successor]
    assert "not the cdna backend: failed its trial" in r8.explain(x, w)
    assert_product(r8.linear(x, w), x, w)


def test_a_compile_error_rules_out_its_backend(untried):
    broken = mock.patch.object(
        backends.BACKENDS["cdna"].kernels[1], "program", side_effect=RuntimeError("no such pass")
    )
    with broken, pytest.warns(UserWarning, match="could not be built.*no such pass"):
        x, w = quantized(5), r8.preshuffle(quantized(48))
    assert kernels(x, w) == ["gpu.linear"]
    assert r8.preshuffle(torch.ones(16, 64).half()).layout_name == "plain"
    with pytest.raises(ValueError, match="failed its trial"), r8.use_backend("cdna"):
        r8.linear(x, w)


@pytest.mark.parametrize("arch", ["sm_90", "cpu"])
def test_hardware_that_has_been_run_is_not_tried(arch):
    with emulate(arch), mock.patch.object(safety_net, "_first_fault") as trial:
        r8.preshuffle(quantized(48))
    trial.assert_not_called()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["fp8", "int8"])
def test_this_gpu_passes_the_trial_even_where_waiting_is_an_error(dtype, monkeypatch):
    w = r8.quantize(torch.randn(48, 128, device="cuda"), dtype)
    monkeypatch.setattr(Capabilities, "has_been_run", False)
    monkeypatch.setattr(safety_net, "_tried", set())
    monkeypatch.setattr(backends, "_ruled_out", {})
    torch.cuda.set_sync_debug_mode("error")
    try:
        r8.preshuffle(w)
        assert torch.cuda.get_sync_debug_mode() == 2
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (len(safety_net._tried), backends._ruled_out) == (1, {})
