"""On a GPU these tests replay real CUDA graphs; on a CPU, emulated ones."""

import copy
import functools
import gc
import logging
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import transformers

import riffle8 as r8
from riffle8.runtime import capture, replay
from tests.support import assert_as_transformers, emulated_graphs, tiny_model

# Without rounded inputs, captured and plain steps agree closely enough to pick the same tokens.
SCHEME = "int8-weight-only"


@pytest.fixture
def graphs(device, monkeypatch):
    """Counts captures and replays."""
    counts = SimpleNamespace(captured=0, replayed=0)
    real = capture.capture if device == "cuda" else emulated_graphs.capture
    if device == "cpu":
        monkeypatch.setattr(capture, "is_captured", lambda tensor: True)

    def counted(step, where):
        run = real(step, where)
        counts.captured += 1

        def counted_replay():
            counts.replayed += 1
            return run()

        return counted_replay

    monkeypatch.setattr(capture, "capture", counted)
    return counts


@pytest.fixture
def model(device):
    return r8.quantize_model(tiny_model().to(device), SCHEME)


def prompt(model, batch=1, length=7):
    return torch.randint(2, 211, (batch, length), device=model.device)


def cache_of(output):
    return next(value for value in output.values() if isinstance(value, transformers.Cache))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 10}),
        ("mistral", {"sliding_window": 4}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("phi3", {}),
        ("gemma2", {"sliding_window": 6}),
        (
            "gemma3_text",
            {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
        ),
        ("gpt2", {}),
        ("gpt_neox", {}),
    ],
    ids=str,
)
def test_a_left_padded_batch_replays_one_graph(device, graphs, family, changes):
    model = r8.quantize_model(tiny_model(family, **changes).to(device), SCHEME)
    input_ids = prompt(model, batch=3)
    input_ids[0, :4] = input_ids[2, :1] = 0
    assert_as_transformers(model, input_ids, attention_mask=(input_ids != 0).long())
    assert (graphs.captured, graphs.replayed) == (1, 11)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 20, "temperature": 0.8, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"num_beams": 3},
        {"guidance_scale": 1.5},
        {"prefill_chunk_size": 3},
    ],
    ids=lambda options: next(iter(options)),
)
def test_decoding_options_are_transformers_own(model, graphs, options):
    assert_as_transformers(model, prompt(model), **options)
    assert graphs.replayed >= 11


def test_prompt_lookup_rolls_the_cache_back(model, graphs):
    input_ids = prompt(model, length=4).repeat(1, 3)
    options = {"max_new_tokens": 20, "prompt_lookup_num_tokens": 3}
    assert torch.equal(
        r8.generate(model, input_ids, **options), model.generate(input_ids, **options)
    )


def test_stopping_and_streaming(model, graphs):
    input_ids, streamed = prompt(model), []
    whole = model.generate(input_ids, max_new_tokens=12)[0].tolist()
    streamer = SimpleNamespace(
        put=lambda ids: streamed.extend(ids.flatten().tolist()), end=lambda: streamed.append("end")
    )
    stopped = r8.generate(
        model, input_ids, max_new_tokens=12, eos_token_id=whole[12], streamer=streamer
    )
    assert stopped[0].tolist() == whole[: whole.index(whole[12], 7) + 1]
    assert streamed == [*stopped[0].tolist(), "end"]


def test_a_step_starts_before_transformers_asks_for_it(model, graphs):
    started = []
    streamer = SimpleNamespace(put=lambda ids: started.append(graphs.replayed), end=lambda: None)
    r8.generate(model, prompt(model), max_new_tokens=5, streamer=streamer)
    assert started == [0, 0, 2, 3, 4, 4]  # with the prompt, then with each token


def test_a_step_that_started_on_a_wrong_guess_runs_again(model, graphs):
    prepare = model.prepare_inputs_for_generation

    @functools.wraps(prepare)
    def with_another_token(input_ids, **options):
        return prepare((input_ids + 1) % 211, **options)

    model.prepare_inputs_for_generation = with_another_token
    assert_as_transformers(model, prompt(model))
    assert graphs.replayed == 11 + 10


def test_a_step_that_was_not_wanted_leaves_no_trace(model, graphs):
    def at_ten(input_ids, scores, **_):
        return torch.full((len(input_ids),), input_ids.shape[1] == 10, device=input_ids.device)

    criteria = transformers.StoppingCriteriaList([at_ten])
    actual, expected = assert_as_transformers(model, prompt(model), stopping_criteria=criteria)
    assert (graphs.replayed, len(criteria)) == (3, 1)
    torch.testing.assert_close(
        cache_of(actual).layers[1].keys, cache_of(expected).layers[1].keys, atol=1e-4, rtol=0
    )


def test_no_step_starts_past_a_table_of_positions(device, graphs):
    model = r8.quantize_model(tiny_model("gpt2").to(device), SCHEME)
    assert r8.generate(model, prompt(model, length=596), max_length=601).shape == (1, 601)
    assert graphs.replayed == 4


