"""Scales that vary along K, on their way through shared memory beside the tiles.

A consumer that read them from memory would wait for longer than a product takes, and the producer
would be late with its tiles. So a warp of their own copies them, in batches of several steps, since
those of one row lie together. A batch counts towards the stage of its first step.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from riffle8.backends.gpu.tiles import scale_row
from riffle8.backends.hopper.schedule import Place, Sizes, count_tiles, locate, rows_of
from riffle8.compat.gluon import barrier, copy_to_shared, reinterpret

_MATRIX = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def make_buffers(C: gl.constexpr) -> gl.tuple:
    """For w, a row of scales for each chunk of each batch; for x, the same for each 64 lanes."""
    CHUNKS: gl.constexpr = C.batch_steps * C.config.depth
    RUNS: gl.constexpr = C.scale_buffers * C.config.tile_m // 64
    x = gl.allocate_shared_memory(gl.float32, [RUNS, CHUNKS, 64], _MATRIX)
    w = gl.allocate_shared_memory(gl.float32, [C.scale_buffers, CHUNKS, C.w_scales], _MATRIX)
    return x, w


@gluon.jit
def _buffer(turn: gl.tensor, step: gl.tensor, C: gl.constexpr) -> gl.tensor:
    """`turn` is that of the tile's first step."""
    BATCHES: gl.constexpr = (C.steps + C.batch_steps - 1) // C.batch_steps
    return (turn // C.steps * BATCHES + step // C.batch_steps) % C.scale_buffers


@gluon.jit
def expert_scales(
    w_scale_ptr: gl.tensor, expert: gl.tensor, n: gl.tensor, C: gl.constexpr
) -> gl.tensor:
    rows = 1 if C.w_grid.block_rows is None else gl.cdiv(n, C.w_grid.block_rows)
    return w_scale_ptr + gl.minimum(expert, C.experts - 1) * rows * C.w_grid.k_blocks


@gluon.jit
def produce_scales(
    scale_ptrs: gl.tuple,
    filled: gl.shared_memory_descriptor,
    emptied: gl.shared_memory_descriptor,
    buffers: gl.tuple,
    sizes: Sizes,
    C: gl.constexpr,
) -> None:
    STAGES: gl.constexpr = C.config.stages
    if C.scale_buffers > 0:
        turn = 0
        for tile in range(gl.program_id(0), count_tiles(sizes, C), gl.num_programs(0)):
            place = locate(tile, sizes, C)
            for step in range(C.steps):
                stage = (turn + step) % STAGES
                if step % C.batch_steps == 0:
                    _fetch_batch(scale_ptrs, buffers, place, sizes, _buffer(turn, step, C), step, C)
                mbarrier.wait(emptied.index(stage), ((turn + step) // STAGES & 1) ^ 1)
                if step % C.batch_steps == 0:
                    async_copy.mbarrier_arrive(filled.index(stage), increment_count=True)
                    barrier()
                mbarrier.arrive(filled.index(stage))
            turn += C.steps


@gluon.jit
def _fetch_batch(
    scale_ptrs: gl.tuple,
    buffers: gl.tuple,
    place: Place,
    sizes: Sizes,
    index: gl.tensor,
    step: gl.tensor,
    C: gl.constexpr,
) -> None:
    CHUNKS: gl.constexpr = C.batch_steps * C.config.depth
    RUNS: gl.constexpr = C.config.tile_m // 64
    COPY: gl.constexpr = gl.BlockedLayout([1, 1], [CHUNKS, 32 // CHUNKS], [1, 1], [0, 1])
    m, n = sizes.m, sizes.n
    chunk = (place.split * C.steps + step) * C.config.depth
    chunk += gl.arange(0, CHUNKS, gl.SliceLayout(1, COPY))[:, None]
    if C.w_grid.k_blocks > 1:
        column = place.first_column + gl.arange(0, C.w_scales, gl.SliceLayout(0, COPY))[None, :]
        scales = expert_scales(scale_ptrs[1], place.expert, n, C)
        _copy(buffers[1].index(index), scales, column, n, chunk, C.w_grid)
    if C.x_grid.k_blocks > 1:
        # Unrolled, this would keep more addresses than the warp has registers.
        for run in range(gl.minimum(RUNS, gl.cdiv(2 * m, 64))):
            lane = run * 64 + gl.arange(0, 64, gl.SliceLayout(0, COPY))[None, :]
            row = rows_of(place, lane, m, C)[0]
            _copy(buffers[0].index(index * RUNS + run), scale_ptrs[0], row, m, chunk, C.x_grid)


@gluon.jit
def _copy(
    buffer: gl.shared_memory_descriptor,
    scale_ptr: gl.tensor,
    row: gl.tensor,
    rows: gl.tensor,
    chunk: gl.tensor,
    GRID: gl.constexpr,
) -> None:
    block = gl.minimum(chunk // GRID.block_chunks, GRID.k_blocks - 1)
    row = scale_row(gl.minimum(row, rows - 1), GRID.block_rows)
    copy_to_shared(buffer, scale_ptr + (row * GRID.k_blocks + block))


@gluon.jit
def read_scales(
    buffers: gl.tuple,
    turn: gl.tensor,
    step: gl.tensor,
    LANE: gl.constexpr,
    PARTS: gl.constexpr,
    MMA: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """For each product of a step, in order."""
    found = ()
    for index in gl.static_range(C.config.depth):
        for part in gl.static_range(PARTS):
            found += (_read(buffers, turn, step, index, LANE + part * 128, MMA, C),)  # type: ignore[assignment]
    return found


@gluon.jit
def _read(
    buffers: gl.tuple,
    turn: gl.tensor,
    step: gl.tensor,
    INDEX: gl.constexpr,
    LANE: gl.constexpr,
    MMA: gl.constexpr,
    C: gl.constexpr,
) -> gl.tuple:
    """Those of 64 rows and of the columns, for one chunk of a step; 1 where they do not vary."""
    x_scale = gl.full([1], 1.0, gl.float32, gl.SliceLayout(1, MMA))
    w_scale = gl.full([1], 1.0, gl.float32, gl.SliceLayout(0, MMA))
    if C.scale_buffers > 0:
        CHUNKS: gl.constexpr = C.batch_steps * C.config.depth
        RUNS: gl.constexpr = C.config.tile_m // 64
        index, chunk = _buffer(turn, step, C), step % C.batch_steps * C.config.depth + INDEX
        if C.x_grid.k_blocks > 1:
            x = reinterpret(buffers[0], gl.float32, [C.scale_buffers * RUNS * CHUNKS, 64], _VECTOR)
            x = x.index((index * RUNS + LANE // 64) * CHUNKS + chunk)
            x_scale = x.load(gl.SliceLayout(1, MMA))
        if C.w_grid.k_blocks > 1:
            w = reinterpret(buffers[1], gl.float32, [C.scale_buffers * CHUNKS, C.w_scales], _VECTOR)
            w_scale = w.index(index * CHUNKS + chunk).load(gl.SliceLayout(0, MMA))
    return x_scale, w_scale


@gluon.jit
def add_scaled(sums: gl.tensor, product: gl.tensor, scales: gl.tuple) -> gl.tensor:
    return sums + product.to(gl.float32) * (scales[0][:, None] * scales[1][None, :])
