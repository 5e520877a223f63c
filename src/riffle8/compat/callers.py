"""Telling who has called a tensor's method, where torch gives the tensor no other way to know."""

import inspect
from collections.abc import Iterator

_TRACERS = ("torch._subclasses.", "torch._dynamo.", "torch._functorch.", "torch._inductor.")
_OFFLOADERS = ("accelerate.hooks", "diffusers.hooks.group_offloading")
_OFFLOADING_FUNCTIONS = ("cpu_offload", "enable_model_cpu_offload", "enable_sequential_cpu_offload")


def is_in_forward() -> bool:
    return any(function == "forward" for _, function in _callers())


def is_merging_adapter() -> bool:
    return any(name == "merge" and module.startswith("peft.") for module, name in _callers())


def is_offloading() -> bool:
    """Whether a library is moving weights to or from the device that runs them."""
    for module, function in _callers():
        if function == "forward":  # the hooks also surround the model's own code
            return False
        if module in _OFFLOADERS or function in _OFFLOADING_FUNCTIONS:
            return True
    return False


def is_called_by_accelerate() -> bool:
    outside = (name for name, _ in _callers() if not name.startswith(("riffle8.", "torch.")))
    return next(outside, "").startswith("accelerate.")


def is_in_tracer() -> bool:
    return any(module.startswith(_TRACERS) for module, _ in _callers())


def _callers() -> Iterator[tuple[str, str]]:
    """The module and the name of each function on the stack."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame.f_globals.get("__name__", ""), frame.f_code.co_name
        frame = frame.f_back
