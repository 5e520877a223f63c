"""Smoothing. Static scales are also tested with `quantize_model`."""

import copy
import dataclasses

import pytest
import torch
from torch import nn
from transformers import BertConfig, BertModel

import riffle8 as r8
from riffle8.convert.calibration import calibrate
from riffle8.convert.linear_weights import find_weights, skipped_modules
from riffle8.convert.scheme import SCHEMES
from tests.support import every_model, relative_error, tiny_model
from tests.support.checkpoint_files import TOKENS, logits


def with_outliers(model):
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1:
            parameter.data.uniform_(0.5, 1.0)
            if "bias" not in name and "layernorm" in name:
                parameter.data[::16] *= 30
        elif name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight", "gate_proj.weight")):
            parameter.data[:, ::16] /= 30
    return model


def smoothed(model, samples=(TOKENS,), skip=()):
    """Smooth without quantizing, and name the layers whose inputs were scaled."""
    groups = find_weights(model, skipped_modules(model, skip), head=False)
    calibrate(model, groups, SCHEMES["int8"], samples)
    return {each.name for each in groups if getattr(each.layers[0], "smoothed", False)}


QKV = {"q_proj", "k_proj", "v_proj"}
LLAMA = QKV | {"o_proj", "gate_proj", "up_proj", "down_proj"}


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("llama", LLAMA),
        ("qwen2", LLAMA),  # biases
        ("qwen3", LLAMA),  # norms of queries and keys
        ("gemma2", LLAMA),  # norms that add one to their weight
        ("phi3", {"qkv_proj", "gate_up_proj", "down_proj"}),
        ("gpt2", {"c_attn", "c_proj", "c_fc"}),
        ("qwen3_moe", QKV | {"o_proj"}),
    ],
)
def test_smoothing_keeps_the_models_function(device, family, expected):
    model = with_outliers(tiny_model(family)).to(device)
    before, state = logits(model), model.state_dict()
    kept = copy.deepcopy(state)
    assert {name.rpartition(".")[2] for name in smoothed(model)} == expected
    assert relative_error(logits(model), before) < 1e-5
    assert all(torch.equal(state[name], kept[name]) for name in kept)
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_is_smoothed_too(device, dtype):
    assert len(smoothed(with_outliers(tiny_model(dtype=dtype)).to(device))) == 14


@torch.no_grad()
def test_a_norm_that_also_feeds_the_residual_is_left():
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
    model = with_outliers(BertModel(BertConfig(vocab_size=50, num_hidden_layers=1, **sizes))).eval()
    before = model(TOKENS).last_hidden_state
    assert smoothed(model) == {"encoder.layer.0.attention.output.dense"}
    assert relative_error(model(TOKENS).last_hidden_state, before) < 1e-5


@pytest.mark.parametrize(("activation", "expected"), [(nn.ReLU, {"2"}), (nn.GELU, set())])
def test_a_scale_passes_through_relu_but_not_gelu(activation, expected):
    model, x = nn.Sequential(nn.Linear(8, 32), activation(), nn.Linear(32, 4)), torch.randn(9, 8)
    before = model(x)
    assert smoothed(model, [x]) == expected
    assert relative_error(model(x), before) < 1e-5


def test_a_skipped_layer_and_those_that_share_its_input_are_left():
    model = with_outliers(tiny_model())
    before, skipped = logits(model), model.model.layers[0].self_attn.k_proj.weight.clone()
    assert len(smoothed(model, skip=["*.0.self_attn.k_proj"])) == 11
    assert torch.equal(model.model.layers[0].self_attn.k_proj.weight, skipped)
    assert relative_error(logits(model), before) < 1e-5


def test_calibration_cuts_the_error_that_outliers_cause(device):
    model, unseen = with_outliers(tiny_model()).to(device), TOKENS + 100
    expected = logits(model, unseen)
    samples = iter([TOKENS, {"input_ids": TOKENS + 40}])
    plain = r8.quantize_model(copy.deepcopy(model), "int8")
    calibrated = r8.quantize_model(model, "int8", calibration=samples)
    errors = [relative_error(logits(each, unseen), expected) for each in (calibrated, plain)]
    assert errors[0] < errors[1] / 2


def test_static_scales_are_those_of_the_smoothed_inputs():
    model, largest = with_outliers(tiny_model()), {}
    ours = r8.quantize_model(copy.deepcopy(model), "int8-static", calibration=[TOKENS])
    for name in smoothed(model):
        model.get_submodule(name).register_forward_pre_hook(
            lambda layer, args, name=name: largest.update({name: args[0].abs().max().item()})
        )
    logits(model)
    assert len(largest) == 14
    for name, amax in largest.items():
        assert ours.get_submodule(name).weight.inputs.scale == pytest.approx(amax / 127, rel=1e-4)


