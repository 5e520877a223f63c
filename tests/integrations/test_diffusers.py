import json
import subprocess
import sys

import accelerate
import peft
import pytest
import torch
from diffusers import FluxPipeline, FluxTransformer2DModel
from diffusers.quantizers import PipelineQuantizationConfig

import riffle8 as r8
from tests.support import relative_error
from tests.support.checkpoint_files import assert_same_tensors, packed_layers, read_config
from tests.support.flux import draw, tiny_transformer, write_pipeline

QUANTIZED = ("transformer", "text_encoder_2")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    write_pipeline(path := tmp_path_factory.mktemp("flux"))
    return path


def load_pipeline(folder, **options):
    mapping = dict.fromkeys(QUANTIZED, r8.Riffle8Config("int8"))
    config = PipelineQuantizationConfig(quant_mapping=mapping)
    return FluxPipeline.from_pretrained(folder, quantization_config=config, **options)


def load_transformer(folder, config, **options):
    return FluxTransformer2DModel.from_pretrained(folder, quantization_config=config, **options)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
def test_the_config_gives_what_converting_would(folder, device, dtype):
    options = {"subfolder": "transformer", "torch_dtype": dtype, "device_map": device}
    model = load_transformer(folder, r8.Riffle8Config("fp8", skip=["proj_out"]), **options)
    plain = load_transformer(folder, None, **options)
    assert_same_tensors(model, r8.quantize_model(plain, "fp8", skip=["proj_out"]))
    assert len(packed_layers(model)) == 41
    assert "quantization_config" not in model.config
    assert model.get_memory_footprint() == plain.get_memory_footprint()


def test_a_pipeline_draws_nearly_the_float_image(folder, device):
    pipeline = load_pipeline(folder).to(device)
    assert all(packed_layers(getattr(pipeline, name)) for name in QUANTIZED)
    exact = draw(FluxPipeline.from_pretrained(folder).to(device))
    assert 0 < relative_error(draw(pipeline) - exact.mean(), exact - exact.mean()) < 0.05


def test_a_pipeline_saves_and_reloads(folder, tmp_path, enabled):
    pipeline = load_pipeline(folder)
    pipeline.save_pretrained(tmp_path, max_shard_size="100KB")
    for name in QUANTIZED:
        stored = read_config(tmp_path / name)["quantization_config"]
        assert stored["quant_method"] == "compressed-tensors"
    assert len(list(tmp_path.glob("transformer/diffusion_pytorch_model-*.safetensors"))) > 1
    again = FluxPipeline.from_pretrained(tmp_path)
    assert_same_tensors(again.transformer, pipeline.transformer)
    assert torch.equal(draw(again), draw(pipeline))
    pipeline.save_pretrained(tmp_path)
    assert len(list(tmp_path.glob("transformer/*"))) == 2


def offload_sequentially(pipeline, device):
    if device.type != "cpu":
        return pipeline.enable_sequential_cpu_offload(device=device)
    # That method does this, but for "cpu:0", on which it fails for float models too.
    for each in pipeline.components.values():
        if isinstance(each, torch.nn.Module):
            accelerate.cpu_offload(each, device)


OFFLOADING = {
    "model": lambda pipe, device: pipe.enable_model_cpu_offload(device=device),
    "sequential": offload_sequentially,
    "block": lambda pipe, device: pipe.enable_group_offload(device, num_blocks_per_group=1),
    "leaf": lambda pipe, device: pipe.enable_group_offload(device, offload_type="leaf_level"),
    "stream": lambda pipe, device: pipe.enable_group_offload(
        device, offload_type="leaf_level", use_stream=True, record_stream=True
    ),
}


@pytest.mark.parametrize("kind", OFFLOADING)
def test_offloading_draws_the_same_image(folder, device, kind, shuffles):
    if (kind, device) == ("stream", "cpu"):
        pytest.skip("a CPU has no streams")
    expected = draw(load_pipeline(folder).to(device))
    pipeline = load_pipeline(folder)
    OFFLOADING[kind](pipeline, torch.device(device))
    assert torch.equal(draw(pipeline), expected)
    shuffles.clear()
    assert torch.equal(draw(pipeline), expected)
    assert not shuffles


