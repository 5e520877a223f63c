"""`riffle8 serve`."""

from typing import Annotated

import typer

from riffle8.checkpoints.adapters import find_model
from riffle8.checkpoints.contents import read_contents
from riffle8.checkpoints.source import Source
from riffle8.cli.answering import SchemeOption
from riffle8.cli.console import DeviceOption, ModelArgument, RevisionOption, SkipOption, TrustOption
from riffle8.hardware import resolve_device
from riffle8.tools.answer import read_text_model


def serve(
    model: ModelArgument,
    host: Annotated[
        str, typer.Option(help="The address to listen on. The server asks for no password.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    scheme: SchemeOption = None,
    skip: SkipOption = None,
    cache_tokens: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Tokens that all requests together may hold. By default what fits on a GPU, and "
            "32768 on a CPU.",
        ),
    ] = None,
    revision: RevisionOption = None,
    device: DeviceOption = None,
    trust_remote_code: TrustOption = False,
) -> None:
    """Serve a model over OpenAI's API, with transformers' server and continuous batching."""
    from riffle8.integrations.server import check_installed, run_server
    from riffle8.integrations.transformers import Riffle8Config

    if not host.strip():  # to a socket, that would mean every address
        raise ValueError("--host is empty; pass 127.0.0.1, or 0.0.0.0 to listen on every address")
    source, target = Source.of(model, revision=revision), resolve_device(device)
    config = Riffle8Config(scheme, skip=skip or ())
    check_installed()
    # The server loads in another process, whose errors would come with long tracebacks.
    read_text_model(source, trust_remote_code)
    _, folder, adapter = find_model(source)
    if adapter is not None:
        raise ValueError(f"{model} is an adapter; merge it into its base model, and serve that")
    read_contents(folder)
    run_server(source, config, target, host, port, cache_tokens, trust_remote_code)
