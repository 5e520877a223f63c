"""On a GPU these tests replay real CUDA graphs; on a CPU, emulated ones."""

import copy
import functools
import logging
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers

import riffle8 as r8
from riffle8.models.call import cache_name
from riffle8.pages import Slab
from riffle8.runtime import capture
from tests.support import emulated_graphs, relative_error, tiny_model
from tests.support.fused_pairs import (
    HYBRID,
    WEIGHT_ONLY,
    WINDOWS,
    assert_same_text,
    cache_of,
    generated,
    padded,
    pair,
    pair_of,
    prompt,
)

each_kind_of_cache = pytest.mark.parametrize(
    ("family", "changes"),
    [("gemma3_text", WINDOWS), ("qwen3_5_text", HYBRID), ("gpt_neox", {})],
    ids=["paged", "recurrent", "dense"],
)


@pytest.fixture(autouse=True)
def _as_on_a_gpu(request, monkeypatch):
    if "device" in request.fixturenames and request.getfixturevalue("device") == "cpu":
        monkeypatch.setattr(capture, "is_captured", lambda tensor: True)
        monkeypatch.setattr(capture, "capture", emulated_graphs.capture)


@pytest.fixture
def models(device):
    return pair(device=device)


def assert_same_cache(actual, expected):
    names = ("keys", "values", "conv_states", "recurrent_states", "cumulative_length_linear")
    for ours, theirs in zip(actual.layers, expected.layers, strict=True):
        held = ([getattr(each, name, None) for name in names] for each in (ours, theirs))
        torch.testing.assert_close(*held, atol=1e-4, rtol=0)
        assert type(ours) is type(theirs)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("llama", {"sliding_window": 6}),  # only its cache makes a window
        ("olmo", {"sliding_window": 6, "clip_qkv": 100.0}),  # the same, with attention called
        ("mistral", {"sliding_window": 4}),
        ("gemma3_text", WINDOWS),
        ("qwen3_moe", {}),
        ("qwen3_5_text", HYBRID),
        ("gpt2", {}),
    ],
    ids=str,
)
def test_a_left_padded_batch_replays_one_graph(device, graphs, family, changes):
    fused, plain = pair(family, device=device, **changes)
    assert_same_text(fused, plain, **padded(fused, length=12))
    assert (graphs.captured, graphs.replayed) == (1, 11)


@pytest.mark.parametrize("scheme", ["fp8", "int8"])
def test_with_rounded_inputs_a_replay_gives_the_uncaptured_steps_bits(device, graphs, scheme):
    fused, plain = pair("qwen3", scheme, device, torch.bfloat16)
    inputs = padded(fused)
    replayed = generated(fused, **inputs)
    fused.lm_head.register_forward_hook(lambda *_: None)
    uncaptured = generated(fused, **inputs)
    assert graphs.replayed == 11
    assert torch.equal(replayed.sequences, uncaptured.sequences)
    assert torch.equal(torch.stack(replayed.logits), torch.stack(uncaptured.logits))
    # Its steps are also what transformers' code makes of that text, as far as rounding allows.
    with torch.no_grad():
        expected = plain(replayed.sequences[-1:, :-1]).logits[0, -12:]
    assert (
        relative_error(torch.stack(replayed.logits)[:, -1], expected)
        < {"fp8": 0.15, "int8": 0.05}[scheme]
    )


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"guidance_scale": 1.5},
        {"prefill_chunk_size": 3},
    ],
    ids=lambda options: next(iter(options)),
)
@each_kind_of_cache
def test_decoding_options_are_transformers_own(device, graphs, options, family, changes):
    fused, plain = pair(family, device=device, **changes)
    assert_same_text(fused, plain, input_ids=prompt(fused), **options)
    assert graphs.replayed >= 11


def test_prompt_lookup_rolls_the_cache_back(models):
    options = {"max_new_tokens": 20, "prompt_lookup_num_tokens": 3}
    assert_same_text(*models, input_ids=prompt(models[0], length=4).repeat(1, 3), **options)


def test_a_model_assists_itself_with_its_first_layers(models):
    assert_same_text(*models, input_ids=prompt(models[0]), assistant_early_exit=1)


def test_stopping_and_streaming(models):
    (fused, plain), input_ids, streamed = models, prompt(models[0]), []
    whole = plain.generate(input_ids, max_new_tokens=12)[0].tolist()
    streamer = SimpleNamespace(
        put=lambda ids: streamed.extend(ids.flatten().tolist()), end=lambda: streamed.append("end")
    )
    stopped = fused.generate(
        input_ids, max_new_tokens=12, eos_token_id=whole[12], streamer=streamer
    )
    assert stopped[0].tolist() == whole[: whole.index(whole[12], 7) + 1]
    assert streamed == [*stopped[0].tolist(), "end"]