def test_the_graph_is_kept_for_later_calls(model, graphs):
    assert_as_transformers(model, prompt(model, length=30))
    with torch.inference_mode():
        assert_as_transformers(model, prompt(model, length=5))
    assert_as_transformers(model, prompt(model, length=1))
    assert (graphs.captured, graphs.replayed) == (1, 33)
    assert "forward" not in vars(model)


def test_the_cache_grows_with_the_text(model, graphs):
    for _ in range(2):
        assert_as_transformers(model, prompt(model, length=250))
    assert (graphs.captured, graphs.replayed) == (2, 22)


def test_a_returned_cache_is_whole_and_outlives_the_next_call(model, graphs):
    actual, expected = assert_as_transformers(model, prompt(model))
    r8.generate(model, prompt(model), max_new_tokens=12)
    for ours, theirs in zip(cache_of(actual).layers, cache_of(expected).layers, strict=True):
        torch.testing.assert_close(
            (ours.keys, ours.values), (theirs.keys, theirs.values), atol=1e-4, rtol=0
        )
    name = next(name for name, value in actual.items() if value is cache_of(actual))
    resumed = r8.generate(model, actual.sequences, max_new_tokens=4, **{name: cache_of(actual)})
    assert torch.equal(resumed, model.generate(actual.sequences, max_new_tokens=4))


def test_weights_loaded_in_place_reach_the_same_graph(model, graphs):
    assert_as_transformers(model, prompt(model))
    model.load_state_dict(tiny_model().state_dict())
    assert_as_transformers(model, prompt(model))
    assert graphs.captured == 1


def test_a_changed_model_is_captured_anew(model, graphs):
    assert_as_transformers(model, prompt(model))
    model.model.layers[0].mlp.act_fn = torch.nn.GELU()
    assert_as_transformers(model, prompt(model))
    model.model.layers[1].self_attn.scaling = 1.0
    assert_as_transformers(model, prompt(model))
    assert graphs.captured == 3


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["fp8", "int8"])
def test_casting_and_moving_drop_the_graphs(scheme):
    model = r8.quantize_model(tiny_model(dtype=torch.bfloat16).cuda(), scheme)
    for change in (model.half, model.cpu, model.cuda, lambda: None):
        logits = r8.generate(
            model, prompt(model), max_new_tokens=3, output_logits=True, return_dict_in_generate=True
        ).logits
        assert torch.stack(logits).isfinite().all()
        assert len(replay._graphs_of[model].by_key) == (model.device.type == "cuda")
        if change() is not None:
            assert not replay._graphs_of[model].by_key
    copy.deepcopy(model)
    survivor = weakref.ref(model)
    del model, change
    gc.collect()
    assert survivor() is None


def test_a_step_that_reads_the_device_runs_uncaptured(device, graphs, caplog):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = r8.quantize_model(tiny_model(rope_parameters=rope).to(device), SCHEME)
    with caplog.at_level(logging.INFO, "riffle8"):
        assert_as_transformers(model, prompt(model), do_sample=True)
    assert graphs.replayed == 0
    assert "waits for the device" in caplog.text


def test_experts_are_captured_too(device, graphs):
    model = r8.quantize_model(tiny_model("qwen3_moe").to(device), SCHEME)
    assert_as_transformers(model, prompt(model))
    assert (graphs.captured, graphs.replayed) == (1, 11)


def test_a_hook_is_called_at_every_step(model, graphs):
    r8.generate(model, prompt(model), max_new_tokens=5)
    calls = []
    model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda *_: calls.append(1))
    r8.generate(model, prompt(model), max_new_tokens=5)
    assert len(calls) == 5


def test_hidden_states_come_for_every_step(model, graphs):
    actual, expected = assert_as_transformers(model, prompt(model), output_hidden_states=True)
    torch.testing.assert_close(actual.hidden_states, expected.hidden_states)
    assert_as_transformers(model, prompt(model))
    assert graphs.replayed == 11


def test_an_adapter_takes_effect_and_can_be_switched_off(model, graphs):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False
    )
    adapted, input_ids = peft.get_peft_model(model, config).eval(), prompt(model)
    on, _ = assert_as_transformers(adapted, input_ids)
    with adapted.disable_adapter():
        off, _ = assert_as_transformers(adapted, input_ids)
    assert not torch.allclose(on.logits[0], off.logits[0])
    assert graphs.replayed == 22


def test_two_threads_generate_at_once(model, graphs):
    prompts = [prompt(model) for _ in range(4)]
    expected = [model.generate(each, max_new_tokens=12) for each in prompts]
    with ThreadPoolExecutor(2) as pool:
        actual = list(pool.map(lambda each: r8.generate(model, each, max_new_tokens=12), prompts))
    assert all(map(torch.equal, actual, expected))


def test_an_encoder_decoder_model_generates(device, graphs):
    config = transformers.T5Config(
        vocab_size=211,
        d_model=32,
        d_kv=8,
        d_ff=64,
        num_layers=1,
        num_heads=4,
        decoder_start_token_id=0,
    )
    model = transformers.T5ForConditionalGeneration(config).eval().to(device)
    assert_as_transformers(r8.quantize_model(model, SCHEME), prompt(model))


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
