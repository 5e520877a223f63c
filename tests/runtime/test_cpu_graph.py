"""`r8.generate` on a CPU replays a captured step, and gives what transformers' own loop gives."""

import gc
import logging
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import riffle8 as r8
from riffle8.backends.cpu import core
from riffle8.convert.scheme import SCHEMES
from riffle8.runtime import cpu_graph
from riffle8.runtime.capture import NotCapturableError
from tests.support import assert_as_transformers, both_ways, tiny_model

pytestmark = pytest.mark.core

CPU = torch.device("cpu")
WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.fixture
def replays(monkeypatch):
    """For each replay, the names of the kernels in each of its native calls."""
    seen, replay = [], cpu_graph._replay

    def noting(actions, *rest):
        recordings = [each for each in actions if isinstance(each, cpu_graph.Recording)]
        seen.append([[call.name for call in each.calls] for each in recordings])
        return replay(actions, *rest)

    monkeypatch.setattr(cpu_graph, "_replay", noting)
    return seen


def converted(family="llama", scheme="int8-weight-only", dtype=torch.float32, **changes):
    """Without rounded inputs, replayed and plain steps agree closely."""
    return r8.quantize_model(tiny_model(family, dtype, **changes), scheme)


def prompt(batch=1, length=7):
    return torch.randint(2, 211, (batch, length))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("mistral", {"sliding_window": 4}),
        ("qwen3", {}),
        ("gemma3_text", WINDOWS),
        ("helium", {}),
        ("gpt2", {}),
    ],
    ids=str,
)
def test_a_left_padded_batch_is_replayed(replays, family, changes):
    input_ids = prompt(batch=3, length=26)
    input_ids[0, :19] = input_ids[2, :1] = 0
    assert_as_transformers(
        converted(family, **changes), input_ids, attention_mask=(input_ids != 0).long()
    )
    assert len(replays) == 11


@pytest.mark.parametrize(
    "scheme", [*SCHEMES, r8.Scheme("int8", inputs=r8.InputRule(symmetric=False))], ids=str
)
@torch.no_grad()
def test_a_replay_follows_its_inputs_bit_for_bit(scheme):
    model, tokens = tiny_model("qwen3"), prompt(batch=2, length=1)
    r8.quantize_model(model, scheme, calibration=[prompt()] if "-static" in str(scheme) else None)

    def step():
        return model(tokens, use_cache=False, attention_mask={"full_attention": None}).logits

    step()
    replay = cpu_graph.capture(step, CPU)
    before = replay().clone()
    tokens.copy_(prompt(batch=2, length=1))
    assert torch.equal(replay(), step())
    assert not torch.equal(replay(), before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_one_native_call_runs_from_attention_to_attention(replays, dtype):
    actual, expected = both_ways(converted("llama", "auto", dtype), prompt(), max_new_tokens=2)
    norm, product = "add_rmsnorm_quantize", "linear_int8"
    before, after = (
        [norm, product, "rotary"],
        [product, norm, product, "silu_mul_quantize", product],
    )
    head = [] if core.active().isa == "portable" else [["linear_16bit"]]
    assert replays == [[before, after + before, after, *head]]
    torch.testing.assert_close(actual.logits, expected.logits, atol=0.1, rtol=0)


@pytest.mark.parametrize(
    "options",
    [{"do_sample": True, "num_return_sequences": 2}, {"num_beams": 3}, {"guidance_scale": 1.5}],
    ids=lambda options: next(iter(options)),
)
def test_decoding_options_are_transformers_own(replays, options):
    with torch.inference_mode():
        assert_as_transformers(converted(), prompt(), **options)
    assert len(replays) >= 11


def test_attention_reads_only_the_filled_part_of_a_cache_that_grows(replays, monkeypatch):
    lengths, attend = [], cpu_graph._Attention.__call__

    def noting(self):
        attend(self)
        lengths.append(self._span.keys[1])

    monkeypatch.setattr(cpu_graph._Attention, "__call__", noting)
    assert_as_transformers(converted(num_hidden_layers=1), prompt(length=238), max_new_tokens=21)
    assert lengths == list(range(239, 259))


def test_a_hook_that_is_added_between_two_steps_takes_effect(replays):
    model, input_ids, results = converted(), prompt(), []
    for generate in (type(model).generate, r8.generate):
        hooks = []

        def steer(tokens, scores, hooks=hooks):
            if tokens.shape[1] == 10:
                mlp = model.model.layers[0].mlp
                hooks.append(mlp.register_forward_hook(lambda module, args, y: y * 9))
            return scores

        results.append(generate(model, input_ids, max_new_tokens=12, logits_processor=[steer]))
        hooks[0].remove()
    assert torch.equal(*results)
    assert len(replays) == 3
    assert not torch.equal(results[0], model.generate(input_ids, max_new_tokens=12))


def test_an_adapter_takes_effect_and_can_be_switched_off(replays):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False
    )
    adapted = peft.get_peft_model(converted(), config).eval()
    assert_as_transformers(adapted, prompt())
    with adapted.disable_adapter():
        assert_as_transformers(adapted, prompt())
    assert len(replays) == 22


