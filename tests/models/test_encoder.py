"""The encoder against transformers' own code, in float32 with weight-only INT8."""

import copy
import dataclasses
import gc
import inspect
import itertools
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from transformers import AutoConfig

import riffle8 as r8
from riffle8.backends.cpu.recording import noting_calls
from riffle8.compat.transformers_internals import attention_functions
from riffle8.models.encoder_families import ENCODER_FAMILIES
from riffle8.runtime.encoder_graphs import LIMITS, padded_shape
from tests.support import fused_pairs, relative_error, same_bits
from tests.support.fused_pairs import WEIGHT_ONLY, pair_of

SIZES = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
SIZES |= {"intermediate_size": 96, "vocab_size": 211, "initializer_range": 0.1}
IMAGES = {"image_size": 12, "patch_size": 4}
STACKS = {
    "BertModel": ("bert", {}),
    "RobertaModel": ("roberta", {}),
    "XLMRobertaModel": ("xlm-roberta", {}),
    "DistilBertModel": ("distilbert", {"hidden_dim": 96}),
    "MPNetModel": ("mpnet", {}),
    "ViTModel": ("vit", IMAGES),
    "Dinov2Model": ("dinov2", IMAGES),
    "CLIPTextModel": ("clip_text_model", {"bos_token_id": 0, "eos_token_id": 2}),
    "CLIPVisionModel": ("clip_vision_model", IMAGES),
    "SiglipTextModel": ("siglip_text_model", {"bos_token_id": 0, "eos_token_id": 2}),
    "SiglipVisionModel": ("siglip_vision_model", IMAGES),
    "WhisperEncoder": (
        "whisper",
        {"encoder_ffn_dim": 96, "max_source_positions": 9, "num_mel_bins": 5, "pad_token_id": 0},
    ),
}


def tiny_encoder(name="BertModel", **changes):
    kind, settings = STACKS[name]
    config = AutoConfig.for_model(kind, **(SIZES | settings | changes))
    owner = transformers.models.whisper.modeling_whisper if kind == "whisper" else transformers
    return getattr(owner, name)(config).eval()


def pair(name="BertModel", scheme=WEIGHT_ONLY, device="cpu", **changes):
    return pair_of(tiny_encoder(name, **changes), scheme, device)


def inputs_for(model, *sizes, **options):
    found = _cpu_inputs_for(model, *sizes, **options)
    return {name: each.to(model.device) for name, each in found.items()}


