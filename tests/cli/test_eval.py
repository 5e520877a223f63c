"""`riffle8 eval`, on each kind of text model."""

import pytest
import torch
import torch.nn.functional as F
import transformers

import riffle8 as r8
from tests.support import every_model, tiny_model
from tests.support.checkpoint_files import write_tokenizer
from tests.support.command_line import run, run_json
from tests.support.text_models import tiny_bert, tiny_t5, write_marking_tokenizer

LINES = [[10 + (7 * line + 13 * word) % 200 for word in range(4 + line)] for line in range(5)]
INPUTS = [torch.tensor([[1, *line, 3]]) for line in LINES]


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text("\n".join(" ".join(f"w{token}" for token in line) for line in LINES))
    return path


def saved(model, folder):
    model.save_pretrained(folder)
    write_marking_tokenizer(folder)
    return folder


def divergence(ours, theirs):
    logs = (each.double().log_softmax(-1) for each in (ours, theirs))
    return F.kl_div(*logs, reduction="batchmean", log_target=True).item()


def cosine(ours, theirs):
    return F.cosine_similarity(ours.double(), theirs.double()).mean().item()


def logits(model, reference, ids):
    return model(ids).logits.flatten(0, -2)


def yes_and_no(model, reference, ids):
    yes = model(ids).logits[0].double().sigmoid()
    return torch.stack((yes, 1 - yes), 1).log()


def spans(model, reference, ids):
    return F.pad(torch.cat(model(ids)[:2]), (0, 20 - ids.shape[1]), value=-1e4)


def along_the_answer(model, reference, ids):
    answer = reference.generate(ids, max_new_tokens=32)
    return model(ids, labels=answer[:, 1:].contiguous()).logits[0]


def mean_state(model, reference, ids):
    return model.base_model(ids).last_hidden_state.mean(1)


def bert(head, **fields):
    return lambda: tiny_bert(f"Bert{head}", **fields)


MULTI = {"num_labels": 3, "problem_type": "multi_label_classification"}
KL, COSINE = ("kl_divergence", divergence), ("cosine_similarity", cosine)
RMS = ("rms_error", lambda ours, theirs: F.mse_loss(ours, theirs).sqrt().item())


@pytest.mark.parametrize(
    ("make", "task", "read", "figure"),
    [
        (bert("Model"), "embedding", mean_state, COSINE),
        (bert("ForPreTraining"), "embedding", mean_state, COSINE),
        (lambda: tiny_t5("T5EncoderModel"), "embedding", mean_state, COSINE),
        (bert("ForSequenceClassification", num_labels=3), "classification", logits, KL),
        (bert("ForTokenClassification", num_labels=3), "classification", logits, KL),
        (lambda: tiny_t5("T5ForSequenceClassification"), "classification", logits, KL),
        (bert("ForSequenceClassification", **MULTI), "multi-label classification", yes_and_no, KL),
        (bert("ForSequenceClassification", num_labels=1), "scoring", logits, RMS),
        (bert("ForQuestionAnswering"), "answer span", spans, KL),
        (lambda: tiny_t5("T5ForConditionalGeneration"), "text to text", along_the_answer, KL),
    ],
)
def test_each_kind_of_model_gets_its_own_measure(tmp_path, text, make, task, read, figure):
    reference, (name, measure) = make(), figure
    folder = saved(reference, tmp_path / "model")
    report = run_json("eval", folder, "--text", text, "--scheme fp8 --device cpu")
    with torch.no_grad():
        models = (r8.load(folder, "fp8", device="cpu"), reference)
        sides = [torch.cat([read(each, reference, ids) for ids in INPUTS]) for each in models]
    expected, ideal = measure(*sides), float(figure is COSINE)
    assert expected != ideal
    assert report["task"] == task
    assert report[name] - ideal == pytest.approx(expected - ideal, rel=0.01)
    assert len(report["worst_layers"]) == 5


@pytest.mark.parametrize(
    ("make", "line"),
    [
        (bert("ForMaskedLM"), "perplexity"),
        (bert("ForSequenceClassification", num_labels=1), "same order"),
        (lambda: tiny_t5("T5Model"), "cosine of texts"),
        (lambda: tiny_t5("T5ForConditionalGeneration"), "top-1 agreement"),
    ],
)
def test_each_kind_is_calibrated_on_a_text_and_printed(tmp_path, text, make, line):
    options = ("--text", text, "--calibration", text, "--scheme int8-static")
    status, out, err = run("eval", saved(make(), tmp_path / "model"), *options)
    assert status == 0, err
    assert f"\n{line} " in out


@pytest.mark.parametrize("skip", [(), ("--skip", "model.layers.1.self_attn.k_proj")])
def test_the_suggested_skips_help_and_the_servers_accept_them(tmp_path, text, skip):
    model = tiny_model()
    model.save_pretrained(tmp_path / "model")
    write_tokenizer(tmp_path / "model")
    text.write_text(" ".join(f"w{number * 7 % 211}" for number in range(700)))
    arguments = ("eval", tmp_path / "model", "--text", text, "--scheme fp8")
    report = run_json(*arguments, *skip)
    worst = [*skip[1:], *(layer["name"] for layer in report["worst_layers"])]
    assert (report["tokens"], len(report["worst_layers"])) == (698, 5)

    options = run(*arguments, *skip)[1].split("16 bits: ")[1].split()
    assert options[1::2] == report["suggested_skips"]
    assert options[1::2][: len(worst)] == worst
    as_named = [word for name in worst for word in ("--skip", name)]
    assert "as one" in run("convert", tmp_path / "model", tmp_path / "a", *as_named)[2]
    status, _, notes = run("convert", tmp_path / "model", tmp_path / "b", *options)
    assert (status, "vLLM" in notes) == (0, False)
    better = run_json(*arguments, *options)
    assert 0 < better["kl_divergence"] < report["kl_divergence"] * 0.7


def tiny_clip():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2}
    config = transformers.CLIPConfig(text_config=sizes | {"vocab_size": 211}, vision_config=sizes)
    return transformers.CLIPModel(config)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (tiny_model, "--skip *", "no 8-bit layer with these --skip options"),
        (lambda: every_model.build("encoder:vit"), "", "takes pixel_values, not a text"),
        (tiny_clip, "", "a CLIPModel does not run on this text alone"),
    ],
)
def test_what_cannot_be_measured_is_refused(tmp_path, text, make, options, message):
    status, out, err = run("eval", saved(make(), tmp_path / "model"), "--text", text, options)
    assert (status, out) == (1, "")
    assert message in err.splitlines()[-1]


def test_a_reference_for_another_task_is_refused(tmp_path):
    model, other = saved(tiny_model(), tmp_path / "a"), saved(bert("Model")(), tmp_path / "b")
    assert "for embedding, not next token" in run("eval", model, "--reference", other)[2]


def test_an_8_bit_cache_shows_in_the_figures(tmp_path, text):
    folder = saved(tiny_model(), tmp_path / "model")
    options = "--scheme int8-rotated --worst 1 --text"
    plain, coded = (
        run_json("eval", folder, options, text, *more) for more in ((), ["--cache int8"])
    )
    assert (plain["cache"], coded["cache"]) == (None, "int8")
    assert 0 < abs(coded["kl_divergence"] - plain["kl_divergence"]) < plain["kl_divergence"]
