"""A cache at fixed addresses, which a captured step sees in place of the caller's.

riffle8's attention reaches the caller's own pages through a table. Other attention needs one tensor
for all tokens, and a recurrent state must not move: those live here, and are lent to the caller's
cache, which therefore is current whenever someone reads it.
"""

import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import cache_utils

from riffle8.blocks import round_up
from riffle8.pages import ENTRY_FIELDS, PAGE_TOKENS, Slab
from riffle8.runtime.cache import (
    PagedLayer,
    check_form,
    form_of_layer,
    is_default,
    is_pageable,
    mixed,
    own_class_of,
)
from riffle8.runtime.quantized_cache import is_quantized, pages_of
from riffle8.runtime.step import Step, left_padding
from riffle8.tracing import NotCapturableError

_FEWEST_DENSE, _FEWEST_PAGED = 256, 8192  # tokens
_STATES = ("conv_states", "recurrent_states")
_COUNT = "cumulative_length_linear"
_HOST_INTEGERS: dict[str, Any] = {"dtype": torch.int64, "device": "cpu"}


def capacity_for(length: int) -> int:
    """A dense layer is read whole, so it grows with the text: by doubling, later by less."""
    capacity = max(1 << (length - 1).bit_length(), _FEWEST_DENSE)
    three_quarters = capacity * 3 // 4
    return three_quarters if three_quarters >= max(length, 4 * _FEWEST_DENSE) else capacity


def _attends(layer: object) -> bool:
    return isinstance(layer, cache_utils.CacheLayerMixin)


def _states_of(layer: object) -> Iterator[tuple[dict, Any]]:
    """Where it keeps each tensor of a recurrent state: a dictionary, and a key."""
    attributes = vars(layer)
    for table in (attributes[name] for name in _STATES if name in attributes):
        yield from ((table, key) for key, state in table.items() if state is not None)
    if _COUNT in attributes:
        yield attributes, _COUNT


def _places(cache: Any) -> list[tuple[dict, Any]]:
    return [place for layer in cache.layers for place in _states_of(layer)]


def _is_steady(layer: Any) -> bool:
    """Whether a step only writes its recurrent state in place, if it has one."""
    if not any(getattr(layer, "is_conv_states_initialized", {}).values()):
        return True
    return any(layer.has_previous_state.values()) and not layer.record_past


def measure(cache: Any) -> tuple[int, Hashable]:
    """Its length, and everything else that a captured step fixes about it."""
    if not is_default(cache):
        raise NotCapturableError("its cache is not the default one")
    lengths, form = set(), []
    for layer in cache.layers:
        kind, states = own_class_of(layer), (table[key] for table, key in _states_of(layer))
        form.append((kind, *((each.shape, each.dtype) for each in states)))
        if not _is_steady(layer):
            raise NotCapturableError("its recurrent state is empty, or is recorded to be undone")
        if is_pageable(layer):
            lengths.add(layer.get_seq_length())
            window = getattr(layer, "sliding_window", None)
            form.append((window, is_quantized(layer), form_of_layer(layer)))
        elif kind is not cache_utils.LinearAttentionLayer and kind.__name__ != "DummyLayer":
            raise NotCapturableError(f"its cache has a {kind.__name__} that cannot be paged")
    if len(lengths) > 1:
        raise NotCapturableError("its cache's layers differ in length")
    return max(lengths, default=0), tuple(form)


class _FixedLayer:
    """Mixed into the class of a layer with attention. The mask, not this, makes a window."""

    position: Tensor
    capacity: int
    table: Tensor
    form: tuple
    dense: Slab | None = None  # once other attention than riffle8's has asked for it

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if self.dense is None:
            self.dense = Slab.empty(0, self.capacity, keys.detach(), values.detach())
        at = self.position.view(1)
        return self.dense.keys.index_copy_(2, at, keys), self.dense.values.index_copy_(
            2, at, values
        )

    def get_seq_length(self) -> Tensor:
        return self.position

    def get_mask_sizes(self, query_length: Any) -> tuple[int, int]:
        return self.capacity, 0


class FixedStep(Step):
    plan: object = None  # of whoever runs the step, whose memory a graph points to
    model_mask: Tensor | None = None  # `mask`, as the model was given it

    def table(self, layer: Any, form: tuple) -> Tensor:
        check_form(layer.form, form)
        return layer.table


class _Cache(cache_utils.Cache):
    step: FixedStep
    is_compileable = True  # which makes transformers spell out every mask


