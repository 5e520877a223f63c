import copy
import json
import pickle
import shutil
import subprocess
import sys
import weakref

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import riffle8 as r8
from riffle8.checkpoints.files import StoredTensor
from tests.support import tiny_model
from tests.support.checkpoint_files import (
    FIXTURES,
    TOKENS,
    assert_same_model,
    assert_same_tensors,
    edit_config,
    edit_tensors,
    logits,
    packed_layers,
    read_config,
    stored_tensors,
    write_tokenizer,
)
from tests.support.text_models import tiny_bert, tiny_t5


@pytest.fixture
def folder(tmp_path):
    tiny_model(dtype=torch.bfloat16).save_pretrained(tmp_path / "model")
    write_tokenizer(tmp_path / "model")
    return tmp_path / "model"


def through_the_door(folder, *scheme, skip=(), fuse=True, kind=AutoModelForCausalLM, **options):
    config = r8.Riffle8Config(*scheme, skip=skip, fuse=fuse)
    return kind.from_pretrained(folder, quantization_config=config, **options)


@pytest.mark.parametrize(
    ("family", "changes", "scheme"),
    [
        ("llama", {"tie_word_embeddings": True}, "fp8-block"),
        ("llama", {"tie_word_embeddings": True}, r8.Scheme("int8", head=True)),
        ("gpt2", {}, "fp8"),
        ("qwen3_moe", {}, "int8"),
    ],
    ids=str,
)
def test_the_config_gives_the_model_of_load(tmp_path, device, graphs, family, changes, scheme):
    tiny_model(family, torch.bfloat16, **changes).save_pretrained(tmp_path, max_shard_size="60KB")
    model = through_the_door(tmp_path, scheme, skip=["*.0.mlp"], device_map=device)
    expected = r8.load(tmp_path, scheme, skip=["*.0.mlp"], device=device)
    assert_same_model(model, expected)
    assert r8.explain(model) == r8.explain(expected)
    assert len(list(model.parameters())) == len(list(expected.parameters()))
    replays = []
    for each in (model, expected):
        graphs.replayed = 0
        each.generate(TOKENS[:1].to(device), max_new_tokens=5, do_sample=False)
        replays.append(graphs.replayed)
    assert replays[0] == replays[1]


def test_the_default_scheme_and_fuse(folder, monkeypatch):
    monkeypatch.setattr("riffle8.integrations.config.default_scheme", lambda device: "fp8-block")
    model = through_the_door(folder, fuse=False)
    assert_same_model(model, r8.load(folder, "fp8-block", device="cpu", fuse=False))
    assert "fusion was not asked for" in r8.explain(model)


def test_one_float_weight_is_held_at_a_time(folder, monkeypatch):
    read, weights, held = StoredTensor.read, [], []

    def watched(self, *arguments):
        tensor = read(self, *arguments)
        if "_proj" in self.name:
            weights.append(weakref.ref(tensor.untyped_storage()))
            held.append(sum(each() is not None for each in weights))
        return tensor

    monkeypatch.setattr(StoredTensor, "read", watched)
    through_the_door(folder)
    assert held == [1] * 14


def test_the_model_bears_no_mark_of_its_quantizer(folder, tmp_path):
    model = through_the_door(folder)
    model.config.save_pretrained(tmp_path / "config")
    assert "riffle8" not in (tmp_path / "config" / "config.json").read_text()
    assert_same_model(pickle.loads(pickle.dumps(model)), model)
    assert model.float().dtype == torch.float32
    gone = weakref.ref(model)
    del model
    assert gone() is None


@pytest.mark.parametrize("name", sorted(each.name for each in FIXTURES.iterdir() if each.is_dir()))
def test_an_8_bit_checkpoint_keeps_its_scheme(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "compressed_tensors", None)
    with pytest.warns(UserWarning, match="keeps its own scheme"):
        model = through_the_door(FIXTURES / name, "int8-weight-only")
    assert_same_model(model, r8.load(FIXTURES / name, device="cpu"))


def test_a_format_that_is_not_8_bit_is_refused(folder):
    edit_config(folder, quantization_config={"quant_method": "gptq", "bits": 4})
    with pytest.raises(r8.CheckpointError, match="is 'gptq'"):
        through_the_door(folder)


def test_codes_in_a_pickle_are_refused(folder, tmp_path):
    r8.load(folder, "int8").save_pretrained(tmp_path / "int8")
    torch.save(stored_tensors(tmp_path / "int8"), tmp_path / "int8" / "pytorch_model.bin")
    (tmp_path / "int8" / "model.safetensors").unlink()
    with pytest.raises(r8.CheckpointError, match="only from safetensors"):
        through_the_door(tmp_path / "int8")


