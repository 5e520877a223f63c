"""`r8.save`, and the streaming conversion that writes the same."""

import copy
import pickle
import warnings
import weakref

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import riffle8 as r8
from riffle8.checkpoints import shards
from riffle8.checkpoints.convert import convert
from riffle8.checkpoints.formats.compressed_tensors import FORMAT_VERSION
from riffle8.checkpoints.save import save
from riffle8.convert.scheme import SCHEMES
from tests.support import E4M3, E4M3_FNUZ, E5M2, relative_error, same_bits, tiny_model
from tests.support.checkpoint_files import (
    FIXTURES,
    TOKENS,
    assert_same_model,
    assert_same_tensors,
    logits,
    packed_layers,
    read_config,
    stored_tensors,
    write_tokenizer,
)

ASYMMETRIC = r8.InputRule(symmetric=False)
PORTABLE = SCHEMES | {
    "per-tensor": r8.Scheme("fp8", "tensor", static=True),
    "asymmetric": r8.Scheme("int8", inputs=ASYMMETRIC),
    "asymmetric-static": r8.Scheme("int8", inputs=ASYMMETRIC, static=True),
    "head": r8.Scheme("int8", head=True),
}
UNUSUAL = {
    "e5m2": r8.Scheme(E5M2),
    "capped": r8.Scheme("fp8", inputs=r8.InputRule(amax_limit=2.0)),
    "ragged": r8.Scheme("fp8", (24, 48)),
    "groups": r8.Scheme("int8", (1, 32), inputs=None),
    "columns": r8.Scheme("int8", "column", inputs=None),
    "input-blocks": r8.Scheme("int8", inputs=r8.InputRule((4, 32))),
    "input-tensor": r8.Scheme("int8", inputs=r8.InputRule("tensor")),
}
Q = "model.layers.0.self_attn.q_proj"

pytestmark = pytest.mark.filterwarnings("ignore:.*riffle8 reads them")


def quantized(scheme="fp8", device="cpu", family="llama", dtype=torch.bfloat16, **changes):
    model = tiny_model(family, dtype, **changes).to(device)
    return r8.quantize_model(model, scheme, calibration=[TOKENS])


@pytest.mark.parametrize("name", PORTABLE | UNUSUAL)
def test_saving_and_loading_gives_the_same_bits(tmp_path, device, name):
    model = quantized((PORTABLE | UNUSUAL)[name], device, tie_word_embeddings=True)
    save(model, tmp_path, shard_bytes=40_000)
    assert len(list(tmp_path.glob("model-0000?-of-0000?.safetensors"))) > 1
    loaded = r8.load(tmp_path, device=device)
    assert_same_model(loaded, model)
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == (name != "head")


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "gemma2", "qwen3_moe", "mixtral"])
def test_other_architectures_keep_their_names_on_disk(tmp_path, device, family):
    original = tiny_model(family, torch.bfloat16)
    original.save_pretrained(tmp_path / "float")
    model = r8.quantize_model(original.to(device), "int8")
    save(model, tmp_path / "saved")
    convert(str(tmp_path / "float"), tmp_path / "converted", SCHEMES["int8"])
    shapes = {name: each.shape for name, each in stored_tensors(tmp_path / "float").items()}
    for folder in (tmp_path / "saved", tmp_path / "converted"):
        assert_same_model(r8.load(folder, device=device), model)
        stored = stored_tensors(folder).items()
        assert {name: each.shape for name, each in stored if "_scale" not in name} == shapes


@pytest.mark.filterwarnings("ignore:.*in floats")
@pytest.mark.parametrize("part", ["encoder", "decoder"])
@pytest.mark.parametrize("family", ["whisper", "bart", "t5"])
def test_a_part_of_an_encoder_decoder_loads_as_that_part(tmp_path, device, family, part):
    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(family, decoder_layers=1, decoder_attention_heads=2, **sizes)
    model = getattr(transformers.AutoModel.from_config(config), part).eval()
    model.save_pretrained(tmp_path / "float")
    save(r8.quantize_model(model.to(device), "int8"), tmp_path / "saved")
    convert(str(tmp_path / "float"), tmp_path / "converted", SCHEMES["int8"])
    for folder, scheme in (("float", "int8"), ("saved", "auto"), ("converted", "auto")):
        loaded = r8.load(tmp_path / folder, scheme, device=device)
        assert type(loaded) is type(model)
        assert_same_tensors(loaded, model)


