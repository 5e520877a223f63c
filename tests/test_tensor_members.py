"""No member of `torch.Tensor`, and no way around it, crashes on a PackedTensor or gives garbage."""

import contextlib
import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

import riffle8 as r8
from tests.support import assert_same_packed, packed_weight, relative_error, same_bits, tiny_model
from tests.test_tensor import each_mode

# Their results are rightly not those of a plain tensor.
NOT_COMPARED = {
    "identity": "__hash__ _cdata __dict__ __weakref__ __dir__ __doc__ __module__ "
    "__annotations__ __sizeof__ __getstate__ __reduce__ __reduce_ex__ __subclasshook__ "
    "__repr__ __str__ __format__ type __torch_function__ __torch_dispatch__ _python_dispatch "
    "__init_subclass__ _version _use_count",
    "the codes' memory": "untyped_storage _typed_storage",
    "rounded, as the weight itself is": "module_load",
    "uninitialized": "new new_empty new_empty_strided",
}
ARGUMENTS = [
    lambda: (),
    lambda: (0,),
    lambda: (2,),
    lambda: (0.5,),
    lambda: (0, 1),
    lambda: (0, 1, 2),
    lambda: ((2, 8),),
    lambda: ((2, 2), (4, 1)),
    lambda: (torch.float64,),
    lambda: (torch.eye(4) + 1,),
    lambda: (torch.ones(2, 4, 4),),
    lambda: (torch.ones(4),),
    lambda: (torch.eye(4) > 0,),
    lambda: (torch.eye(4) > 0, 2.0),
    lambda: (torch.eye(4), torch.eye(4) + 1),
    lambda: (0, torch.tensor([1, 0])),
    lambda: (abs,),
    lambda: (torch.eye(4), max),
    lambda: (torch.eye(4), torch.eye(4), max),
]


def outcome(tensor, name, arguments):
    torch.default_generator.manual_seed(0)
    member = getattr(tensor, name)
    result = member(*arguments()) if callable(member) else member
    return list(result) if name == "__iter__" else result


def assert_same(actual, expected):
    if isinstance(expected, (tuple, list)):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif getattr(expected, "is_mkldnn", False):
        assert_same(actual.to_dense(), expected.to_dense())
    elif isinstance(expected, torch.Tensor) or hasattr(expected, "__array_interface__"):
        values = actual.dequantize(actual.dtype) if type(actual) is r8.PackedTensor else actual
        torch.testing.assert_close(values, expected, equal_nan=True, check_device=False)
    elif isinstance(expected, (bool, int, float, str, torch.dtype, torch.device, type(None))):
        assert actual == expected
    else:
        assert type(actual) is type(expected)


@each_mode
def test_each_member_gives_what_the_values_would_or_a_clear_refusal(mode):
    uncompared = " ".join(NOT_COMPARED.values()).split()
    original = r8.preshuffle(r8.quantize(torch.rand(4, 4), "int8").with_inputs(None), "hopper")
    values, faults, worked = original.dequantize(), [], set()
    with mode(), warnings.catch_warnings(action="ignore"):
        for name in sorted(set(dir(torch.Tensor)) - {"__init__", "__class__"}):
            for arguments in ARGUMENTS:
                plain = values.clone()
                try:
                    expected = outcome(plain, name, arguments)
                except Exception:
                    continue  # these arguments are not for this member
                if expected is NotImplemented:
                    continue
                w = copy.deepcopy(original)
                try:
                    actual = outcome(w, name, arguments)
                except Exception as error:
                    is_intact = torch.equal(w.dequantize(), values)
                    if not (is_intact and "PackedTensor" in str(error)):
                        faults.append(f"{name}{arguments()}: {error!r}")
                    continue
                worked.add(name)
                try:
                    assert relative_error(w.dequantize(), plain) < 0.01  # `copy_` rounds
                    if name not in uncompared and actual is not w:
                        assert_same(actual, expected)
                except Exception as error:
                    faults.append(f"{name}{arguments()}: {error}")
    assert not faults, "\n".join(faults)
    assert len(worked) > 350


@each_mode
@pytest.mark.parametrize("sign", ["+", "-", "*", "/", "//", "%", "**"])
def test_an_augmented_assignment_raises_instead_of_rebinding(mode, sign):
    with mode(), pytest.raises(TypeError, match=r"r8\.dequantize_model"):
        exec(f"v {sign}= 2", {"v": packed_weight(4, 8)})


@each_mode
@pytest.mark.parametrize(
    "read",
    [
        lambda w: w @ torch.ones(3, 8, 2),
        lambda w: w @ torch.ones(8),
        lambda w: torch.matmul(w, torch.ones(3, 8, 2)),
        lambda w: torch.einsum("nk,bk->bn", w, torch.ones(2, 8)),
        lambda w: torch.tensordot(w, torch.ones(8, 2), 1),
        lambda w: torch.kron(w, torch.ones(2, 2)),
        lambda w: torch.stack([w, w], -1),
        lambda w: torch.linalg.matrix_norm(w),
        lambda w: F.normalize(w),
        lambda w: F.cosine_similarity(torch.ones(2, 1, 8), w, -1),
    ],
)
def test_a_read_that_takes_views_on_its_way_sees_the_values(mode, read):
    w = packed_weight(4, 8).float()
    with mode():
        assert type(read(w)) is torch.Tensor
        assert torch.equal(read(w), read(w.dequantize()))


