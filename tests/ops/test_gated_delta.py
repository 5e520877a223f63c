import pytest
import torch

from tests.support import kernel_of
from tests.support.decoding_ops import DeltaStep


@pytest.mark.parametrize(
    "case",
    [
        (1, 16, 2, 128, 128, torch.bfloat16),
        (3, 2, 3, 64, 128, torch.bfloat16, True),
        (2, 3, 1, 20, 6, torch.float32),
        (2, 2, 2, 16, 40, torch.float16, True),
    ],
    ids=str,
)
def test_it_moves_the_state_on_by_one_token(target, case):
    step = DeltaStep(target.device, *case)
    step.check(step.run())
    assert step.kernel() == kernel_of(target, "gated_delta")


def test_a_state_of_another_batch_is_refused():
    step = DeltaStep("cpu", 2, 2, 1, 8, 8, torch.float32)
    step.state = step.state[:1]
    with pytest.raises(ValueError, match="state must have shape"):
        step.run()
