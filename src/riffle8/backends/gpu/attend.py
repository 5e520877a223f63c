"""One token's attention over a paged cache, in one launch with its rotary embedding and write.

The query heads that share a key head are the rows of one matrix product, so each key is read once.
A long sequence is split among programs. The last of them to finish adds their parts, in a fixed
order, so the same call gives the same bits. How many take part is decided on the device, from the
sequence's own length: a captured launch suits any length, and padding costs nothing.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from riffle8.backends.gpu.attend_codes import (
    encode_head,
    exponent_of,
    key_products,
    rotate_heads,
    split_queries,
    widen_pairs,
)
from riffle8.backends.gpu.attend_config import (
    TILE_ROWS,
    AttendConfig,
    candidate_configs,
    count_teams,
    kept_rows_of,
    register_limit,
    turning_of,
)
from riffle8.backends.gpu.codes import Encoding
from riffle8.backends.gpu.program import (
    FLOAT32,
    INT32,
    Program,
    TritonKernel,
    addresses,
    pointer,
)
from riffle8.backends.gpu.rotary import (
    Turning,
    load_angles,
    load_heads,
    load_values,
    rotary_arguments,
)
from riffle8.backends.gpu.tiles import await_product
from riffle8.backends.kernel import AttendLaunch, AttendOperands, RotaryOperands
from riffle8.blocks import ceil_div
from riffle8.pages import ENTRY_FIELDS, PAGE_TOKENS
from riffle8.problem import AttendProblem

_ROWS = tl.constexpr(TILE_ROWS)
_PAGE = tl.constexpr(PAGE_TOKENS)
_ENTRY = tl.constexpr(ENTRY_FIELDS)
_LOG2_E = tl.constexpr(math.log2(math.e))  # logits are kept in base 2
_HIDDEN = tl.constexpr(-1e30)  # finite, so that the difference of two is no NaN
_WIDEST_HEAD = 512


@dataclass(frozen=True)
class _Constants:
    config: AttendConfig
    turning: Turning
    group: int
    row_tiles: int  # of a group
    kept_rows: int  # of a tile, in a split's part
    parts_at_once: int
    softcap: float | None
    dependent_launch: bool
    quantized: bool
    encoding: Encoding
    rotated_lanes: int
    is_ptx: bool


@triton.jit
def _look_up(table_ptr: tl.tensor, token: tl.tensor, owner: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """A token's row, and its slab's parts. `owner` counts through sequences and key heads."""
    entry = table_ptr + token // _PAGE * _ENTRY  # a PageEntry
    row = owner * tl.load(entry + 1) + token - tl.load(entry)
    place = row, tl.load(entry + 2), tl.load(entry + 3)
    if C.quantized:
        place += (tl.load(entry + 4), tl.load(entry + 5))  # type: ignore[assignment]
    return place


@triton.jit
def _pointers(place: tl.tuple, like: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """To the key and the value that `_look_up` has found, and to their scales if they have any."""
    ELEMENTS: tl.constexpr = tl.pointer_type(tl.int8) if C.quantized else like.dtype
    keys = tl.multiple_of(place[1].to(ELEMENTS), 16)
    values = tl.multiple_of(place[2].to(ELEMENTS), 16)
    offset = place[0] * C.turning.heads.head_size
    rows = keys + offset, values + offset
    if C.quantized:
        SCALES: tl.constexpr = tl.pointer_type(tl.float32)
        rows += (place[3].to(SCALES) + place[0], place[4].to(SCALES) + place[0])  # type: ignore[assignment]
    return rows


@triton.jit
def _within(first: tl.tensor, span: tl.tuple, C: tl.constexpr) -> tl.tensor:
    token = first + tl.arange(0, C.config.block)
    return (token >= span[0]) & (token < span[1])


@triton.jit
def _fetch(rows: tl.tuple, first: tl.tensor, span: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """The keys and values of the block that `rows` point to. Only those in `span` are read."""
    SIZE: tl.constexpr = C.turning.heads.head_size
    lane = tl.arange(0, C.turning.lanes)[None, :]
    at = tl.arange(0, C.config.block)[:, None] * SIZE + lane
    is_read = _within(first, span, C)[:, None] & (lane < SIZE)
    keys = tl.load(rows[0] + at, is_read, 0.0)
    if C.quantized:
        token, exists = tl.arange(0, C.config.block), _within(first, span, C)
        pair = tl.arange(0, C.turning.lanes // 2)[None, :]
        pairs = rows[1].to(tl.pointer_type(tl.int16)) + (token[:, None] * (SIZE // 2) + pair)
        values = tl.load(pairs, exists[:, None] & (pair < SIZE // 2), 0)
        key_scales = tl.load(rows[2] + token, exists, 0.0)
        block = keys, values, key_scales, tl.load(rows[3] + token, exists, 0.0)
    else:
        block = keys, tl.load(rows[1] + at, is_read, 0.0)  # type: ignore[assignment]
    return block


@triton.jit
def _sight(mask_row: tl.tensor, first: tl.tensor, span: tl.tuple, C: tl.constexpr) -> tl.tensor:
    """Zero for those of a block's tokens that do not count."""
    seen = _within(first, span, C)
    if mask_row is not None:
        seen = tl.load(mask_row + first + tl.arange(0, C.config.block), seen, 0)
    return seen


