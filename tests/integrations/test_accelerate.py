import accelerate
import pytest
import torch
from transformers import AutoModelForCausalLM

import riffle8 as r8
from tests.support import tiny_model
from tests.support.checkpoint_files import TOKENS

FAMILIES = ["llama", "gpt2", "qwen3_moe"]


def spread(model, device, first, second):
    """A `device_map` with the two layers in these places, and the rest on `device`."""
    layers = "transformer.h" if hasattr(model, "transformer") else "model.layers"
    base = layers.partition(".")[0]
    rest = [f"{base}.{name}" for name, _ in model.base_model.named_children()]
    rest = [name for name in (*rest, "lm_head") if name != layers]
    main = 0 if device == "cuda" else device
    return dict.fromkeys(rest, main) | {f"{layers}.0": first, f"{layers}.1": second}


@torch.no_grad()
def logits(model, device):
    return model(TOKENS.to(device)).logits.cpu()


WAYS = {
    "cpu_offload": lambda model, device, folder: accelerate.cpu_offload(model, device),
    "disk_offload": lambda model, device, folder: accelerate.disk_offload(model, folder, device),
    "dispatch_model": lambda model, device, folder: accelerate.dispatch_model(
        model, spread(model, device, "cpu", "disk"), offload_dir=folder
    ),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("family", "dtype"),
    [("llama", torch.bfloat16), ("gpt2", torch.float32), ("qwen3_moe", torch.bfloat16)],
    ids=str,
)
def test_offloading_keeps_the_logits(tmp_path, device, family, dtype, way, shuffles):
    model = r8.quantize_model(tiny_model(family, dtype).to(device), "int8", fuse=False)
    expected = logits(model, device)
    shuffles.clear()
    WAYS[way](model, device, tmp_path)
    assert any(each.is_meta for each in model.parameters() if isinstance(each, r8.PackedTensor))
    assert torch.equal(logits(model, device), expected)
    assert torch.equal(logits(model, device), expected)
    assert not shuffles


@pytest.mark.parametrize("way", WAYS)
def test_a_fused_model_generates_when_offloaded(tmp_path, device, way):
    model = r8.quantize_model(tiny_model().to(device), "int8-weight-only")
    options = {"max_new_tokens": 4, "do_sample": False}
    expected = model.generate(TOKENS.to(device), **options)
    WAYS[way](model, device, tmp_path)
    assert torch.equal(model.generate(TOKENS.to(device), **options), expected)


def test_static_scales_travel_and_the_disk_holds_codes(tmp_path):
    model = tiny_model(hidden_size=256, intermediate_size=512)
    r8.quantize_model(model, "int8-static", calibration=[TOKENS], fuse=False)
    expected = logits(model, "cpu")
    accelerate.disk_offload(model, tmp_path)
    assert torch.equal(logits(model, "cpu"), expected)
    assert (tmp_path / "model.layers.0.mlp.up_proj.weight.dat").stat().st_size < 1.1 * 256 * 512
    accelerate.hooks.remove_hook_from_submodules(model)
    assert torch.equal(logits(model, "cpu"), expected)
    assert isinstance(model.model.layers[0].mlp.up_proj.weight, r8.PackedTensor)


@pytest.mark.gpu
def test_a_weight_packed_for_the_cpu_is_reshuffled_only_on_its_first_trip(shuffles):
    model = r8.quantize_model(tiny_model(dtype=torch.bfloat16), "int8", fuse=False)
    accelerate.cpu_offload(model, "cuda")
    first = logits(model, "cuda")
    shuffles.clear()
    assert torch.equal(logits(model, "cuda"), first)
    assert not shuffles


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("is_8_bit", [False, True])
def test_a_device_map_while_loading(tmp_path, device, family, is_8_bit, shuffles):
    original, folder = tiny_model(family, torch.bfloat16), tmp_path / "model"
    (r8.quantize_model(original, "fp8") if is_8_bit else original).save_pretrained(folder)
    scheme = "auto" if is_8_bit else "fp8"
    expected = logits(r8.load(folder, scheme, device=device, fuse=False), device)
    options = {"device_map": spread(original, device, "cpu", "disk")}
    with pytest.raises(ValueError, match="offload_folder"):
        r8.load(folder, scheme, **options)
    options["offload_folder"] = tmp_path / "offloaded"
    config = r8.Riffle8Config(scheme)
    for model in (
        r8.load(folder, scheme, **options),
        AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, **options),
    ):
        assert any(
            each.is_meta and isinstance(each, r8.PackedTensor) for each in model.parameters()
        )
        shuffles.clear()
        assert torch.equal(logits(model, device), expected)
        assert not shuffles


def test_an_automatic_map_counts_a_byte_for_each_code(tmp_path):
    original = tiny_model(num_hidden_layers=8)
    original.save_pretrained(tmp_path / "model")
    size = original.get_memory_footprint()
    options = {"device_map": "auto", "offload_folder": tmp_path / "offloaded"}
    fitting = r8.load(tmp_path / "model", max_memory={"cpu": size // 2}, **options)
    assert not any(each.is_meta for each in fitting.parameters())
    spilling = r8.load(tmp_path / "model", max_memory={"cpu": size // 5}, **options)
    assert "disk" in spilling.hf_device_map.values()
