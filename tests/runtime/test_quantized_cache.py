"""`cache="int8"`, beside the same model with its cache in floats."""

import copy
import logging
import pickle
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache

import riffle8 as r8
from riffle8.models import decoder
from riffle8.pages import PAGE_TOKENS
from riffle8.runtime.quantized_cache import QuantizedLayer
from tests.support import relative_error, tiny_model
from tests.support.fused_pairs import HYBRID, WINDOWS, cache_of, generated, padded, prompt
from tests.support.moe_models import moe_model

ROUNDING = 0.03  # of logits, where the cache's own rounding is about 0.006


def caches(model, device="cpu"):
    """With an 8-bit cache, and with one in floats."""
    floats = r8.quantize_model(model.to(device), skip=["*"])
    return r8.quantize_model(copy.deepcopy(floats), skip=["*"], cache="int8"), floats


def llama(device="cpu", **changes):
    return caches(tiny_model(head_dim=64, **changes), device)


@torch.no_grad()
def stepped(model, input_ids, attention_mask=None, steps=6):
    """The logits of the last tokens, which are given one at a time, and the cache."""
    mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
    start = input_ids.shape[1] - steps
    output = model(input_ids[:, :start], attention_mask=mask[:, :start], use_cache=True)
    cache, logits = cache_of(output), []
    for at in range(start, start + steps):
        step = model(input_ids[:, at : at + 1], mask[:, : at + 1], past_key_values=cache)
        logits.append(step.logits)
    return torch.cat(logits, 1), cache


def coded_layers(cache):
    return [each for each in cache.layers if isinstance(each, QuantizedLayer)]


def assert_near(ours, floats, **inputs):
    (actual, cache), (expected, _) = stepped(ours, **inputs), stepped(floats, **inputs)
    assert 0 < relative_error(actual, expected) < ROUNDING
    return cache


