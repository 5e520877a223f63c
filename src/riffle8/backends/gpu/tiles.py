"""Device functions that several kernels share."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_BAND = tl.constexpr(8)


@triton.jit
def await_inputs(DEPENDENT_LAUNCH: tl.constexpr) -> None:
    """The first line of a brief kernel. The product after it may begin to fetch its weights."""
    if DEPENDENT_LAUNCH:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def await_product(DEPENDENT_LAUNCH: tl.constexpr) -> None:
    """For a kernel that reads some of its operands early. The next starts only after the wait."""
    if DEPENDENT_LAUNCH:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def program_from_end() -> tl.tensor:
    """For a pass over the rows that the previous kernel went through: L2 still holds the last."""
    return tl.num_programs(0) - 1 - tl.program_id(0)


@triton.jit
def tile_position(tile: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor) -> tl.tuple:
    """Walks the output in bands of rows, so that tiles in flight share their operands in L2."""
    first_row = tile // (_BAND * column_tiles) * _BAND
    band_rows = tl.minimum(row_tiles - first_row, _BAND)
    within = tile % (_BAND * column_tiles)
    return first_row + within % band_rows, within // band_rows


@triton.jit
def scale_row(row: tl.tensor, BLOCK_ROWS: tl.constexpr) -> tl.tensor:
    """The row of scales that serves each row. None stands for one block over all rows."""
    return row * 0 if BLOCK_ROWS is None else row // BLOCK_ROWS


@triton.jit
def scaled(sums: tl.tensor, x_scale: tl.tensor, w_scale: tl.tensor, bias: tl.tensor) -> tl.tensor:
    """One order of roundings for all kernels, so that an INT8 row never depends on its batch."""
    return tl.fma(sums.to(tl.float32) * x_scale, w_scale, bias)


@triton.jit
def later(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """For a scan that keeps offsets from falling."""
    return tl.maximum(a, b)
