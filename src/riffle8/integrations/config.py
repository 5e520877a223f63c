"""The `quantization_config` that transformers and diffusers take."""

import enum
import sys
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import torch
from transformers.utils.quantization_config import QuantizationConfigMixin

from riffle8.convert.default_scheme import default_scheme
from riffle8.convert.scheme import Scheme, resolve_scheme
from riffle8.formats import dtype_name
from riffle8.models.cache_setting import check_cache
from riffle8.ops.input_rule import InputRule


class Method(enum.StrEnum):  # diffusers reads `.value`
    RIFFLE8 = "riffle8"


class Riffle8Config(QuantizationConfigMixin):
    """Has `from_pretrained` quantize each weight as it is read.

    scheme: a `Scheme` or the name of one; by default the best for the device. An 8-bit checkpoint
        keeps its own.
    skip, fuse, cache: as in `quantize_model`.
    """

    __module__ = "riffle8"  # so that unpickling one registers the quantizer, as naming it does

    def __init__(
        self,
        scheme: Scheme | str | None = None,
        *,
        skip: Iterable[str] = (),
        fuse: bool = True,
        cache: str | None = None,
    ) -> None:
        if scheme is not None and resolve_scheme(scheme, torch.device("cpu")).needs_calibration:
            raise ValueError(
                "a static scheme needs sample inputs; use riffle8 convert --calibration, or "
                "r8.quantize_model(model, scheme, calibration=...)"
            )
        check_cache(cache, fuse)
        self.scheme, self.fuse, self.cache = scheme, fuse, cache
        self.skip = (skip,) if isinstance(skip, str) else tuple(skip)
        for pattern in self.skip:
            if not isinstance(pattern, str):
                raise TypeError(f"skip must hold glob patterns of module names, got {pattern!r}")

        _meet_diffusers()

    @property
    def quant_method(self) -> Method:
        _meet_diffusers()  # it asks for this just before it looks for the quantizer
        return Method.RIFFLE8

    def scheme_on(self, device: torch.device) -> Scheme:
        return resolve_scheme(self.scheme or default_scheme(device), device)

    def to_dict(self) -> dict[str, Any]:
        scheme: Any = self.scheme
        if isinstance(self.scheme, Scheme):
            scheme = asdict(self.scheme)
            if isinstance(self.scheme.dtype, torch.dtype):
                scheme["dtype"] = dtype_name(self.scheme.dtype)
        fields = vars(self) | {"scheme": scheme, "skip": list(self.skip)}
        return {"quant_method": self.quant_method.value, **fields}

    @classmethod
    def from_dict(
        cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any
    ) -> Any:
        fields = {name: value for name, value in config_dict.items() if name != "quant_method"}
        if isinstance(fields.get("scheme"), dict):
            scheme = dict(fields["scheme"])
            if isinstance(scheme.get("inputs"), dict):
                scheme["inputs"] = InputRule(**scheme["inputs"])
            fields["scheme"] = Scheme(**scheme)
        return super().from_dict(fields, return_unused_kwargs, **kwargs)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Riffle8Config) and vars(self) == vars(other)


def register_with_diffusers() -> None:
    from riffle8.integrations.diffusers import register

    register(Method.RIFFLE8.value, Riffle8Config)


def _meet_diffusers() -> None:
    """Only a program that uses diffusers should depend on whether that imports."""
    if "diffusers" in sys.modules:
        register_with_diffusers()
