"""Compiling a sweep's GPU programs on all cores, while the GPU times those that are ready.

Other processes fill Triton's disk cache, where `prepare` then finds each program.
"""

import multiprocessing
import os
import signal
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

from riffle8.backends.kernel import describe_error
from riffle8.hardware import Capabilities
from riffle8.tools.profile.candidates import Candidate, Field

# Each worker imports torch and Triton, which takes as long as compiling several programs.
_FEWEST_PROGRAMS, _MOST_WORKERS = 6, 32


class Precompiler:
    def __init__(self, fields: Sequence[Field], hardware: Capabilities) -> None:
        self._jobs: dict[Candidate, Future[str | None]] = {}
        self._pool: ProcessPoolExecutor | None = None
        programs = {
            candidate: program
            for field in (fields if hardware.is_gpu else ())
            for candidate in (field.quantizer, *field.candidates)
            if candidate is not None and (program := _program(candidate)) is not None
        }
        distinct = len(set(programs.values()))
        workers = min(distinct, _spare_cores(), _MOST_WORKERS)
        if distinct < _FEWEST_PROGRAMS or workers < 2:
            return
        self._pool = ProcessPoolExecutor(
            workers,
            multiprocessing.get_context("spawn"),  # a fork would inherit a CUDA context
            initializer=signal.signal,
            initargs=(signal.SIGINT, signal.SIG_IGN),  # Ctrl-C is this process's to handle
        )
        started: dict[Hashable, Future[str | None]] = {}
        for candidate, program in programs.items():
            if program not in started:
                started[program] = self._pool.submit(_compile, candidate)
            self._jobs[candidate] = started[program]

    def wait_for(self, candidate: Candidate) -> str | None:
        """Why the candidate does not compile, if that has been found."""
        try:
            return self._jobs[candidate].result() if candidate in self._jobs else None
        except Exception:  # the pool failed, not the compiler, so `prepare` has to compile it
            return None

    def __enter__(self) -> "Precompiler":
        return self

    def __exit__(self, *exception: object) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)


def _spare_cores() -> int:
    """All but the one that launches kernels."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0)) - 1
    return (os.cpu_count() or 1) - 1


def _program(candidate: Candidate) -> Any:
    kernel: Any = candidate.kernel
    try:
        return kernel.program(candidate.problem, candidate.config)
    except Exception:  # it is not made of a Triton program, or `prepare` will say what is wrong
        return None


def _compile(candidate: Candidate) -> str | None:
    program = _program(candidate)
    try:
        program.compile(candidate.problem.hardware)
    except Exception as error:  # compilers fail in many ways
        return describe_error(error)
    return None
