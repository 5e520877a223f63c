"""Recognizing the parts of a decoder layer by what they compute, whatever their family.

Each function returns what the fused form needs to know, or raises NotFusableError.
"""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from riffle8.backends.reference.add_rmsnorm_quantize import rmsnorm
from riffle8.backends.reference.rotary import rotate
from riffle8.models.fusion.probe import (
    NotFusableError,
    Probe,
    Stub,
    agrees,
    is_hooked,
    own_forward,
    parameters_of,
    require,
    run,
)
from riffle8.models.sharded_layers import is_row_parallel
from riffle8.nn.linear import Linear
from riffle8.ops.add_rmsnorm_quantize import Norm
from riffle8.tensor import PackedTensor

CACHE_NAMES = ("cache", "past_key_values")  # transformers is moving from the second to the first
_BATCH, _TOKENS = 2, 3
_PROBE_ATTENTION = "riffle8_probe"

AttentionInterface.register(
    _PROBE_ATTENTION, lambda module, *args, **kwargs: module.config.probe(*args, **kwargs)
)


@dataclass(frozen=True)
class LayerForm:
    """`x += post(attention(norm(x)))`, then `x += post(mlp(norm(x)))`. A post may be missing."""

    attention_norm: nn.Module
    attention_post: nn.Module | None
    mlp_norm: nn.Module
    mlp_post: nn.Module | None
    defaults: dict[str, Any]  # of the arguments after the first, all of which go on to attention


@dataclass(frozen=True)
class MlpForm:
    """`down(activation(gate) * up)`, where gate and up are the projections' outputs in order."""

    projections: tuple[Linear, ...]
    activation: nn.Module
    down: Linear


@dataclass(frozen=True)
class AttentionForm:
    """Projections to q, k and v, norms of their heads, rotary embedding, the cache, attention."""

    projections: tuple[Linear, ...]
    output: Linear
    query_heads: int
    key_heads: int
    head_size: int
    head_norms: tuple[Norm, Norm] | None
    rotates_part: bool  # it takes angles that are narrower than a head
    cache_name: str
    cache_takes_kwargs: bool
    options: dict[str, Any]  # what it adds to the attention function's arguments
    eager_attention: Callable | None


def recognize_layer(layer: nn.Module) -> LayerForm:
    probe, calls = Probe(), list[Stub]()
    stubs = {
        name: Stub(probe.tensor(_BATCH, _TOKENS, 8), calls)
        for name, child in layer.named_children()
        if type(child) not in (nn.Dropout, nn.Identity)
    }
    attention, mlp = stubs["self_attn"], stubs["mlp"]
    attended, attention.answer = attention.answer, (attention.answer, None)
    _, *names = defaults = parameters_of(layer)
    x, arguments = probe.tensor(_BATCH, _TOKENS, 8), {name: object() for name in (*names, "other")}
    result = run(layer, stubs, lambda forward: forward(x, **arguments))

    has_posts = len(calls) == 6
    in_order = len(calls) in (4, 6) and calls[1] is attention and calls[3 + has_posts] is mlp
    require(in_order, "it does not run a norm, attention, a norm and the MLP in turn")
    args, received = attention.only_call()
    normed = args[0] if args else received.pop("hidden_states", None)
    require(len(args) <= 1 and received == arguments, "it does not pass its arguments to attention")

    first_norm, second_norm = calls[0], calls[2 + has_posts]
    expected = [(first_norm.only_input(), x), (normed, first_norm.answer)]
    expected.append((mlp.only_input(), second_norm.answer))
    mlp_result = mlp.answer
    if has_posts:
        expected += [(calls[2].only_input(), attended), (calls[5].only_input(), mlp_result)]
        attended, mlp_result = calls[2].answer, calls[5].answer
    expected += [(second_norm.only_input(), x + attended), (result, x + attended + mlp_result)]
    require(all(agrees(*pair) for pair in expected), "its residual stream is not a plain sum")

    real = {stub: layer.get_submodule(name) for name, stub in stubs.items()}
    return LayerForm(
        real[first_norm],
        real[calls[2]] if has_posts else None,
        real[second_norm],
        real[calls[5]] if has_posts else None,
        {name: defaults[name] for name in names if defaults[name] is not inspect.Parameter.empty},
    )


