import contextlib
import copy
import io
import pickle
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import riffle8 as r8
from riffle8 import hardware
from tests.support import (
    E4M3,
    E4M3_FNUZ,
    LAYOUTS,
    assert_same_packed,
    packed_weight,
    relative_error,
    same_bits,
)

MODES = [contextlib.nullcontext, torch.no_grad, torch.inference_mode]
each_mode = pytest.mark.parametrize("mode", MODES, ids=lambda mode: mode.__name__)
STATIC = r8.InputRule("tensor", scale=0.03, zero_point=-7, symmetric=False)


def saved_and_loaded(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=True, **options)


def test_it_has_the_shape_dtype_and_device_of_what_it_stands_for(device):
    x = torch.randn(130, 200, device=device, dtype=torch.float16)
    w = r8.preshuffle(r8.quantize(x, E4M3, (128, 128)), "hopper")
    assert (w.shape, w.dtype, w.device, w.layout) == (x.shape, x.dtype, x.device, torch.strided)
    assert (w.block, w.layout_name, w.inputs) == ((128, 128), "hopper", r8.InputRule())
    assert (w.codes.shape, w.packed.shape, w.scale.shape) == ((130, 200), (256, 256), (2, 2))
    assert "float8_e4m3fn" in repr(w)


@each_mode
@pytest.mark.parametrize("made_in", [contextlib.nullcontext, torch.inference_mode])
def test_torchs_products_run_linear(device, mode, made_in):
    with made_in():
        w = packed_weight(24, 128, device).float()
    x, bias = torch.randn(6, 128, device=device), torch.randn(24, device=device)
    batch = torch.randn(3, 2, 128, device=device).transpose(0, 1)
    with mode():
        plain, biased = r8.linear(x, w), r8.linear(x, w, bias)
        for y in (F.linear(x, w), x @ w.t(), x @ w.T, x @ w.mT, torch.mm(x, w.t()), x.mm(w.T)):
            assert same_bits(y, plain)
        for y in (F.linear(x, w, bias=bias), torch.addmm(bias, x, w.t())):
            assert same_bits(y, biased)
        assert same_bits(F.linear(batch, w, bias), r8.linear(batch, w, bias))
        assert same_bits(torch.matmul(batch, w.transpose(0, 1)), r8.linear(batch, w))
        assert same_bits(r8.quantize(x) @ w.t(), r8.linear(r8.quantize(x), w))
        scaled = torch.addmm(plain, x, w.t(), beta=2, alpha=0.5)
        torch.testing.assert_close(scaled, 2.5 * plain)
        with torch._C.DisableTorchFunctionSubclass():  # as calls from torch's own C++ arrive
            assert same_bits(F.linear(x, w, bias), biased)


def test_a_weight_stored_as_k_by_n_multiplies_too(device):
    x, values = torch.randn(6, 128, device=device), torch.randn(128, 24, device=device)
    w = r8.quantize(values, "int8", "column")
    assert same_bits(x @ w, r8.linear(x, r8.quantize(values.T, "int8", "row")))
    assert "each call copies" in r8.explain(x, w.t())


def test_the_transpose_is_a_free_view():
    w = packed_weight(130, 300, block=(128, 64), layout="mfma16")
    view = w.t()
    assert (view.shape, view.block, view.packed.data_ptr()) == (
        (300, 130),
        (64, 128),
        w.packed.data_ptr(),
    )
    assert torch.equal(view.scale, w.scale.T)
    assert same_bits(view.codes, w.codes.T)
    assert torch.equal(view.dequantize(), w.dequantize().T)
    assert_same_packed(view.t(), w)
    assert view.contiguous().is_contiguous()
    assert_same_packed(view.contiguous(), view)
    assert_same_packed(r8.preshuffle(view, "hopper"), view)


COPIES = {
    "clone": torch.clone,
    "to": lambda w: w.to(w.device, copy=True),
    "deepcopy": copy.deepcopy,
    "pickle": lambda w: pickle.loads(pickle.dumps(w)),
    "torch.save": saved_and_loaded,
}


