"""What the decoder fuses, and that it notices whatever a user does to the model."""

import copy
import gc
import inspect
import pickle
import weakref
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama import modeling_llama

import riffle8 as r8
from riffle8.convert.scheme import SCHEMES
from riffle8.models import fused_forward
from riffle8.models.call import cache_name
from riffle8.models.fusion import unfuse_model
from tests.support import assert_same_packed, relative_error, tiny_model
from tests.support.fused_pairs import (
    HYBRID,
    WINDOWS,
    Calls,
    assert_same_text,
    cache_of,
    pair,
    pair_of,
)

TOKENS = torch.randint(2, 211, (2, 24), generator=torch.Generator().manual_seed(0))
MASK = torch.ones(2, 24, dtype=torch.long)
MASK[0, :5] = 0
INPUTS = {"input_ids": TOKENS, "attention_mask": MASK}


@torch.no_grad()
def logits(model, **options):
    inputs = {name: each.to(model.device) for name, each in INPUTS.items()}
    return model(**inputs, **options).logits[inputs["attention_mask"] == 1]


def assert_agree(fused, plain):
    """Twice, in case the first pass leaves something behind."""
    for _ in range(2):
        torch.testing.assert_close(logits(fused), logits(plain), atol=1e-4, rtol=0)


@torch.no_grad()
def assert_agree_with_rounded_inputs(fused, plain):
    """A code that rounds the other way changes the rest of its sequence, so these are short."""
    tokens = torch.randint(2, 211, (64, 2)).to(fused.device)
    errors = torch.tensor(list(map(relative_error, fused(tokens).logits, plain(tokens).logits)))
    assert errors.quantile(0.9) < (1e-5 if fused.device.type == "cpu" else 2e-3)
    assert errors.max() < 0.05


@torch.no_grad()
def launches(model):
    """How many products, norms, attentions and activations one decoding step launches."""
    tokens = TOKENS.to(model.device)
    cache = cache_of(model(tokens[:, :-1]))
    with Calls() as calls:
        model(tokens[:, -1:], **{cache_name(type(model)): cache})
    mixers = calls.names.count("attend") + calls.names.count("gated_delta")
    products, norms = calls.names.count("linear"), calls.names.count("add_rmsnorm_quantize")
    return products, norms, mixers, calls.names.count("silu_mul_quantize")


ALL = 8, 5, 2, 2


@pytest.mark.parametrize(
    ("family", "changes", "expected"),
    [
        ("llama", {"attention_bias": True, "attn_implementation": "eager"}, ALL),
        ("phi3", {}, ALL),
        ("gemma", {}, ALL),
        ("gemma3_text", WINDOWS, (8, 9, 2, 2)),
        ("qwen3_moe", {}, (4, 5, 2, 2)),
        ("qwen3_5_text", HYBRID, ALL),
        ("llama", {"hidden_act": "relu"}, (8, 5, 2, 0)),
        ("olmo", {"clip_qkv": 100.0}, (12, 0, 0, 2)),  # a clamp that a trial would never reach
        ("cohere", {}, (14, 0, 0, 0)),  # it has no row
    ],
    ids=str,
)
def test_a_step_launches_the_fused_kernels(device, family, changes, expected):
    fused, plain = pair(family, "int8", device, **changes)
    assert launches(fused) == expected, r8.explain(fused)
    assert_agree_with_rounded_inputs(fused, plain)
    assert {k: v.shape for k, v in fused.state_dict().items()} == {
        k: v.shape for k, v in plain.state_dict().items()
    }
    assert list(map(type, fused.modules())) == list(map(type, plain.modules()))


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
    assert launches(fused) == ALL
    assert_agree_with_rounded_inputs(fused, plain)
    for ours, theirs in zip(fused.parameters(), plain.parameters(), strict=True):
        if isinstance(ours, r8.PackedTensor):
            assert torch.equal(ours.dequantize(), theirs.dequantize())
            assert ours.inputs == theirs.inputs


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bits_come_no_further_from_float32_than_in_transformers(device, dtype):
    exact = tiny_model("qwen3", dtype).to(device)
    fused, plain = pair_of(copy.deepcopy(exact), device=device)
    expected = logits(copy.deepcopy(plain).float())
    assert launches(fused) == ALL
    assert relative_error(logits(fused), expected) < relative_error(logits(plain), expected)


