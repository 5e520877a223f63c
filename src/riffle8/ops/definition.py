"""Defining an operation: its `torch.library` operator, and the cache of its plans.

The dispatcher costs more than a small kernel runs. So an eager call goes straight to the Python
function, and the operator serves only tracing and autograd.
"""

import dataclasses
import functools
import itertools
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.forward_ad import unpack_dual

from riffle8.blocks import Block
from riffle8.compat.inductor import share_inputs
from riffle8.compat.torch_internals import is_forward_mode, is_transformed, tree_leaves
from riffle8.ops.choice import first_backend
from riffle8.tracing import is_traced

P = ParamSpec("P")
ResultT = TypeVar("ResultT")

_MOST_PLANS = 16384  # one for each shape; compiled kernels outlive them
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    Block: "SymInt[]",
    Block | None: "SymInt[]?",
    bool: "bool",
    int: "SymInt",
    int | None: "SymInt?",
    float: "float",
    float | None: "float?",
    str: "str",
    torch.dtype: "ScalarType",
}


@functools.lru_cache(_MOST_PLANS)
def _plans(make: Callable[..., ResultT], _backend: str | None, *signature: Any) -> ResultT:
    return make(*signature)


def planned(make: Callable[P, ResultT]) -> Callable[P, ResultT]:
    """Runs `make` once for each signature and each backend that `use_backend` names."""

    @functools.wraps(make)
    def look_up(*signature: Any) -> Any:
        return _plans(make, first_backend.get(), *signature)

    return look_up  # type: ignore[return-value]


forget_plans = _plans.cache_clear


class Gradient(NamedTuple):
    of: tuple[str, ...]  # the arguments that take one
    remember: Callable[..., None]  # (ctx, *arguments)
    compute: Callable[..., Sequence[Tensor | None]]  # (ctx, grad, whether each is wanted)
    # (*arguments): the same result from torch's own operators, which every transform can derive
    unrounded: Callable[..., Tensor] | None = None