class ThroughNumpy(torch.nn.Module):
    def forward(self, x):
        return torch.from_numpy(x.numpy() * 2)


def with_foreign_code():
    model = converted()
    model.model.layers[0].mlp.act_fn = ThroughNumpy()
    return model


DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (tiny_model, "no 8-bit weights"),
        (with_foreign_code, "the code of model.layers.0.mlp.act_fn is from test_cpu_graph"),
        (lambda: converted(attn_implementation="eager"), "eager attention"),
        (lambda: converted(rope_parameters=DYNAMIC_ROPE), "aten._local_scalar_dense"),
    ],
    ids=["unconverted", "foreign", "eager", "dynamic rope"],
)
def test_what_cannot_be_captured_runs_as_it_is(replays, caplog, make, reason):
    with caplog.at_level(logging.INFO, "riffle8"):
        assert_as_transformers(make(), prompt())
    assert not replays
    assert reason in caplog.text


def test_autocast_is_left_to_torch(replays):
    with torch.autocast("cpu"):
        assert_as_transformers(converted(), prompt())
    assert not replays


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x * x[0].item(),
        lambda x: x * x.tolist()[0],
        lambda x: torch.from_numpy(x.numpy() * 2),
        lambda x: x[x > 0],
        lambda x: (x * 2).unsqueeze_(0),
        lambda x: x.new_empty(cpu_graph._MOST_KEPT_BYTES),
    ],
)
def test_a_step_that_a_replay_would_get_wrong_is_refused(step):
    x = torch.ones(3)
    with pytest.raises(NotCapturableError):
        cpu_graph.capture(lambda: step(x), CPU)


def test_constants_writes_and_copied_operands_are_replayed():
    x, w = torch.randn(20, 3), SCHEMES["int8"].pack(torch.randn(8, 20))
    q, k, mask = torch.randn(1, 1, 1, 8), torch.randn(1, 1, 40, 8), torch.zeros(1, 40)

    def step():
        total = torch.tensor([1.0, 2.0, 3.0]).add_(x[0])
        y = r8.linear(x.T, w) * total[:, None]  # the kernel reads a contiguous copy
        own = mask.clone()
        y += F.scaled_dot_product_attention(q, k, k, own)[0, 0]
        own[:, 30:] = 0
        return y + F.scaled_dot_product_attention(q, k, k, attn_mask=own)[0, 0]

    replay = cpu_graph.capture(step, CPU)
    for hidden in (slice(5, None), slice(None, 17), slice(None)):
        x.normal_()
        mask.zero_()[:, hidden] = -torch.inf
        torch.testing.assert_close(replay(), step())


def test_two_threads_generate_at_once():
    model, prompts = converted(), [prompt() for _ in range(4)]
    expected = [model.generate(each, max_new_tokens=12) for each in prompts]
    with ThreadPoolExecutor(2) as pool:
        actual = list(pool.map(lambda each: r8.generate(model, each, max_new_tokens=12), prompts))
    assert all(map(torch.equal, actual, expected))


def test_nothing_holds_the_weights_after_the_call(replays):
    model = converted()
    memory = weakref.ref(model.lm_head.weight.untyped_storage())
    gc.disable()
    try:
        r8.generate(model, prompt(), max_new_tokens=3)
        model.half()
        assert replays
        assert memory() is None
    finally:
        gc.enable()