def test_stop_strings_are_captured(models, graphs):
    tokenizers = pytest.importorskip("tokenizers")
    letters = {chr(0x61 + index if index < 26 else 0x400 + index): index for index in range(211)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    backend.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    input_ids = prompt(models[0])
    stop = tokenizer.decode(models[1].generate(input_ids, max_new_tokens=6)[0, -2:])
    actual, _ = assert_same_text(
        *models, input_ids=input_ids, stop_strings=stop, tokenizer=tokenizer
    )
    assert len(actual.logits) == graphs.replayed == 6


def test_a_step_starts_before_transformers_asks_for_it(models, graphs):
    started = []
    streamer = SimpleNamespace(put=lambda ids: started.append(graphs.replayed), end=lambda: None)
    models[0].generate(prompt(models[0]), max_new_tokens=5, streamer=streamer)
    assert started == [0, 0, 2, 3, 4, 4]  # with the prompt, then with each token


@each_kind_of_cache
def test_a_step_that_started_on_a_wrong_guess_runs_again(device, graphs, family, changes):
    models = pair(family, device=device, **changes)
    for model in models:
        prepare = model.prepare_inputs_for_generation
        model.prepare_inputs_for_generation = functools.wraps(prepare)(
            lambda ids, prepare=prepare, **options: prepare((ids + 1) % 211, **options)
        )
    assert_same_text(*models, input_ids=prompt(models[0]))
    assert graphs.replayed == 11 + 10


@each_kind_of_cache
def test_a_step_that_was_not_wanted_leaves_no_trace(device, graphs, family, changes):
    def at_ten(input_ids, scores, **_):
        return torch.full((len(input_ids),), input_ids.shape[1] == 10, device=input_ids.device)

    fused, plain = pair(family, device=device, **changes)
    criteria = transformers.StoppingCriteriaList([at_ten])
    actual, expected = assert_same_text(
        fused, plain, input_ids=prompt(fused), stopping_criteria=criteria
    )
    assert (graphs.replayed, len(criteria)) == (3, 1)
    generated(fused, input_ids=prompt(fused))  # which must leave that cache alone
    assert_same_cache(cache_of(actual), cache_of(expected))


def test_no_step_starts_past_a_table_of_positions(device, graphs):
    model = r8.quantize_model(tiny_model("gpt2").to(device), WEIGHT_ONLY)
    assert model.generate(prompt(model, length=596), max_length=601).shape == (1, 601)
    assert graphs.replayed == 4


@each_kind_of_cache
def test_the_graph_is_kept_for_later_calls(device, graphs, family, changes):
    fused, plain = pair(family, device=device, **changes)
    with torch.inference_mode():
        assert_same_text(fused, plain, input_ids=prompt(fused, length=30))
    assert_same_text(fused, plain, input_ids=prompt(fused, length=5))
    assert_same_text(fused, plain, input_ids=prompt(fused, length=1))
    assert (graphs.captured, graphs.replayed) == (1, 33)


@each_kind_of_cache
def test_the_cache_grows_with_the_text(device, graphs, family, changes):
    fused, plain = pair(family, device=device, **changes)
    for _ in range(2):
        outputs = assert_same_text(fused, plain, **padded(fused, length=250))
        assert_same_cache(*map(cache_of, outputs))
    assert (graphs.captured, graphs.replayed) == (2 if family == "gpt_neox" else 1, 22)


@each_kind_of_cache
@torch.no_grad()
def test_a_loop_written_by_hand_is_captured_and_can_alternate_caches(
    device, graphs, family, changes
):
    results = []
    for model in pair(family, device=device, **changes):
        torch.manual_seed(0)
        texts, name = [prompt(model, 2, 12), prompt(model, 2, 9)], cache_name(type(model))
        caches = [cache_of(model(each[:, :-4])) for each in texts]
        steps = [
            model(text[:, at, None], **{name: cache}).logits
            for at in range(-4, 0)
            for text, cache in zip(texts, caches, strict=True)
        ]
        results.append((steps, caches))
    torch.testing.assert_close(results[0][0], results[1][0], atol=1e-4, rtol=0)
    assert_same_cache(results[0][1][0], results[1][1][0])
    assert (graphs.captured, graphs.replayed) == (1, 8)


@torch.no_grad()
def test_a_cache_of_another_batch_is_refused(models):
    model = models[0]
    cache = cache_of(model(prompt(model)))
    with pytest.raises(ValueError, match="the cache does not fit this model and input"):
        model(prompt(model, 2, 1), **{cache_name(type(model)): cache})


def test_weights_loaded_in_place_reach_the_same_graph(models, graphs):
    assert_same_text(*models, input_ids=prompt(models[0]))
    weights = tiny_model().state_dict()
    for model in models:
        model.load_state_dict(weights)
    assert_same_text(*models, input_ids=prompt(models[0]))
    assert graphs.captured == 1


@pytest.mark.gpu
def test_a_model_that_is_cast_or_moved_is_captured_anew(graphs):
    model = r8.quantize_model(tiny_model().cuda(), WEIGHT_ONLY)
    input_ids = prompt(model)
    expected = generated(model, input_ids=input_ids, max_new_tokens=2).logits[1]
    for change in (model.cpu, model.cuda, model.half):
        actual = generated(change(), input_ids=input_ids.to(model.device), max_new_tokens=2)
        assert relative_error(actual.logits[1], expected) < 0.01
    assert graphs.captured == 4


def test_explain_tells_why_the_last_call_was_not_captured(device, graphs):
    model, _ = pair(device=device)
    generated(model, input_ids=prompt(model), output_hidden_states=True)
    assert graphs.replayed == 0
    assert "not captured, because output_hidden_states was asked for" in r8.explain(model)
    generated(model, input_ids=prompt(model))
    assert "captured and replayed" in r8.explain(model)


def test_a_step_that_reads_the_device_runs_uncaptured(device, graphs, caplog):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    fused, plain = pair(device=device, rope_parameters=rope)
    with caplog.at_level(logging.INFO, "riffle8"):
        assert_same_text(fused, plain, input_ids=prompt(fused), do_sample=True)
    assert graphs.replayed == 0
    assert caplog.text.count("waits for the device") == 1
    assert "waits for the device" in r8.explain(fused)


@each_kind_of_cache
def test_a_hook_that_is_added_between_two_steps_takes_effect(device, graphs, family, changes):
    results, models = [], pair(family, device=device, **changes)
    input_ids = prompt(models[0])
    for model in models:

        def steer(tokens, scores, model=model):
            if tokens.shape[1] == 10:
                model.base_model.layers[0].mlp.register_forward_hook(lambda module, args, y: -9 * y)
            return scores

        results.append(generated(model, input_ids=input_ids, logits_processor=[steer]).logits)
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)
    assert graphs.replayed == 3


