"""Linear layers that read the same input, run as one product where they can be."""

import itertools
from collections import Counter
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from riffle8.host_memory import release_freed_memory
from riffle8.models.call import NotFusableError, Operand, for_each_token, require
from riffle8.models.merge import Spans, merge, merge_floats
from riffle8.models.sharded_layers import is_row_parallel
from riffle8.nn.linear import Linear
from riffle8.ops.float_linear import float_linear
from riffle8.ops.linear import linear
from riffle8.ops.target import Target
from riffle8.runtime.watch import why_not_stock
from riffle8.tensor import PackedTensor


class Projections:
    """Each layer is called, and the results are put side by side."""

    target: Target | None = None  # what the input may be quantized to
    keeps_rows_apart = False  # no row's result depends on another row

    def __init__(self, layers: Sequence[Any], reason: str) -> None:
        self._layers, self._reason = layers, reason

    def __call__(self, x: Operand, dtype: torch.dtype) -> tuple[Tensor, Spans]:
        """The results, and where each layer's lies along their last axis."""
        results = [for_each_token(layer(x.values), x.values) for layer in self._layers]
        sizes = [each.shape[-1] for each in results]
        spans = tuple(zip(itertools.accumulate(sizes, initial=0), sizes, strict=False))
        return torch.cat(results, -1) if len(results) > 1 else results[0], spans

    def describe(self, names: str) -> str:
        return f"{names} are called, because {self._reason}"


class _Floats(Projections):
    keeps_rows_apart = True

    def __init__(self, layers: Sequence[nn.Linear]) -> None:
        self._weight, self._bias, self._spans = merge_floats(layers)

    def __call__(self, x: Operand, dtype: torch.dtype) -> tuple[Tensor, Spans]:
        return float_linear(x.values, self._weight, self._bias), self._spans

    def describe(self, names: str) -> str:
        return f"{names} are one product, in floats"


class _Packed(Projections):
    def __init__(self, layers: Sequence[Any]) -> None:
        self._weight, self._bias, self._spans = merge(layers)
        if len(layers) > 1:
            release_freed_memory()  # the parts' old weights, before the next merge takes more
        self._ranks = getattr(layers[0], "ranks", None)
        if self._ranks is not None:
            self._bias = layers[0].own_bias
        self.target = Target.input_of(self._weight)
        is_by_row = self.target is not None or self._weight.spec.input_block is None
        self.keeps_rows_apart = is_by_row and self._ranks is None

    def __call__(self, x: Operand, dtype: torch.dtype) -> tuple[Tensor, Spans]:
        scale, block = x.scale, None
        if scale is not None and self.target is not None:
            scale, block = self.target.for_product(x.values, scale)
        y = linear(x.values, scale, block, self._weight, self._bias, dtype, False)
        return y if self._ranks is None else self._ranks.sum(y), self._spans

    def describe(self, names: str) -> str:
        return f"{names} are one product"


def shared_weights(stack: nn.Module) -> set[int]:
    """The ids of the weights that several layers use, which must not move."""
    uses = Counter(id(each.weight) for each in stack.modules() if isinstance(each, nn.Linear))
    return {key for key, count in uses.items() if count > 1}


def project(owner: nn.Module, names: Sequence[str], shared: set[int]) -> Projections:
    layers = [attrgetter(name)(owner) for name in names]
    try:
        for name, layer in zip(names, layers, strict=True):
            is_plain = type(layer) in (Linear, nn.Linear) or is_row_parallel(layer, Linear)
            require(is_plain, f"{name} is a {type(layer).__module__}.{type(layer).__name__}")
            require(not (reason := why_not_stock(layer)), f"{name} {reason}")
            require(len(layers) == 1 or id(layer.weight) not in shared, f"{name} shares its weight")
        kinds = {type(layer.weight) for layer in layers}
        require(kinds in ({PackedTensor}, {nn.Parameter}), "only some of them are in 8 bits")
        return _Packed(layers) if kinds == {PackedTensor} else _Floats(layers)
    except NotFusableError as reason:
        return Projections(layers, str(reason))