@pytest.mark.parametrize("name", [name for name, each in SCHEMES.items() if not each.static])
def test_converting_writes_what_loading_and_saving_would(tmp_path, device, name):
    source, saved, converted = (tmp_path / each for each in ("float", "saved", "converted"))
    tiny_model(dtype=torch.bfloat16).save_pretrained(source, max_shard_size="60KB")
    skip = ["*.1.mlp"]
    save(r8.load(source, name, device=device, skip=skip), saved)
    convert(str(source), converted, SCHEMES[name], skip=skip, device=torch.device(device))
    ours, theirs = stored_tensors(converted), stored_tensors(saved)
    assert ours.keys() == theirs.keys()
    assert all(same_bits(ours[key], theirs[key]) for key in ours)
    assert read_config(converted) == read_config(saved)


def test_converting_holds_one_shard_at_a_time(tmp_path, monkeypatch):
    tiny_model(dtype=torch.bfloat16, num_hidden_layers=12).save_pretrained(tmp_path / "float")
    host_copy, written, held = shards._host_copy, [], []

    def watched(tensor):
        result = host_copy(tensor)
        written.append((weakref.ref(result.untyped_storage()), result.nbytes))
        held.append(sum(size for storage, size in written if storage() is not None))
        return result

    monkeypatch.setattr(shards, "_host_copy", watched)
    convert(str(tmp_path / "float"), tmp_path / "out", shard_bytes=40_000)
    assert sum(size for _, size in written) > 400_000
    assert max(held) <= 40_000


def test_large_tensors_come_back_too(tmp_path, device):
    model = quantized("fp8", device, intermediate_size=4096, vocab_size=2048, num_hidden_layers=1)
    save(model, tmp_path)
    assert_same_model(r8.load(tmp_path, device=device), model)


def test_codes_are_written_in_logical_order_and_the_ocp_dialect(tmp_path):
    model = quantized("fp8-static")
    layer = model.get_submodule(Q)
    ocp = r8.to_dialect(layer.weight, E4M3)
    shuffled = r8.preshuffle(r8.to_dialect(ocp, E4M3_FNUZ), "mfma16")
    layer.weight = torch.nn.Parameter(shuffled, requires_grad=False)
    save(model, tmp_path)
    stored = stored_tensors(tmp_path)
    assert stored[f"{Q}.weight"].dtype == E4M3
    assert torch.equal(stored[f"{Q}.weight"].float(), ocp.codes.float())
    assert torch.equal(stored[f"{Q}.weight_scale"], ocp.scale)
    assert stored[f"{Q}.input_scale"].item() == ocp.inputs.scale


def test_each_format_version_has_a_fixture():
    for version in range(1, FORMAT_VERSION + 1):
        fields = read_config(FIXTURES / f"riffle8-v{version}")["quantization_config"]
        assert fields["riffle8"]["format_version"] == version


@pytest.mark.parametrize("name", sorted({*PORTABLE, "mixed", "moe"} - {"int8-rotated"}))
def test_transformers_reads_it_with_compressed_tensors(tmp_path, name):
    pytest.importorskip("compressed_tensors")
    family = "qwen3_moe" if name == "moe" else "llama"
    model = tiny_model(family, hidden_size=256, head_dim=64, num_hidden_layers=1)
    if name == "mixed":
        r8.quantize_model(model, "int8", skip=["*.self_attn"])
    r8.quantize_model(model, PORTABLE.get(name, "fp8"), calibration=[TOKENS])
    save(model, tmp_path)
    theirs, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    output = logits(theirs)  # which also widens its weights
    for layer_name, layer in packed_layers(model).items():
        assert torch.equal(theirs.get_submodule(layer_name).weight, layer.weight.dequantize())
    if name == "moe":  # it runs experts on float inputs
        experts = model.model.layers[0].mlp.experts
        for key, stack in list(experts.named_parameters()):
            widened = theirs.model.layers[0].mlp.experts.get_parameter(key)
            assert torch.equal(widened, stack.dequantize())
            experts.register_parameter(key, torch.nn.Parameter(stack.with_inputs(None), False))
    # Its computed INT8 scales are amax / 127.5, so those inputs round another way.
    rounds_otherwise = name in ("int8", "int8-group", "head", "mixed")
    assert relative_error(output, logits(model)) < (0.05 if rounds_otherwise else 0.015)


@pytest.mark.parametrize(
    ("scheme", "family", "message"),
    [
        ("fp8", "llama", None),
        ("int8-static", "llama", None),
        ("fp8-block", "llama", "blocks that do not divide"),
        (UNUSUAL["e5m2"], "llama", "e4m3 only"),
        (UNUSUAL["capped"], "llama", "amax_limit"),
        ("fp8", "gpt2", "Conv1D"),
    ],
)
def test_what_others_cannot_read_is_written_with_a_warning(tmp_path, scheme, family, message):
    model = quantized(scheme, family=family)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        save(model, tmp_path)
    assert [message in str(each.message) for each in caught] == ([True] if message else [])


