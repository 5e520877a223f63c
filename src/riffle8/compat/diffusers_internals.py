"""What riffle8 needs of diffusers, and diffusers has no public name for."""

from typing import Any


def register_quantizer(method: str, config_class: type, quantizer_class: type) -> None:
    """Unless diffusers has one for that method."""
    from diffusers.quantizers import auto

    auto.AUTO_QUANTIZATION_CONFIG_MAPPING.setdefault(method, config_class)
    auto.AUTO_QUANTIZER_MAPPING.setdefault(method, quantizer_class)


def remove_config_field(model: Any, name: str) -> None:
    """The configuration is frozen, and `register_to_config` can only add to it."""
    fields = {key: value for key, value in model.config.items() if key != name}
    model._internal_dict = type(model.config)(fields)


def float32_module_parts(model: Any) -> set[str]:
    """A module stays in float32 if one of these is a part of its dotted name."""
    names = model._keep_in_fp32_modules or ()
    return {names} if isinstance(names, str) else set(names)
