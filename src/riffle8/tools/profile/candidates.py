"""Every kernel and configuration that could run a workload, and why the others cannot."""

import fnmatch
from dataclasses import dataclass

from riffle8.backends import BACKENDS
from riffle8.backends.kernel import Kernel
from riffle8.hardware import Capabilities
from riffle8.ops.choice import willing_kernels
from riffle8.problem import LinearProblem, Problem, QuantizeLinearProblem, QuantizeProblem
from riffle8.tools.profile.workload import Workload

_REFERENCE = "reference.linear"


@dataclass(frozen=True, eq=False)
class Candidate:
    kernel: Kernel
    problem: Problem
    config: object
    is_default: bool  # of its own kernel

    @property
    def is_fused(self) -> bool:
        return isinstance(self.problem, QuantizeLinearProblem)

    def __str__(self) -> str:
        return self.kernel.name + ("" if self.config is None else f" with {self.config}")


@dataclass(frozen=True)
class Selection:
    """Which candidates to run. The untuned choice always runs, as the others' yardstick."""

    patterns: tuple[str, ...] = ()  # globs of kernel names; none selects all but the reference
    defaults_only: bool = False

    def check(self, hardware: Capabilities) -> None:
        kinds = (LinearProblem, QuantizeLinearProblem)
        usable = (each for each in BACKENDS.values() if not each.unavailable(hardware))
        names = [
            each.name for backend in usable for each in backend.kernels if each.solves in kinds
        ]
        for pattern in self.patterns:
            if not fnmatch.filter(names, pattern):
                raise ValueError(f"no kernel matches {pattern!r}; here they are {', '.join(names)}")

    def includes(self, kernel: Kernel) -> bool:
        if not self.patterns:
            return kernel.name != _REFERENCE
        return any(fnmatch.fnmatch(kernel.name, pattern) for pattern in self.patterns)


@dataclass(frozen=True)
class Field:
    """The candidates for one workload, in the order in which `linear` considers them."""

    workload: Workload
    inputs: QuantizeProblem | None
    product: LinearProblem
    candidates: tuple[Candidate, ...]
    declined: tuple[tuple[str, str], ...]  # a backend or a kernel, and the reason
    quantizer: Candidate | None  # what runs before a candidate that is not fused


def find_candidates(workload: Workload, hardware: Capabilities, selection: Selection) -> Field:
    (inputs, product), backends = workload.problems(hardware), list(BACKENDS.values())
    problems: list[Problem] = [product]
    quantizer = None
    if inputs is not None and workload.from_floats:
        problems.insert(0, QuantizeLinearProblem(inputs, product))
        kernel = next(willing_kernels(inputs, backends, []))
        quantizer = Candidate(kernel, inputs, kernel.default_config(inputs), is_default=True)

    candidates: list[Candidate] = []
    declined: list[tuple[str, str]] = []
    for problem in problems:
        for kernel in willing_kernels(problem, backends, declined):
            default, is_selected = kernel.default_config(problem), selection.includes(kernel)
            if is_selected or not candidates:
                candidates.append(Candidate(kernel, problem, default, is_default=True))
            if is_selected and not selection.defaults_only:
                others = dict.fromkeys(each for each in kernel.configs(problem) if each != default)
                candidates += (Candidate(kernel, problem, each, False) for each in others)
    reasons = tuple(dict.fromkeys(declined))
    return Field(workload, inputs, product, tuple(candidates), reasons, quantizer)
