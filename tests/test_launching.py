"""Streams, threads, graphs and very large tensors, on a GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_product, exact_values, kernels, packed_weight, relative_error

import riffle8 as r8
from riffle8.backends import BACKENDS
from riffle8.backends.kernel import LinearOperands
from riffle8.ops import linear as linear_ops
from riffle8.problem import LinearProblem, QuantizeLinearProblem
from riffle8.tensor import storage_of

pytestmark = pytest.mark.gpu
each_size = pytest.mark.parametrize("m", [1, 16, 200])
on_hopper = pytest.mark.skipif(r8.capabilities().arch != "sm_90", reason="needs an sm_90 GPU")


def floats(m, k, device="cuda"):
    return torch.randn(m, k, device=device, dtype=torch.bfloat16)


@on_hopper
@pytest.mark.parametrize("dtype", ["fp8", "int8"])
def test_one_preshuffled_weight_serves_every_m(dtype):
    w = packed_weight(4096, 4096, "cuda", dtype)
    for m, names in [
        (1, ["hopper.quantize_linear_small_m"]),
        (16, ["gpu.quantize", "hopper.linear_small_m"]),
        (4096, ["gpu.quantize", "hopper.linear_large_m"]),
    ]:
        x = floats(m, 4096)
        assert kernels(x, w) == names
        assert_product(r8.linear(x, w), r8.quantize(x, dtype), w)


@pytest.mark.parametrize("dtype", ["fp8", "int8"])
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 9001, 1160), (13, 9001, 1160), (50, 9000, 1152), (700, 9000, 1160)]
)
def test_every_configuration_is_right_and_writes_only_its_output(dtype, m, n, k):
    w, x, bias = packed_weight(n, k, "cuda", dtype), floats(m, k), floats(1, n)[0]
    q, tried = r8.quantize(x, dtype), 0
    inputs = {QuantizeLinearProblem: (x, None, None), LinearProblem: (q.codes, q.scale, q.block)}
    for kind, (operand, scale, block) in inputs.items():
        problem = linear_ops.plan(
            operand, block, storage_of(w), bias, x.dtype, False
        ).multiply.problem
        backends = (each for each in BACKENDS.values() if each.runs_on(problem.hardware))
        for kernel in (kernel for backend in backends for kernel in backend.kernels):
            if not (kernel.solves is kind and isinstance(problem, kind)) or kernel.declines(
                problem
            ):
                continue
            for config in kernel.configs(problem):
                guarded = torch.full(
                    (m * n + 2 * 4096,), float("nan"), device="cuda", dtype=x.dtype
                )
                out = guarded[4096:-4096].view(m, n)
                launch = kernel.prepare(problem, config, x.device)
                launch(LinearOperands(operand, scale, None, w.packed, w.scale, None, bias, out))
                assert_product(out, q, w, bias)
                assert guarded.isnan().sum() == 2 * 4096, (kernel.name, config)
                tried += 1
    assert tried > 1


@each_size
def test_the_first_call_of_a_shape_may_come_during_capture(m):
    k = 1296 + 16 * m  # used by no other test
    w, x, graph = packed_weight(136, k, "cuda"), floats(m, k), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = r8.linear(x, w)
    x.normal_()
    graph.replay()
    assert_product(y, r8.quantize(x), w)


@each_size
def test_a_graph_captured_on_another_stream_sees_new_inputs_and_weights(m):
    w, x, graph = packed_weight(256, 512, "cuda"), floats(m, 512), torch.cuda.CUDAGraph()
    r8.linear(x, w)
    with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
        y = r8.linear(x, w)
    x.normal_()
    w.copy_(floats(256, 512))
    graph.replay()
    assert_product(y, r8.quantize(x), w)


@each_size
def test_a_chain_of_overlapping_launches_reads_what_came_before(m):
    """Dependent launch starts a kernel early. Under a graph nothing else holds it back."""
    sources = [packed_weight(2048, 2048, "cuda", "int8") for _ in range(2)]
    w, x = sources[0].clone(), floats(m, 2048)

    def chain(wait):
        y = x
        for step in range(12):
            if step % 3 == 0:
                w.copy_(sources[step // 3 % 2])
            wait()
            y = r8.linear(y, w)
        return y

    expected, graph = chain(torch.cuda.synchronize), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(y, expected)


@each_size
def test_threads_and_streams_share_nothing(m):
    w, inputs = packed_weight(256, 512, "cuda"), [floats(m, 512) for _ in range(4)]
    expected = [r8.linear(x, w) for x in inputs]
    torch.cuda.synchronize()

    def repeat(x, y):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(torch.equal(each, y) for each in [r8.linear(x, w) for _ in range(100)])

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(repeat, inputs, expected))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_size
def test_tensors_on_a_gpu_that_is_not_current(m):
    w, x = packed_weight(256, 512, "cuda:1"), floats(m, 512, "cuda:1")
    assert_product(r8.linear(x, w), r8.quantize(x), w)
    assert torch.cuda.current_device() == 0


@each_size
def test_no_call_synchronizes(m):
    values, x = floats(256, 512), floats(m, 512)
    torch.cuda.set_sync_debug_mode("error")
    try:
        w = r8.preshuffle(r8.quantize(values, "int8"))
        static = w.with_inputs(r8.InputRule(scale=0.04, zero_point=3))
        results = [r8.linear(x, w), r8.linear(x, static)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(relative_error(y, x.float() @ values.float().T) < 0.03 for y in results)


@pytest.mark.parametrize("layout", ["auto", "plain"])
def test_an_output_past_2_to_the_31_elements(layout):
    w, x = packed_weight(65536, 16, "cuda", layout=layout), floats(32769, 16)
    assert "reference.linear" not in kernels(x, w)
    assert_product(r8.linear(x, w)[-3:], r8.quantize(x[-3:]), w)


@each_size
def test_a_weight_past_2_to_the_31_bytes(m):
    codes = torch.zeros(2**17 + 128, 2**14, dtype=torch.int8, device="cuda")
    codes[-128:].random_(-128, 128)
    last = r8.from_codes(codes[-128:], 0.01, "tensor")
    w, x = (
        r8.preshuffle(r8.from_codes(codes, 0.01, "tensor")),
        r8.quantize(floats(m, 2**14), "int8"),
    )
    y = r8.linear(x, w, out_dtype=torch.float32)
    assert relative_error(y[:, -128:], exact_values(x) @ exact_values(last).T) < 1e-6


def test_a_ragged_last_tile_of_rows():
    """Under compute-sanitizer, this shows that no scale is read past the last row."""
    w, x = packed_weight(1536, 4096, "cuda"), r8.quantize(floats(8352, 4096))
    assert_product(r8.linear(x, w), x, w)
