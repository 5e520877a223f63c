"""What must hold in both engines."""

import shutil
import sys
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file

import riffle8 as r8
from tests.engines import probes
from tests.engines.host import EngineError
from tests.engines.models import WITHIN_NOISE, assert_holds_weights

slow = pytest.mark.matrix


def assert_serves(engine, models, folder, scheme="int8-rotated", *, floats=None, experts=False):
    """It answers as riffle8's own model does, and riffle8's kernels compute that on every rank."""
    engine.on_ranks(probes.watch_kernels)
    assert models.error(engine, folder, scheme, floats=floats) < WITHIN_NOISE
    for kernels in engine.on_ranks(probes.launched_kernels):
        products = {each.partition(".")[2] for each in kernels if "reference" not in each}
        assert any("linear" in each and "grouped" not in each for each in products), kernels
        assert any("grouped_linear" in each for each in products) == experts, kernels


@pytest.mark.pretrained
@pytest.mark.parametrize("stored", [None, "fp8", "int8", "fp8-block"])
def test_smollm2(host, models, stored):
    folder = models.folder("smollm2", stored)
    with host.start(folder) as engine:
        assert_serves(engine, models, folder, floats=models.folder("smollm2"))


@pytest.mark.parametrize(
    "stored",
    [
        None,
        "fp8-block",
        *(pytest.param(each, marks=slow) for each in ("int8-rotated", "int8-group")),
        pytest.param("fp8-weight-only", marks=slow),
    ],
)
def test_experts_and_updates(host, models, stored):
    first, second = (models.folder("moe", stored, seed) for seed in (0, 1))
    with host.start(first) as engine:
        assert_holds_weights(engine.on_ranks(probes.packed_weights), models.loaded(first))
        assert_serves(engine, models, first, floats=models.folder("moe"), experts=True)
        addresses = engine.on_ranks(probes.addresses)

        engine.reload(second)
        assert_holds_weights(engine.on_ranks(probes.packed_weights), models.loaded(second))
        assert models.error(engine, second, floats=models.folder("moe", None, 1)) < WITHIN_NOISE
        assert models.error(engine, first, floats=models.folder("moe")) > 5 * WITHIN_NOISE

        engine.send(first)
        assert_holds_weights(engine.on_ranks(probes.packed_weights), models.loaded(first))
        assert engine.on_ranks(probes.addresses) == addresses


@pytest.mark.parametrize("spreads_experts", [False, pytest.param(True, marks=slow)])
def test_two_ranks_add_up_to_the_whole(host, models, spreads_experts):
    folder, other = (models.folder("moe", "fp8-block", seed) for seed in (0, 1))
    with host.start(folder, ranks=2, spreads_experts=spreads_experts) as engine:
        assert_holds_weights(engine.on_ranks(probes.packed_weights), models.loaded(folder))
        assert_serves(engine, models, folder, floats=models.folder("moe"), experts=True)
        engine.reload(other)
        assert_holds_weights(engine.on_ranks(probes.packed_weights), models.loaded(other))


@slow
def test_two_ranks_quantize_their_own_shares(host, models):
    folder = models.folder("moe")
    with host.start(folder, ranks=2) as engine:
        assert_serves(engine, models, folder, experts=True)


@pytest.mark.parametrize(
    "name",
    [
        "modelopt-fp8",  # a scale each for q, k and v, and static inputs
        *(
            pytest.param(each, marks=slow)
            for each in ("ct-int8-asym-static", "quark-fp8-ptpc", "ct-moe-fp8-dynamic")
        ),
    ],
)
def test_an_exporters_checkpoint_keeps_its_codes(host, models, name):
    folder = models.folder(name)
    with host.start(folder) as engine:
        (weights,) = engine.on_ranks(probes.packed_weights)
        assert_holds_weights([weights], models.loaded(folder))
        own = models.loaded(folder).get_parameter("model.layers.1.self_attn.v_proj.weight")
        assert weights["model.layers.1.self_attn.qkv_proj.weight"].inputs == own.inputs
        assert_serves(engine, models, folder, experts="moe" in name)