def test_hidden_states_come_for_every_step(models, graphs):
    input_ids = prompt(models[0])
    actual, expected = assert_same_text(*models, input_ids=input_ids, output_hidden_states=True)
    torch.testing.assert_close(actual.hidden_states, expected.hidden_states)
    assert_same_text(*models, input_ids=input_ids)
    assert graphs.replayed == 11


@pytest.mark.parametrize("wraps", [True, False], ids=["get_peft_model", "add_adapter"])
def test_an_adapter_takes_effect_and_can_be_switched_off(models, graphs, wraps):
    peft = pytest.importorskip("peft")
    adapted, input_ids = [], prompt(models[0])
    for model in models:
        torch.manual_seed(1)
        config = peft.LoraConfig("CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False)
        adapted.append(
            (
                peft.get_peft_model(model, config) if wraps else model.add_adapter(config) or model
            ).eval()
        )
    on, _ = assert_same_text(*adapted, input_ids=input_ids)
    assert torch.equal(r8.generate(adapted[0], input_ids, max_new_tokens=12), on.sequences)
    for model in adapted:
        model.disable_adapter_layers() if wraps else model.disable_adapters()
    off, _ = assert_same_text(*adapted, input_ids=input_ids)
    assert not torch.allclose(on.logits[0], off.logits[0])
    assert graphs.replayed == 33


def test_two_threads_generate_at_once(models):
    (fused, plain), prompts = models, [prompt(models[0]) for _ in range(4)]
    expected = [plain.generate(each, max_new_tokens=12) for each in prompts]
    with ThreadPoolExecutor(2) as pool:
        actual = list(pool.map(lambda each: fused.generate(each, max_new_tokens=12), prompts))
    assert all(map(torch.equal, actual, expected))


@pytest.mark.parametrize("is_fused", [True, False])
def test_a_copy_that_is_made_during_generation_is_independent(models, is_fused):
    model, input_ids, copies = models[not is_fused], prompt(models[0]), []

    def copying(tokens, scores):
        with ThreadPoolExecutor(1) as pool:
            copies.append(pool.submit(copy.deepcopy, model).result())
        return scores

    expected = r8.generate(model, input_ids, max_new_tokens=4, logits_processor=[copying])
    model.load_state_dict(tiny_model().state_dict())
    assert torch.equal(copies[-1].generate(input_ids, max_new_tokens=4), expected)
    assert not torch.equal(model.generate(input_ids, max_new_tokens=4), expected)


def test_a_model_that_no_one_keeps_generates(device, graphs):
    plain = pair(device=device)[1]
    input_ids = prompt(plain)
    actual = r8.quantize_model(copy.deepcopy(plain), WEIGHT_ONLY).generate(
        input_ids, max_new_tokens=4
    )
    assert torch.equal(actual, plain.generate(input_ids, max_new_tokens=4))
    assert graphs.replayed == 3


def test_r8_generate_captures_a_model_that_is_not_fused_and_leaves_it_so(models, graphs):
    plain, input_ids = models[1], prompt(models[0])
    before = set(vars(plain))
    actual = r8.generate(plain, input_ids, max_new_tokens=12)
    assert torch.equal(actual, plain.generate(input_ids, max_new_tokens=12))
    assert (graphs.replayed, set(vars(plain))) == (11, before)


def test_memory_that_runs_out_is_reported_and_the_model_stays_usable(models):
    (fused, plain), empty = models, Slab.empty

    def scarce(first, *rest):
        if first >= 128:
            raise torch.OutOfMemoryError("Tried to allocate 2 GiB")
        return empty(first, *rest)

    input_ids = prompt(fused, length=124)
    with mock.patch.object(Slab, "empty", scarce), pytest.raises(torch.OutOfMemoryError) as error:
        generated(fused, input_ids=input_ids)
    error.match("memory ran out during generation.*smaller batch.*Tried to allocate 2 GiB")
    assert error.value.__context__ is None
    assert_same_text(fused, plain, input_ids=input_ids)


@pytest.mark.gpu
def test_a_gpus_memory_comes_back_after_it_has_run_out():
    fused, plain = pair(
        device="cuda", head_dim=128, num_key_value_heads=4, max_position_embeddings=9000
    )
    short, many = prompt(fused), prompt(fused, 256, 120)
    generated(fused, input_ids=many, max_new_tokens=3)
    torch.cuda.empty_cache()
    before, total = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 1.5e9) / total)
    try:
        with pytest.raises(torch.OutOfMemoryError, match="memory ran out during generation"):
            fused.generate(many, max_new_tokens=2000)
        assert torch.cuda.memory_allocated() <= before
        assert_same_text(fused, plain, input_ids=short)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def other_kinds_of_model():
    sizes = {"vocab_size": 211, "d_model": 32, "pad_token_id": 0, "decoder_start_token_id": 1}
    t5 = transformers.T5Config(**sizes, d_kv=8, d_ff=64, num_layers=1, num_heads=4)
    yield transformers.T5ForConditionalGeneration(t5), torch.randint(4, 200, (1, 7))
    xlnet = transformers.XLNetConfig(vocab_size=211, d_model=32, n_layer=1, n_head=4, d_inner=64)
    yield transformers.XLNetLMHeadModel(xlnet), torch.randint(4, 200, (1, 7))
    halves = {
        f"{half}_{name}": 2
        for half in ("encoder", "decoder")
        for name in ("layers", "attention_heads")
    }
    whisper = transformers.WhisperConfig(
        **sizes, **halves, max_source_positions=10, begin_suppress_tokens=None
    )
    yield transformers.WhisperForConditionalGeneration(whisper), torch.randn(1, 80, 20)