@triton.jit
def _logits(products: tl.tensor, scale: tl.tensor, C: tl.constexpr) -> tl.tensor:
    if C.softcap is None:
        logits = products * (scale * _LOG2_E)
    else:
        tanh = 2 * tl.sigmoid(products * (2 * scale / C.softcap)) - 1
        logits = tanh * (C.softcap * _LOG2_E)
    return logits


@triton.jit
def _absorb(
    sums: tl.tuple,
    q: tl.tensor,
    block: tl.tuple,
    seen: tl.tensor,
    scale: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """The running softmax: its largest logit, the terms of its denominator, and its numerator."""
    top, terms, y = sums
    if C.quantized:
        products = key_products(q[0], block[0], block[2]) + q[1][:, None]
    else:
        products = tl.dot(q, block[0].T, input_precision="ieee")
    logits = tl.where(seen[None, :] != 0, _logits(products, scale, C), float("-inf"))
    # A weight takes in its value's scale, and the largest such must be near 1 to suit float16.
    sizes = logits + exponent_of(block[3])[None, :] if C.quantized else logits
    higher = tl.maximum(top, tl.max(sizes, 1))
    weights, fade = tl.exp2(logits - higher[:, None]), tl.exp2(top - higher)[:, None]
    if C.quantized:
        scaled = (weights * block[3][None, :]).to(tl.float16)
        even, odd = widen_pairs(block[1], C)
        y = tl.dot(scaled, even, y[0] * fade), tl.dot(scaled, odd, y[1] * fade)
    else:
        y = tl.dot(weights.to(block[1].dtype), block[1], y * fade, input_precision="ieee")
    return higher, terms * fade + weights, y


@triton.jit
def _add_parts(parts: tl.tensor, logs: tl.tensor, count: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """Each thread adds its own elements. Other SMs wrote them, so loads pass this one's cache."""
    KEPT: tl.constexpr = C.kept_rows
    LANES: tl.constexpr = C.turning.lanes
    top, y = tl.full([KEPT, 1], _HIDDEN, tl.float32), tl.zeros([KEPT, LANES], tl.float32)
    total = y  # as wide, or the compiler would load each logarithm in two layouts
    for first in tl.range(0, count, C.parts_at_once, num_stages=1):
        loaded, higher = (), top
        for step in tl.static_range(C.parts_at_once):
            slot, exists = (first + step) * KEPT + tl.arange(0, KEPT)[:, None], first + step < count
            log = tl.load(logs + slot, exists, float("-inf"), cache_modifier=".cg")
            at = slot * LANES + tl.arange(0, LANES)[None, :]
            loaded += ((log, tl.load(parts + at, exists, 0.0, cache_modifier=".cg")),)  # type: ignore[assignment]
            higher = tl.maximum(higher, log)
        fade = tl.exp2(top - higher)
        top, total, y = higher, total * fade, y * fade
        for step in tl.static_range(C.parts_at_once):
            weight = tl.exp2(loaded[step][0] - top)
            total, y = total + weight, y + loaded[step][1] * weight
    return y / total


@triton.jit
def _store(
    out_row: tl.tensor, source: tl.tensor, y: tl.tensor, tile: tl.tensor, C: tl.constexpr
) -> None:
    """`out_row` and `source` point to the group's first head."""
    HEADS: tl.constexpr = C.turning.heads
    member = tile * _ROWS + tl.arange(0, y.shape[0])[:, None]
    lane = tl.arange(0, C.turning.lanes)[None, :]
    inside = (member < C.group) & (lane < HEADS.head_size)
    if HEADS.gated:
        gate = tl.load(source + member * HEADS.query_stride + HEADS.head_size + lane, inside, 0.0)
        y *= tl.sigmoid(gate.to(tl.float32))
    tl.store(out_row + member * HEADS.head_size + lane, y, inside)


@triton.jit
def _attend_kernel(
    projected_ptr: tl.tensor,  # the operands are those of RotaryOperands and AttendOperands
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    query_norm_ptr: tl.tensor,
    key_norm_ptr: tl.tensor,
    query_scale_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    table_ptr: tl.tensor,
    position_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    mask_ptr: tl.tensor,
    out_ptr: tl.tensor,  # [batch, query_heads, head_size]
    parts_ptr: tl.tensor,  # float32 [teams, splits, kept_rows, lanes], then as many logarithms
    scale: tl.tensor,
    window: tl.tensor,
    mask_length: tl.tensor,
    angle_batch: tl.tensor,
    teams: tl.tensor,  # a team of programs takes one tile of one group of one sequence
    splits: tl.tensor,
    fewest_blocks: tl.tensor,
    C: tl.constexpr,
) -> None:
    T: tl.constexpr = C.turning
    HEADS: tl.constexpr = T.heads
    SIZE: tl.constexpr = HEADS.head_size
    BLOCK: tl.constexpr = C.config.block
    team, split = tl.program_id(0) % teams, tl.program_id(0) // teams
    owner, tile = team // C.row_tiles, team % C.row_tiles
    sequence, key_head = owner // HEADS.key_heads, owner % HEADS.key_heads

    # Up to the wait, only what was written before the projection's kernel began may be read.
    position = tl.load(position_ptr).to(tl.int32)
    oldest = tl.maximum(position - window + 1, 0)
    if starts_ptr is not None:
        oldest = tl.minimum(
            tl.maximum(oldest, tl.load(starts_ptr + sequence).to(tl.int32)), position
        )
    blocks = tl.cdiv(position, BLOCK) - oldest // BLOCK
    share = tl.maximum(tl.cdiv(blocks, splits), fewest_blocks)
    working = tl.maximum(tl.cdiv(blocks, share), 1)
    if split >= working:
        return
    first = (oldest // BLOCK + split * share) * BLOCK
    span = oldest, tl.minimum(first + share * BLOCK, position)
    mask_row = None if mask_ptr is None else mask_ptr + sequence.to(tl.int64) * mask_length
    angles = load_angles(cos_ptr, sin_ptr, sequence % angle_batch, T)
    if query_scale_ptr is not None:
        scale *= tl.load(query_scale_ptr + sequence)
    new_rows = _pointers(_look_up(table_ptr, position, owner, C), projected_ptr, C)
    lane = tl.arange(0, T.lanes)[None, :]
    if C.quantized:
        means = tl.load(table_ptr + position // _PAGE * _ENTRY + 6).to(projected_ptr.dtype)
        mean = tl.load(means + owner * SIZE + lane, lane < SIZE, 0.0).to(tl.float32)
    early = ()
    for _ in tl.static_range(C.config.early):
        found = _look_up(table_ptr, tl.minimum(first, position), owner, C)
        rows = _pointers(found, projected_ptr, C)
        early += ((_fetch(rows, first, span, C), _sight(mask_row, first, span, C)),)  # type: ignore[assignment]
        first += BLOCK
    # The loop looks these up a turn ahead. Else it would wait for them, and not overlap its loads.
    place = _look_up(table_ptr, tl.minimum(first, position), owner, C)
    seen = _sight(mask_row, first, span, C)
    counts = split == 0
    if mask_ptr is not None:
        counts &= tl.load(mask_row + position) != 0
    await_product(C.dependent_launch)

    member = tile * _ROWS + tl.arange(0, _ROWS)
    row = projected_ptr + sequence.to(tl.int64) * HEADS.width
    queries = row + key_head * (C.group * HEADS.query_stride)
    exists = (member < C.group)[:, None]
    q = load_heads(
        queries + member[:, None] * HEADS.query_stride, exists, query_norm_ptr, angles, T
    )

    # The first split begins its softmax with the new token and the sink.
    own = row + key_head * SIZE + tl.zeros([1, 1], tl.int32)
    is_first = tl.full([1, 1], split, tl.int32) == 0
    k = load_heads(own + HEADS.key_start, is_first, key_norm_ptr, angles, T)
    v = load_values(own + HEADS.value_start, is_first, T)
    writes, wide_q, shift = is_first & (tile == 0), q.to(tl.float32), 0.0
    if C.quantized:
        offset = tl.zeros([_ROWS], tl.float32)  # a plain softmax ignores what all logits share
        if C.softcap is not None or sinks_ptr is not None:
            offset = tl.sum(wide_q * mean, 1)
        k, key_scale = encode_head(rotate_heads(k.to(tl.float32) - mean, C), C)
        v, value_scale = encode_head(v.to(tl.float32), C)
        tl.store(new_rows[2] + tl.zeros([1, 1], tl.int32), key_scale, writes)
        tl.store(new_rows[3] + tl.zeros([1, 1], tl.int32), value_scale, writes)
        wide_q = rotate_heads(wide_q, C)
        q = split_queries(wide_q), offset
        product, wide_v = tl.sum(wide_q * (k * key_scale), 1) + offset, v * value_scale
        shift = exponent_of(tl.sum(value_scale))  # as `_absorb` shifts the others
    else:
        product, wide_v = tl.sum(wide_q * k.to(tl.float32), 1), v.to(tl.float32)
    tl.store(new_rows[0] + lane, k, writes & (lane < SIZE))
    tl.store(new_rows[1] + lane, v, writes & (lane < SIZE))
    logit = _logits(product, scale, C)
    logit, sink = tl.where(counts, logit, float("-inf")), float("-inf")
    if sinks_ptr is not None:
        has_sink = (member < C.group) & (split == 0)
        sink = tl.load(sinks_ptr + key_head * C.group + member, has_sink, float("-inf"))
        sink = sink.to(tl.float32) * _LOG2_E
    top = tl.maximum(tl.maximum(logit, sink) + shift, _HIDDEN)
    weight = tl.exp2(logit - top)
    terms = tl.where(tl.arange(0, BLOCK)[None, :] == 0, (weight + tl.exp2(sink - top))[:, None], 0)
    y = weight[:, None] * wide_v
    sums = top, terms, y.reshape(_ROWS, T.lanes // 2, 2).split() if C.quantized else y

    for index in tl.static_range(C.config.early):
        sums = _absorb(sums, q, early[index][0], early[index][1], scale, C)
    for token in range(first, span[1], BLOCK):
        block, seen_now = _fetch(_pointers(place, projected_ptr, C), token, span, C), seen
        place = _look_up(table_ptr, tl.minimum(token + BLOCK, position), owner, C)
        seen = _sight(mask_row, token + BLOCK, span, C)
        sums = _absorb(sums, q, block, seen_now, scale, C)
    top, terms = sums[0], sums[1]
    y = tl.interleave(sums[2][0], sums[2][1]) if C.quantized else sums[2]
    total = tl.maximum(tl.sum(terms, 1), 1e-30)  # a sequence may see nothing at all
    y /= total[:, None]

    out_row = out_ptr + owner.to(tl.int64) * (C.group * SIZE)
    if working == 1:
        _store(out_row, queries, y, tile, C)
    else:
        KEPT: tl.constexpr = C.kept_rows
        first_slot = team.to(tl.int64) * splits * KEPT
        parts = parts_ptr + first_slot * T.lanes
        logs = parts_ptr + teams.to(tl.int64) * splits * (KEPT * T.lanes) + first_slot
        slot, is_kept = split * KEPT + tl.arange(0, _ROWS), tl.arange(0, _ROWS) < KEPT
        tl.store(parts + slot[:, None] * T.lanes + lane, y, is_kept[:, None])
        tl.store(logs + slot, top + tl.log2(total), is_kept)
        tl.debug_barrier()  # one thread counts, for the stores of all
        if tl.atomic_add(counters_ptr + team, 1) == working - 1:
            tl.store(counters_ptr + team, 0)
            _store(out_row, queries, _add_parts(parts, logs, working, C), tile, C)


class TritonAttend(TritonKernel[AttendProblem, AttendConfig, AttendLaunch]):
    name = "gpu.attend"
    solves = AttendProblem

    def declines(self, problem: AttendProblem) -> str | None:
        if problem.rotary.dtype == torch.float64:
            return "computes in float32"
        if problem.rotary.heads.head_size > _WIDEST_HEAD:
            return f"takes heads of up to {_WIDEST_HEAD} elements"
        if problem.quantized and problem.rotary.heads.head_size % 2:
            return "reads 8-bit values in pairs"
        return None

    def default_config(self, problem: AttendProblem) -> AttendConfig:
        return self.configs(problem)[0]

    def configs(self, problem: AttendProblem) -> Sequence[AttendConfig]:
        return candidate_configs(problem)

    def program(self, problem: AttendProblem, config: AttendConfig) -> Program:
        rotary, turning = problem.rotary, turning_of(problem)
        kept = kept_rows_of(problem)
        constants = _Constants(
            replace(config, splits=1, fewest_blocks=1),  # which only the launch needs
            turning,
            rotary.heads.group,
            ceil_div(rotary.heads.group, TILE_ROWS),
            kept,
            min(max(4096 // (kept * turning.lanes), 1), 8),
            problem.softcap,
            problem.hardware.dependent_launch,
            problem.quantized,
            Encoding.of(problem.key_quantizer),
            problem.key_quantizer.rotated_columns,
            is_ptx=problem.hardware.vendor == "nvidia",
        )
        arguments = (
            *rotary_arguments(rotary),
            pointer(torch.float32 if problem.has_query_scale else None),
            pointer(problem.sinks_dtype),
            pointer(torch.int64),
            pointer(torch.int64),
            pointer(torch.int32),
            pointer(torch.int64 if problem.has_starts else None),
            pointer(torch.uint8 if problem.has_mask else None),
            pointer(rotary.dtype, aligned=True),
            pointer(torch.float32, aligned=True),
            FLOAT32,
            *[INT32] * 6,
        )
        return Program(
            _attend_kernel,
            arguments,
            constants,
            config.warps,
            config.stages,
            constants.dependent_launch,
            register_limit(problem, config),
        )

    def bind(
        self, problem: AttendProblem, config: AttendConfig, launch: Callable[..., None]
    ) -> AttendLaunch:
        teams, window = count_teams(problem), min(problem.window or 2**30, 2**30)
        grid, lanes = teams * config.splits, turning_of(problem).lanes
        floats = grid * kept_rows_of(problem) * (lanes + 1) if config.splits > 1 else 1
        sizes = problem.rotary.angle_batch, teams, config.splits, config.fewest_blocks

        def run(inputs: RotaryOperands, operands: AttendOperands, out: Tensor) -> None:
            parts = out.new_empty(floats, dtype=torch.float32)
            mask_length = 0 if operands.mask is None else operands.mask.shape[1]
            tensors = addresses((*inputs, *operands, out, parts))
            launch(grid, *tensors, problem.scale, window, mask_length, *sizes)

        return run
