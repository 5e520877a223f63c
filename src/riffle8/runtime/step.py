"""Where a one-token step stands in its cache."""

from typing import Any

import torch
from torch import Tensor

from riffle8.runtime.cache import check_form, form_of_layer
from riffle8.runtime.quantized_cache import pages_of


class Step:
    """What one-token attention needs to know of a cache, as tensors on its device."""

    def __init__(self, position: Tensor, mask: Tensor | None, starts: Tensor | None) -> None:
        self.position, self.mask, self.starts = position, mask, starts
        self._counters: dict[int, Tensor] = {}

    def counters(self, count: int) -> Tensor:
        """Zeros, which attention leaves as zeros. So a graph has them from its rehearsal."""
        if count not in self._counters:
            self._counters[count] = self.position.new_zeros(count, dtype=torch.int32)
        return self._counters[count]

    def table(self, layer: Any, form: tuple) -> Tensor:
        """Of one of the cache's layers, which takes the new token as added."""
        check_form(form_of_layer(layer), form)
        pages = pages_of(layer)
        table = pages.table()
        pages.advance()
        return table

    @staticmethod
    def at(length: int, mask: Tensor | None, device: torch.device) -> "Step":
        position = torch.full((), length, device=device)
        if mask is None:
            return Step(position, None, None)
        mask = mask.to(device, torch.bool).contiguous()
        return Step(position, mask, left_padding(mask))


def left_padding(mask: Tensor) -> Tensor:
    return mask.view(torch.uint8).argmax(1)
