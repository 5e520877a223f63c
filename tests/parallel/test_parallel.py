"""Several processes that share a model agree with one that holds all of it."""

import copy
import json
import logging
import os
import socket
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

import riffle8 as r8
from riffle8.checkpoints.files import StoredTensor
from riffle8.models.fusion import explain_fusion
from riffle8.ops.cuts import Cut
from riffle8.parallel.weights import cut_parameter
from tests.support import exact_values, relative_error, same_bits, tiny_model
from tests.support.checkpoint_files import FIXTURES, TOKENS, logits, write_tokenizer
from tests.support.child_python import run_python
from tests.support.moe_models import moe_model
from tests.support.several_ranks import LOOPBACK, PATIENCE, on_ranks

ROWS, BLOCKS = r8.Scheme("int8", inputs=None), r8.Scheme("fp8", (24, 48), inputs=None)
each_count = pytest.mark.parametrize("count", [2, 4])


def mesh():
    return dist.init_device_mesh("cpu", (dist.get_world_size(),))


def with_biases(family="llama", **changes):
    model = moe_model(family, **changes)
    for name, parameter in model.named_parameters():
        if name.endswith("proj.bias"):
            parameter.data.normal_()
    return model


def assert_holds_its_share(part, whole, count=None):
    """Of every matrix but routers and DeepSeek's latents; two key heads go no further than two."""
    count, wholes = count or dist.get_world_size(), dict(whole.named_parameters())
    for name, parameter in part.named_parameters():
        size = wholes[name].numel()
        if parameter.dim() > 1 and not name.endswith("gate.weight") and "_a_proj" not in name:
            has_keys = any(each in name for each in (".k_proj", ".v_proj", ".qkv_proj"))
            assert parameter.numel() <= size / (2 if has_keys else count) + 64, name
        assert type(parameter) is type(wholes[name]), name


def memory_of(parameter):
    held = parameter.packed if isinstance(parameter, r8.PackedTensor) else parameter
    return weakref.ref(held.untyped_storage())


def agree_without_rounded_inputs():
    for family, changes, schemes in [
        ("llama", {"attention_bias": True, "mlp_bias": True}, (None, ROWS, BLOCKS)),
        ("qwen3_moe", {}, (None, ROWS, BLOCKS)),
        ("gemma2", {}, (ROWS,)),  # a tied head, and a scaled embedding
        ("phi3", {}, (BLOCKS,)),  # merged projections
        ("deepseek_v3", {}, (BLOCKS,)),
    ]:
        floats = with_biases(family, **changes)
        for scheme in schemes:
            whole = r8.quantize_model(copy.deepcopy(floats), scheme) if scheme else floats
            part = copy.deepcopy(whole)
            before = {name: memory_of(each) for name, each in part.named_parameters()}
            r8.parallelize(part, dist.group.WORLD)
            for name, parameter in part.named_parameters():
                is_cut = parameter.shape != whole.get_parameter(name).shape
                assert (before[name]() is None) == is_cut, name
            assert relative_error(logits(part), logits(whole)) < 1e-5, (family, scheme)
            assert_holds_its_share(part, whole)
            assert explain_fusion(part) == explain_fusion(whole), (family, scheme)


@each_count
def test_weight_only_and_float_models_agree_closely(count):
    on_ranks(count, agree_without_rounded_inputs)


def agree_within_noise(device):
    static = r8.Scheme("int8", inputs=r8.InputRule(scale=0.05, zero_point=-9))
    for family in ("llama", "qwen3_moe"):
        floats = with_biases(family, attention_bias=True, hidden_size=128).to(device)
        for scheme in ("fp8", "fp8-block", static):
            whole = r8.quantize_model(copy.deepcopy(floats), scheme)
            part = r8.parallelize(copy.deepcopy(whole), dist.group.WORLD)
            # Two independent roundings of the same size lie sqrt(2) times that size apart.
            noise = 2**0.5 * relative_error(logits(whole), logits(floats))
            assert relative_error(logits(part), logits(whole)) < noise, (family, scheme)


@each_count
def test_rounded_inputs_agree_within_their_own_noise(count):
    on_ranks(count, agree_within_noise, "cpu")


def follow_other_plans():
    # The first gathers q, k and v for norms across heads; the last has a sink for each head.
    grid = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    for family in ("olmo2", "gpt_neox", "granite_swa"):
        whole = r8.quantize_model(tiny_model(family), ROWS)
        part = r8.parallelize(copy.deepcopy(whole), grid)
        assert relative_error(logits(part), logits(whole)) < 1e-5, family
        assert_holds_its_share(part, whole, 2)


