"""gfx950's product for the most rows: tiles of 256 x 256, which fetch the least for each result.

Eight waves split a tile both ways, so both operands pass through LDS, and go there straight from
memory. A step along K comes as four halves, two of x and two of w, and is multiplied in four
stages, one for each quadrant. Each stage also reads the next stage's half from LDS, and starts the
fetch of a half that is two steps away. The two waves of a SIMD take turns: while one multiplies,
the other reads and fetches.

    stage          0         1         2         3
    multiplies   x0 * wa   x0 * wb   x1 * wb   x1 * wa
    then reads     wb        x1      next wa   next x0

So a wave holds one half of x and two of w. wa is the left half in even steps and the right one in
odd steps, which lets it take the registers of the last step's wb.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd.cdna4.async_copy import (
    buffer_load_to_shared,
    commit_group,
    load_shared_relaxed,
    wait_group,
)

from riffle8.backends.cdna.steps import (
    clear_tile,
    fetched_layout,
    finish_tile,
    issue,
    multiply,
    pin_loads,
    pinned,
    swizzled_layout,
    tile_indices,
    w_access,
    x_access,
)
from riffle8.backends.cdna.tiles import Tile, own_tile, span_from, weights_of
from riffle8.compat.gluon import amd_wave_index, reinterpret

_HALF = gl.constexpr(128)
_RING = gl.constexpr(8)  # the halves of two steps, in the order that they are read: w's, then x's


@gluon.constexpr_function
def _shuffled_layout(pack: int, size: int, step: int, columns: int) -> gl.SharedLinearLayout:
    """Of `[step, columns]` of w, in the weight's own order."""
    bits = [1 << power for power in range(8)]
    return gl.SharedLinearLayout(
        [[k, 0] for k in bits if k < pack]
        + [[0, n] for n in bits if n < size]
        + [[k, 0] for k in bits if pack <= k < step]
        + [[0, n] for n in bits if size <= n < columns]
    )


@gluon.constexpr_function
def _side(stage: int) -> int:
    """Which half of w this stage of two steps multiplies: the left one is 0."""
    return (0, 1, 1, 0, 1, 0, 0, 1)[stage]


@gluon.constexpr_function
def _quadrant(stage: int) -> int:
    """They are numbered down, then across."""
    return 2 * _side(stage) + stage % 4 // 2


