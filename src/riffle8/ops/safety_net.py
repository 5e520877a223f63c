"""Trying a small product on a GPU that this project has never run on, before relying on it."""

import contextlib
import threading
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from riffle8.backends import BACKENDS, Backend
from riffle8.backends.kernel import Kernel, LinearOperands, describe_error
from riffle8.backends.reference.linear import ReferenceLinear
from riffle8.formats import FORMATS, dtype_name
from riffle8.hardware import Capabilities, capabilities_of
from riffle8.layouts import LAYOUTS
from riffle8.problem import LinearProblem
from riffle8.tracing import is_traced

# Several tiles and steps, none of them whole. A kernel gets the first M that it takes.
_ROW_COUNTS, _N, _K = (70, 5), 144, 1104
_TOLERANCE = 1e-3

_tried: set[tuple[Capabilities, torch.dtype]] = set()
_lock = threading.Lock()


def try_backends(codes: Tensor) -> None:
    """Rule out each backend that fails on weights like `codes`. Only the first call does work."""
    if is_traced(codes):
        return
    hardware, dtype = capabilities_of(codes.device), codes.dtype
    if hardware.has_been_run or not hardware.is_gpu:
        return
    if dtype in FORMATS:
        dtype = FORMATS[dtype].in_dialect(fnuz=hardware.fnuz).dtype
    with _lock:
        if (hardware, dtype) in _tried or _is_capturing(codes):
            return
        for backend in BACKENDS.values():
            if backend.name == "reference" or backend.unavailable(hardware):
                continue
            with _synchronizing(codes):
                fault = _first_fault(backend, hardware, dtype, codes.device)
            if fault is not None:
                backend.rule_out(hardware, f"failed its trial on this GPU ({fault})")
                warnings.warn(
                    f"riffle8's {backend.name} backend failed its trial on {hardware.arch}, "
                    f"and the next one takes its place: {fault}",
                    stacklevel=2,
                )
        _tried.add((hardware, dtype))


def _first_fault(
    backend: Backend, hardware: Capabilities, dtype: torch.dtype, device: torch.device
) -> str | None:
    block, layout = (1, _K) if dtype in FORMATS else None, LAYOUTS[hardware.layout]
    problems = [
        LinearProblem(hardware, m, _N, _K, dtype, block, dtype, block, layout, torch.float32)
        for m in _ROW_COUNTS
    ]
    for kernel in (each for each in backend.kernels if each.solves is LinearProblem):
        problem = next((each for each in problems if not kernel.declines(each)), None)
        if problem is not None and (fault := _fault(kernel, problem, device)):
            return f"for {dtype_name(dtype)}, {kernel.name} {fault}"
    return None


def _fault(kernel: Kernel, problem: LinearProblem, device: torch.device) -> str | None:
    operands = _operands(problem)
    on_device = LinearOperands._make(
        None if each is None else each.to(device, copy=True) for each in operands
    )
    try:
        kernel.prepare(problem, kernel.default_config(problem), device)(on_device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # compilers fail in many ways
        return f"could not be built or launched: {describe_error(error)}"

    ReferenceLinear().prepare(problem, None, operands.x.device)(operands)
    right = torch.isclose(on_device.out.cpu(), operands.out, _TOLERANCE, _TOLERANCE)
    if wrong := int((~right).sum()):
        return f"differs from the reference in {wrong} of {right.numel()} results"
    return None


def _operands(problem: LinearProblem) -> LinearOperands:
    """On the CPU. Small integers are exact in every format, and so are their sums in any order."""
    generator = torch.Generator("cpu").manual_seed(0)

    def integers(lowest: int, *shape: int) -> Tensor:
        return torch.randint(lowest, 5, shape, generator=generator, device="cpu").float()

    x, w = (integers(-4, rows, _K).to(problem.w_dtype) for rows in (problem.m, _N))
    x_scale, w_scale = (
        integers(1, rows, 1) if problem.w_block else None for rows in (problem.m, _N)
    )
    out = x.new_full((problem.m, _N), torch.nan, dtype=torch.float32)
    return LinearOperands(x, x_scale, None, problem.layout.shuffle(w), w_scale, None, None, out)


def _is_capturing(codes: Tensor) -> bool:
    return codes.is_cuda and torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def _synchronizing(codes: Tensor) -> Iterator[None]:
    """A trial waits for the GPU on purpose, which torch's check for such waits must not fail."""
    mode = torch.cuda.get_sync_debug_mode() if codes.is_cuda else 0
    if mode:
        torch.cuda.set_sync_debug_mode(0)
    try:
        yield
    finally:
        if mode:
            torch.cuda.set_sync_debug_mode(mode)
