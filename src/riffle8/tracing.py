"""Telling eager calls from traced ones, without importing torch's compiler."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch

from riffle8.compat.torch_internals import count_dispatch_modes, is_jit_tracing

_REAL_TYPES = (torch.Tensor, torch.nn.Parameter)


class NotCapturableError(RuntimeError):
    """A step does something that a captured graph would not repeat."""


def reason_for(error: Exception) -> str:
    """Why a capture failed."""
    is_refusal = isinstance(error, NotCapturableError)
    return str(error) if is_refusal else f"{type(error).__name__}: {error}"


is_rehearsal: ContextVar[bool] = ContextVar("riffle8_is_rehearsal", default=False)


@contextlib.contextmanager
def rehearsal() -> Iterator[None]:
    """Around a step whose results no one reads. Other ranks may not run it, so none is awaited."""
    token = is_rehearsal.set(True)
    try:
        yield
    finally:
        is_rehearsal.reset(token)


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether an operation on `tensor` must pass through torch's dispatcher to be seen.

    That costs more than a small kernel runs, so eager calls launch directly.
    """
    return (
        torch.compiler.is_compiling()
        or type(tensor) not in _REAL_TYPES
        or count_dispatch_modes() > 0
        or is_jit_tracing()
    )


def concrete(number: float | None) -> float | None:
    """`torch.compile(dynamic=True)` makes a symbol of each float. The graph then holds for this."""
    if number is None or not torch.compiler.is_compiling():
        return number
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(number)
