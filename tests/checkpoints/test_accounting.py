"""Loading accounts for every tensor, and refuses a configuration that the files cannot mean."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import riffle8 as r8
from riffle8.checkpoints.convert import convert
from tests.support import tiny_model
from tests.support.checkpoint_files import edit_config, edit_tensors, logits, stored_tensors
from tests.support.moe_models import moe_model

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"attention_bias": False}, "model.layers.0.self_attn.k_proj.bias"),
        ({"num_hidden_layers": 1}, "model.layers.1.input_layernorm.weight"),
        ({"architectures": ["LlamaModel"]}, "lm_head.weight"),
    ],
)
def test_tensors_that_the_configuration_has_no_place_for_are_named(tmp_path, change, name):
    source = tmp_path / "float"
    tiny_model(attention_bias=True).save_pretrained(source)
    edit_config(source, **change)
    with pytest.warns(UserWarning, match=f"holds {name}.* has no place"):
        r8.load(source)
    with pytest.warns(UserWarning, match=f"holds {name}.* has no place"):
        convert(str(source), tmp_path / "out")
    with pytest.warns(UserWarning, match=f"holds {name}.* has no place"):
        r8.load(tmp_path / "out")


def test_an_8_bit_layer_beyond_the_configuration_is_refused(tmp_path):
    r8.save(r8.quantize_model(tiny_model(), "fp8"), tmp_path)
    edit_config(tmp_path, num_hidden_layers=1)
    with pytest.raises(r8.CheckpointError, match=r"model\.layers\.1\..* has no such layer"):
        r8.load(tmp_path)


def test_a_tensor_that_is_there_under_two_names_is_named(tmp_path):
    model = tiny_model()
    model.save_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.update({"norm.weight": torch.zeros(64)}))
    with pytest.warns(UserWarning, match=r"holds norm\.weight"):
        assert torch.equal(r8.load(tmp_path).model.norm.weight, model.model.norm.weight)


def test_an_old_buffer_is_passed_over_for_a_stated_reason(tmp_path, caplog):
    tiny_model().save_pretrained(tmp_path)
    name = "model.layers.0.self_attn.rotary_emb.inv_freq"
    edit_tensors(tmp_path, lambda tensors: tensors.update({name: torch.ones(8)}))
    with caplog.at_level(logging.INFO, "riffle8"):
        r8.load(tmp_path)
    assert f"passed over {name}: the model computes" in caplog.text


def test_an_adapter_or_other_weights_in_the_folder_are_named(tmp_path):
    tiny_model().save_pretrained(tmp_path, max_shard_size="200KB")
    for file, message in [
        ("adapter_config.json", "not applied"),
        ("model.safetensors", "not read"),
    ]:
        (tmp_path / file).write_text("{}")
        with pytest.warns(UserWarning, match=message):
            r8.load(tmp_path)
        (tmp_path / file).unlink()


def test_an_adapter_alone_is_named_as_one(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(r8.CheckpointError, match="gives no base_model_name_or_path"):
        r8.load(tmp_path)


def test_prediction_layers_are_passed_over_and_converted(tmp_path):
    source, model = tmp_path / "source", moe_model("deepseek_v3", num_hidden_layers=5)
    r8.save(r8.quantize_model(model, "fp8"), source)
    edit_tensors(source, lambda t: t.update({"model.layers.4.enorm.weight": torch.ones(64)}))
    edit_config(source, num_hidden_layers=4, num_nextn_predict_layers=1)
    del model.model.layers[4]
    model.config.num_hidden_layers = 4
    assert torch.equal(logits(r8.load(source)), logits(r8.quantize_model(model, "fp8")))
    convert(str(source), tmp_path / "out")
    assert stored_tensors(tmp_path / "out").keys() == stored_tensors(source).keys()
    edit_config(source, num_hidden_layers=3)
    with pytest.raises(r8.CheckpointError, match=r"model\.layers\.4\..* has no such layer"):
        r8.load(source)


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("llama", {"hidden_act": "SiLU"}, "hidden_act is 'SiLU'"),
        ("llama", {"num_key_value_heads": 0}, "num_key_value_heads is 0"),
        ("llama", {"num_attention_heads": 0}, "num_attention_heads is 0"),
        ("llama", {"intermediate_size": -1}, "intermediate_size is -1"),
        ("llama", {"vocab_size": 1e12}, "vocab_size"),
        ("llama", {"vocab_size": 10**12}, r"the shape \(1000000000000, 64\)"),
        ("llama", {"vocab_size": 10**30}, "is not valid"),
        ("llama", {"num_hidden_layers": 10**6}, "num_hidden_layers as 1000000"),
        ("llama", {"num_hidden_layers": 10**4}, "number of layers"),
        ("llama", {"rms_norm_eps": -1.0}, "rms_norm_eps as -1"),
        ("llama", {"rope_parameters": {"rope_theta": 0}}, "rope_theta as 0"),
        ("llama", {"architectures": "LlamaForCausalLM"}, "not as a list"),
        ("llama", {"num_hidden_layers": -1}, "num_hidden_layers as -1"),
        ("llama", {"num_labels": 10**9}, "num_labels as 1000000000"),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 0}}, "rotary parameters"),
        ("qwen3_moe", {"num_experts_per_tok": 9}, "as 9, of 4 experts"),
        ("qwen3_moe", {"num_experts_per_tok": 0}, "as 0, of 4 experts"),
        ("qwen3_moe", {"moe_intermediate_size": 10**8}, "more than all of the files hold"),
        ("gptj", {"n_positions": 10**9}, "embed_positions the shape"),
    ],
    ids=str,
)
def test_a_configuration_that_the_files_cannot_mean(tmp_path, family, change, message):
    tiny_model(family, **({"rotary_dim": 8} if family == "gptj" else {})).save_pretrained(tmp_path)
    edit_config(tmp_path, **change)
    with pytest.raises(r8.CheckpointError, match=message):
        r8.load(tmp_path)
    assert torch.get_default_dtype() == torch.float32


def test_a_class_of_another_family_than_the_model_type_is_named(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    edit_config(tmp_path, model_type="granite", logits_scaling=8.0)
    with pytest.warns(UserWarning, match="names a LlamaForCausalLM.* model_type 'granite'"):
        r8.load(tmp_path)


def test_bad_generation_settings_name_their_file(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": -1}')
    with pytest.raises(r8.CheckpointError, match=r"generation_config\.json is not valid"):
        r8.load(tmp_path)


def test_threads_load_each_in_its_own_dtype(tmp_path, monkeypatch):
    tiny_model().save_pretrained(tmp_path)
    dtypes, meeting = (torch.bfloat16, torch.float16), threading.Barrier(2)
    construct = transformers.LlamaModel.__init__

    def at_the_same_time(self, config):
        with pytest.raises(threading.BrokenBarrierError):
            meeting.wait(0.5)  # only a thread that builds meanwhile could arrive
        construct(self, config)

    monkeypatch.setattr(transformers.LlamaModel, "__init__", at_the_same_time)
    with ThreadPoolExecutor(2) as pool:
        models = list(pool.map(lambda dtype: r8.load(tmp_path, dtype=dtype), dtypes))
    assert [{each.dtype for each in model.parameters()} for model in models] == [
        {dtype} for dtype in dtypes
    ]
    assert torch.get_default_dtype() == torch.float32
