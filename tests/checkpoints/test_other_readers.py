"""What is saved, transformers and the servers read, or there is a warning."""

import re
import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file

import riffle8 as r8
from riffle8.checkpoints.convert import convert
from riffle8.convert.scheme import SCHEMES
from tests.support import every_model, relative_error, tiny_model
from tests.support.checkpoint_files import (
    FIXTURES,
    TOKENS,
    assert_same_model,
    edit_config,
    edit_tensors,
    logits,
    read_config,
    stored_tensors,
)
from tests.support.moe_models import moe_model

RELEASED = sorted((FIXTURES.parent / "released_checkpoints").glob("*/"))
WIDE = {"hidden_size": 128, "head_dim": 32, "num_hidden_layers": 1}


def notes_of(write, *arguments, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        write(*arguments, **options)
    return " ".join(str(each.message) for each in caught)


def read_by_transformers(folder):
    pytest.importorskip("compressed_tensors")
    auto = transformers.AutoModelForCausalLM
    model, report = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def is_ignored(folder, name):
    """As vLLM and SGLang decide it."""
    entries = read_config(folder)["quantization_config"]["ignore"]
    return any(re.match(each[3:], name) if each[:3] == "re:" else each == name for each in entries)


def weight_names(folder):
    return {name for name in stored_tensors(folder) if not name.endswith("_scale")}


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("scheme", ["fp8", "int8"])
def test_experts_that_transformers_reads_only_as_floats(tmp_path, family, dtype, scheme):
    source = tmp_path / "float"
    moe_model(family, dtype).save_pretrained(source)
    model = r8.load(source, scheme, device="cpu")
    assert "only as floats" in notes_of(r8.save, model, tmp_path / "saved")
    assert "only as floats" in notes_of(
        convert, str(source), tmp_path / "converted", r8.Scheme(scheme)
    )
    name = next(name for name, each in model.named_modules() if isinstance(each, r8.Experts))
    for folder in (tmp_path / "saved", tmp_path / "converted"):
        assert weight_names(folder) == weight_names(source)
        assert is_ignored(folder, f"{name}.0.gate_proj")
        assert_same_model(r8.load(folder, device="cpu"), model)
    theirs = read_by_transformers(tmp_path / "saved").get_submodule(name)
    for key, parameter in model.get_submodule(name).named_parameters():
        assert torch.equal(theirs.get_parameter(key), parameter + 0)


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss"])
@pytest.mark.parametrize("scheme", ["fp8", r8.Scheme("fp8", (24, 48))], ids=["rows", "blocks"])
def test_compact_writes_their_codes_with_a_warning(tmp_path, family, scheme):
    model = r8.quantize_model(moe_model(family), scheme)
    assert "fills in random ones" in notes_of(r8.save, model, tmp_path, compact=True)
    assert {
        each.itemsize
        for name, each in stored_tensors(tmp_path).items()
        if ".experts.0." in name and name.endswith("weight")
    } == {1}
    assert_same_model(r8.load(tmp_path, device="cpu"), model)


def test_codes_that_floats_would_not_restore_are_written_as_codes(tmp_path):
    model = r8.quantize_model(moe_model("granitemoe"), r8.Scheme("fp8", "tensor"))
    assert "fills in random ones" in notes_of(r8.save, model, tmp_path)
    assert_same_model(r8.load(tmp_path, device="cpu"), model)


@pytest.mark.parametrize("family", ["gpt_oss", "granitemoe", "llama4_text", "mixtral", "qwen3_moe"])
def test_16_bit_experts_are_listed_and_read(tmp_path, family):
    source, skip = tmp_path / "float", ["*.experts"]
    moe_model(family).save_pretrained(source)
    model = r8.load(source, "fp8", device="cpu", skip=skip)
    assert not notes_of(r8.save, model, tmp_path / "saved")
    assert not notes_of(convert, str(source), tmp_path / "converted", skip=skip)
    for folder in (tmp_path / "saved", tmp_path / "converted"):
        for name, _ in model.named_modules():
            if name.endswith((".experts", "_proj")):
                assert is_ignored(folder, f"{name}.0.up_proj") == name.endswith(".experts")
        assert_same_model(r8.load(folder, device="cpu"), model)
        assert relative_error(logits(read_by_transformers(folder)), logits(model)) < 0.015


def test_a_reader_that_leaves_out_the_head_finds_the_float_layers(tmp_path):
    pytest.importorskip("compressed_tensors")
    original = transformers.BertForPreTraining(every_model.build("encoder:bert").config).eval()
    original.save_pretrained(tmp_path / "float")
    # As BERT is published: the class that it names has no pooler, so that stays in floats.
    edit_config(tmp_path / "float", architectures=["BertForMaskedLM"])
    notes_of(convert, str(tmp_path / "float"), tmp_path / "out", skip=["*.0.output.dense"])
    theirs, report = transformers.AutoModel.from_pretrained(
        tmp_path / "out", output_loading_info=True
    )
    assert not report["missing_keys"]
    assert 0 < relative_error(theirs(TOKENS).pooler_output, original.bert(TOKENS)[1]) < 0.015


def test_a_reader_that_adds_a_tied_head_finds_the_float_layers(tmp_path):
    model = tiny_model(tie_word_embeddings=True)
    r8.save(r8.quantize_model(model.model, "fp8", skip=["*.0.mlp.down_proj"]), tmp_path)
    assert relative_error(logits(read_by_transformers(tmp_path)), logits(model)) < 0.015


def test_a_vision_tower_keeps_its_sources_names(tmp_path):
    source, released = tmp_path / "float", FIXTURES.parent / "released_checkpoints" / "gemma3"
    config = transformers.AutoConfig.from_pretrained(released)
    del config.quantization_config
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(source)

    def as_published(tensors):
        for name in [name for name in tensors if "vision_model" not in name]:
            tensors[name.replace("vision_tower.", "vision_tower.vision_model.")] = tensors.pop(name)

    edit_tensors(source, as_published)
    r8.save(r8.load(source, "fp8", skip=["*.fc1"]), tmp_path / "saved")
    assert weight_names(tmp_path / "saved") == weight_names(source)
    assert is_ignored(tmp_path / "saved", "vision_tower.vision_model.encoder.layers.0.mlp.fc1")


@pytest.mark.parametrize(
    ("family", "scheme", "skip", "message"),
    [
        ("llama", "fp8", ["*.k_proj"], "multiply some layers as one"),
        ("llama", "fp8", ["*.0.mlp.up_proj"], "multiply some layers as one"),
        ("llama", "fp8", ["*.[qkv]_proj", "*.down_proj"], None),
        ("llama", r8.Scheme(head=True), [], "8-bit head"),
        ("llama", "fp8-block", [], r"do not divide .*self_attn\.k_proj"),
        ("llama", "fp8-block", ["*.[qkv]_proj"], None),
        ("llama", r8.Scheme("fp8", (128, 128), None), ["*_attn"], "SGLang refuses weight-only"),
        ("qwen3_moe", "fp8", [], None),
        ("qwen3_moe", "fp8-weight-only", [], "vLLM and SGLang refuse weight-only experts"),
        ("qwen3_moe", "int8", [], "SGLang refuses INT8 experts"),
        ("qwen3_moe", "int8", [], "transformers reads 8-bit experts only in FP8"),
    ],
    ids=str,
)
def test_what_a_server_refuses_is_warned_of(tmp_path, family, scheme, skip, message):
    source = tmp_path / "float"
    tiny_model(family, **WIDE).save_pretrained(source)
    model = r8.load(source, scheme, skip=skip)
    notes = [notes_of(r8.save, model, tmp_path / "saved")]
    if isinstance(scheme, str):
        resolved = SCHEMES[scheme]
        notes.append(notes_of(convert, str(source), tmp_path / "converted", resolved, skip=skip))
    assert all(re.search(message, each) if message else not each for each in notes)


def test_an_8_bit_head_is_a_target_by_name(tmp_path):
    notes_of(r8.save, r8.quantize_model(tiny_model(), r8.Scheme(head=True)), tmp_path)
    [group] = read_config(tmp_path)["quantization_config"]["config_groups"].values()
    assert group["targets"] == ["Linear", "lm_head"]


def test_a_layer_that_others_keep_in_float32_is_warned_of(tmp_path):
    config = transformers.T5Config(vocab_size=8, d_model=8, d_ff=8, num_layers=1)
    model = r8.quantize_model(transformers.T5Model(config), "fp8")
    assert re.search(r"_keep_in_fp32_modules.*\.wo ", notes_of(r8.save, model, tmp_path))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("folder", RELEASED, ids=lambda folder: folder.name)
def test_what_the_first_release_wrote_loads_and_converts(folder, tmp_path):
    expected = load_file(folder / "expected.safetensors")
    convert(str(folder), tmp_path)
    for each in (folder, tmp_path):
        widened = logits(r8.load(each, skip=["*"]), expected["input_ids"])
        assert relative_error(widened, expected["logits_weight_only"]) < 1e-5
    model = r8.load(folder)
    assert 0 < relative_error(logits(model, expected["input_ids"]), widened) < 0.15


def test_transformers_generates_with_an_8_bit_encoder_as_the_warning_says(tmp_path):
    pytest.importorskip("compressed_tensors")
    sizes = {
        f"{side}_{key}": n
        for side in ("encoder", "decoder")
        for key, n in (("layers", 1), ("ffn_dim", 64))
    }
    original = transformers.BartForConditionalGeneration(
        transformers.BartConfig(vocab_size=211, d_model=64, **sizes)
    )
    model = r8.quantize_model(original.eval(), "fp8-weight-only")
    with pytest.warns(UserWarning, match=r"generate fails on an 8-bit encoder.*model\.encoder"):
        r8.save(model, tmp_path)
    widening = transformers.CompressedTensorsConfig(dequantize=True)
    theirs = type(model).from_pretrained(tmp_path, quantization_config=widening)
    assert torch.equal(*(each.generate(TOKENS, max_new_tokens=4) for each in (model, theirs)))