@each_mode
@pytest.mark.parametrize("duplicate", COPIES.values(), ids=COPIES)
@pytest.mark.parametrize("layout", ["auto", "mfma32"])
def test_copies_keep_everything_and_share_nothing(device, mode, duplicate, layout):
    stored = packed_weight(40, 200, device, "int8", layout=layout).with_inputs(STATIC)
    for w in (stored, stored.t(), packed_weight(40, 200, device, block=(16, 64), layout=layout)):
        before = w.dequantize()
        with mode():
            twin = duplicate(w)
            assert_same_packed(twin, w)
            assert (twin.layout_name, twin.inputs, twin.dtype) == (w.layout_name, w.inputs, w.dtype)
            twin.copy_(torch.zeros(w.shape))
        assert torch.equal(w.dequantize(), before)


@pytest.mark.parametrize("name", ["deepcopy", "pickle", "torch.save"])
def test_a_parameter_stays_one(name):
    twin = COPIES[name](nn.Parameter(packed_weight(4, 8), requires_grad=False))
    assert isinstance(twin, nn.Parameter)
    assert isinstance(twin, r8.PackedTensor)
    assert not twin.requires_grad


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_is_stored_in_logical_order(layout):
    w = packed_weight(40, 200, layout=layout)
    _, (record,) = w.__reduce_ex__(2)
    assert torch.equal(record["codes"], w.codes.view(torch.uint8))


def test_a_pickle_of_format_1_opens():
    stored = torch.load(
        Path(__file__).parent / "fixtures" / "packed_tensors_v1.pt", weights_only=True
    )
    values = torch.arange(-12.0, 12.0).view(4, 6) / 4
    assert_same_packed(stored["fp8"], r8.quantize(values, E4M3, (2, 4)))
    assert_same_packed(stored["int8"].t(), r8.quantize(values, "int8"))
    assert (stored["fp8"].layout_name, stored["int8"].inputs) == ("mfma16", STATIC)
    assert torch.equal(stored["bf16"].dequantize(), values)


def test_a_pickle_from_a_later_release_is_refused():
    rebuild, (record,) = packed_weight(4, 8).__reduce_ex__(2)
    with pytest.raises(ValueError, match="upgrade riffle8"):
        rebuild(record | {"version": 99})


def test_an_auto_weight_is_packed_anew_where_it_is_loaded(monkeypatch):
    auto = packed_weight(40, 200).with_inputs(r8.InputRule(scale=0.25))
    pickles = pickle.dumps([auto, r8.preshuffle(auto, "mfma32")])
    mi300 = replace(r8.capabilities("gfx942"), layout="mfma16")
    monkeypatch.setattr("riffle8.ops.storage.capabilities_of", lambda device: mi300)
    moved, pinned = pickle.loads(pickles)
    assert (moved.layout_name, moved.codes.dtype, moved.inputs.scale) == ("mfma16", E4M3_FNUZ, 0.5)
    assert (pinned.layout_name, pinned.codes.dtype, pinned.inputs.scale) == ("mfma32", E4M3, 0.25)
    assert torch.equal(moved.dequantize(), auto.dequantize())


@pytest.mark.gpu
def test_an_auto_weight_is_packed_anew_where_it_is_moved():
    w, best = packed_weight(40, 200), hardware.capabilities().layout
    for moved in (w.cuda(), saved_and_loaded(w, map_location="cuda")):
        assert (moved.layout_name, moved.is_cuda) == (best, True)
        assert moved.cpu().layout_name == w.layout_name
        assert torch.equal(moved.cpu().dequantize(), w.dequantize())
    assert r8.preshuffle(w, "mfma16").cuda().layout_name == "mfma16"


@each_mode
def test_casting_changes_only_the_type_it_stands_for(mode):
    w = packed_weight(40, 200)
    with mode():
        for cast in (w.half(), w.to(torch.float16), w.to(torch.ones(1).half()), w.float().half()):
            assert (cast.dtype, cast.scale.dtype) == (torch.float16, torch.float32)
            assert_same_packed(cast, w)


@each_mode
@pytest.mark.parametrize("layout", ["auto", "mfma16"])
def test_copy_quantizes_and_reorders_in_place(device, mode, layout):
    w = packed_weight(40, 200, device, "int8", layout=layout)
    alias, address = w.with_inputs(STATIC), w.packed.data_ptr()
    x = torch.randn(5, 200, device=device)
    writes = [lambda v: w.copy_(v), lambda v: w.data.copy_(v), lambda v: w.t().copy_(v.T)]
    for write in writes:
        values = torch.randn(40, 200)
        with mode():
            write(values)
        fresh = r8.quantize(values.to(device), "int8")
        assert w.packed.data_ptr() == address
        assert_same_packed(w, fresh)
        assert relative_error(r8.linear(x, alias), r8.linear(x, fresh.with_inputs(STATIC))) < 1e-6


