"""Finding the layers of a model that can be converted, and converting one."""

import fnmatch
import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from riffle8.compat.modules import own_parameters
from riffle8.convert.float_weights import warn_of_float_weights
from riffle8.convert.kept_layers import kept_layers, output_heads
from riffle8.convert.linear_layers import is_conv1d, is_convertible
from riffle8.host_memory import release_freed_memory
from riffle8.nn.linear import Linear, TransposedLinear, as_parameter, converted_class_of
from riffle8.tensor import PackedTensor


@dataclass(frozen=True)
class WeightGroup:
    """The layers that hold one and the same weight."""

    name: str  # of the first
    layers: tuple[nn.Module, ...]

    @property
    def weight(self) -> Tensor:
        return self.layers[0].get_parameter("weight")

    def as_matrix(self, weight: Tensor) -> Tensor:
        """A tensor in the shape of these layers' weight as `[N, K]`, or the other way round."""
        return weight.t() if is_conv1d(self.layers[0]) else weight

    def install(self, packed: PackedTensor) -> None:
        """Give the layers `packed`, which is `[N, K]`.

        Each stays the same object, so that its hooks and every reference to it stay valid.
        """
        parameter = as_parameter(self.as_matrix(packed))
        for layer in self.layers:
            own_class: Any = type(layer)
            layer.__class__ = (
                TransposedLinear if is_conv1d(layer) else converted_class_of(own_class)
            )
            vars(layer).update(out_features=packed.shape[0], in_features=packed.shape[1])
            layer.register_parameter("weight", parameter)
        release_freed_memory()

    def install_floats(self, matrix: Tensor) -> None:
        """Give the layers, which stay as they are, the plain weight `matrix` `[N, K]`."""
        parameter = nn.Parameter(self.as_matrix(matrix).contiguous())
        for layer in self.layers:
            layer.register_parameter("weight", parameter)
        release_freed_memory()


def find_weights(
    model: nn.Module, skipped: Iterable[nn.Module], *, head: bool
) -> list[WeightGroup]:
    """The weights to convert. One that is tied to anything that stays in 16 bits stays too.

    Warns of what is left in floats unasked, if that is much.
    """
    names, heads = _names(model), output_heads(model)
    kept = {*skipped, *kept_layers(model, head=head)}

    holders: dict[int, list[nn.Module]] = defaultdict(list)
    pinned = set()
    for module in names:
        converts = module not in kept and is_convertible(module)
        for parameter_name, parameter in module.named_parameters(recurse=False):
            if converts and parameter_name == "weight":
                holders[id(parameter)].append(module)
            else:
                pinned.add(id(parameter))

    groups = []
    for key, layers in holders.items():
        if key in pinned or len({is_conv1d(layer) for layer in layers}) > 1:
            layers = [layer for layer in layers if layer in heads]  # asked for, so untied
        if layers:
            groups.append(WeightGroup(names[layers[0]][0], tuple(layers)))
    warn_of_float_weights(model, kept.union(*(group.layers for group in groups)))
    return groups


def first_input(args: tuple, kwargs: dict) -> Tensor:
    """A layer's input, from what a hook is given."""
    return args[0] if args else next(iter(kwargs.values()))


def untie_heads(model: nn.Module) -> None:
    """Keep transformers from tying a converted head to the embedding again."""
    if any(isinstance(head, Linear) for head in output_heads(model)):
        untie_embeddings(model)


def untie_embeddings(model: nn.Module) -> None:
    for module in model.modules():
        config = getattr(module, "config", None)
        if config is not None and getattr(config, "tie_word_embeddings", False):
            config.tie_word_embeddings = False


def _names(model: nn.Module) -> dict[nn.Module, list[str]]:
    names: dict[nn.Module, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names[module].append(name)
    return names


def skipped_modules(model: nn.Module, skip: Iterable[str]) -> set[nn.Module]:
    names = _names(model)
    for module, aliases in names.items():  # experts' projections are parameters, not modules
        stacks = [key for key in own_parameters(module) if key.endswith("_proj")]
        aliases += [f"{alias}.{key}" for alias in aliases for key in stacks]
    skipped: set[nn.Module] = set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not isinstance(pattern, str):
            raise TypeError(f"skip must hold glob patterns of module names, got {pattern!r}")
        matches = [
            module
            for module, aliases in names.items()
            if any(fnmatch.fnmatchcase(name, pattern) for name in aliases)
        ]
        if not matches:
            warnings.warn(
                f"skip pattern {pattern!r} matches no module; a pattern covers the whole name, "
                f"as '*.{pattern}' would",
                stacklevel=3,
            )
        skipped.update(inner for module in matches for inner in module.modules())
    return skipped