def test_float_weights_run_on_the_decoder_too(device, graphs, tmp_path):
    fused, plain = pair_of(tiny_model("qwen2"), device=device, skip=["*"])
    assert launches(fused) == (0, *ALL[1:])
    assert "q, k and v are one product, in floats" in r8.explain(fused)
    assert_same_text(fused, plain, input_ids=TOKENS.to(device))
    assert graphs.replayed == 11
    fused.save_pretrained(tmp_path)
    assert_agree(type(plain).from_pretrained(tmp_path).to(device), plain)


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
    assert launches(fused) == ALL
    assert (len(memories(fused)), len(memories(plain))) == (1, 3)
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
    assert_agree_with_rounded_inputs(fused, plain)
    assert "different input scales" in r8.explain(fused)


def distorted(module, args, output):
    return (output[0] * 2 + 1, *output[1:]) if isinstance(output, tuple) else output * 2 + 1


@pytest.mark.parametrize(
    "name",
    [
        "embed_tokens",
        "rotary_emb",
        "norm",
        "layers.0",
        "layers.0.linear_attn",
        "layers.0.linear_attn.in_proj_z",
        "layers.0.linear_attn.norm",
        "layers.1.input_layernorm",
        "layers.1.self_attn",
        "layers.1.self_attn.q_proj",
        "layers.1.self_attn.k_norm",
        "layers.1.self_attn.o_proj",
        "layers.1.mlp",
        "layers.1.mlp.up_proj",
        "layers.1.mlp.act_fn",
    ],
)
def test_a_hook_takes_effect_until_it_is_removed(name):
    def hook(module, args, output):
        return (
            tuple(each * 2 for each in output)
            if name == "rotary_emb"
            else distorted(module, args, output)
        )

    fused, plain = pair("qwen3_5_text", **HYBRID)
    before = logits(fused)
    hooks = [each.model.get_submodule(name).register_forward_hook(hook) for each in (fused, plain)]
    assert relative_error(logits(fused), before) > 0.05
    assert_same_text(fused, plain, **INPUTS, max_new_tokens=3)
    hooks[0].remove()
    assert launches(fused) == ALL
    assert torch.equal(logits(fused), before)


@pytest.mark.parametrize("name", ["self_attn", "self_attn.o_proj", "mlp", "mlp.down_proj"])
@pytest.mark.parametrize("change", [lambda y: y[0, 0], lambda y: torch.ones_like(y).bfloat16()])
def test_a_hooks_result_is_broadcast_and_promoted(name, change):
    def hook(module, args, output):
        return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

    fused, plain = pair("llama")
    for each in (fused, plain):
        each.model.layers[0].get_submodule(name).register_forward_hook(hook)
    assert_same_text(fused, plain, **INPUTS, max_new_tokens=3)


def swap_in_a_float_layer(layer):
    layer.mlp.up_proj = nn.Linear(64, 128, bias=False)
    nn.init.constant_(layer.mlp.up_proj.weight, 0.05)


def write_to_its_output_unseen(layer):
    forward = layer.forward

    def wrapper(*args, **kwargs):
        hidden = forward(*args, **kwargs)
        hidden.data += torch.linspace(-1, 1, 64)
        return hidden

    layer.forward = wrapper


def subclass_its_mlp(layer):
    class SometimesDoubled(type(layer.mlp)):
        def forward(self, x):
            return super().forward(x) * (2 if x.shape[1] > 10 else 1)

    layer.mlp.__class__ = SometimesDoubled


