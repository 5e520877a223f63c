"""Handing freed memory back to the system."""

import ctypes
import sys

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_freed_memory() -> None:
    """glibc keeps the holes that replaced weights leave, which can add up to half a model."""
    if _trim is not None:
        _trim(0)