def test_a_new_head_is_initialized_and_stays_float(tmp_path):
    tiny_bert("BertForMaskedLM").save_pretrained(tmp_path / "base")
    kind = transformers.AutoModelForSequenceClassification
    model, report = through_the_door(tmp_path / "base", kind=kind, output_loading_info=True)
    assert {"classifier.weight", "bert.pooler.dense.weight"} <= set(report["missing_keys"])
    assert "cls.predictions.bias" in report["unexpected_keys"]
    assert (type(model.bert.pooler.dense), len(packed_layers(model))) == (torch.nn.Linear, 12)
    model.save_pretrained(tmp_path / "two")
    options = {"num_labels": 5, "ignore_mismatched_sizes": True}
    assert logits(through_the_door(tmp_path / "two", kind=kind, **options)).shape == (2, 5)
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        through_the_door(tmp_path / "two", kind=kind, num_labels=5)


def test_other_files_than_the_usual_safetensors(folder):
    expected, plain = r8.load(folder, "fp8", device="cpu"), tiny_model(dtype=torch.bfloat16)
    (folder / "model.safetensors").rename(folder / "model.half.safetensors")
    assert_same_model(through_the_door(folder, "fp8", variant="half"), expected)
    torch.save(plain.state_dict(), folder / "pytorch_model.bin")
    assert_same_model(through_the_door(folder, "fp8"), r8.quantize_model(plain, "fp8"))


def test_renamed_keys_are_followed(folder):
    expected = r8.load(folder, "fp8", device="cpu")
    edit_tensors(folder, lambda t: t.update({f"old.{name}": t.pop(name) for name in list(t)}))
    assert_same_model(through_the_door(folder, "fp8", key_mapping={r"^old\.": ""}), expected)


@pytest.mark.parametrize("same", [True, False])
def test_a_tie_with_both_sides_on_disk_holds_if_they_are_equal(folder, same):
    edit_config(folder, tie_word_embeddings=True)
    if same:
        embedding = "model.embed_tokens.weight"
        edit_tensors(folder, lambda t: t.update({"lm_head.weight": t[embedding].clone()}))
    expected = r8.quantize_model(AutoModelForCausalLM.from_pretrained(folder), "fp8")
    for model in (through_the_door(folder, "fp8"), r8.load(folder, "fp8", device="cpu")):
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == same
        assert_same_model(model, expected)


def test_modules_that_transformers_keeps_in_float32_get_that_type(tmp_path):
    tiny_t5("T5EncoderModel").save_pretrained(tmp_path)
    kind = transformers.T5EncoderModel
    model = through_the_door(tmp_path, "fp8", kind=kind, dtype=torch.float16)
    plain = kind.from_pretrained(tmp_path, dtype=torch.float16)
    assert_same_tensors(model, r8.quantize_model(plain, "fp8"))
    assert model.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32


def test_an_adapters_folder(folder, tmp_path, device):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    base = r8.load(folder, "fp8", device=device, dtype="float32")
    plain, trained = logits(base), peft.get_peft_model(base, config).eval()
    trained.save_pretrained(tmp_path / "adapter")
    for model in (
        r8.load(tmp_path / "adapter", "fp8", device=device, dtype="float32"),
        through_the_door(tmp_path / "adapter", "fp8", device_map=device, dtype="float32"),
    ):
        assert torch.equal(logits(model), logits(trained))
        assert not torch.equal(logits(model), plain)
    with pytest.raises(ValueError, match="cannot be put on offloaded layers"):
        r8.load(tmp_path / "adapter", device_map={"": "disk"}, offload_folder=tmp_path / "spill")
    shutil.rmtree(folder)
    with pytest.raises(r8.CheckpointError, match="is an adapter, and its base model"):
        r8.load(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda f: r8.Riffle8Config("fp4"), ValueError, "unknown scheme"),
        (lambda f: r8.Riffle8Config("fp8-static"), ValueError, "needs sample inputs"),
        (lambda f: r8.Riffle8Config(skip=[3]), TypeError, "glob patterns"),
        (lambda f: r8.Riffle8Config(bits=8), TypeError, "bits"),
        (lambda f: through_the_door(f, colour="red"), TypeError, "colour"),
        (lambda f: r8.load(f, colour="red"), TypeError, "unknown argument 'colour'"),
        (lambda f: r8.load(f, quantization_config={}), TypeError, "'quantization_config'"),
        (lambda f: r8.load(f, dtype="int8"), TypeError, "dtype must be"),
        (lambda f: r8.load(f, dtype="tall"), TypeError, "dtype must be"),
        (lambda f: r8.load(f, device="cpu", device_map="cpu"), ValueError, "neither device nor"),
        (lambda f: r8.load(f, offload_folder=f), ValueError, "only with a device_map"),
        (lambda f: r8.load(f, revision="v2"), ValueError, "has no revision"),
        (lambda f: r8.load(f, subfolder="../model"), ValueError, "must lie inside"),
        (lambda f: r8.load(f, num_hidden_layers=3), r8.CheckpointError, "lacks the tensor"),
        (lambda f: r8.load(f).save_pretrained(f / "a", colour=1), TypeError, "'colour'"),
        (lambda f: r8.load(f).save_pretrained(f / "a", variant="b"), ValueError, "variant=None"),
        (lambda f: r8.load(f).save_pretrained(f), ValueError, "the source itself"),
        (lambda f: through_the_door(f).save_pretrained(f), ValueError, "the source itself"),
    ],
)
def test_a_mistake_is_named(folder, make, error, message):
    with pytest.raises(error, match=message):
        make(folder)