class Branching(nn.Module):
    """One norm and two layers, used as `rule(self, x)` says."""

    def __init__(self, rule):
        super().__init__()
        self.norm, self.a, self.b = nn.LayerNorm(32), nn.Linear(32, 32), nn.Linear(32, 32)
        self.norm.weight.data[::8] = 30
        self.rule = rule

    def forward(self, x):
        return self.rule(self, x)


def by_length(model, x):
    return (model.a if len(x) < 8 else model.b)(model.norm(x))


def residual_if_long(model, x):
    h = model.norm(x)
    return model.a(h) + model.b(h) + (h if len(x) >= 8 else 0)


def other_source_if_long(model, x):
    h = model.norm(x) if len(x) < 8 else x
    return model.a(h) + model.b(h)


def reads_weight_if_long(model, x):
    h = model.norm(x)
    return model.a(h) + model.b(h) + (x @ model.b.weight.T if len(x) >= 8 else 0)


def reads_gain(model, x):
    h = model.norm(x)
    return model.a(h) + model.b(h) + model.norm.weight


def muted_if_short(model, x):
    h = model.norm(x)
    return model.a(h) + model.b(h.roll(1, -1)) * (len(x) >= 8)


def clamped_out_of_reach(model, x):
    h = (model.norm(x) * (1 if len(x) < 8 else 1000)).clamp(-500, 500)
    return model.a(h) + model.b(h)


def also_returned(model, x):
    h = model.norm(x)
    return Result(model.a(h) + model.b(h), h.argmax(-1))


@dataclasses.dataclass
class Result:
    values: torch.Tensor
    choices: torch.Tensor


@pytest.mark.parametrize(
    ("rule", "lengths"),
    [
        (by_length, [4, 16]),
        (by_length, [4]),
        (residual_if_long, [4, 4, 16]),
        (other_source_if_long, [4, 16]),
        (reads_weight_if_long, [4, 16]),
        (reads_gain, [4]),
        (muted_if_short, [4]),
        (clamped_out_of_reach, [4]),
        (also_returned, [4]),
    ],
)
def test_no_fold_is_made_unless_every_reader_is_compensated(rule, lengths):
    model = Branching(rule)
    before = copy.deepcopy(model.state_dict())
    assert smoothed(model, (torch.randn(length, 32) for length in lengths)) == set()
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_a_fold_is_made_once_every_reader_is_compensated():
    model, x = Branching(lambda m, x: m.a(h := m.norm(x)) + m.b(h)), torch.randn(16, 32)
    before = model(x)
    assert smoothed(model, [x[:4], x]) == {"a", "b"}
    assert relative_error(model(x), before) < 1e-5


def test_a_tensor_that_leaves_its_block_is_not_scaled():
    block = Branching(lambda m, x: (m.a(h := m.norm(x)) + m.b(h), h))
    model = Branching(lambda m, x: m.block(x)[0])
    model.block = block
    assert smoothed(model, [torch.randn(4, 32)]) == set()


def test_a_reader_that_only_a_long_text_reaches_is_seen():
    model, tokens = with_outliers(tiny_model()), torch.randint(2, 211, (1, 80))
    model.model.layers[0].mlp.register_forward_hook(
        lambda mlp, args, y: y + args[0] if y.shape[1] > 64 else y
    )
    before = logits(model, tokens)
    names = {name.rpartition(".")[2] for name in smoothed(model, [tokens])}
    assert names == LLAMA - {"gate_proj", "up_proj"}
    assert relative_error(logits(model, tokens), before) < 1e-5


def test_a_users_hook_on_the_producer_keeps_its_meaning():
    model = Branching(lambda m, x: m.a(h := m.norm(x)) + m.b(h))
    model.norm.register_forward_hook(lambda norm, args, y: y + 1)
    assert smoothed(model, [torch.randn(4, 32)]) == set()


@pytest.mark.matrix
@pytest.mark.parametrize("model_type", every_model.CAUSAL_TYPES + every_model.ENCODER_TYPES)
@torch.no_grad()
def test_smoothing_keeps_the_function_of_every_type(model_type):
    model = every_model.build(model_type)
    unseen = every_model.sample_inputs(model, batch=3, tokens=20)
    before = model(**unseen)[0]
    smoothed(model, [every_model.sample_inputs(model)])
    assert relative_error(model(**unseen)[0], before) < 1e-4
