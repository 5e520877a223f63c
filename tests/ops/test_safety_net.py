"""Where a GPU and a Triton have never been run together, a kernel that fails a trial gives way."""

import typing
from dataclasses import replace
from unittest import mock

import pytest
import torch

import riffle8 as r8
from riffle8.backends import BACKENDS
from riffle8.backends.kernel import UntunedKernel
from riffle8.compat.torch_internals import tree_leaves
from riffle8.hardware import capabilities_of
from riffle8.layouts import LAYOUTS
from riffle8.ops import safety_net
from riffle8.ops.choice import willing_kernels
from riffle8.ops.trial_calls import reference_for
from riffle8.problem import (
    GeluQuantizeProblem,
    LayerNormQuantizeProblem,
    Problem,
    PromptProblem,
    ScaleProblem,
)
from riffle8.tools.compile import layer_problems, surrounding_problems
from tests.support import CDNA, assert_product, assert_same_packed, forgetting_plans, kernels
from tests.support.amd_emulator import emulate

triton = pytest.importorskip("triton")

BF16, INT8, CPU = torch.bfloat16, torch.int8, torch.device("cpu")


@pytest.fixture(autouse=True)
def _no_verdicts():
    with mock.patch.multiple(safety_net, _passed=set(), _ruled_out={}), forgetting_plans():
        yield


@pytest.fixture
def untried():
    with emulate("gfx942", trials=True) as amd:
        yield amd


def quantized(rows):
    with r8.use_backend("reference"):
        return r8.quantize(torch.randn(rows, 128))


def miscompile(amd, kernel, right="_fp8_fp8", wrong="_fp8_bf8"):
    """By default, launches of kernels with this in their name read one operand as e5m2."""
    run = amd.run
    amd.run = lambda launch: run(
        replace(launch, assembly=launch.assembly.replace(right, wrong))
        if kernel in launch.name
        else launch
    )


def every_operation(hardware, m, dtype, block="row"):
    inputs, product, fused = layer_problems(
        hardware, (80, 256), m, dtype, block, LAYOUTS[hardware.layout]
    )
    yield from (product, fused, *surrounding_problems(product), ScaleProblem(inputs))
    yield replace(product, x_dtype=BF16, x_block=None, bias_dtype=BF16)
    if hardware.is_gpu:
        yield replace(product, out_dtype=dtype, returns_amax=True)
    yield replace(inputs, block=inputs.shape, masks_rows=True, amax_limit=True)
    yield replace(inputs, scaling="given", stochastic=True)
    if dtype == INT8:
        yield from (replace(each, zero_point=True) for each in (inputs, product))
    yield LayerNormQuantizeProblem(inputs, (*[BF16] * 5, None, None, BF16), carries_normalized=True)
    two_images = replace(inputs, shape=(2, m, 256), block=(1, *inputs.block))
    modulated = BF16, None, None, None, None, torch.float32, torch.float32, None
    yield LayerNormQuantizeProblem(two_images, modulated, False, modulated_rows=m)
    static = replace(inputs, scaling="static", block=inputs.shape)
    floats = replace(inputs, scaling="none")
    yield from (GeluQuantizeProblem(each, "gelu") for each in (inputs, static, floats))
    yield LayerNormQuantizeProblem(floats, modulated, carries_normalized=False)
    shapes = (2, 4, m, 64), (2, 2, m + 3, 64)
    yield PromptProblem(hardware, *shapes, (), BF16, torch.bool, BF16, 0.125, 30.0, False)


def assert_right_kernels_pass(problems, device):
    tried, backends = set(), [each for name, each in BACKENDS.items() if name != "reference"]
    for problem in problems:
        for kernel in willing_kernels(problem, backends, []):
            config = kernel.default_config(problem)
            assert safety_net.fault_of(kernel, problem, config, device) is None, kernel.name
            tried.add(kernel.name)
    return tried


class Spoiled(UntunedKernel):
    """The reference, but for one element of the last tensor that it writes."""

    def declines(self, problem):
        return None

    def prepare(self, problem, config, device):
        def run(*arguments):
            tensors = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
            before = [each.clone() for each in tensors]
            reference_for(problem)(*arguments)
            pairs = zip(tensors, before, strict=True)
            *_, last = (new for new, old in pairs if not torch.equal(new.double(), old.double()))
            element = last.view(-1)[-1:]
            by = last.double().abs().max() / 2 + 1
            element.copy_(element.double() - by * (1 if element.double() > 0 else -1))

        return run


def test_one_wrong_element_fails_the_trial_of_any_operation():
    problems = list(every_operation(r8.capabilities("gfx950"), 5, INT8))
    assert {type(each) for each in problems} == set(typing.get_args(Problem))
    for problem in problems:
        fault = safety_net.fault_of(Spoiled(), problem, None, CPU)
        assert "differs from the reference in 1 of" in fault, problem


