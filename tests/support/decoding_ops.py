"""Random inputs for the operations of a decoding step, and their results worked out in float64."""

import dataclasses
import itertools
import math

import torch
import torch.nn.functional as F

import riffle8 as r8
from riffle8.ops import attend as attend_ops
from riffle8.ops.arguments import form_of
from riffle8.ops.attend import Scoring, Sight
from riffle8.ops.gated_delta import gated_delta, plan_delta
from riffle8.ops.rotary import Angles, HeadInputs
from riffle8.pages import PAGE_TOKENS, Slab, gathered, page_table
from riffle8.problem import DeltaHeads, Heads
from tests.support import bits, exact_rotation


class Case:
    """A dataclass whose name in a test's id is the fields that differ from their defaults."""

    def __str__(self):
        changed = (f for f in dataclasses.fields(self) if getattr(self, f.name) != f.default)
        return ",".join(f"{f.name}={getattr(self, f.name)}" for f in changed)


@dataclasses.dataclass(frozen=True)
class HeadCase(Case):
    batch: int = 2
    key_heads: int = 2
    group: int = 3
    size: int = 64
    turning: int | None = None  # by default, the whole head
    dtype: torch.dtype = torch.bfloat16
    norms: bool = False
    normalizes_values: bool = False
    pairs_neighbours: bool = False
    gated: bool = False

    def floats(self, device, *shape):
        return torch.randn(shape).to(device, self.dtype)

    def inputs(self, device, tokens):
        """A projection with gaps between its parts, and what goes with it."""
        size, query_heads = self.size, self.key_heads * self.group
        key_start = query_heads * size * (1 + self.gated) + 8
        value_start = key_start + self.key_heads * size + 16
        heads = Heads(
            *(query_heads, self.key_heads, size, key_start, value_start),
            *(value_start + self.key_heads * size, 1e-2, 1.0),
            *(self.normalizes_values, self.pairs_neighbours, self.gated),
        )
        turning, angles = size if self.turning is None else self.turning, Angles()
        if turning:
            turns = torch.rand(1 if self.batch == 2 else self.batch, tokens, turning) * 7
            angles = Angles(
                *(f(turns).to(device, self.dtype) for f in (torch.cos, torch.sin)), turning
            )
        norms = [self.floats(device, size) / 4 for _ in range(2 * self.norms)]
        return self.floats(device, self.batch, tokens, heads.width), HeadInputs(
            heads, angles, *norms
        )