@slow
def test_experts_that_were_saved_as_floats_get_their_codes_back(host, models):
    folder = models.folder("granite", "fp8")
    with host.start(folder) as engine:
        assert_serves(engine, models, folder, floats=models.folder("granite"), experts=True)


@slow
@pytest.mark.parametrize("dummy", [False, True])
def test_latent_attention_gets_floats_where_it_reads_a_weight(host, models, dummy):
    """That attention needs compiled code, so this model only loads."""
    folder, name = (
        models.folder("deepseek", "fp8-block"),
        "model.layers.1.self_attn.kv_b_proj.weight",
    )
    expected = models.loaded(folder)
    with host.start(folder, dummy=dummy) as engine:
        engine.send(folder)
        (packed,) = engine.on_ranks(probes.packed_weights)
        (floats,) = engine.on_ranks(lambda model: model.get_parameter(name).data)
    assert type(floats) is torch.Tensor
    assert torch.equal(floats, expected.get_parameter(name).dequantize(torch.bfloat16))
    assert not any("fused_qkv_a" in each for each in packed)
    down = "model.layers.1.mlp.experts.{}".format
    own = expected.get_parameter(down("down_proj")).dequantize()
    assert torch.equal(packed[down("w2_weight")].dequantize(), own)


@slow
def test_the_caches_scales_reach_the_engine(host, models, tmp_path):
    folder = shutil.copytree(models.folder("llama", "fp8"), tmp_path / "model")
    (file,) = folder.glob("*.safetensors")
    names = [f"model.layers.{layer}.self_attn.{kind}_scale" for layer in (0, 1) for kind in "kv"]
    save_file(load_file(file) | {name: torch.tensor(0.25) for name in names}, file)

    def key_scale(model):
        attention = model.model.layers[1].self_attn.attn
        return float(attention._k_scale if host_name == "vllm" else attention.k_scale)

    host_name = host.engine
    options = {"kv_cache_dtype": "fp8_e4m3"} if host_name == "vllm" else {}
    with host.start(folder, **options) as engine:
        assert engine.on_ranks(key_scale) == [0.25]


def test_settings_choose_the_scheme_and_the_layers(host, models):
    folder, skip = models.folder("moe"), ["*.0.self_attn", "*.gate_proj", "*.up_proj"]
    with host.start(folder, settings={"scheme": "fp8", "skip": skip}) as engine:
        own = r8.load(folder, "fp8", skip=skip, fuse=False)
        assert_holds_weights(engine.on_ranks(probes.packed_weights), own)


def test_dummy_weights_give_way_to_a_trainers(host, models):
    folder = models.folder("moe", "fp8")
    with host.start(folder, dummy=True) as engine:
        assert torch.tensor(engine.continue_prompt([5, 6, 7], 2)[1]).isfinite().all()
        engine.send(models.folder("moe"))  # in 16 bits
        assert_holds_weights(engine.on_ranks(probes.packed_weights), models.loaded(folder))

        with pytest.raises(EngineError, match="qkv_proj has arrived without some of its rows"):
            engine.send(folder, "0.self_attn.k_proj.weight")


@slow
def test_codes_cannot_update_a_server_that_started_from_floats(host, models):
    with (
        host.start(models.folder("llama")) as engine,
        pytest.raises(EngineError, match="the model has no quantization_config"),
    ):
        engine.reload(models.folder("llama", "fp8", 1))


def test_an_8_bit_head_is_refused(host, models, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        r8.save(r8.load(models.folder("llama"), r8.Scheme(head=True)), folder := tmp_path / "out")
    with (
        pytest.raises(EngineError, match="lm_head is stored in 8 bits, but riffle8 leaves it out"),
        host.start(folder),
    ):
        pass


def test_being_installed_imports_nothing(host, models):
    with host.start(models.folder("llama"), quantization=None) as engine:
        engine.continue_prompt([5, 6, 7], 2)
        assert engine.on_ranks(probes.imports_riffle8) == [False]
        assert not engine.run(probes.imports_riffle8)
        assert engine.run(lambda _: "riffle8_plugins" in sys.modules)
