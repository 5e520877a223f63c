"""Layers that stay in 16 bits take the native product on a CPU, and behave as they did."""

import copy
import pickle

import pytest
import torch
from torch import nn

import riffle8 as r8
from riffle8.backends.cpu.recording import noting_calls
from tests.support import tiny_model

pytestmark = pytest.mark.core


@pytest.fixture
def layers():
    """Converted around a skipped layer, and as it was. No processor leaves float16 to torch."""
    plain = nn.Sequential(nn.Linear(40, 33)).half()
    return r8.quantize_model(copy.deepcopy(plain), skip=["0"]), plain


def native_calls(run):
    with noting_calls() as calls:
        result = run()
    return result, [each.name for each in calls]


@pytest.mark.parametrize("shape", [(40,), (3, 40), (2, 150, 40)])
def test_values_and_gradients_are_torchs(layers, shape):
    x, results = torch.randn(shape).half().requires_grad_(), []
    for model, expected_calls in zip(layers, (["linear_16bit"], []), strict=True):
        y, calls = native_calls(lambda model=model: model(x))
        assert calls == expected_calls
        results.append((y, *torch.autograd.grad(y.sum(), (x, *model.parameters()))))
    torch.testing.assert_close(*results, rtol=2e-3, atol=2e-3)


@torch.no_grad()
def test_the_head_of_a_language_model_takes_it_for_a_whole_prompt():
    model = r8.quantize_model(tiny_model(dtype=torch.float16), "int8")
    _, calls = native_calls(lambda: model(torch.ones(1, 40, dtype=torch.long)))
    assert (calls[-1], calls.count("prompt_attention")) == ("linear_16bit", 2)


@torch.no_grad()
def test_what_is_unusual_is_left_to_torch(layers):
    (model, plain), x = layers, torch.randn(5, 40).half()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(model(x), plain(x))
    assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(x), plain(x))
    assert torch.equal(torch.vmap(model)(x), torch.vmap(plain)(x))
    assert model(x[:0]).shape == (0, 33)
    with pytest.raises(RuntimeError, match="must have the same dtype"):
        model(x.float())
    assert torch.equal(model.float()(x.float()), plain.float()(x.float()))


@torch.no_grad()
def test_copies_run_their_own_weights_and_dequantizing_leaves_plain_layers(layers):
    model, x = layers[0], torch.randn(5, 40).half()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin[0].weight.zero_()
        y, calls = native_calls(lambda twin=twin: twin(x))
        assert calls == ["linear_16bit"]
        assert torch.equal(y, twin[0].bias.expand(5, -1))
    assert vars(r8.dequantize_model(model)[0]).keys() == vars(layers[1][0]).keys()


@torch.no_grad()
def test_a_layer_that_is_converted_later_runs_in_8_bits(layers):
    model = r8.quantize_model(layers[0], "int8", fuse=False)
    assert native_calls(lambda: model(torch.randn(5, 40).half()))[1] == ["linear_int8"]
