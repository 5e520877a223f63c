"""The error for a bad checkpoint, and how messages name tensors."""

from collections.abc import Sequence


class CheckpointError(ValueError):
    """A checkpoint is missing, damaged or of a kind that cannot be read."""


def first_names(names: Sequence[str], shown: int = 1) -> str:
    others = f" and {len(names) - shown} more" if len(names) > shown else ""
    return ", ".join(names[:shown]) + others
