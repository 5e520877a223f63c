"""Which of an engine's layers riffle8 takes, and in what scheme."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from riffle8.checkpoints.errors import CheckpointError
from riffle8.checkpoints.formats import describe_fields
from riffle8.checkpoints.formats.description import Description
from riffle8.convert.default_scheme import default_scheme
from riffle8.convert.kept_layers import HEAD_NAMES, ROUTER_NAMES
from riffle8.convert.scheme import Scheme, resolve_scheme
from riffle8.formats import resolve_format
from riffle8.integrations.engines.settings import Settings

# Not every model of an engine says which projections it merges.
_USUAL_MERGES = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
}
_EXPERT_MATRICES = (("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2"))


@dataclass(frozen=True)
class Treatment:
    """is_stored: the checkpoint's codes are in `scheme`; otherwise its floats are put into it.

    widens: the codes become floats again once they are read.
    scale_name: what the checkpoint's format usually calls the weight's scale.
    """

    scheme: Scheme
    is_stored: bool
    widens: bool = False
    scale_name: str = "weight_scale"

    @property
    def code_dtype(self) -> torch.dtype:
        """As checkpoints usually store them."""
        return resolve_format(self.scheme.dtype, fnuz=False).dtype


@dataclass(frozen=True)
class Left:
    """A layer that the engine runs in floats."""

    reason: str


def describe(stored: dict[str, Any] | None) -> Description | None:
    try:
        return None if stored is None else describe_fields(stored)
    except (ValueError, TypeError) as error:
        raise CheckpointError(f"riffle8 cannot read this quantization_config: {error}") from error


class Policy:
    """stored: the checkpoint's `quantization_config`. default: in place of the device's scheme."""

    def __init__(
        self,
        settings: Settings,
        stored: dict[str, Any] | None,
        logger: logging.Logger,
        default: str | None = None,
    ) -> None:
        self._settings, self._description, self._logger = settings, describe(stored), logger
        self._said: set[str] = set()
        self._unused_globs = set(settings.skip)
        self._first_names: dict[str, str] = {}  # by their last part, to show what a glob can match
        self._scheme = settings.scheme or default
        if self.is_8_bit and settings.scheme is not None:
            self.warn(f"an 8-bit checkpoint keeps its own scheme, so {settings.scheme} is not used")

    @property
    def is_8_bit(self) -> bool:
        return self._description is not None

    def _skips(self, name: str) -> bool:
        globs = self._settings.globs_for(name)
        self._unused_globs -= globs
        return bool(globs)

    def warn_of_unused_globs(self) -> None:
        """Once the whole model is built."""
        for glob in sorted(self._unused_globs):
            self.warn(
                f"skip's {glob!r} matches no layer that could be in 8 bits on this rank; "
                f"those have names such as {', '.join(self._first_names.values())}"
            )

    def for_linear(
        self, name: str, merges: Mapping[str, Sequence[str]], *, needs_floats: bool = False
    ) -> Treatment | Left:
        """needs_floats: the engine computes with the weight itself, not through the layer."""
        owner, dot, last = name.rpartition(".")
        parts = [owner + dot + part for part in (_USUAL_MERGES | dict(merges)).get(last, [last])]
        skipped = {self._skips(name) or self._skips(part) for part in parts}
        if last in ROUTER_NAMES + HEAD_NAMES:
            return Left("routers and heads stay in floats")
        if len(skipped) > 1:
            raise ValueError(f"riffle8's skip names only part of {name}, which is one product")
        in_floats = needs_floats or skipped == {True}
        if in_floats and not self.is_8_bit:
            return Left("it is skipped")
        return self._treatment(name, [(part, name) for part in parts], widens=in_floats)

    def for_experts(self, name: str, obstacle: str | None) -> Treatment | Left:
        """obstacle: what these experts have or do that riffle8's do not."""
        if self._skips(name):
            return Left("it is skipped, and experts cannot be widened")
        if obstacle is not None:
            self.warn(f"experts are left to the engine, in floats, because {obstacle}")
            return Left(obstacle)
        widened = {} if self._description is None else self._description.widened
        if scheme := widened.get(f"{name}.down_proj"):  # `r8.save` has written its codes as floats
            return Treatment(scheme, is_stored=False)
        return self._treatment(
            name, [[f"{name}.0.{each}" for each in names] for names in _EXPERT_MATRICES]
        )

    def _treatment(
        self, name: str, parts: Sequence[Sequence[str]], *, widens: bool = False
    ) -> Treatment | Left:
        """parts: the names that each of the layer's matrices may go by."""
        self._first_names.setdefault(name.rpartition(".")[2], name)
        if self._description is None:
            device = torch.get_default_device()  # engines build a model under its device
            scheme = resolve_scheme(self._scheme or default_scheme(device), device)
            return Treatment(scheme, is_stored=False)
        found = {self._description.scheme_of(names) for names in parts}
        if len(found) > 1:
            raise CheckpointError(f"the parts of {name} differ in scheme, but are one product")
        if (stored := found.pop()) is None:
            return Left("the checkpoint gives it no scheme")
        says_inv = self._description.format == "fp8" and isinstance(stored.block, tuple)
        return Treatment(stored, True, widens, "weight_scale_inv" if says_inv else "weight_scale")

    def tell(self, message: str, level: int = logging.INFO) -> None:
        """Logs it once, however many layers it concerns."""
        if message not in self._said:
            self._said.add(message)
            self._logger.log(level, "riffle8: %s", message)

    def warn(self, message: str) -> None:
        self.tell(message, logging.WARNING)
