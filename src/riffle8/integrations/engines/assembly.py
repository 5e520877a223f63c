"""Putting a rank's weight together from a checkpoint's tensors, in whatever order they come.

Only the engine knows where a tensor belongs: which rows are q's, which experts are this rank's.
So all that goes with a weight is given the weight's rows, and is placed by the weight's loader.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from riffle8.blocks import block_grid, ceil_div, resolve_block
from riffle8.checkpoints.errors import CheckpointError
from riffle8.convert.scheme import Scheme
from riffle8.formats import FLOAT_DTYPES, FORMATS, dtype_name
from riffle8.functional import from_codes
from riffle8.integrations.engines.policy import Treatment
from riffle8.integrations.engines.share import Share
from riffle8.nn.stored_scales import fits_grid, weight_scale, widen_scale
from riffle8.ops.input_rule import InputRule
from riffle8.tensor import PackedTensor

Place = Callable[[Tensor, Tensor], object]  # copies this rank's part of the second to the first

SCALE, INPUT_SCALE, INPUT_ZERO_POINT = "scale", "input scale", "input zero point"
_WHOLE = ()  # the key of a matrix that holds all of a layer's merged projections
_MISSING = 255  # marks a row. A loader writes 1 there, or 0 for padding
_CPU = torch.device("cpu")


class _Matrix(NamedTuple):
    """One that has arrived, such as k_proj, or an expert's up_proj."""

    shape: tuple[int, ...]
    place: Place


def needed_companions(share: Share, treatment: Treatment) -> list[str]:
    """What each matrix of codes must come with."""
    scheme = treatment.scheme
    if not share.has_static_inputs(scheme):
        return [SCALE]
    assert scheme.inputs is not None
    return [SCALE, INPUT_SCALE] + [INPUT_ZERO_POINT] * (not scheme.inputs.symmetric)


def checked_dtype(matrix: Tensor, share: Share, treatment: Treatment) -> torch.dtype:
    """What to hold it in. Copying converts without a word, and codes would lose their meaning."""
    name, found, says = share.name, dtype_name(matrix.dtype), treatment.scheme.dtype
    if matrix.dtype in FLOAT_DTYPES:
        return share.dtype
    if not treatment.is_stored:
        raise CheckpointError(f"{name} is {found}, but the model has no quantization_config")
    if matrix.dtype not in FORMATS:
        raise CheckpointError(f"{name} is {found}; an engine's riffle8 reads unpacked codes")
    if FORMATS[matrix.dtype].is_float != (says == "fp8"):
        raise CheckpointError(f"{name} is {found}, but the configuration says {says}")
    return matrix.dtype


