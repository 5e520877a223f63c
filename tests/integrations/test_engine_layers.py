"""What the engines' plugins share, under a loader of the tests' own."""

import importlib.metadata
import logging
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import riffle8 as r8
import riffle8_plugins
from riffle8.integrations.engines import products
from riffle8.integrations.engines.layers import LinearMethod
from riffle8.integrations.engines.policy import Left, Policy
from riffle8.integrations.engines.settings import Settings
from riffle8.tensor import oriented
from tests.support import E4M3, E4M3_FNUZ, relative_error

ROWS, K = (192, 64, 64), 320  # of q, k and v


def stored(weights, inputs=None, dtype="float", **more):
    """A compressed-tensors configuration."""
    inputs = {"type": dtype, **(inputs or {"strategy": "token", "dynamic": True})}
    group = {"targets": ["Linear"], "weights": {"type": dtype, **weights}} | more
    groups = {"all": group | {"input_activations": inputs}}
    return {"quant_method": "compressed-tensors", "config_groups": groups}


BY_ROW = stored({"strategy": "channel"})
BY_BLOCK = stored({"strategy": "block", "block_structure": [128, 128]})
STATIC = stored({"strategy": "tensor"}, {"strategy": "tensor"})
LOGGER = logging.getLogger("riffle8")


def policy_of(config=None, **settings):
    return Policy(Settings.read({"riffle8": settings}, LOGGER, can_fuse=True), config, LOGGER)


class Loading:
    loads_dummies = False

    def placeholder(self, shape, dtype, stored):
        return torch.empty(shape, dtype=dtype, device="meta")

    def as_loadable(self, data, *, is_stack):
        return data

    def part_key(self, where):
        return where["part"]

    def count_parts(self, layer, parts, where):
        return 1


class Layer(nn.Module):
    """Merged projections, of which a rank holds a share of the rows or of the columns."""

    def __init__(self, config=None, *, rank=0, ranks=1, axis=0, **settings):
        super().__init__()
        self.rank, self.ranks, self.axis = rank, ranks, axis
        self.rows = [each // ranks if axis == 0 else each for each in ROWS]
        policy = policy_of(config, **settings)
        self.method = LinearMethod("qkv_proj", policy, policy.for_linear("qkv_proj", {}), Loading())
        sizes = K // ranks if axis == 1 else K, self.rows, K, sum(ROWS)
        self.method.create_weights(self, *sizes, torch.bfloat16, weight_loader=self.place)

    def place(self, parameter, tensor, part):
        parameter.split(self.rows)[part].copy_(tensor.chunk(self.ranks, self.axis)[self.rank])

    def load(self, parts):
        for part, tensors in enumerate(parts):
            for name, tensor in tensors.items():
                getattr(self, name).weight_loader(getattr(self, name), tensor, part)
        self.method.process_weights_after_loading(self)
        return self


def projections(dtype=E4M3, block="row", **options):
    values = [torch.randn(n, K) * (0.5 + torch.rand(n, 1)) * (i + 1) for i, n in enumerate(ROWS)]
    return [r8.quantize(each, dtype, block, **options) for each in values]


def tensors(parts, **more):
    return [{"weight_scale": each.scale, "weight": each.codes, **more} for each in parts]


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("config", "block"),
    [
        (BY_ROW, "row"),
        (BY_BLOCK, (128, 128)),
        (stored({"strategy": "tensor"}), "tensor"),
        (stored({"strategy": "group", "group_size": 64}), (1, 64)),
    ],
)
def test_shares_keep_their_values_and_add_up_to_the_whole(config, block, axis):
    parts, x = projections(block=block), torch.randn(7, K).bfloat16()
    layers = [Layer(config, rank=rank, ranks=2, axis=axis).load(tensors(parts)) for rank in (0, 1)]
    shares = [torch.cat([p.dequantize().chunk(2, axis)[rank] for p in parts]) for rank in (0, 1)]
    for layer, share in zip(layers, shares, strict=True):
        assert torch.equal(layer.weight.dequantize(), share)
    if axis == 1:
        pairs = zip(layers, x.chunk(2, 1), strict=True)
        total = sum(layer.method.apply(layer, each).float() for layer, each in pairs)
        assert relative_error(total, x.float() @ torch.cat(shares, 1).T) < 0.04