def define_operator(
    name: str,
    run: Callable[P, ResultT],
    allocate: Callable[..., ResultT] | None = None,
    *,
    mutates: tuple[str, ...] = (),
    gradient: Gradient | None = None,
    detached: bool = False,
) -> Callable[P, ResultT]:
    """`run`, which passes through the operator `riffle8::name` whenever torch has to see it.

    Arguments are positional, and the first is a tensor. The schema comes from `run`'s annotations.
    A NamedTuple or a dataclass travels as its fields, or as the tuple that its `flat()` gives.

    allocate: takes `run`'s arguments, and gives empty results of the right shapes.
    mutates: the tensors that `run` writes to.
    detached: no argument ever takes a gradient. The operator then leaves out torch's Python layer
        for autograd, which is half of what a call from a compiled graph costs.
    """
    hints = typing.get_type_hints(run)
    returns = hints.pop("return")
    carriers = [_Carrier.of(argument, hint) for argument, hint in hints.items()]
    slots = [slot for each in carriers for slot in each.slots]

    def regrouped(flat: Sequence[Any]) -> list[Any]:
        values = iter(flat)
        return [each.rebuild(values) for each in carriers]

    def run_flat(*flat: Any) -> Any:
        return run(*regrouped(flat))  # type: ignore[call-arg]

    def allocate_flat(*flat: Any) -> Any:
        if not flat[0].is_meta:  # it is being traced, so the compiler's import is no surprise
            share_inputs(getattr(torch.ops.riffle8, name).default)
        return allocate(*regrouped(flat))  # type: ignore[misc]

    full_name, schema = f"riffle8::{name}", _schema(slots, mutates, returns)
    if detached:
        torch.library.define(full_name, schema, tags=(torch.Tag.pt2_compliant_tag,))
        torch.library.impl(full_name, "default", run_flat)
        operator = getattr(torch.ops.riffle8, name).default
    else:
        operator = torch.library.custom_op(full_name, run_flat, mutates_args=mutates, schema=schema)
    if allocate is not None:
        torch.library.register_fake(operator, allocate_flat)
    if gradient is not None:
        _register_gradient(operator, gradient, [slot for slot, _ in slots], regrouped)
    differentiable = [list(hints).index(each) for each in gradient.of] if gradient else []

    def dispatch(arguments: Sequence[Any]) -> Any:
        pairs = zip(carriers, arguments, strict=True)
        return operator(*[part for each, value in pairs for part in each.flatten(value)])

    def under_transform(arguments: Sequence[Any]) -> Any:
        """A `torch.library` operator drops tangents without a word, and `func.grad` refuses it."""
        if gradient is not None and gradient.unrounded is not None:
            unrounded = gradient.unrounded(*arguments)
            result = dispatch([a.detach() if isinstance(a, Tensor) else a for a in arguments])
            return result + (unrounded - unrounded.detach())
        if is_forward_mode() and (gradient is not None or _has_tangent(arguments)):
            raise NotImplementedError(
                f"{name} has no forward-mode derivative; use backward, or r8.dequantize_model"
            )
        return dispatch(arguments)

    @functools.wraps(run)
    def call(*arguments: Any) -> Any:
        if is_transformed():
            return under_transform(arguments)
        if is_traced(arguments[0]):
            return dispatch(arguments)
        if is_grad_enabled() and needs_gradient(*[arguments[index] for index in differentiable]):
            return dispatch(arguments)
        return run(*arguments)  # type: ignore[call-arg]

    return call  # type: ignore[return-value]


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Whether derivatives must pass, backward or forward. Transforms ignore `no_grad`."""
    if is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        return True
    return is_transformed()


def _has_tangent(arguments: Sequence[Any]) -> bool:
    tensors = (each for each in tree_leaves(arguments) if isinstance(each, Tensor))
    return any(unpack_dual(each).tangent is not None for each in tensors)


class _Carrier(NamedTuple):
    """Takes one argument through the dispatcher, which knows only tensors and simple values."""

    slots: list[tuple[str, str]]  # names and schema types
    flatten: Callable[[Any], list[Any]]
    rebuild: Callable[[Iterator[Any]], Any]

    @staticmethod
    def of(name: str, hint: Any) -> "_Carrier":
        if hint in _SCHEMA_TYPES:
            rebuild = _next_block if hint in (Block, Block | None) else next
            return _Carrier([(name, _SCHEMA_TYPES[hint])], lambda value: [value], rebuild)
        if hasattr(hint, "flat"):
            fields, make, parts_of = (
                typing.get_type_hints(hint.from_flat),
                hint.from_flat,
                hint.flat,
            )
            del fields["return"]
        else:
            fields, make, parts_of = typing.get_type_hints(hint), hint, _fields_of
        parts = [_Carrier.of(f"{name}_{field}", each) for field, each in fields.items()]

        def flatten(value: Any) -> list[Any]:
            pairs = zip(parts, parts_of(value), strict=True)
            return [flat for part, each in pairs for flat in part.flatten(each)]

        slots = list(itertools.chain.from_iterable(part.slots for part in parts))
        return _Carrier(slots, flatten, lambda flat: make(*[part.rebuild(flat) for part in parts]))


def _next_block(flat: Iterator[Any]) -> Block | None:
    extents = next(flat)
    return None if extents is None else tuple(extents)  # plans are keyed by it


def _fields_of(value: Any) -> Sequence[Any]:
    if isinstance(value, tuple):
        return value
    return [getattr(value, field.name) for field in dataclasses.fields(value)]


def _schema(slots: list[tuple[str, str]], mutates: tuple[str, ...], returns: Any) -> str:
    arguments = ", ".join(
        f"{kind.replace('Tensor', f'Tensor(a{index}!)') if name in mutates else kind} {name}"
        for index, (name, kind) in enumerate(slots)
    )
    results = "Tensor" if returns is Tensor else f"({', '.join(['Tensor'] * _count(returns))})"
    return f"({arguments}) -> {results}"


def _count(returns: Any) -> int:
    return len(typing.get_args(returns))  # of a tuple's tensors; None has none


def _register_gradient(
    operator: Any, gradient: Gradient, names: list[str], regrouped: Callable[[Any], list[Any]]
) -> None:
    places = [names.index(each) for each in gradient.of]

    def remember(ctx: Any, inputs: tuple, output: Any) -> None:
        gradient.remember(ctx, *regrouped(inputs))

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        found = gradient.compute(ctx, grad, *[ctx.needs_input_grad[place] for place in places])
        by_place = dict(zip(places, found, strict=True))
        return tuple(by_place.get(place) for place in range(len(names)))

    operator.register_autograd(backward, setup_context=remember)
