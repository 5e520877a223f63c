"""`riffle8 generate`."""

from dataclasses import asdict
from typing import Annotated

import typer

from riffle8.checkpoints.files import find_folder
from riffle8.checkpoints.load import load
from riffle8.checkpoints.skeleton import read_config
from riffle8.cli.console import (
    DeviceOption,
    JsonOption,
    ModelArgument,
    TrustOption,
    megabytes,
    print_json,
    progress_bar,
    quiet_transformers,
    scheme_label,
)
from riffle8.cli.ranks import launched_ranks
from riffle8.convert.scheme import SCHEMES, resolve_scheme
from riffle8.tools.answer import Answer, answer, encode_prompt, load_tokenizer

_DYNAMIC_SCHEMES = ", ".join(name for name, each in SCHEMES.items() if not each.static)


def generate(
    model: ModelArgument,
    prompt: Annotated[str, typer.Option(help="What to ask.")] = "Why is the sky blue?",
    scheme: Annotated[str, typer.Option(help=f"auto, {_DYNAMIC_SCHEMES}.")] = "auto",
    device: DeviceOption = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 128,
    compare: Annotated[bool, typer.Option("--compare", help="Also run it unquantized.")] = False,
    trust_remote_code: TrustOption = False,
    as_json: JsonOption = False,
) -> None:
    """Stream a model's answer to a prompt, then report its speed and weight memory.

    Under torchrun, the processes share the model, and the first one prints.
    """
    with launched_ranks(device) as (target, mesh):
        resolve_scheme(scheme, target)
        quiet_transformers()
        config = read_config(find_folder(model, weights=False), model, trust_remote_code)
        tokenizer = load_tokenizer(model, config, trust_remote_code)
        inputs = encode_prompt(tokenizer, config, prompt, trust_remote_code)
        name = scheme_label(model, scheme, target)
        ranks, prints = (1, True) if mesh is None else (mesh.size(), mesh.get_local_rank() == 0)
        place = target if mesh is None else f"{ranks} {target.type} ranks"

        def run(label: str, skip: tuple[str, ...], stream: bool) -> Answer:
            with progress_bar(f"Loading {model} ({label}) on {place}", shown=prints) as report:
                loaded = load(
                    model,
                    scheme,
                    device=target,
                    skip=skip,
                    mesh=mesh,
                    trust_remote_code=trust_remote_code,
                    progress=report,
                )
            return answer(loaded, tokenizer, inputs, max_new_tokens, stream=stream)

        result = run(name, (), stream=prints and not as_json)
        baseline = run("unquantized", ("*",), stream=False) if compare else None
    if not prints:
        return
    if as_json:
        report = {
            "model": model,
            "scheme": name,
            "device": str(target),
            "ranks": ranks,
            **asdict(result),
        }
        print_json(report | ({"baseline": asdict(baseline)} if baseline else {}))
        return
    print(f"\n{_summary(name, result, ranks)}")
    if baseline is not None:
        print(_summary(baseline.dtype, baseline, ranks))


def _summary(label: str, result: Answer, ranks: int) -> str:
    speed = (
        "" if result.tokens_per_second is None else f" at {result.tokens_per_second:.1f} tokens/s"
    )
    tokens = f"{result.new_tokens} token{'s' * (result.new_tokens != 1)}"
    shares = f" on each of {ranks} ranks" if ranks > 1 else ""
    return f"{label}: {tokens}{speed}, weights {megabytes(result.weight_bytes)}{shares}"
