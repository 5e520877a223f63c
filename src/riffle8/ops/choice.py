"""Choosing a kernel for a problem: the first that takes it, from the fastest backend down."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

import torch

from riffle8.backends import BACKENDS
from riffle8.problem import Problem

PLAN_CACHE_SIZE = 4096  # plans are kept for each shape; compiled kernels outlive them

first_backend: ContextVar[str | None] = ContextVar("riffle8_first_backend", default=None)


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Pass over the backends that are faster than `name`, in this thread.

    What `name` cannot do still goes to the backends after it; `explain` shows when.
    """
    if not isinstance(name, str) or name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}; the backends are {', '.join(BACKENDS)}")
    token = first_backend.set(name)
    try:
        yield
    finally:
        first_backend.reset(token)


@dataclass(frozen=True)
class Choice:
    problem: Problem
    kernel: str
    config: object
    launch: Callable[..., None]
    passed_over: tuple[tuple[str, str], ...]  # a backend or a kernel, and the reason

    def __str__(self) -> str:
        config = "" if self.config is None else f" with {self.config}"
        reasons = (f"  not {name}: {reason}" for name, reason in self.passed_over)
        return "\n".join((str(self.problem), f"  runs {self.kernel}{config}", *reasons))


class NoKernelError(LookupError):
    """No kernel takes the problem. The reference takes all but the fused ones."""

    def __init__(self, passed_over: list[tuple[str, str]]) -> None:
        super().__init__(passed_over)
        self.passed_over = tuple(passed_over)


def choose(problem: Problem, device: torch.device, first: str | None) -> Choice:
    """The kernel for `problem`, ready to launch. `first` is what `use_backend` asked for."""
    hardware, backends = problem.hardware, list(BACKENDS.values())
    if first is not None:
        if reason := BACKENDS[first].unavailable(hardware):
            raise ValueError(f"backend {first!r} cannot run on {device}: it {reason}")
        backends = backends[list(BACKENDS).index(first) :]

    passed_over: list[tuple[str, str]] = []
    for backend in backends:
        if not backend.runs_on(hardware):
            continue
        if reason := backend.unavailable(hardware):
            passed_over.append((f"the {backend.name} backend", reason))
            continue
        for kernel in backend.kernels:
            if not isinstance(problem, kernel.solves):
                continue
            if reason := kernel.declines(problem):
                passed_over.append((kernel.name, reason))
                continue
            config = kernel.default_config(problem)
            try:
                launch = kernel.prepare(problem, config, device)
            except Exception as error:  # compilers fail in many ways, and the next kernel will do
                cause = f"{type(error).__name__}: {str(error).strip()}"
                warnings.warn(f"riffle8 could not build {kernel.name}: {cause}", stacklevel=2)
                passed_over.append((kernel.name, f"could not be built ({cause.splitlines()[-1]})"))
                continue
            return Choice(problem, kernel.name, config, launch, tuple(passed_over))
    raise NoKernelError(passed_over)
