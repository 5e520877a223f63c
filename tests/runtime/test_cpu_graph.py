"""What is particular to a step that is captured on a CPU."""

import logging

import pytest
import torch
import torch.nn.functional as F

import riffle8 as r8
from riffle8.backends.cpu import core
from riffle8.convert.scheme import SCHEMES
from riffle8.runtime import cpu_graph
from riffle8.tracing import NotCapturableError
from tests.support import tiny_model
from tests.support.fused_pairs import assert_same_text, generated, pair, prompt

pytestmark = pytest.mark.core

CPU = torch.device("cpu")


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


@pytest.mark.parametrize(
    "scheme", [*SCHEMES, r8.Scheme("int8", inputs=r8.InputRule(symmetric=False))], ids=str
)
@torch.no_grad()
def test_a_replay_follows_its_inputs_bit_for_bit(scheme):
    model = tiny_model("qwen3")
    tokens = prompt(model, batch=2, length=1)
    r8.quantize_model(
        model, scheme, calibration=[prompt(model)] if "-static" in str(scheme) else None
    )

    def step():
        return model(tokens, use_cache=False, attention_mask={"full_attention": None}).logits

    step()
    replay = cpu_graph.capture(step, CPU)
    before = replay().clone()
    tokens.copy_(prompt(model, batch=2, length=1))
    assert torch.equal(replay(), step())
    assert not torch.equal(replay(), before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_one_native_call_runs_all_the_layers(replays, dtype):
    fused, plain = pair("llama", "auto", dtype=dtype)
    input_ids = prompt(fused)
    actual, expected = (
        generated(each, input_ids=input_ids, max_new_tokens=2) for each in (fused, plain)
    )
    norm, product = "add_rmsnorm_quantize", "linear_int8"
    layer = [norm, product, "attend", product, norm, product, "silu_mul_quantize", product]
    head = [] if core.active().isa == "portable" else ["linear_16bit"]
    assert replays == [[[*layer, *layer, norm, *head]]]
    torch.testing.assert_close(actual.logits, expected.logits, atol=0.1, rtol=0)


def test_experts_are_part_of_the_native_call_after_their_router(replays):
    fused, plain = pair("mixtral", "auto")
    assert_same_text(fused, plain, input_ids=prompt(fused), max_new_tokens=4)
    choosing, product = ["route", "sort_choices", "scatter_quantize"], "grouped_linear"
    expected = [*choosing, product, "silu_mul_quantize", product, "combine"]
    assert [calls[:7] for calls in replays[-1][1:]] == [expected] * 2


def test_other_attention_reads_only_the_filled_part_of_a_cache_that_grows(monkeypatch):
    lengths, attend = [], cpu_graph._Attention.__call__

    def noting(self):
        attend(self)
        lengths.append(self._span.keys[1])

    monkeypatch.setattr(cpu_graph._Attention, "__call__", noting)
    fused, plain = pair("gpt_neox", num_hidden_layers=1)
    assert_same_text(fused, plain, input_ids=prompt(fused, length=238), max_new_tokens=21)
    assert lengths == list(range(239, 259))


class ThroughNumpy(torch.nn.Module):
    def forward(self, x):
        return torch.from_numpy(x.detach().numpy() * 2)


def test_code_from_elsewhere_runs_uncaptured(replays, caplog):
    models = pair()
    for model in models:
        model.model.layers[0].mlp.act_fn = ThroughNumpy()
    with caplog.at_level(logging.INFO, "riffle8"):
        assert_same_text(*models, input_ids=prompt(models[0]))
    assert not replays
    assert f"model.layers.0.mlp.act_fn runs ThroughNumpy from {__name__}" in caplog.text


def test_autocast_is_left_to_torch(replays):
    fused, plain = pair()
    with torch.autocast("cpu"):
        assert_same_text(fused, plain, input_ids=prompt(fused))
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


def test_operators_that_write_straight_to_their_results_give_the_same_bits():
    x, halves = torch.rand(3, 3), torch.rand(3, 3).bfloat16()

    def step():
        values, places = x.topk(2, 0, False)
        results = (
            *(torch.add(halves, x, alpha=2), x - 1, halves * x[0, 0], x // 0.1, places / 3),
            *(torch.div(x, 0.1, rounding_mode="trunc"), -x, x.rsqrt(), places.sigmoid()),
            *(x.cos(), x.sin(), x.clamp(max=0.5), x @ x, torch.addmm(x, x, x, beta=2), x.T**2),
            *(values, x.gather(0, places), halves.mean(-1, True, dtype=x.dtype), (x > 0.5).sum(0)),
            *(
                x.exp(),
                x.sqrt(),
                x.tanh(),
                x[None] @ x[None],
                x.half(),
                torch.zeros_like(x).add_(x),
            ),
            *(
                F.layer_norm(x.T, (3,), x[0], eps=0.1),
                *torch.native_layer_norm(x, (3,), None, None, 0),
            ),
            x.new_empty(3, 3).copy_(halves).add_(2).index_copy_(0, places[0, :1], x[:1]),
        )
        return torch.cat([each.flatten() for each in results])

    replay = cpu_graph.capture(step, CPU)
    x.uniform_(), halves.uniform_()
    assert torch.equal(replay(), step())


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