def test_load_takes_the_arguments_of_from_pretrained(folder):
    model = r8.load(
        folder.parent,
        subfolder=folder.name,
        dtype="float32",
        attn_implementation="eager",
        rms_norm_eps=0.5,
        device_map="cpu",
    )
    assert (model.dtype, model.config._attn_implementation) == (torch.float32, "eager")
    assert model.model.norm.variance_epsilon == 0.5
    r8.save(model, folder.parent / "saved")
    assert (folder.parent / "saved" / "tokenizer.json").is_file()


@pytest.mark.parametrize("scheme", [None, "fp8", r8.Scheme(torch.int8, (1, 64), head=True)])
def test_the_config_survives_json_and_copies(scheme):
    config = r8.Riffle8Config(scheme, skip="*.mlp", fuse=False)
    again = r8.Riffle8Config.from_dict(json.loads(config.to_json_string()))
    assert again.to_dict() == config.to_dict()
    assert copy.deepcopy(config) == pickle.loads(pickle.dumps(config)) == config
    assert config != r8.Riffle8Config("int8")


def test_enable_sends_8_bit_checkpoints_through_riffle8(folder, tmp_path, enabled, graphs):
    model = r8.load(folder, "fp8", device="cpu")
    model.save_pretrained(tmp_path / "fp8")
    assert_same_model(AutoModelForCausalLM.from_pretrained(tmp_path / "fp8"), model)
    pipeline = transformers.pipeline("text-generation", str(tmp_path / "fp8"))
    assert pipeline("w9 w10", max_new_tokens=5)[0]["generated_text"].startswith("w9 w10")
    assert len(packed_layers(pipeline.model)) == 14
    assert not packed_layers(AutoModelForCausalLM.from_pretrained(folder))


def test_enable_leaves_other_formats_alone(folder, enabled, monkeypatch):
    def refuse(*args, **kwargs):
        raise LookupError("reached the format's own quantizer")

    weights = {"num_bits": 4, "type": "int", "strategy": "channel"}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    chooser = transformers.quantizers.AutoHfQuantizer
    monkeypatch.setattr(chooser, "merge_quantization_configs", refuse)
    for stored in (
        {"quant_method": "gptq", "bits": 4},
        {"quant_method": "compressed-tensors", "config_groups": groups},
    ):
        edit_config(folder, quantization_config=stored)
        with pytest.raises(LookupError):
            AutoModelForCausalLM.from_pretrained(folder)


def test_without_enable_nothing_changes(folder, tmp_path):
    through_the_door(folder, "fp8").save_pretrained(tmp_path / "fp8")
    assert not packed_layers(AutoModelForCausalLM.from_pretrained(tmp_path / "fp8"))


def files(folder):
    return {each.name: each.read_bytes() for each in folder.iterdir()}


def test_save_pretrained_writes_what_save_does(folder, tmp_path):
    converted = r8.quantize_model(AutoModelForCausalLM.from_pretrained(folder), "fp8")
    r8.save(converted, tmp_path / "saved")
    for name, model in {
        "a": through_the_door(folder, "fp8"),
        "b": copy.deepcopy(converted),
    }.items():
        model.save_pretrained(tmp_path / name)
        assert files(tmp_path / name) == files(tmp_path / "saved")
    assert (
        read_config(tmp_path / "a")["quantization_config"]["quant_method"] == "compressed-tensors"
    )