def recognize_norm(norm: nn.Module) -> Norm:
    require(not is_hooked(norm), "it has a hook")
    weight = norm._parameters.get("weight")
    eps = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
    if weight is None or weight.dim() != 1 or not isinstance(eps, float):
        raise NotFusableError("it is not an RMS norm")
    probe = Probe()
    gain, x = probe.tensor(len(weight)), probe.tensor(_BATCH, _TOKENS, len(weight)) + 0.5
    x[0] *= eps**0.5  # where eps counts
    result = run(norm, {}, lambda forward: forward(x), weight=gain)
    for offset in (0.0, 1.0):
        if agrees(result, rmsnorm(x, gain, eps, offset)):
            return Norm(weight, eps, offset)
    raise NotFusableError("it is not an RMS norm")


def is_silu(activation: nn.Module) -> bool:
    if is_hooked(activation):
        return False
    x = Probe().tensor(64)
    try:
        return type(activation) is nn.SiLU or agrees(run(activation, {}, lambda f: f(x)), F.silu(x))
    except NotFusableError:
        return False


def recognize_mlp(mlp: nn.Module) -> MlpForm:
    require(not is_hooked(mlp), "it has a hook")
    names = ("gate_up_proj",) if "gate_up_proj" in mlp._modules else ("gate_proj", "up_proj")
    *projections, down = (_projection(mlp, name) for name in (*names, "down_proj"))
    activation = next((name for name in ("act_fn", "activation_fn") if name in mlp._modules), "")
    require(activation, "its activation is not a module")

    probe, size = Probe(), down.in_features
    x, result = probe.tensor(_BATCH, _TOKENS, 8), probe.tensor(_BATCH, _TOKENS, 8)
    stubs = _projection_stubs(probe, names, projections)
    stubs |= {activation: Stub(probe.tensor(_BATCH, _TOKENS, size)), "down_proj": Stub(result)}
    require(sum(each.out_features for each in projections) == 2 * size, "it is not a gated MLP")
    actual = run(mlp, stubs, lambda forward: forward(x))

    gate, up = _joined(stubs, names).split(size, -1)
    expected = [(stubs[name].only_input(), x) for name in names]
    expected += [(stubs[activation].only_input(), gate), (actual, result)]
    expected.append((stubs["down_proj"].only_input(), stubs[activation].answer * up))
    require(all(agrees(*pair) for pair in expected), "it is not down(activation(gate) * up)")
    return MlpForm(tuple(projections), mlp.get_submodule(activation), down)


