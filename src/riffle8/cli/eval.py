"""`riffle8 eval`."""

import contextlib
import itertools
import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

from riffle8.checkpoints.contents import read_contents
from riffle8.checkpoints.files import find_folder
from riffle8.checkpoints.skeleton import read_skeleton
from riffle8.checkpoints.source import Source
from riffle8.cli.console import (
    CacheOption,
    CalibrationOption,
    DeviceOption,
    JsonOption,
    ModelArgument,
    RevisionOption,
    SkipOption,
    TrustOption,
    check_calibration,
    print_json,
    printable,
    progress_bar,
    quiet_transformers,
    scheme_label,
)
from riffle8.convert.float_weights import share_in_8_bits
from riffle8.convert.scheme import SCHEMES, resolve_scheme
from riffle8.formats import dtype_name
from riffle8.hardware import resolve_device
from riffle8.integrations.load import load
from riffle8.models.cache_setting import check_cache, set_cache
from riffle8.tools.calibrated import load_calibrated
from riffle8.tools.evaluate import completed, evaluate, expected_outputs
from riffle8.tools.layer_losses import LayerLoss, layer_losses
from riffle8.tools.measures import Figures
from riffle8.tools.skips import with_merged_layers
from riffle8.tools.tasks import Example, Task, task_of
from riffle8.tools.text import (
    CALIBRATION_TOKENS,
    WINDOW,
    Tokenizing,
    calibration_windows,
    default_text,
    read_text,
)

_RANKING_TOKENS = 2 * WINDOW  # a backward pass costs several forward ones

# Each line is printed where its figures were measured.
_LINES = {
    "perplexity": "{perplexity:.3f} against {reference_perplexity:.3f}",
    "KL divergence": "{kl_divergence:.4f}",
    "top-1 agreement": "{top1_agreement:.1%}",
    "cosine of texts": "{cosine_similarity:.5f}, and {lowest_cosine_similarity:.5f} at the lowest",
    "cosine of tokens": "{token_cosine_similarity:.5f}",
    "same neighbour": "{neighbour_agreement:.1%}",
    "RMS error": "{rms_error:.4f}",
    "scores' spread": "{reference_deviation:.4f}",
    "same order": "{order_agreement:.1%}",
}
_LOSS_NAMES = {
    "kl_divergence": "KL divergence",
    "cosine_distance": "cosine distance",
    "squared_error": "squared error",
}


def eval_command(
    model: ModelArgument,
    text: Annotated[Path | None, typer.Option(help="By default a short built-in one.")] = None,
    scheme: Annotated[str, typer.Option(help=f"auto, {', '.join(SCHEMES)}.")] = "auto",
    skip: SkipOption = None,
    cache: CacheOption = None,
    calibration: CalibrationOption = None,
    reference: Annotated[
        str | None, typer.Option(help="The 16-bit original, if MODEL is 8-bit.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=2, help="How much of the text to use.")] = 8192,
    worst: Annotated[int, typer.Option(min=0, help="How many layers to name.")] = 5,
    revision: RevisionOption = None,
    device: DeviceOption = None,
    trust_remote_code: TrustOption = False,
    as_json: JsonOption = False,
) -> None:
    """Measure a text model's accuracy against 16 bits."""
    where, trust, skip = resolve_device(device), trust_remote_code, skip or []
    check_calibration(scheme, resolve_scheme(scheme, where), calibration)
    check_cache(cache)
    content = default_text() if text is None else read_text(text, max_tokens)
    quiet_transformers()
    source = Source.of(model, revision=revision)
    task, original_source = _task_of(source, trust), Source.of(reference or source)
    if reference is not None and (other := _task_of(original_source, trust)).name != task.name:
        raise ValueError(f"the reference is another model: for {other.name}, not {task.name}")
    examples = task.cut(Tokenizing(source, trust), content, max_tokens)
    runs = calibration and calibration_windows(source, calibration, CALIBRATION_TOKENS, trust)
    label = scheme_label(source, scheme, where)
    is_widened = bool(read_contents(find_folder(original_source)).layers)
    options: dict[str, Any] = {"device": where, "trust_remote_code": trust}

    with progress_bar(f"Loading {model} ({label}) on {where}") as report:
        if runs:
            quantized = load_calibrated(source, scheme, runs, skip=skip, progress=report, **options)
        else:
            quantized = load(source, scheme, skip=skip, progress=report, **options)
    set_cache(quantized, cache)
    if not (share := share_in_8_bits(quantized)):
        cause = " with these --skip options" if skip else ""
        raise ValueError(f"{model} has no 8-bit layer{cause}, so there is nothing to measure")
    with progress_bar(f"Loading {original_source} (unquantized)") as report:
        original = load(original_source, skip=["*"], progress=report, **options)
    with progress_bar("Comparing their outputs") as report:
        examples = completed(task, original, examples, report)
        expected = expected_outputs(task, original, examples)
        figures = evaluate(task, quantized, expected, examples, report)
        ranked = layer_losses(task, quantized, original, _first(examples))[:worst] if worst else []
    skips = [*skip, *with_merged_layers(quantized, [layer.name for layer in ranked])]

    if as_json:
        print_json(
            {
                "model": model,
                "scheme": label,
                "cache": cache,
                "device": str(where),
                "reference": original_source.name,
                "reference_is_widened": is_widened,
                "task": task.name,
                "share_in_8_bits": share,
                **figures,
                "worst_layers": [{"name": x.name, task.measure.loss: x.loss} for x in ranked],
                "suggested_skips": skips,
            }
        )
        return
    dtype = dtype_name(original.dtype)
    label += f", {cache} cache" if cache else ""
    print(f"{printable(model)} ({label}) against {dtype}, on {figures['tokens']} tokens")
    if is_widened:
        print(
            "The reference has the same 8-bit weights, widened, so only the rounding of inputs "
            "shows.\nFor the whole loss, name the original with --reference."
        )
    _print_figures(task, share, figures)
    if ranked:
        _print_layers(task, ranked, skips, has_siblings=len(skips) > len(skip) + len(ranked))


def _task_of(name: Source, trust_remote_code: bool) -> Task:
    model = read_skeleton(read_contents(find_folder(name)), name, None, trust_remote_code)
    return task_of(type(model), model.config)


def _first(examples: list[Example]) -> list[Example]:
    ends = itertools.accumulate(each.inputs["input_ids"].numel() for each in examples)
    return [each for each, end in zip(examples, ends, strict=True) if end <= _RANKING_TOKENS]


def _print_figures(task: Task, share: float, figures: Figures) -> None:
    print(f"{'task':17}{task.name}\n{'in 8 bits':17}{share:.1%} of the weights")
    for label, line in _LINES.items():
        with contextlib.suppress(KeyError):
            print(f"{label:17}{line.format_map(figures)}")


def _print_layers(
    task: Task, layers: list[LayerLoss], skips: list[str], *, has_siblings: bool
) -> None:
    print(f"\nLayers that lose most, with the {_LOSS_NAMES[task.measure.loss]} estimated for each:")
    for layer in layers:
        print(f"  {layer.loss:<9.3g} {layer.name}")
    print("\nvLLM and SGLang multiply some layers as one, so those go together." * has_siblings)
    print("To leave them in 16 bits:", *(f"--skip {shlex.quote(name)}" for name in skips))
