"""`riffle8 generate`."""

from dataclasses import asdict
from typing import Annotated

import typer

from riffle8.checkpoints.files import find_folder
from riffle8.checkpoints.load import load, resolve_device
from riffle8.checkpoints.skeleton import read_config
from riffle8.cli.console import JsonOption, megabytes, print_json, progress_bar, quiet_transformers
from riffle8.nn.scheme import SCHEMES, default_scheme_name, resolve_scheme
from riffle8.tools.answer import Answer, answer, encode_prompt, load_tokenizer

_DYNAMIC_SCHEMES = ", ".join(name for name, each in SCHEMES.items() if not each.static)


def generate(
    model: Annotated[str, typer.Argument(help="A folder, or a name on the Hugging Face hub.")],
    prompt: Annotated[str, typer.Option(help="What to ask.")] = "Why is the sky blue?",
    scheme: Annotated[str, typer.Option(help=f"auto, {_DYNAMIC_SCHEMES}.")] = "auto",
    device: Annotated[str | None, typer.Option(help="By default the GPU, if any.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 128,
    compare: Annotated[bool, typer.Option("--compare", help="Also run it unquantized.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Stream a model's answer to a prompt, then report its speed and weight memory."""
    target = resolve_device(device)
    resolve_scheme(scheme, target)
    scheme = default_scheme_name(target) if scheme == "auto" else scheme
    quiet_transformers()
    config = read_config(find_folder(model))
    tokenizer = load_tokenizer(model)
    inputs = encode_prompt(tokenizer, config, prompt)

    def run(label: str, skip: tuple[str, ...], stream: bool) -> Answer:
        with progress_bar(f"Loading {model} ({label}) on {target}") as report:
            loaded = load(model, scheme, device=target, skip=skip, progress=report)
        return answer(loaded, tokenizer, inputs, max_new_tokens, stream=stream)

    result = run(scheme, (), stream=not as_json)
    baseline = run("unquantized", ("*",), stream=False) if compare else None
    if as_json:
        report = {"model": model, "scheme": scheme, "device": str(target), **asdict(result)}
        print_json(report | ({"baseline": asdict(baseline)} if baseline else {}))
        return
    print(f"\n{_summary(scheme, result)}")
    if baseline is not None:
        print(_summary(baseline.dtype, baseline))


def _summary(label: str, result: Answer) -> str:
    speed = (
        "" if result.tokens_per_second is None else f" at {result.tokens_per_second:.1f} tokens/s"
    )
    tokens = f"{result.new_tokens} token{'s' * (result.new_tokens != 1)}"
    return f"{label}: {tokens}{speed}, weights {megabytes(result.weight_bytes)}"