def exact_heads(projected, inputs):
    """Queries, keys, values and gates as `[batch, heads, tokens, size]`, by complex numbers."""
    (heads, (cos, sin, turning), *norms), size = inputs, inputs.heads.head_size

    def part(start, count, width):
        return (
            projected.narrow(2, start, count * width)
            .double()
            .unflatten(2, (count, -1))
            .transpose(1, 2)
        )

    def turned(x, weight):
        if weight is not None:
            x = F.rms_norm(x, (size,), weight.double() + heads.norm_weight_offset, heads.norm_eps)
        if not turning:
            return x
        shape, axis = ((-1, 2), -1) if heads.pairs_neighbours else ((2, -1), -2)
        pairs = torch.complex(*x[..., :turning].unflatten(-1, shape).unbind(axis))
        pairs = pairs * torch.complex(cos.double(), sin.double())[:, None, :, : turning // 2]
        return torch.cat(
            (torch.stack((pairs.real, pairs.imag), axis).flatten(-2), x[..., turning:]), -1
        )

    queries = part(0, heads.query_heads, heads.query_stride)
    keys, values = (
        part(each, heads.key_heads, size) for each in (heads.key_start, heads.value_start)
    )
    if heads.normalizes_values:
        values = F.rms_norm(values, (size,), eps=heads.norm_eps)
    return (
        turned(queries[..., :size], norms[0]),
        turned(keys, norms[1]),
        values,
        queries[..., size:],
    )


@dataclasses.dataclass(frozen=True)
class AttendCase(HeadCase):
    length: int = 200  # before the new token
    window: int | None = None
    padded: bool = False
    softcap: float | None = None
    sinks: bool = False
    query_scale: bool = False


class Attending:
    """NaN stands wherever the kernel has no business to read."""

    def __init__(self, case, device):
        self.case, length, batch = case, case.length, case.batch
        self.projected, self.inputs = case.inputs(device, 1)
        sinks = case.floats(device, self.inputs.heads.query_heads) if case.sinks else None
        factors = torch.rand(batch).to(device) + 1 if case.query_scale else None
        self.scoring = Scoring(2 / math.sqrt(case.size), case.softcap, sinks, factors)

        tokens, starts, mask = torch.arange(length + 9, device=device), None, None
        is_read = (tokens > length - (case.window or math.inf)) & (tokens <= length)
        self.is_seen = is_read = is_read.expand(batch, -1)
        if case.padded:
            starts = torch.linspace(length, 0, batch).long().to(device)
            mask = (torch.rand(batch, length + 9).to(device) > 0.2) | (tokens == length)
            is_read = is_read & (tokens >= starts[:, None])
            self.is_seen = is_read & mask
        counters = torch.zeros(batch * self.inputs.heads.query_heads, dtype=torch.int32)
        position = torch.tensor(length, device=device)
        self.sight = Sight(position, counters.to(device), starts, mask, case.window)

        # A prompt's slab, whose end is no page's, and then single pages. Old ones have been let go.
        end = length // PAGE_TOKENS * PAGE_TOKENS + PAGE_TOKENS
        self.cached = case.floats(device, 2, batch, case.key_heads, end + 5, case.size)
        is_old = F.pad(is_read[:, :length], (0, end + 5 - length))
        self.cached.masked_fill_(~is_old[:, None, :, None], torch.nan)
        edges = [0, *range(max(end - 2 * PAGE_TOKENS, PAGE_TOKENS), end + 1, PAGE_TOKENS)]
        self.slabs = [
            Slab(first, last, *(each[:, :, first : last + 5].clone() for each in self.cached))
            for first, last in itertools.pairwise(edges)
            if last > length - (case.window or math.inf) + 1
        ]
        self.table = page_table(self.slabs).to(device)

    def run(self):
        return attend_ops.attend(self.projected, self.inputs, self.scoring, self.sight, self.table)

    def kernel(self):
        return attend_ops.plan(self.projected, self.inputs, self.scoring, self.sight).kernel

    def check(self, result):
        length = self.case.length
        _, *new, _ = exact_heads(self.projected, self.inputs)
        expected_cache = self.cached.clone()
        expected_cache[:, :, :, length] = torch.stack(new)[:, :, :, 0]
        for slab in self.slabs:
            wanted = expected_cache[:, :, :, slab.first : slab.end]
            found = torch.stack(slab.between(slab.first, slab.end))
            torch.testing.assert_close(found, wanted, equal_nan=True)
        assert_rounded(*self._beside_exact(result, expected_cache[:, :, :, : length + 1]))

    def _beside_exact(self, result, held):
        case, length = self.case, self.case.length
        q, _, _, gates = exact_heads(self.projected, self.inputs)
        assert not self.sight.counters.any()
        keys, values = held.double().nan_to_num().repeat_interleave(case.group, 2)
        logits = q.to(case.dtype).double() @ keys.mT * self.scoring.scale
        if case.query_scale:
            logits *= self.scoring.query_scale.view(-1, 1, 1, 1)
        if case.softcap:
            logits = (logits / case.softcap).tanh() * case.softcap
        weights = logits.exp() * self.is_seen[:, None, None, : length + 1]
        sink = self.scoring.sinks.double().exp().view(-1, 1, 1) if case.sinks else 0
        exact = (
            weights
            @ values
            / (weights.sum(-1, True) + sink)
            * (gates.sigmoid() if case.gated else 1)
        )
        return result.view(exact.shape), exact


class AttendingToCodes(Attending):
    """The same over an 8-bit cache, whose tokens' values differ in size by a factor of 1000."""

    def __init__(self, case, device):
        super().__init__(case, device)
        self.sight = self.sight._replace(quantized=True)
        self.mean = case.floats(device, case.batch, case.key_heads, 1, case.size)
        for index, (first, end, *floats, _, _) in enumerate(self.slabs):
            scales = [each.float().abs().amax(3, True) / 127 for each in floats]
            codes = [
                (x / s).nan_to_num(99).round().char() for x, s in zip(floats, scales, strict=True)
            ]
            scales[1] *= 1e-3 ** torch.rand_like(scales[1])
            self.slabs[index] = Slab(first, end, *codes, *scales)
        self.before = [[each.clone() for each in slab.parts] for slab in self.slabs]
        self.table = page_table(self.slabs, self.mean).to(device)

    def check(self, result):
        length, first = self.case.length, self.slabs[0].first
        for slab, before in zip(self.slabs, self.before, strict=True):
            is_old = torch.arange(slab.keys.shape[2]) + slab.first != length
            found, wanted = ([x[:, :, is_old] for x in each] for each in (slab.parts, before))
            torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)

        parts = gathered(self.slabs, first, length + 1)
        stored = torch.stack(parts[:2]).double() * torch.stack(parts[2:])
        _, key, value, _ = exact_heads(self.projected, self.inputs)
        new = torch.stack((exact_rotation(key - self.mean), value))
        step, own = (
            new.abs().amax(-1, True).clamp_min(2.0**-96) / 127,
            2 * torch.finfo(self.case.dtype).eps,
        )
        torch.testing.assert_close(
            torch.stack(parts[2:])[..., -1:, :].double(), step, rtol=own + 1e-6, atol=0
        )
        assert ((stored[..., -1:, :] - new).abs() <= step * (0.501 + 64 * own)).all()

        held = torch.stack((exact_rotation(stored[0]) + self.mean, stored[1]))
        # On a GPU the softmax's weights are float16, whatever the model's dtype.
        assert_rounded(*self._beside_exact(result, F.pad(held, (0, 0, first, 0))), least=1e-3)


