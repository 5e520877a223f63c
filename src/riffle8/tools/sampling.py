"""How the commands choose each token."""

import math
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Sampling:
    """A field that is None stays as the model's own generation settings have it."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None

    def __post_init__(self) -> None:
        for name, value in self._given().items():
            if not math.isfinite(value):
                raise ValueError(f"--{name.replace('_', '-')} must be finite, got {value}")
        if self.repetition_penalty is not None and self.repetition_penalty <= 0:
            raise ValueError(f"--repetition-penalty must be above 0, got {self.repetition_penalty}")
        if self.temperature == 0 and (self.top_p, self.top_k, self.min_p) != (None, None, None):
            raise ValueError(
                "--temperature 0 takes the likeliest token, so --top-p, --top-k and --min-p "
                "would do nothing"
            )

    def options(self) -> dict[str, Any]:
        """For `generate`."""
        given = self._given()
        if self.temperature == 0:
            del given["temperature"]
            return given | {"do_sample": False}
        return given | ({"do_sample": True} if given.keys() - {"repetition_penalty"} else {})

    def _given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}
