"""Loading the native core, and choosing its instruction set."""

import ctypes
import functools
import os
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from riffle8.backends.cpu.build import FAILURE, INSTRUCTION_SETS, LIBRARY, source_digest
from riffle8.compat.torch_internals import EXTENSION_PATH

ISA_VARIABLE = "RIFFLE8_CPU_ISA"
_NAMES = [each.name for each in INSTRUCTION_SETS]
_CAPS = {name: _NAMES[: rank + 1] for rank, name in enumerate(_NAMES)} | {"avx512": _NAMES}


class MissingCoreError(Exception):
    """Says why there is no native core."""


@dataclass(frozen=True)
class Core:
    """A library's kernels for one instruction set."""

    library: ctypes.CDLL
    isa: str

    def function(self, name: str, *argument_types: type) -> Callable[..., int]:
        """ctypes releases the GIL while it runs."""
        prototype = ctypes.CFUNCTYPE(ctypes.c_int32, *argument_types)
        run = prototype.in_dll(self.library, f"riffle8_{name}_{self.isa}")

        def call(*arguments: object) -> int:
            if (calls := noted_calls.get()) is not None:
                calls.append(Call(self, name, argument_types, arguments))
            return run(*arguments)

        return call

    def __str__(self) -> str:
        return self.isa


class Call(NamedTuple):
    core: Core
    name: str
    types: tuple[type, ...]
    arguments: tuple


noted_calls: ContextVar[list[Call] | None] = ContextVar("riffle8_noted_calls", default=None)


@functools.cache
def torchs_openmp() -> tuple[int | None, ...]:
    """The functions of csrc/openmp.h, which every runtime has. Empty if torch uses none."""
    libraries = ctypes.CDLL(EXTENSION_PATH)  # a search in it goes on into all that it links
    names = "GOMP_parallel", "omp_get_thread_num"
    if not all(hasattr(libraries, name) for name in names):
        return ()
    return tuple(ctypes.cast(libraries[name], ctypes.c_void_p).value for name in names)


def lend_threads(library: ctypes.CDLL) -> None:
    library.riffle8_use_openmp((ctypes.c_void_p * 2)(*torchs_openmp()))


def load_cores(folder: Path) -> list[Core]:
    """What the library in `folder` has that this processor can run, slowest first."""
    if not (folder / LIBRARY).exists():
        if (folder / FAILURE).exists():
            cause = (folder / FAILURE).read_text().partition("\n")[0]
            raise MissingCoreError(f"was not built: {cause}")
        raise MissingCoreError("was not built: install riffle8 with pip, which compiles it")
    try:
        library = ctypes.CDLL(str(folder / LIBRARY))
    except OSError as error:
        raise MissingCoreError(f"cannot be loaded: {error}") from error
    library.riffle8_source_digest.restype = ctypes.c_char_p
    if library.riffle8_source_digest().decode() != source_digest():
        raise MissingCoreError("was built from other sources: install riffle8 again")
    lend_threads(library)
    return [
        Core(library, each.name)
        for each in INSTRUCTION_SETS
        if hasattr(library, f"riffle8_quantize_{each.name}")
        and all(library.riffle8_supports(feature.encode()) for feature in each.features)
    ]


@functools.cache
def _installed() -> Core | str:
    cap = os.environ.get(ISA_VARIABLE) or "avx512"
    if cap not in _CAPS:
        raise ValueError(f"{ISA_VARIABLE} must be one of {', '.join(_CAPS)}; got {cap!r}")
    try:
        return [each for each in load_cores(Path(__file__).parent) if each.isa in _CAPS[cap]][-1]
    except MissingCoreError as error:
        return str(error)


def active() -> Core | None:
    """The core that kernels run on, if there is one."""
    core = _installed()
    return core if isinstance(core, Core) else None


def why_missing() -> str | None:
    core = _installed()
    return None if isinstance(core, Core) else core