class FixedCache:
    def __init__(self, like: Any, length: int, like_token: Tensor, has_mask: bool) -> None:
        self._batch, zeros = len(like_token), like_token.new_zeros
        self._capacity = capacity_for(length + 1)
        self._reach = max(2 * self._capacity, _FEWEST_PAGED)
        self.step = FixedStep(zeros((), dtype=torch.int64), None, None)
        if has_mask:
            self.step.mask = zeros((self._batch, self._reach), dtype=torch.bool)
            self.step.starts = zeros(self._batch, dtype=torch.int64)
        pages = self._reach // PAGE_TOKENS
        self._tables = zeros((len(like.layers), pages, ENTRY_FIELDS), dtype=torch.int64)
        self.cache = _Cache(layers=[self._fix(*each) for each in enumerate(like.layers)])
        self.cache.step = self.step
        self._layers = [each for each in self.cache.layers if _attends(each)]

        states = [table[key] for table, key in _places(like)]
        sizes = [round_up(each.nbytes, 256) for each in states]
        self.state_memory = zeros(sum(sizes), dtype=torch.uint8)  # one copy saves them all
        self._states = [
            part[: state.nbytes].view(state.dtype).view(state.shape)
            for part, state in zip(self.state_memory.split(sizes), states, strict=False)
        ]
        for (table, key), state in zip(_places(self.cache), self._states, strict=True):
            table[key] = state
        self.length = self._room = 0
        self._borrower: Callable[[], Any] = lambda: None
        self._stamps: list[object] = []

    def _fix(self, index: int, layer: Any) -> Any:
        kind = own_class_of(layer)
        fixed: Any = object.__new__(mixed(_FixedLayer, kind) if _attends(layer) else kind)
        for name, value in vars(layer).items():
            if name not in ("keys", "values", "slabs", "device_table"):
                vars(fixed)[name] = dict(value) if type(value) is dict else value
        if _attends(layer):
            fixed.position, fixed.capacity = self.step.position, self._capacity
            fixed.table, fixed.form = self._tables[index], form_of_layer(layer)
        return fixed

    @property
    def dense_tokens(self) -> int:
        return self._batch * self._capacity * any(each.dense for each in self._layers)

    def fits(self, length: int) -> bool:
        if self.dense_tokens:
            return capacity_for(length + 1) == self._capacity
        return length < self._reach

    def model_mask(self) -> Tensor | None:
        """The padding mask for transformers' own code, which is as long as a dense layer."""
        mask = None if self.step.mask is None else self.step.mask[:, : self._capacity]
        if not self._layers or not all(each.is_sliding for each in self._layers):
            return mask
        # The model may make no window of its own, and rely on what its cache forgets.
        window = max(each.sliding_window for each in self._layers)
        tokens = torch.arange(self._capacity, device=self._tables.device)
        is_kept = (tokens > self.step.position - window).expand(self._batch, -1)
        return is_kept if mask is None else mask & is_kept

    def has_states_of(self, cache: Any) -> bool:
        if not self._states:
            return True
        held = [id(table[key]) for table, key in _places(cache)]
        return held == list(map(id, self._states)) and all(map(_is_steady, cache.layers))

    def holds(self, cache: Any) -> bool:
        """Whether `cache` is as `advance` left it, with room for the next token."""
        return (
            self._borrower() is cache
            and self.length < self._room
            and self._stamps == [vars(each).get("stamp") for each in cache.layers]
            and all(vars(each).get("length", self.length) == self.length for each in cache.layers)
            and self.has_states_of(cache)
        )

    def point_at(self, cache: Any, length: int) -> None:
        """Take its pages and a copy of its states. A step may then run, and it will not notice."""
        if self._borrower() is not cache:
            self.release()
        shape = len(self._tables), length // PAGE_TOKENS + 1, ENTRY_FIELDS
        tables = torch.zeros(shape, **_HOST_INTEGERS)
        self.length, self._room = length, self._reach
        for layer, fixed, table in zip(cache.layers, self.cache.layers, tables, strict=True):
            if _attends(layer):
                pages = pages_of(layer, fixed.dense)
                pages.make_room()
                table.copy_(pages.host_table()[: len(table)])
                self._room = min(self._room, pages.slabs[-1].end)
        self._tables[:, : tables.shape[1]].copy_(tables, non_blocking=True)
        for (table, key), state in zip(_places(cache), self._states, strict=True):
            if table[key] is not state:
                state.copy_(table[key])

    def lend_to(self, cache: Any, length: int) -> None:
        self.point_at(cache, length)
        for (table, key), state in zip(_places(cache), self._states, strict=True):
            table[key] = state
        self._borrower = weakref.ref(cache)
        self._stamps = [vars(each).get("stamp") for each in cache.layers]

    def set_step(self, mask: Tensor | None) -> None:
        self.step.position.fill_(self.length)
        if mask is not None and self.step.mask is not None and self.step.starts is not None:
            self.step.starts.copy_(left_padding(self.step.mask[:, : self.length + 1].copy_(mask)))

    def advance(self, cache: Any) -> None:
        if self._layers:
            self.length += 1
        for layer in cache.layers:
            if isinstance(layer, PagedLayer):
                layer.advance()

    def release(self) -> None:
        """Give the borrower, if anyone still holds it, memory of its own."""
        cache, self._borrower = self._borrower(), lambda: None
        if cache is None:
            return
        for layer, fixed in zip(cache.layers, self.cache.layers, strict=False):
            if isinstance(layer, PagedLayer) and layer.slabs[0] is fixed.dense:
                layer.unpaged()
        lent = set(map(id, self._states))
        with torch.inference_mode(False):
            for table, key in _places(cache):
                if id(table[key]) in lent:
                    table[key] = table[key].clone()
