"""What every kernel offers to the code that chooses among them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from riffle8.problem import Problem

ProblemT = TypeVar("ProblemT", bound=Problem)
ConfigT = TypeVar("ConfigT")
LaunchT = TypeVar("LaunchT")


class QuantizeLaunch(Protocol):
    def __call__(
        self,
        x: Tensor,  # contiguous and 16-byte aligned
        codes: Tensor,  # written
        scale: Tensor,  # float32 in the shape of the block grid; written if it is computed
        zero_point: Tensor | None,  # int32, like the scale
        amax_limit: float | None,
        rows: Tensor | None,  # one int64: how many leading rows are valid
        noise: Tensor | None,  # float32 like x, uniform in [0, 1), for stochastic rounding
        /,
    ) -> None: ...


class ScaleLaunch(Protocol):
    def __call__(
        self, x: Tensor, scale: Tensor, amax_limit: float | None, rows: Tensor | None, /
    ) -> None: ...


class NormQuantizeLaunch(Protocol):
    """Tensors are contiguous and 16-byte aligned."""

    def __call__(
        self,
        x: Tensor,
        residual: Tensor | None,  # like x
        weight: Tensor,  # [K]
        smooth: Tensor | None,  # [K]
        total: Tensor | None,  # like x; written with x + residual
        codes: Tensor,  # written
        scale: Tensor | None,  # as for quantizing; None if the result stays in floats
        eps: float,
        weight_offset: float,
        amax_limit: float | None,
        /,
    ) -> None: ...


class SiluQuantizeLaunch(Protocol):
    def __call__(
        self,
        gate: Tensor,  # 16-byte aligned, with its rows the problem's row_stride apart
        up: Tensor,  # likewise
        codes: Tensor,  # contiguous; written
        scale: Tensor | None,  # as for quantizing; None if the result stays in floats
        amax_limit: float | None,
        /,
    ) -> None: ...


class LayerNormOperands(NamedTuple):
    """Tensors are contiguous and 16-byte aligned."""

    x: Tensor
    x_gain: Tensor | None  # [K]
    residual: Tensor | None  # like x
    weight: Tensor | None  # [K]
    bias: Tensor | None  # [K]
    stretch: Tensor | None  # [rows / modulated_rows, K]: the result is `y * (1 + stretch) + shift`
    shift: Tensor | None  # like stretch
    carried: Tensor | None  # like x; written with the sum or its normalized form


class LayerNormQuantizeLaunch(Protocol):
    def __call__(
        self,
        operands: LayerNormOperands,
        codes: Tensor,  # written
        scale: Tensor | None,  # as for quantizing; None if the result stays in floats
        eps: float,
        amax_limit: float | None,
        /,
    ) -> None: ...


class GeluQuantizeLaunch(Protocol):
    """As `SiluQuantizeLaunch`, with a contiguous x for the gate."""

    def __call__(
        self, x: Tensor, codes: Tensor, scale: Tensor | None, amax_limit: float | None, /
    ) -> None: ...


class DequantizeLaunch(Protocol):
    """Tensors are contiguous, and codes and out 16-byte aligned."""

    def __call__(self, codes: Tensor, scale: Tensor, out: Tensor, /) -> None: ...


class RotaryOperands(NamedTuple):
    """Tensors are contiguous and 16-byte aligned."""

    projected: Tensor  # [batch, tokens, width]
    cos: Tensor | None  # [angle_batch, tokens, angle_width]
    sin: Tensor | None
    query_norm: Tensor | None  # [head_size]
    key_norm: Tensor | None


class RotaryLaunch(Protocol):
    def __call__(
        self,
        operands: RotaryOperands,
        queries: Tensor,  # [batch, tokens, query_heads, head_size]; written
        keys: Tensor,  # [batch, key_heads, tokens, head_size]; written
        values: Tensor,
        /,
    ) -> None: ...


class AttendOperands(NamedTuple):
    """Tensors are contiguous. `ops/attend.py` says what each means."""

    query_scale: Tensor | None
    sinks: Tensor | None
    table: Tensor
    position: Tensor
    counters: Tensor
    starts: Tensor | None
    mask: Tensor | None


class AttendLaunch(Protocol):
    """Writes the new key and value to their page, and out, `[batch, 1, query_heads * size]`."""

    def __call__(
        self, inputs: RotaryOperands, operands: AttendOperands, out: Tensor, /
    ) -> None: ...


class PromptOperands(NamedTuple):
    """In the problem's shapes and strides."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    mask: Tensor | None  # [batch, query_heads, tokens, keys]
    sinks: Tensor | None  # [query_heads]


class PromptLaunch(Protocol):
    """Writes out, `[batch, tokens, query_heads * head_size]`."""

    def __call__(self, operands: PromptOperands, out: Tensor, /) -> None: ...


