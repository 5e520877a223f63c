"""The backends, fastest first. Each is imported when a device first needs it."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass

from riffle8.backends.kernel import Kernel
from riffle8.hardware import Capabilities

_CDNA = ("gfx942", "gfx950")


@dataclass(frozen=True)
class Backend:
    name: str
    needs: str
    runs_on: Callable[[Capabilities], bool]

    def unavailable(self, hardware: Capabilities) -> str | None:
        """Why this backend cannot serve `hardware`, or None if it can."""
        if not self.runs_on(hardware):
            return f"needs {self.needs}"
        return _import(self.name)[1]

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return _import(self.name)[0]


BACKENDS = {
    each.name: each
    for each in (
        Backend("hopper", "an sm_90 GPU", lambda hardware: hardware.arch == "sm_90"),
        Backend("cdna", "a gfx942 or gfx950 GPU", lambda hardware: hardware.arch in _CDNA),
        Backend("gpu", "an NVIDIA or AMD GPU", lambda hardware: hardware.is_gpu),
        Backend("cpu", "a CPU", lambda hardware: hardware.vendor == "cpu"),
        Backend("reference", "nothing", lambda hardware: True),
    )
}


@functools.cache
def _import(name: str) -> tuple[tuple[Kernel, ...], str | None]:
    try:
        return importlib.import_module(f"{__name__}.{name}").KERNELS, None
    except Exception as error:  # a Triton of another version can fail in any way
        return (), f"cannot be imported ({type(error).__name__}: {error})"
