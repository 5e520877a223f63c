import copy

import pytest
import torch
import torch.nn.functional as F

import riffle8 as r8
from riffle8.tools.evaluate import evaluate, next_token_logits
from riffle8.tools.layer_losses import layer_losses
from riffle8.tools.text import read_text
from tests.support import tiny_model
from tests.support.checkpoint_files import logits


def windows():
    return [torch.randint(2, 211, (1, length)) for length in (300, 70)]


def measure(model, reference, runs):
    return evaluate(model, (next_token_logits(reference, run) for run in runs), runs)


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
    [alone] = layer_losses(model, reference, runs)
    measured = measure(model, reference, runs).kl_divergence
    assert (alone.name, alone.kl_divergence) == (name, pytest.approx(measured, rel=0.3))
    assert layer_losses(r8.quantize_model(model, "int8"), reference, runs)[0].name == name


def test_smoothing_does_not_count_as_a_loss():
    reference, runs = tiny_model(), windows()
    model = r8.quantize_model(copy.deepcopy(reference), "int8", calibration=runs)
    total = sum(each.kl_divergence for each in layer_losses(model, reference, runs))
    assert total == pytest.approx(measure(model, reference, runs).kl_divergence, rel=0.3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_text_reads_the_same_however_it_was_saved(tmp_path, encoding, line_end):
    (tmp_path / "text").write_bytes(f"café{line_end}noir".encode(encoding))
    assert read_text(tmp_path / "text") == "café\nnoir"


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
        read_text(tmp_path / "text")
