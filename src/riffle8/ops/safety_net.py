"""Trying a kernel before relying on it, where this project has never run that GPU and Triton."""

import contextlib
import threading
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from riffle8.backends.kernel import Kernel, describe_error
from riffle8.formats import FORMATS, dtype_name
from riffle8.hardware import RUN_WITH_TRITON, Capabilities
from riffle8.ops.trial_calls import Trial, call_for, reference_for
from riffle8.ops.trial_problems import shrunk
from riffle8.problem import Problem
from riffle8.tracing import is_traced

# Several tiles, the last of them ragged. More rows serve a configuration that is only for many.
_ROW_COUNTS = (300, 4200)

_passed: set[tuple[str, str, Problem]] = set()
_ruled_out: dict[tuple[str, Capabilities], str] = {}
_lock = threading.Lock()


def needs_trial(hardware: Capabilities) -> bool:
    import triton

    release = ".".join(triton.__version__.split(".")[:2])
    return release not in RUN_WITH_TRITON.get(hardware.arch, ())


def ruled_out(kernel: Kernel, hardware: Capabilities) -> str | None:
    """Why this kernel may not be used there any more, if it has failed a trial."""
    return _ruled_out.get((kernel.name, hardware))


def try_kernel(kernel: Kernel, problem: Problem, config: object, device: torch.device) -> None:
    """Rule the kernel out if it fails on a problem like this one. M alone makes no new trial."""
    hardware = problem.hardware
    if not hardware.is_gpu or kernel.name.startswith("reference.") or not needs_trial(hardware):
        return
    kind = kernel.name, str(config), shrunk(problem, 2)
    with _lock:
        if kind in _passed or ruled_out(kernel, hardware) or not _can_wait(device):
            return
        with _waiting(device):
            fault = fault_of(kernel, problem, config, device)
        if fault is None:
            _passed.add(kind)
            return
        _ruled_out[kernel.name, hardware] = f"failed its trial on this GPU ({fault})"
    warnings.warn(
        f"riffle8's {kernel.name} failed its trial on {hardware.arch}, and the next kernel takes "
        f"its place: {fault}",
        stacklevel=2,
    )


def fault_of(kernel: Kernel, problem: Problem, config: object, device: torch.device) -> str | None:
    """How the kernel differs from the reference, which runs on the CPU, if it does."""
    problem, config = _sample(kernel, problem, config)
    expected, actual = Trial(torch.device("cpu")), Trial(device)
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        reference_for(problem)(*call_for(problem, expected))
        arguments = call_for(problem, actual)
    try:
        kernel.prepare(problem, config, device)(*arguments)
        results = [each.cpu() for each in actual.tensors]
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # compilers fail in many ways
        return f"it could not be built or launched: {describe_error(error)}"
    for result, right in zip(results, expected.tensors, strict=True):
        if wrong := _count_wrong(result, right, actual.tolerance):
            return (
                f"it differs from the reference in {wrong} of {right.numel()} "
                f"{dtype_name(right.dtype)} results for {problem}"
            )
    return None


def _sample(kernel: Kernel, problem: Problem, config: object) -> tuple[Problem, object]:
    """With the same configuration and row length it is the same binary, so nothing compiles."""
    samples = (shrunk(problem, rows) for rows in _ROW_COUNTS)
    taken = [each for each in samples if not kernel.declines(each)]
    for each in taken:
        if config in kernel.configs(each):
            return each, config
    return (taken[0], kernel.default_config(taken[0])) if taken else (problem, config)


def _count_wrong(actual: Tensor, expected: Tensor, tolerance: float) -> int:
    dtype = expected.dtype
    if dtype not in FORMATS and not dtype.is_floating_point:
        return int((actual != expected).sum())
    actual, expected = actual.float(), expected.float()
    differs = (actual != expected) & ~(actual.isnan() & expected.isnan())
    if not tolerance or not differs.any():
        return int(differs.sum())

    size = expected.nan_to_num().abs()
    if dtype not in FORMATS:
        bound = max(tolerance, 2 * torch.finfo(dtype).eps) * (size + size.square().mean().sqrt())
    elif differs.sum() > 2 + differs.numel() // 100:
        return int(differs.sum())
    elif dtype == torch.int8:  # a few codes may be their neighbours
        bound = torch.ones_like(size)
    else:
        bound = size * 2.0 ** -FORMATS[dtype].mantissa_bits + 1e-4 * size.max()
    return int((differs & ~((actual - expected).abs() <= bound)).sum())


def _can_wait(device: torch.device) -> bool:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return False
    return not is_traced(torch.empty(0, device="cpu"))


@contextlib.contextmanager
def _waiting(device: torch.device) -> Iterator[None]:
    """A trial waits for the GPU on purpose, which torch's check for such waits must not fail."""
    mode = torch.cuda.get_sync_debug_mode() if device.type == "cuda" else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)
