"""Showing what a module's `forward` computes, by running it on stand-ins for its children.

A run on random numbers cannot by itself show that two functions are equal: a clamp may never be
reached. So a probe also refuses every operator that is not smooth. Smooth functions that agree at
a random point agree everywhere.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

_VIEWS = "alias view _unsafe_view t transpose permute expand squeeze unsqueeze slice select"
_MOVES = "split split_with_sizes cat clone _to_copy detach"
_ARITHMETIC = "add sub mul div neg pow mean rsqrt sigmoid silu"
_SMOOTH = frozenset(
    getattr(torch.ops.aten, name) for name in f"{_VIEWS} {_MOVES} {_ARITHMETIC}".split()
)


class NotFusableError(Exception):
    """Its message completes the sentence "this is not fused, because ..."."""


class _SmoothOnly(TorchDispatchMode):
    def __init__(self, also: Iterable[Any]) -> None:
        super().__init__()
        self._allowed = _SMOOTH.union(also)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func.overloadpacket not in self._allowed:
            raise NotFusableError(f"it calls {func.overloadpacket}")
        return func(*args, **(kwargs or {}))


class Stub(nn.Module):
    """Stands in for a child: notes what it is given, and answers with a prepared value."""

    def __init__(self, answer: Any, calls: list["Stub"] | None = None) -> None:
        super().__init__()
        self.answer = answer
        self.received: list[tuple[tuple, dict[str, Any]]] = []
        self._calls = [] if calls is None else calls

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self.received.append((args, kwargs))
        self._calls.append(self)
        return self.answer

    def only_call(self) -> tuple[tuple, dict[str, Any]]:
        require(len(self.received) == 1, "it does not call each of its parts once")
        return self.received[0]

    def only_input(self) -> Tensor:
        args, kwargs = self.only_call()
        require(len(args) == 1 and not kwargs, "it gives one of its parts more than an input")
        return args[0]


class Probe:
    """Random float32 tensors on the CPU, which leave torch's own generators as they were."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def tensor(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")


def run(
    module: nn.Module,
    children: Mapping[str, nn.Module],
    call: Callable[[Callable], Any],
    also: Iterable[Any] = (),
    **attributes: Any,
) -> Any:
    """`call(forward)`, on a copy of `module` with other children and attributes.

    also: the operators to allow besides the smooth ones.
    """
    forward = own_forward(module)
    # Python's own branches are invisible to a probe, so only code that is known to take none on
    # the size or the values of its inputs is probed at all.
    origin = inspect.unwrap(forward).__module__
    require(origin.startswith("transformers."), f"its code is from {origin}, not transformers")
    own = {
        name for name, each in (module._parameters | module._buffers).items() if each is not None
    }
    require(own <= attributes.keys(), f"it has tensors of its own ({', '.join(sorted(own))})")

    stand_in = object.__new__(type(module))
    passive = {
        name: child
        for name, child in module._modules.items()
        if child is not None and type(child) in (nn.Dropout, nn.Identity) and not is_hooked(child)
    }
    vars(stand_in).update(vars(module), _modules=passive | dict(children), **attributes)
    try:
        with _SmoothOnly(also):
            return call(forward.__get__(stand_in))
    except NotFusableError:
        raise
    except Exception as error:  # it wants inputs or parts that the fused form does not have
        raise NotFusableError(f"it is of another form ({type(error).__name__}: {error})") from error


def own_forward(module: nn.Module) -> Callable:
    """The class's `forward`, as it was before fusion."""
    return getattr(type(module), "unfused_class", type(module)).forward


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """The named parameters of `forward`, without `self`, and their defaults."""
    parameters = list(inspect.signature(own_forward(module)).parameters.values())[1:]
    named = (each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD)
    return {each.name: each.default for each in named}


def is_hooked(module: nn.Module, *, counting_transformers: bool = True) -> bool:
    """transformers' own hooks stay for good, and act only when their outputs are asked for."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return "forward" in vars(module) or any(
        counting_transformers or not getattr(hook, "__module__", "").startswith("transformers.")
        for hook in hooks
    )


def require(condition: object, reason: str) -> None:
    if not condition:
        raise NotFusableError(reason)


def agrees(actual: object, expected: Tensor) -> bool:
    return (
        isinstance(actual, Tensor)
        and (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        and torch.allclose(actual, expected, rtol=1e-5, atol=1e-6)
    )