def test_other_plans_on_a_mesh_of_two_dimensions():
    on_ranks(4, follow_other_plans)


@pytest.mark.parametrize("width", [64, 192])
@pytest.mark.parametrize("axis", [-2, -1])
def test_a_shard_keeps_the_scales_of_the_blocks_that_it_cuts(device, axis, width):
    whole = r8.preshuffle(r8.quantize(torch.randn(384, 384, device=device), "fp8", (128, 128)))
    for start in range(0, 384, width):
        part = cut_parameter(whole, Cut(axis, 384, (range(start, start + width),)))
        assert (part.block[axis], part.block[-3 - axis]) == (64, 128)
        assert part.layout_name == whole.layout_name
        assert same_bits(part.codes, whole.codes.narrow(axis, start, width))
        assert torch.equal(exact_values(part), exact_values(whole).narrow(axis, start, width))


def load_own_slices(sources):
    mapped, ranks = StoredTensor.mapped, mesh()
    for folder, scheme in sources:
        sizes = {}

        def watched(self, cut=None, sizes=sizes):
            tensor = mapped(self, cut)
            sizes[self.name] = tensor.numel() / torch.Size(self.shape).numel()
            return tensor

        with mock.patch.object(StoredTensor, "mapped", watched):
            part = r8.load(folder, scheme, dtype=torch.float32, mesh=ranks)
        read = [
            size
            for name, size in sizes.items()
            if name.endswith("proj.weight") and "_a_" not in name
        ]
        assert min(read) == 1 / ranks.size(), folder
        assert max(read) <= 0.5, folder  # of two key heads
        whole = r8.load(folder, scheme, dtype=torch.float32, device="cpu")
        assert_holds_its_share(part, whole)
        expected = r8.parallelize(whole, ranks).state_dict()
        for name, tensor in part.state_dict().items():
            assert torch.equal(tensor, expected[name]), (folder, name)
        assert relative_error(logits(part), logits(whole)) < 1e-5, folder


@pytest.mark.parametrize(("count", "which"), [(2, slice(0, None, 2)), (4, slice(1, None, 2))])
@pytest.mark.filterwarnings("ignore:.*riffle8 reads them")
def test_loading_reads_only_the_ranks_slices(tmp_path, count, which):
    with_biases(attention_bias=True, tie_word_embeddings=True).save_pretrained(tmp_path / "dense")
    moe_model("mixtral").save_pretrained(tmp_path / "sparse")
    r8.save(r8.quantize_model(moe_model("deepseek_v3"), BLOCKS), tmp_path / "blocks")
    sources = [
        (tmp_path / "dense", r8.Scheme("int8", head=True)),
        (tmp_path / "dense", BLOCKS),
        (tmp_path / "sparse", r8.Scheme("fp8", "tensor")),
        (tmp_path / "sparse", BLOCKS),
        (tmp_path / "blocks", "auto"),
        (FIXTURES / "ct-moe-fp8-dynamic", "auto"),
        (FIXTURES / "ct-int8-asym-static", "auto"),
    ]
    on_ranks(count, load_own_slices, sources[which])


def sample_in_step(device, captures):
    rank, messages = dist.get_rank(), []
    logging.getLogger("riffle8").addFilter(lambda record: messages.append(record.getMessage()))
    logging.getLogger("riffle8").setLevel(logging.INFO)
    for family in ("llama", "qwen3_moe"):
        torch.manual_seed(0)
        whole = r8.quantize_model(tiny_model(family).to(device), ROWS)
        part = r8.parallelize(copy.deepcopy(whole), dist.group.WORLD)
        prompt, options = TOKENS.to(device) + 170, {"max_new_tokens": 12, "do_sample": True}
        torch.manual_seed(0)
        expected = whole.generate(prompt, **options)
        for generate in (part.generate, lambda *a, part=part, **k: r8.generate(part, *a, **k)):
            torch.manual_seed(rank)
            assert torch.equal(generate(prompt, **options), expected)
    if captures is not None:
        assert any("uncaptured" in each for each in messages) != captures, messages


def test_every_rank_samples_what_one_process_would(device):
    on_ranks(2, sample_in_step, device, False if device == "cuda" else None)


@pytest.mark.gpu
def test_a_graph_holds_the_exchanges_of_nccl():
    on_ranks(1, sample_in_step, "cuda", True, backend="nccl")


@pytest.mark.gpu
def test_two_ranks_on_one_gpu():
    on_ranks(2, agree_within_noise, "cuda")


