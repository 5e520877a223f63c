"""What converts, runs. What does not is named."""

import copy
import pickle
import warnings

import pytest
import torch
import transformers
from torch import nn

import riffle8 as r8
from tests.support import every_model, relative_error, tiny_model
from tests.support.checkpoint_files import TOKENS, assert_same_model, logits, packed_layers


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Described(nn.Linear):
    def describe(self):
        return f"{self.in_features} inputs"


def with_head(family, task):
    config = every_model.build(family, pad_token_id=0).config
    return getattr(transformers, f"AutoModelFor{task}").from_config(config).eval()


def test_falcons_subclass_converts_and_survives_copies_and_files(tmp_path):
    model = every_model.build("falcon")
    expected, own_class = logits(model), type(model.transformer.h[0].mlp.dense_h_to_4h)
    model.save_pretrained(tmp_path / "float")
    layers = packed_layers(r8.quantize_model(model, "int8"))
    assert len(layers) == 4 * every_model.LAYERS
    assert all(isinstance(layer, own_class) for layer in layers.values())
    assert 0 < relative_error(logits(model), expected) < 0.03

    layer, x = layers["transformer.h.0.mlp.dense_h_to_4h"], torch.randn(3, 64)
    assert torch.equal(layer(x), r8.linear(x, layer.weight, layer.bias))
    r8.save(model, tmp_path / "8")
    for other in (
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
        r8.load(tmp_path / "8", device="cpu"),
        r8.load(tmp_path / "float", "int8", device="cpu"),
    ):
        assert_same_model(other, model)


def test_a_subclass_keeps_its_methods_there_and_back():
    layer = r8.quantize_model(Described(8, 4))
    assert (isinstance(layer, r8.Linear), layer.describe()) == (True, "8 inputs")
    assert type(r8.dequantize_model(layer)) is Described


@pytest.mark.parametrize("family", ["mamba", "falcon_mamba", "jamba"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_model_that_multiplies_from_the_left_runs(family, mode):
    model = every_model.build(family)
    expected = logits(model)
    assert any(name.endswith("dt_proj") for name in packed_layers(r8.quantize_model(model, "int8")))
    with mode():
        assert 0 < relative_error(model(TOKENS).logits, expected) < 0.05


def test_rwkv_rescales_its_own_weights_back_and_forth():
    model = every_model.build("rwkv", rescale_every=1)
    ours = r8.quantize_model(copy.deepcopy(model), "int8")
    for training in (False, True, False):
        with warnings.catch_warnings(action="error"):
            found = logits(ours.train(training))
        assert 0 < relative_error(found, logits(model.train(training))) < 0.05


@pytest.mark.parametrize(
    ("family", "task", "heads"),
    [
        ("llama", "SequenceClassification", {"score"}),
        ("llama", "QuestionAnswering", {"qa_outputs"}),
        ("encoder:bert", "SequenceClassification", {"classifier"}),
        ("encoder:bert", "TokenClassification", {"classifier"}),
        ("encoder:roberta", "SequenceClassification", {"classifier.dense", "classifier.out_proj"}),
        ("encoder:distilbert", "SequenceClassification", {"pre_classifier", "classifier"}),
        ("encoder:vit", "ImageClassification", {"classifier"}),
    ],
)
def test_task_heads_stay_float_unless_asked_for(family, task, heads):
    def float_layers(model):
        return {name for name, each in model.named_modules() if type(each) is nn.Linear}

    model = r8.quantize_model(with_head(family, task))
    assert float_layers(model) == heads
    assert not float_layers(r8.quantize_model(model, r8.Scheme(head=True)))


@pytest.mark.parametrize("family", ["llama", "encoder:bert"])
def test_a_classifiers_head_trains_with_peft_and_is_saved(tmp_path, family):
    peft = pytest.importorskip("peft")
    with_head(family, "SequenceClassification").save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(task_type="SEQ_CLS")
    model = peft.get_peft_model(r8.load(tmp_path / "base", "int8", device="cpu"), config).eval()
    before = logits(model)
    heads = [each for name, each in model.named_parameters() if "modules_to_save" in name]
    model(TOKENS, labels=torch.tensor([0, 1])).loss.backward()
    assert heads
    assert all(each.grad.any() for each in heads)
    torch.optim.SGD(heads, lr=1.0).step()
    assert relative_error(logits(model), before) > 0.1

    model.save_pretrained(tmp_path / "adapter")
    base = r8.load(tmp_path / "base", "int8", device="cpu")
    again = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert torch.equal(logits(again), logits(model))


def test_layers_that_compute_something_else_are_left_and_named():
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
    model = nn.Sequential(Doubling(8, 8), normed, nn.Linear(8, 8))
    with pytest.warns(UserWarning, match=r"57% .* 0\.weight \(Doubling .* \(parametrized\)") as w:
        r8.quantize_model(model)
    assert w[0].filename == __file__
    assert packed_layers(model).keys() == {"2"}
    with warnings.catch_warnings(action="error"):
        r8.quantize_model(model, skip=["0", "1"])


def test_loading_and_converting_name_what_stays_float_too(tmp_path, riffle8):
    every_model.build("xlnet").save_pretrained(tmp_path / "float")
    with pytest.warns(UserWarning, match=r"stay in floats: transformer\.layer\.\*\.rel_attn\.q"):
        r8.load(tmp_path / "float")
    assert "stay in floats" in riffle8("convert", tmp_path / "float", tmp_path / "8")[2]
    with warnings.catch_warnings(action="error"):
        r8.load(tmp_path / "float", skip=["*"])


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss", "mamba", "dbrx", "ergo"])
def test_skipping_everything_is_no_cause_for_a_warning(family):
    if family not in every_model.CAUSAL_TYPES:
        pytest.skip("this release of transformers lacks the family")
    model = every_model.build(family)
    with warnings.catch_warnings(action="error"):
        r8.quantize_model(model, skip=["*"])
    assert "0.0% of" in r8.explain(model)


def test_explain_gives_the_share_in_8_bits_and_the_largest_weights_left():
    model = tiny_model()
    total, layer = model.num_parameters(), 64 * (64 + 32 + 32 + 64) + 2 * 64 * 128
    with warnings.catch_warnings(action="error"):
        text = r8.explain(r8.quantize_model(model, skip=["*.down_proj"]))
    assert text.splitlines()[:5] == [
        "12 linear layers have 8-bit weights",
        f"{2 * layer / total:.1%} of {total:,} weights are in 8 bits; the largest that are not:",
        f"  {2 * 64 * 128 / total:.1%}  model.layers.*.mlp.down_proj.weight: "
        "a linear layer that was left",
        f"  {211 * 64 / total:.1%}  model.embed_tokens.weight: an embedding",
        f"  {211 * 64 / total:.1%}  lm_head.weight: the output head",
    ]
    assert r8.explain(nn.ReLU()).startswith("0 linear layers")
