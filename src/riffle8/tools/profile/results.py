"""What profiling one workload finds."""

import math
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Literal

import torch

from riffle8.formats import dtype_name
from riffle8.tools.profile.candidates import Candidate, Field
from riffle8.tools.profile.roofline import Cost, Roofline

# A kernel may be "wrong" or "unbuilt", and a peer may have "refused".
Status = Literal["ok", "wrong", "unbuilt", "refused"]


@dataclass(eq=False)
class Result:
    name: str
    cost: Cost
    candidate: Candidate | None = None  # None for a peer
    status: Status = "ok"
    reason: str | None = None
    microseconds: float = math.inf  # only what is "ok" is timed

    def ruled_out(self, status: Status, reason: str) -> "Result":
        self.status, self.reason = status, reason
        return self


@dataclass(frozen=True)
class Profile:
    field: Field
    roofline: Roofline
    kernels: list[Result]  # in the order of the field's candidates
    peers: list[Result]

    @property
    def best(self) -> Result | None:
        verified = (each for each in self.kernels if each.status == "ok")
        return min(verified, key=lambda each: each.microseconds, default=None)

    @property
    def untuned(self) -> Result | None:
        """What `linear` runs without a tuning cache: the first default that can be built."""
        built = (each for each in self.kernels if each.status != "unbuilt")
        return next((each for each in built if each.candidate and each.candidate.is_default), None)

    @property
    def untuned_over_best(self) -> float | None:
        untuned, best = self.untuned, self.best
        if untuned is None or best is None or untuned.status != "ok":
            return None
        return untuned.microseconds / best.microseconds

    @property
    def wrong(self) -> list[Result]:
        return [each for each in self.kernels if each.status == "wrong"]

    def as_dict(self) -> dict[str, Any]:
        """In JSON's types, as docs/profiling.md describes."""
        field, untuned, best = self.field, self.untuned, self.best
        ranked = sorted(self.kernels, key=lambda each: each.microseconds)
        return {
            **_plain(field.workload),
            "problem": str(field.product),
            "quantizer": field.quantizer and field.quantizer.kernel.name,
            "ideal_microseconds": self.roofline.microseconds(self.kernels[0].cost),
            "best": best and self.row(best),
            "untuned": untuned and self.row(untuned),
            "untuned_over_best": self.untuned_over_best,
            "kernels": [self.row(each) for each in ranked],
            "peers": [self.row(each) for each in self.peers],
            "declined": [{"name": name, "reason": reason} for name, reason in field.declined],
        }

    def row(self, result: Result) -> dict[str, Any]:
        row: dict[str, Any] = {"name": result.name}
        if result.candidate is not None:
            row |= {"config": _plain(result.candidate.config), "untuned": result is self.untuned}
        time, cost = result.microseconds, result.cost
        figures = {
            "microseconds": time,
            "tflops": cost.operations / time / 1e6,
            "gb_per_second": cost.bytes / time / 1e3,
            "roofline_share": self.roofline.microseconds(cost) / time,
        }
        row |= {"status": result.status, "reason": result.reason}
        return row | (figures if result.status == "ok" else dict.fromkeys(figures))


def label(row: dict[str, Any]) -> str:
    """What to call a row of `Profile.as_dict`: a kernel with its configuration, or a peer."""
    config = row.get("config")
    if isinstance(config, dict):
        config = " ".join(f"{name}={value}" for name, value in config.items())
    return " ".join(
        str(each) for each in (row["name"], config, row.get("untuned") and "(untuned)") if each
    )


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, (int, float, str)):
        return value
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, tuple):
        return [_plain(each) for each in value]
    if is_dataclass(value) and type(value).__str__ is object.__str__:
        return {each.name: _plain(getattr(value, each.name)) for each in fields(value)}
    return str(value)