def test_a_model_moves_to_shared_memory():
    model, tokens = r8.quantize_model(tiny_model(), "int8"), torch.arange(2, 10)[None]
    with torch.no_grad():
        expected = model(tokens).logits
        weight = model.model.layers[0].mlp.up_proj.weight
        assert not weight.is_shared()
        model.share_memory()
        assert all(each.is_shared() for each in (weight, weight.packed, weight.scale))
        assert torch.equal(model(tokens).logits, expected)


def test_no_export_of_memory_reaches_the_null_storage():
    w = packed_weight(4, 8).float()
    with pytest.raises(TypeError, match="has no memory"):
        torch.from_dlpack(w)
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(w)
    raw = torch.empty(0, dtype=w.packed.dtype).set_(w.untyped_storage().share_memory_())
    assert same_bits(raw, w.packed.flatten())


@each_mode
@pytest.mark.parametrize("place", [(), (0, (4, 8), (8, 1))])
def test_a_plain_tensor_cannot_be_set_to_the_null_storage(mode, place):
    with mode(), pytest.raises(TypeError, match="cannot take a PackedTensor's memory"):
        torch.empty(0).set_(packed_weight(4, 8).float(), *place)


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_no_optimizer_steps_without_effect(options):
    weight = r8.Linear(packed_weight(4, 8).float()).weight
    weight.grad = torch.ones(4, 8)
    with pytest.raises(TypeError, match="would write to a PackedTensor"):
        torch.optim.Adam([weight], **options).step()


@each_mode
def test_a_plain_layer_refuses_packed_data_and_still_runs(mode):
    layer, x = nn.Linear(8, 4), torch.randn(2, 8)
    expected = layer(x)
    with mode(), pytest.raises(TypeError, match=r"nn\.Parameter\(packed"):
        layer.weight.data = r8.quantize(layer.weight)
    assert torch.equal(layer(x), expected)


@pytest.mark.parametrize(
    "ask",
    [
        lambda layer: layer.requires_grad_(),
        lambda layer: setattr(layer.weight, "requires_grad", True),
        lambda layer: nn.Parameter(layer.weight.detach()),
    ],
)
def test_asking_for_a_gradient_warns(ask):
    with warnings.catch_warnings(action="error"):
        layer = r8.Linear(packed_weight(4, 8)).requires_grad_(False).half()
    with pytest.warns(UserWarning, match="will not train"):
        ask(layer)


@pytest.mark.parametrize("rule", [r8.InputRule(), None])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_tangent_passes_through_a_layer(device, mode, rule):
    w = packed_weight(24, 128, device, "int8").float().with_inputs(rule)
    x, tangent = torch.randn(2, 5, 128, device=device)
    bias, bias_tangent = torch.randn(2, 24, device=device)
    layer, expected = r8.Linear(w, bias), tangent @ w.dequantize().T
    with mode():
        y, found = torch.func.jvp(layer, (x,), (tangent,))
        assert torch.equal(y, layer(x))
        torch.testing.assert_close(found, expected)
        with forward_ad.dual_level():
            duals = forward_ad.make_dual(x, tangent), forward_ad.make_dual(bias, bias_tangent)
            found = forward_ad.unpack_dual(F.linear(duals[0], w, duals[1])).tangent
        torch.testing.assert_close(found, expected + bias_tangent)


def test_the_other_transforms_pass_through_a_layer(device):
    w, x = packed_weight(24, 128, device, "int8").float(), torch.randn(3, 128, device=device)
    layer, values = r8.Linear(w), w.dequantize()
    torch.testing.assert_close(torch.func.vmap(layer)(x), layer(x))
    torch.testing.assert_close(torch.func.grad(lambda x: layer(x).sum())(x[0]), values.sum(0))
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(jacobian(layer)(x[0]), values)


@pytest.mark.parametrize("fuse", [False, True])
@torch.no_grad()
def test_a_model_gives_the_right_tangent_or_none(fuse):
    model = r8.quantize_model(
        tiny_model(attn_implementation="eager"), "int8-weight-only", fuse=fuse
    )
    x, tangent = torch.randn(2, 1, 5, 64)

    def tangent_of(model):
        with forward_ad.dual_level():
            result = model(inputs_embeds=forward_ad.make_dual(x, tangent))
            return forward_ad.unpack_dual(result.logits).tangent

    expected = tangent_of(r8.dequantize_model(copy.deepcopy(model)))
    with contextlib.suppress(NotImplementedError) if fuse else contextlib.nullcontext():
        assert relative_error(tangent_of(model), expected) < 1e-5


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("scheme", ["fp8", "int8-weight-only"])
def test_a_jit_trace_records_the_products(scheme):
    model = r8.quantize_model(nn.Sequential(nn.Linear(64, 32), nn.Linear(32, 8)), scheme)
    with torch.no_grad():
        traced, x = torch.jit.trace(model, torch.randn(2, 64)), torch.randn(5, 64)
        assert torch.equal(traced(x), model(x))


