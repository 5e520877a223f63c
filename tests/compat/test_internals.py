"""What riffle8 assumes of other libraries' private interfaces.

Triton's are exercised by every kernel that `tests/backends` compiles or launches.
"""

import json
import math

import pytest
import torch
import transformers
from torch import nn

from riffle8.compat import modules, torch_internals, transformers_internals
from tests.support import tiny_model
from tests.support.checkpoint_files import stored_tensors
from tests.support.moe_models import moe_model


def test_a_dispatch_mode_is_counted():
    class Passing(torch_internals.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    assert torch_internals.count_dispatch_modes() == 0
    with Passing():
        assert torch_internals.count_dispatch_modes() == 1


def test_a_schema_tells_views_from_writes():
    view, write = (
        torch_internals.schema_of(each).arguments[0].alias_info
        for each in (torch.ops.aten.view.default, torch.ops.aten.add_.Tensor)
    )
    assert (view.is_write, write.is_write) == (False, True)


def test_a_marked_function_is_not_traced():
    @torch_internals.constant_when_compiled
    def untraceable():
        return len(__import__("os").listdir(".")) * 0 + 2

    doubled = torch.compile(lambda x: x * untraceable(), fullgraph=True, backend="eager")
    assert doubled(torch.ones(())) == 2


def test_a_modules_tables_are_live():
    layer = nn.Sequential(nn.BatchNorm1d(2))
    children, hooks = modules.own_children(layer), modules.hook_tables(layer)
    assert list(modules.own_parameters(layer[0])) == ["weight", "bias"]
    assert "running_mean" in modules.own_buffers(layer[0])
    layer.append(nn.ReLU())
    assert len(children) == 2
    for register in (layer.register_forward_hook, layer.register_forward_pre_hook):
        with register(print):
            assert any(hooks)
            assert modules.has_hook(layer)
    with nn.modules.module.register_module_forward_hook(print):
        assert any(modules.global_hook_tables())
    assert not any((*hooks, *modules.global_hook_tables()))


def test_recording_hooks_are_told_from_a_users():
    model = tiny_model()
    model(torch.ones(1, 2).long(), output_hidden_states=True)
    assert any(modules.hook_tables(model.model.layers[0]))
    assert not any(map(modules.has_hook, model.modules()))


def test_a_saved_configuration_gets_its_infinity_back():
    text = transformers.PreTrainedConfig(limit=math.inf).to_json_string()
    assert transformers_internals.with_special_floats(json.loads(text))["limit"] == math.inf


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_t5_keeps_modules_in_float32_and_names_its_spare_tensors(dtype):
    config = transformers.T5Config(vocab_size=8, d_model=8, d_ff=8, num_layers=1)
    model = transformers_internals.build_model(transformers.T5Model, config, dtype)
    assert model.shared.weight.dtype == dtype
    assert transformers_internals.float32_module_names(model) == {"wo"}
    assert transformers_internals.spare_tensor_patterns(model)
    assert not transformers_internals.optional_tensor_patterns(model)


def test_saving_undoes_the_conversions_of_loading(tmp_path):
    moe_model("mixtral").save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert all(each.was_used() for each in transformers_internals.source_conversions(model))
    assert "model.layers.0.block_sparse_moe.gate.weight" in stored_tensors(tmp_path)
    transformers_internals.set_source_conversions(model, [])
    model.save_pretrained(tmp_path)
    assert "model.layers.0.mlp.gate.weight" in stored_tensors(tmp_path)


@pytest.mark.parametrize(("family", "is_plain"), [("qwen3_moe", True), ("gpt_oss", False)])
def test_the_experts_interface_shows_its_gate(family, is_plain):
    block = moe_model(family).model.layers[0].mlp
    kind, x = type(block.experts), torch.randn(3, 8)
    assert transformers_internals.has_experts_interface(kind)
    assert not transformers_internals.has_experts_interface(type(block))
    assert transformers_internals.has_plain_expert_gate(kind) == is_plain
    gated = transformers_internals.apply_expert_gate(kind, block.experts, x)
    assert torch.equal(gated, nn.functional.silu(x[:, :4]) * x[:, 4:]) == is_plain


def test_a_loaded_adapter_is_noticed():
    peft, model = pytest.importorskip("peft"), tiny_model()
    assert not transformers_internals.has_loaded_adapter(model)
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    assert transformers_internals.has_loaded_adapter(model)


def test_transforms_are_noticed():
    def note(x):
        seen.append((torch_internals.is_transformed(), torch_internals.is_forward_mode()))
        return x.sum()

    seen, x = [], torch.ones(1)
    for run in (note, torch.func.vmap(note), torch.func.grad(note), torch.func.jacfwd(note)):
        run(x)
    assert seen == [(False, False), (True, False), (True, False), (True, True)]


def test_a_write_through_a_view_is_counted():
    x = torch.ones(2)
    before = torch_internals.count_writes(x)
    x[0].zero_()
    assert torch_internals.count_writes(x) > before
