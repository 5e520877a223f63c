"""Verifying an encoder's row against the installed transformers, on a twin of one layer."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from riffle8.compat.transformers_internals import attention_implementation
from riffle8.models.call import NotFusableError, first_result, parameter_names
from riffle8.models.encoder import Encoder
from riffle8.models.encoder_families import EncoderFamily
from riffle8.models.encoder_layer import read_layer
from riffle8.models.twins import Twins, code_of_module, difference, kind_of, verdict_for

_TOKENS = 7
_verdicts: dict[Hashable, bool | str] = {}


def verify_layer(layer: nn.Module, family: EncoderFamily, config: Any) -> bool:
    """Whether the layer returns a tuple."""
    key = family, attention_implementation(config), kind_of(layer), code_of_module(layer)
    return verdict_for(_verdicts, key, lambda: _try(layer, family, config))


@torch.no_grad()
def _try(layer: Any, family: EncoderFamily, config: Any) -> bool | str:
    try:
        twins, names = Twins(config), parameter_names(layer.__class__)
        twin, x = twins.of(layer), twins.random(2, _TOKENS, config.hidden_size)
        biases = {
            name: twins.random(2, 1, _TOKENS, _TOKENS)
            for name in ("attention_mask", "position_bias")
            if name in names
        }
        expected = twin(x, **biases)
        sublayers = read_layer(twin, family, x, set())
        encoder = Encoder([], sublayers, x.dtype, implies_causal_mask=False, returns_tuple=False)
        actual = encoder.run(x, sum(biases.values()) if biases else None, False)  # type: ignore[arg-type]
    except NotFusableError as reason:
        return str(reason)
    except Exception as error:  # whatever it is, the model itself may well run
        return f"it could not be tried: {type(error).__name__}: {error}"
    return difference(actual, first_result(expected)) or isinstance(expected, tuple)
