"""The instruction set, after AMD's CDNA 3 and CDNA 4 ISA guides.

To add an instruction, extend a table, or write a function under `@models`.
"""

from tests.support.amd_emulator.instructions import (  # noqa: F401  (each registers its instructions)
    control,
    lanes,
    matrix,
    packed,
    scalar,
    transfers,
    vector,
)
from tests.support.amd_emulator.instructions.registry import MODELS

__all__ = ["MODELS"]
