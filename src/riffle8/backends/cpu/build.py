"""Compiling the native core. setup.py runs this file alone, so it imports nothing of riffle8."""

import hashlib
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).with_name("csrc")
LIBRARY = "libriffle8.so"
FAILURE = "build_failure.txt"  # left in the library's place, for `riffle8 info`

# Contraction would fuse multiplications and additions that the reference rounds one by one.
_FLAGS = "-std=c++17 -O2 -ffp-contract=off -fno-trapping-math -fno-math-errno"
_FLAGS += " -fPIC -fvisibility=hidden -fno-exceptions -fno-rtti"


class InstructionSet(NamedTuple):
    name: str
    vector_bytes: int
    features: tuple[str, ...] = ()  # by the compiler's names; the processor must have them all

    @property
    def flags(self) -> list[str]:
        options = [f"-m{each}" for each in self.features]
        if "dotprod" in self.features:
            options = ["+".join(("-march=armv8.2-a", *self.features))]
        return [
            f"-DRIFFLE8_ISA={self.name}",
            f"-DRIFFLE8_VECTOR_BYTES={self.vector_bytes}",
            f"-DRIFFLE8_VNNI={int(any(each.endswith('vnni') for each in self.features))}",
            f"-DRIFFLE8_BF16={int('avx512bf16' in self.features)}",
            *options,
        ]


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512dq", "avx512bw", "avx512vl")
INSTRUCTION_SETS = (  # slowest first
    InstructionSet("portable", 16),
    InstructionSet("neon_dot", 16, ("dotprod",)),
    InstructionSet("neon_i8mm", 16, ("dotprod", "i8mm")),
    InstructionSet("avx2", 32, _AVX2),
    InstructionSet("avx2_vnni", 32, (*_AVX2, "avxvnni")),
    InstructionSet("avx512_base", 64, _AVX512),
    InstructionSet("avx512_vnni", 64, (*_AVX512, "avx512vnni")),
    InstructionSet("avx512_bf16", 64, (*_AVX512, "avx512vnni", "avx512bf16", "avx512vbmi")),
)


class BuildError(Exception):
    """The compiler is missing, or refused the sources."""


def source_digest() -> str:
    """Tells a library from one of other sources, whose structures may be laid out otherwise."""
    files = sorted(each for each in SOURCES.iterdir() if each.suffix in (".h", ".cpp"))
    return hashlib.sha256(b"".join(each.read_bytes() for each in files)).hexdigest()[:16]


def compile_library(
    target: Path,
    extra_flags: Sequence[str] = (),
    instruction_sets: Sequence[InstructionSet] = INSTRUCTION_SETS,
) -> None:
    """Build `target` with every one of `instruction_sets` that the compiler knows."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        probe = Path(folder, "probe.cpp")
        probe.write_text("int probe;\n")

        def accepts(flags: Sequence[str]) -> bool:
            try:
                _compiler("-Werror", "-shared", "-fPIC", *flags, probe, "-o", f"{probe}.so")
            except BuildError:
                return False
            return True

        common = [*_FLAGS.split(), *extra_flags]
        units = {"processor": ("processor.cpp", [f'-DRIFFLE8_SOURCE_DIGEST="{source_digest()}"'])}
        for each in reversed(instruction_sets):  # the longest compilations first
            if not each.features or accepts(each.flags):
                units[each.name] = ("kernels.cpp", each.flags)

        def compile_unit(name: str) -> Path:
            (source, flags), output = units[name], Path(folder, f"{name}.o")
            _compiler(*flags, *common, "-c", SOURCES / source, "-o", output)
            return output

        objects = list(pool.map(compile_unit, units))
        target.unlink(missing_ok=True)  # a running process may have the old file mapped
        _compiler(*common, "-shared", *objects, "-o", target)


def _compiler(*arguments: str | Path) -> None:
    command = shlex.split(os.environ.get("CXX") or "c++")
    try:
        result = subprocess.run([*command, *arguments], capture_output=True, text=True)
    except OSError as error:
        raise BuildError(f"no C++ compiler was found ({command[0]}: {error.strerror})") from error
    if result.returncode:
        errors = [line for line in result.stderr.splitlines() if "error" in line]
        cause = errors[0] if errors else f"exit status {result.returncode}"
        raise BuildError(f"{command[0]} failed ({cause})\n{result.stderr}")
