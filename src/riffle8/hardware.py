"""What each architecture can do, and which one a device is."""

import functools
import re
from dataclasses import dataclass, replace
from typing import Literal

import torch

from riffle8.compat.torch_internals import constant_when_compiled

_OCP, _FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
_KIB = 1024

# The GPUs on which riffle8's tests have passed, and with which releases of Triton.
RUN_WITH_TRITON = {"sm_90": ("3.6",)}


@dataclass(frozen=True)
class Capabilities:
    """Facts about one architecture. `arch`, `fp8` and `int8` are public."""

    arch: str
    vendor: Literal["nvidia", "amd", "cpu", "other"]
    fp8: torch.dtype | None = None  # the e4m3 dialect that its matrix units multiply
    int8: bool = True
    lanes: int = 32
    shared_memory: int = 64 * _KIB  # the most that one program may use
    processors: int = 64  # SMs or compute units; a real device reports its own count
    layout: str = "plain"  # the order in which its fastest kernels read 8-bit weights

    @property
    def is_gpu(self) -> bool:
        return self.vendor in ("nvidia", "amd")

    @property
    def has_been_run(self) -> bool:
        """Whether riffle8's tests have passed on the real thing. docs/hardware.md has the rest."""
        return self.arch == "cpu" or self.arch in RUN_WITH_TRITON

    @property
    def fnuz(self) -> bool:
        return self.fp8 == _FNUZ

    @property
    def dependent_launch(self) -> bool:
        """Whether a kernel can start before the one that it depends on has finished."""
        return self.vendor == "nvidia" and int(self.arch.removeprefix("sm_")) >= 90


ARCHITECTURES = {
    each.arch: each
    for each in (
        Capabilities("cpu", "cpu", layout="cpu"),
        Capabilities("sm_80", "nvidia", shared_memory=163 * _KIB, processors=108),
        Capabilities("sm_86", "nvidia", shared_memory=99 * _KIB, processors=82),
        Capabilities("sm_89", "nvidia", _OCP, shared_memory=99 * _KIB, processors=128),
        Capabilities(
            "sm_90", "nvidia", _OCP, shared_memory=227 * _KIB, processors=132, layout="hopper"
        ),
        Capabilities("sm_100", "nvidia", _OCP, shared_memory=227 * _KIB, processors=148),
        Capabilities("sm_120", "nvidia", _OCP, shared_memory=99 * _KIB, processors=170),
        Capabilities("gfx908", "amd", lanes=64, processors=120),
        Capabilities("gfx90a", "amd", lanes=64, processors=104),
        Capabilities("gfx942", "amd", _FNUZ, lanes=64, processors=304, layout="mfma16"),
        Capabilities(
            "gfx950",
            "amd",
            _OCP,
            lanes=64,
            shared_memory=160 * _KIB,
            processors=256,
            layout="mfma16",
        ),
        Capabilities("gfx1100", "amd", processors=96),
        Capabilities("gfx1200", "amd", _OCP, processors=64),
    )
}
# Those that riffle8 treats as one of the above. The compiler knows each of these names.
RELATIVES = {
    "sm_87": "sm_80",
    "sm_103": "sm_100",
    "sm_121": "sm_120",
    **{f"gfx11{model}": "gfx1100" for model in ("01", "02", "03", "50", "51", "52", "53")},
    **{f"gfx12{model}": "gfx1200" for model in ("01", "50")},
}


def capabilities(arch: str | None = None) -> Capabilities:
    """What `arch` ("sm_90", "gfx942", "cpu", ...) multiplies; by default, this machine's device."""
    if arch is None:
        return capabilities_of(default_device())
    if not isinstance(arch, str):
        raise TypeError(f"arch must be a string such as 'sm_90', got {type(arch).__name__}")
    # ROCm appends features (gfx942:sramecc+:xnack-), and CUDA a letter (sm_90a).
    name = re.sub(r":.*|(?<=\d)[af]$" if arch.startswith("sm_") else ":.*", "", arch)
    if name in ARCHITECTURES:
        return ARCHITECTURES[name]
    if name in RELATIVES:
        return replace(ARCHITECTURES[RELATIVES[name]], arch=name)
    if re.fullmatch(r"sm_\d{2,3}", name):
        number = int(name[3:])
        return Capabilities(name, "nvidia", _OCP if number >= 89 else None, int8=number >= 80)
    if re.fullmatch(r"gfx1[12]\w\w", name):
        return replace(ARCHITECTURES[f"{name[:5]}00"], arch=name)
    if re.fullmatch(r"gfx[0-9a-f]{3,4}", name):
        return Capabilities(name, "amd", int8=False, lanes=64 if len(name) == 6 else 32)
    raise ValueError(f"unknown architecture {arch!r}; expected a name like 'sm_90' or 'gfx942'")


def default_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def resolve_device(device: torch.device | str | int | None) -> torch.device:
    if device is None:
        return default_device()
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(
            f"device {str(device)!r} cannot be used: {str(error).splitlines()[0]}"
        ) from error


@functools.cache
def capabilities_of(device: torch.device) -> Capabilities:
    if device.type == "cpu":
        return ARCHITECTURES["cpu"]
    if device.type != "cuda":
        return Capabilities(device.type, "other", int8=False)
    card = torch.cuda.get_device_properties(device)
    found = capabilities(card.gcnArchName if torch.version.hip else f"sm_{card.major}{card.minor}")
    # On RDNA, torch counts workgroup processors, which are pairs of compute units.
    pairs = found.vendor == "amd" and found.lanes == 32
    return replace(found, processors=card.multi_processor_count * (2 if pairs else 1))


@constant_when_compiled
def uses_fnuz(device: torch.device) -> bool:
    return capabilities_of(device).fnuz
