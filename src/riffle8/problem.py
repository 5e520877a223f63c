"""Frozen descriptions of one call: all that choosing and compiling a kernel may depend on."""

import math
from dataclasses import dataclass
from typing import Literal

import torch

from riffle8.blocks import Block, ceil_div, rows_per_scale
from riffle8.formats import FORMATS, Format, dtype_name
from riffle8.hardware import Capabilities
from riffle8.layouts import Layout
from riffle8.pages import KEY_ROTATION
from riffle8.rotation import rotated_columns

# "computed" from the data, "given" to `quantize`, or the "static" scale of an InputRule.
# With "none", a fused operation leaves its result in floats, and the format plays no part.
Scaling = Literal["computed", "given", "static", "none"]


@dataclass(frozen=True)
class QuantizeProblem:
    """A non-empty float tensor to codes and scales."""

    hardware: Capabilities
    shape: tuple[int, ...]
    dtype: torch.dtype
    format: Format
    block: Block
    scaling: Scaling = "computed"
    zero_point: bool = False
    amax_limit: bool = False
    masks_rows: bool = False
    stochastic: bool = False
    rotation: int | None = None

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def block_rows(self) -> int | None:
        return rows_per_scale(self.shape, self.block)

    @property
    def block_columns(self) -> int:
        return min(self.block[-1], self.columns)

    @property
    def groups_per_row(self) -> int:
        return ceil_div(self.columns, self.block_columns)

    @property
    def rotated_columns(self) -> int:
        return rotated_columns(self.columns, self.rotation)

    @property
    def out_dtype(self) -> torch.dtype:
        return self.dtype if self.scaling == "none" else self.format.dtype

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and the highest code."""
        if not self.format.is_float and (self.scaling == "static" or self.zero_point):
            return -128.0, 127.0
        highest = self.format.largest if self.scaling == "given" else self.format.qmax
        return -highest, highest

    def __str__(self) -> str:
        if self.scaling == "none":
            return f"keep {dtype_name(self.dtype)} {list(self.shape)}"
        return (
            f"quantize {dtype_name(self.dtype)} {list(self.shape)} to {self.format.name}, "
            f"{self.scaling} scales for blocks of {self.block}"
            + (f", rotated by {self.rotation}" if self.rotation else "")
        )


@dataclass(frozen=True)
class LinearProblem:
    """`x @ w.T + bias` for x `[m, k]` and w `[n, k]`, none of them empty.

    A block is `(rows, columns)`, no larger than its operand; None means that there is no scale.
    """

    hardware: Capabilities
    m: int
    n: int
    k: int
    x_dtype: torch.dtype  # of the codes, or a float type for a weight-only product
    x_block: tuple[int, int] | None
    w_dtype: torch.dtype
    w_block: tuple[int, int] | None
    layout: Layout
    out_dtype: torch.dtype  # a float type, or an 8-bit one with a given scale
    bias_dtype: torch.dtype | None = None
    zero_point: bool = False
    fast_accum: bool = False
    returns_amax: bool = False

    @property
    def output(self) -> QuantizeProblem | None:
        """How the float32 result becomes codes, if it does."""
        if self.out_dtype not in FORMATS:
            return None
        format, shape = FORMATS[self.out_dtype], (self.m, self.n)
        return QuantizeProblem(self.hardware, shape, torch.float32, format, shape, "given")

    @property
    def has_epilogue(self) -> bool:
        return self.returns_amax or self.out_dtype in FORMATS

    @property
    def weight_only(self) -> bool:
        return self.x_dtype not in FORMATS

    @property
    def is_integer(self) -> bool:
        return self.x_dtype == torch.int8

    @property
    def padded_k(self) -> int:
        return self.layout.padded_shape((self.n, self.k), self.w_dtype.itemsize)[1]

    @property
    def x_block_rows(self) -> int | None:
        """How many rows share a scale; None for all of them, so that this does not vary with M."""
        return _block_rows(self.x_block, self.m)

    @property
    def w_block_rows(self) -> int | None:
        return _block_rows(self.w_block, self.n)

    @property
    def x_k_blocks(self) -> int:
        return ceil_div(self.k, self.x_block[1]) if self.x_block else 1

    @property
    def w_k_blocks(self) -> int:
        return ceil_div(self.k, self.w_block[1]) if self.w_block else 1

    @property
    def scales_vary_along_k(self) -> bool:
        return self.x_k_blocks > 1 or self.w_k_blocks > 1

    @property
    def longest_step(self) -> int:
        """Along K, up to 128 elements, that stays inside one scale block of each operand."""
        blocks = (block[1] for block in (self.x_block, self.w_block) if block)
        return math.gcd(128, *(extent for extent in blocks if extent < self.k))

    @property
    def may_overflow_int32(self) -> bool:
        largest_product = 128 * (255 if self.zero_point else 128)
        return self.is_integer and self.k * largest_product >= 2**31

    def __str__(self) -> str:
        x, w = (
            dtype_name(dtype) + (f" in blocks of {block}" if block else "")
            for dtype, block in ((self.x_dtype, self.x_block), (self.w_dtype, self.w_block))
        )
        return (
            f"linear M={self.m} N={self.n} K={self.k}: x {x}, w {w} ({self.layout.name} layout), "
            f"to {dtype_name(self.out_dtype)}{' and its amax' * self.returns_amax}"
        )


def _block_rows(block: tuple[int, int] | None, rows: int) -> int | None:
    return None if block is None or block[0] == rows > 1 else block[0]


@dataclass(frozen=True)
class QuantizeLinearProblem:
    """Quantizing x and multiplying it, in one launch."""

    quantize: QuantizeProblem
    linear: LinearProblem

    @property
    def hardware(self) -> Capabilities:
        return self.linear.hardware

    def __str__(self) -> str:
        return f"{self.quantize}, then {self.linear}"


@dataclass(frozen=True)
class GroupedLinearProblem:
    """A product for each expert, over that expert's run of x's rows."""

    linear: LinearProblem  # m counts all of x's rows; n, k and w_block describe one expert
    experts: int

    @property
    def hardware(self) -> Capabilities:
        return self.linear.hardware

    def __str__(self) -> str:
        return f"{self.linear}, over {self.experts} experts"


@dataclass(frozen=True)
class _QuantizeVariant:
    quantize: QuantizeProblem

    @property
    def hardware(self) -> Capabilities:
        return self.quantize.hardware


@dataclass(frozen=True)
class ScaleProblem(_QuantizeVariant):
    """The scales that `quantize` would compute, without the codes."""

    def __str__(self) -> str:
        return f"only the scales to {self.quantize}"


@dataclass(frozen=True)
class NormQuantizeProblem(_QuantizeVariant):
    """Adding a residual, normalizing each row by its root mean square, and quantizing."""

    weight_dtype: torch.dtype
    smooth_dtype: torch.dtype | None
    has_residual: bool

    def __str__(self) -> str:
        return f"{'add, ' * self.has_residual}normalize and {self.quantize}"


@dataclass(frozen=True)
class SiluQuantizeProblem(_QuantizeVariant):
    """Quantizing `activation(gate) * up`."""

    row_stride: int  # of gate and of up, in elements: they may be parts of one wider matrix
    activation: str = "silu"  # or "gelu", or its approximation "gelu_tanh"

    def __str__(self) -> str:
        return f"{self.activation}, multiply and {self.quantize}"


@dataclass(frozen=True)
class LayerNormQuantizeProblem(_QuantizeVariant):
    """Adding a residual, normalizing each row to zero mean and unit variance, and quantizing."""

    dtypes: tuple[torch.dtype | None, ...]  # of the LayerNormOperands; None where there is none
    carries_normalized: bool  # to the next residual, as a post-norm layer does; else the sum
    modulated_rows: int = 1  # how many consecutive rows share a stretch and a shift

    def __str__(self) -> str:
        return f"add, layer-normalize and {self.quantize}"


@dataclass(frozen=True)
class GeluQuantizeProblem(_QuantizeVariant):
    """Quantizing `activation(x)`."""

    activation: str  # one of `SiluQuantizeProblem`'s, or "quick_gelu"

    def __str__(self) -> str:
        return f"{self.activation} and {self.quantize}"


@dataclass(frozen=True)
class DequantizeProblem:
    """Codes in logical order, and their scales, to floats."""

    hardware: Capabilities
    shape: tuple[int, ...]
    format: Format
    block: Block
    dtype: torch.dtype
    rotation: int | None = None

    def __str__(self) -> str:
        return f"dequantize {self.format.name} {list(self.shape)} in blocks of {self.block}"


@dataclass(frozen=True)
class Heads:
    """Where each token's queries, keys and values lie in the output of a merged projection."""

    query_heads: int
    key_heads: int  # and as many value heads
    head_size: int
    key_start: int  # queries start at 0
    value_start: int
    width: int  # of a whole row
    # If each query and key head is normalized before it is rotated:
    norm_eps: float = 0.0
    norm_weight_offset: float = 0.0
    normalizes_values: bool = False  # with the same eps, and no weight
    pairs_neighbours: bool = False  # else element i turns with element i + rotary_size / 2
    gated: bool = False  # after each query comes a gate, whose sigmoid multiplies the head's result

    @property
    def query_stride(self) -> int:
        return self.head_size * (2 if self.gated else 1)

    @property
    def key_width(self) -> int:
        return self.key_heads * self.head_size

    @property
    def group(self) -> int:
        return self.query_heads // self.key_heads


