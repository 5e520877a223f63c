"""SmoothQuant: moving the range of outlying input channels into the weights."""

import torch
from torch import Tensor

from riffle8.convert.folds import Fold

_STRENGTH = 0.5  # the paper's alpha: inputs and weights end up with the same spread
_LARGEST_FACTOR = 64.0  # a channel that the samples left quiet must not be blown up


def smoothing_factors(fold: Fold, input_amax: Tensor) -> Tensor:
    """What to divide each of the producer's outputs by."""
    columns = [group.as_matrix(group.weight).abs().amax(0) for group in fold.consumers]
    weight_amax = torch.stack(columns).amax(0).float()
    return _factors(_per_channel(fold, input_amax), _per_channel(fold, weight_amax))


def smooth(fold: Fold, factors: Tensor) -> Tensor:
    """Divide the consumers' inputs by the factors `[K]` that this returns, keeping the function.

    Parameters get new memory, so a `state_dict` that was taken earlier keeps its values.
    """
    matrices = [group.as_matrix(group.weight) for group in fold.consumers]
    weight = fold.producer.get_parameter("weight")
    if fold.linear is None:
        gain = weight.double() + fold.offset
        divided = (gain / factors - fold.offset).to(weight.dtype)
        # The consumers undo what rounding made of the division, not what was asked for.
        achieved = (gain / (divided.double() + fold.offset)).float()
        usable = achieved.isfinite() & (achieved > 0)
        factors, divided = achieved.where(usable, 1.0), divided.where(usable, weight)
    else:
        divided = fold.linear.as_matrix(fold.linear.as_matrix(weight) / factors[:, None])
    updates: dict[Tensor, Tensor] = {weight: divided}
    if isinstance(bias := getattr(fold.producer, "bias", None), Tensor):
        updates[bias] = bias / factors
    for group, matrix in zip(fold.consumers, matrices, strict=True):
        updates[group.weight] = group.as_matrix(matrix * factors[fold.channels]).to(matrix.dtype)

    # All at once, so that running out of memory above leaves a model that is right.
    updates = {parameter: new.to(parameter.dtype) for parameter, new in updates.items()}
    if not all(new.isfinite().all() for new in updates.values()):  # as float16 may not hold them
        return torch.ones_like(factors)[fold.channels]
    for parameter, new in updates.items():
        parameter.data = new
    for group in fold.consumers:
        vars(group.layers[0])["smoothed"] = True
    return factors[fold.channels]


def _per_channel(fold: Fold, per_input: Tensor) -> Tensor:
    return per_input.new_zeros(fold.width).scatter_reduce(0, fold.channels, per_input, "amax")


def _factors(input_amax: Tensor, weight_amax: Tensor) -> Tensor:
    logs = _STRENGTH * input_amax.log() - (1 - _STRENGTH) * weight_amax.log()
    logs = logs.where(logs.isfinite(), torch.nan)  # channels that are unused or always zero
    # Centred on 1, so that the model's values keep their magnitude and float16 holds them.
    factors = (logs - logs.nanmedian()).nan_to_num(0.0).exp()
    return factors.clamp(1 / _LARGEST_FACTOR, _LARGEST_FACTOR)
