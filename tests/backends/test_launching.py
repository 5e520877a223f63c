"""Streams, threads, graphs and very large tensors, on a GPU."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import riffle8 as r8
from riffle8.backends.gpu import cuda_launch
from riffle8.direct_calls import call_directly
from riffle8.models.merge import merge
from riffle8.offloading import parked
from riffle8.tools.profile import Workload, precompile, profile
from tests.support import (
    E4M3,
    E5M2,
    assert_product,
    exact_values,
    kernels,
    packed_weight,
    relative_error,
)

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


@pytest.mark.parametrize("k", [1536, 2048, 2560, 3072, 3584, 5120])
@pytest.mark.parametrize("dtype", ["fp8", "int8"])
def test_one_token_at_the_widths_of_real_models(dtype, k):
    """K is compiled in, so each gives another binary."""
    x, w = floats(1, k), packed_weight(k, k, "cuda", dtype)
    assert_product(r8.linear(x, w), r8.quantize(x, dtype), w)


VARIANTS = {
    "fp8": {},
    "from bf16": {"x_dtype": torch.bfloat16},
    "int8": {"w_dtype": torch.int8, "x_dtype": torch.int8, "zero_point": True},
    "blocks": {"w_block": (128, 128)},
    "fast, to fp8": {"x_dtype": E5M2, "fast_accum": True, "out_dtype": E4M3, "amax": True},
    "weight-only": {"x_dtype": torch.bfloat16, "weight_only": True, "w_block": (128, 128)},
    "weight-only, to fp8": {
        **{"x_dtype": torch.float16, "w_dtype": torch.int8, "weight_only": True},
        **{"out_dtype": E4M3, "amax": True},
    },
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("m", "n", "k"), [(3, 9001, 1160), (50, 1000, 4744), (700, 9008, 1160), (300, 301, 640)]
)
def test_every_configuration_is_right_and_writes_only_its_output(variant, m, n, k, monkeypatch):
    monkeypatch.setattr(precompile, "_spare_cores", lambda: 0)  # the other tests have them
    options = {"w_dtype": E4M3, "x_dtype": E4M3, "bias_dtype": torch.bfloat16} | VARIANTS[variant]
    device = torch.device("cuda", 0)
    (found,) = profile([Workload(m, n, k, **options)], device, with_peers=False, rounds=1)
    assert [(str(each.candidate), each.reason) for each in found.kernels if each.reason] == []
    assert found.untuned.name != "reference.linear"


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


@pytest.mark.parametrize(
    ("dtype", "block", "rotation", "rule"),
    [
        ("fp8", "row", None, r8.InputRule(amax_limit=2.0)),
        ("fp8", (128, 128), None, r8.InputRule()),
        ("int8", "row", 64, r8.InputRule()),
    ],
)
@torch.no_grad()
def test_a_layers_direct_call_gives_the_bits_of_the_general_one(dtype, block, rotation, rule):
    w = packed_weight(264, 512, "cuda", dtype, block, rotation=rotation).with_inputs(rule)
    layer = r8.Linear(w, floats(1, 264)[0])
    for x in (floats(9, 512), floats(300, 512).view(2, 150, 512)):
        assert torch.equal(call_directly(x, layer.weight, layer.bias), r8.linear(x, w, layer.bias))
    shifted, strided = floats(1, 9 * 512 + 1)[0, 1:].view(9, 512), floats(512, 9).T
    for x in (shifted, strided, floats(9, 512).double(), floats(0, 512), floats(1, 512)):
        assert torch.equal(layer(x), r8.linear(x, w, layer.bias))
    with pytest.raises(ValueError, match=r"x must have shape \[\.\.\., 512\]"):
        layer(floats(9, 256))
    with torch.enable_grad():
        assert layer(floats(9, 512).requires_grad_()).requires_grad


@on_hopper
@pytest.mark.parametrize("compiled", [False, True])
def test_an_ordinary_kernel_follows_whatever_writes_weights(compiled):
    """It is what makes them visible to a product that fetches them before it waits."""
    source, layers = r8.quantize(floats(256, 512)), [packed_weight(128, 512, "cuda") for _ in "ab"]
    w, waiting = r8.preshuffle(source), parked(r8.preshuffle(source), torch.device("cpu"))
    writers = [lambda: r8.preshuffle(source)]
    if compiled:
        writers = [torch.compile(each, fullgraph=True) for each in writers]
    else:
        writers += [lambda: w.copy_(source), w.clone, waiting.cuda, lambda: copy.deepcopy(w)]
        writers += [lambda: merge([r8.Linear(each) for each in layers])]
    for write in writers:
        write()
        with torch.profiler.profile() as trace:
            write()
        work = sorted(
            (each for each in trace.events() if each.device_type.name == "CUDA"),
            key=lambda each: each.time_range.start,
        )
        assert any("FillFunctor<unsigned char>" in each.name for each in work[1:][-3:])


@each_size
def test_a_launch_needs_no_earlier_gpu_work_in_its_thread(m):
    w, x = packed_weight(256, 512, "cuda"), floats(m, 512)
    expected = r8.linear(x, w)
    r8.linear(x, w)  # leaves memory in torch's cache, so that the thread asks CUDA for none
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(r8.linear, x, w).result(), expected)


@pytest.mark.skipif(r8.capabilities().arch != "sm_90", reason="needs the GPU's own build")
def test_tritons_launcher_takes_over_if_its_kernels_change(monkeypatch):
    k = 1424  # used by no other test
    w, x = packed_weight(256, k, "cuda"), r8.quantize(floats(4096, k))
    monkeypatch.setattr(cuda_launch, "parameter_sizes", lambda *_: None)
    with pytest.warns(UserWarning, match="its own launcher is used"):
        assert_product(r8.linear(x, w), x, w)
    assert kernels(x, w) == ["hopper.linear_large_m"]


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
