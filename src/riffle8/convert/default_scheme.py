"""The scheme of `Riffle8Config`, `riffle8 chat` and `riffle8 serve`, where none is named."""

import torch

from riffle8.convert.scheme import default_scheme_name


def default_scheme(device: torch.device) -> str:
    return default_scheme_name(device)
