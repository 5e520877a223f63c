"""Other builds of the native core: with sanitizers, and for instructions that are not here."""

import ctypes
from pathlib import Path

from riffle8.backends.cpu.build import INSTRUCTION_SETS, LIBRARY, compile_library
from riffle8.backends.cpu.core import Core, lend_threads
from tests.support import installed_cores

_EMULATED = ("avxvnni", "avx512vnni", "avx512bf16", "avx512vbmi")  # see core_for_tests.h


def runnable_sets():
    """The instruction sets that this processor has, the emulated instructions aside."""
    native = [each for each in INSTRUCTION_SETS if each.name in installed_cores()]
    present = {feature for each in native for feature in each.features} | set(_EMULATED)
    return [each for each in INSTRUCTION_SETS if native and present.issuperset(each.features)]


def emulated_sets():
    """AVX2 is enough to emulate all the others, if slowly."""
    missing = [each for each in INSTRUCTION_SETS if each.name not in installed_cores()]
    return missing if "avx2" in installed_cores() else []


def build(folder, instruction_sets, flags=()):
    header = str(Path(__file__).with_name("core_for_tests.h"))
    is_x86 = any(each.features for each in instruction_sets)
    absent = _EMULATED if "avx512_base" in installed_cores() else (*_EMULATED, "avx512f")
    forbidden = [f"-mno-{feature}" for feature in absent if is_x86]
    compile_library(folder / LIBRARY, ["-include", header, *forbidden, *flags], instruction_sets)


def load(folder):
    library = ctypes.CDLL(str(folder / LIBRARY))
    lend_threads(library)
    names = (each.name for each in INSTRUCTION_SETS)
    return [Core(library, name) for name in names if hasattr(library, f"riffle8_quantize_{name}")]