@pytest.mark.parametrize(
    "change",
    [
        swap_in_a_float_layer,
        write_to_its_output_unseen,
        subclass_its_mlp,
        lambda layer: setattr(layer.self_attn, "scaling", 2.0),
        lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 0.5),
        lambda layer: setattr(layer.mlp, "act_fn", nn.Tanh()),
        lambda layer: setattr(layer.mlp, "forward", lambda x: x),
        lambda layer: setattr(layer.self_attn.v_proj.bias, "data", torch.ones(32)),
        lambda layer: setattr(
            layer.self_attn.v_proj.weight,
            "data",
            r8.quantize(torch.eye(32, 64), "int8").with_inputs(None),
        ),
        lambda layer: layer.post_attention_layernorm.weight.data.mul_(-1),
    ],
)
def test_a_change_to_a_layer_takes_effect(change):
    fused, plain = pair("qwen2")
    before = logits(fused)
    assert_same_text(fused, plain, **INPUTS, max_new_tokens=3)
    for model in (fused, plain):
        change(model.model.layers[0])
    assert relative_error(logits(fused), before) > 0.05
    assert_agree(fused, plain)
    assert_same_text(fused, plain, **INPUTS, max_new_tokens=3)


def test_layers_that_are_dropped_or_repeated_take_effect():
    fused, plain = pair(num_hidden_layers=3)
    for model in (fused, plain):
        first, _, last = model.model.layers
        model.model.layers = nn.ModuleList([last, first, last])
        model.config.use_cache = False
    assert_agree(fused, plain)


