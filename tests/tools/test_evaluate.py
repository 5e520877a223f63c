import copy
import tracemalloc
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import riffle8 as r8
from riffle8.tools.evaluate import evaluate, expected_outputs
from riffle8.tools.layer_losses import layer_losses
from riffle8.tools.measures import Embeddings, Outputs, Scores
from riffle8.tools.tasks import Example, MaskedToken, NextToken, task_of
from riffle8.tools.text import Tokenizing, read_text
from tests.support import tiny_model
from tests.support.checkpoint_files import logits
from tests.support.text_models import tiny_bert, write_marking_tokenizer


def windows():
    return [torch.randint(2, 211, (1, length)) for length in (300, 70)]


def measure(model, reference, runs):
    task, examples = NextToken(), list(map(NextToken.example, runs))
    expected = expected_outputs(task, reference, examples)
    return SimpleNamespace(**evaluate(task, model, expected, examples))


def ranked(model, reference, runs):
    return layer_losses(NextToken(), model, reference, list(map(NextToken.example, runs)))


def test_the_figures_are_means_over_all_predicted_tokens(device):
    reference, runs = tiny_model().to(device), windows()
    model = r8.quantize_model(copy.deepcopy(reference), "fp8")
    ours, theirs = (
        torch.cat([logits(each, run)[0, :-1] for run in runs]).double().log_softmax(-1).cpu()
        for each in (model, reference)
    )
    labels = torch.cat([run[0, 1:] for run in runs])
    result = measure(model, reference, runs)
    assert result.tokens == 368
    assert result.perplexity == pytest.approx(F.nll_loss(ours, labels).exp().item(), rel=1e-5)
    assert result.reference_perplexity == pytest.approx(
        F.nll_loss(theirs, labels).exp().item(), rel=1e-5
    )
    divergence = F.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    assert result.kl_divergence == pytest.approx(divergence.item(), rel=1e-3)
    assert result.top1_agreement == (ours.argmax(1) == theirs.argmax(1)).sum().item() / 368


@pytest.mark.parametrize(
    ("family", "name"),
    [("llama", "model.layers.1.mlp.up_proj"), ("gpt2", "transformer.h.0.mlp.c_fc")],
)
def test_a_layers_estimate_is_near_the_divergence_that_it_causes(device, family, name):
    reference, runs = tiny_model(family).to(device), windows()
    others = [each for each, module in reference.named_modules() if hasattr(module, "weight")]
    others.remove(name)
    model = r8.quantize_model(copy.deepcopy(reference), "fp8", skip=others)
    [alone] = ranked(model, reference, runs)
    measured = measure(model, reference, runs).kl_divergence
    assert (alone.name, alone.loss) == (name, pytest.approx(measured, rel=0.3))
    assert ranked(r8.quantize_model(model, "int8"), reference, runs)[0].name == name


def test_smoothing_does_not_count_as_a_loss():
    reference, runs = tiny_model(), windows()
    model = r8.quantize_model(copy.deepcopy(reference), "int8", calibration=runs)
    total = sum(each.loss for each in ranked(model, reference, runs))
    assert total == pytest.approx(measure(model, reference, runs).kl_divergence, rel=0.3)


@pytest.mark.parametrize(
    ("kind", "fields", "loss"),
    [
        ("BertModel", {}, lambda figures: 1 - figures["cosine_similarity"]),
        ("BertForSequenceClassification", {"num_labels": 1}, lambda f: f["rms_error"] ** 2),
        ("BertForSequenceClassification", {"num_labels": 5}, lambda f: f["kl_divergence"]),
    ],
)
def test_the_estimate_is_in_the_measure_of_the_task(kind, fields, loss):
    reference, name = tiny_bert(kind, **fields), "encoder.layer.0.intermediate.dense"
    others = [each for each, module in reference.named_modules() if hasattr(module, "weight")]
    skip = [each for each in others if not each.endswith(name)]
    model = r8.quantize_model(copy.deepcopy(reference), "fp8", skip=skip)
    task = task_of(type(model), model.config)
    examples = [Example({"input_ids": ids}) for ids in torch.randint(4, 211, (150, 1, 10))]
    figures = evaluate(task, model, expected_outputs(task, reference, examples), examples)
    [alone] = layer_losses(task, model, reference, examples)
    assert alone.loss == pytest.approx(loss(figures), rel=0.3)


