"""Which function executes each opcode, and which modifiers it understands."""

from collections.abc import Callable
from typing import NamedTuple

_ENCODING_MODIFIERS = {
    "": (),
    "sdwa": ("src0_sel", "src1_sel", "dst_sel", "dst_unused"),
    "dpp": (
        *("quad_perm", "row_shl", "row_shr", "row_ror", "row_bcast", "wave_shl"),
        *("row_mirror", "row_half_mirror", "row_mask", "bank_mask", "bound_ctrl"),
    ),
}


class Model(NamedTuple):
    execute: Callable  # (waves, instruction, *operands); a branch may return waves that diverged
    modifiers: tuple


MODELS = {}


def models(*opcodes, modifiers=(), encodings=()):
    def register(execute):
        for opcode in opcodes:
            for encoding in ("", *encodings):
                MODELS[opcode, encoding] = Model(execute, modifiers + _ENCODING_MODIFIERS[encoding])
        return execute

    return register
