"""The kernels of a decoding step, on emulated gfx942 and gfx950."""

import pytest
import torch

from riffle8.ops.rotary import rotary
from tests.backends.test_cdna_models import launched
from tests.support.decoding_ops import (
    AttendCase,
    Attending,
    AttendingToCodes,
    DeltaStep,
    HeadCase,
    exact_heads,
)

pytest.importorskip("triton")

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def first_by_default(first, *others):
    slow = (pytest.param(each, marks=pytest.mark.matrix) for each in others)
    return [pytest.param(first, marks=pytest.mark.releases), *slow]


@pytest.mark.parametrize(
    "case",
    first_by_default(
        AttendCase(group=4, size=128, length=300, padded=True),
        AttendCase(length=0),
        AttendCase(batch=1, size=256, turning=64, norms=True, gated=True, window=150, length=420),
        AttendCase(group=8, sinks=True, softcap=2.0, size=80, turning=32, dtype=F16),
        AttendCase(key_heads=1, group=19, size=20, turning=0, query_scale=True, dtype=F32),
        AttendCase(batch=40, key_heads=4, length=70, pairs_neighbours=True),
    ),
    ids=str,
)
@pytest.mark.parametrize("kind", [Attending, AttendingToCodes], ids=["floats", "int8"])
def test_attention(amd, kind, case):
    step = kind(case, "cpu")
    step.check(step.run())
    assert launched(amd) == {"attend"}


@pytest.mark.parametrize(
    "case",
    first_by_default(
        HeadCase(size=128, norms=True),
        HeadCase(size=20, turning=6, pairs_neighbours=True, gated=True, dtype=F16),
    ),
    ids=str,
)
def test_the_rotary_embedding(amd, case):
    projected, inputs = case.inputs("cpu", tokens=5)
    q, k, v, _ = (each.to(case.dtype) for each in exact_heads(projected, inputs))
    torch.testing.assert_close(rotary(projected, inputs), (q.transpose(1, 2), k, v))
    assert launched(amd) == {"rotary"}


@pytest.mark.parametrize(
    "case", first_by_default((1, 2, 2, 128, 128, BF16), (2, 3, 1, 20, 6, F32, True)), ids=str
)
def test_the_gated_delta_rule(amd, case):
    step = DeltaStep("cpu", *case)
    step.check(step.run())
    assert launched(amd) == {"gated_delta"}
