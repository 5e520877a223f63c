"""Choosing a kernel for a problem: the tuned one, or else the first that takes it."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

import torch

from riffle8.backends import BACKENDS, Backend
from riffle8.backends.kernel import Kernel
from riffle8.ops import safety_net, tuning
from riffle8.problem import Problem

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
    tuned_for: str | None = None  # the range of M, if the choice is the tuning cache's

    def __str__(self) -> str:
        config = "" if self.config is None else f" with {self.config}"
        if self.tuned_for is not None:
            config += f" (tuned for {self.tuned_for})"
        reasons = (f"  not {name}: {reason}" for name, reason in self.passed_over)
        return "\n".join((str(self.problem), f"  runs {self.kernel}{config}", *reasons))


class NoKernelError(LookupError):
    """No kernel takes the problem. The reference takes all but the fused ones."""

    def __init__(self, passed_over: list[tuple[str, str]]) -> None:
        super().__init__(passed_over)
        self.passed_over = tuple(passed_over)


def choose(problem: Problem, device: torch.device) -> Choice:
    """The kernel for `problem`, ready to launch."""
    hardware, first = problem.hardware, first_backend.get()
    if first is not None and (reason := BACKENDS[first].unavailable(hardware)):
        raise ValueError(f"backend {first!r} cannot run on {device}: it {reason}")
    backends = backends_from(first)

    passed_over: list[tuple[str, str]] = []
    if entry := tuning.look_up(problem, device):
        # Whoever names a backend wants its kernels, even where another's were faster.
        allowed = backends if first is None else backends[:1]
        if entry.kernel is None and first is None:
            reason = f"tuning found two steps faster for {tuning.describe_rows(problem)}"
            raise NoKernelError([("a fused kernel", reason)])
        if choice := _tuned(problem, device, entry, allowed, passed_over):
            return choice

    for kernel in willing_kernels(problem, backends, passed_over):
        config = kernel.default_config(problem)
        if launch := _prepare(kernel, problem, config, device, passed_over):
            return Choice(problem, kernel.name, config, launch, tuple(passed_over))
    raise NoKernelError(passed_over)


def backends_from(first: str | None) -> list[Backend]:
    """The backend `first` and the slower ones; all of them if it is None."""
    return list(BACKENDS.values())[0 if first is None else list(BACKENDS).index(first) :]


def willing_kernels(
    problem: Problem, backends: list[Backend], passed_over: list[tuple[str, str]]
) -> Iterator[Kernel]:
    """The kernels that take `problem`, fastest backend first. The others join `passed_over`."""
    for backend in backends:
        if not backend.runs_on(problem.hardware):
            continue
        if reason := backend.unavailable(problem.hardware):
            passed_over.append((f"the {backend.name} backend", reason))
            continue
        for kernel in backend.kernels:
            if not isinstance(problem, kernel.solves):
                continue
            if reason := safety_net.ruled_out(kernel, problem.hardware) or kernel.declines(problem):
                passed_over.append((kernel.name, reason))
            else:
                yield kernel


def _tuned(
    problem: Problem,
    device: torch.device,
    entry: tuning.Entry,
    backends: list[Backend],
    passed_over: list[tuple[str, str]],
) -> Choice | None:
    """What `entry` names, if that is among the configurations listed for this very problem."""
    before: list[tuple[str, str]] = []
    for kernel in willing_kernels(problem, backends, before):
        if kernel.name != entry.kernel:
            before.append((kernel.name, "tuning chose another"))
            continue
        listed = [each for each in kernel.configs(problem) if str(each) == entry.config]
        if entry.config is not None and not listed:
            passed_over.append((f"the tuned {entry.config}", "it is not offered for this M"))
            return None
        config = listed[0] if listed else kernel.default_config(problem)
        if launch := _prepare(kernel, problem, config, device, passed_over):
            rows = tuning.describe_rows(problem)
            return Choice(problem, kernel.name, config, launch, tuple(before), rows)
    return None


def _prepare(
    kernel: Kernel,
    problem: Problem,
    config: object,
    device: torch.device,
    passed_over: list[tuple[str, str]],
) -> Callable[..., None] | None:
    try:
        launch = kernel.prepare(problem, config, device)
    except Exception as error:  # compilers fail in many ways, and the next kernel will do
        cause = f"{type(error).__name__}: {str(error).strip()}"
        warnings.warn(f"riffle8 could not build {kernel.name}: {cause}", stacklevel=3)
        passed_over.append((kernel.name, f"could not be built ({cause.splitlines()[-1]})"))
        return None
    safety_net.try_kernel(kernel, problem, config, device)
    if reason := safety_net.ruled_out(kernel, problem.hardware):
        passed_over.append((kernel.name, reason))
        return None
    return launch