@dataclass(frozen=True)
class RotaryProblem:
    """Queries, keys and values out of a merged projection, with norms and rotary embedding."""

    hardware: Capabilities
    batch: int
    tokens: int
    heads: Heads
    dtype: torch.dtype
    rotary_size: int  # the leading elements of a head that turn; 0 if there are no angles
    angle_dtype: torch.dtype
    angle_batch: int  # 1 if all sequences share their angles
    angle_width: int
    has_norms: bool

    def __str__(self) -> str:
        return f"rotate {self.batch} x {self.tokens} tokens of {self.heads}"


@dataclass(frozen=True)
class AttendProblem:
    """One new token for each sequence, added to a paged cache and attending to it."""

    rotary: RotaryProblem
    sinks_dtype: torch.dtype | None
    scale: float
    softcap: float | None = None
    window: int | None = None
    has_query_scale: bool = False
    has_starts: bool = False
    has_mask: bool = False
    quantized: bool = False  # the pages hold INT8 codes

    @property
    def hardware(self) -> Capabilities:
        return self.rotary.hardware

    @property
    def key_quantizer(self) -> QuantizeProblem:
        """For one head, once its mean is taken off. A value's is the same, without the rotation."""
        shape, int8 = (1, self.rotary.heads.head_size), FORMATS[torch.int8]
        return QuantizeProblem(
            self.hardware, shape, torch.float32, int8, shape, rotation=KEY_ROTATION
        )

    def __str__(self) -> str:
        return f"{self.rotary}, and attend{' to INT8 keys and values' * self.quantized}"


