"""Replaying an encoder's whole pass on a CPU, for inputs so small that Python would take longer.

Where the model allows it, a text is padded to one of a few lengths, and the padding is masked. A
batch of short texts is replayed a few at a time, so that its activations stay in the cache.
"""

import logging
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from riffle8.blocks import ceil_div, round_up
from riffle8.runtime import cpu_graph
from riffle8.tracing import is_traced, reason_for

logger = logging.getLogger("riffle8")

MOST_ELEMENTS = 1 << 17  # of the hidden states; beyond them, Python is a small part of the time
_PIECE_ROWS_A_THREAD = 64  # enough to hide the reading of the weights
_MOST_GRAPHS = 32
_MOST_FORMS = 1024
_MASK = "attention_mask"
_PADDED = {"input_ids", "token_type_ids", _MASK}
_SCALARS = (bool, int, float, str)


def padded_length(tokens: int) -> int:
    """Four lengths for each doubling, so that padding adds a quarter at most."""
    return round_up(tokens, max(4, (1 << (tokens - 1).bit_length()) // 8))


class EncoderGraphs:
    def __init__(
        self, forward: Callable[..., Any], width: int, mask_dtype: torch.dtype | None
    ) -> None:
        """`mask_dtype` is what attention takes, if the model's results do not notice padding."""
        self.failure: str | None = None  # the latest
        self._forward, self._width, self._mask_dtype = forward, width, mask_dtype
        self._in_use = threading.Lock()
        self._graphs: dict[Hashable, _Graph] = {}  # the latest last
        self._is_wanted: dict[Hashable, bool] = {}  # of the forms that have come and have no graph

    def __call__(self, inputs: dict[str, Any]) -> Any:
        """No input is None."""
        if not self._in_use.acquire(blocking=False):
            return self._forward(**inputs)
        try:
            return self._run(inputs)
        finally:
            self._in_use.release()

    def _run(self, inputs: dict[str, Any]) -> Any:
        tensors = {name: each for name, each in inputs.items() if type(each) not in _SCALARS}
        if (shapes := self._shapes(tensors)) is None:
            return self._forward(**inputs)
        if _MASK in shapes and (batch := shapes[_MASK][0]) > (count := self._piece(shapes[_MASK])):
            return self._run_in_pieces(inputs, tensors, batch, count)
        form = tuple(
            (name, shapes[name], each.dtype) if name in shapes else (name, each)
            for name, each in inputs.items()
            if name != _MASK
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
        self._is_wanted.setdefault(form, output[0].numel() <= MOST_ELEMENTS)
        return output

    def _piece(self, shape: tuple[int, ...]) -> int:
        """How many of these texts to run at a time."""
        batch, length = shape
        count = ceil_div(_PIECE_ROWS_A_THREAD * max(torch.get_num_threads(), 2), length)
        return count if count * length * self._width <= MOST_ELEMENTS else batch

    def _run_in_pieces(
        self, inputs: dict[str, Any], tensors: dict[str, Tensor], batch: int, count: int
    ) -> Any:
        outputs = []
        for start in range(0, batch, count):
            piece = inputs | {name: each[start : start + count] for name, each in tensors.items()}
            # What is left over has no graph, or there would be one for every remainder.
            outputs.append(self._run(piece) if start + count <= batch else self._forward(**piece))
        columns = zip(*map(_results_of, outputs), strict=True)
        return _like(outputs[0], [None if each[0] is None else torch.cat(each) for each in columns])

    def _shapes(self, tensors: dict[str, Any]) -> dict[str, tuple[int, ...]] | None:
        """Of a graph's buffers, among which a mask means padding. None if no graph can serve."""
        if any(type(t) is not Tensor or not t.is_cpu or is_traced(t) for t in tensors.values()):
            return None
        shapes, ids = {name: tuple(each.shape) for name, each in tensors.items()}, "input_ids"
        if _MASK in shapes and shapes[_MASK] != shapes.get(ids):
            return None
        is_text = len(shape := shapes.get(ids, ())) == 2 and set(shapes.values()) == {shape}
        if self._mask_dtype and is_text and 0 not in shape and shapes.keys() <= _PADDED:
            return dict.fromkeys((*shapes, _MASK), (shape[0], padded_length(shape[1])))
        # transformers would look at a mask's values, which no graph does again.
        return shapes if shapes.pop(_MASK, None) is None or tensors[_MASK].all() else None

    def _capture(self, form: Hashable, inputs: dict[str, Any], shapes: dict) -> "_Graph | None":
        try:
            graph = _Graph(self._forward, inputs, shapes, self._mask_dtype)
        except Exception as error:  # a fault of the model's own will recur in the plain call
            self.failure, self._is_wanted[form] = reason_for(error), False
            logger.info("this encoder runs uncaptured: %s", self.failure)
            return None
        del self._is_wanted[form]
        if len(self._graphs) >= _MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        return graph


class _Graph:
    # Made outside inference mode, the buffers can be written both in it and out of it.
    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(
        self,
        forward: Callable[..., Any],
        inputs: dict[str, Any],
        shapes: dict[str, tuple[int, ...]],
        mask_dtype: torch.dtype | None,
    ) -> None:
        self._buffers = {n: inputs[n].new_zeros(s) for n, s in shapes.items() if n != _MASK}
        self._mask = None
        if _MASK in shapes:  # with four axes, transformers passes it on as it is
            self._mask = self._buffers["input_ids"].to(mask_dtype, copy=True)[:, None, None]
        arguments = {name: each for name, each in inputs.items() if name != _MASK} | self._buffers
        if self._mask is not None:
            arguments[_MASK] = self._mask

        def step() -> tuple[Tensor, ...]:
            self._output = forward(**arguments)
            return _results_of(self._output)

        self._replay = cpu_graph.capture(step, torch.device("cpu"))

    def __call__(self, tensors: dict[str, Tensor]) -> Any:
        if self._mask is None:
            for name, buffer in self._buffers.items():
                buffer.copy_(tensors[name])
            results = [each if each is None else each.clone() for each in self._replay()]
        else:
            tokens = tensors["input_ids"].shape[1]
            for name, buffer in self._buffers.items():
                buffer.zero_()[:, :tokens] = tensors[name]
            _fill_mask(self._mask, tensors.get(_MASK), tokens)
            states, *rest = self._replay()
            results = [states[:, :tokens].clone(), *(e if e is None else e.clone() for e in rest)]
        return _like(self._output, results)


def _results_of(output: Any) -> tuple[Any, ...]:
    return output if isinstance(output, tuple) else tuple(output.values())


def _like(output: Any, results: list[Any]) -> Any:
    if isinstance(output, tuple):
        return tuple(results)
    return type(output)(**dict(zip(output, results, strict=True)))


def _fill_mask(own: Tensor, given: Tensor | None, tokens: int) -> None:
    if own.dtype is torch.bool:
        own.zero_()[:, 0, 0, :tokens] = True if given is None else given
        return
    text = own.fill_(-torch.inf)[:, 0, 0, :tokens].zero_()
    if given is not None:
        text.masked_fill_(given == 0, torch.finfo(own.dtype).min)
