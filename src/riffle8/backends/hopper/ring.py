"""The ring of stages in shared memory: how TMA fills it, and how a warpgroup multiplies from it.

A stage holds `depth` chunks of x and of w, each 128 long in K. `turn` counts the stages that a
program has been through, across its tiles.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from riffle8.backends.hopper.block_scales import add_scaled, make_buffers, read_scales
from riffle8.backends.hopper.schedule import Place, Sizes, box_start, count_tiles, locate
from riffle8.compat.gluon import tma_load

_NOWHERE = gl.constexpr(-256)  # a row outside every matrix, where TMA reads zeros


class Ring(NamedTuple):
    x_tiles: gl.shared_memory_descriptor
    w_tiles: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor  # a barrier for each stage
    emptied: gl.shared_memory_descriptor
    scale_buffers: gl.tuple  # if there are block scales


@gluon.jit
def make_ring(x_map: tma.tensor_descriptor, w_map: tma.tensor_descriptor, C: gl.constexpr) -> Ring:
    CONFIG: gl.constexpr = C.config
    CHUNKS: gl.constexpr = CONFIG.stages * CONFIG.depth
    x_tiles = gl.allocate_shared_memory(x_map.dtype, [CHUNKS, CONFIG.tile_m, 128], x_map.layout)
    w_tiles = gl.allocate_shared_memory(w_map.dtype, [CHUNKS, CONFIG.tile_n, 128], w_map.layout)
    filled = gl.allocate_shared_memory(gl.int64, [CONFIG.stages, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [CONFIG.stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(CONFIG.stages):
        mbarrier.init(filled.index(stage), count=1 + (C.scale_buffers > 0))
        mbarrier.init(emptied.index(stage), count=CONFIG.consumers)
    fence_async_shared()
    buffers = make_buffers(C) if C.scale_buffers > 0 else filled
    return Ring(x_tiles, w_tiles, filled, emptied, buffers)


@gluon.jit
def fetch_weights(
    w_map: tma.tensor_descriptor,
    ring: Ring,
    place: Place,
    n: gl.tensor,
    step: gl.tensor,
    stage: gl.tensor,
    C: gl.constexpr,
) -> None:
    CONFIG: gl.constexpr = C.config
    w_tiles, filled = ring.w_tiles, ring.filled
    first_column, expert, split = place.first_column, place.expert, place.split
    # To TMA the weight is a matrix 128 bytes wide, with its layout's tiles one below another.
    band = gl.minimum(expert, C.experts) * gl.cdiv(n, 128) + first_column // 128
    first_row = band * (C.k_chunks * 128) + first_column % 128
    mbarrier.expect(
        filled.index(stage), (C.boxes * C.box_rows + CONFIG.tile_n) * 128 * CONFIG.depth
    )
    for index in gl.static_range(CONFIG.depth):
        chunk = (split * C.steps + step) * CONFIG.depth + index
        row = first_row + chunk * 128
        if CONFIG.splits * C.steps * CONFIG.depth > C.k_chunks:
            row = gl.where(chunk < C.k_chunks, row, _NOWHERE)
        tma_load(w_map, [row, 0], filled.index(stage), w_tiles.index(stage * CONFIG.depth + index))


@gluon.jit
def produce(
    x_map: tma.tensor_descriptor,
    w_map: tma.tensor_descriptor,
    ring: Ring,
    sizes: Sizes,
    C: gl.constexpr,
) -> None:
    CONFIG: gl.constexpr = C.config
    x_tiles, filled, emptied = ring.x_tiles, ring.filled, ring.emptied
    m, n = sizes.m, sizes.n
    turn = 0
    for tile in range(gl.program_id(0), count_tiles(sizes, C), gl.num_programs(0)):
        place = locate(tile, sizes, C)
        for step in range(C.steps):
            stage = (turn + step) % CONFIG.stages
            if turn + step >= C.early_steps:
                mbarrier.wait(emptied.index(stage), ((turn + step) // CONFIG.stages & 1) ^ 1)
                fetch_weights(w_map, ring, place, n, step, stage, C)
            for index in gl.static_range(CONFIG.depth):
                k = ((place.split * C.steps + step) * CONFIG.depth + index) * 128
                x = x_tiles.index(stage * CONFIG.depth + index)
                for lane in gl.static_range(0, C.boxes * C.box_rows, C.box_rows):
                    box = x.slice(lane, C.box_rows) if C.boxes > 1 else x
                    tma_load(
                        x_map, [box_start(place.first_row, lane, m, C), k], filled.index(stage), box
                    )
        turn += C.steps


@gluon.jit
def _multiply(
    ring: Ring, slot: gl.tensor, LANE: gl.constexpr, sums: gl.tensor, ADDS: gl.constexpr
) -> gl.base_value:
    x, w = ring.x_tiles.index(slot).slice(LANE, 64), ring.w_tiles.index(slot).permute((1, 0))
    return warpgroup_mma(x, w, sums, use_acc=ADDS, is_async=True)


@gluon.jit
def sum_in_place(
    ring: Ring,
    turn: gl.tensor,
    zeros: gl.tensor,
    LANE: gl.constexpr,
    PARTS: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """The sums stay in the tensor cores' accumulators, and one stage is always in flight."""
    CONFIG: gl.constexpr = C.config
    STAGES: gl.constexpr = CONFIG.stages
    filled, emptied = ring.filled, ring.emptied
    upper, lower = zeros, zeros
    for step in range(C.steps):
        stage = (turn + step) % STAGES
        mbarrier.wait(filled.index(stage), (turn + step) // STAGES & 1)
        if PARTS == 2:
            pending = _multiply(ring, stage, LANE, upper, True)
            pending_lower = _multiply(ring, stage, LANE + 128, lower, True)
            upper, lower = warpgroup_mma_wait(2, (pending, pending_lower))
        else:
            pending = upper
            for index in gl.static_range(CONFIG.depth):
                pending = _multiply(ring, stage * CONFIG.depth + index, LANE, pending, True)
            upper = warpgroup_mma_wait(CONFIG.depth, (pending,))
        mbarrier.arrive(emptied.index((turn + step + STAGES - 1) % STAGES), pred=step > 0)
    if PARTS == 2:
        upper, lower = warpgroup_mma_wait(0, (upper, lower))
    else:
        upper = warpgroup_mma_wait(0, (upper,))
    mbarrier.arrive(emptied.index((turn + C.steps - 1) % STAGES))
    return upper, lower


@gluon.jit
def sum_by_chunk(
    ring: Ring,
    turn: gl.tensor,
    zeros: gl.tensor,
    LANE: gl.constexpr,
    PARTS: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """Each chunk is summed apart, scaled if the scales vary along K, and added in float32.

    FP8 needs that in any case: the tensor cores keep only about 14 bits.
    """
    CONFIG: gl.constexpr = C.config
    MMA: gl.constexpr = zeros.type.layout
    filled, emptied, buffers = ring.filled, ring.emptied, ring.scale_buffers
    upper, lower = zeros.to(gl.float32), zeros.to(gl.float32)
    for step in range(C.steps):
        stage = (turn + step) % CONFIG.stages
        mbarrier.wait(filled.index(stage), (turn + step) // CONFIG.stages & 1)
        scales, products = read_scales(buffers, turn, step, LANE, PARTS, MMA, C), ()
        for index in gl.static_range(CONFIG.depth):
            products += (_multiply(ring, stage * CONFIG.depth + index, LANE, zeros, False),)  # type: ignore[assignment]
        for index in gl.static_range(CONFIG.depth):
            part = warpgroup_mma_wait(CONFIG.depth - 1 - index, (products[index],))
            if index == CONFIG.depth - 1 and PARTS == 1:
                mbarrier.arrive(emptied.index(stage))
            upper = add_scaled(upper, part, scales[index])
        if PARTS == 2:  # the registers hold one product at a time
            part = warpgroup_mma_wait(0, (_multiply(ring, stage, LANE + 128, part, False),))
            mbarrier.arrive(emptied.index(stage))
            lower = add_scaled(lower, part, scales[1])
    return upper, lower
