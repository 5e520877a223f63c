"""Native calls that are checked and written down once, and then repeated in one call.

Checking a small kernel's arguments in Python takes longer than the kernel does.
"""

import bisect
import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from ctypes import c_int32, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any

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


def reuse_memory(calls: Sequence[Call], scratch: dict[int, int]) -> tuple[list[Call], set[int]]:
    """The calls, with each buffer moved into one of its size whose last reader has run.

    So a replay's activations stay in the cache. `scratch` has the start and size of each buffer
    that may move. The starts of those that are no longer used come back too.
    """
    starts = sorted(scratch)

    def buffer_of(kind: type, value: Any) -> int | None:
        index = bisect.bisect(starts, value) - 1 if kind is c_void_p and value else -1
        is_within = index >= 0 and value - starts[index] < scratch[starts[index]]
        return starts[index] if is_within else None

    uses = [list(map(buffer_of, call.types, call.arguments)) for call in calls]
    last_use = {start: number for number, used in enumerate(uses) for start in used}
    places: dict[int, int] = {}
    free: dict[int, list[int]] = {size: [] for size in scratch.values()}
    moved = []
    for number, (call, used) in enumerate(zip(calls, uses, strict=True)):
        own = dict.fromkeys(filter(None, used))
        for start in own:
            if start not in places:
                places[start] = (free[scratch[start]] or [start]).pop()
        pairs = zip(call.arguments, used, strict=True)
        arguments = (value + places[start] - start if start else value for value, start in pairs)
        moved.append(call._replace(arguments=tuple(arguments)))
        for start in own:
            if last_use[start] == number:
                free[scratch[start]].append(places[start])
    return moved, places.keys() - places.values()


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
