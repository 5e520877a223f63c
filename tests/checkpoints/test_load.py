import json
import weakref

import pytest
import torch

import riffle8 as r8
from riffle8.checkpoints.files import StoredTensor
from tests.support import tiny_model
from tests.support.checkpoint_files import TOKENS, edit_config, edit_tensors


@pytest.fixture
def folder(tmp_path):
    tiny_model(dtype=torch.bfloat16).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("family", "changes", "scheme"),
    [
        ("llama", {}, "auto"),
        ("llama", {"tie_word_embeddings": True}, "fp8-block"),
        ("llama", {"tie_word_embeddings": True}, r8.Scheme("int8", head=True)),
        ("gemma2", {}, "int8"),
        ("gpt2", {}, "fp8"),
        ("qwen3_moe", {}, "fp8"),
    ],
    ids=str,
)
def test_it_gives_what_loading_and_then_converting_would(tmp_path, device, family, changes, scheme):
    original = tiny_model(family, torch.bfloat16, **changes)
    original.generation_config.max_new_tokens = 3
    original.save_pretrained(tmp_path, max_shard_size="60KB")
    expected = r8.quantize_model(type(original).from_pretrained(tmp_path).to(device), scheme)
    steps = []
    model = r8.load(tmp_path, scheme, device=device, progress=lambda *step: steps.append(step))
    assert (type(model), model.dtype, model.training) == (type(original), torch.bfloat16, False)
    assert [type(each) for each in model.modules()] == [type(each) for each in expected.modules()]
    assert len(list(model.parameters())) == len(list(expected.parameters()))
    with torch.no_grad():
        assert torch.equal(model(TOKENS.to(device)).logits, expected(TOKENS.to(device)).logits)
    assert model.generation_config.max_new_tokens == 3
    assert steps == [(done, len(steps)) for done in range(1, len(steps) + 1)]


def test_dtype_and_skip(folder):
    model = r8.load(folder, device="cpu", dtype=torch.float32, skip=["*.mlp"])
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float32}
    assert sum(isinstance(each, r8.Linear) for each in model.modules()) == 8


def test_an_infinity_in_the_configuration(tmp_path):
    tiny_model(limits=[0.0, float("inf")]).save_pretrained(tmp_path)
    assert r8.load(tmp_path).config.limits == [0.0, float("inf")]


def test_one_float_weight_is_held_at_a_time(folder, monkeypatch):
    read, weights, held = StoredTensor.read, [], []

    def watched(self, *arguments):
        tensor = read(self, *arguments)
        if "_proj" in self.name:
            weights.append(weakref.ref(tensor.untyped_storage()))
            held.append(sum(each() is not None for each in weights))
        return tensor

    monkeypatch.setattr(StoredTensor, "read", watched)
    r8.load(folder)
    assert held == [1] * 14


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def write_index(folder, file):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": file}}))


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "config.json").unlink(), "holds no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "cannot be read as JSON"),
        (lambda f: edit_config(f, model_type="llama99"), "'llama99', which transformers does not"),
        (lambda f: edit_config(f, quantization_config={"quant_method": "gptq"}), "is 'gptq'"),
        (lambda f: (f / "model.safetensors").unlink(), "model.safetensors is missing"),
        (lambda f: truncate(f / "model.safetensors"), "model.safetensors is damaged"),
        (lambda f: write_index(f, "../elsewhere.safetensors"), "points outside its folder"),
        (lambda f: write_index(f, "/elsewhere.safetensors"), "points outside its folder"),
        (lambda f: write_index(f, "model-2.safetensors"), "model-2.safetensors is missing"),
        (lambda f: write_index(f, "model.safetensors"), "model.safetensors lacks the tensor a"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "safetensors files"),
        (lambda f: edit_tensors(f, lambda t: t.pop(NORM)), f"lacks the tensor {NORM}"),
        (lambda f: edit_tensors(f, lambda t: t.update({NORM: torch.ones(3)})), r"shape \(3,\)"),
        (lambda f: edit_tensors(f, lambda t: t.update({NORM: t[NORM].char()})), f"{NORM} .* is I8"),
    ],
)
def test_a_bad_checkpoint_names_its_fault(folder, damage, message):
    damage(folder)
    with pytest.raises(r8.CheckpointError, match=message):
        r8.load(folder)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, r8.CheckpointError, "neither a folder nor a model"),
        ({"scheme": "fp4"}, ValueError, "unknown scheme"),
        ({"scheme": "fp8-static"}, ValueError, "needs sample inputs"),
        ({"device": "abacus"}, ValueError, "device 'abacus' cannot be used"),
        ({"device": "cuda:99"}, ValueError, "device 'cuda:99' cannot be used"),
        ({"dtype": torch.int8}, TypeError, "dtype must be"),
    ],
)
def test_bad_arguments_are_refused_before_any_reading(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        r8.load(tmp_path / "no" / "such" / "model", **options)


OWN_CODE = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("table", torch.arange(4.0), persistent=False)
"""


def test_a_checkpoints_own_code_runs_only_on_request(folder, tmp_path_factory, monkeypatch):
    modules = tmp_path_factory.mktemp("modules")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(modules))
    (folder / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit_config(folder, auto_map=classes, attn_implementation="someone/kernel")
    assert type(r8.load(folder)).__name__ == "LlamaForCausalLM"
    edit_config(folder, model_type="own", architectures=["OwnModel"], attn_implementation=None)
    with pytest.raises(r8.CheckpointError, match="runs only with trust_remote_code"):
        r8.load(folder)
    assert not list(modules.iterdir())
    model = r8.load(folder, trust_remote_code=True)
    assert type(model).__name__ == "OwnModel"
    assert model.table.tolist() == [0, 1, 2, 3]  # transformers alone would leave it empty
    assert isinstance(model.model.layers[0].mlp.up_proj, r8.Linear)


def test_files_that_hold_only_the_base_model_load_as_that(tmp_path):
    model = tiny_model()
    model.model.save_pretrained(tmp_path)
    edit_config(tmp_path, architectures=["LlamaForCausalLM"])
    with pytest.warns(UserWarning, match="the files hold only its LlamaModel"):
        loaded = r8.load(tmp_path, "int8", device="cpu")
    expected = r8.quantize_model(model.model, "int8")
    assert type(loaded) is type(expected)
    assert torch.equal(loaded(TOKENS)[0], expected(TOKENS)[0])


def test_generation_settings_in_the_configuration_are_kept(tmp_path):
    tiny_model().save_pretrained(tmp_path / "float")
    (tmp_path / "float" / "generation_config.json").unlink()
    edit_config(tmp_path / "float", num_beams=2, repetition_penalty=1.7)
    r8.save(r8.load(tmp_path / "float", "fp8"), tmp_path / "saved")
    settings = r8.load(tmp_path / "saved").generation_config
    assert (settings.num_beams, settings.repetition_penalty, settings.bos_token_id) == (2, 1.7, 1)
