import copy
import gc
import io
import pickle
import weakref
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import riffle8 as r8
from riffle8.convert.scheme import SCHEMES
from riffle8.models.fusion import fuse_model
from riffle8.models.fusion import layer as layer_module
from riffle8.models.fusion.probe import parameters_of
from riffle8.models.fusion.recognize import CACHE_NAMES, recognize_layer
from tests.support import assert_same_packed, relative_error, tiny_model

TOKENS = torch.randint(2, 211, (2, 24), generator=torch.Generator().manual_seed(0))
MASK = torch.ones(2, 24, dtype=torch.long)
MASK[0, :5] = 0
WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
HALF_ROTARY = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
}


def pair(family="llama", scheme="int8", device="cpu", dtype=torch.float32, **changes):
    """The same converted model, fused and not. Its norms and biases are random."""
    plain = tiny_model(family, dtype, **changes).to(device)
    for parameter in plain.parameters():
        if parameter.dim() == 1:
            parameter.data += torch.randn_like(parameter) * 0.3
    options = (
        {"calibration": [TOKENS]}
        if "static" in str(scheme) and "static=False" not in str(scheme)
        else {}
    )
    r8.quantize_model(plain, scheme, fuse=False, **options)
    fused = copy.deepcopy(plain)
    fuse_model(fused)
    return fused, plain


@torch.no_grad()
def logits(model, **options):
    inputs = {"input_ids": TOKENS.to(model.device), "attention_mask": MASK.to(model.device)}
    return model(**inputs, **options).logits[inputs["attention_mask"] == 1]


