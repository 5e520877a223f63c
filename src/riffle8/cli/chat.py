"""`riffle8 chat`."""

import contextlib
import json
import sys
from collections.abc import Iterator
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
    ModelArgument,
    RevisionOption,
    TrustOption,
    printable,
    progress_bar,
    quiet_transformers,
    scheme_label,
    stored_format,
)
from riffle8.convert.default_scheme import default_scheme
from riffle8.convert.scheme import resolve_scheme
from riffle8.hardware import resolve_device
from riffle8.integrations.load import load
from riffle8.models.cache_setting import check_cache
from riffle8.tools.answer import check_chats, encode_chat, read_text_model
from riffle8.tools.conversation import Conversation
from riffle8.tools.sampling import Sampling


def chat(
    model: ModelArgument,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    scheme: SchemeOption = None,
    cache: CacheOption = None,
    max_new_tokens: MaxNewTokensOption = 1024,
    temperature: TemperatureOption = None,
    top_p: TopPOption = None,
    top_k: TopKOption = None,
    min_p: MinPOption = None,
    repetition_penalty: PenaltyOption = None,
    seed: SeedOption = None,
    revision: RevisionOption = None,
    device: DeviceOption = None,
    trust_remote_code: TrustOption = False,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print each answer as one line of JSON.")
    ] = False,
) -> None:
    """Talk with a model, a line at a time.

    /clear forgets the conversation, and /exit or Ctrl-D ends it. Ctrl-C stops an answer.
    """
    source, target = Source.of(model, revision=revision), resolve_device(device)
    sampling = Sampling(temperature, top_p, top_k, min_p, repetition_penalty)
    name = default_scheme(target) if scheme is None else scheme
    resolve_scheme(name, target)
    check_cache(cache)
    quiet_transformers()
    config, tokenizer = read_text_model(source, trust_remote_code)
    check_chats(tokenizer, source)
    if system is not None:  # a template may refuse one, which is better known before loading
        roles = {"system": system, "user": "Hello"}
        encode_chat(tokenizer, config, [{"role": a, "content": b} for a, b in roles.items()])
    label = scheme_label(source, name, target)
    with progress_bar(f"Loading {model} ({label}) on {target}") as report:
        loaded = load(
            source,
            "auto" if scheme is None and stored_format(source) else name,
            device=target,
            cache=cache,
            trust_remote_code=trust_remote_code,
            progress=report,
        )
    if seed is not None:
        torch.manual_seed(seed)

    conversation, has_failed = Conversation(loaded, tokenizer, system), False
    for line in _lines():
        if line == "/exit":
            break
        if line == "/clear":
            conversation.clear()
            continue
        try:
            write = None if as_json else write_answer
            result = conversation.say(line, max_new_tokens, sampling, write)
        except KeyboardInterrupt:
            _note("stopped; this turn is left out of the conversation", start="\n")
        except (ValueError, torch.OutOfMemoryError) as error:
            _note(f"{error}; this turn is left out, and /clear starts anew")
            has_failed = True
        else:
            print(json.dumps(asdict(result)) if as_json else "", flush=True)
    if has_failed and not sys.stdin.isatty():
        raise typer.Exit(1)


def _lines() -> Iterator[str]:
    is_typed = sys.stdin.isatty() and sys.stdout.isatty()
    if is_typed:
        with contextlib.suppress(ImportError):  # Windows has none
            import readline  # noqa: F401  (gives `input` its editing keys and history)
        print("/clear starts anew. /exit or Ctrl-D ends.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            if line := input("\n> " if is_typed else "").rstrip():
                yield line


def _note(message: str, start: str = "") -> None:
    print(f"{start}riffle8: {printable(message)}", file=sys.stderr)