def test_a_16_bit_layer_is_quantized_as_soon_as_it_is_whole():
    layer, parts = Layer(scheme="fp8"), [torch.randn(n, K).bfloat16() for n in ROWS]
    for part, values in enumerate(parts):
        assert layer.weight.is_meta
        layer.weight.weight_loader(layer.weight, values, part)
    assert torch.equal(layer.weight.dequantize(), r8.quantize(torch.cat(parts)).dequantize())


def test_an_update_may_come_through_the_parameters_of_the_first_load():
    layer = Layer(scheme="int8")
    slot = layer.weight
    address = layer.load([{"weight": torch.randn(n, K)} for n in ROWS]).weight.packed.data_ptr()
    for part, n in enumerate(ROWS):
        slot.weight_loader(slot, torch.zeros(n, K), part)
    assert not layer.weight.dequantize().any()
    assert layer.weight.packed.data_ptr() == address


def test_ocp_codes_become_fnuz_on_gfx942(amd, request):
    parts = projections(block="tensor")
    layer = Layer(STATIC).load(tensors(parts, input_scale=torch.tensor(0.25)))
    is_fnuz = request.node.callspec.id == "gfx942"
    for _ in ("the first load", "an update"):
        assert layer.weight.packed.dtype == (E4M3_FNUZ if is_fnuz else E4M3)
        assert layer.weight.inputs.scale == (0.5 if is_fnuz else 0.25)
        with r8.use_backend("reference"):
            expected = torch.cat([each.dequantize() for each in parts])
            assert torch.equal(layer.weight.dequantize(), expected)
        parts = projections(block="tensor")
        layer.load(tensors(parts, input_scale=torch.tensor(0.25)))


def test_merged_static_inputs_take_the_widest_range():
    parts = tensors(projections(block="tensor"))
    for part, scale in zip(parts, (0.5, 2.0, 1.0), strict=True):
        part["input_scale"] = torch.tensor([scale])
    assert Layer(STATIC).load(parts).weight.inputs == r8.InputRule("tensor", 2.0)

    config = stored({"strategy": "channel"}, {"strategy": "tensor", "symmetric": False}, "int")
    parts = tensors(projections("int8"), input_scale=torch.tensor(1.0))
    for part, zero in zip(parts, (-128, 127, 0), strict=True):  # 0 to 255, and -255 to 0
        part["input_zero_point"] = torch.tensor(zero, dtype=torch.int8)
    assert Layer(config).load(parts).weight.inputs == r8.InputRule("tensor", 2.0, 0, False)


def test_an_8_bit_checkpoints_layer_may_be_in_floats_or_be_skipped():
    floats, x = [torch.randn(n, K).bfloat16() for n in ROWS], torch.randn(3, K).bfloat16()
    layer = Layer(BY_ROW).load([{"weight": each} for each in floats])
    assert torch.equal(layer.method.apply(layer, x), x @ torch.cat(floats).T)

    parts = projections()
    layer = Layer(BY_ROW, skip=["?_proj"]).load(tensors(parts))
    assert type(layer.weight) is nn.Parameter
    assert torch.equal(layer.weight, torch.cat([each.dequantize(torch.bfloat16) for each in parts]))


def test_a_models_own_loader_places_the_scales_too():
    layer, parts = Layer(BY_ROW), projections()
    usual = layer.weight.weight_loader
    del layer.weight.weight_loader
    assert not hasattr(layer.weight, "weight_loader")
    layer.weight.weight_loader = lambda to, tensor, part: usual(to, flipped(tensor), part)

    def flipped(tensor):
        return tensor[torch.arange(len(tensor) - 1, -1, -1)]

    expected = torch.cat([each.dequantize().flip(0) for each in parts])
    assert torch.equal(layer.load(tensors(parts)).weight.dequantize(), expected)