@pytest.mark.parametrize("m", [1, 40, 5000])
@pytest.mark.parametrize("dtype", ["fp8", "int8"])
def test_this_machines_kernels_pass_their_trials(device, dtype, m):
    device = torch.empty(0, device=device).device
    hardware = capabilities_of(device)
    dtype = INT8 if dtype == "int8" else hardware.fp8 or torch.float8_e4m3fn
    assert assert_right_kernels_pass(every_operation(hardware, m, dtype), device)


@pytest.mark.sweep
@pytest.mark.parametrize("arch", CDNA)
def test_every_emulated_kernel_passes_its_trial(arch):
    with emulate(arch) as amd:
        problems = [
            *every_operation(amd.hardware, 3, INT8),
            *every_operation(amd.hardware, 70, amd.hardware.fp8, (128, 128)),
        ]
        tried = assert_right_kernels_pass(problems, CPU)
    offered = {each.name for name in ("cdna", "gpu") for each in BACKENDS[name].kernels}
    assert offered - tried <= {"gpu.linear_split_k"}  # K is short


def test_a_kernel_is_tried_once_and_with_the_binary_that_is_to_run(untried):
    x, w, state = quantized(5), r8.preshuffle(quantized(4096)), torch.get_rng_state()
    assert_product(r8.linear(x, w), x, w)
    trial, product = untried.launches
    assert trial.assembly == product.assembly
    assert trial.programs < product.programs
    assert torch.equal(torch.get_rng_state(), state)
    r8.linear(quantized(7), w)
    assert len(untried.launches) == 3


@pytest.mark.parametrize(
    ("faulty", "successor"), [("small_m", "cdna.linear_large_m"), ("linear", "reference.linear")]
)
def test_a_wrong_product_rules_out_its_kernel(untried, faulty, successor):
    miscompile(untried, faulty)
    x, w = quantized(5), r8.preshuffle(quantized(48))
    with pytest.warns(UserWarning, match="failed its trial on gfx942.*differs from the reference"):
        assert_product(r8.linear(x, w), x, w)
    assert kernels(quantized(40), w) == [successor]
    assert "not cdna.linear_small_m: failed its trial" in r8.explain(x, w)


def test_a_wrong_quantizer_leaves_the_products_in_place(untried):
    miscompile(untried, "quantize", "v_max", "v_min")
    x, w = torch.randn(5, 128), r8.preshuffle(quantized(48))
    with pytest.warns(UserWarning, match=r"gpu.quantize\w* failed its trial"):
        q = r8.quantize(x)
    with r8.use_backend("reference"):
        assert_same_packed(q, r8.quantize(x))
    assert kernels(x, w) == ["reference.quantize", "cdna.linear_small_m"]


def test_a_launch_that_raises_rules_out_its_kernel(untried):
    untried.run = mock.Mock(side_effect=RuntimeError("invalid device function"))
    x, w = quantized(5), r8.preshuffle(quantized(48))
    with pytest.warns(UserWarning, match="could not be built or launched.*invalid device"):
        assert kernels(x, w) == ["reference.linear"]


def test_a_trial_ignores_the_callers_modes(untried):
    x, w = quantized(5), r8.preshuffle(quantized(48))
    with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
        assert kernels(x, w) == ["cdna.linear_small_m"]
    assert len(untried.launches) == 1


@pytest.mark.parametrize(
    ("arch", "version", "is_tried"),
    [("sm_90", "3.6.0", False), ("sm_90", "3.60.0+git1a", True), ("sm_89", "3.6.0", True)],
)
def test_only_a_pairing_that_has_been_run_is_trusted(arch, version, is_tried, monkeypatch):
    monkeypatch.setattr(triton, "__version__", version)
    assert safety_net.needs_trial(r8.capabilities(arch)) == is_tried


@pytest.mark.gpu
def test_a_trial_runs_where_waiting_is_an_error_but_not_during_capture(monkeypatch):
    w = r8.preshuffle(r8.quantize(torch.randn(48, 128, device="cuda")))
    x = torch.randn(40, 128, device="cuda")
    expected = r8.linear(x, w)
    monkeypatch.setattr(safety_net, "needs_trial", lambda hardware: True)
    safety_net._passed.clear()
    with forgetting_plans(), torch.cuda.graph(torch.cuda.CUDAGraph()):
        r8.linear(x, w)
    assert not safety_net._passed
    torch.cuda.set_sync_debug_mode("error")
    try:
        y = r8.linear(x, w)
        assert torch.cuda.get_sync_debug_mode() == 2
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert safety_net._passed
    assert torch.equal(y, expected)