def recognize_attention(attention: Any) -> AttentionForm:
    require(not is_hooked(attention, counting_transformers=False), "it has a hook")
    names = ("qkv_proj",) if "qkv_proj" in attention._modules else ("q_proj", "k_proj", "v_proj")
    *projections, output = (_projection(attention, name) for name in (*names, "o_proj"))
    parameters = parameters_of(attention).keys()
    cache_name = next((name for name in CACHE_NAMES if name in parameters), "cache")
    usual = {"hidden_states", "position_embeddings", "attention_mask", cache_name}
    require(parameters == usual, f"it takes {', '.join(sorted(parameters ^ usual))} differently")
    size = getattr(attention, "head_dim", 0)
    key_width = (sum(each.out_features for each in projections) - output.in_features) // 2
    require(
        size > 0 and output.in_features % size == key_width % size == 0, "its heads differ in size"
    )

    head_norms = None
    if {"q_norm", "k_norm"} <= attention._modules.keys():
        head_norms = recognize_norm(attention.q_norm), recognize_norm(attention.k_norm)
        alike = head_norms[0][1:] == head_norms[1][1:]
        require(
            alike and len(head_norms[0].weight) == size, "its q and k norms are not for each head"
        )

    code = inspect.unwrap(own_forward(attention))
    form = AttentionForm(
        tuple(projections),
        output,
        output.in_features // size,
        key_width // size,
        size,
        head_norms,
        rotates_part=False,
        cache_name=cache_name,
        cache_takes_kwargs=False,
        options={},
        eager_attention=code.__globals__.get("eager_attention_forward"),
    )
    require("eager_attention_forward" in code.__code__.co_names, "it has an attention of its own")
    form = _probe_attention(attention, names, form, size)
    try:
        return _probe_attention(attention, names, form, size // 4 * 2)
    except NotFusableError:
        return form


def _probe_attention(
    attention: Any, names: tuple[str, ...], form: AttentionForm, rotary_size: int
) -> AttentionForm:
    """`form`, with what a run with angles of this width shows."""
    probe, size = Probe(), form.head_size
    x, result = probe.tensor(_BATCH, _TOKENS, 8), probe.tensor(_BATCH, _TOKENS, 8)
    cos, sin = (probe.tensor(_BATCH, _TOKENS, rotary_size) for _ in range(2))
    stubs = _projection_stubs(probe, names, form.projections) | {"o_proj": Stub(result)}
    counts = (form.query_heads, form.key_heads, form.key_heads)
    q, k, v = _joined(stubs, names).unflatten(-1, (-1, size)).split(counts, 2)
    children: dict[str, nn.Module] = dict(stubs)
    if form.head_norms:
        # Stand-ins that treat each head alike, so that it does not matter which axis comes first.
        children |= {"q_norm": _Smooth(probe.tensor(size)), "k_norm": _Smooth(probe.tensor(size))}
        q, k = children["q_norm"](q), children["k_norm"](k)

    cached = tuple(probe.tensor(_BATCH, form.key_heads, _TOKENS + 2, size) for _ in range(2))
    update, attended = Stub(cached), probe.tensor(_BATCH, _TOKENS, form.query_heads, size)
    function, mask, other = Stub((attended, None)), object(), object()
    config = copy.copy(attention.config)
    vars(config).update(_attn_implementation_internal=_PROBE_ATTENTION, probe=function)
    arguments = {"position_embeddings": (cos, sin), "attention_mask": mask, "other": other}
    arguments[form.cache_name] = SimpleNamespace(update=update)
    actual = run(attention, children, lambda forward: forward(x, **arguments), config=config)

    (*written, layer_index), extras = update.only_call()
    (*attends, given_mask), options = function.only_call()
    passes_on = given_mask is mask and options.pop("other", None) is other
    passes_on &= layer_index == attention.layer_idx and extras in ({}, {"kwargs": {"other": other}})
    are_numbers = all(each is None or isinstance(each, (int, float)) for each in options.values())
    require(passes_on and are_numbers, "it gives the cache or the attention function other inputs")
    q, k = (rotate(each, cos, sin).transpose(1, 2) for each in (q, k))
    expected = [(stubs[name].only_input(), x) for name in names]
    expected += zip((*written, *attends), (k, v.transpose(1, 2), q, *cached), strict=False)
    expected += [(stubs["o_proj"].only_input(), attended.flatten(2)), (actual[0], result)]
    is_usual = (len(written), len(attends)) == (2, 3) and all(agrees(*pair) for pair in expected)
    require(is_usual, "it treats q, k or v otherwise than by the usual rotary embedding")
    return replace(
        form, rotates_part=rotary_size < size, cache_takes_kwargs=bool(extras), options=options
    )


class _Smooth(nn.Module):
    """Like a norm, it is not linear and mixes the elements of a head."""

    def __init__(self, gain: Tensor) -> None:
        super().__init__()
        self.gain = gain

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gain * (x * x).mean(-1, keepdim=True).sigmoid()


def _projection(parent: nn.Module, name: str) -> Linear:
    layer = parent._modules.get(name)
    require(layer is not None, f"it has no {name}")
    if (
        not (type(layer) is Linear or is_row_parallel(layer, Linear))
        or type(layer.weight) is not PackedTensor
        or layer.weight.scale is None
    ):
        raise NotFusableError(
            f"{name} is a {type(layer).__name__} without an 8-bit weight of its own"
        )
    require(not is_hooked(layer), f"{name} has a hook")
    require(not layer.weight._transposed, f"{name} holds a transposed view")
    return layer


def _projection_stubs(
    probe: Probe, names: Sequence[str], layers: Sequence[Linear]
) -> dict[str, Stub]:
    pairs = zip(names, layers, strict=True)
    return {name: Stub(probe.tensor(_BATCH, _TOKENS, each.out_features)) for name, each in pairs}


def _joined(stubs: dict[str, Stub], names: Sequence[str]) -> Tensor:
    return torch.cat([stubs[name].answer for name in names], -1)