def test_embeddings_are_compared_by_their_means_their_tokens_and_their_neighbours():
    theirs = torch.tensor([[[1.0, 1], [1, -1]], [[3, 1], [3, 1]], [[0, 1], [0, 1]]])
    ours = torch.tensor([[[1.0, 1], [1, -1]], [[1, 3], [1, 3]], [[0, 2], [0, 1]]])
    assert Embeddings().compare(map(Outputs, ours, theirs, [None] * 3)) == pytest.approx(
        {
            "cosine_similarity": 2.6 / 3,
            "lowest_cosine_similarity": 0.6,
            "token_cosine_similarity": 5.2 / 6,
            "neighbour_agreement": 2 / 3,
        }
    )


def test_scores_are_compared_by_their_error_and_their_order():
    ours, theirs = torch.tensor([[1.0, 4, 3], [1, 2, 3]]).view(2, 3, 1, 1)
    assert Scores().compare(map(Outputs, ours, theirs, [None] * 3)) == pytest.approx(
        {
            "rms_error": (4 / 3) ** 0.5,
            "reference_deviation": (2 / 3) ** 0.5,
            "order_agreement": 2 / 3,
        }
    )


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    path = tmp_path_factory.mktemp("encoder")
    write_marking_tokenizer(path)
    tiny_bert("BertModel", max_position_embeddings=12).config.save_pretrained(path)
    return str(path)


def words(numbers):
    return " ".join(f"w{number}" for number in numbers)


def test_each_window_begins_and_ends_as_a_text_and_only_words_are_masked(encoder):
    first, second = MaskedToken().cut(Tokenizing(encoder), words(range(10, 90)), max_tokens=15)
    assert first.inputs["input_ids"].tolist() == [[1, 4, 11, 12, 13, 14, 15, 16, 4, 18, 19, 3]]
    assert second.inputs["input_ids"].tolist() == [[1, 4, 21, 22, 3]]
    assert (first.labels.tolist(), second.labels.tolist()) == ([10, 17], [20])


def test_each_line_is_an_input_and_a_tab_makes_a_pair(encoder):
    text = f"w10 w11\n\n w12\tw13 w14\n{words(range(20, 90))}\nw15 w16\nw17\n"
    lines = Tokenizing(encoder).lines(text, max_tokens=25)
    assert [{name: x[0].tolist() for name, x in each.items()} for each in lines] == [
        {"input_ids": [1, 10, 11, 3]},
        {"input_ids": [1, 12, 3, 13, 14, 3], "token_type_ids": [0, 0, 0, 1, 1, 1]},
        {"input_ids": [1, *range(20, 30), 3]},
        {"input_ids": [1, 15, 3]},
    ]


@pytest.mark.parametrize("cut", [Tokenizing.windows, Tokenizing.lines])
def test_a_long_text_takes_memory_only_for_what_is_used(tmp_path, encoder, monkeypatch, cut):
    (tmp_path / "text").write_text("w10 é w11 " * 3_000_000, encoding="utf-8")
    tokenizing, lengths = Tokenizing(encoder), []
    call = type(tokenizing.tokenizer).__call__

    def counting(self, text, **options):
        lengths.append(len(text))
        return call(self, text, **options)

    monkeypatch.setattr(type(tokenizing.tokenizer), "__call__", counting)
    tracemalloc.start()
    inputs = cut(tokenizing, read_text(tmp_path / "text", 64), 64)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(inputs) == (7 if cut is Tokenizing.windows else 1)
    assert peak < 2e6
    assert max(lengths) < 5000


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_text_reads_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    (tmp_path / "text").write_bytes(f"café{line_end}noir".encode(encoding))
    assert read_text(tmp_path / "text", 8) == "café\nnoir"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("café noir".encode("cp1252"), "not utf-8 text .at byte 3"),
        ("plain".encode("utf-16-le"), "holds zero bytes"),
        (b" \n", "holds no text"),
    ],
)
def test_a_text_that_cannot_be_read_says_why(tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path / "text", 8)