def assert_quantizes(q, values, dtype, block, **options):
    """Scales agree to 1e-5, and at most one code in a thousand is its neighbour instead."""
    with r8.use_backend("reference"):
        expected = r8.quantize(values.float(), dtype, block, **options)
    assert (q.shape, q.block, q.codes.dtype) == (expected.shape, expected.block, dtype)
    torch.testing.assert_close(q.scale, expected.scale, rtol=1e-5, atol=0)
    distance = (bits(q.codes).view(torch.int8).int() - bits(expected.codes).view(torch.int8)).abs()
    assert distance.max() <= 1
    assert distance.float().mean() <= 1e-3


def assert_rounded(actual, exact, least=2e-5):
    """Within a few roundings to its type, for each row and for the worst element."""
    bound, error = max(2 * torch.finfo(actual.dtype).eps, least), actual.double() - exact
    assert (error.norm(dim=-1) <= bound * exact.norm(dim=-1)).all()
    assert error.abs().max() <= bound * exact.abs().max()


class DeltaStep:
    def __init__(self, device, batch, key_heads, group, key_size, value_size, dtype, by_head=False):
        def floats(*shape):
            return torch.randn(shape).to(device, dtype)

        self.sizes = (*[key_size] * 2, *[group * value_size] * 2, group, group)
        steps = self.sizes if by_head else [key_heads * each + 8 for each in self.sizes]
        *starts, width = itertools.accumulate(steps, initial=0)
        strides = (width,) * 6 if by_head else self.sizes
        width *= key_heads if by_head else 1
        self.heads = heads = DeltaHeads(
            key_heads, group, key_size, value_size, tuple(starts), strides, width, 1e-3
        )
        count = key_heads * group
        self.projected, self.history = floats(batch, 1, width), floats(batch, heads.channels, 4)
        self.weights = (
            floats(heads.channels, 1, 4),
            floats(count),
            floats(count),
            floats(value_size),
        )
        self.state = torch.randn(batch, count, key_size, value_size).to(device)
        self.before = self.history.double(), self.state.double()

    def run(self):
        return gated_delta(self.projected, self.heads, *self.weights, self.history, self.state)

    def kernel(self):
        tensors = self.projected, *self.weights, self.history, self.state
        return plan_delta(self.heads, *map(form_of, tensors)).kernel

    def check(self, result):
        heads, row, (history, state) = self.heads, self.projected[:, 0].double(), self.before
        taps, log_rate, time_bias, gain = (each.double() for each in self.weights)
        *mixed, z, b, a = (
            torch.cat([row.narrow(1, start + h * stride, size) for h in range(heads.key_heads)], 1)
            for start, stride, size in zip(heads.starts, heads.strides, self.sizes, strict=True)
        )
        history = torch.cat((history[..., 1:], torch.cat(mixed, 1)[..., None]), 2)
        assert torch.equal(self.history.double(), history)
        convolved = F.silu(F.conv1d(history, taps, groups=heads.channels))
        q, k, v = convolved.split([each.shape[1] for each in mixed], 1)
        q, k = (
            x.reshape(len(row), -1, 1, heads.key_size).repeat_interleave(heads.group, 1)
            for x in (q, k)
        )
        q, k = (x / (x.square().sum(-1, True) + 1e-6).sqrt() for x in (q, k))
        state = state * (-log_rate.exp() * F.softplus(a + time_bias)).exp()[..., None, None]
        missing = v.reshape(len(row), -1, 1, heads.value_size) - k @ state
        state = state + k.mT @ missing * b.sigmoid()[..., None, None]
        torch.testing.assert_close(self.state.double(), state, atol=2e-5, rtol=2e-5)
        y = F.rms_norm(q @ state / math.sqrt(heads.key_size), gain.shape, gain, heads.norm_eps)
        assert_rounded(result[:, 0], y.flatten(1) * F.silu(z))
