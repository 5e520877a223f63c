"""Reading the 8-bit checkpoints of other writers."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import LlamaForCausalLM

import riffle8 as r8
from riffle8 import hardware
from riffle8.checkpoints.convert import convert
from riffle8.ops import storage
from tests.support import E4M3, E4M3_FNUZ, relative_error, tiny_model
from tests.support.checkpoint_files import (
    FIXTURES,
    assert_same_model,
    edit_config,
    edit_quantization,
    edit_tensors,
    logits,
    packed_layers,
    packed_values,
    read_config,
    stored_tensors,
)
from tests.support.every_model import build

_ROOTS = [FIXTURES, *filter(None, [os.environ.get("RIFFLE8_TEST_CHECKPOINTS")])]
_ALL = {file.parent.name: file.parent for root in _ROOTS for file in Path(root).glob("*/expected*")}
SAMPLES = [pytest.param(folder, id=name) for name, folder in sorted(_ALL.items())]
Q = "model.layers.0.self_attn.q_proj"

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*KV cache", "ignore:.*riffle8 reads them", "ignore:expected.safetensors"
)


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_sample_gives_its_writers_answers(sample, device):
    expected = load_file(sample / "expected.safetensors")
    tokens = expected["input_ids"]
    model = r8.load(sample, device=device, dtype=torch.float32)
    matrices = packed_values(model)
    experts = getattr(model.config, "num_experts", 1)
    assert len(matrices) == (4 + 3 * experts) * model.config.num_hidden_layers
    weights = {key[7:]: each for key, each in expected.items() if key.startswith("weight.")}
    assert weights
    for name, weight in weights.items():
        assert torch.equal(matrices[name], weight)
    assert relative_error(logits(model, tokens), expected["logits"]) < 0.015
    for dtype in (torch.bfloat16, torch.float16):
        half = r8.load(sample, device=device, dtype=dtype)
        assert relative_error(logits(half, tokens), expected["logits"]) < 0.05

    widened = r8.load(sample, device=device, dtype=torch.float32, skip=["*"])
    assert not packed_values(widened)
    assert relative_error(logits(widened, tokens), expected["logits_weight_only"]) < 1e-5


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_sample_converts_without_requantizing(sample, tmp_path):
    convert(str(sample), tmp_path)
    assert_same_model(r8.load(tmp_path, device="cpu"), r8.load(sample, device="cpu"))


def copy_of(name, tmp_path):
    return shutil.copytree(FIXTURES / name, tmp_path / name)


def export(folder, config, block, *, dtype=E4M3, store=None, family="llama", **changes):
    """Write a format by hand, with random codes. Gives each layer's values."""
    tiny_model(family, torch.bfloat16, **changes).save_pretrained(folder)
    return encode(folder, config, block, is_projection, dtype, store)


def is_projection(key):
    return key.endswith("proj.weight") and "expert" not in key


