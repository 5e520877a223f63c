"""Running what needs a PackedTensor's elements in order, on a float copy that is lent for it.

Many of torch's reads take views on the way, and some models view or write their own weights.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from riffle8.compat.callers import is_in_forward
from riffle8.compat.torch_internals import (
    count_writes,
    tree_leaves,
    tree_map_only,
    without_subclass_overrides,
)
from riffle8.tensor import PackedTensor, ViewOrWriteError

_LARGEST_SHARE_LOST = 0.25  # of a write's change, before the rounding earns a warning


class LentValues(Tensor):
    """A PackedTensor's values at one moment, or a view of them. Writes go back to it."""

    owner: PackedTensor

    @classmethod
    def __torch_function__(
        cls, func: Callable, types: Any, args: Sequence = (), kwargs: dict | None = None
    ) -> Any:
        return _run(func, args, kwargs or {})

    def __deepcopy__(self, memo: dict) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)


def run_on_values(func: Callable, args: Sequence, kwargs: dict, refusal: ViewOrWriteError) -> Any:
    """`func` with values in place of each PackedTensor. Only a `forward` may keep views of them."""
    args, kwargs = tree_map_only(PackedTensor, _lend, (args, kwargs))
    result, given = _run(func, args, kwargs), (*args, *kwargs.values())
    if isinstance(result, LentValues) and any(result is each for each in given):
        return result.owner  # as an in-place method gives
    if any(isinstance(each, LentValues) for each in tree_leaves(result)) and not is_in_forward():
        raise refusal
    return result


def store_own_write(weight: PackedTensor, values: Tensor) -> None:
    """Quantize what a model's `forward` has made of its weight."""
    values, before = values.detach(), weight.dequantize(weight.dtype)
    if torch.equal(values, before):
        return
    weight.detach().copy_(values)
    lost = (weight.dequantize() - values).norm()
    if lost > _LARGEST_SHARE_LOST * (values.float() - before).norm():
        warnings.warn(
            f"the model changes a weight of shape {tuple(weight.shape)} by less than 8 bits can "
            "hold; leave that layer in floats with skip=",
            stacklevel=1,
        )


def _lend(q: PackedTensor) -> LentValues:
    with torch.inference_mode(False):  # an inference tensor would not count its writes
        lent = q.dequantize(q.dtype).clone().as_subclass(LentValues)  # a 16-bit one gives its own
    lent.owner = q
    return lent


def _run(func: Callable, args: Sequence, kwargs: dict) -> Any:
    lent = [each for each in tree_leaves((args, kwargs)) if isinstance(each, LentValues)]
    # Some in-place functions, such as the fused optimizers, do not count their writes.
    name = getattr(func, "__name__", "")
    targets = tree_leaves(args[:1]) if name.endswith("_") and not name.endswith("__") else []
    with without_subclass_overrides():
        before = [(count_writes(each), _place(each)) for each in lent]
        result = func(*args, **kwargs)
        for each, (writes, place) in zip(lent, before, strict=True):
            if _place(each) != place:
                raise ViewOrWriteError(f"{func.__name__} would reshape")
            if count_writes(each) != writes or any(each is target for target in targets):
                _write_back(each, func)
        owners = {each.untyped_storage(): each.owner for each in lent}

        def marked(tensor: Tensor) -> Tensor:
            is_plain = type(tensor) is Tensor and tensor.layout == torch.strided
            if not is_plain or (owner := owners.get(tensor.untyped_storage())) is None:
                return tensor
            view = tensor.as_subclass(LentValues)
            view.owner = owner
            return view

        return tree_map_only(Tensor, marked, result)


def _place(tensor: Tensor) -> tuple:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _write_back(view: LentValues, func: Callable) -> None:
    if not is_in_forward():
        raise ViewOrWriteError(f"{func.__name__} would write to")
    # Only this view's elements, since another may have been written after it was taken.
    values = view.owner.dequantize(view.owner.dtype).clone()
    values.as_strided(view.shape, view.stride(), view.storage_offset()).copy_(view.detach())
    store_own_write(view.owner, values)