def test_tensors_may_come_from_several_threads():
    layer, parts = Layer(BY_ROW), projections()
    slots, place = dict(layer.named_parameters()), layer.place

    def slowly(parameter, tensor, part):
        time.sleep(0.02)
        place(parameter, tensor, part)

    layer.weight.weight_loader = slowly
    with ThreadPoolExecutor(6) as pool:
        for part, named in enumerate(tensors(parts)):
            for name, tensor in named.items():
                pool.submit(slots[name].weight_loader, slots[name], tensor, part)
    assert torch.equal(
        layer.load([]).weight.dequantize(), torch.cat([p.dequantize() for p in parts])
    )


def test_a_pruned_row_may_have_no_scale():
    parts = tensors(projections())
    parts[1]["weight_scale"][5] = 0
    with pytest.raises(r8.CheckpointError, match="zero for codes that are not"):
        Layer(BY_ROW).load(parts)
    parts[1]["weight"].view(torch.uint8)[5] = 0
    assert not Layer(BY_ROW).load(parts).weight.dequantize()[ROWS[0] + 5].any()


@pytest.mark.parametrize(
    ("config", "change", "message"),
    [
        (BY_ROW, lambda parts: parts.pop(), "has arrived without some of its rows"),
        (BY_ROW, lambda parts: parts.clear(), "no weight has arrived for qkv_proj"),
        (BY_ROW, lambda parts: parts[1].pop("weight_scale"), "has arrived without its scale"),
        (BY_ROW, lambda parts: parts[1]["weight_scale"].neg_(), "must be positive and finite"),
        (BY_BLOCK, lambda parts: None, r"has \(2, 3\) scales, got \(192, 1\)"),
        (STATIC, lambda parts: None, "has arrived without its input scale"),
        (None, lambda parts: parts[0].pop("weight_scale"), "has no quantization_config"),
        (stored({"strategy": "channel"}, dtype="int"), lambda parts: None, "says int8"),
        (BY_ROW, lambda parts: parts[2].update(weight=torch.ones(64, K)), "has parts in float8"),
        (BY_ROW, lambda parts: parts[0].update(weight_zero_point=torch.ones(1)), "is not zero"),
        (BY_ROW, lambda parts: parts[0].update(weight_rotation=torch.tensor([64])), "as rotated"),
    ],
)
def test_a_bad_checkpoint_is_refused(config, change, message):
    parts = tensors(projections())
    change(parts)
    with pytest.raises(r8.CheckpointError, match=message):
        Layer(config).load(parts)