def encode(folder, config, block, is_chosen, dtype=E4M3, store=None):
    values = {}

    def quantize(tensors):
        for key in list(filter(is_chosen, tensors)):
            name, (n, k) = key.removesuffix(".weight"), tensors.pop(key).shape
            rows, columns = block[0] or n, block[1] or k
            codes = torch.randint(-128, 128, (n, k)).to(dtype)
            scale = 2.0 ** torch.randint(-12, -9, (-(-n // rows), -(-k // columns)))
            spread = scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[:n, :k]
            values[name] = codes.float() * spread
            parts = store(codes, scale) if store else {"weight": codes, "weight_scale": scale}
            tensors.update({f"{name}.{part}": each for part, each in parts.items()})

    edit_tensors(folder, quantize)
    edit_config(folder, quantization_config=config)
    return values


def named(scale_name, spell=lambda scale: scale, **others):
    def store(codes, scale):
        numbers = {name: torch.tensor(number) for name, number in others.items()}
        return {"weight": codes, scale_name: spell(scale), **numbers}

    return store


def exponents(scale):
    return (scale.log2() + 127).byte()


def ct(weights, inputs=None, kind="float", **fields):
    common = {"num_bits": 8, "type": kind}
    group = {
        "targets": ["Linear"],
        "weights": common | weights,
        "input_activations": inputs and common | inputs,
    }
    return {"quant_method": "compressed-tensors", "config_groups": {"a": group}, **fields}


NATIVE = {"quant_method": "fp8", "activation_scheme": "dynamic"}
RAGGED = NATIVE | {"weight_block_size": [24, 48]}
TOKEN = {"dynamic": True, "strategy": "token"}
QUARK_FP8 = {"dtype": "fp8_e4m3", "qscheme": "per_tensor"}


@pytest.mark.parametrize(
    ("config", "block", "options", "rule"),
    [
        (RAGGED, (24, 48), {"store": named("weight_scale_inv")}, r8.InputRule()),
        (
            RAGGED | {"scale_fmt": "ue8m0"},
            (24, 48),
            {"store": named("weight_scale_inv", exponents)},
            r8.InputRule(),
        ),
        (
            RAGGED | {"scale_fmt": "ue8m0"},
            (24, 48),
            {"store": named("weight_scale_inv", lambda scale: scale.to(torch.float8_e8m0fnu))},
            r8.InputRule(),
        ),
        (
            NATIVE | {"activation_scheme": "static"},
            (0, 0),
            {"store": named("weight_scale", torch.squeeze, activation_scale=0.25)},
            r8.InputRule("tensor", 0.25),
        ),
        (
            NATIVE,
            (0, 0),
            {"family": "phi3", "store": named("weight_scale", torch.squeeze)},
            r8.InputRule(),
        ),
        (RAGGED, (24, 48), {"store": named("scale", exponents)}, r8.InputRule()),
        (RAGGED, (24, 48), {"store": named("qscale_weight", qscale_act=0.25)}, r8.InputRule()),
        (
            NATIVE | {"activation_scheme": "static"},
            (0, 0),
            {"store": named("qscale_weight", torch.squeeze, qscale_act=0.25)},
            r8.InputRule("tensor", 0.25),
        ),
        (
            {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
            (1, 32),
            {"store": named("weight_scale_inv", exponents)},
            r8.InputRule(),
        ),
        (
            {"quant_method": "modelopt", "quant_algo": "MXFP8"},
            (1, 32),
            {"store": named("weight_scale", exponents)},
            r8.InputRule(),
        ),
        (
            ct({"group_size": 32}, {"group_size": 32, "dynamic": True}, format="mxfp8-quantized"),
            (1, 32),
            {"store": named("weight_scale", exponents)},
            r8.InputRule(),
        ),
        (NATIVE, (0, 0), {"family": "qwen2", "tie_word_embeddings": True}, r8.InputRule()),
        (NATIVE, (0, 0), {"family": "qwen3_moe"}, r8.InputRule()),
        (
            {"quant_method": "fbgemm_fp8", "activation_scale_ub": 4},
            (1, 0),
            {},
            r8.InputRule(amax_limit=4),
        ),
        (
            {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO", "group_size": 32},
            (32, 32),
            {"store": named("weight_scale", lambda scale: scale[:, None, :, None].contiguous())},
            None,
        ),
        (
            ct({"strategy": "block", "block_structure": [32, 32]}, TOKEN),
            (32, 32),
            {"intermediate_size": 64},
            r8.InputRule((1, 64)),
        ),
        (ct({"group_size": 48}, kind="int"), (1, 48), {"dtype": torch.int8}, None),
        (
            {"quant_method": "quark", "global_quant_config": {"weight": QUARK_FP8}},
            (0, 0),
            {"dtype": E4M3_FNUZ},
            None,
        ),
    ],
)
def test_a_format_written_by_hand_decodes_exactly(tmp_path, device, config, block, options, rule):
    values = export(tmp_path, config, block, **options)
    model = r8.load(tmp_path, device=device)
    assert packed_layers(model).keys() == values.keys()
    for name, layer in packed_layers(model).items():
        assert torch.equal(layer.weight.dequantize().cpu(), values[name])
        if not r8.capabilities().fnuz:
            assert layer.weight.inputs == rule
    for name, tensor in stored_tensors(tmp_path).items():
        if tensor.dtype == torch.bfloat16 and "experts" not in name:
            assert torch.equal(model.get_parameter(name).cpu(), tensor)
    assert logits(model).isfinite().all()


@pytest.mark.parametrize(
    ("config", "block"),
    [(NATIVE, (0, 0)), (NATIVE | {"weight_block_size": [16, 16]}, (16, 16)), (RAGGED, (24, 48))],
    ids=["tensor", "blocks", "cut-blocks"],
)
def test_a_layer_that_transformers_splits_keeps_its_codes(tmp_path, config, block):
    source = tmp_path / "source"
    build("encoder:nomic_bert").save_pretrained(source)
    values = encode(source, config, block, lambda key: key.endswith("Wqkv.weight"))
    convert(str(source), tmp_path / "converted")
    for folder in (source, tmp_path / "converted"):
        attention = r8.load(folder, device="cpu").layers[1].self_attn
        weights = [getattr(attention, f"{each}_proj").weight for each in "qkv"]
        whole = torch.cat([each.dequantize() for each in weights])
        assert torch.equal(whole, values["encoder.layers.1.attn.Wqkv"])
        assert weights[1].block[0] == (16 if block == (16, 16) else 1)


@pytest.mark.core
def test_mxfp8_runs_on_a_block_kernel(tmp_path, device):
    config, store = {"quant_method": "mxfp8"}, named("weight_scale_inv", exponents)
    values = export(tmp_path, config, (1, 32), store=store)[Q]
    layer = r8.load(tmp_path, device=device, dtype=torch.float32).get_submodule(Q)
    x = torch.randn(5, 64, device=device)
    rounded = r8.quantize(x, "fp8", (1, 32)).dequantize()
    assert relative_error(layer(x).cpu(), rounded.cpu() @ values.T) < 1e-3
    assert "runs reference" not in r8.explain(x, layer.weight)


def test_int8_codes_that_compressed_tensors_packed_into_words(tmp_path):
    compressors = pytest.importorskip("compressed_tensors.compressors")

    def store(codes, scale):
        words, shape = compressors.pack_to_int32(codes, 8), torch.tensor(codes.shape)
        return {"weight_packed": words.contiguous(), "weight_shape": shape, "weight_scale": scale}

    config = ct({"strategy": "channel"}, kind="int", format="pack-quantized")
    values = export(tmp_path, config, (1, 0), dtype=torch.int8, store=store, intermediate_size=50)
    model = r8.load(tmp_path, device="cpu")
    for name, weight in values.items():
        assert torch.equal(model.get_submodule(name).weight.dequantize(), weight)


def test_a_name_comes_before_a_pattern_and_a_pattern_before_a_class(tmp_path):
    def group(target, inputs):
        return ct({"strategy": "channel"}, inputs)["config_groups"]["a"] | {"targets": [target]}

    groups = {
        "class": group("Linear", TOKEN),
        "name": group(Q, {"dynamic": True, "strategy": "tensor"}),
        "pattern": group(r"re:.*\.0\.self_attn", None),
        "unanchored": group("re:mlp", None),
    }
    export(tmp_path, {"quant_method": "compressed-tensors", "config_groups": groups}, (1, 0))
    rules = {name: each.weight.inputs for name, each in packed_layers(r8.load(tmp_path)).items()}
    assert rules.pop(Q) == r8.InputRule("tensor")
    for name, rule in rules.items():
        assert rule == (None if ".0.self_attn" in name else r8.InputRule())


def test_quark_takes_a_layers_own_entry_first(tmp_path):
    folder = copy_of("quark-fp8-ptpc", tmp_path)

    def override(fields):
        entry = {"weight": fields["global_quant_config"]["weight"], "input_tensors": None}
        fields["layer_quant_config"] = {"*.down_proj": entry}

    edit_quantization(folder, override)
    for name, layer in packed_layers(r8.load(folder)).items():
        assert (layer.weight.inputs is None) == name.endswith("down_proj")


def test_an_older_modelopt_export_has_only_its_own_file(tmp_path):
    folder = copy_of("modelopt-fp8", tmp_path)
    edit_config(folder, quantization_config=None)
    assert_same_model(r8.load(folder), r8.load(FIXTURES / "modelopt-fp8"))


def test_a_tied_head_that_is_stored_twice_stays_tied(tmp_path):
    export(tmp_path, NATIVE, (0, 0), tie_word_embeddings=True)
    expected = r8.load(tmp_path)
    edit_tensors(
        tmp_path, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].clone()})
    )
    model = r8.load(tmp_path)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_model(model, expected)


def test_a_fnuz_device_gets_the_same_bytes_with_both_scales_doubled(monkeypatch, tmp_path):
    ocp = r8.load(FIXTURES / "modelopt-fp8", device="cpu", dtype=torch.float32)
    with monkeypatch.context() as patch:
        patch.setattr(storage, "capabilities_of", lambda device: hardware.capabilities("gfx942"))
        fnuz = r8.load(FIXTURES / "modelopt-fp8", device="cpu", dtype=torch.float32)
    ours, theirs = fnuz.get_submodule(Q).weight, ocp.get_submodule(Q).weight
    assert ours.codes.dtype == E4M3_FNUZ
    assert torch.equal(ours.codes.float() * 2, theirs.codes.float())
    assert torch.equal(ours.scale, theirs.scale * 2)
    assert ours.inputs.scale == theirs.inputs.scale * 2
    assert relative_error(logits(fnuz), logits(ocp)) < 1e-3


@pytest.mark.parametrize("name", ["k_scale", "k_proj.k_scale", "v_proj.output_scale"])
def test_cache_scales_are_accepted_with_a_note(tmp_path, name):
    folder = copy_of("modelopt-fp8", tmp_path)
    edit_tensors(folder, lambda t: t.update({f"model.layers.0.self_attn.{name}": torch.ones(1)}))
    with pytest.warns(UserWarning, match="cache stays in 16 bits"):
        model = r8.load(folder)
    assert_same_model(model, r8.load(FIXTURES / "modelopt-fp8"))


def test_it_keeps_its_own_scheme_and_says_so():
    with pytest.warns(UserWarning, match="keeps its own scheme"):
        model = r8.load(FIXTURES / "modelopt-fp8", "int8")
    assert model.get_submodule(Q).weight.codes.dtype.is_floating_point


def test_a_pruned_row_may_have_the_scale_zero(tmp_path):
    folder = copy_of("ct-int8-asym-static", tmp_path)
    edit_tensors(folder, lambda t: (t[f"{Q}.weight"][3].zero_(), t[f"{Q}.weight_scale"][3].zero_()))
    assert not r8.load(folder).get_submodule(Q).weight.dequantize()[3].any()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_configuration_may_be_saved_in_any_way(tmp_path, encoding):
    folder = copy_of("ct-int8-asym-static", tmp_path)
    text = json.dumps(read_config(folder), indent=2).replace("\n", "\r\n")
    for word in ("compressed-tensors", "int-quantized", "channel", "int", "llama"):
        text = text.replace(f'"{word}"', f'"{word.upper()}"')
    (folder / "config.json").write_bytes(text.encode(encoding))
    assert_same_model(r8.load(folder), r8.load(FIXTURES / "ct-int8-asym-static"))


def put(name, value):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors.update({name: value}))


def drop(name):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors.pop(name))


