"""Replaying an encoder's whole pass, for inputs so small that Python would take longer.

Where the model allows it, texts are padded to one of a few sizes, and the padding is masked. A CPU
replays a batch of short texts a few at a time, so that their activations stay in its cache.
"""

import logging
import math
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from riffle8.blocks import ceil_div, next_power_of_two, round_up
from riffle8.runtime.encoder_graph import MASK, EncoderGraph, GpuMemory, like_output, results_of
from riffle8.tracing import is_traced, reason_for

logger = logging.getLogger("riffle8")

_PIECE_ROWS_A_THREAD = 64  # enough to hide the reading of the weights
_MOST_FORMS = 1024
_PADDED = {"input_ids", "token_type_ids", MASK}
_SCALARS = (bool, int, float, str)


class Limits(NamedTuple):
    elements: int  # of the hidden states; beyond them, Python is a small part of the time
    graphs: int


LIMITS = {"cpu": Limits(1 << 17, 32), "cuda": Limits(1 << 22, 96)}


class Padding(NamedTuple):
    """For a model whose results do not notice it."""

    mask_dtype: torch.dtype  # as its attention takes it
    most_tokens: int


def padded_shape(batch: int, tokens: int, device: torch.device) -> tuple[int, int]:
    """A CPU pays for every row, and a GPU hardly at all while it has few."""
    if device.type == "cpu":
        return batch, _rounded(tokens, 4, sizes_a_doubling=4)
    return _rounded(batch, 1, sizes_a_doubling=2), _rounded(tokens, 16, sizes_a_doubling=2)


def _rounded(size: int, least_step: int, sizes_a_doubling: int) -> int:
    return round_up(size, max(least_step, next_power_of_two(size) // (2 * sizes_a_doubling)))


class EncoderGraphs:
    def __init__(
        self, forward: Callable[..., Any], width: int, padding: Padding | None, device: torch.device
    ) -> None:
        self.failure: str | None = None  # the latest
        self._forward, self._width, self._padding, self._device = forward, width, padding, device
        self._limits, self._in_use = LIMITS[device.type], threading.Lock()
        self._memory: GpuMemory | None = None
        self._graphs: dict[Hashable, EncoderGraph] = {}  # the latest last
        self._is_wanted: dict[Hashable, bool] = {}  # of the forms that have come and have no graph

    def __call__(self, inputs: dict[str, Any]) -> Any:
        """No input is None."""
        is_captured = self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        if is_captured or not self._in_use.acquire(blocking=False):
            return self._forward(**inputs)
        try:
            return self._run(inputs)
        finally:
            self._in_use.release()

    def _run(self, inputs: dict[str, Any]) -> Any:
        tensors = {name: each for name, each in inputs.items() if type(each) not in _SCALARS}
        if (shapes := self._shapes(tensors)) is None:
            return self._forward(**inputs)
        if MASK in shapes and (batch := shapes[MASK][0]) > (count := self._piece(shapes[MASK])):
            return self._run_in_pieces(inputs, tensors, batch, count)
        form = tuple(
            (name, shapes[name], each.dtype) if name in shapes else (name, each)
            for name, each in inputs.items()
            if name != MASK
        )
        graph = self._graphs.pop(form, None)
        # Capturing costs several calls, so a form earns it by coming again.
        if graph is None and self._is_wanted.get(form):
            graph = self._capture(form, inputs, shapes)
        if graph is not None:
            self._graphs[form] = graph
            return graph(tensors)
        output = self._forward(**inputs)
        if len(self._is_wanted) >= _MOST_FORMS:
            self._is_wanted.clear()
        elements = math.prod(shapes[MASK]) * self._width if MASK in shapes else output[0].numel()
        self._is_wanted.setdefault(form, elements <= self._limits.elements)
        return output

    def _piece(self, shape: tuple[int, ...]) -> int:
        """How many of these texts to run at a time."""
        batch, length = shape
        count = ceil_div(_PIECE_ROWS_A_THREAD * max(torch.get_num_threads(), 2), length)
        is_small = count * length * self._width <= self._limits.elements
        return count if is_small and self._device.type == "cpu" else batch

    def _run_in_pieces(
        self, inputs: dict[str, Any], tensors: dict[str, Tensor], batch: int, count: int
    ) -> Any:
        outputs = []
        for start in range(0, batch, count):
            piece = inputs | {name: each[start : start + count] for name, each in tensors.items()}
            # What is left over has no graph, or there would be one for every remainder.
            outputs.append(self._run(piece) if start + count <= batch else self._forward(**piece))
        columns = zip(*map(results_of, outputs), strict=True)
        return like_output(
            outputs[0], [None if each[0] is None else torch.cat(each) for each in columns]
        )

    def _shapes(self, tensors: dict[str, Any]) -> dict[str, tuple[int, ...]] | None:
        """Of a graph's buffers, among which a mask means padding. None if no graph can serve."""
        for each in tensors.values():
            if type(each) is not Tensor or each.device != self._device or is_traced(each):
                return None
        shapes, ids = {name: tuple(each.shape) for name, each in tensors.items()}, "input_ids"
        if MASK in shapes and shapes[MASK] != shapes.get(ids):
            return None
        is_text = len(shape := shapes.get(ids, ())) == 2 and set(shapes.values()) == {shape}
        if self._padding and is_text and 0 not in shape and shapes.keys() <= _PADDED:
            batch, tokens = padded_shape(shape[0], shape[1], self._device)
            padded = batch, max(min(tokens, self._padding.most_tokens), shape[1])
            return dict.fromkeys((*shapes, MASK), padded)
        # transformers would look at a mask's values, which no graph does again.
        return shapes if shapes.pop(MASK, None) is None or tensors[MASK].all() else None

    def _capture(self, form: Hashable, inputs: dict[str, Any], shapes: dict) -> EncoderGraph | None:
        if self._device.type == "cuda" and not self._graphs:  # a pool ends with its last graph
            self._memory = GpuMemory(self._device)
        mask_dtype = self._padding.mask_dtype if self._padding else None
        try:
            graph = EncoderGraph(self._forward, inputs, shapes, mask_dtype, self._memory)
        except Exception as error:  # a fault of the model's own will recur in the plain call
            self.failure, self._is_wanted[form] = reason_for(error), False
            logger.info("this encoder runs uncaptured: %s", self.failure)
            return None
        del self._is_wanted[form]
        if len(self._graphs) >= self._limits.graphs:
            del self._graphs[next(iter(self._graphs))]
        return graph