def test_rotated_codes_are_not_cut_inside_a_run():
    config = stored({"strategy": "channel"}, dtype="int", format="int-quantized-rotated")
    parts = tensors(projections("int8", rotation=64))
    assert Layer(config, ranks=2).load(parts).weight.rotation == 64
    with pytest.raises(r8.CheckpointError, match="160 inputs of qkv_proj end inside a rotated run"):
        Layer(config, ranks=2, axis=1).load(parts)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("fp8", "must be a JSON object"),
        ({"scheme": "fp8-static"}, "serve the checkpoint that `riffle8 convert` writes"),
        ({"scheme": "pf8"}, "must be one of auto, .*, got 'pf8'$"),
        ({"skip": "*.mlp"}, "must be a list of globs"),
        ({"fuse": False}, "has no setting 'fuse'; it has scheme, skip"),
    ],
)
def test_bad_settings_are_refused(given, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Settings.read({"riffle8": given}, LOGGER, can_fuse=False)


def test_settings_outside_our_key_get_a_warning(caplog):
    assert Settings.read({"scheme": "fp8", "theirs": 1}, LOGGER, can_fuse=True) == Settings()
    assert caplog.messages == [
        'riffle8: reads settings only under its own key, as in {"riffle8": {"scheme": "fp8"}}'
    ]


def test_what_is_left_to_the_engine(caplog):
    policy = policy_of(skip=["*.1", "*.k_proj", "down_proj"])
    for name in ("layers.0.mlp.gate", "score", "layers.1.mlp.down_proj"):
        assert isinstance(policy.for_linear(name, {}), Left)
    assert policy.for_linear("layers.11.mlp.down_proj", {}).scheme.rotation == 64
    with pytest.raises(ValueError, match=r"skip names only part of layers\.0\.qkv_proj"):
        policy.for_linear("layers.0.qkv_proj", {})

    for name in ("layers.0.experts", "layers.2.experts"):
        assert isinstance(policy.for_experts(name, "they have biases"), Left)
    policy.warn_of_unused_globs()
    assert caplog.messages == [
        "riffle8: experts are left to the engine, in floats, because they have biases",
        "riffle8: skip's 'down_proj' matches no layer that could be in 8 bits on this rank; "
        "those have names such as layers.11.mlp.down_proj",
    ]


def test_formats_that_cannot_be_served_are_refused():
    with pytest.raises(r8.CheckpointError, match="quant_method is 'awq'"):
        policy_of({"quant_method": "awq"})
    other = STATIC["config_groups"]["all"] | {"targets": ["re:.*k_proj"]}
    mixed = BY_ROW | {"config_groups": BY_ROW["config_groups"] | {"other": other}}
    with pytest.raises(r8.CheckpointError, match="the parts of qkv_proj differ in scheme"):
        Layer(mixed)


@pytest.mark.parametrize(
    "rule",
    [
        r8.InputRule(),
        r8.InputRule((1, 64)),
        r8.InputRule("tensor", 0.05),
        r8.InputRule("tensor", 0.05, 3, symmetric=False),
        r8.InputRule(symmetric=False),
        None,
    ],
    ids=repr,
)
@pytest.mark.parametrize("leading", [(1,), (2, 9)])
def test_fused_products_follow_every_input_rule(device, rule, leading):
    weight = r8.preshuffle(
        r8.quantize(torch.randn(72, 256, device=device), "int8").with_inputs(rule)
    )
    x, residual, up = torch.randn(3, *leading, 256, device=device)
    gain, bias = torch.randn(256, device=device), torch.randn(72, device=device)

    y, total = products.engine_rmsnorm_linear(x, residual, gain, 1e-5, oriented(weight), bias)
    normed = torch.nn.functional.rms_norm(x + residual, (256,), gain, 1e-5)
    assert torch.equal(total, x + residual)
    assert relative_error(y, r8.linear(normed, weight, bias)) < 2e-3

    y = products.engine_silu_mul_linear(torch.cat([x, up], -1), oriented(weight), bias)
    assert relative_error(y, r8.linear(torch.nn.functional.silu(x) * up, weight, bias)) < 2e-3


@pytest.mark.parametrize(
    ("engine", "version", "span"),
    [
        ("vllm", "0.25.1", "0.26 to 0.32"),
        ("vllm", "1.0rc1", "0.26 to 0.32"),
        ("sglang", "0.5.21", "1.0"),
    ],
)
def test_a_release_that_was_not_run_is_refused(engine, version, span):
    config = riffle8_plugins._deferred_config(object, engine, "riffle8")
    with (
        mock.patch.object(importlib.metadata, "version", return_value=version),
        pytest.raises(RuntimeError, match=f"runs in {engine} {span}, but {version} is installed"),
    ):
        config()


def test_the_entry_points_import_nothing_large():
    program = "import sys, riffle8_plugins; sys.exit('torch' in sys.modules)"
    folder = Path(riffle8_plugins.__file__).parent
    subprocess.run([sys.executable, "-c", program], check=True, cwd=folder)
