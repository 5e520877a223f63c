"""Experts that are transposed, have biases, or have another gate or none."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist

import riffle8 as r8
from riffle8.checkpoints.convert import convert
from riffle8.convert.scheme import SCHEMES
from riffle8.nn import experts as plain_experts
from tests.support import relative_error
from tests.support.checkpoint_files import TOKENS, assert_same_model, logits
from tests.support.fused_pairs import assert_same_text, pair_of
from tests.support.moe_models import moe_model
from tests.support.several_ranks import on_ranks

FAMILIES = ["gpt_oss", "llama4_text", "aria_text", "nemotron_h"]
EXACT_INPUTS = r8.Scheme("int8", inputs=None)

pytestmark = pytest.mark.filterwarnings("ignore:.*riffle8 reads them")


def float_model(family):
    model = moe_model(family)
    if any(type(each).__name__ == "AriaGroupedExpertsGemm" for each in model.modules()):
        pytest.skip("this release of transformers gives Aria experts of their own kind")
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            parameter.data.normal_()
    return model


def experts_of(model):
    return [each for each in model.modules() if isinstance(each, r8.Experts)]


def with_the_same_values(original, scheme):
    model = r8.quantize_model(copy.deepcopy(original), scheme)
    original.load_state_dict(model.state_dict())
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_they_compute_what_transformers_does(device, family):
    original = float_model(family).to(device)
    model = with_the_same_values(original, EXACT_INPUTS)
    assert isinstance(experts_of(model)[0].down_proj, r8.PackedTensor)
    assert relative_error(logits(model), logits(original)) < 1e-5
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(each), logits(model))
    gradients = []
    for each in (model, original):
        each(TOKENS.to(device)).logits.square().mean().backward()
        gradients.append(each.get_input_embeddings().weight.grad)
    assert relative_error(*gradients) < 1e-4


@pytest.mark.parametrize("family", FAMILIES[:2])
def test_rounded_inputs_and_generation(device, family):
    original = float_model(family).to(device)
    model = r8.quantize_model(copy.deepcopy(original), "int8", skip=["*.self_attn"])
    assert 0 < relative_error(logits(model), logits(original)) < 0.1
    assert_same_text(*pair_of(original, device=device), input_ids=TOKENS.to(device))


def test_a_choice_outside_the_experts_adds_no_bias():
    [layer, _] = experts_of(r8.quantize_model(float_model("gpt_oss"), EXACT_INPUTS))
    x, weights = torch.randn(2, 64), torch.ones(2, 2)
    y = layer(x, torch.tensor([[1, 4], [-1, 9]]), weights)
    assert torch.equal(y[0], layer(x[:1], torch.tensor([[1]]), weights[:1, :1])[0])
    assert not y[1].any()


def test_llama_4_multiplies_only_the_routed_rows(monkeypatch):
    model, offsets = r8.quantize_model(float_model("llama4_text"), "int8"), []
    multiply = plain_experts.grouped_linear
    monkeypatch.setattr(
        plain_experts, "grouped_linear", lambda *a: offsets.append(a[4]) or multiply(*a)
    )
    logits(model)
    assert [int(each[-1]) for each in offsets] == [TOKENS.numel() * 2] * 4


@pytest.mark.parametrize("family", FAMILIES[:2])
def test_no_value_is_read_on_the_host(family):
    [layer, _] = experts_of(r8.quantize_model(float_model(family), "fp8"))
    inputs = (torch.randn(8, 64), torch.randint(4, (8, 2)), torch.rand(8, 2))
    inputs = inputs[:1] if family == "llama4_text" else inputs
    with torch.no_grad():  # tracing fails at any branch or shape that depends on a value
        traced = torch.compile(layer, fullgraph=True, backend="aot_eager")
        assert torch.equal(traced(*inputs), layer(*inputs))


@pytest.mark.parametrize("scheme", ["fp8", "fp8-block"])
@pytest.mark.parametrize("family", FAMILIES)
def test_loading_converting_and_saving_agree(tmp_path, family, scheme):
    original, resolved = float_model(family), SCHEMES[scheme]
    original.save_pretrained(tmp_path / "float")
    model = r8.quantize_model(original, scheme)
    assert_same_model(r8.load(tmp_path / "float", scheme, device="cpu"), model)
    r8.save(model, tmp_path / "saved")
    convert(str(tmp_path / "float"), tmp_path / "converted", resolved, compact=True)
    for folder in ("saved", "converted"):
        assert_same_model(r8.load(tmp_path / folder, device="cpu"), model)


def agree_on_ranks(folder):
    for family in FAMILIES[:2]:
        floats = r8.load(folder / family / "float", skip=["*"], device="cpu")
        whole = r8.quantize_model(copy.deepcopy(floats), EXACT_INPUTS)
        parts = [r8.parallelize(copy.deepcopy(whole), dist.group.WORLD)]
        for name in ("float", "saved", "compact"):
            scheme = EXACT_INPUTS if name == "float" else "auto"
            parts.append(
                r8.load(folder / family / name, scheme, device="cpu", mesh=dist.group.WORLD)
            )
        for part in parts:
            assert (
                2 * experts_of(part)[0].down_proj.numel() == experts_of(whole)[0].down_proj.numel()
            )
            assert relative_error(logits(part), logits(whole)) < 1e-5, family
        expected = logits(floats)
        assert relative_error(logits(r8.parallelize(floats, dist.group.WORLD)), expected) < 1e-5


def test_two_ranks_agree_with_one(tmp_path):
    for family in FAMILIES[:2]:
        model = float_model(family)
        model.save_pretrained(tmp_path / family / "float")
        r8.save(r8.quantize_model(model, EXACT_INPUTS), tmp_path / family / "saved")
        r8.save(model, tmp_path / family / "compact", compact=True)
    on_ranks(2, agree_on_ranks, tmp_path)
