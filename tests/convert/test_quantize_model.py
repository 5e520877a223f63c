import copy
import io

import pytest
import torch
from torch import nn

import riffle8 as r8
from riffle8.convert.scheme import SCHEMES
from tests.support import assert_same_packed, packed_weight, relative_error, same_bits, tiny_model
from tests.support.checkpoint_files import stored_tensors

TOKENS = torch.arange(2, 34).view(2, 16)


def converted(model):
    return {name for name, module in model.named_modules() if isinstance(module, r8.Linear)}


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device)).logits


def mlp():
    return nn.Sequential(nn.Linear(32, 48), nn.ReLU(), nn.Linear(48, 48), nn.Linear(48, 8))


def test_the_layer_is_an_nn_linear_that_runs_linear(device):
    w, bias = packed_weight(24, 128, device), torch.randn(24, device=device)
    layer, x = r8.Linear(w, bias), torch.randn(3, 128, device=device)
    assert isinstance(layer, nn.Linear)
    assert (layer.in_features, layer.out_features, layer.weight.requires_grad) == (128, 24, False)
    assert same_bits(layer(x), r8.linear(x, w, bias))
    assert "layout=" in repr(layer)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((torch.ones(4, 8),), TypeError, "must be a PackedTensor"),
        ((r8.quantize(torch.ones(8)),), ValueError, r"shape \[N, K\]"),
        (
            (r8.quantize(torch.ones(4, 8)), torch.ones(8)),
            ValueError,
            r"bias must have shape \(4,\)",
        ),
    ],
)
def test_a_bad_layer_names_its_cause(arguments, error, message):
    with pytest.raises(error, match=message):
        r8.Linear(*arguments)


@pytest.mark.parametrize("scheme", ["auto", *SCHEMES])
def test_each_scheme_stays_near_the_float_model(device, scheme):
    model = tiny_model().to(device)
    expected, shapes = logits(model), {k: v.shape for k, v in model.state_dict().items()}
    assert r8.quantize_model(model, scheme, calibration=[TOKENS, {"input_ids": TOKENS}]) is model
    assert len(converted(model)) == 14
    assert type(model.lm_head) is nn.Linear
    assert {k: v.shape for k, v in model.state_dict().items()} == shapes
    assert 0 < relative_error(logits(model), expected) < (0.15 if "int8" not in scheme else 0.05)
    weight = model.model.layers[0].mlp.up_proj.weight
    assert weight.packed.itemsize == 1
    assert (weight.inputs is not None and weight.inputs.scale is not None) == ("static" in scheme)


def test_a_static_scale_covers_the_largest_calibration_input():
    samples = [torch.full((2, 32), 2.0), torch.full((1, 32), -6.35)]
    symmetric = r8.quantize_model(mlp(), "int8-static", calibration=iter(samples))
    assert symmetric[0].weight.inputs.scale == pytest.approx(0.05)
    scheme = r8.Scheme("int8", inputs=r8.InputRule(symmetric=False), static=True)
    rule = r8.quantize_model(mlp(), scheme, calibration=samples)[0].weight.inputs
    assert (rule.scale, rule.zero_point) == (pytest.approx(8.35 / 255), 66)


def test_conv1d_shows_the_transposed_view_and_reloads_untransposed(device):
    model = tiny_model("gpt2").to(device)
    original, expected = copy.deepcopy(model.state_dict()), logits(model)
    r8.quantize_model(model, "int8")
    square = model.transformer.h[0].attn.c_proj
    assert isinstance(square, r8.Linear)
    assert {k: v.shape for k, v in model.state_dict().items()} == {
        k: v.shape for k, v in original.items()
    }
    assert (
        relative_error(square.weight.dequantize(), original["transformer.h.0.attn.c_proj.weight"])
        < 0.01
    )
    before = logits(model)
    assert relative_error(before, expected) < 0.05
    for state in (original, copy.deepcopy(model.state_dict())):
        model.load_state_dict(tiny_model("gpt2").state_dict())
        model.load_state_dict(state)
        assert torch.equal(logits(model), before)


def test_tied_weights_stay_tied_and_a_layer_used_twice_stays_one():
    twice, left, right = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
    right.weight = left.weight
    model = r8.quantize_model(nn.Sequential(twice, left, right, twice))
    assert model[0] is model[3]
    assert isinstance(model[0], r8.Linear)
    for each in (model, copy.deepcopy(model), model.half()):
        assert each[1].weight is each[2].weight
        assert isinstance(each[1].weight, r8.PackedTensor)


def test_a_weight_tied_to_one_that_is_kept_is_kept():
    model = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    assert converted(r8.quantize_model(model)) == {"2"}
    assert model[1].weight is model[0].weight


def test_the_head_is_converted_and_untied_only_on_request():
    model = r8.quantize_model(tiny_model(tie_word_embeddings=True))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    expected = logits(model)
    r8.quantize_model(model, r8.Scheme("int8", head=True)).tie_weights()
    assert isinstance(model.lm_head.weight, r8.PackedTensor)
    assert type(model.model.embed_tokens.weight) is nn.Parameter
    assert relative_error(logits(model), expected) < 0.03


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_module_that_reads_a_childs_weight_still_works(device, mode):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, device=device).eval()
    x = torch.randn(2, 5, 32, device=device)
    expected = layer(x)
    with pytest.warns(UserWarning, match="self_attn.in_proj_weight"):
        r8.quantize_model(layer, "int8")
    assert converted(layer) == {"self_attn.out_proj", "linear1", "linear2"}
    with mode():
        assert 0 < relative_error(layer(x), expected) < 0.02


