"""Runs the assembly that Triton emits for gfx942 and gfx950, on CPU tensors.

It checks results, bounds, wait counts and barriers. It knows nothing of time, and whatever it does
not model raises `Unsupported`. docs/hardware.md says what a pass does and does not prove.
"""

from tests.support.amd_emulator.device import emulate
from tests.support.amd_emulator.errors import MemoryFault, MissingWait, Race, Unsupported

__all__ = ["MemoryFault", "MissingWait", "Race", "Unsupported", "emulate"]