def configure(config):
    return lambda folder: edit_config(folder, quantization_config=config)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (drop(f"{Q}.weight"), f"{Q}.(weight|input)_.* does not explain"),
        (drop(f"{Q}.weight_scale"), f"lacks the tensor {Q}.weight_scale"),
        (drop(f"{Q}.input_scale"), f"lacks the tensor {Q}.input_scale"),
        (drop(f"{Q}.input_zero_point"), f"lacks the tensor {Q}.input_zero_point"),
        (drop("model.norm.weight"), "lacks the tensor model.norm.weight"),
        (put(f"{Q}.weight", torch.ones(128, 64).char()), rf"{Q}.weight .* shape \(128, 64\)"),
        (put(f"{Q}.weight", torch.ones(128, 128).to(E4M3)), "F8_E4M3, but the conf.* says int8"),
        (put(f"{Q}.weight", torch.ones(128, 128)), f"{Q}.* does not explain"),
        (put(f"{Q}.weight_scale", torch.ones(1, 128)), rf"{Q}.weight_scale .* shape \(1, 128\)"),
        (put(f"{Q}.weight_scale", torch.ones(128) / 0), f"{Q}.weight_scale .* holds inf"),
        (put(f"{Q}.weight_scale", -torch.ones(128)), f"{Q}.weight_scale .* holds -1"),
        (put(f"{Q}.weight_scale", torch.zeros(128)), "zero for codes that are not"),
        (put(f"{Q}.weight_scale_inv", torch.ones(128)), "weight_scale_inv .* is unexpected"),
        (put(f"{Q}.input_scale", torch.tensor(torch.nan)), f"{Q}.input_scale .* holds nan"),
        (put(f"{Q}.input_scale", torch.ones(2)), f"{Q}.input_scale .* a single number"),
        (put(f"{Q}.input_zero_point", torch.tensor(300)), f"{Q}.input_zero_point .* is 300"),
        (put(f"{Q}.weight_zero_point", torch.ones(128, 1).char()), "asymmetric weights"),
        (put(f"{Q}.weight_g_idx", torch.arange(128)), f"{Q}.weight_g_idx .* does not explain"),
        (put("lm_head.weight_scale", torch.ones(1)), "lm_head.weight_scale .* does not explain"),
        (configure(None), "does not explain|describes no quantization"),
        (configure({"quant_method": "awq"}), "config.json: quant_method is 'awq'"),
        (configure({"bits": 8}), "quant_method must be a string"),
        (configure("fp8"), "quantization_config must be an object"),
        (configure(ct({"num_bits": 4})), "weights are 4-bit float"),
        (configure(ct({}, format="nvfp4-pack-quantized")), "'nvfp4-pack-quantized' is not"),
        (configure(ct({}, transform_config={"config_groups": 1})), "rotations"),
        (configure(ct({}, riffle8={"format_version": 99})), "upgrade riffle8"),
        (configure(ct({}) | {"config_groups": {}}), "gives it no scheme"),
        (configure({"quant_method": "modelopt", "quant_algo": "NVFP4"}), "'NVFP4'"),
        (configure(NATIVE | {"weight_block_size": [128]}), "two positive integers"),
        (
            configure({"quant_method": "quark", "export": {"weight_format": "fake_quantized"}}),
            "must be real_quantized",
        ),
    ],
)
def test_a_bad_checkpoint_names_its_fault(tmp_path, damage, message):
    folder = copy_of("ct-int8-asym-static", tmp_path)
    damage(folder)
    with pytest.raises(r8.CheckpointError, match=message):
        r8.load(folder)
    with pytest.raises(r8.CheckpointError, match=message):
        convert(str(folder), tmp_path / "out")
    assert [each.name for each in tmp_path.iterdir()] == [folder.name]


def test_layers_that_transformers_passes_over_are_still_converted(tmp_path, monkeypatch):
    monkeypatch.setattr(LlamaForCausalLM, "_keys_to_ignore_on_load_unexpected", ["mtp"])
    folder, codes = copy_of("quark-fp8-ptpc", tmp_path), torch.randn(4, 8).to(E4M3)
    edit_tensors(
        folder, lambda t: t.update({"mtp.weight": codes, "mtp.weight_scale": torch.ones(4)})
    )
    convert(str(folder), tmp_path / "out")
    assert torch.equal(stored_tensors(tmp_path / "out")["mtp.weight"].float(), codes.float())
    assert len(packed_layers(r8.load(tmp_path / "out"))) == 14
