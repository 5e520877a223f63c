"""`riffle8 generate`."""

from dataclasses import asdict
from typing import Annotated

import torch
import typer

from riffle8.checkpoints.source import Source
from riffle8.cli.answering import (
    MaxNewTokensOption,
    MinPOption,
    PenaltyOption,
    SchemeOption,
    SeedOption,
    TemperatureOption,
    TopKOption,
    TopPOption,
    write_answer,
)
from riffle8.cli.console import (
    CacheOption,
    DeviceOption,
    JsonOption,
    ModelArgument,
    RevisionOption,
    TrustOption,
    megabytes,
    print_json,
    progress_bar,
    quiet_transformers,
    scheme_label,
    stored_format,
)
from riffle8.cli.ranks import launched_ranks
from riffle8.convert.default_scheme import default_scheme
from riffle8.convert.scheme import resolve_scheme
from riffle8.integrations.load import load
from riffle8.models.cache_setting import check_cache
from riffle8.tools.answer import Answer, answer, encode_prompt, read_text_model
from riffle8.tools.sampling import Sampling


def generate(
    model: ModelArgument,
    prompt: Annotated[str, typer.Option(help="What to ask.")] = "Why is the sky blue?",
    scheme: SchemeOption = None,
    cache: CacheOption = None,
    device: DeviceOption = None,
    max_new_tokens: MaxNewTokensOption = 128,
    temperature: TemperatureOption = None,
    top_p: TopPOption = None,
    top_k: TopKOption = None,
    min_p: MinPOption = None,
    repetition_penalty: PenaltyOption = None,
    seed: SeedOption = None,
    revision: RevisionOption = None,
    compare: Annotated[bool, typer.Option("--compare", help="Also run it unquantized.")] = False,
    trust_remote_code: TrustOption = False,
    as_json: JsonOption = False,
) -> None:
    """Stream a model's answer to a prompt, then report its speed and weight memory.

    Under torchrun, the processes share the model, and the first one prints.
    """
    source = Source.of(model, revision=revision)
    sampling = Sampling(temperature, top_p, top_k, min_p, repetition_penalty)
    with launched_ranks(device) as (target, mesh):
        chosen = default_scheme(target) if scheme is None else scheme
        resolve_scheme(chosen, target)
        check_cache(cache)
        quiet_transformers()
        config, tokenizer = read_text_model(source, trust_remote_code)
        inputs = encode_prompt(tokenizer, config, prompt)
        name = scheme_label(source, chosen, target)
        ranks, prints = (1, True) if mesh is None else (mesh.size(), mesh.get_local_rank() == 0)
        place = target if mesh is None else f"{ranks} {target.type} ranks"

        def run(label: str, skip: tuple[str, ...], stream: bool) -> Answer:
            with progress_bar(f"Loading {model} ({label}) on {place}", shown=prints) as report:
                loaded = load(
                    source,
                    "auto" if scheme is None and stored_format(source) else chosen,
                    device=target,
                    skip=skip,
                    cache=None if skip else cache,
                    mesh=mesh,
                    trust_remote_code=trust_remote_code,
                    progress=report,
                )
            if seed is not None:
                torch.manual_seed(seed)
            write = write_answer if stream else None
            return answer(loaded, tokenizer, inputs, max_new_tokens, sampling, write)[0]

        result = run(name, (), stream=prints and not as_json)
        if prints and not as_json:
            print()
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
