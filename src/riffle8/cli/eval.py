"""`riffle8 eval`."""

import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from riffle8.checkpoints.contents import read_contents
from riffle8.checkpoints.files import find_folder
from riffle8.checkpoints.load import load, resolve_device
from riffle8.cli.console import (
    CalibrationOption,
    DeviceOption,
    JsonOption,
    ModelArgument,
    SkipOption,
    TrustOption,
    check_calibration,
    print_json,
    progress_bar,
    quiet_transformers,
    scheme_label,
)
from riffle8.convert.scheme import SCHEMES, resolve_scheme
from riffle8.formats import dtype_name
from riffle8.tools.calibrated import load_calibrated
from riffle8.tools.evaluate import Accuracy, check_predicts_next_token, evaluate, next_token_logits
from riffle8.tools.layer_losses import LayerLoss, layer_losses
from riffle8.tools.text import CALIBRATION_TOKENS, default_text, read_text, token_windows

_RANKING_WINDOWS = 2  # a backward pass costs several forward ones


def eval_command(
    model: ModelArgument,
    text: Annotated[Path | None, typer.Option(help="By default a short built-in one.")] = None,
    scheme: Annotated[str, typer.Option(help=f"auto, {', '.join(SCHEMES)}.")] = "auto",
    skip: SkipOption = None,
    calibration: CalibrationOption = None,
    reference: Annotated[
        str | None, typer.Option(help="The 16-bit original, if MODEL is 8-bit.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(min=2, help="How much of the text to use.")] = 8192,
    worst: Annotated[int, typer.Option(min=0, help="How many layers to name.")] = 5,
    device: DeviceOption = None,
    trust_remote_code: TrustOption = False,
    as_json: JsonOption = False,
) -> None:
    """Measure perplexity, KL divergence and top-1 agreement against 16 bits."""
    where, trust, skip = resolve_device(device), trust_remote_code, skip or []
    check_calibration(scheme, resolve_scheme(scheme, where), calibration)
    content = default_text() if text is None else read_text(text)
    samples = None if calibration is None else read_text(calibration)
    quiet_transformers()
    check_predicts_next_token(model, trust)
    windows = token_windows(model, content, max_tokens, trust)
    label, original_name = scheme_label(model, scheme, where), reference or model
    is_widened = bool(read_contents(find_folder(original_name)).layers)
    options: dict[str, Any] = {"device": where, "trust_remote_code": trust}

    with progress_bar(f"Loading {model} ({label}) on {where}") as report:
        if samples is None:
            quantized = load(model, scheme, skip=skip, progress=report, **options)
        else:
            runs = token_windows(model, samples, CALIBRATION_TOKENS, trust)
            quantized = load_calibrated(model, scheme, runs, skip=skip, progress=report, **options)
    with progress_bar(f"Loading {original_name} (unquantized)") as report:
        original = load(original_name, skip=["*"], progress=report, **options)
    with progress_bar("Comparing their predictions") as report:
        expected = (next_token_logits(original, window) for window in windows)
        accuracy = evaluate(quantized, expected, windows, report)
        ranked = layer_losses(quantized, original, windows[:_RANKING_WINDOWS]) if worst else []

    if as_json:
        print_json(
            {
                "model": model,
                "scheme": label,
                "device": str(where),
                "reference": original_name,
                "reference_is_widened": is_widened,
                **asdict(accuracy),
                "worst_layers": [asdict(layer) for layer in ranked[:worst]],
            }
        )
        return
    print(f"{model} ({label}) against {dtype_name(original.dtype)}, on {accuracy.tokens} tokens")
    if is_widened:
        print(
            "The reference has the same 8-bit weights, widened, so only the rounding of inputs "
            "shows.\nFor the whole loss, name the original with --reference."
        )
    _print_results(accuracy, ranked[:worst], skip)


def _print_results(accuracy: Accuracy, layers: list[LayerLoss], skip: list[str]) -> None:
    print(f"perplexity       {accuracy.perplexity:.3f} against {accuracy.reference_perplexity:.3f}")
    print(f"KL divergence    {accuracy.kl_divergence:.4f}")
    print(f"top-1 agreement  {accuracy.top1_agreement:.1%}")
    if layers:
        print("\nLayers that lose most, with the KL divergence estimated for each:")
        for layer in layers:
            print(f"  {layer.kl_divergence:.5f}  {layer.name}")
        names = [*skip, *(layer.name for layer in layers)]
        options = " ".join(f"--skip {shlex.quote(name)}" for name in names)
        print(f"\nTo leave them in 16 bits: {options}")
