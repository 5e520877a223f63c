import pytest
import torch

from riffle8.ops.rotary import plan_rotary, rotary
from tests.support import kernel_of
from tests.support.decoding_ops import HeadCase, exact_heads

CASES = [
    HeadCase(batch=1, size=128),
    HeadCase(batch=3, dtype=torch.float32, norms=True, normalizes_values=True),
    HeadCase(size=96, turning=72, pairs_neighbours=True, dtype=torch.float32),
    HeadCase(size=20, turning=6, norms=True, gated=True, dtype=torch.float16),
    HeadCase(key_heads=5, group=7, size=256, turning=0),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_splits_normalizes_and_turns(target, case):
    projected, inputs = case.inputs(target.device, tokens=13)
    q, k, v, _ = (each.to(case.dtype) for each in exact_heads(projected, inputs))
    torch.testing.assert_close(rotary(projected, inputs), (q.transpose(1, 2), k, v))
    assert plan_rotary(*inputs.signature(projected)).kernel == kernel_of(target, "rotary")


def test_angles_for_other_tokens_are_refused():
    projected, inputs = HeadCase().inputs("cpu", tokens=4)
    with pytest.raises(ValueError, match="cos must have shape"):
        rotary(projected[:, :3], inputs)