def test_the_tokenizer_and_generation_settings_come_along(tmp_path):
    original = tiny_model()
    original.generation_config.max_new_tokens = 3
    original.save_pretrained(tmp_path / "float")
    write_tokenizer(tmp_path / "float")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "float")
    save(r8.load(tmp_path / "float"), tmp_path / "copied")
    save(r8.quantize_model(original), tmp_path / "given", tokenizer=tokenizer)
    convert(str(tmp_path / "float"), tmp_path / "converted")
    for folder in (tmp_path / name for name in ("copied", "given", "converted")):
        found = AutoTokenizer.from_pretrained(folder)
        assert (found("w9 w3").input_ids, found.chat_template) == ([9, 3], tokenizer.chat_template)
        assert r8.load(folder).generation_config.max_new_tokens == 3
        assert AutoConfig.from_pretrained(folder).architectures == ["LlamaForCausalLM"]
        assert len({file.stat().st_mode for file in folder.iterdir()}) == 1


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_nothing_is_overwritten_unless_asked(tmp_path):
    target, model = tmp_path / "out", quantized("int8")
    save(quantized(), target, shard_bytes=40_000)
    (target / "notes.txt").write_text("mine")
    before = snapshot(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        save(model, target)
    with pytest.raises(FileExistsError, match="no checkpoint"):
        save(model, tmp_path, overwrite=True)
    with pytest.raises(FileExistsError, match="is a file"):
        save(model, target / "notes.txt", overwrite=True)
    with pytest.raises(ValueError, match="the source itself"):
        convert(str(target), target, overwrite=True)
    assert snapshot(tmp_path) == before

    save(model, target, overwrite=True)
    assert_same_model(r8.load(target, device="cpu"), model)
    names = {"out", "config.json", "generation_config.json", "model.safetensors", "notes.txt"}
    assert {path.name for path in tmp_path.rglob("*")} == names


def test_a_write_that_runs_out_of_room_leaves_the_old_checkpoint(tmp_path):
    resource = pytest.importorskip("resource")
    model = quantized()
    save(quantized("int8"), tmp_path / "out")
    before, limits = snapshot(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError, match="cannot be written"):
            save(model, tmp_path / "out", overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert snapshot(tmp_path) == before


def test_the_target_does_not_exist_until_it_is_whole(tmp_path):
    seen = []

    def interrupt(done, total):
        seen.append([(path.name, (path / "config.json").exists()) for path in tmp_path.iterdir()])
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        save(quantized(), tmp_path / "out", shard_bytes=1, progress=interrupt)
    assert all(name.startswith("out.partial-") and not loads for [(name, loads)] in seen)
    assert not list(tmp_path.iterdir())


def with_nan():
    model = tiny_model()
    model.get_submodule(Q).weight.data[0, 0] = torch.nan
    return r8.quantize_model(model)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (tiny_model, ValueError, "no 8-bit layers"),
        (lambda: r8.quantize_model(torch.nn.Linear(4, 4)), TypeError, "torch.save"),
        (with_nan, ValueError, f"{Q}.weight holds values that are not finite"),
    ],
)
def test_a_model_that_cannot_be_saved_says_why(tmp_path, make, error, message):
    with pytest.raises(error, match=message):
        save(make(), tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_copy_of_a_model_has_a_save_pretrained_of_its_own(tmp_path):
    model = r8.quantize_model(tiny_model(), "fp8")
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    r8.dequantize_model(model)
    for number, each in enumerate([*copies, copies[0].model]):
        each.save_pretrained(tmp_path / str(number))
        assert_same_tensors(r8.load(tmp_path / str(number), device="cpu"), each)


def test_a_users_subclass_is_saved_as_the_class_that_readers_know(tmp_path):
    class Mine(transformers.LlamaForSequenceClassification):
        pass

    model = r8.quantize_model(Mine(tiny_model().config).eval(), "fp8")
    save(model, tmp_path)
    assert_same_model(r8.load(tmp_path, device="cpu"), model)


def test_a_model_that_its_configuration_would_not_build_is_named(tmp_path):
    model = quantized()
    del model.model.layers[1]
    with pytest.warns(UserWarning, match=r"will not load by its configuration: .*layers\.1"):
        save(model, tmp_path / "pruned")
    model.model.layers[0] = torch.compile(model.model.layers[0])
    with pytest.raises(ValueError, match=r"model\.layers\.0 is wrapped by torch\.compile"):
        save(model, tmp_path / "compiled")
