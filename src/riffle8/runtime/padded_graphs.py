"""Replaying an encoder's layers on a CPU, for inputs so small that Python would take longer.

The tokens are padded to one of a few lengths, and the padding is masked.
"""

import logging
import threading
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from riffle8.blocks import round_up
from riffle8.ops.choice import first_backend
from riffle8.runtime import cpu_graph
from riffle8.tracing import NotCapturableError, is_traced

logger = logging.getLogger("riffle8")

Layers = Callable[[Tensor, Tensor | None, bool], Tensor]  # (x, mask, is_causal)

MOST_ELEMENTS = 1 << 16  # of an input; beyond them, Python is a tenth of the time or less
_MOST_GRAPHS = 32
_MOST_FORMS = 1024


def padded_length(tokens: int) -> int:
    """Four lengths for each doubling, so that padding adds a quarter at most."""
    return round_up(tokens, max(4, (1 << (tokens - 1).bit_length()) // 8))


class PaddedGraphs:
    """It does not keep the function, so that its owner can be that function's."""

    def __init__(self) -> None:
        self.failure: str | None = None
        self._in_use = threading.Lock()
        self._graphs: dict[Hashable, _Graph] = {}  # the latest last
        self._seen: set[Hashable] = set()

    def __call__(self, run: Layers, x: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor:
        is_wanted = x.numel() <= MOST_ELEMENTS and not self.failure and not is_traced(x)
        if is_wanted and self._in_use.acquire(blocking=False):
            try:
                if graph := self._graph(run, x, mask, is_causal):
                    return graph(x, mask)
            finally:
                self._in_use.release()
        return run(x, mask, is_causal)

    def _graph(
        self, run: Layers, x: Tensor, mask: Tensor | None, is_causal: bool
    ) -> "_Graph | None":
        batch, tokens, width = x.shape
        length, dtype, mask_shape = padded_length(tokens), torch.bool, (1, 1, 1)
        if mask is not None:
            sequences, heads, queries, keys = mask.shape
            if keys != tokens or queries not in (1, tokens):
                return None
            dtype, mask_shape = mask.dtype, (sequences, heads, length if queries > 1 else 1)
        form = batch, length, dtype, mask_shape, is_causal, first_backend.get()
        graph = self._graphs.pop(form, None)
        if graph is None:
            # Capturing costs several calls, so a form earns it by coming again.
            if form not in self._seen:
                self._seen = {form} if len(self._seen) >= _MOST_FORMS else self._seen | {form}
                return None
            # Made outside inference mode, the buffers can be written both in it and out of it.
            with torch.inference_mode(False), torch.no_grad():
                padded = torch.zeros(batch, length, width, dtype=x.dtype, device=x.device)
                own_mask = None if is_causal else padded.new_zeros(*mask_shape, length, dtype=dtype)
                try:
                    graph = _Graph(run, padded, own_mask)
                except NotCapturableError as reason:
                    self.failure = str(reason)
                    logger.info("this encoder's layers run uncaptured: %s", reason)
                    return None
            if len(self._graphs) >= _MOST_GRAPHS:
                self._seen.discard(oldest := next(iter(self._graphs)))
                del self._graphs[oldest]
        self._graphs[form] = graph
        return graph


class _Graph:
    def __init__(self, run: Layers, x: Tensor, mask: Tensor | None) -> None:
        """Without a mask it is causal, and so no token sees the padding."""
        self._x, self._mask = x, mask
        self._replay = cpu_graph.capture(lambda: run(x, mask, mask is None), x.device)

    def __call__(self, x: Tensor, mask: Tensor | None) -> Tensor:
        tokens, own = x.shape[1], self._mask
        self._x.zero_()[:, :tokens] = x
        if own is not None:
            own.fill_(False if own.dtype is torch.bool else -torch.inf)
            own[:, :, :tokens, :tokens] = True if mask is None else mask
        return self._replay()[:, :tokens].clone(memory_format=torch.contiguous_format)