def test_r8_generate_takes_what_the_model_takes():
    for model, first_argument in other_kinds_of_model():
        fused, plain = pair_of(model.eval())
        expected = plain.generate(first_argument, max_new_tokens=4)
        assert torch.equal(r8.generate(fused, first_argument, max_new_tokens=4), expected)


@pytest.mark.parametrize(
    ("input_ids", "error", "message"),
    [
        ("Hello", TypeError, "input_ids must be a tensor"),
        (torch.ones(1, 3), TypeError, "integer token ids"),
        (torch.ones(3).long(), ValueError, r"shape \[batch, tokens\]"),
        (torch.ones(1, 0).long(), ValueError, "not be empty"),
        (torch.ones(1, 3, device="meta").long(), ValueError, "the model is on cpu"),
        (torch.tensor([[1, 211]]), ValueError, "between 0 and 210, got 211"),
        (torch.ones(1, 601).long(), ValueError, "601 tokens, but the model's context is 600"),
        (torch.ones(1, 598).long(), ValueError, "at most 3 new tokens"),
    ],
)
def test_a_bad_prompt_is_refused_before_any_work(input_ids, error, message):
    with pytest.raises(error, match=message):
        r8.generate(tiny_model("gpt2"), input_ids, max_new_tokens=4)


def test_the_context_can_be_filled_to_its_end():
    filled = r8.generate(tiny_model("gpt2"), torch.ones(1, 598).long(), max_new_tokens=3)
    assert filled.shape == (1, 601)


def test_a_module_that_cannot_generate_is_refused():
    with pytest.raises(TypeError, match="that can generate"):
        r8.generate(torch.nn.Linear(2, 2), torch.ones(1, 1).long())