@pytest.mark.parametrize(
    ("owner", "name", "replacement"),
    [
        (modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_, **__: (q, k)),
        (modeling_llama, "rotate_half", lambda x: x),
        (modeling_llama.LlamaRMSNorm, "forward", lambda self, x: x.tanh()),
        (modeling_llama, "create_causal_mask", lambda *_, **__: torch.ones(1, 1, 1, 1).bool()),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_function_that_is_patched_in_transformers_runs(owner, name, replacement):
    fused, plain = pair()
    before, _ = assert_same_text(fused, plain, **INPUTS, max_new_tokens=3)
    with mock.patch.object(owner, name, replacement):
        during, _ = assert_same_text(fused, plain, **INPUTS, max_new_tokens=3)
        assert f"runs <lambda> from {__name__}" in r8.explain(fused)
    assert relative_error(during.logits[0], before.logits[0]) > 0.05
    assert launches(fused) == ALL


def test_switching_the_experts_implementation_keeps_the_plan():
    model = r8.quantize_model(tiny_model("qwen3_moe"), "int8")
    before = logits(model)
    with mock.patch.object(fused_forward, "Decoder", wraps=fused_forward.Decoder) as plans:
        model.set_experts_implementation("batched_mm")
        assert torch.equal(logits(model), before)
        assert plans.call_count == 0
        model.config.attention_dropout = 0.5
        logits(model)
        assert plans.call_count == 1


def test_an_adapter_takes_effect_and_trains():
    peft = pytest.importorskip("peft")
    adapted = []
    for model in pair():
        torch.manual_seed(1)
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
        adapted.append(peft.get_peft_model(model, config).eval())
    assert launches(adapted[0].get_base_model()) == (12, *ALL[1:])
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
        output = model.requires_grad_(False)(TOKENS, **{cache_name(type(model)): cache})
        output.logits.square().mean().backward()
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
        assert launches(fused) == (8, 5, 0, 2)
    assert len(calls) == 4


@torch.no_grad()
def test_hidden_states_and_attentions_are_as_before():
    fused, plain = pair(attn_implementation="eager")
    for wanted in ("hidden_states", "attentions", "hidden_states"):
        ours, theirs = (
            model(TOKENS, **{f"output_{wanted}": True})[wanted] for model in (fused, plain)
        )
        assert len(ours) >= 2
        torch.testing.assert_close(ours, theirs)
    assert launches(fused) == ALL


@pytest.mark.parametrize(
    "options",
    [
        {"use_cache": False, "return_dict": False},
        {"position_ids": (torch.arange(24) % 10)[None], "use_cache": False},  # packed sequences
        {"attention_mask": torch.rand(2, 1, 24, 24).round().bool() | torch.eye(24).bool()},
        {"is_causal": False},
    ],
    ids=lambda options: next(iter(options)),
)
@torch.no_grad()
def test_the_stack_takes_transformers_arguments(options):
    ours, theirs = (model.model(TOKENS, **options) for model in pair())
    assert (type(ours), len(ours)) == (type(theirs), len(theirs))
    torch.testing.assert_close(ours[0], theirs[0], atol=1e-4, rtol=0)


@torch.no_grad()
def test_what_the_kernels_cannot_do_is_left_to_transformers():
    fused, plain = pair(attention_dropout=0.5)
    with torch.autocast("cpu"):
        assert torch.equal(logits(fused), logits(plain))
    with pytest.raises(ValueError, match="exactly one of input_ids or inputs_embeds"):
        fused.model()
    assert "trains with dropout" in r8.explain(fused.train())
    assert not torch.equal(logits(fused), logits(fused))
    assert torch.equal(logits(fused.eval().double()), logits(plain.double()))


@pytest.mark.parametrize(("family", "changes"), [("mistral", {"sliding_window": 6}), ("qwen3", {})])
def test_a_static_cache_keeps_transformers_attention(device, family, changes):
    inputs = {name: each.to(device) for name, each in INPUTS.items()}
    models = pair(family, device=device, **changes)
    assert_same_text(*models, **inputs, cache_implementation="static", disable_compile=True)


def test_a_compiled_model_has_transformers_code_around_8_bit_products():
    torch._dynamo.reset()
    fused, graphs = pair(num_hidden_layers=1)[0], []
    with Calls() as calls:
        expected = logits(fused, use_cache=False)
    assert "rotary" in calls.names
    fused.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    torch.testing.assert_close(logits(fused, use_cache=False), expected, atol=1e-4, rtol=0)
    assert [each.code.count("riffle8.linear") for each in graphs] == [7]


@pytest.mark.filterwarnings("ignore")  # tracing warns of every size that transformers reads
def test_a_traced_step_follows_its_inputs_and_keeps_no_page():
    fused, plain = (each.requires_grad_(False) for each in pair())

    def step(model, tokens):
        cache = cache_of(model(tokens[:, :-1]))
        return model(tokens[:, -1:], **{cache_name(type(model)): cache}).logits

    with torch.no_grad():
        traced = torch.jit.trace(lambda tokens: step(fused, tokens), TOKENS, check_trace=False)
    torch.testing.assert_close(traced(TOKENS.flip(1)), step(plain, TOKENS.flip(1)))


def test_tangents_pass_through_a_fused_model():
    x, tangent = torch.randn(2, 2, 5, 64)
    with torch.no_grad():
        results = [
            torch.func.jvp(lambda x, model=model: model(inputs_embeds=x).logits, (x,), (tangent,))
            for model in pair(attn_implementation="eager")
        ]
    torch.testing.assert_close(*results)


def test_explain_says_what_was_fused_and_why_the_rest_was_not():
    fused, plain = pair(num_hidden_layers=5)
    assert "decoding steps: captured" in r8.explain(fused)
    fused.model.layers[2].self_attn.k_proj.register_forward_hook(distorted)
    text = r8.explain(fused)
    assert "model.layers.0 and 3 more\n  attention: q, k and v are one product" in text
    assert "model.layers.2\n  attention: q, k and v are called, because k_proj has a hook" in text
    assert "not captured, because model.layers.2.self_attn.k_proj has a hook" in text
    assert "not fused, because fusion was not asked for" in r8.explain(plain)
    assert "no family describes this model" in r8.explain(pair("cohere")[0])


def test_the_methods_keep_their_signatures_and_can_be_taken_off():
    fused, plain = pair()
    for name in ("forward", "generate"):
        assert inspect.signature(getattr(fused, name)) == inspect.signature(getattr(plain, name))
    unfuse_model(fused)
    assert [vars(each).keys() for each in fused.modules()] == [
        vars(each).keys() for each in plain.modules()
    ]


@pytest.mark.parametrize("let_go", ["del", "half"])
def test_weights_are_freed_without_the_garbage_collector(device, let_go):
    fused = pair(device=device)[0]
    fused.generate(TOKENS.to(device), max_new_tokens=3)
    weight = (
        fused.model.norm.weight
        if let_go == "half"
        else fused.model.layers[1].mlp.up_proj.weight.packed
    )
    memory = weakref.ref(weight.untyped_storage())
    gc.collect()
    gc.disable()
    try:
        fused = fused.half() if let_go == "half" else None
        del weight
        assert memory() is None
    finally:
        gc.enable()