def test_experts_refuse_a_tangent():
    experts = r8.Experts(r8.quantize(torch.randn(2, 8, 4)), r8.quantize(torch.randn(2, 4, 4)))
    x, choices = torch.randn(3, 4), torch.zeros(3, 1, dtype=torch.int64)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        experts(forward_ad.make_dual(x, x), choices, torch.ones(3, 1))


class Uses(nn.Module):
    """A model that does something with its layer's weight before it calls the layer."""

    def __init__(self, use):
        super().__init__()
        self.layer, self.use = nn.Linear(8, 4), use

    def forward(self, x):
        with torch.no_grad():
            result = self.use(self.layer.weight)
        return self.layer(x), result


def halve(w):
    w.data /= 2


def zero_two_rows(w):
    first, second = w[0], w.data[1]
    first.zero_()
    second[:] = 0


@each_mode
@pytest.mark.parametrize(
    "use",
    [
        lambda w: w[1:3, :4] + 1,
        lambda w: w.view(2, 2, 8).transpose(0, 1).reshape(-1) + 1,
        lambda w: torch.cat(w.T.chunk(2)[::-1]),
        lambda w: w.unsqueeze(-1).tolist(),
        lambda w: w.mul_(4).sum(),
        lambda w: w.data.clamp_(-9, 9).sum(),
        lambda w: w.__setitem__(0, 1.0),
        lambda w: setattr(w, "data", w.renorm(2, 0, 0.1)),
        halve,
        zero_two_rows,
    ],
)
def test_a_forward_may_view_and_write_its_weights(mode, use):
    model, x = r8.quantize_model(Uses(use), "int8-weight-only"), torch.randn(3, 8)
    plain = Uses(use)
    plain.load_state_dict(model.state_dict())
    with mode(), warnings.catch_warnings(action="error"):
        torch.testing.assert_close(model(x), plain(x))
    assert type(model.layer.weight) is r8.PackedTensor
    torch.testing.assert_close(model.layer.weight.dequantize(), plain.layer.weight)


def test_a_write_that_8_bits_cannot_hold_warns():
    model = r8.quantize_model(Uses(lambda w: w.add_(1e-4)), "int8")
    with pytest.warns(UserWarning, match="less than 8 bits can hold"):
        model(torch.ones(8))


def test_a_view_that_leaves_the_forward_cannot_be_written():
    model = r8.quantize_model(Uses(lambda w: w[0]), "int8")
    before, (_, view) = model.layer.weight.clone(), model(torch.ones(8))
    assert type(copy.deepcopy(view)) is torch.Tensor
    with pytest.raises(TypeError, match="would write to"):
        view.zero_()
    assert_same_packed(model.layer.weight, before)


def test_from_codes_can_share_memory(device):
    source = r8.quantize(torch.randn(5, 200, device=device), "int8", (1, 64))
    codes, scale = torch.empty_like(source.codes), torch.empty_like(source.scale)
    q = r8.from_codes(codes, scale, (1, 64), dtype=torch.float32, copy=False)
    codes.copy_(source.codes)
    scale.copy_(source.scale)
    w = r8.preshuffle(r8.quantize(torch.randn(24, 200, device=device), "int8"))
    assert torch.equal(r8.linear(q, w), r8.linear(source, w))

    @torch.compile(fullgraph=True, backend="aot_eager")
    def product(codes, scale):
        return r8.linear(r8.from_codes(codes, scale, (1, 64), dtype=torch.float32, copy=False), w)

    assert torch.equal(product(codes, scale), r8.linear(source, w))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"codes": torch.zeros(64, 16, dtype=torch.int8).t()}, "contiguous codes"),
        ({"codes": torch.zeros(1025, dtype=torch.int8)[1:].view(16, 64)}, "multiple of 16 bytes"),
        ({"scale": torch.ones(16, dtype=torch.bfloat16)}, "contiguous float32"),
        ({"scale": torch.ones(16, 2)[:, 0]}, "contiguous float32"),
        ({"scale": torch.ones(15)}, r"of shape \(16, 1\)"),
        ({"scale": 1.0, "block": "tensor"}, "float32 tensor"),
        ({"layout": "mfma16"}, "plain layout"),
    ],
)
def test_from_codes_refuses_what_it_cannot_share(change, message):
    usual = {
        "codes": torch.zeros(16, 64, dtype=torch.int8),
        "scale": torch.ones(16),
        "block": "row",
    }
    with pytest.raises(ValueError, match=message):
        r8.from_codes(**usual | change, copy=False)
