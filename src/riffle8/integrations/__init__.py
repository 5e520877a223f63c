"""riffle8 behind the doors of other libraries. Each library is imported only when it is needed."""

import importlib.util


def enable() -> None:
    """From here on, `from_pretrained` runs 8-bit checkpoints on riffle8.

    Float checkpoints, and formats that riffle8 does not read, load as they did before.
    """
    from riffle8.integrations.config import register_with_diffusers
    from riffle8.integrations.transformers import claim_8_bit_checkpoints

    claim_8_bit_checkpoints()
    if importlib.util.find_spec("diffusers") is not None:
        register_with_diffusers()
