"""Telling who has called a tensor's method, where torch gives the tensor no other way to know."""

import inspect
from collections.abc import Iterator

_TRACERS = ("torch._subclasses.", "torch._dynamo.", "torch._functorch.", "torch._inductor.")


def is_in_forward() -> bool:
    return any(function == "forward" for _, function in _callers())


def is_merging_adapter() -> bool:
    return any(name == "merge" and module.startswith("peft.") for module, name in _callers())


def is_in_tracer() -> bool:
    return any(module.startswith(_TRACERS) for module, _ in _callers())


def _callers() -> Iterator[tuple[str, str]]:
    """The module and the name of each function on the stack."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame.f_globals.get("__name__", ""), frame.f_code.co_name
        frame = frame.f_back
