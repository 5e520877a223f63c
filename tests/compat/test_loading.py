"""What riffle8 assumes about how transformers, diffusers and accelerate load and move weights."""

import importlib

import accelerate
import pytest
import torch
import transformers
from diffusers.hooks import apply_group_offloading

from riffle8.compat import callers, diffusers_internals, transformers_loading
from riffle8.compat.accelerate_internals import write_offloaded
from riffle8.compat.transformers_server import PAGE_TOKENS, QuantizingLoader
from tests.support import tiny_model
from tests.support.flux import tiny_transformer


def test_from_pretrained_calls_the_hooks_in_order(tmp_path):
    tiny_model(tie_word_embeddings=True).save_pretrained(tmp_path)
    seen = []

    class Reader:
        def read(self, model, load_config, load_floats):
            assert model.lm_head.weight is not model.model.embed_tokens.weight
            transformers_loading.tie_skeleton(model)
            assert model.lm_head.weight is model.model.embed_tokens.weight
            assert transformers_loading.empty_report(model).missing_keys == set(model.state_dict())
            seen.append(all(each.is_meta for each in model.parameters()))
            return load_floats(), None

        def finish(self, model, load_config):
            seen.append(any(each.is_meta for each in (*model.parameters(), *model.buffers())))

    class Model(transformers.LlamaForCausalLM):
        def __init__(self, config):
            super().__init__(config)
            vars(self)[transformers_loading.READER] = Reader()

    importlib.import_module("riffle8.integrations.transformers")  # which allows own readers
    assert transformers_loading.READER not in vars(Model.from_pretrained(tmp_path))
    assert seen == [True, False]


def test_default_hub_kernels_can_be_declined(monkeypatch):
    model, asked = tiny_model(), []
    monkeypatch.setattr(type(model), "set_use_kernels", lambda self, use, *rest: asked.append(use))
    for kernel_config in (None, "chosen"):
        transformers_loading.without_default_hub_kernels(model)
        model.set_use_kernels(True, kernel_config)
    assert (asked, "set_use_kernels" in vars(model)) == ([False, True], False)


def test_the_server_asks_its_loader_for_a_config_and_has_pages_of_the_assumed_size():
    assert hasattr(QuantizingLoader.__base__, "get_quantization_config")
    config = transformers.ContinuousBatchingConfig()
    assert (getattr(config, "page_size", None) or config.block_size) == PAGE_TOKENS


def test_a_field_leaves_a_diffusers_configuration():
    model = tiny_transformer()
    model.register_to_config(colour="red")
    diffusers_internals.remove_config_field(model, "colour")
    assert ("colour" in model.to_json_string(), model.config.num_layers) == (False, 2)
    assert diffusers_internals.float32_module_parts(model) == set()


def test_accelerate_reads_what_was_offloaded_for_it(tmp_path):
    index, weight = {}, torch.randn(3, 4).bfloat16()
    write_offloaded(weight, "a.weight", tmp_path / "new", index)
    loader = accelerate.utils.OffloadedWeightsLoader(save_folder=tmp_path / "new", index=index)
    assert torch.equal(loader["a.weight"], weight)


@pytest.mark.parametrize(
    "offload",
    [
        lambda model: accelerate.cpu_offload_with_hook(model, "cpu"),
        lambda model: apply_group_offloading(
            model, torch.device("cpu"), offload_type="block_level", num_blocks_per_group=1
        ),
    ],
    ids=["accelerate", "diffusers"],
)
def test_an_offloaders_move_is_told_from_the_models_own_code(offload):
    seen = {}

    class Layer(torch.nn.Linear):
        def _apply(self, *args, **kwargs):
            seen["moving"] = callers.is_offloading()
            return super()._apply(*args, **kwargs)

        def forward(self, x):
            seen["running"] = callers.is_offloading()
            return super().forward(x)

    model = torch.nn.Sequential(Layer(2, 2)).to("cpu")
    assert seen == {"moving": False}
    offload(model)
    model(torch.ones(2))
    assert seen == {"moving": True, "running": False}