class Assembly:
    """Matrices and their companions find each other by a key, which says which part they are."""

    def __init__(self, share: Share, treatment: Treatment) -> None:
        self._share, self._treatment = share, treatment
        self._rows = torch.full((*share.shape[:-1], 1), _MISSING, dtype=torch.uint8, device=_CPU)
        self._values: Tensor | None = None
        self._matrices: dict[Hashable, _Matrix] = {}
        self._companions: dict[str, dict[Hashable, Tensor]] = {
            kind: {} for kind in needed_companions(share, treatment)
        }

    @property
    def has_begun(self) -> bool:
        # Other ranks' experts may still arrive after this rank's are whole.
        has_scales = self._share.experts is None and any(self._companions.values())
        return self._values is not None or has_scales

    def add_matrix(self, key: Hashable, matrix: Tensor, place: Place) -> object:
        """Gives what the engine's loader does."""
        share, dtype = self._share, checked_dtype(matrix, self._share, self._treatment)
        if self._values is not None and self._values.dtype != dtype:
            both = f"in {dtype_name(self._values.dtype)} and in {dtype_name(matrix.dtype)}"
            raise CheckpointError(f"{share.name} is one product, but has parts {both}")
        ranks = ceil_div(matrix.shape[-1], share.columns)  # a column for each, to be shared out
        answer = place(self._rows, self._rows.new_ones((*matrix.shape[:-1], ranks)))
        if self._values is None:
            if self._rows.min() == _MISSING:  # another rank's expert
                return answer
            self._values = torch.zeros(share.shape, dtype=dtype, device=share.device)
        place(self._values, matrix)
        self._matrices[key] = _Matrix(tuple(matrix.shape), place)
        return answer

    def add_companion(self, key: Hashable, kind: str, numbers: Tensor) -> None:
        if kind in self._companions:
            self._companions[kind][key] = numbers.detach().to(_CPU, copy=True)

    def lack(self) -> str | None:
        """What has yet to arrive."""
        if self._values is None or self._rows.max() == _MISSING:
            return "some of its rows"
        for kind in self._companions if self._values.dtype in FORMATS else ():
            if not self._matrices.keys() <= self._arrived(kind).keys():
                return f"its {kind}"
        return None

    def result(self) -> Tensor:
        """Floats as they came, or codes as a PackedTensor in the plain layout."""
        share, scheme, values = self._share, self._treatment.scheme, self._values
        assert values is not None
        if values.dtype not in FORMATS:
            return values
        if scheme.rotation and share.cuts_columns and share.columns % scheme.rotation:
            raise CheckpointError(
                f"a rank's {share.columns} inputs of {share.name} end inside a rotated run of "
                f"{scheme.rotation}; use fewer ranks, or serve the 16-bit checkpoint"
            )
        try:
            scale, rule = self._scales(values), self._input_rule()
        except ValueError as error:
            raise CheckpointError(f"{share.name}: {error}") from error
        return _wrap_codes(values, scale, share, scheme).with_inputs(rule)

    def _arrived(self, kind: str) -> dict[Hashable, Tensor]:
        """A model may give a merged matrix whole, but repeat its companion for each projection."""
        found = self._companions[kind]
        if list(self._matrices) == [_WHOLE] and len(found) == len(self._share.part_rows):
            first, *others = found.values()
            if all(torch.equal(first, each) for each in others):
                return {_WHOLE: first}
        return found

    def _scales(self, codes: Tensor) -> Tensor:
        scheme = self._treatment.scheme
        height, width = self._share.block(scheme)
        shape = (*codes.shape[:-1], ceil_div(codes.shape[-1], width))
        by_row = torch.ones(shape, dtype=torch.float32, device=_CPU)
        arrived = self._arrived(SCALE)
        for key, matrix in self._matrices.items():
            stored = arrived[key]
            rows, columns = block = resolve_block(scheme.block, matrix.shape)[-2:]
            grid = block_grid(matrix.shape[-2:], block)
            if len(matrix.shape) != 2 or not fits_grid(stored.shape, grid):
                raise ValueError(
                    f"a weight of shape {matrix.shape} with block={scheme.block!r} has {grid} "
                    f"scales, got {tuple(stored.shape)}"
                )
            scale = widen_scale("its scale", stored).reshape(grid)
            row_owners = torch.arange(matrix.shape[0], device=_CPU) // rows
            starts = torch.arange(0, matrix.shape[1], width, device=_CPU)
            matrix.place(by_row, scale[row_owners][:, starts // columns])
        scale = by_row[..., ::height, :]
        if not torch.equal(scale.repeat_interleave(height, -2)[..., : codes.shape[-2], :], by_row):
            raise ValueError(f"this model orders its rows across blocks of {height}")
        if (scale == 0).any():  # pruned rows, or the engine's padding
            stacks = (each.reshape(-1, *each.shape[-2:]) for each in (scale, codes))
            pairs = zip(*stacks, strict=True)
            checked = [weight_scale("its scale", ours, of, (height, width)) for ours, of in pairs]
            return torch.stack(checked).reshape(scale.shape)
        return scale

    def _input_rule(self) -> InputRule | None:
        scheme = self._treatment.scheme
        if not self._share.has_static_inputs(scheme):
            return self._share.computed_inputs(scheme)
        scales = [float(widen_scale("its input scale", each)) for each in self._single(INPUT_SCALE)]
        if INPUT_ZERO_POINT not in self._companions:
            return InputRule("tensor", max(scales))
        return _widest_rule(scales, [int(each) for each in self._single(INPUT_ZERO_POINT)])

    def _single(self, kind: str) -> list[Tensor]:
        found = [self._arrived(kind)[key] for key in self._matrices]
        for each in found:
            if each.numel() != 1:
                raise ValueError(f"its {kind} must be one number, got shape {tuple(each.shape)}")
        return found


def random_weight(share: Share, treatment: Treatment) -> Tensor:
    """In the form of an assembled one, so that an update can bring the checkpoint's."""
    scheme, deviation = treatment.scheme, share.columns**-0.5
    values = torch.randn(share.shape, dtype=share.dtype, device=share.device)
    if not treatment.is_stored:
        return values * deviation
    codes = (values * 16).clamp(-127, 127).to(treatment.code_dtype)
    grid = block_grid(share.shape, resolve_block(share.block(scheme), share.shape))
    scale = torch.full(grid, deviation / 16, dtype=torch.float32)
    rule = share.computed_inputs(scheme)
    if rule is not None and share.has_static_inputs(scheme):
        rule = InputRule("tensor", 1.0, None if rule.symmetric else 0, rule.symmetric)
    return _wrap_codes(codes, scale, share, scheme).with_inputs(rule)


def _wrap_codes(codes: Tensor, scale: Tensor, share: Share, scheme: Scheme) -> PackedTensor:
    block = "row" if isinstance(scheme.block, str) else share.block(scheme)
    scale = scale.to(codes.device).contiguous()
    return from_codes(codes, scale, block, dtype=share.dtype, rotation=scheme.rotation, copy=False)


def _widest_rule(scales: list[float], zero_points: list[int]) -> InputRule:
    """Merged projections quantize their input once, over a range that holds each one's."""
    rules = list(zip(scales, zero_points, strict=True))
    if len(set(rules)) == 1:
        return InputRule("tensor", *rules[0], symmetric=False)
    low = min((-128 - zero) * scale for scale, zero in rules)
    high = max((127 - zero) * scale for scale, zero in rules)
    scale = (high - low) / 255
    return InputRule("tensor", scale, round(-128 - low / scale), symmetric=False)