@gluon.jit
def _fetch(
    ring: gl.tuple,
    x_ptr: gl.tensor,
    w_ptr: gl.tensor,
    tile: Tile,
    first_k: gl.tensor,  # of the two steps that the ring is to hold
    SLOT: gl.constexpr,
    P: gl.constexpr,
) -> None:
    """Lanes write side by side in LDS, so each works out which bytes belong in its place."""
    FETCHED: gl.constexpr = fetched_layout(P.pack, P.step, gl.num_warps())
    line, place = tile_indices(FETCHED, _HALF, P.step)
    PACKS: gl.constexpr = P.step // P.pack
    pack = place // P.pack
    first_k += SLOT // 4 * P.step
    if SLOT % 2:
        k = (pack ^ (line // P.bank_rows % PACKS)) * P.pack
        rows = span_from(tile.rows, SLOT % 4 // 2 * _HALF)
        start, offsets, inside = x_access(x_ptr, rows, line, k, first_k, P)
    else:
        # The weight's own order, in which a wave's 64 packs are one operand of the instruction.
        SIZE: gl.constexpr = P.instruction.size
        index = line * PACKS + pack
        column = index // (SIZE * PACKS) * SIZE + index % SIZE
        k = index // SIZE % PACKS * P.pack
        columns = span_from(tile.columns, (SLOT // 4 + SLOT // 2) % 2 * _HALF)
        start, offsets, inside = w_access(w_ptr, columns, column, k, first_k, P)
    offsets = gl.multiple_of(offsets + place % P.pack, [P.pack, P.pack])
    buffer_load_to_shared(ring[SLOT], start, offsets, inside)
    commit_group()


@gluon.jit
def _read(ring: gl.tuple, SLOT: gl.constexpr, SUMS: gl.constexpr, P: gl.constexpr) -> gl.tensor:
    if SLOT % 2:
        SWIZZLED: gl.constexpr = swizzled_layout(P.pack, P.step, P.bank_rows)
        half = reinterpret(ring[SLOT], ring[SLOT].dtype, [_HALF, P.step], SWIZZLED)
    else:
        SHUFFLED: gl.constexpr = _shuffled_layout(P.pack, P.instruction.size, P.step, _HALF)
        half = reinterpret(ring[SLOT], ring[SLOT].dtype, [P.step, _HALF], SHUFFLED)
    # A plain load would wait for every fetch in flight.
    return load_shared_relaxed(half, gl.DotOperandLayout(1 - SLOT % 2, SUMS, P.pack))


@gluon.jit
def _replaced(items: gl.tuple, INDEX: gl.constexpr, item: gl.tensor) -> gl.tuple:
    result: gl.tuple = ()
    for index in gl.static_range(len(items)):
        result += (item if index == INDEX else items[index],)
    return result


@gluon.jit
def linear_quadrants_kernel(
    x_ptr: gl.tensor,  # the arguments are those of `_linear_large_m_kernel`
    x_scale_ptr: gl.tensor,
    x_zero_point_ptr: gl.tensor,
    w_ptr: gl.tensor,
    w_scale_ptr: gl.tensor,
    w_sums_ptr: gl.tensor,
    bias_ptr: gl.tensor,
    out_ptr: gl.tensor,
    out_scale_ptr: gl.tensor,
    amax_ptr: gl.tensor,
    offsets_ptr: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    P: gl.constexpr,
) -> None:
    SIZE: gl.constexpr = P.instruction.size
    SUMS: gl.constexpr = gl.amd.AMDMFMALayout(
        P.instruction.version, [SIZE, SIZE, P.instruction.depth], P.transposed, [2, 4]
    )
    tile = own_tile(offsets_ptr, m, n, P)
    if offsets_ptr is not None:  # noqa: SIM102  (only this test is settled when compiling)
        if tile.expert == P.experts:
            clear_tile(out_ptr, tile, n, P)
            return
    w_ptr, w_scale_ptr = weights_of(tile, w_ptr, w_scale_ptr, n, P)

    ring: gl.tuple = ()
    for slot in gl.static_range(_RING):
        ring += (
            gl.allocate_shared_memory(
                (x_ptr if slot % 2 else w_ptr).dtype.element_ty,
                [_HALF, P.step],
                gl.SwizzledSharedLayout(1, 1, 1, [1, 0]),
            ),
        )
    for slot in gl.static_range(_RING):
        _fetch(ring, x_ptr, w_ptr, tile, gl.to_tensor(0), slot, P)
    wait_group(_RING - 2)
    first_w, x = _read(ring, 0, SUMS, P), _read(ring, 1, SUMS, P)
    w = (first_w, first_w)  # the left half and the right one, which is read in stage 0
    zeros = gl.zeros([_HALF, _HALF], gl.int32 if P.is_integer else gl.float32, SUMS)
    sums = (zeros, zeros, zeros, zeros)
    # One barrier more puts the second wave of each SIMD a turn behind the first. Triton's
    # `warp_pipeline_stage` would too, but 3.6 lacks it and 3.7 leaves this barrier unpaired.
    is_behind = amd_wave_index() >= gl.num_warps() // 2
    if is_behind:
        issue("s_barrier")
    for first_k in range(0, P.padded_k, 2 * P.step):
        for stage in gl.static_range(_RING):
            # Triton adds a barrier. The other waves are a turn away, so the wait is a turn early.
            wait_group(_RING - 3)
            issue("s_setprio 0")
            quadrant = pinned(multiply(x, w[_side(stage)], pinned(sums[_quadrant(stage)]), P))
            sums = _replaced(sums, _quadrant(stage), quadrant)
            issue("s_setprio 1")  # or its few instructions wait behind the other wave's products
            issue("s_barrier")
            if stage % 2:
                x = _read(ring, (stage + 2) % _RING, SUMS, P)
            else:
                w = _replaced(w, 1 - stage // 4, _read(ring, (stage + 2) % _RING, SUMS, P))
            _fetch(ring, x_ptr, w_ptr, tile, first_k + 2 * P.step, stage, P)
    if not is_behind:
        issue("s_barrier")
    wait_group(0)  # the last fetches lie past K, but still write zeros to LDS

    # One quadrant at a time, and down before across: the terms of both halves of w would spill.
    for index in gl.static_range(4):
        pin_loads()
        rows = span_from(tile.rows, index % 2 * _HALF)
        columns = span_from(tile.columns, index // 2 * _HALF)
        finish_tile(
            pinned(sums[index]), x_scale_ptr, x_zero_point_ptr, w_scale_ptr, w_sums_ptr, bias_ptr,
            out_ptr, out_scale_ptr, amax_ptr, Tile(rows, columns, tile.expert), n, P,
        )  # fmt: skip