@dataclass(frozen=True)
class PromptProblem:
    """Attention for many queries, to keys and values that are all at hand."""

    hardware: Capabilities
    query_shape: tuple[int, ...]  # [batch, query_heads, tokens, head_size]
    key_shape: tuple[int, ...]  # [batch, key_heads, keys, head_size], and so are the values
    strides: tuple[tuple[int, ...], ...]  # of queries, keys, values and mask, but for the last axis
    dtype: torch.dtype
    mask_dtype: torch.dtype | None  # bool if it hides keys, and a float type if it adds to logits
    sinks_dtype: torch.dtype | None
    scale: float
    softcap: float | None
    is_causal: bool  # query i sees the keys up to i

    def __str__(self) -> str:
        return f"attend with queries {list(self.query_shape)} to keys {list(self.key_shape)}"


@dataclass(frozen=True)
class DeltaHeads:
    """Where a gated delta net's inputs lie in the output of its merged projection.

    Key head h has its q, k, v, z, b and a at `start + h * stride`. The last four hold one after
    another those of its `group` value heads.
    """

    key_heads: int
    group: int
    key_size: int
    value_size: int
    starts: tuple[int, ...]
    strides: tuple[int, ...]
    width: int  # of a whole row
    norm_eps: float

    @property
    def channels(self) -> int:
        """Of the convolution: all queries, then all keys, then all values."""
        return self.key_heads * (2 * self.key_size + self.group * self.value_size)


@dataclass(frozen=True)
class DeltaProblem:
    """One new token for each sequence, through a gated delta net."""

    hardware: Capabilities
    batch: int
    heads: DeltaHeads
    taps: int
    dtypes: tuple[torch.dtype, ...]  # of the DeltaOperands

    def __str__(self) -> str:
        return f"step {self.batch} sequences through {self.heads}"


@dataclass(frozen=True)
class RouteProblem:
    """Each token's likeliest experts and their weights, from a softmax of its logits."""

    hardware: Capabilities
    tokens: int
    experts: int
    top_k: int
    normalizes: bool  # the chosen weights then sum to 1
    dtype: torch.dtype
    weight_dtype: torch.dtype

    def __str__(self) -> str:
        return f"route {self.tokens} tokens to {self.top_k} of {self.experts} experts"


@dataclass(frozen=True)
class SortProblem:
    """Ordering the tokens' choices of experts by expert, so that each gets one run of rows."""

    hardware: Capabilities
    choices: int  # of all tokens together
    experts: int
    dtype: torch.dtype  # of the choices

    def __str__(self) -> str:
        return f"sort {self.choices} choices among {self.experts} experts"


@dataclass(frozen=True)
class ScatterQuantizeProblem(_QuantizeVariant):
    """Quantizing each token once, and writing it to a row for each expert that it chose."""

    top_k: int

    def __str__(self) -> str:
        return f"{self.quantize}, each row to {self.top_k} places"


@dataclass(frozen=True)
class CombineProblem:
    """Each token's weighted sum of the rows that its experts gave."""

    hardware: Capabilities
    tokens: int
    top_k: int
    columns: int
    dtype: torch.dtype
    weight_dtype: torch.dtype

    def __str__(self) -> str:
        return f"combine {self.top_k} rows of {self.columns} for each of {self.tokens} tokens"


Problem = (
    QuantizeProblem
    | ScaleProblem
    | NormQuantizeProblem
    | SiluQuantizeProblem
    | LayerNormQuantizeProblem
    | GeluQuantizeProblem
    | DequantizeProblem
    | LinearProblem
    | QuantizeLinearProblem
    | GroupedLinearProblem
    | RotaryProblem
    | AttendProblem
    | PromptProblem
    | DeltaProblem
    | RouteProblem
    | SortProblem
    | ScatterQuantizeProblem
    | CombineProblem
)
