"""Real weights and real inputs. Without a network, point the variables below at local copies."""

import os
from pathlib import Path

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import riffle8 as r8
from tests.support import kernels, relative_error

pytestmark = pytest.mark.pretrained

CHAT_MODEL = os.environ.get("RIFFLE8_TEST_CHAT_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
ENCODER = os.environ.get("RIFFLE8_TEST_ENCODER", "sentence-transformers/all-MiniLM-L6-v2")
TEXT = (Path(__file__).parents[2] / "benchmarks" / "prose.txt").read_text()


@pytest.fixture(scope="module")
def chat():
    tokenizer = AutoTokenizer.from_pretrained(CHAT_MODEL)
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids[:, :512]
    with torch.no_grad():
        exact = AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)(tokens).logits
    return tokenizer, tokens, exact[0].log_softmax(-1)


@pytest.mark.parametrize("scheme", ["fp8", "int8"])
def test_a_chat_model_answers_and_stays_near_float32(chat, scheme):
    tokenizer, tokens, exact = chat
    model = r8.load(CHAT_MODEL, scheme)
    with torch.no_grad():
        ours = model(tokens.to(model.device)).logits[0].float().log_softmax(-1).cpu()
    assert (exact.exp() * (exact - ours)).sum(-1).mean() < 0.035

    question = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    answer = r8.generate(model, **inputs.to(model.device), max_new_tokens=10)
    assert "Paris" in tokenizer.decode(answer[0])


@pytest.mark.parametrize(("scheme", "bound"), [("fp8", 1e-3), ("int8", 1e-6)])
@torch.no_grad()
def test_an_encoders_layers_agree_with_the_reference(device, scheme, bound):
    tokenizer, model = (
        AutoTokenizer.from_pretrained(ENCODER),
        r8.load(ENCODER, scheme, device=device),
    )
    inputs = tokenizer(TEXT, max_length=200, truncation=True, return_tensors="pt").to(device)
    seen, used = [], set()
    for layer in model.encoder.modules():
        if isinstance(layer, r8.Linear):
            layer.register_forward_pre_hook(lambda layer, args: seen.append((layer, args[0][0])))
    ours = model(**inputs).last_hidden_state
    exact = AutoModel.from_pretrained(ENCODER, dtype=torch.float32).to(device)(**inputs)
    assert torch.cosine_similarity(ours.mean(1), exact.last_hidden_state.mean(1)) > 0.995

    assert len(seen) == 36
    for layer, x in seen:
        for rows in (x[:1], x[:16], x):
            call = {"x": rows, "w": layer.weight, "bias": layer.bias, "out_dtype": torch.float32}
            y = r8.linear(**call)
            used.update(kernels(**call))
            with r8.use_backend("reference"):
                assert relative_error(y, r8.linear(**call)) < bound
    assert "reference.linear" not in used
    if device == "cuda" and r8.capabilities().arch == "sm_90":
        assert len({name for name in used if name.startswith("hopper.")}) == 3
        assert "gpu.linear" not in used


@pytest.mark.parametrize("scheme", ["fp8", "int8-rotated"])
@torch.no_grad()
def test_an_encoder_is_as_near_to_float32_fused_as_not(device, scheme):
    tokenizer, sentences = AutoTokenizer.from_pretrained(ENCODER), TEXT.split(". ")[:24]
    inputs = tokenizer(sentences, padding=True, return_tensors="pt").to(device)
    exact = AutoModel.from_pretrained(ENCODER, dtype=torch.float32).to(device)(**inputs)[0]
    seen = inputs.attention_mask.bool()
    errors = []
    for fuse in (False, True):
        model = r8.load(ENCODER, scheme, device=device, dtype=torch.bfloat16, fuse=fuse)
        assert ("not fused" in r8.explain(model)) != fuse
        errors += [relative_error(model(**inputs)[0][seen], exact[seen]) for _ in range(1 + fuse)]
    assert max(errors[1:]) < 1.05 * errors[0], errors


@torch.no_grad()
def test_a_chat_model_is_as_near_to_float32_fused_as_not(chat):
    _, tokens, exact = chat
    divergences = []
    for fuse in (False, True):
        model = r8.load(CHAT_MODEL, "fp8", fuse=fuse)
        assert ("not fused" in r8.explain(model)) != fuse
        ours = model(tokens.to(model.device)).logits[0].float().log_softmax(-1).cpu()
        divergences.append((exact.exp() * (exact - ours)).sum(-1).mean().item())
    assert divergences[1] == pytest.approx(divergences[0], rel=0.25)
