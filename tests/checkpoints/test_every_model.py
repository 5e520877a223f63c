"""Every model of transformers converts, runs, saves, reloads, and is read by transformers."""

import copy
import re
import warnings

import pytest
import torch

import riffle8 as r8
from riffle8.checkpoints.convert import convert
from tests.support import relative_error
from tests.support.checkpoint_files import assert_same_tensors, stored_tensors
from tests.support.every_model import CAUSAL_TYPES, ENCODER_TYPES, build, sample_inputs

pytestmark = [pytest.mark.matrix, pytest.mark.filterwarnings("ignore::UserWarning")]

# What some types are excused from, the warning that riffle8 must give instead, and the reason.
EXCEPTIONS = [
    ("transformers", "gpt2 gpt-sw3 openai-gpt", "Conv1D", "it reads only nn.Linear in 8 bits"),
    ("transformers", "zamba", "shared layer", "it ties weights, but not their scales"),
    ("transformers", "encoder:dinov2", "may refuse", "its rule to split an absent layer raises"),
    ("names", "llama4 llama4_text", None, "their 8-bit form is a matrix for each expert"),
    (
        "names",
        "encoder:nomic_bert ergo hrm_text inkling2_loop_text inkling2_text lara_mini param2moe "
        "sarvam_moe",
        "keep their names in memory",
        "transformers rearranges their linear layers as it loads them",
    ),
    ("most weights", "dbrx jetmoe", "cannot be converted", "their experts are of their own kind"),
    ("most weights", "ergo", "normalize their outputs", "no class of 8-bit experts does that"),
    ("most weights", "xlnet", "cannot be converted", "its attention is a set of einsums"),
    ("most weights", "got_ocr2", "cannot be converted", "built tiny, it is mostly convolutions"),
]
MUCH_STAYS = re.compile(r"\b[5-9]\d% of the model's weights|experts that .* stay in 16 bits")
FP8_STEP = 2**-4  # the most that rounding to three bits of mantissa changes a value by


@torch.no_grad()
def output(model):
    torch.manual_seed(0)
    return model(**sample_inputs(model))[0]


def generated(model):
    return model.generate(**sample_inputs(model), min_new_tokens=2, max_new_tokens=2).tolist()


def typical_error(actual, expected):
    """The median over tokens, since rounding sends a few of them to other experts."""
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()


def weight_names(folder):
    return {name for name in stored_tensors(folder) if not name.endswith(".weight_scale")}


def excuses_of(model_type, notes):
    own = [each for each in EXCEPTIONS if model_type in each[1].split()]
    assert all(warning in notes for _, _, warning, _ in own if warning)
    return {excused for excused, *_ in own}


def with_rounded_weights(original, model):
    """transformers' own modules, with the values of `model`, which must be near their own."""
    rounded = copy.deepcopy(original)
    rounded.load_state_dict(model.state_dict())
    ours, before = model.state_dict(), original.state_dict()
    for name, tensor in rounded.state_dict().items():
        if isinstance(ours[name], r8.PackedTensor):
            assert relative_error(tensor, before[name]) < FP8_STEP, name
        else:
            assert torch.equal(tensor, before[name]), name
    return rounded


@pytest.mark.parametrize("model_type", [*CAUSAL_TYPES, *ENCODER_TYPES])
def test_a_model_goes_to_8_bits_and_to_disk_and_back(tmp_path, model_type):
    pytest.importorskip("compressed_tensors")
    source, saved, converted = (tmp_path / name for name in ("float", "saved", "converted"))
    original = build(model_type)
    original.save_pretrained(source)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = r8.load(source, "fp8", device="cpu")
        r8.save(model, saved)
        again = r8.load(saved, device="cpu", fuse=False)
        convert(str(source), converted, compact=True)
        streamed = r8.load(converted, device="cpu", fuse=False)
    notes = "\n".join(str(each.message) for each in caught)
    excused = excuses_of(model_type, notes)
    assert not re.search("has no place|would go by its model_type", notes)
    assert bool(MUCH_STAYS.search(notes)) == ("most weights" in excused)

    assert_same_tensors(again, model)
    assert (weight_names(saved) != weight_names(source)) == ("names" in excused)
    if "names" not in excused or "rearranges them" not in notes:
        assert_same_tensors(streamed, model)

    # With exact inputs, 8-bit layers compute what float layers of the same values do.
    rounded = with_rounded_weights(original, model)
    exact = r8.quantize_model(copy.deepcopy(original), "fp8-weight-only")
    assert typical_error(output(exact), output(rounded)) < 1e-4
    if original.can_generate():
        assert generated(exact) == generated(rounded)

    # Inputs are rounded as finely as weights are, so both together add about sqrt(2) of this.
    floats, ours = output(original), output(model)
    noise = typical_error(output(rounded), floats)
    assert 0 < typical_error(ours, floats) < 2 * noise

    if "transformers" not in excused:
        theirs, report = type(original).from_pretrained(saved, output_loading_info=True)
        assert not any(report.values())
        assert typical_error(output(theirs), ours) < 2 * noise
        state = theirs.state_dict()  # which the call has widened
        for name, tensor in rounded.state_dict().items():
            assert name not in state or torch.equal(state[name], tensor), name
