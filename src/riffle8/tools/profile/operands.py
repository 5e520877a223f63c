"""Random operands on which a kernel's mistakes show."""

import os
from collections.abc import Callable

import torch
from torch import Tensor

from riffle8.backends.kernel import LinearLaunch, LinearOperands
from riffle8.backends.reference.quantize import quantize
from riffle8.blocks import Block, block_grid, spread
from riffle8.formats import FORMATS
from riffle8.ops.choice import choose
from riffle8.ops.storage import sum_codes
from riffle8.problem import LinearProblem, QuantizeProblem
from riffle8.tools.profile.workload import Workload
from riffle8.tools.timing import copies_to_rotate

_MOST_COPIES = 256  # a weight so small that these fit in a cache is timed by its launch anyway
_OUTPUT_RANGE = 4.0  # of an 8-bit output; results are about 1 in size, so a few saturate


class Bench:
    """The operands of one product, made once for all its kernels and quantized by the reference.

    Neighbouring blocks differ in scale, so that taking the wrong scale gives a wrong result.
    """

    def __init__(
        self,
        inputs: QuantizeProblem | None,
        product: LinearProblem,
        from_floats: bool,
        device: torch.device,
    ) -> None:
        assert product.w_block is not None
        self.product, self.device = product, device
        self._inputs = inputs if from_floats else None
        self._generator = torch.Generator(device).manual_seed(0)
        m, n, k = product.m, product.n, product.k

        x = self._random((m, k), product.x_block or (1, k))
        w = self._random((n, k), product.w_block).mul_(k**-0.5)
        if product.zero_point:
            x += 0.5
        if not (product.is_integer or product.fast_accum or product.weight_only):
            # One sum has positive terms only, on which short accumulators lose the most. It is
            # kept near the others in size, so that it does not drown their errors.
            x[-1].abs_()
            w[-1].abs_().mul_(min(4 * k**-0.5, 1.0))
        self.x_floats = x.to(product.x_dtype if inputs is None else inputs.dtype)
        self.w_floats = w.bfloat16()

        weights = QuantizeProblem(
            product.hardware, (n, k), w.dtype, FORMATS[product.w_dtype], product.w_block
        )
        self.w_codes, w_scale, _ = _quantized(weights, w)
        bias = None
        if product.bias_dtype is not None:
            bias = self._random((1, n), (1, n))[0].to(product.bias_dtype)
        out_scale = None
        if product.output is not None:
            out_scale = x.new_full((1, 1), _OUTPUT_RANGE / product.output.format.largest)
        codes, x_scale, zero_point = self.x_floats, None, None
        if inputs is not None:
            codes, x_scale, zero_point = _quantized(inputs, self.x_floats)
        self.operands = LinearOperands(
            x=codes,
            x_scale=x_scale,
            x_zero_point=zero_point,
            w=product.layout.shuffle(self.w_codes),
            w_scale=w_scale,
            w_sums=sum_codes(self.w_codes) if product.zero_point else None,
            bias=bias,
            out=x.new_empty(0),  # each user brings its own
            out_scale=out_scale,
        )

    @property
    def moved_bytes(self) -> int:
        """The least that the call can read and write."""
        product, operands = self.product, self.operands
        x = (operands.x, operands.x_scale) if self._inputs is None else (self.x_floats,)
        read = (*x, self.w_codes, operands.w_scale, operands.bias)
        written = product.m * product.n * product.out_dtype.itemsize
        return written + sum(each.nbytes for each in read if each is not None)

    def whole_call(self, launch: LinearLaunch, *, fused: bool) -> Callable[[LinearOperands], None]:
        """`launch`, with the quantizing of x if that is part of the call."""
        inputs, floats = self._inputs, self.x_floats
        if inputs is None:
            return launch
        if fused:
            return lambda each: launch(each._replace(x=floats, x_scale=None, x_zero_point=None))

        quantizer = choose(inputs, self.device).launch
        # Its own, so that a faulty quantizer cannot spoil the operands of the others.
        codes = torch.empty_like(self.operands.x)
        scale, zero_point = (each if each is None else each.clone() for each in self.operands[1:3])

        def call(operands: LinearOperands) -> None:
            quantizer(floats, codes, scale, zero_point, None, None, None)
            launch(operands._replace(x=codes, x_scale=scale, x_zero_point=zero_point))

        return call

    def _random(self, shape: tuple[int, int], block: Block) -> Tensor:
        values = torch.empty(shape, dtype=torch.float32, device=self.device)
        sizes = values.new_empty(block_grid(shape, block))
        sizes.uniform_(0.5, 1.5, generator=self._generator)
        return values.normal_(generator=self._generator).mul_(spread(sizes, shape, block))


def check_fits(workload: Workload, device: torch.device) -> None:
    """A host that runs out of memory ends the process without a word, so ask first."""
    m, n, k = workload.m, workload.n, workload.k
    # w has its copies, x a float64 one in the reference, and the output the verifier's float32s.
    needed = 12 * n * k + 16 * m * k + 28 * m * n
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    elif hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    else:
        return
    if needed > memory:
        raise ValueError(
            f"profiling M={m} N={n} K={k} needs about {needed / 1e9:.0f} GB, "
            f"but {device} has {memory / 1e9:.0f} GB"
        )


def rotated(weight: Tensor, scale: Tensor | None = None) -> list[tuple[Tensor, Tensor | None]]:
    """Enough copies of a weight and its scales that cycling through them defeats the caches."""
    count = min(copies_to_rotate(weight.nbytes), _MOST_COPIES)
    return [(weight.clone(), None if scale is None else scale.clone()) for _ in range(count)]


def _quantized(problem: QuantizeProblem, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """Codes, scales and zero points."""
    codes = torch.empty_like(x, dtype=problem.format.dtype)
    # A static rule keeps these two; any other overwrites them.
    scale = x.new_full(
        block_grid(problem.shape, problem.block), 5.0 / problem.format.qmax, dtype=torch.float32
    )
    zero_point = torch.full_like(scale, -13, dtype=torch.int32) if problem.zero_point else None
    quantize(problem, x, codes, scale, zero_point, None, None, None)
    return codes, scale, zero_point
