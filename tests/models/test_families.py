"""Each row against transformers' own code, in float32 with weight-only INT8."""

import copy
import dataclasses
import functools
import re

import pytest
import torch
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

import riffle8 as r8
from riffle8.models import decoder, trial
from riffle8.models.call import cache_name
from riffle8.models.families import FAMILIES
from tests.support import every_model
from tests.support.family_models import COMMON, OTHERS, WITH_VISION, tiny_family
from tests.support.fused_pairs import (
    assert_same_text,
    cache_of,
    generated,
    padded,
    pair,
    pair_of,
    prompt,
)

# Their caches hold an index of the keys as well, which riffle8 does not page.
UNCAPTURED = ("axk2", "deepseek_v32", "dots3_note_text", "minimax_m3_vl_text")
BY_DESIGN = "its row does not describe|it is no plain RMS norm|are shared among layers"


def each_family(quick):
    names = [each for each in (*COMMON, *WITH_VISION, *OTHERS) if each in CONFIG_MAPPING]
    marked = [
        pytest.param(each, marks=[] if each in quick else pytest.mark.matrix) for each in names
    ]
    return pytest.mark.parametrize("name", marked)


each_common_family = each_family((*COMMON, "qwen3_5", "gemma3"))
each_kind_of_cache = each_family(("llama", "gemma3_text", "qwen3_5_text", "deepseek_v3"))


@functools.lru_cache(1)
def models(name, device):
    torch.manual_seed(0)
    return pair_of(tiny_family(name), device=device)


@pytest.mark.matrix
def test_every_row_is_tried_here():
    names = (*COMMON, *WITH_VISION, *OTHERS)
    assert {type(each).__name__ for name in names for each in tiny_family(name).modules()} >= set(
        FAMILIES
    )


@each_common_family
@torch.no_grad()
def test_a_padded_batch_gives_the_same_logits_and_text(device, graphs, name):
    fused, plain = models(name, device)
    faults = [each for each in r8.explain(fused).splitlines() if "not fused" in each]
    assert [each for each in faults if not re.search(BY_DESIGN, each)] == []
    inputs = padded(fused, length=14)
    is_text = inputs["attention_mask"].bool()
    actual, expected = (each(**inputs).logits[is_text] for each in (fused, plain))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert_same_text(fused, plain, **padded(fused, length=4))  # through the window's edge
    assert graphs.replayed == (0 if name in UNCAPTURED else 11)


@each_kind_of_cache
def test_beams_and_sampling_give_the_same_text(device, name):
    fused, plain = models(name, device)
    assert_same_text(fused, plain, **padded(fused, batch=2), num_beams=3, max_new_tokens=6)
    sampling = {"do_sample": True, "top_k": 20, "num_return_sequences": 2, "max_new_tokens": 6}
    assert_same_text(fused, plain, input_ids=prompt(fused), **sampling)


@each_kind_of_cache
def test_a_cache_is_reused_and_cropped(device, name):
    results, tokens = [], prompt(models(name, device)[0], length=5)
    for model in models(name, device):
        first = generated(model, input_ids=tokens[:, :2], max_new_tokens=3)
        generated(model, input_ids=tokens, max_new_tokens=3)  # which must leave that cache alone
        cache, text = cache_of(first), first.sequences
        if not any(hasattr(each, "conv_states") for each in cache.layers):
            cache.crop(-1)
            text = text[:, :-1]
        text = torch.cat((text, tokens[:, 2:]), 1)
        inputs = {"input_ids": text, "attention_mask": torch.ones_like(text)}
        results.append(
            generated(model, **inputs, **{cache_name(type(model)): cache}, max_new_tokens=5)
        )
    assert torch.equal(results[0].sequences, results[1].sequences)
    torch.testing.assert_close(results[0].logits, results[1].logits, atol=1e-4, rtol=0)


@each_kind_of_cache
def test_assisted_decoding_gives_the_same_text(device, name):
    fused, plain = models(name, device)
    assistant = copy.deepcopy(fused)
    head = assistant.get_output_embeddings()
    head.weight = torch.nn.Parameter(
        head.weight + torch.randn_like(head.weight) * head.weight.std() / 3
    )
    options = {"input_ids": prompt(fused), "output_logits": False}
    try:
        expected = generated(plain, **options, assistant_model=plain)
    except ValueError as refusal:  # of a recurrent state, by some releases of transformers
        pytest.skip(str(refusal))
    assert torch.equal(
        generated(fused, **options, assistant_model=assistant).sequences, expected.sequences
    )


@each_kind_of_cache
def test_a_long_prompt_is_read_in_pieces(device, monkeypatch, name):
    fused, plain = models(name, device)
    run, rows = decoder.Decoder._run, []
    monkeypatch.setattr(decoder, "PIECE_ROWS", 16)
    monkeypatch.setattr(
        decoder.Decoder, "_run", lambda *a: rows.append(a[1].shape[:2].numel()) or run(*a)
    )
    assert_same_text(fused, plain, **padded(fused, batch=2, length=29), max_new_tokens=2)
    assert_same_text(fused, plain, input_ids=prompt(fused, length=41), max_new_tokens=2)
    # These spell the masks out before their text half sees them.
    assert max(rows) <= 16 or name in ("gemma3", "gemma4")


@pytest.mark.parametrize(
    ("family", "wrong", "left"),
    [
        ("Llama", {"pairs_neighbours": True}, "attention"),
        ("Llama", {"angle_form": "single"}, "attention"),
        ("Llama", {"norm_offset": 1.0}, "model"),
        ("Llama", {"mlp_norms": (None, "post_attention_layernorm")}, "model"),
        ("Llama", {"residual_multiplier": True}, "model"),
        ("Mistral", {"windows": "none"}, "model"),
        ("Granite", {"embedding": "plain"}, "model"),
        ("Ministral3", {"query_scale": None}, "attention"),
        ("Olmo2", {"head_norms": "each_head"}, "attention"),
    ],
    ids=str,
)
def test_a_wrong_row_is_caught_at_conversion(monkeypatch, family, wrong, left):
    stack = f"{family}Model"
    monkeypatch.setitem(FAMILIES, stack, dataclasses.replace(FAMILIES[stack], **wrong))
    fused, plain = pair_of(tiny_family(family.lower()))
    assert re.search(
        f"{left}: not fused, because its row (differs|does not fit)", r8.explain(fused)
    )
    assert_same_text(fused, plain, **padded(fused), max_new_tokens=3)


def test_a_row_is_tried_once_for_all_models_like_it(monkeypatch):
    pair()
    monkeypatch.setattr(trial, "_try", lambda *_: "tried again")
    assert "tried again" not in r8.explain(pair()[0])
    assert "tried again" in r8.explain(pair(rms_norm_eps=0.123)[0])


@pytest.mark.matrix
@pytest.mark.parametrize("name", sorted(set(every_model.CAUSAL_TYPES) - {*COMMON, *OTHERS}))
def test_a_type_with_no_row_gives_the_same_text_captured_or_not(name):
    fused, plain = pair_of(every_model.build(name))
    assert_same_text(fused, plain, **padded(fused), max_new_tokens=4)
