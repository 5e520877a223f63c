"""Native calls that are checked and written down once, and then repeated in one call.

Checking a small kernel's arguments in Python takes longer than the kernel does.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from ctypes import c_int32, c_int64, c_size_t, c_uint64, c_void_p

import torch

from riffle8.backends.cpu.core import Call, Core, noted_calls
from riffle8.backends.cpu.plans import OUT_OF_RANGE

_CALL_WORDS = 16  # a Call of csrc/recording.h


@contextlib.contextmanager
def noting_calls() -> Iterator[list[Call]]:
    """The native calls that this thread makes. They still run."""
    calls: list[Call] = []
    token = noted_calls.set(calls)
    try:
        yield calls
    finally:
        noted_calls.reset(token)


def addresses(calls: Sequence[Call]) -> set[int]:
    """Where each tensor starts that the calls read or write."""
    return {
        value
        for call in calls
        for kind, value in zip(call.types, call.arguments, strict=True)
        if kind is c_void_p and value is not None
    }


class Recording:
    """Repeats calls on the same memory, which its owner must keep for as long as it keeps this."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.calls = calls  # they hold the plans
        self._words = (c_uint64 * (len(calls) * _CALL_WORDS))()
        for number, call in enumerate(calls):
            # The last argument is the number of threads, which each replay gives anew.
            arguments = map(_word, call.types[:-1], call.arguments)
            for place, word in enumerate((_entry(call.core, call.name), *arguments)):
                self._words[number * _CALL_WORDS + place] = word
        self._replay = calls[0].core.function("replay", c_void_p, c_int64, c_int32)

    def __call__(self) -> None:
        status = self._replay(self._words, len(self.calls), torch.get_num_threads())
        if status == OUT_OF_RANGE:
            raise IndexError("a replayed call's position lies outside its cache")
        if status:
            raise MemoryError("no working memory is left for a replayed call")


@functools.cache
def _entry(core: Core, name: str) -> int:
    return c_size_t.in_dll(core.library, f"riffle8_recorded_{name}_{core.isa}").value


def _word(kind: type, value: object) -> int:
    if isinstance(value, ctypes.Structure):
        return ctypes.addressof(value)
    return int.from_bytes(kind(value), "little")
