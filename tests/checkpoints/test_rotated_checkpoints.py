"""Rotated models on disk and across ranks. No reader may take their codes for plain ones."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

import riffle8 as r8
from riffle8.checkpoints.convert import convert
from riffle8.checkpoints.summary import summarize
from riffle8.convert.scheme import SCHEMES
from tests.support import assert_same_packed, relative_error, tiny_model
from tests.support.checkpoint_files import (
    TOKENS,
    assert_same_model,
    edit_quantization,
    edit_tensors,
    logits,
    read_config,
    stored_tensors,
)
from tests.support.moe_models import moe_model
from tests.support.several_ranks import on_ranks

ROTATED, Q = "int8-rotated", "model.layers.0.self_attn.q_proj"

pytestmark = pytest.mark.filterwarnings("ignore:only riffle8 reads a rotated")


@pytest.fixture
def saved(tmp_path):
    r8.save(r8.quantize_model(tiny_model(), ROTATED), tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize("family", ["gpt2", "phi3", "qwen3_moe", "gpt_oss", "llama4_text"])
def test_loading_converting_and_saving_agree(tmp_path, family):
    original = moe_model(family)
    original.save_pretrained(tmp_path / "float")
    model = r8.quantize_model(original, ROTATED)
    assert {each.rotation for each in model.parameters() if type(each) is r8.PackedTensor} == {64}
    r8.save(model, tmp_path / "saved")
    convert(str(tmp_path / "float"), tmp_path / "converted", SCHEMES[ROTATED])
    convert(str(tmp_path / "saved"), tmp_path / "copied")
    assert_same_model(r8.load(tmp_path / "float", ROTATED, device="cpu"), model)
    for folder in ("saved", "converted", "copied"):
        assert_same_model(r8.load(tmp_path / folder, device="cpu"), model)


@pytest.mark.parametrize(
    "scheme",
    [
        r8.Scheme("int8", static=True, head=True, rotation=64),
        r8.Scheme("fp8", (1, 64), inputs=None, rotation=64),
    ],
    ids=["static", "weight-only"],
)
def test_other_rotated_schemes_are_near_the_original_and_come_back(tmp_path, scheme):
    model = tiny_model()
    model.model.embed_tokens.weight.data[:, 5] *= 20
    expected = logits(model)
    r8.save(r8.quantize_model(model, scheme, calibration=[TOKENS]), tmp_path)
    assert relative_error(logits(model), expected) < 0.1
    assert_same_model(r8.load(tmp_path, device="cpu"), model)


def test_only_a_rotated_checkpoint_has_the_second_format(tmp_path):
    with pytest.warns(UserWarning, match=r"only riffle8 reads a rotated.*'fp8' is the scheme"):
        r8.save(r8.quantize_model(tiny_model(), ROTATED), tmp_path / "new")
    r8.save(r8.quantize_model(tiny_model(), "int8"), tmp_path / "old")
    new, old = (read_config(tmp_path / each)["quantization_config"] for each in ("new", "old"))
    assert [each["riffle8"]["format_version"] for each in (new, old)] == [2, 1]
    assert new["config_groups"]["group_0"]["format"] == "int-quantized-rotated"
    assert not any("rotat" in name for name in stored_tensors(tmp_path / "old"))
    assert summarize(str(tmp_path / "new")).schemes[0].weight_scales == "per row, rotated by 64"


@pytest.mark.parametrize("layers", ["all", "one"])
def test_transformers_refuses_it(tmp_path, layers):
    pytest.importorskip("compressed_tensors")
    model = r8.quantize_model(tiny_model(), "int8", skip=["*" if layers == "all" else "*.1.mlp"])
    r8.save(r8.quantize_model(model, ROTATED), tmp_path)
    with pytest.raises(ValueError, match="int-quantized-rotated"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_format_and_tensors_that_disagree_are_refused(saved):
    edit_tensors(saved, lambda tensors: tensors[f"{Q}.weight_rotation"].fill_(256))
    with pytest.raises(r8.CheckpointError, match=r"weight_rotation.* must hold the one number 64"):
        r8.load(saved)
    edit_tensors(saved, lambda tensors: tensors.pop(f"{Q}.weight_rotation"))
    with pytest.raises(r8.CheckpointError, match=f"lacks the tensor {Q}.weight_rotation"):
        r8.load(saved)
    edit_quantization(saved, lambda fields: fields["config_groups"]["group_0"].pop("format"))
    with pytest.raises(r8.CheckpointError, match="marks rotated codes, but their format does not"):
        r8.load(saved)


def test_its_tensors_update_a_model_with_or_without_rotation(saved):
    source = r8.load(saved, device="cpu")
    weight = source.get_submodule(Q).weight
    rotated, plain = (r8.quantize_model(tiny_model(), each) for each in (ROTATED, "int8"))
    for model in (rotated, plain):
        model.load_state_dict(stored_tensors(saved))
    assert_same_model(rotated, source)
    assert_same_packed(plain.get_submodule(Q).weight, r8.quantize(weight.dequantize(), "int8"))


def agree_on_ranks(folder):
    """Of the MLP's inputs a rank has a whole run, and of attention's output half of one."""
    whole = r8.load(folder / "saved", device="cpu")
    with pytest.warns(UserWarning, match="ends inside a rotated run of 64"):
        parts = [r8.parallelize(copy.deepcopy(whole), dist.group.WORLD)]
    with pytest.warns(UserWarning, match="ends inside a rotated run of 64"):
        parts.append(r8.load(folder / "saved", device="cpu", mesh=dist.group.WORLD))
    with warnings.catch_warnings(action="error"):
        parts.append(r8.load(folder / "float", ROTATED, device="cpu", mesh=dist.group.WORLD))
    codes = whole.model.layers[0].mlp.down_proj.weight.codes.chunk(2, 1)[dist.get_rank()]
    for part in parts:
        assert torch.equal(part.model.layers[0].mlp.down_proj.weight.codes, codes)
        assert relative_error(logits(part), logits(whole)) < 0.04


def test_two_ranks_agree_with_one(tmp_path):
    model = tiny_model()
    model.save_pretrained(tmp_path / "float")
    r8.save(r8.quantize_model(model, ROTATED), tmp_path / "saved")
    on_ranks(2, agree_on_ranks, tmp_path)