def test_save_pretrained_keeps_what_the_caller_wrote(folder, tmp_path):
    model, target = r8.load(folder, "fp8"), tmp_path / "out"
    target.mkdir()
    mine = {"vocab.txt": b"mine", "notes.txt": b"mine too"}
    for name, content in mine.items():
        (target / name).write_bytes(content)
    for size in ("30KB", "1GB"):
        model.save_pretrained(target, max_shard_size=size)
        assert mine.items() <= files(target).items()
        assert_same_model(r8.load(target), model)
    assert files(target).keys() - mine.keys() == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
    }
    (target / "config.json").write_text('{"colour": "red"}')
    with pytest.raises(FileExistsError, match="no checkpoint"):
        model.save_pretrained(target)


def test_the_memory_footprint_counts_codes_and_scales(folder):
    model = r8.load(folder, "fp8", device="cpu")
    plain = AutoModelForCausalLM.from_pretrained(folder).get_memory_footprint()
    weights = [layer.weight for layer in packed_layers(model).values()]
    saved = sum(2 * each.numel() - each.packed.nbytes - each.scale.nbytes for each in weights)
    assert model.get_memory_footprint() == plain - saved < 0.7 * plain
    assert r8.dequantize_model(model).get_memory_footprint() == plain


@pytest.mark.matrix
def test_an_unpickled_config_works_where_nothing_else_was_imported(folder):
    program = (
        "import pickle, sys; from transformers import AutoModel; "
        "config = pickle.loads(sys.stdin.buffer.read()); "
        "print(AutoModel.from_pretrained(sys.argv[1], quantization_config=config))"
    )
    command = [sys.executable, "-c", program, folder]
    assert b"codes=int8" in subprocess.check_output(
        command, input=pickle.dumps(r8.Riffle8Config("int8"))
    )


@pytest.mark.pretrained
def test_minilm_saves_and_reloads_to_the_same_embeddings(tmp_path, enabled):
    from sentence_transformers import SentenceTransformer

    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["A riffle is shallow.", "Bread rises."]
    model = SentenceTransformer(name, model_kwargs={"quantization_config": r8.Riffle8Config()})
    model.prompts["query"] = "Find: "
    for _ in range(2):
        model.save(str(tmp_path))
    again = SentenceTransformer(str(tmp_path))
    assert (len(packed_layers(again)), again.prompts["query"]) == (37, "Find: ")
    embeddings = model.encode(texts)
    assert (again.encode(texts) == embeddings).all()
    assert ((SentenceTransformer(name).encode(texts) * embeddings).sum(1) > 0.99).all()


def test_enable_takes_a_call_that_only_repeats_the_checkpoints_config(tmp_path, enabled):
    """As lm-eval's does. One that asks for something goes where it went before."""
    pytest.importorskip("compressed_tensors")
    r8.save(r8.quantize_model(tiny_model(), "fp8"), tmp_path)
    stored = transformers.AutoConfig.from_pretrained(tmp_path).quantization_config
    configs = {
        r8.Linear: transformers.quantizers.AutoQuantizationConfig.from_dict(stored),
        torch.nn.Linear: transformers.CompressedTensorsConfig(dequantize=True),
    }
    for kind, config in configs.items():
        model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=config)
        assert type(model.model.layers[0].mlp.up_proj) is kind


def test_enable_refuses_codes_whose_configuration_has_lost_their_format(tmp_path, enabled):
    model = r8.quantize_model(tiny_model(), "fp8")
    model.save_pretrained(tmp_path)
    with pytest.raises(r8.CheckpointError, match="would be taken for floats; leave out config="):
        AutoModelForCausalLM.from_pretrained(tmp_path, config=model.config)
    model.config.save_pretrained(tmp_path)
    with pytest.raises(r8.CheckpointError, match="would be taken for floats"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


def test_the_config_may_come_as_a_dict_or_inside_the_models(tmp_path):
    original, config = tiny_model(), r8.Riffle8Config("fp8")
    original.save_pretrained(tmp_path / "float")
    write_tokenizer(tmp_path / "float")
    pipe = transformers.pipeline(
        "text-generation",
        str(tmp_path / "float"),
        model_kwargs={"quantization_config": config.to_dict()},
        device="cpu",
    )
    pipe.save_pretrained(tmp_path / "saved")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")("w9").input_ids
    original.config.quantization_config = config
    inside = AutoModelForCausalLM.from_pretrained(tmp_path / "float", config=original.config)
    assert_same_model(inside, r8.load(tmp_path / "saved", device="cpu", use_safetensors=True))


def test_an_adapter_for_another_task_than_its_base_models_is_refused(tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    config = r8.Riffle8Config()
    base = load(tmp_path / "base", quantization_config=config)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))
    model.eval().save_pretrained(tmp_path / "adapter")
    with pytest.raises(r8.CheckpointError, match="with AutoModelForSequenceClassification and"):
        r8.load(tmp_path / "adapter")
    base = load(tmp_path / "base", quantization_config=config)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert torch.equal(logits(loaded), logits(model))
