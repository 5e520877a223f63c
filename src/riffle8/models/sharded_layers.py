"""Layers that hold a slice of their weight, and exchange results to act as the whole.

Each class here is mixed into a layer's own. Hooks would do the same, but would end fusion and
graph capture.
"""

import functools
from typing import Any, TypeGuard, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from riffle8.ops.ranks import Ranks

LayerT = TypeVar("LayerT", bound=nn.Module)


class Exchanging(nn.Module):
    ranks: Ranks
    whole_size: int  # of the axis that was cut


class RowParallel(Exchanging):
    """A linear layer with some of the inputs, which it quantizes by their own largest magnitude."""

    weight: Tensor
    bias: Tensor | None

    @property
    def own_bias(self) -> Tensor | None:
        """Every rank holds the bias, and one adds it."""
        return self.bias if self.ranks.rank == 0 else None

    def forward(self, input: Tensor) -> Tensor:
        return self.ranks.sum(F.linear(input, self.weight, self.own_bias))


class SplitsInput(RowParallel):
    """The same, where it is given all the inputs."""

    def forward(self, input: Tensor) -> Tensor:
        own = self.ranks.share(self.whole_size)
        return super().forward(input[..., own.start : own.stop])


class GathersOutput(Exchanging):
    """A linear layer with some of the outputs, where all are wanted."""

    def forward(self, input: Tensor) -> Tensor:
        return self.ranks.join(super().forward(input), self.whole_size)


class SumsOutput(Exchanging):
    """Experts that each have some of their intermediate channels."""

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.ranks.sum(super().forward(*args, **kwargs))


class EmbedsOwnTokens(Exchanging):
    """An embedding with some of the vocabulary."""

    def forward(self, input: Tensor) -> Tensor:
        own = self.ranks.share(self.whole_size)
        # An id outside the whole vocabulary stays outside this part, so every rank refuses it.
        is_known = (input >= 0) & (input < self.whole_size)
        is_elsewhere = is_known & ((input < own.start) | (input >= own.stop))
        vectors = super().forward(torch.where(is_elsewhere, 0, input - own.start))
        return self.ranks.sum(vectors.masked_fill(is_elsewhere.unsqueeze(-1), 0))


def mix_in(module: nn.Module, kind: type[Exchanging], ranks: Ranks, whole_size: int) -> None:
    classes: tuple[Any, Any] = kind, type(module)
    module.__class__ = _mixed(*classes)
    vars(module).update(ranks=ranks, whole_size=whole_size)


@functools.cache
def _mixed(kind: type[Exchanging], own_class: type[nn.Module]) -> type[nn.Module]:
    return type(f"{kind.__name__}{own_class.__name__}", (kind, own_class), {"__module__": __name__})


def is_row_parallel(layer: object, own_class: type[LayerT]) -> TypeGuard[LayerT]:
    return type(layer).__bases__ == (RowParallel, own_class)


def is_sharded(model: nn.Module) -> bool:
    return any(isinstance(module, Exchanging) for module in model.modules())
