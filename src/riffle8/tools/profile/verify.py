"""Whether a kernel gives the reference's result, every time, and writes nothing else."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from riffle8.backends.kernel import LinearOperands
from riffle8.backends.reference.linear import ReferenceLinear
from riffle8.backends.reference.quantize import quantize
from riffle8.blocks import round_up
from riffle8.comparison import compare
from riffle8.problem import LinearProblem
from riffle8.tools.profile.operands import Bench

_GUARD_ROWS = 256  # the tallest tile, so that a store without its mask stays within the guard
_GUARD_BYTE = 0xA5
# Each run starts from other bytes, so an element that is never written cannot be right twice.
_FIRST_FILLING, _SECOND_FILLING = 0xFF, 0x00
_FEWEST_FOR_RMS = 64  # a few sums may all cancel, and then have no small relative error


class Guarded:
    """A tensor between two runs of bytes that no one may write."""

    def __init__(self, shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> None:
        row = shape[1] * dtype.itemsize
        guard, size = round_up(_GUARD_ROWS * row, 4096), shape[0] * row
        self._memory = torch.empty(size + 2 * guard, dtype=torch.uint8, device=device)
        self._before, self.bytes, self._after = self._memory.split([guard, size, guard])
        self.tensor = self.bytes.view(dtype).view(shape)

    def reset(self, filling: int) -> None:
        self._memory.fill_(_GUARD_BYTE)
        self.bytes.fill_(filling)

    def trespass(self, name: str) -> str | None:
        for side, guard in (("before", self._before), ("after", self._after)):
            if count := int((guard != _GUARD_BYTE).count_nonzero()):
                return f"wrote out of bounds: {count} bytes {side} {name}"
        return None


class Verifier:
    """Holds one product's exact result, and the guarded memory that its kernels write."""

    def __init__(self, bench: Bench) -> None:
        product, device, shape = bench.product, bench.device, (bench.product.m, bench.product.n)
        self._product, self._out_scale = product, bench.operands.out_scale
        self._out = Guarded(shape, product.out_dtype, device)
        self._amax = Guarded((1, 1), torch.float32, device)
        self._first_bytes: list[Tensor] = []

        self._exact = torch.empty(shape, dtype=torch.float32, device=device)
        plain = replace(product, out_dtype=torch.float32, returns_amax=False)
        reference = ReferenceLinear().prepare(plain, None, device)
        reference(bench.operands._replace(out=self._exact, out_scale=None))
        self._rounding = (self._values(self._rounded()) - self._exact).abs_()

    def with_outputs(self, operands: LinearOperands) -> LinearOperands:
        amax = self._amax.tensor.view(()) if self._product.returns_amax else None
        return operands._replace(out=self._out.tensor, amax=amax)

    def check_first_run(self, run: Callable[[], object]) -> str | None:
        """What is wrong with what `run` writes, if anything."""
        fault = self._run(run, _FIRST_FILLING) or self._inaccuracy()
        self._first_bytes = [self._out.bytes.clone(), self._amax.bytes.clone()]
        return fault

    def check_repeat(self, run: Callable[[], object]) -> str | None:
        """The same for a later run of the same kernel, which must give the same bits."""
        if fault := self._run(run, _SECOND_FILLING):
            return fault
        if all(map(torch.equal, self._first_bytes, (self._out.bytes, self._amax.bytes))):
            return None
        return "gave other bits when it ran again: it has a race, or leaves elements unwritten"

    def _run(self, run: Callable[[], object], filling: int) -> str | None:
        self._out.reset(filling)
        self._amax.reset(0)
        run()
        return self._out.trespass("the output") or self._amax.trespass("the amax")

    def _inaccuracy(self) -> str | None:
        # The output type's own rounding would hide errors that are smaller, so take it off.
        # What remains of a result that fell on the other side of a tie is next to nothing.
        error = self._values(self._out.tensor) - self._exact
        excess = (error.abs() - self._rounding).clamp_min_(0.0).copysign_(error)
        bound = _error_bound(self._product)
        tolerance = min(32 * bound, 0.1)
        found = compare(excess.add_(self._exact), self._exact, tolerance=tolerance)
        if not found.ok:
            position, _, expected = found.first_mismatches[0]
            actual = float(self._values(self._out.tensor)[position])
            return (
                f"{found.mismatches} of {found.elements} elements are wrong, "
                f"first at {list(position)}: {actual:.7g}, expected {expected:.7g}"
            )
        if found.elements >= _FEWEST_FOR_RMS and found.rms_error > bound:
            return f"its relative RMS error is {found.rms_error:.2g}, and the bound {bound:.2g}"
        if self._product.returns_amax:
            amax, largest = self._amax.tensor.view(()), self._exact.abs().amax()
            if not compare(amax, largest, tolerance=min(8 * bound, tolerance)).ok:
                return f"its amax is {float(amax):.7g}, expected {float(largest):.7g}"
        return None

    def _rounded(self) -> Tensor:
        """The best that the output's type can hold."""
        if self._product.output is None or self._out_scale is None:
            return self._exact.to(self._product.out_dtype)
        codes = torch.empty_like(self._out.tensor)
        quantize(self._product.output, self._exact, codes, self._out_scale, None, None, None, None)
        return codes

    def _values(self, out: Tensor) -> Tensor:
        return out.float() if self._out_scale is None else out.float() * self._out_scale


def _error_bound(product: LinearProblem) -> float:
    """On the relative RMS error before the output is rounded, as in docs/numerics.md."""
    if product.is_integer:
        return 1e-6
    if product.fast_accum and not product.weight_only:
        return 1e-2  # on signed inputs, as these are, an H100 stays under 3e-3
    return 1e-3
