"""A model's stand-ins follow the model, whatever is done to the object."""

import copy
import functools

import torch
from torch import nn

import riffle8 as r8
from tests.support.fused_pairs import assert_same_text, pair, prompt


@torch.no_grad()
def test_a_shallow_copy_runs_its_own_modules_and_settings():
    models, head = pair(), nn.Linear(64, 211)
    tokens, copies = prompt(models[0]), [copy.copy(each) for each in models]
    for each in copies:
        each._modules = each._modules | {"lm_head": head}
        each.generation_config = copy.deepcopy(each.generation_config)
        each.generation_config.max_new_tokens = 3
    assert copies[0].model is models[0].model
    assert copies[0].generate(tokens).shape == (1, 10)
    assert_same_text(*copies, input_ids=tokens)
    assert_same_text(*models, input_ids=tokens)
    assert "captured and replayed" in r8.explain(copies[0])


def test_a_new_class_takes_effect_and_its_own_forward_is_never_replayed():
    fused, plain = pair()
    tokens = prompt(fused)
    assert_same_text(fused, plain, input_ids=tokens)

    class Renamed(type(plain)):
        pass

    class Counting(type(plain)):
        @functools.wraps(type(plain).forward)
        def forward(self, *args, **kwargs):
            output, self.calls[0] = super().forward(*args, **kwargs), self.calls[0] + 1
            output.logits = output.logits * self.calls[0]
            return output

    fused.__class__ = Renamed
    assert "captured and replayed" in r8.explain(fused)
    for each in (fused, plain):
        each.__class__, each.calls = Counting, [0]
    actual, expected = (each.generate(tokens, max_new_tokens=4) for each in (fused, plain))
    assert torch.equal(actual, expected)
    assert fused.calls == plain.calls == [4]
    assert "not captured, because it runs forward from tests" in r8.explain(fused)


def test_a_model_whose_forward_is_wrapped_can_be_copied():
    fused, plain = pair()
    tokens = prompt(fused)
    assert_same_text(fused, plain, input_ids=tokens)
    for each in (fused, fused.model):  # as accelerate's hooks do
        each._old_forward = each.forward
        wrapper = functools.partial(lambda own, *a, **k: own._old_forward(*a, **k), each)
        each.forward = functools.update_wrapper(wrapper, each.forward)
    again = copy.deepcopy(fused)
    fused.lm_head.weight.data.zero_()
    assert_same_text(again, plain, input_ids=tokens)
