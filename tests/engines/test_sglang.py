"""What only SGLang has: its refusal of new names on ROCm, and what it does only on a GPU."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import riffle8 as r8
from tests.engines import probes
from tests.engines.host import EngineError
from tests.engines.models import WITHIN_NOISE, assert_holds_weights

TAKEOVER = {"RIFFLE8_TAKE_W8A8_FP8": "1"}


@pytest.mark.parametrize("stored", [None, pytest.param("fp8-block", marks=pytest.mark.matrix)])
def test_the_switch_takes_over_w8a8_fp8(sglang, models, stored):
    folder = models.folder("llama", stored)
    with sglang.start(folder, TAKEOVER, quantization="w8a8_fp8") as engine:
        assert_holds_weights(engine.on_ranks(probes.packed_weights), models.loaded(folder, "fp8"))
        assert models.error(engine, folder, "fp8", floats=models.folder("llama")) < WITHIN_NOISE


@pytest.mark.matrix
def test_a_model_that_repeats_a_merged_matrixs_scale(sglang, models):
    folder = models.folder("bigcode", "fp8")
    with sglang.start(folder) as engine:
        assert_holds_weights(engine.on_ranks(probes.packed_weights), models.loaded(folder))
        assert models.error(engine, folder, floats=models.folder("bigcode")) < WITHIN_NOISE


def test_rocm_refuses_our_name_but_not_the_one_taken_over(sglang, models):
    folder = str(models.folder("llama", "fp8"))

    def owner_on_rocm(name):
        def find(_):
            from sglang.srt.configs import model_config
            from sglang.srt.layers.quantization import get_quantization_config
            from sglang.srt.plugins import load_plugins

            load_plugins()
            with mock.patch.object(model_config, "is_hip", return_value=True):
                chosen = model_config.ModelConfig(folder, quantization=name).quantization
            return get_quantization_config(chosen).__module__

        return find

    with sglang.process(**TAKEOVER) as remote:
        assert remote.run(owner_on_rocm("w8a8_fp8")) == "riffle8_plugins"
        with pytest.raises(EngineError, match="not supported in ROCm"):
            remote.run(owner_on_rocm("riffle8"))
    with sglang.process() as remote:
        assert remote.run(owner_on_rocm("w8a8_fp8")).startswith("sglang.")


def test_packed_weights_pass_through_the_staging_that_a_gpu_adds(sglang):
    def stage(_):
        from sglang.srt.model_loader.post_load import stage_module_for_post_load

        layer = r8.Linear(r8.preshuffle(r8.quantize(torch.randn(64, 64))))
        weight, address = layer.weight, layer.weight.packed.data_ptr()
        with stage_module_for_post_load(layer, torch.device("cpu")):
            pass
        return layer.weight is weight and weight.packed.data_ptr() == address

    with sglang.process() as remote:
        assert remote.run(stage)


def test_what_sglang_says_of_its_experts(sglang, models):
    def obstacles(model):
        from riffle8.compat import sglang_internals as internals

        layer = next(each for each in model.modules() if isinstance(each, internals.FusedMoE))
        found = [internals.experts_obstacle(layer, ["silu"]), internals.experts_obstacle(layer, [])]
        for name, value in {"swiglu_limit": 7.0, "apply_router_weight_on_input": True}.items():
            with mock.patch.object(layer.moe_runner_config, name, value):
                found.append(internals.experts_obstacle(layer, ["silu"]))
        scaled = SimpleNamespace(routed_scaling_factor=2.5)
        with mock.patch.object(internals, "is_cuda", return_value=True):
            on_nvidia = internals.routed_factor(scaled)
        return found, on_nvidia, internals.routed_factor(scaled)

    with sglang.start(models.folder("moe")) as engine:
        ((found, on_nvidia, on_cpu),) = engine.on_ranks(obstacles)
    assert found == [
        None,
        "their activation is silu",
        "their activation is clamped or scaled",
        "their router weighs their inputs",
    ]
    assert (on_nvidia, on_cpu) == (2.5, 1.0)
