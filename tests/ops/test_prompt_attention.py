"""Attention for many queries, against float64."""

import pytest
import torch

from riffle8.backends.kernel import PromptOperands
from riffle8.ops.prompt_attention import laid_out, plan, prompt_attention
from tests.support import kernel_of, same_bits
from tests.support.decoding_ops import assert_rounded
from tests.support.prompt_cases import HIDINGS, PromptCase, exact_attention

CASES = [
    *(PromptCase(hiding=each) for each in HIDINGS),
    *(PromptCase(hiding=each, softcap=2.0, sinks=True, size=20) for each in HIDINGS),
    PromptCase(dtype=torch.bfloat16, tokens=150, keys=150, batch=1),
    PromptCase(dtype=torch.float16, hiding="bias", size=7),
    PromptCase(dtype=torch.bfloat16, hiding="flags", group=1, size=128),
    PromptCase(tokens=40, keys=9),
    PromptCase(tokens=1, keys=1, size=1, group=1),
    PromptCase(tokens=2, group=131, key_heads=1, size=16),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_against_float64(on_cpu, case):
    inputs = case.inputs()
    choice = plan(laid_out(PromptOperands(*inputs[:5])), *inputs[5:])
    assert choice.kernel == kernel_of(on_cpu, "prompt_attention")
    assert_rounded(prompt_attention(*inputs), exact_attention(*inputs))


def test_masked_padding_changes_no_bit(native):
    queries, keys, values, _, *rest = PromptCase(hiding="nothing").inputs()
    padded = prompt_attention(queries, keys, values, torch.arange(70) < 45, *rest)
    cut = prompt_attention(queries[:, :, :45], keys[:, :, :45], values[:, :, :45], None, *rest)
    assert same_bits(padded[:, :45], cut)


def test_a_mask_of_the_lowest_float_hides_as_flags_do(on_cpu):
    queries, keys, values, mask, *rest = PromptCase(hiding="padding").inputs()
    lowest = torch.where(mask, 0, torch.finfo(torch.float32).min)
    expected = exact_attention(queries, keys, values, mask, *rest)
    assert_rounded(prompt_attention(queries, keys, values, lowest, *rest), expected)


@pytest.mark.parametrize("softcap", [None, 2.0])
def test_a_nan_reaches_the_queries_that_see_it(native, softcap):
    inputs = PromptCase(batch=1, key_heads=1, softcap=softcap).inputs()
    inputs[1][0, 0, 37, 5] = torch.nan
    assert torch.equal(prompt_attention(*inputs).isnan().all(2)[0], torch.arange(50) >= 37)


@pytest.mark.parametrize(
    ("place", "spoil", "message"),
    [
        (0, lambda queries: queries[:, :5], "no groups of heads"),
        (1, lambda keys: keys.half(), "keys must have the queries' dtype"),
        (2, lambda values: values[..., :8], "values must have shape"),
        (3, lambda mask: mask.long(), "a mask's dtype"),
        (7, lambda is_causal: True, "cannot go with is_causal"),
    ],
)
def test_bad_arguments_are_named(place, spoil, message):
    inputs = list(PromptCase(hiding="flags").inputs())
    inputs[place] = spoil(inputs[place])
    with pytest.raises((TypeError, ValueError), match=message):
        prompt_attention(*inputs)