def test_copy_from_a_packed_tensor_keeps_its_codes_and_static_scale():
    codes = torch.randint(0, 100, (40, 200), dtype=torch.uint8).view(E4M3_FNUZ)
    source = r8.from_codes(codes, torch.rand(40) + 1, "row").with_inputs(r8.InputRule(scale=0.5))
    w = packed_weight(40, 200, layout="hopper").with_inputs(r8.InputRule(scale=1.0))
    w.copy_(source)
    assert torch.equal(w.dequantize(), source.dequantize())
    assert w.inputs.scale == 0.25


def test_a_failed_copy_leaves_the_values():
    w = packed_weight(40, 200)
    before = w.dequantize()
    with pytest.raises(RuntimeError, match="size"):
        w.copy_(torch.ones(200, 40))
    with pytest.raises(TypeError, match="scale is unknown"):
        w.copy_(w.codes)
    assert torch.equal(w.dequantize(), before)


def test_data_can_be_exchanged_for_another_packed_tensors():
    parameter, other = nn.Parameter(packed_weight(4, 8), False), packed_weight(6, 8, dtype="int8")
    parameter.data = other
    assert_same_packed(parameter, other)
    assert_same_packed(parameter.data, other)


@each_mode
@pytest.mark.parametrize(
    "misuse",
    [
        lambda w: w.add_(1),
        lambda w: w.zero_(),
        lambda w: w.data.mul_(2),
        lambda w: nn.init.normal_(w),
        lambda w: w.__setitem__(0, 1.0),
        lambda w: torch.add(torch.ones(4, 8), 1, out=w),
        lambda w: torch._foreach_mul_([w], 2),
        lambda w: setattr(w, "data", torch.ones(4, 8, dtype=w.dtype)),
        lambda w: w[1],
        lambda w: w[:, :4],
        lambda w: w.view(-1),
        lambda w: w.reshape(8, 4),
        lambda w: w.chunk(2),
        lambda w: w.unsqueeze(0),
    ],
)
def test_other_writes_and_views_raise(mode, misuse):
    w = packed_weight(4, 8)
    before = w.dequantize()
    with mode(), pytest.raises(TypeError, match=r"\.dequantize\(\)"):
        misuse(w)
    assert torch.equal(w.dequantize(), before)


@each_mode
def test_other_reads_see_the_values(mode):
    w = packed_weight(4, 8, layout="hopper").float()
    values = w.dequantize()
    reads = [
        lambda t: t + 1,
        lambda t: t.sum(1),
        lambda t: torch.cat([t, t]),
        lambda t: t @ torch.ones(8, 2),
        lambda t: t.t().abs(),
        lambda t: t.to(torch.int32),
        lambda t: torch.empty(4, 8).copy_(t),
        lambda t: F.embedding(torch.tensor([3, 0]), t),
        lambda t: torch.tensor(t.tolist()),
        lambda t: torch.from_numpy(t.numpy()),
    ]
    with mode():
        for read in reads:
            assert type(read(w)) is torch.Tensor
            assert torch.equal(read(w), read(values))


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_into_one_graph(device, dynamic):
    torch._dynamo.reset()
    w = packed_weight(24, 128, device, "int8").float()
    layer = r8.Linear(w.with_inputs(STATIC), torch.randn(24, device=device))

    def forward(x, weight):
        q = r8.quantize(x, "int8")
        y = layer(x) + F.linear(x, weight) + x @ weight.t() + r8.linear(q, weight)
        return y, r8.quantize(x, "fp8", (1, 64))

    compiled = torch.compile(forward, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for m in (5, 9):
        x = torch.randn(m, 128, device=device)
        (y, q), (expected_y, expected_q) = compiled(x, w), forward(x, w)
        assert same_bits(y, expected_y)
        assert_same_packed(q, expected_q)


def test_inductor_compiles_a_layer_and_its_gradient(device):
    torch._dynamo.reset()
    layer = r8.Linear(packed_weight(24, 128, device).float())
    x = torch.randn(5, 128, device=device, requires_grad=True)
    y = torch.compile(layer, fullgraph=True)(x)
    y.sum().backward()
    assert same_bits(y.detach(), layer(x.detach()))
    torch.testing.assert_close(x.grad, layer.weight.dequantize().sum(0).expand(5, 128))
