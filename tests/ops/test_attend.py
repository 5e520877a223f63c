import pytest
import torch

from tests.support import kernel_of
from tests.support.decoding_ops import AttendCase, Attending, AttendingToCodes

F16, F32 = torch.float16, torch.float32
CASES = [
    *(AttendCase(length=length) for length in (0, 1, 127, 128, 700)),
    AttendCase(batch=1, key_heads=8, group=4, size=128, length=4200),
    AttendCase(batch=40, key_heads=8, group=4, size=128, length=600, padded=True),
    AttendCase(batch=3, group=2, size=256, norms=True, window=300, length=900, padded=True),
    AttendCase(group=4, size=256, turning=64, norms=True, gated=True),
    AttendCase(group=8, sinks=True, window=128, length=255),
    AttendCase(window=1),
    AttendCase(group=1, size=80, turning=32, softcap=2.0, dtype=F16, padded=True),
    AttendCase(key_heads=1, group=37, size=20, turning=0, query_scale=True, dtype=F32),
    AttendCase(size=96, pairs_neighbours=True, norms=True, normalizes_values=True, dtype=F32),
    AttendCase(batch=1, key_heads=1, group=8, size=512, length=150),
]

each_format = pytest.mark.parametrize("kind", [Attending, AttendingToCodes], ids=["floats", "int8"])


@each_format
@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_attends_to_what_it_may_see_and_writes_only_the_new_token(target, kind, case):
    step = kind(case, target.device)
    result = step.run()
    step.check(result)
    assert step.kernel() == kernel_of(target, "attend")
    assert all(torch.equal(step.run(), result) for _ in range(3 if target.device == "cuda" else 1))


@each_format
def test_a_sequence_that_sees_nothing_gets_zeros(target, kind):
    step = kind(AttendCase(padded=True), target.device)
    step.sight.mask[1] = False
    result = step.run()
    assert not result[1].any()
    assert result[0].count_nonzero() > 0.95 * result[0].numel()


@pytest.mark.parametrize(
    ("kind", "part"), [(Attending, 0), (AttendingToCodes, 2), (AttendingToCodes, 3)]
)
def test_a_nan_stays_in_its_sequence(target, kind, part):
    step = kind(AttendCase(), target.device)
    step.slabs[0].parts[part][0, :, 5] = torch.nan
    result = step.run()
    assert result[0].isnan().all()
    assert result[1].isfinite().all()


@pytest.mark.parametrize("size", [0.0, 1e-20, 1e4])
def test_8_bit_values_of_any_size_keep_their_precision(target, size):
    step = AttendingToCodes(AttendCase(dtype=F32), target.device)
    step.projected[..., step.inputs.heads.value_start :] *= size
    for slab, before in zip(step.slabs, step.before, strict=True):
        before[3].copy_(slab.value_scales.mul_(size or 1))
    step.check(step.run())


def test_several_tokens_are_refused():
    step = Attending(AttendCase(turning=0), "cpu")
    step.projected = step.projected.repeat(1, 2, 1)
    with pytest.raises(ValueError, match="takes one token"):
        step.run()