def test_loras_load_swap_and_unload(folder, tmp_path):
    for name in ("first", "second"):
        trained = tiny_transformer()
        config = peft.LoraConfig(r=4, target_modules=["to_q", "to_v"], init_lora_weights=False)
        trained.add_adapter(config)
        FluxPipeline.save_lora_weights(tmp_path / name, peft.get_peft_model_state_dict(trained))

    def images(pipeline):
        found = [draw(pipeline)]
        for name in ("first", "second"):
            file = "pytorch_lora_weights.safetensors"
            pipeline.load_lora_weights(tmp_path / name, weight_name=file, adapter_name=name)
            pipeline.set_adapters(name, 20.0)
            found.append(draw(pipeline))
        pipeline.set_adapters("first", 20.0)
        assert torch.equal(draw(pipeline), found[1])
        pipeline.unload_lora_weights()
        assert torch.equal(draw(pipeline), found[0])
        return [each - found[0] for each in found[1:]]

    changes = zip(
        images(load_pipeline(folder)), images(FluxPipeline.from_pretrained(folder)), strict=True
    )
    assert max(relative_error(ours, exact) for ours, exact in changes) < 0.2


def test_fusing_a_lora_is_refused(folder):
    model = load_transformer(folder / "transformer", r8.Riffle8Config())
    model.add_adapter(peft.LoraConfig(target_modules=["to_q"], init_lora_weights=False))
    with pytest.raises(TypeError, match="dequantize_model"):
        model.fuse_lora()


def test_convert_writes_what_saving_does(riffle8, folder, tmp_path, enabled):
    status, out, _ = riffle8("convert", folder, tmp_path / "out", "--subfolder", "transformer")
    assert (status, "42 layers in 8 bits" in out) == (0, True)
    model = load_transformer(folder / "transformer", r8.Riffle8Config("fp8"))
    r8.save(model, tmp_path / "saved")
    for name in ("out", "saved"):
        assert_same_tensors(FluxTransformer2DModel.from_pretrained(tmp_path / name), model)
    report = json.loads(riffle8("inspect", tmp_path / "out", "--json")[1])
    assert report["architecture"] == "FluxTransformer2DModel"
    assert "name the subfolder" in riffle8("convert", folder, tmp_path / "whole")[2]
    with pytest.raises(r8.CheckpointError, match="a model of diffusers"):
        r8.load(tmp_path / "out")


def test_the_float_source_is_never_replaced(folder):
    model = load_transformer(folder, r8.Riffle8Config(), subfolder="transformer")
    with pytest.raises(ValueError, match="source itself"):
        model.save_pretrained(folder / "transformer")
    with pytest.raises(ValueError, match="source itself"):
        load_pipeline(folder).save_pretrained(folder)


def test_modules_that_diffusers_keeps_in_float32_stay(folder, monkeypatch):
    monkeypatch.setattr(FluxTransformer2DModel, "_keep_in_fp32_modules", ["x_embedder"])
    model = load_transformer(folder / "transformer", r8.Riffle8Config(), torch_dtype=torch.float16)
    assert type(model.x_embedder) is torch.nn.Linear
    assert (model.x_embedder.weight.dtype, model.proj_out.weight.dtype) == (
        torch.float32,
        torch.float16,
    )


def test_a_device_map_with_the_disk_is_refused(folder, tmp_path):
    options = {"device_map": {"": "disk"}, "offload_folder": tmp_path}
    with pytest.raises(ValueError, match="disk_offload"):
        load_transformer(folder / "transformer", r8.Riffle8Config(), **options)


@pytest.mark.matrix
def test_without_riffle8_diffusers_refuses_the_files(folder, tmp_path):
    load_transformer(folder / "transformer", r8.Riffle8Config()).save_pretrained(tmp_path)
    program = f"import diffusers; diffusers.AutoModel.from_pretrained({str(tmp_path)!r})"
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "Unknown quantization type" in run.stderr