@pytest.mark.parametrize(
    ("family", "changes", "layers"),
    [
        ("llama", {"head_dim": 128}, 2),
        ("qwen3", {"head_dim": 80}, 2),
        ("mistral", {"sliding_window": 130}, 2),
        ("gemma2", {**WINDOWS, "attn_implementation": "eager", "attn_logit_softcapping": 1.0}, 2),
        ("qwen3_5_text", HYBRID, 1),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_steps_across_a_pages_end_cost_only_rounding(device, family, changes, layers):
    ours, floats = caches(tiny_model(family, **changes), device)
    cache = assert_near(ours, floats, **padded(ours, length=2 * PAGE_TOKENS + 3))
    assert len(coded_layers(cache)) == layers
    assert f"cache: int8 in the {layers} layers" in r8.explain(ours)


def test_sinks_see_the_keys_mean():
    model = moe_model("gpt_oss")
    for layer in model.model.layers:
        layer.self_attn.k_proj.bias.data.normal_(std=3)
        layer.mlp.router.weight.data.zero_()  # or rounding would send tokens to other experts
    ours, floats = caches(model)
    assert_near(ours, floats, input_ids=prompt(ours, 2, 20))


@pytest.mark.parametrize("piece_rows", [10**6, 48])
def test_key_biases_a_hundred_times_the_usual_cost_nothing(device, piece_rows, monkeypatch):
    """They lie where Qwen2's do, in channels that turn slowly. Padding has keys as large."""
    monkeypatch.setattr(decoder, "PIECE_ROWS", piece_rows)
    errors = []
    for size in (0, 100):
        torch.manual_seed(0)
        model = tiny_model("qwen2", head_dim=64, rope_parameters={"rope_theta": 1e6})
        for layer in model.model.layers:
            layer.self_attn.k_proj.bias.data.view(2, 64)[:, [30, 31, 62, 63]] = size
        ours, floats = caches(model, device)
        inputs = padded(ours, length=66)
        errors.append(relative_error(stepped(ours, **inputs)[0], stepped(floats, **inputs)[0]))
    assert errors[1] < 1.5 * errors[0] < ROUNDING


def test_padding_has_no_part_in_the_mean():
    ours, _ = llama()
    inputs = padded(ours, batch=2, length=30)
    beside_padding = stepped(ours, **inputs)[1].layers[0].key_mean[:1]
    positions = torch.arange(20, 24)[None]
    with torch.no_grad():
        alone = cache_of(ours(inputs["input_ids"][:1, 20:24], position_ids=positions))
    torch.testing.assert_close(beside_padding, alone.layers[0].key_mean)


def test_it_takes_52_percent_of_16_bits_from_the_prompt_on():
    ours, _ = caches(tiny_model(dtype=torch.bfloat16, head_dim=128))
    with torch.no_grad():
        cache = cache_of(ours(prompt(ours, 2, 4 * PAGE_TOKENS - 1)))
    for layer in cache.layers:
        held = [layer.key_mean, *(part for slab in layer.slabs for part in slab.parts)]
        size = sum(each.untyped_storage().nbytes() for each in held)
        assert 0.5 < size / (2 * layer.keys.nbytes) < 0.52


def test_a_window_bounds_its_memory():
    ours, _ = caches(tiny_model("mistral", sliding_window=8))
    _, cache = stepped(ours, prompt(ours, 1, 500))
    assert [[slab.keys.shape[2] for slab in each.slabs] for each in cache.layers] == [[128]] * 2


def test_keys_and_values_read_as_the_originals_and_are_then_stored_again(device):
    ours, floats = llama(device)
    tokens = prompt(ours, 2, 40)
    (_, cache), (_, original) = stepped(ours, tokens), stepped(floats, tokens)
    codes = cache.layers[0].slabs[0].keys[:, :, :40].clone()
    for name in ("keys", "values"):
        error = relative_error(*(getattr(each.layers[0], name) for each in (cache, original)))
        assert 0 < error < 0.01
    for each in (cache, copy.deepcopy(cache), pickle.loads(pickle.dumps(cache))):
        with torch.no_grad():
            ours(tokens[:, :1], past_key_values=each)
        assert len(coded_layers(each)) == 2
        assert torch.equal(each.layers[0].slabs[0].keys[:, :, :40], codes)


@pytest.mark.parametrize("changes", [{}, {"sliding_window": 12}], ids=["whole", "window"])
def test_cropping_and_changes_of_batch_move_the_codes(changes):
    ours, _ = caches(tiny_model("mistral", **changes))
    cache = DynamicCache(config=ours.config)
    cache.activate_past_recording()
    with torch.no_grad():
        ours(prompt(ours, 3, 20), past_key_values=cache)
    floats = DynamicCache(config=ours.config)
    floats.activate_past_recording()
    for index, layer in enumerate(cache.layers):
        floats.update(*layer.floats(), index)
    for each in (cache, floats):
        each.crop(-3)
        each.reorder_cache(torch.tensor([2, 0, 0]))
        each.batch_repeat_interleave(2)
        each.batch_select_indices(torch.tensor([0, 5]))
    assert len(coded_layers(cache)) == 2
    assert cache.get_seq_length() == 17
    for layer, expected in zip(cache.layers, floats.layers, strict=True):
        assert torch.equal(layer.keys, expected.keys)
        assert torch.equal(layer.values, expected.values)


@pytest.mark.parametrize(
    "options",
    [{}, {"do_sample": True}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}],
    ids=str,
)
def test_generate_replays_its_steps_and_never_widens_the_cache(device, options, caplog):
    ours, _ = llama(device)
    inputs = {"input_ids": prompt(ours, 1, 60).repeat(1, 2)} | options
    refuse = mock.patch.object(QuantizedLayer, "unpaged", side_effect=AssertionError)
    with caplog.at_level(logging.INFO, "riffle8"), refuse:
        captured = generated(ours, **inputs)
    assert "uncaptured" not in caplog.text
    assert len(coded_layers(cache_of(captured))) == 2
    with ours.model.norm.register_forward_hook(lambda *_: None):
        assert torch.equal(generated(ours, **inputs).sequences, captured.sequences)


def test_one_model_serves_caches_of_both_kinds(device):
    ours, floats = llama(device)
    tokens = prompt(ours, 2, 20)
    with torch.no_grad():
        for _ in range(2):
            for maker in (ours, floats):
                made = [stepped(maker, tokens)[1] for _ in range(2)]
                logits = [
                    m(tokens[:, :1], past_key_values=c).logits
                    for m, c in zip((ours, floats), made, strict=True)
                ]
                assert torch.equal(*logits)


def test_attention_that_is_called_reads_floats():
    ours, floats = llama()
    tokens = prompt(ours, 2, 20)
    with torch.no_grad():
        made = [stepped(each, tokens)[1] for each in (ours, floats)]
        ours.model.layers[0].self_attn.register_forward_hook(lambda *_: None)
        logits = [ours(tokens[:, :1], past_key_values=each).logits for each in made]
    assert relative_error(*logits) < ROUNDING
    assert "cache: int8 in the 1 layers" in r8.explain(ours)


def test_copies_keep_the_setting_and_dequantizing_ends_it():
    ours = r8.quantize_model(tiny_model(), cache="int8")
    for each in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert len(coded_layers(stepped(each, prompt(each))[1])) == 2
    again = r8.quantize_model(r8.dequantize_model(ours))
    assert not coded_layers(stepped(again, prompt(again))[1])


def test_a_cache_that_cannot_be_had_is_refused_or_warned_of():
    model = tiny_model()
    with pytest.raises(ValueError, match="cache must be 'int8' or None, got 'fp8'"):
        r8.quantize_model(model, cache="fp8")
    with pytest.raises(ValueError, match="needs fuse=True"):
        r8.quantize_model(model, cache="int8", fuse=False)
    assert not any(isinstance(each, r8.Linear) for each in model.modules())
    with pytest.warns(UserWarning, match="cache='int8' has no effect"):
        r8.quantize_model(tiny_model("gpt_neox"), cache="int8")


def test_both_doors_take_the_setting(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    config = r8.Riffle8Config(cache="int8")
    assert r8.Riffle8Config.from_dict(config.to_dict()) == config != r8.Riffle8Config()
    by_name = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
    for model in (by_name, r8.load(tmp_path, "int8-rotated", cache="int8")):
        assert model.model.layers[0].mlp.up_proj.weight.rotation == 64
        assert len(coded_layers(stepped(model, prompt(model))[1])) == 2
    with pytest.raises(ValueError, match="cache must be 'int8' or None"):
        r8.load(tmp_path, cache=True)