def _cpu_inputs_for(model, batch=2, tokens=7, padded=True):
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(batch, 3, 12, 12)}
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(batch, 5, 18)}
    mask = torch.ones(batch, tokens, dtype=torch.long)
    mask[0, tokens // 2 + 1 :] = int(not padded)
    return {"input_ids": torch.randint(4, 200, (batch, tokens)), "attention_mask": mask}


@torch.no_grad()
def assert_agree(fused, plain, inputs, **options):
    actual, expected = (each(**inputs, **options) for each in (fused, plain))
    assert type(actual) is type(expected)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def native_calls(model, inputs):
    with noting_calls() as calls:
        model(**inputs)
    return [each.name for each in calls]


def test_every_row_is_tried_here():
    assert STACKS.keys() == ENCODER_FAMILIES.keys()


def is_uncapturable(name, implementation, device):
    if device == "cpu":  # torch's own attention in this one's head reads an 8-bit weight
        return name == "SiglipVisionModel"
    # transformers 5.17 makes an eager mask with a zero that it copies from the host.
    uploads = "torch.tensor(" in inspect.getsource(transformers.masking_utils.eager_mask)
    return uploads and implementation == "eager" and (name == "ViTModel" or "Text" in name)


@pytest.mark.parametrize("name", STACKS)
@pytest.mark.parametrize("implementation", [None, "eager"])
def test_each_row_agrees_with_transformers_called_and_replayed(
    name, implementation, graphs, device
):
    fused, plain = pair(name, device=device, attn_implementation=implementation)
    text = r8.explain(fused)
    assert "q, k and v are one product" in text
    assert "not fused" not in text
    for padded, tokens in itertools.product((True, False), (7, 5, 8, 7)):
        assert_agree(fused, plain, inputs_for(plain, tokens=tokens, padded=padded))
    if is_uncapturable(name, implementation, device):
        assert "some were not captured" in r8.explain(fused)
    else:  # the text halves of CLIP and SigLIP have a graph for each length, and no padding
        assert (graphs.captured, graphs.replayed) == (1, 1 if "Text" in name else 7)


@pytest.mark.core
@pytest.mark.parametrize("scheme", ["int8-rotated", "int8-group", "fp8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@torch.no_grad()
def test_a_replay_is_one_native_call_with_the_bits_of_the_first(scheme, dtype):
    fused, plain = pair_of(tiny_encoder().to(dtype), scheme)
    fused.pooler = plain.pooler = None
    inputs = inputs_for(fused, tokens=13)
    first, second = (fused(**inputs).last_hidden_state for _ in range(2))
    assert native_calls(fused, inputs) == ["replay"]
    fused(**inputs_for(fused, tokens=16))
    assert same_bits(first, second)
    assert same_bits(first, fused(**inputs).last_hidden_state)
    assert relative_error(first, plain(**inputs).last_hidden_state) < 0.06


@pytest.mark.core
def test_a_large_input_runs_the_kernels_without_a_graph(graphs):
    fused, plain = pair(max_position_embeddings=2100)
    inputs = inputs_for(fused, tokens=2100)
    assert_agree(fused, plain, inputs)
    assert native_calls(fused, inputs).count("prompt_attention") == 3
    assert graphs.captured == 0


@pytest.mark.parametrize("options", [{}, {"return_dict": False}])
def test_a_batch_of_short_texts_is_replayed_a_few_at_a_time(options, graphs, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    fused, plain = pair()
    inputs = inputs_for(fused, batch=18, tokens=30)
    inputs["attention_mask"] = torch.arange(30) < torch.arange(3, 21)[:, None]
    assert_agree(fused, plain, inputs, **options)
    assert (graphs.captured, graphs.replayed) == (1, 3)  # after a first piece, and before a rest


def test_lengths_share_a_bounded_number_of_graphs(monkeypatch, graphs):
    cpu, gpu = torch.device("cpu"), torch.device("cuda")
    on_gpu = {padded_shape(*each, gpu) for each in itertools.product(range(1, 65), range(1, 513))}
    small = [(b, tokens) for b, tokens in on_gpu if b * tokens * 1024 <= LIMITS["cuda"].elements]
    assert len(small) <= LIMITS["cuda"].graphs
    lengths = {tokens: padded_shape(1, tokens, cpu)[1] for tokens in range(1, 513)}
    assert all(tokens <= each <= max(tokens * 1.25, tokens + 3) for tokens, each in lengths.items())
    assert len(set(lengths.values())) == 24
    monkeypatch.setitem(LIMITS, "cpu", LIMITS["cpu"]._replace(graphs=2))
    fused, plain = pair()
    for tokens in (3, 4, 7, 8, 11, 12, 12, 8, 4):
        assert_agree(fused, plain, inputs_for(plain, tokens=tokens))
    assert (graphs.captured, graphs.replayed) == (3, 5)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_every_way_to_pass_a_text_reaches_its_graph(implementation, graphs):
    fused, plain = pair(attn_implementation=implementation, max_position_embeddings=10)
    ids, mask = inputs_for(plain, batch=3).values()
    for inputs in (
        {"input_ids": ids, "attention_mask": mask.flip(1).bool()},
        {"input_ids": ids, "attention_mask": mask.float()},
        {"input_ids": ids, "attention_mask": mask * torch.tensor([[1], [0], [1]])},
        {"input_ids": ids, "token_type_ids": mask},
        {"input_ids": ids.int()},
        {"inputs_embeds": torch.randn(3, 7, 64), "return_dict": False},
    ):
        before = graphs.replayed
        for _ in range(2):
            assert_agree(fused, plain, inputs)
        assert graphs.replayed > before
    with torch.no_grad(), pytest.raises(IndexError):
        fused(ids + 211)

    for positions in (torch.arange(7), torch.arange(7), torch.arange(7) % 4):
        assert_agree(fused, plain, {"input_ids": ids, "position_ids": positions[None]})


@pytest.mark.parametrize(("name", "positions"), [("BertModel", 10), ("RobertaModel", 12)])
def test_padding_stops_at_the_last_position(name, positions, graphs, device):
    fused, plain = pair(name, device=device, max_position_embeddings=positions)
    for tokens in (9, 10, 9):
        assert_agree(fused, plain, inputs_for(plain, tokens=tokens, padded=False))
    assert (graphs.captured, graphs.replayed) == (1, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_batches_share_a_graph_on_a_gpu_whatever_their_streams(implementation, graphs):
    fused, plain = pair(device="cuda", attn_implementation=implementation)
    batches = [inputs_for(plain, *size) for size in [(7, 20), (8, 32), (1, 3), (7, 17), (1, 9)] * 2]
    results = []
    torch.cuda.synchronize()
    for inputs in batches:
        with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
            results.append(fused(**inputs))
    torch.cuda.synchronize()
    assert (graphs.captured, graphs.replayed) == (2, 8)
    for actual, inputs in zip(results, batches, strict=True):
        torch.testing.assert_close(actual, plain(**inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["BertModel", "MPNetModel", "Dinov2Model", "CLIPTextModel"])
@pytest.mark.parametrize("scheme", ["int8-rotated", "fp8-block"])
@torch.no_grad()
def test_8_bit_inputs_on_a_gpu_cost_no_more_accuracy_than_unfused(name, scheme, graphs):
    exact = tiny_encoder(name).cuda()
    fused, plain = pair_of(copy.deepcopy(exact).bfloat16(), scheme, "cuda")
    inputs = inputs_for(plain, batch=5, tokens=19)
    bound = 1.2 * relative_error(plain(**inputs)[0], exact(**inputs)[0])
    for _ in range(3):
        assert relative_error(fused(**inputs)[0], exact(**inputs)[0]) < bound


@pytest.mark.gpu
@torch.no_grad()
def test_a_user_may_capture_an_encoder_or_move_it():
    fused, plain = pair(device="cuda")
    ids, graph = inputs_for(plain)["input_ids"], torch.cuda.CUDAGraph()
    for _ in range(2):
        fused(ids)
    with torch.cuda.graph(graph):
        output = fused(ids)
    ids.random_(4, 200)
    graph.replay()
    torch.testing.assert_close(output, plain(ids), rtol=1e-4, atol=1e-4)
    with torch.autocast("cuda", torch.bfloat16):
        assert_agree(fused, plain, {"input_ids": ids})
    for device in ("cpu", "cpu", "cuda", "cuda"):
        assert_agree(fused.to(device), plain.to(device), {"input_ids": ids.to(device)})


def test_a_scale_for_the_whole_input_never_sees_padding(graphs):
    scheme = r8.Scheme(dtype="int8", inputs=r8.InputRule("tensor"))
    fused, _ = pair(scheme=scheme)
    inputs = inputs_for(fused)
    with torch.no_grad():
        assert same_bits(*(fused(**inputs).last_hidden_state for _ in range(2)))
    assert graphs.captured == 0
    assert "small inputs: not captured" in r8.explain(fused)


@pytest.mark.parametrize("name", ["BertModel", "MPNetModel", "Dinov2Model"])
@pytest.mark.parametrize(
    "options", [{"output_hidden_states": True}, {"output_attentions": True}, {"return_dict": False}]
)
def test_other_outputs(name, options):
    fused, plain = pair(name, attn_implementation="eager")
    assert_agree(fused, plain, inputs_for(plain), **options)
    assert_agree(fused, plain, inputs_for(plain))


@pytest.mark.parametrize(
    ("name", "path", "line"),
    [
        ("BertModel", "encoder.layer.1", "not fused, because it has a hook"),
        ("BertModel", "encoder.layer.1.output.LayerNorm", "because output.LayerNorm has a hook"),
        ("BertModel", "encoder.layer.0.attention.self.key", "q, k and v are called"),
        ("BertModel", "encoder.layer.2.output.dense", "small inputs: not captured"),
        ("BertModel", "embeddings", "not captured, because embeddings has a hook"),
        ("Dinov2Model", "encoder.layer.1.layer_scale1", "because layer_scale1 has a hook"),
        ("ViTModel", "layers.1.mlp", "because mlp has a hook"),
    ],
)
def test_a_hook_is_obeyed_until_it_is_removed(name, path, line):
    fused, plain = models = pair(name)
    inputs = inputs_for(plain)
    for _ in range(2):
        assert_agree(fused, plain, inputs)
    hooks = [
        each.get_submodule(path).register_forward_hook(lambda _, x, y: 2 * y) for each in models
    ]
    assert line in r8.explain(fused)
    for _ in range(2):
        assert_agree(fused, plain, inputs)
    for each in hooks:
        each.remove()
    assert line not in r8.explain(fused)
    assert_agree(fused, plain, inputs)


@pytest.mark.parametrize("path", ["attention.output.dense", "output.dense"])
@pytest.mark.parametrize("change", [lambda y: y.mean(1, keepdim=True), torch.Tensor.bfloat16])
def test_a_hooks_result_is_broadcast_and_promoted(path, change):
    fused, plain = models = pair()
    for each in models:
        each.encoder.layer[0].get_submodule(path).register_forward_hook(lambda _, x, y: change(y))
    assert_agree(fused, plain, inputs_for(plain))


def test_layers_may_be_dropped_by_the_stacks_own_rate():
    fused = pair("WhisperEncoder")[0].train()
    assert "it trains with dropout" not in r8.explain(fused)
    fused.layerdrop = 0.5
    assert "it trains with dropout" in r8.explain(fused)


def test_weights_that_change_reach_a_graph(device):
    fused, plain = pair(device=device)
    inputs = inputs_for(plain)
    for _ in range(2):
        assert_agree(fused, plain, inputs)
    other = tiny_encoder().state_dict()
    for each in (fused, plain):
        each.load_state_dict(other)
    assert_agree(fused, plain, inputs)
    for each in (fused, plain):
        del each.encoder.layer[1]
    assert_agree(fused, plain, inputs)


def test_gradients_dropout_and_autocast_are_left_to_transformers():
    fused, plain = pair()
    inputs = inputs_for(plain)
    for each in (fused, plain):
        each(**inputs).pooler_output.sum().backward()
    torch.testing.assert_close(*(m.embeddings.word_embeddings.weight.grad for m in (fused, plain)))
    with torch.autocast("cpu", torch.bfloat16):
        assert_agree(fused, plain, inputs)
    assert "it trains with dropout" in r8.explain(fused.train())


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"is_decoder": True}, "it is set up as a decoder"),
        ({"hidden_act": "relu"}, "its activation is neither a GELU nor SiLU"),
    ],
)
def test_what_no_row_describes_is_called(changes, reason):
    fused, plain = pair(use_cache=False, **changes)
    assert reason in r8.explain(fused)
    assert_agree(fused, plain, inputs_for(plain))


@pytest.mark.parametrize("kind", ["encoder", "decoder"])
def test_a_hook_may_bring_gradients_into_a_frozen_model(kind):
    ids, found = torch.randint(4, 200, (2, 7)), []
    for model in pair() if kind == "encoder" else fused_pairs.pair():
        model.requires_grad_(False).enable_input_require_grads()
        steering = torch.zeros(64, requires_grad=True)
        assert model(ids)[0].requires_grad
        model.disable_input_require_grads()
        layer = (
            model.encoder.layer[0].output.dense if kind == "encoder" else model.model.layers[0].mlp
        )
        layer.register_forward_hook(lambda _, x, y, steering=steering: y + steering)
        found += torch.autograd.grad(model(ids)[0][..., 0].sum(), steering)
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("kind", ["encoder", "decoder"])
def test_an_attention_that_is_registered_later_is_used(kind, monkeypatch):
    fused, plain = pair() if kind == "encoder" else fused_pairs.pair(use_cache=False)
    inputs, registered = inputs_for(plain, padded=False), attention_functions()[0]
    assert_agree(fused, plain, inputs)
    usual = transformers.AttentionInterface()["sdpa"]
    monkeypatch.setitem(registered, "sdpa", lambda m, q, *a, **k: usual(m, 3 * q, *a, **k))
    assert_agree(fused, plain, inputs)
    assert "its row differs" in r8.explain(fused)


def make_causal(model):
    model.encoder.layer[1].attention.self.is_causal = True


def drop_out(model):
    model.encoder.layer[1].output.dropout.train().p = 1.0


def replace_method(model):
    model.encoder.layer[1].feed_forward_chunk = lambda x: x.tanh()


@pytest.mark.parametrize(
    "change",
    [make_causal, drop_out, replace_method, lambda model: model.config.update({"is_causal": True})],
)
def test_a_change_beside_forward_takes_effect(change):
    fused, plain = models = pair(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    inputs = inputs_for(plain, padded=False)
    for options in ({}, {}, {"is_causal": True}, {"is_causal": True}):
        assert_agree(fused, plain, inputs, **options)
    for each in models:
        change(each)
    for _ in range(2):
        assert_agree(fused, plain, inputs)
    assert "not fused" in r8.explain(fused)


def test_a_method_that_is_patched_in_its_class_is_called(monkeypatch):
    fused, plain = pair()
    monkeypatch.setattr(type(plain.encoder.layer[0]), "feed_forward_chunk", lambda _, x: x.tanh())
    assert_agree(fused, plain, inputs_for(plain))
    assert "it runs <lambda>" in r8.explain(fused)


def test_a_wrong_row_fails_its_trial(monkeypatch):
    wrong = dataclasses.replace(ENCODER_FAMILIES["BertModel"], is_post_norm=False)
    monkeypatch.setitem(ENCODER_FAMILIES, "BertModel", wrong)
    fused, plain = pair()
    assert "its row differs from transformers' code" in r8.explain(fused)
    assert_agree(fused, plain, inputs_for(plain))


def test_threads_and_modes_may_share_a_model(device):
    fused, plain = pair(device=device)
    batches = [inputs_for(plain) for _ in range(12)]
    with torch.inference_mode():
        for each in batches[:2]:
            fused(**each)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda inputs: assert_agree(fused, plain, inputs), batches))


def test_copies_are_fused_and_the_weights_go_with_the_model():
    fused, plain = pair()
    inputs = inputs_for(plain)
    for model in (fused, fused, copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert "are one product" in r8.explain(model)
        assert_agree(model, plain, inputs)
    layer = weakref.ref(fused.encoder.layer[0])
    gc.collect()
    gc.disable()
    try:
        del fused
        assert layer() is None
    finally:
        gc.enable()


def test_a_saved_and_a_dequantized_model_are_the_same(tmp_path):
    fused, plain = pair("WhisperEncoder")
    inputs = inputs_for(plain)
    assert fused.state_dict().keys() == plain.state_dict().keys()
    assert_agree(r8.dequantize_model(fused), plain, inputs)
    assert "fusion was not asked for" in r8.explain(fused)
    fused, plain = pair()
    r8.save(fused, tmp_path)
    loaded = r8.load(tmp_path)
    assert "are one product" in r8.explain(loaded)
    assert_agree(loaded, plain, inputs_for(plain))