def refuse_misuse(folder):
    for changes, message in [
        (
            {"num_attention_heads": 3, "num_key_value_heads": 3, "hidden_size": 48},
            "3 attention heads of model.layers.0",
        ),
        (
            {"num_attention_heads": 6, "num_key_value_heads": 3, "hidden_size": 48},
            "3 key-value heads",
        ),
        ({"intermediate_size": 65}, "65 outputs of model.layers.0.mlp.gate_proj cannot be split"),
        ({"family": "qwen3_moe", "moe_intermediate_size": 33}, "33 intermediate channels"),
        ({"family": "cohere", "use_qk_norm": True}, "q_norm.weight has a part for each head"),
        ({"family": "gpt2"}, "has no tensor-parallel plan"),
    ]:
        model = r8.quantize_model(tiny_model(**changes), ROWS)
        before = logits(model)
        with pytest.raises(ValueError, match=message):
            r8.parallelize(model, dist.group.WORLD)
        assert torch.equal(logits(model), before)
    with pytest.raises(TypeError, match="mesh must be a DeviceMesh"):
        r8.parallelize(model, 2)
    with pytest.raises(ValueError, match="not a wrapper around it"):
        r8.parallelize(torch.compile(tiny_model()), dist.group.WORLD)

    model = r8.parallelize(r8.quantize_model(tiny_model(), ROWS), mesh())
    own = transformers.GenerationConfig(do_sample=True, temperature=1.0 + dist.get_rank())
    for call, error, message in [
        (lambda: model.generate(TOKENS, generation_config=own), ValueError, "in temperature"),
        (lambda: model.generate(TOKENS, suppress_tokens=[dist.get_rank()]), ValueError, "suppress"),
        (lambda: model.resize_token_embeddings(212), ValueError, "resize it before"),
        (lambda: r8.parallelize(model, dist.group.WORLD), ValueError, "already parallelized"),
        (lambda: r8.quantize_model(model), ValueError, "quantize it first"),
        (lambda: r8.save(model, folder), ValueError, "only one rank's share"),
        (lambda: model.save_pretrained(folder), ValueError, "only one rank's share"),
        (lambda: model(TOKENS).logits.sum().backward(), NotImplementedError, "for inference"),
        (lambda: model(TOKENS + 200), IndexError, "out of range"),
        (lambda: model.generate(TOKENS + dist.get_rank()), ValueError, "differ in inputs"),
        (lambda: model.generate(TOKENS, max_time=1.0), ValueError, "max_time"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert torch.equal(logits(copy.deepcopy(model)), logits(model))


def test_misuse_is_refused_on_every_rank(tmp_path):
    on_ranks(2, refuse_misuse, tmp_path)


def lose_the_last_rank():
    model = r8.parallelize(r8.quantize_model(tiny_model(), ROWS), dist.group.WORLD)
    logits(model)
    dist.barrier()
    if dist.get_rank() == dist.get_world_size() - 1:
        model.model.layers[1].register_forward_pre_hook(lambda *_: os._exit(0))
    with pytest.raises(ConnectionError, match="has lost another rank"):
        r8.generate(model, TOKENS, max_new_tokens=4)


def test_a_rank_that_dies_is_an_error_and_no_hang():
    on_ranks(4, lose_the_last_rank)


def generate_under_torchrun(tmp_path, module):
    write_tokenizer(tmp_path)
    tiny_model("qwen3_moe").save_pretrained(tmp_path)
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    torchrun = (
        f"torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    options = "--device cpu --scheme int8-weight-only --prompt w9 --max-new-tokens 6 --json"
    command = ["-m", *torchrun.split(), "-m", module, "generate", tmp_path]
    return run_python(*command, *options.split(), timeout=PATIENCE, **LOOPBACK)


def test_a_ranks_group_ends_before_its_interpreter(tmp_path):
    """A thread of gloo's that outlives the interpreter may abort the process."""
    done = generate_under_torchrun(tmp_path, "tests.support.watched_groups")
    assert done.stderr.count("groups used: 1; alive at exit: 0") == 2


def test_generate_under_torchrun(tmp_path):
    done = generate_under_torchrun(tmp_path, "riffle8")
    report, whole = json.loads(done.stdout), r8.load(tmp_path, ROWS, device="cpu")
    tokens = whole.generate(torch.tensor([[5, 9, 6]]), max_new_tokens=6)[0, 3:]
    assert (report["ranks"], report["text"]) == (
        2,
        " ".join(f"w{each}" for each in tokens.tolist()),
    )
    assert done.stderr.count("Loading") == 1
