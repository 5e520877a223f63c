"""transformers' own server, with its model loaded through riffle8."""

import socket

import torch
from transformers.utils.import_utils import is_serve_available

from riffle8.blocks import ceil_div
from riffle8.checkpoints.source import Source
from riffle8.integrations.transformers import Riffle8Config

_CPU_CACHE_TOKENS = 32768  # left to itself, the server takes most of the machine's memory
_CPU_BATCH_TOKENS = 256  # a longer piece of a prompt would hold up the others' answers for seconds


def check_installed() -> None:
    if not is_serve_available():
        raise ValueError("the server's packages are missing; install riffle8[serve]")


def run_server(
    source: Source,
    config: Riffle8Config,
    device: torch.device,
    host: str,
    port: int,
    cache_tokens: int | None,
    trust_remote_code: bool,
) -> None:
    """Returns when the server has been told to stop."""
    from riffle8.compat.transformers_server import PAGE_TOKENS, serve_quantized

    _check_can_listen(host, port)
    on_cpu = device.type == "cpu"
    tokens = cache_tokens or (_CPU_CACHE_TOKENS if on_cpu else None)
    serve_quantized(
        config,
        force_model=f"{source.name}@{source.revision}" if source.revision else source.name,
        continuous_batching=True,
        device=str(device),
        trust_remote_code=trust_remote_code,
        cb_num_blocks=tokens and ceil_div(tokens, PAGE_TOKENS),
        cb_max_batch_tokens=_CPU_BATCH_TOKENS if on_cpu else None,
        host=host,
        port=port,
    )


def _check_can_listen(host: str, port: int) -> None:
    """The server would find out only after loading the model."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise OSError(f"cannot listen on {host}, port {port}: {error.strerror}") from error