def assert_agree(fused, plain):
    """In float32 only a rare code differs, by one step. The second pass also hands over sums."""
    expected = logits(plain)
    for _ in range(2):
        errors = (logits(fused) - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert errors.max() < 0.1
        assert errors.quantile(0.25) < 2e-3


class Calls(TorchDispatchMode):
    """Counts riffle8's operators."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "riffle8":
            self.names.append(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def launches(model):
    """How many products, norms, rotations and activations one forward pass launches."""
    logits(model)
    with Calls() as calls:
        logits(model)
    names = ("linear", "add_rmsnorm_quantize", "rotary", "silu_mul_quantize")
    return tuple(calls.names.count(name) for name in names)


ALL, GELU, MLP_ALONE, NOTHING = (8, 4, 2, 2), (8, 4, 2, 0), (12, 2, 0, 2), (14, 0, 0, 0)


@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        ("llama", {}, ALL),
        ("llama", {"attention_bias": True, "mlp_bias": True, "attn_implementation": "eager"}, ALL),
        ("mistral", {"sliding_window": 6}, ALL),
        ("qwen2", {}, ALL),
        ("qwen3", {}, ALL),
        ("phi3", {}, ALL),
        ("phi3", HALF_ROTARY, ALL),
        ("gemma", {}, GELU),
        (
            "gemma2",
            {**WINDOWS, "attn_implementation": "eager", "attn_logit_softcapping": 0.5},
            GELU,
        ),
        ("gemma3_text", WINDOWS, GELU),
        ("qwen3_moe", {}, (4, 2, 2, 2)),
        # These look like Llama and compute something else.
        ("llama", {"hidden_act": "relu"}, GELU),
        ("smollm3", {"no_rope_layers": [1, 0]}, (10, 3, 1, 2)),  # no rotary embedding in one layer
        ("helium", {}, MLP_ALONE),  # rotates neighbouring elements
        ("olmo", {"clip_qkv": 100.0}, (12, 0, 0, 2)),  # a clamp that random inputs never reach
        ("granite", {"residual_multiplier": 0.5}, NOTHING),
        ("olmo2", {}, NOTHING),  # norms after, not before
        ("cohere", {}, NOTHING),  # attention and MLP side by side
        ("gpt2", {}, (8, 0, 0, 0)),
    ],
    ids=str,
)
def test_each_family_gets_what_fits_it_and_gives_the_same_logits(device, family, changes, expected):
    fused, plain = pair(family, device=device, **changes)
    assert launches(fused) == expected, r8.explain(fused)
    assert_agree(fused, plain)
    assert {k: v.shape for k, v in fused.state_dict().items()} == {
        k: v.shape for k, v in plain.state_dict().items()
    }


@pytest.mark.parametrize(
    "scheme",
    [
        *SCHEMES,
        r8.Scheme("int8", "tensor"),
        r8.Scheme("int8", (48, 32)),
        r8.Scheme("int8", inputs=r8.InputRule(symmetric=False)),
    ],
    ids=str,
)
def test_every_scheme_merges_without_requantizing(device, scheme):
    fused, plain = pair("qwen2", scheme, device)
    assert launches(fused)[0] == 8
    assert_agree(fused, plain)
    for ours, theirs in zip(fused.parameters(), plain.parameters(), strict=True):
        if isinstance(ours, r8.PackedTensor):
            assert torch.equal(ours.dequantize(), theirs.dequantize())
            assert ours.inputs == theirs.inputs


def test_16_bit_models_agree_within_quantization_noise(device):
    fused, plain = pair("llama", "int8", device, torch.bfloat16)
    assert launches(fused) == ALL
    assert relative_error(logits(fused), logits(plain)) < 0.05


def memories(model):
    attention = model.model.layers[0].self_attn
    parts = (attention.q_proj, attention.k_proj, attention.v_proj)
    return {part.weight.packed.untyped_storage().data_ptr() for part in parts}


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model,
        lambda model: model.half().float(),
        lambda model: model.cpu().to(model.device),
        copy.deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
    ],
    ids=["as it is", "cast", "moved", "deepcopy", "pickle"],
)
def test_the_merge_is_kept_or_rebuilt_and_no_weight_is_held_twice(device, change):
    fused, plain = (change(model).to(device) for model in pair("qwen2", device=device))
    assert (len(memories(fused)), len(memories(plain))) == (1, 3)
    assert launches(fused) == ALL
    assert_agree(fused, plain)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_weights_load_in_place(device, mode):
    fused, plain = pair("qwen2", device=device)
    other, other_plain = pair("qwen2", device=device)
    with mode():
        logits(fused)
    addresses = memories(fused)
    fused.load_state_dict(other.state_dict())
    assert_same_packed(
        fused.model.layers[1].mlp.up_proj.weight, other_plain.model.layers[1].mlp.up_proj.weight
    )
    with mode():
        assert_agree(fused, other_plain)
    assert memories(fused) == addresses
    assert relative_error(logits(fused), logits(plain)) > 0.5


def test_input_scales_that_come_to_differ_end_the_merge():
    fused, plain = pair(scheme="int8-static")
    for model in (fused, plain):
        weight = model.model.layers[0].self_attn.k_proj.weight
        weight.copy_(weight.with_inputs(r8.InputRule("tensor", scale=0.002)))
    assert_agree(fused, plain)
    assert "different input scales" in r8.explain(fused)


def distorted(module, args, output):
    return (output[0] * 2 + 1, *output[1:]) if isinstance(output, tuple) else output * 2 + 1


@pytest.mark.parametrize(
    "name",
    [
        "",
        "input_layernorm",
        "self_attn",
        "self_attn.q_proj",
        "self_attn.k_norm",
        "self_attn.o_proj",
        "mlp",
        "mlp.up_proj",
        "mlp.act_fn",
    ],
)
def test_a_hook_takes_effect_until_it_is_removed(name):
    fused, plain = pair("qwen3")
    before = logits(fused), logits(fused)
    hooks = [
        each.model.layers[0].get_submodule(name).register_forward_hook(distorted)
        for each in (fused, plain)
    ]
    assert relative_error(logits(fused), before[0]) > 0.1
    assert_agree(fused, plain)
    hooks[0].remove()
    assert launches(fused) == ALL
    assert torch.equal(logits(fused), before[1])


def swap_in_a_float_layer(layer):
    layer.mlp.up_proj = nn.Linear(64, 128, bias=False)
    nn.init.constant_(layer.mlp.up_proj.weight, 0.05)


def edit_the_next_layers_input(layer):
    layer.register_forward_hook(lambda module, args, output: output.data.mul_(0.2) is None or None)


@pytest.mark.parametrize(
    "change",
    [
        swap_in_a_float_layer,
        edit_the_next_layers_input,
        lambda layer: setattr(layer.self_attn, "scaling", 2.0),
        lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 0.5),
        lambda layer: setattr(layer.mlp, "act_fn", nn.Tanh()),
        lambda layer: setattr(layer.mlp, "forward", lambda x: x),
        lambda layer: setattr(layer.self_attn.v_proj.bias, "data", torch.ones(32)),
        lambda layer: setattr(
            layer.self_attn.v_proj.weight, "data", r8.quantize(torch.eye(32, 64), "int8")
        ),
        lambda layer: layer.post_attention_layernorm.weight.data.mul_(-1),
    ],
)
def test_a_change_to_a_layer_takes_effect(change):
    fused, plain = pair("qwen2")
    before = logits(fused), logits(fused)
    for model in (fused, plain):
        change(model.model.layers[0])
    assert relative_error(logits(fused), before[0]) > 0.05
    assert_agree(fused, plain)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_between_two_layers_is_seen(mode):
    results = []
    for model in pair():
        first, second = model.model.layers
        with mode():
            logits(model)
            x = model.model.embed_tokens(TOKENS)
            angles = model.model.rotary_emb(x, torch.arange(24)[None])
            between = first(x, position_embeddings=angles)
            between[..., :32] = 0
            results.append(second(between, position_embeddings=angles))
    assert relative_error(*results) < 0.01


@torch.no_grad()
def test_a_float64_model_runs_fused():
    fused, plain = (each.double() for each in pair())
    assert relative_error(logits(fused), logits(plain)) < 0.05


def test_switching_the_experts_implementation_keeps_the_plans():
    model = r8.quantize_model(tiny_model("qwen3_moe"), "int8")
    before = logits(model)
    with mock.patch.object(layer_module, "Plan", wraps=layer_module.Plan) as plans:
        model.set_experts_implementation("batched_mm")
        assert torch.equal(logits(model), before)
        assert plans.call_count == 0
        model.config.attention_dropout = 0.5
        logits(model)
        assert plans.call_count == 2


def test_a_layers_output_can_be_saved():
    model, buffer = pair()[0].model, io.BytesIO()
    x = model.embed_tokens(TOKENS)
    y = model.layers[0](x, position_embeddings=model.rotary_emb(x, torch.arange(24)[None]))
    torch.save(y, buffer)
    buffer.seek(0)
    assert torch.equal(torch.load(buffer, weights_only=True), y)


def test_a_subclass_from_elsewhere_is_left():
    plain = tiny_model()
    mlp = plain.model.layers[0].mlp

    class SometimesDoubled(type(mlp)):
        def forward(self, x):
            return super().forward(x) * (2 if x.shape[1] > 10 else 1)

    mlp.__class__ = SometimesDoubled
    fused = copy.deepcopy(r8.quantize_model(plain, "int8", fuse=False))
    fuse_model(fused)
    assert_agree(fused, plain)
    assert "MLP: not fused, because its code is from test_fusion" in r8.explain(fused)


def test_an_adapter_takes_effect_and_trains():
    peft = pytest.importorskip("peft")
    adapted = []
    for model in pair():
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        adapted.append(peft.get_peft_model(model, config).eval())
    assert launches(adapted[0]) == MLP_ALONE
    assert_agree(*adapted)
    for model in adapted:
        model(TOKENS).logits.square().mean().backward()
    gradients = [
        [each.grad for each in model.parameters() if each.requires_grad] for model in adapted
    ]
    assert len(gradients[0]) == 4
    torch.testing.assert_close(*gradients)


def test_gradients_reach_a_learned_cache():
    """As in prefix tuning, where neither the parameters nor the first layer's input need any."""
    gradients, prefix = [], torch.randn(2, 2, 2, 2, 3, 16)
    for model in pair():
        learned, cache = prefix.clone().requires_grad_(), transformers.DynamicCache()
        for index, (keys, values) in enumerate(learned):
            cache.update(keys, values, index)
        name = next(each for each in CACHE_NAMES if each in parameters_of(model))
        model.requires_grad_(False)(TOKENS, **{name: cache}).logits.square().mean().backward()
        gradients.append(learned.grad)
    torch.testing.assert_close(*gradients)


def test_a_change_of_attention_takes_effect():
    fused, calls = pair()[0], []

    def counting(*args, **kwargs):
        calls.append(1)
        return sdpa_attention_forward(*args, **kwargs)

    with mock.patch.dict(transformers.AttentionInterface._global_mapping, counting=counting):
        logits(fused)
        fused.set_attn_implementation("counting")
        assert launches(fused) == ALL
    assert len(calls) == 4


def test_a_layer_is_probed_once_when_it_is_fused():
    plain = r8.quantize_model(tiny_model(), "int8", fuse=False)
    with mock.patch.object(layer_module, "recognize_layer", wraps=recognize_layer) as probe:
        fuse_model(plain)
        logits(plain)
    assert probe.call_count == len(plain.model.layers)


@torch.no_grad()
def test_hidden_states_and_attentions_are_as_before():
    fused, plain = pair(attn_implementation="eager")
    for wanted in ("hidden_states", "attentions", "hidden_states"):
        ours, theirs = (
            model(TOKENS, **{f"output_{wanted}": True})[wanted] for model in (fused, plain)
        )
        assert len(ours) == len(theirs) >= 2
        assert max(map(relative_error, ours, theirs)) < 0.02
    assert launches(fused) == ALL


@pytest.mark.parametrize(("family", "changes"), [("mistral", {"sliding_window": 6}), ("qwen3", {})])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_plain_generate_gives_the_same_tokens(device, family, changes, cache):
    options = {"max_new_tokens": 10, "cache_implementation": cache, "disable_compile": True}
    inputs = {"input_ids": TOKENS.to(device), "attention_mask": MASK.to(device)}
    fused, plain = pair(family, "int8-weight-only", device, **changes)
    assert torch.equal(fused.generate(**inputs, **options), plain.generate(**inputs, **options))


def test_a_fused_model_compiles():
    torch._dynamo.reset()
    fused, plain = pair(num_hidden_layers=1)
    fused.compile(fullgraph=True, backend="eager")
    assert torch.equal(logits(fused, use_cache=False), logits(plain, use_cache=False))


def test_explain_says_what_was_fused_and_why_the_rest_was_not():
    fused, plain = pair(num_hidden_layers=5)
    fused.model.layers[2].self_attn.k_proj.register_forward_hook(distorted)
    text = r8.explain(fused)
    assert "model.layers.0 and 3 more\n  attention: q, k and v are one product" in text
    assert "model.layers.2\n  attention: not fused, because k_proj has a hook" in text
    assert "not fused, because fusion was not asked for" in r8.explain(plain)
    assert "residual stream is not a plain sum" in r8.explain(
        pair("granite", residual_multiplier=0.5)[0]
    )


def test_a_fused_model_is_freed_without_the_garbage_collector():
    fused, _ = pair()
    logits(fused), logits(fused)
    memory = weakref.ref(fused.model.layers[1].mlp.up_proj.weight.packed.untyped_storage())
    gc.collect()
    gc.disable()
    try:
        del fused
        assert memory() is None
    finally:
        gc.enable()
