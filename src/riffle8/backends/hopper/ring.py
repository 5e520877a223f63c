"""The ring of stages in shared memory: how TMA fills it, and how a warpgroup multiplies from it.

A stage holds `depth` chunks of x and of w, each 128 long in K. `turn` counts the stages that a
program has been through, across its tiles.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from riffle8.backends.gpu.tiles import scale_row
from riffle8.backends.hopper.compat import tma_load
from riffle8.backends.hopper.schedule import count_tiles, locate

_NOWHERE = gl.constexpr(-256)  # a row outside every matrix, where TMA reads zeros


@gluon.jit
def make_ring(
    x_map: tma.tensor_descriptor, w_map: tma.tensor_descriptor, C: gl.constexpr
) -> gl.tuple:
    CONFIG: gl.constexpr = C.config
    CHUNKS: gl.constexpr = CONFIG.stages * CONFIG.depth
    x_tiles = gl.allocate_shared_memory(x_map.dtype, [CHUNKS, CONFIG.tile_m, 128], x_map.layout)
    w_tiles = gl.allocate_shared_memory(w_map.dtype, [CHUNKS, CONFIG.tile_n, 128], w_map.layout)
    filled = gl.allocate_shared_memory(gl.int64, [CONFIG.stages, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [CONFIG.stages, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(CONFIG.stages):
        mbarrier.init(filled.index(stage), count=1)
        mbarrier.init(emptied.index(stage), count=CONFIG.consumers)
    fence_async_shared()
    return x_tiles, w_tiles, filled, emptied


@gluon.jit
def fetch_weights(
    w_map: tma.tensor_descriptor,
    ring: gl.tuple,
    place: gl.tuple,
    n: gl.tensor,
    step: gl.tensor,
    stage: gl.tensor,
    C: gl.constexpr,
) -> None:
    CONFIG: gl.constexpr = C.config
    _, w_tiles, filled, _ = ring
    _, _, first_column, expert, split = place
    # To TMA the weight is a matrix 128 bytes wide, with its layout's tiles one below another.
    band = gl.minimum(expert, C.experts) * gl.cdiv(n, 128) + first_column // 128
    first_row = band * (C.k_chunks * 128) + first_column % 128
    mbarrier.expect(filled.index(stage), (CONFIG.tile_m + CONFIG.tile_n) * 128 * CONFIG.depth)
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
    ring: gl.tuple,
    sizes: gl.tuple,
    C: gl.constexpr,
) -> None:
    CONFIG: gl.constexpr = C.config
    x_tiles, _, filled, emptied = ring
    turn = 0
    for tile in range(gl.program_id(0), count_tiles(sizes, C), gl.num_programs(0)):
        place = locate(tile, sizes, C)
        first_row, split = place[0], place[4]
        for step in range(C.steps):
            stage = turn % CONFIG.stages
            if turn >= C.early_steps:
                mbarrier.wait(emptied.index(stage), (turn // CONFIG.stages & 1) ^ 1)
                fetch_weights(w_map, ring, place, sizes[1], step, stage, C)
            for index in gl.static_range(CONFIG.depth):
                k = ((split * C.steps + step) * CONFIG.depth + index) * 128
                x = x_tiles.index(stage * CONFIG.depth + index)
                tma_load(x_map, [first_row, k], filled.index(stage), x)
            turn += 1


@gluon.jit
def _multiply(
    ring: gl.tuple, slot: gl.tensor, FIRST_ROW: gl.constexpr, sums: gl.tensor, ADDS: gl.constexpr
) -> gl.base_value:
    x, w = ring[0].index(slot).slice(FIRST_ROW, 64), ring[1].index(slot).permute((1, 0))
    return warpgroup_mma(x, w, sums, use_acc=ADDS, is_async=True)


@gluon.jit
def sum_in_place(
    ring: gl.tuple, turn: gl.tensor, zeros: gl.tensor, FIRST_ROW: gl.constexpr, C: gl.constexpr
) -> gl.tuple:
    """The sums stay in the tensor cores' accumulators, and one stage is always in flight."""
    CONFIG: gl.constexpr = C.config
    STAGES: gl.constexpr = CONFIG.stages
    _, _, filled, emptied = ring
    upper, lower = zeros, zeros
    for step in range(C.steps):
        stage = (turn + step) % STAGES
        mbarrier.wait(filled.index(stage), (turn + step) // STAGES & 1)
        if CONFIG.parts == 2:
            pending = _multiply(ring, stage, FIRST_ROW, upper, True)
            pending_lower = _multiply(ring, stage, FIRST_ROW + 64, lower, True)
            upper, lower = warpgroup_mma_wait(2, (pending, pending_lower))
        else:
            pending = upper
            for index in gl.static_range(CONFIG.depth):
                pending = _multiply(ring, stage * CONFIG.depth + index, FIRST_ROW, pending, True)
            upper = warpgroup_mma_wait(CONFIG.depth, (pending,))
        mbarrier.arrive(emptied.index((turn + step + STAGES - 1) % STAGES), pred=step > 0)
    if CONFIG.parts == 2:
        upper, lower = warpgroup_mma_wait(0, (upper, lower))
    else:
        upper = warpgroup_mma_wait(0, (upper,))
    mbarrier.arrive(emptied.index((turn + C.steps - 1) % STAGES))
    return upper, lower


@gluon.jit
def sum_by_chunk(
    ring: gl.tuple,
    turn: gl.tensor,
    zeros: gl.tensor,
    scales: gl.tuple,
    FIRST_ROW: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """Each chunk is summed apart, scaled if the scales vary along K, and added in float32.

    FP8 needs that in any case: the tensor cores keep only about 14 bits.
    """
    CONFIG: gl.constexpr = C.config
    _, _, filled, emptied = ring
    upper, lower = zeros.to(gl.float32), zeros.to(gl.float32)
    upcoming = _block_scales(scales, 0, C)
    for step in range(C.steps):
        factors, upcoming = upcoming, _block_scales(scales, step + 1, C)  # hides their latency
        stage = (turn + step) % CONFIG.stages
        mbarrier.wait(filled.index(stage), (turn + step) // CONFIG.stages & 1)
        if CONFIG.parts == 2:  # the registers hold one product at a time
            part = warpgroup_mma_wait(0, (_multiply(ring, stage, FIRST_ROW, zeros, False),))
            upper = _add_scaled(upper, part, factors[0], 0)
            part = warpgroup_mma_wait(0, (_multiply(ring, stage, FIRST_ROW + 64, part, False),))
            mbarrier.arrive(emptied.index(stage))
            lower = _add_scaled(lower, part, factors[0], 1)
        else:
            pending = ()
            for index in gl.static_range(CONFIG.depth):
                slot = stage * CONFIG.depth + index
                pending += (_multiply(ring, slot, FIRST_ROW, zeros, False),)  # type: ignore[assignment]
            for index in gl.static_range(CONFIG.depth):
                part = warpgroup_mma_wait(CONFIG.depth - 1 - index, (pending[index],))
                if index == CONFIG.depth - 1:
                    mbarrier.arrive(emptied.index(stage))
                upper = _add_scaled(upper, part, factors[index], 0)
    return upper, lower


@gluon.jit
def _block_scales(scales: gl.tuple, step: gl.tensor, C: gl.constexpr) -> gl.tuple:
    """For each chunk of a step: the scales of each part's rows, then those of the columns."""
    x_scale_ptr, w_scale_ptr, rows, end_row, column, n, first_step = scales
    found = ()
    for index in gl.static_range(C.config.depth):
        chunk = (first_step + step) * C.config.depth + index
        of_chunk = ()
        for part in gl.static_range(C.config.parts):
            of_chunk += (_block_scale(x_scale_ptr, rows[part], end_row, chunk, C.x_blocks),)  # type: ignore[assignment]
        found += (of_chunk + (_block_scale(w_scale_ptr, column, n, chunk, C.w_blocks),),)  # type: ignore[assignment]  # noqa: RUF005
    return found


@gluon.jit
def _block_scale(
    scale_ptr: gl.tensor, row: gl.tensor, end: gl.tensor, chunk: gl.tensor, BLOCKS: gl.constexpr
) -> gl.tensor:
    if BLOCKS.count == 1:
        scale = gl.to_tensor(1.0)
    else:
        block = gl.minimum(chunk // BLOCKS.chunks, BLOCKS.count - 1)
        scale = gl.load(
            scale_ptr + block + scale_row(row, BLOCKS.rows) * BLOCKS.count, row < end, 0.0
        )
    return scale


@gluon.jit
def _add_scaled(
    sums: gl.tensor, product: gl.tensor, factors: gl.tuple, PART: gl.constexpr
) -> gl.tensor:
    x_scale, w_scale = factors[PART], factors[-1]
    if len(x_scale.shape) == 1:
        x_scale = x_scale[:, None]
    if len(w_scale.shape) == 1:
        w_scale = w_scale[None, :]
    return sums + product.to(gl.float32) * (x_scale * w_scale)
