"""Experts on disk, where each matrix is a linear layer of its own."""

import pytest
import torch

import riffle8 as r8
from riffle8.checkpoints.convert import convert
from riffle8.convert.scheme import SCHEMES
from tests.support import E4M3, relative_error, tiny_model
from tests.support.checkpoint_files import (
    assert_same_model,
    edit_config,
    edit_tensors,
    logits,
    packed_values,
    stored_tensors,
)
from tests.support.moe_models import FAMILIES, moe_model

EXPERTS = "model.layers.1.mlp.experts"
UP = f"{EXPERTS}.1.up_proj"

pytestmark = pytest.mark.filterwarnings("ignore:.*riffle8 reads them")


def export(folder, block=None, input_scale=None, family="qwen3_moe", **changes):
    """The `fp8` format by hand, with random codes in the experts alone. Gives their values."""
    moe_model(family, torch.bfloat16, **changes).save_pretrained(folder)
    values = {}

    def quantize(tensors):
        for index, key in enumerate([key for key in tensors if ".experts." in key]):
            name, (n, k) = key.removesuffix(".weight"), tensors[key].shape
            rows, columns = block or (n, k)
            tensors[key] = torch.randint(-128, 128, (n, k)).to(E4M3)
            scale = 2.0 ** torch.randint(-12, -9, (-(-n // rows), -(-k // columns)))
            tensors[f"{name}.weight_scale{'_inv' * bool(block)}"] = scale
            if input_scale:
                tensors[f"{name}.input_scale"] = torch.tensor(input_scale(index))
            spread = scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:n, :k]
            values[name] = tensors[key].float() * spread

    edit_tensors(folder, quantize)
    scheme = "static" if input_scale else "dynamic"
    config = {"quant_method": "fp8", "activation_scheme": scheme, "weight_block_size": block}
    edit_config(folder, quantization_config=config)
    return values


@pytest.mark.parametrize("block", [None, (16, 16), (24, 48), (128, 32)], ids=str)
@pytest.mark.parametrize("family", ["qwen3_moe", "deepseek_v3"])
def test_each_matrix_keeps_its_codes_and_scales(tmp_path, device, family, block):
    values = export(tmp_path / "source", block, family=family)
    model = r8.load(tmp_path / "source", device=device)
    r8.save(model, tmp_path / "saved")
    for each in (model, r8.load(tmp_path / "saved", device=device)):
        found = packed_values(each)
        assert found.keys() == values.keys()
        assert all(torch.equal(found[name], values[name]) for name in values)
        assert torch.equal(logits(each), logits(model))


@pytest.mark.parametrize(
    "scheme", [SCHEMES["fp8-block"], r8.Scheme("int8", "tensor")], ids=["block", "tensor"]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_loading_converting_and_saving_agree(tmp_path, device, family, scheme):
    source = tmp_path / "float"
    original = moe_model(family, torch.bfloat16)
    original.save_pretrained(source, max_shard_size="60KB")
    model = r8.load(source, scheme, device=device)
    assert isinstance(model.get_submodule(EXPERTS), r8.Experts)
    assert_same_model(
        model, r8.quantize_model(type(original).from_pretrained(source).to(device), scheme)
    )
    r8.save(model, tmp_path / "saved")
    convert(str(source), tmp_path / "converted", scheme)
    shapes = {name: each.shape for name, each in stored_tensors(source).items()}
    for folder in (tmp_path / "saved", tmp_path / "converted"):
        assert_same_model(r8.load(folder, device=device), model)
        stored = stored_tensors(folder)
        assert {name: each.shape for name, each in stored.items() if "_scale" not in name} == shapes
        assert all(stored[name].itemsize == 1 for name in shapes if ".experts." in name)


def test_a_float_checkpoint_of_whole_stacks(tmp_path):
    original = tiny_model("qwen3_moe", torch.bfloat16)
    original.save_pretrained(tmp_path / "float", save_original_format=False)
    assert f"{EXPERTS}.down_proj" in stored_tensors(tmp_path / "float")
    convert(str(tmp_path / "float"), tmp_path / "converted")
    for folder in ("float", "converted"):
        model = r8.load(tmp_path / folder, "fp8" if folder == "float" else "auto", device="cpu")
        assert_same_model(model, r8.quantize_model(original, "fp8"))


def test_a_family_whose_own_checkpoints_hold_whole_stacks(tmp_path):
    model = tiny_model("granitemoe", num_local_experts=4)
    model.save_pretrained(tmp_path / "float")
    convert(str(tmp_path / "float"), tmp_path / "converted")
    r8.save(r8.quantize_model(model, "fp8"), tmp_path / "saved")
    assert any(isinstance(each, r8.Experts) for each in model.modules())
    for folder in ("saved", "converted"):
        assert_same_model(r8.load(tmp_path / folder, device="cpu"), model)


def export_stacks(folder, family, block, turned, codes_name, scale_name, spell):
    """Random codes as 3-D tensors. Gives their values as the model holds them."""
    model, values = moe_model(family), {}
    model.save_pretrained(folder, save_original_format=False)
    is_held_turned = family in ("gpt_oss", "llama4_text")

    def quantize(tensors):
        for name in [name for name, each in tensors.items() if each.dim() == 3]:
            held = tensors.pop(name)
            count, n, k = (held.mT if is_held_turned else held).shape
            rows, columns = block[0] or n, block[1] or k
            codes = torch.randint(-128, 128, (count, n, k)).to(E4M3)
            scale = 2.0 ** torch.randint(-12, -9, (count, -(-n // rows), -(-k // columns)))
            spread = scale.repeat_interleave(rows, 1).repeat_interleave(columns, 2)[:, :n, :k]
            values[name] = (codes.float() * spread).mT if is_held_turned else codes.float() * spread
            tensors[name + codes_name] = (codes.mT if turned else codes).contiguous()
            tensors[name + scale_name] = spell(scale.mT if turned else scale).contiguous()

    edit_tensors(folder, quantize)
    config = {"quant_method": "fp8", "weight_block_size": block if all(block) else None}
    edit_config(
        folder, quantization_config={"quant_method": "fbgemm_fp8"} if block == (1, 0) else config
    )
    return values


@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
@pytest.mark.parametrize(
    ("block", "codes_name", "scale_name", "spell"),
    [
        ((16, 16), "", "_scale_inv", torch.clone),
        ((1, 0), "", "_scale", torch.clone),
        ((1, 0), "", "_scale", lambda scale: scale.mT),
        ((1, 0), ".weight", ".weight_scale", torch.squeeze),
        ((0, 0), "", "_weight_scale", torch.squeeze),
    ],
    ids=["blocks", "rows", "rows-turned", "rows-flat", "whole"],
)
def test_8_bit_stacks_in_either_orientation(
    tmp_path, family, turned, block, codes_name, scale_name, spell
):
    values = export_stacks(
        tmp_path / "source", family, block, turned, codes_name, scale_name, spell
    )
    convert(str(tmp_path / "source"), tmp_path / "converted")
    for folder in ("source", "converted"):
        model = r8.load(tmp_path / folder, device="cpu")
        assert len(values) == 4
        for name, expected in values.items():
            assert torch.equal(model.get_parameter(name).dequantize(), expected)


def test_llama_4_is_stored_as_one_matrix_for_each_expert(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = r8.quantize_model(moe_model("llama4_text"), "fp8")
    r8.save(model, tmp_path)
    codes = stored_tensors(tmp_path)["model.layers.0.feed_forward.experts.3.up_proj.weight"]
    assert (codes.shape, codes.dtype) == ((96, 64), E4M3)
    assert_same_model(r8.load(tmp_path, device="cpu"), model)
    assert relative_error(logits(type(model).from_pretrained(tmp_path)), logits(model)) < 0.015


def test_float_experts_beside_8_bit_layers_stay_floats(tmp_path):
    model = r8.quantize_model(tiny_model("qwen3_moe"), "fp8", skip=["*.0.mlp.experts"])
    r8.save(model, tmp_path)
    assert_same_model(r8.load(tmp_path, device="cpu"), model)


def test_static_input_scales_are_kept_if_the_experts_agree(tmp_path):
    export(tmp_path / "same", input_scale=lambda index: 0.25)
    stack = r8.load(tmp_path / "same", device="cpu").get_submodule(EXPERTS).down_proj
    assert stack.inputs == r8.InputRule("tensor", 0.25)
    export(tmp_path / "other", input_scale=lambda index: 0.25 + index)
    with pytest.warns(UserWarning, match="different static input scales"):
        model = r8.load(tmp_path / "other", device="cpu", dtype=torch.float32)
    with pytest.warns(UserWarning, match="different static input scales"):
        widened = r8.load(tmp_path / "other", device="cpu", dtype=torch.float32, skip=["*"])
    assert model.get_submodule(EXPERTS).down_proj.inputs == r8.InputRule()
    assert 0 < relative_error(logits(model), logits(widened)) < 0.1


def without(*parts):
    def edit(tensors):
        for name in [name for name in tensors if all(part in name for part in parts)]:
            del tensors[name]

    return edit


def as_floats(*parts):
    def edit(tensors):
        without(*parts, "_scale")(tensors)
        tensors |= {k: v.float() for k, v in tensors.items() if all(part in k for part in parts)}

    return edit


def one_more(tensors):
    for part in ("weight", "weight_scale"):
        tensors[f"{EXPERTS}.4.up_proj.{part}"] = tensors[f"{UP}.{part}"].clone()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without(UP), f"lacks the tensor {UP}.weight"),
        (without(EXPERTS, "up_proj"), "lacks the experts' up_proj"),
        (without(EXPERTS), f"lacks the tensor {EXPERTS}"),
        (one_more, "but only 4 experts"),
        (as_floats(UP), f"{UP}.weight .* is not 8-bit, but others"),
        (as_floats(EXPERTS, "down_proj"), "not all matrices of its expert are"),
        (lambda t: t.update({f"{UP}.weight": t[f"{UP}.weight"][1:]}), r"\(31, 64\), not"),
        (lambda t: t.update({f"{UP}.input_scale": torch.ones(1)}), "has another scheme"),
        (lambda t: t.update({f"{UP}.bias": torch.ones(32)}), "does not explain"),
    ],
)
def test_damaged_experts_are_named(tmp_path, damage, message):
    export(tmp_path)
    edit_tensors(tmp_path, damage)
    with pytest.raises(r8.CheckpointError, match=message):
        r8.load(tmp_path)
