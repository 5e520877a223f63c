"""New weights and adapters for a model that is already 8-bit."""

import copy

import pytest
import torch

import riffle8 as r8
from riffle8.checkpoints.save import save
from tests.support import E4M3, E4M3_FNUZ, relative_error, tiny_model
from tests.support.checkpoint_files import (
    FIXTURES,
    TOKENS,
    assert_same_model,
    logits,
    packed_layers,
    stored_tensors,
)

Q = "model.layers.0.self_attn.q_proj"
ASYMMETRIC_STATIC = r8.Scheme("int8", inputs=r8.InputRule(symmetric=False), static=True)

pytestmark = pytest.mark.filterwarnings("ignore:.*riffle8 reads them")


def addresses(model):
    found = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        inner = tensor.__tensor_flatten__()[0] if isinstance(tensor, r8.PackedTensor) else []
        parts = [getattr(tensor, each) for each in inner] or [tensor]
        found[name] = id(tensor), [part.data_ptr() for part in parts]
    return found


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("scheme", ["fp8", "int8", "fp8-block"])
def test_16_bit_weights_are_quantized_in_place(device, scheme, fuse):
    model = r8.quantize_model(tiny_model(dtype=torch.bfloat16).to(device), scheme, fuse=fuse)
    before, new = addresses(model), tiny_model(dtype=torch.bfloat16)
    model.load_state_dict(new.state_dict())
    assert addresses(model) == before
    assert_same_model(model, r8.quantize_model(new.to(device), scheme, fuse=fuse))


@pytest.mark.parametrize("source", ["state_dict", "checkpoint"])
@pytest.mark.parametrize(
    ("family", "scheme"),
    [("llama", "fp8-static"), ("llama", "fp8-block"), ("gpt2", ASYMMETRIC_STATIC)],
    ids=str,
)
def test_8_bit_weights_keep_their_codes_and_input_scales(tmp_path, device, family, scheme, source):
    model, new = (
        r8.quantize_model(
            tiny_model(family, tie_word_embeddings=False).to(device), scheme, calibration=[TOKENS]
        )
        for _ in range(2)
    )
    before = addresses(model)
    save(new, tmp_path)
    model.load_state_dict(new.state_dict() if source == "state_dict" else stored_tensors(tmp_path))
    assert addresses(model) == before
    assert_same_model(model, new)


def test_one_scale_is_spread_over_a_layers_rows_without_requantizing(device):
    model = r8.load(FIXTURES / "quark-fp8-ptpc", device=device)
    stored = stored_tensors(FIXTURES / "modelopt-fp8")
    report = model.load_state_dict(stored, strict=False)
    assert {key.rpartition(".")[2] for key in report.unexpected_keys} == {"input_scale"}
    expected = stored[f"{Q}.weight"].float() * stored[f"{Q}.weight_scale"]
    assert torch.equal(model.get_submodule(Q).weight.dequantize().cpu(), expected)


def test_codes_leave_a_fnuz_layers_input_scale_unless_they_bring_one():
    rule = r8.InputRule("tensor", scale=0.5)
    layer = r8.Linear(r8.quantize(torch.ones(4, 8), E4M3_FNUZ, "tensor").with_inputs(rule))
    rows = torch.tensor([1.0, 2.0, 4.0, 8.0])  # finer than the layer's block, so requantized
    for scale in (torch.ones(1), rows):
        state = {"weight": torch.ones(4, 8).to(E4M3), "weight_scale": scale}
        before = layer.weight.inputs.scale
        layer.load_state_dict(state)
        assert layer.weight.inputs.scale == before
        layer.load_state_dict(state | {"input_scale": scale.max()})
        assert layer.weight.inputs.scale == 2 * scale.max()
        assert relative_error(layer.weight.dequantize(), scale[:, None].expand(4, 8)) < 1e-6


@pytest.mark.parametrize(
    ("scale", "message"),
    [(None, "there is no"), (torch.ones(3), r"shape \(3,\)"), (torch.ones(128) / 0, "holds inf")],
)
def test_codes_without_a_usable_scale_leave_the_layer_as_it_was(scale, message):
    model = r8.load(FIXTURES / "quark-fp8-ptpc")
    before = logits(model)
    state = {f"{Q}.weight": torch.ones(128, 128).to(torch.float8_e4m3fn)}
    state |= {} if scale is None else {f"{Q}.weight_scale": scale}
    with pytest.raises(RuntimeError, match=message):
        model.load_state_dict(state, strict=False)
    assert torch.equal(logits(model), before)


def test_float_weights_under_smoothed_static_scales_get_a_warning():
    model = tiny_model()
    original = model.state_dict()
    r8.quantize_model(model, "int8-static", calibration=[TOKENS])
    with pytest.warns(UserWarning, match="calibrated for smoothed weights"):
        model.load_state_dict(original)


@pytest.mark.gpu
@torch.no_grad()
def test_a_captured_graph_sees_new_weights():
    layer, new = (
        r8.quantize_model(torch.nn.Linear(256, 128).cuda(), "int8-static", calibration=[x])
        for x in (torch.ones(1, 256), torch.full((1, 256), 4.0))
    )
    x, graph = torch.randn(4, 256, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x)
    layer.load_state_dict(new.state_dict())
    graph.replay()
    assert torch.equal(y, new(x))


def test_a_loaded_checkpoint_survives_moves_and_casts(device):
    folder = FIXTURES / "ct-int8-asym-static"
    moved = r8.load(folder, device="cpu", dtype=torch.float32).to(device)
    assert_same_model(moved, r8.load(folder, device=device, dtype=torch.float32))
    expected = logits(moved)
    assert relative_error(logits(moved.half()), expected) < 0.05
    assert relative_error(logits(moved.cpu()), expected) < 0.05


@pytest.mark.parametrize("scheme", ["fp8", "int8"])
def test_a_lora_adapter_trains_on_frozen_layers_and_reloads(tmp_path, device, scheme):
    peft = pytest.importorskip("peft")
    base, tokens = tiny_model().to(device), TOKENS.to(device)
    before = logits(r8.quantize_model(copy.deepcopy(base), scheme, fuse=False))
    frozen = copy.deepcopy(r8.quantize_model(base, scheme))
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear"))
    assert relative_error(logits(model), before) < 1e-6

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, losses = torch.optim.Adam(trained, lr=0.01), []
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
    assert len(trained) == 28
    assert all(parameter.grad.any() for parameter in trained)
    assert losses[-1] < 0.7 * losses[0]
    for name, layer in packed_layers(frozen).items():
        assert torch.equal(base.get_submodule(name).weight.dequantize(), layer.weight.dequantize())

    with pytest.raises(ValueError, match="peft adapter"):
        save(model, tmp_path / "whole")
    model.save_pretrained(tmp_path)
    frozen.load_adapter(tmp_path)
    assert torch.equal(logits(frozen), logits(model))
    frozen.save_pretrained(tmp_path / "again")
    assert (tmp_path / "again" / "adapter_model.safetensors").is_file()