class DeltaOperands(NamedTuple):
    """Tensors are contiguous, and the state is 16-byte aligned."""

    projected: Tensor  # [batch, 1, width]
    taps: Tensor  # [channels, 1, taps], the convolution's weight
    log_rate: Tensor  # [value heads]: the state decays by exp(-rate * softplus(a + time_bias))
    time_bias: Tensor  # [value heads]
    gain: Tensor  # [value_size], the weight of the last norm
    history: Tensor  # [batch, channels, taps], the convolution's latest inputs; shifted
    state: Tensor  # [batch, value heads, key_size, value_size]; updated


class DeltaLaunch(Protocol):
    def __call__(self, operands: DeltaOperands, out: Tensor, /) -> None: ...


class LinearOperands(NamedTuple):
    """Tensors are contiguous. x and out may have any shape with the right number of elements."""

    x: Tensor  # [M, K], 16-byte aligned
    x_scale: Tensor | None  # float32 in the shape of x's block grid
    x_zero_point: Tensor | None  # int32, like x_scale
    w: Tensor  # [Np, Kp] in the problem's layout, 16-byte aligned
    w_scale: Tensor | None  # float32 in the shape of w's block grid
    w_sums: Tensor | None  # [N] int32, each row's sum of codes; present with a zero point
    bias: Tensor | None  # [N]
    out: Tensor  # [M, N], 16-byte aligned; written
    out_scale: Tensor | None = None  # one float32, if out is 8-bit
    amax: Tensor | None = None  # one float32 that starts at 0; raised to y's largest magnitude


class LinearLaunch(Protocol):
    def __call__(self, operands: LinearOperands, /) -> None: ...


class GroupedLinearLaunch(Protocol):
    """w and w_scale have a leading axis of experts.

    Expert e takes the rows from where expert e - 1 ended up to `offsets[e]`, which is first held
    between that start and M. Rows that no expert takes become zeros.
    """

    def __call__(self, operands: LinearOperands, offsets: Tensor, /) -> None: ...  # [E] int32


class RouteLaunch(Protocol):
    def __call__(
        self,
        logits: Tensor,  # [tokens, E], contiguous
        weights: Tensor,  # [tokens, top_k]; written, largest first
        choices: Tensor,  # int64, like weights; written
        /,
    ) -> None: ...


class SortLaunch(Protocol):
    """A stable sort. Choices that name no expert go last, past every offset."""

    def __call__(
        self,
        choices: Tensor,  # [tokens, top_k], contiguous
        rows: Tensor,  # int32, like choices; written with each one's place in the order
        offsets: Tensor,  # [E] int32; written with the row at which each expert's run ends
        /,
    ) -> None: ...


class ScatterQuantizeLaunch(Protocol):
    def __call__(
        self,
        x: Tensor,  # [tokens, K], contiguous and 16-byte aligned
        rows: Tensor,  # [tokens, top_k] int32, as sorting gives them
        codes: Tensor,  # [tokens * top_k, K]; written
        scale: Tensor,  # written for each row of codes, unless it is static
        amax_limit: float | None,
        /,
    ) -> None: ...


class CombineLaunch(Protocol):
    """Tensors are contiguous, and y and out 16-byte aligned."""

    def __call__(
        self,
        y: Tensor,  # [tokens * top_k, columns]
        rows: Tensor,  # [tokens, top_k] int32, as sorting gives them
        weights: Tensor,  # like rows
        out: Tensor,  # [tokens, columns]; written
        /,
    ) -> None: ...


class Kernel(ABC, Generic[ProblemT, ConfigT, LaunchT]):
    """One way to solve one kind of problem. Only `prepare` may touch a device."""

    name: str  # "backend.kernel"
    solves: ClassVar[type]  # the class of problem

    @abstractmethod
    def declines(self, problem: ProblemT) -> str | None:
        """Why this kernel cannot take `problem`, or None if it can."""

    @abstractmethod
    def default_config(self, problem: ProblemT) -> ConfigT:
        """The configuration expected to be fastest. It is computed, never timed."""

    def configs(self, problem: ProblemT) -> Sequence[ConfigT]:
        """Every configuration worth trying on `problem`, the default among them."""
        return [self.default_config(problem)]

    @abstractmethod
    def prepare(self, problem: ProblemT, config: ConfigT, device: torch.device) -> LaunchT:
        """Compile whatever is needed, and return the function that launches it."""


class UntunedKernel(Kernel[ProblemT, None, LaunchT]):
    """A kernel with nothing to configure."""

    def default_config(self, problem: ProblemT) -> None:
        return None


def describe_error(error: Exception) -> str:
    """In one line. A compiler quotes the source first, and names the cause last."""
    cause = str(error).strip().rpartition("\n")[2]
    return f"{type(error).__name__}: {cause}"
