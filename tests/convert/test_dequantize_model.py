"""Back to floats, and from a trained adapter to a merged 8-bit checkpoint."""

import copy
import warnings

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

import riffle8 as r8
from riffle8.checkpoints.convert import convert
from riffle8.models.fusion import is_fused
from tests.support import every_model, relative_error, tiny_model
from tests.support.checkpoint_files import TOKENS, assert_same_model, logits, packed_layers


def with_values_of(model, family):
    """A model that has never been 8-bit."""
    other = tiny_model(family).to(model.dtype)
    other.load_state_dict(model.state_dict())
    return other


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt2", "falcon", "qwen3_moe", "gpt_oss"])
def test_the_model_is_plain_again_with_the_8_bit_values(tmp_path, device, family):
    model = every_model.build(family).to(device)
    classes = {name: type(each) for name, each in model.named_modules()}
    r8.quantize_model(model, "int8-weight-only")
    expected, values = logits(model), {k: v + 0 for k, v in model.state_dict().items()}
    linears = list(packed_layers(model))

    assert r8.dequantize_model(model) is model
    assert {name: type(each) for name, each in model.named_modules()} == classes
    assert not is_fused(model)
    assert {type(each) for each in model.parameters()} == {nn.Parameter}
    torch.testing.assert_close(dict(model.state_dict()), values, atol=0, rtol=0)
    assert relative_error(logits(model), expected) < 1e-5
    model(TOKENS.to(device)).logits.sum().backward()
    assert all(model.get_submodule(name).weight.grad.any() for name in linears)

    model.save_pretrained(tmp_path)
    again = AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    assert relative_error(logits(again), expected) < 1e-5


@pytest.mark.parametrize("scheme", ["fp8", "int8", "fp8-block"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_unchanged_weights_are_rounded_as_any_others(scheme, dtype):
    model = r8.dequantize_model(r8.quantize_model(tiny_model(), scheme)).to(dtype)
    expected = r8.quantize_model(with_values_of(model, "llama"), scheme)
    assert_same_model(r8.quantize_model(model, scheme), expected)


def test_shared_weights_stay_shared_and_a_frozen_model_frozen():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).requires_grad_(False)
    model[1].weight = model[0].weight
    r8.dequantize_model(r8.quantize_model(model))
    assert model[0].weight is model[1].weight
    assert not model[0].weight.requires_grad
    with pytest.raises(TypeError, match="got PackedTensor"):
        r8.dequantize_model(r8.quantize(torch.ones(2, 2)))


@torch.no_grad()
def loss(model):
    return model(TOKENS, labels=TOKENS).loss.item()


def slightly_trained(base, **options):
    """With an adapter whose update is a small part of one 8-bit step."""
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(base, peft.LoraConfig(**{"target_modules": "all-linear"} | options))
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 4e-4)
    for _ in range(3):
        optimizer.zero_grad()
        model(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
    return model


@pytest.mark.parametrize("safe_merge", [False, True])
@pytest.mark.parametrize("options", [{}, {"use_dora": True}])
def test_merging_is_refused_until_the_model_is_dequantized(options, safe_merge):
    model = slightly_trained(r8.quantize_model(tiny_model(), "int8-weight-only"), **options)
    expected = logits(model)
    with pytest.raises(TypeError, match=r"r8\.dequantize_model"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert torch.equal(logits(model), expected)

    trained = {name for name, each in model.named_parameters() if each.requires_grad}
    r8.dequantize_model(model)
    assert {name for name, each in model.named_parameters() if each.requires_grad} == trained
    assert relative_error(logits(model.merge_and_unload(safe_merge=safe_merge)), expected) < 1e-5


@pytest.mark.parametrize("scheme", ["fp8-weight-only", "int8-weight-only"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:.*readers", "ignore:.*refuse")
def test_a_merged_adapter_survives_the_way_to_an_8_bit_checkpoint(tmp_path, family, scheme):
    base = r8.quantize_model(tiny_model(family), scheme)
    before, model = loss(base), slightly_trained(base)
    gain = before - loss(model)
    merged = r8.dequantize_model(model).merge_and_unload()
    assert before - loss(merged) == pytest.approx(gain, rel=1e-3)
    twin = r8.quantize_model(copy.deepcopy(merged), scheme)
    nearest = r8.quantize_model(with_values_of(merged, family), scheme)
    r8.save(r8.quantize_model(merged, scheme), tmp_path)
    served = r8.load(tmp_path, device="cpu")
    assert before - loss(nearest) < gain / 2
    assert before - loss(served) == pytest.approx(gain, rel=0.2)
    assert_same_model(served, twin)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_merge_into_weights_that_loading_widened_survives_too(tmp_path):
    scheme = "fp8-weight-only"
    r8.save(r8.quantize_model(tiny_model(), scheme), tmp_path)
    base = r8.load(tmp_path, device="cpu", skip=["*"])
    before, merged = loss(base), slightly_trained(base).merge_and_unload()
    gain = before - loss(merged)
    assert before - loss(r8.quantize_model(merged, scheme)) == pytest.approx(gain, rel=0.2)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_merge_that_goes_through_a_float_checkpoint_is_warned_of(tmp_path):
    floats, message = tmp_path / "float", "undoes a small change, such as a merged adapter"
    model = slightly_trained(r8.quantize_model(tiny_model(), "fp8"))
    r8.dequantize_model(model).merge_and_unload().save_pretrained(floats)
    with pytest.warns(UserWarning, match=message):
        r8.load(floats)
    with pytest.warns(UserWarning, match=message):
        convert(str(floats), tmp_path / "out")
    for again in (AutoModelForCausalLM.from_pretrained(floats), r8.load(floats, skip=["*"])):
        r8.quantize_model(again, skip=["*"])
        with pytest.warns(UserWarning, match=message):
            r8.quantize_model(again)
    assert "dequantized" not in (tmp_path / "out" / "config.json").read_text()


@pytest.mark.parametrize(("size", "is_lost"), [(1e-5, True), (0.1, False), (0.0, False)])
def test_a_change_to_experts_that_rounding_undoes_is_named(size, is_lost):
    model = r8.dequantize_model(r8.quantize_model(tiny_model("qwen3_moe"), "int8"))
    stack = model.model.layers[1].mlp.experts.down_proj
    stack.data += size * torch.randn_like(stack)
    with warnings.catch_warnings(record=True, action="always") as caught:
        r8.quantize_model(model, "int8")
    assert isinstance(model.model.layers[1].mlp.experts.down_proj, r8.PackedTensor)
    assert ["layers.1.mlp.experts.down_proj" in str(w.message) for w in caught] == [True] * is_lost
