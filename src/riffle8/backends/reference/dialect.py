"""Changing FP8 codes between the OCP and the fnuz dialect, keeping their values."""

import torch
from torch import Tensor

from riffle8.backends.reference.codes import encode
from riffle8.blocks import Block, block_maximum, spread
from riffle8.formats import FORMATS, Format

_SIGN = 0x80


def to_dialect(codes: Tensor, scale: Tensor, block: Block, target: Format) -> tuple[Tensor, Tensor]:
    """The same values as codes and scales of `target`, which is the other dialect of `codes`."""
    ocp = FORMATS[codes.dtype].in_dialect(fnuz=False)
    first_special = 0x7C if ocp.has_infinity else 0x7F  # OCP's infinities and NaNs start here
    bits = codes.view(torch.uint8)
    is_special, is_sign_alone = (bits & 0x7F) >= first_special, bits == _SIGN
    if target.is_fnuz:
        bits = bits.masked_fill(is_sign_alone, 0).masked_fill_(is_special, target.nan_code)
        return bits.view(target.dtype), scale * 2

    bits = bits.masked_fill(is_sign_alone, target.nan_code)
    if codes.numel() == 0:
        return bits.view(target.dtype), scale / 2
    # The largest fnuz bytes mean infinity or NaN in OCP. Their blocks keep scale and value instead.
    overflows = block_maximum(is_special, block)
    encoded_anew = encode(codes.float(), target).view(torch.uint8)
    bits = torch.where(spread(overflows, codes.shape, block), encoded_anew, bits)
    return bits.view(target.dtype), torch.where(overflows, scale, scale / 2)