def test_hooks_and_references_survive_and_a_bare_layer_converts():
    layer, calls = nn.Linear(8, 4), []
    layer.register_forward_hook(lambda *_: calls.append(1))
    r8.quantize_model(layer)
    layer(torch.ones(8))
    assert isinstance(layer, r8.Linear)
    assert calls == [1]


def test_expert_routers_are_left():
    block = nn.ModuleDict({"gate": nn.Linear(8, 2), "experts": nn.ModuleList([nn.Linear(8, 8)])})
    model = nn.ModuleDict({"moe": block, "gate": nn.Linear(8, 8)})
    assert converted(r8.quantize_model(model)) == {"moe.experts.0", "gate"}


def test_skip_takes_globs_and_whole_modules():
    model = r8.quantize_model(tiny_model(), skip=["*.self_attn", "model.layers.0", "*.down_proj"])
    assert converted(model) == {"model.layers.1.mlp.gate_proj", "model.layers.1.mlp.up_proj"}
    with pytest.warns(UserWarning, match="'q_proj' matches no module"):
        r8.quantize_model(model, skip="q_proj")


def test_converted_layers_are_left_alone():
    model = r8.quantize_model(mlp(), "int8", skip=["3"])
    first = model[0].weight
    r8.quantize_model(model, "fp8")
    assert model[0].weight is first
    assert model[3].weight.packed.dtype.is_floating_point


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_converted_model_survives_casts_copies_and_saving(device, mode):
    model = r8.quantize_model(tiny_model().to(device), "fp8")
    expected, weight = logits(model), model.model.layers[0].mlp.up_proj.weight.clone()
    buffer = io.BytesIO()
    torch.save(model.state_dict(), buffer)
    buffer.seek(0)
    other = r8.quantize_model(tiny_model().to(device), "fp8")
    other.load_state_dict(torch.load(buffer, weights_only=True))
    with mode():
        assert torch.equal(logits(other), expected)
        assert torch.equal(logits(copy.deepcopy(model)), expected)
    model.cpu().half().to(device)
    assert_same_packed(model.model.layers[0].mlp.up_proj.weight, weight)
    with mode():
        assert logits(model).dtype == torch.float16
        assert relative_error(logits(model), expected) < 0.15


def test_save_pretrained_never_writes_codes_without_their_scales(tmp_path):
    r8.quantize_model(tiny_model(), "fp8").save_pretrained(tmp_path)
    assert "model.layers.0.mlp.up_proj.weight_scale" in stored_tensors(tmp_path)


def test_a_failure_partway_leaves_a_model_that_runs(monkeypatch):
    model, x, pack, calls = mlp(), torch.randn(4, 32), r8.Scheme.pack, []

    def fail_second(*arguments):
        calls.append(1)
        if len(calls) == 2:
            raise torch.OutOfMemoryError
        return pack(*arguments)

    expected = model(x)
    monkeypatch.setattr(r8.Scheme, "pack", fail_second)
    with pytest.raises(torch.OutOfMemoryError):
        r8.quantize_model(model, "int8")
    assert converted(model) == {"0"}
    assert relative_error(model(x), expected) < 0.03
    assert converted(r8.quantize_model(model, "int8")) == {"0", "2", "3"}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"scheme": "fp4"}, ValueError, "unknown scheme 'fp4'; the schemes are auto, fp8"),
        ({"scheme": torch.int8}, TypeError, "must be an r8.Scheme or a name"),
        ({"scheme": "fp8-static"}, ValueError, "pass calibration="),
        ({"scheme": "fp8-static", "calibration": []}, ValueError, "holds no samples"),
        ({"scheme": "fp8-static", "calibration": ["text"]}, TypeError, "sample 1 must be a tensor"),
        ({"scheme": "fp8-static", "calibration": [torch.ones(32) / 0]}, ValueError, "not finite"),
        ({"skip": [0]}, TypeError, "glob patterns"),
    ],
)
def test_bad_arguments_change_nothing(options, error, message):
    model = mlp()
    with pytest.raises(error, match=message):
        r8.quantize_model(model, **options)
    assert not converted(model)
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_a_weight_without_values_is_found_before_any_work():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4, device="meta"))
    with pytest.raises(ValueError, match=r"1\.weight holds no values"):
        r8.quantize_model(model)
    assert not converted(model)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dtype": "fp16"}, "dtype must be"),
        ({"block": (1, 1, 1)}, "its block cannot be"),
        ({"inputs": None, "static": True}, "inputs cannot be None"),
        ({"inputs": r8.InputRule(symmetric=False)}, "need dtype='int8'"),
    ],
)
def test_a_bad_scheme_names_its_cause(fields, message):
    with pytest.raises(ValueError, match=message):
        r8.Scheme(**fields)
