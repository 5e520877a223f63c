"""One reading of a checkpoint, into the empty model that `from_pretrained` has built."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from riffle8.checkpoints.contents import Contents
from riffle8.checkpoints.errors import CheckpointError
from riffle8.checkpoints.files import Progress
from riffle8.checkpoints.fill import Filler
from riffle8.checkpoints.matching import Match, check_none_is_needed, match_tensors
from riffle8.checkpoints.placement import Placement
from riffle8.checkpoints.source import Source
from riffle8.compat.modules import own_buffers
from riffle8.compat.transformers_internals import set_source_conversions, source_conversions
from riffle8.compat.transformers_loading import (
    apply_dtype_plan,
    empty_report,
    forget_broken_ties,
    mark_as_loaded,
    tie_skeleton,
)
from riffle8.convert.expert_weights import holds_experts, stack_forms, why_not_convertible
from riffle8.convert.kept_layers import kept_layers
from riffle8.convert.linear_layers import is_convertible
from riffle8.convert.linear_weights import skipped_modules, untie_heads
from riffle8.convert.origin import remember_origin
from riffle8.convert.scheme import Scheme
from riffle8.offloading import allow_disk_offloading
from riffle8.ops.ranks import Ranks
from riffle8.parallel.sharding import plan_sharding


@dataclass(frozen=True)
class Request:
    """What to read, and how.

    contents: None for weights that only transformers reads, such as pickled ones.
    scheme_on: gives the scheme for float weights, once the main device is known.
    strict: refuse a missing or misshapen tensor, where transformers would initialize it.
    device: takes the place of a `device_map`.
    source, skeleton: from a caller that has found the files and built the model once itself.
    """

    contents: Contents | None
    scheme_on: Callable[[torch.device], Scheme]
    skip: tuple[str, ...]
    progress: Progress
    strict: bool = False
    device: torch.device | None = None
    ranks: Ranks | None = None
    source: Source | None = None
    skeleton: Any = None


class Reading:
    """riffle8 reads each tensor that has one place in the model, and transformers the others."""

    def __init__(self, model: Any, request: Request) -> None:
        self._model, self._request = model, request
        if request.source is not None:
            _give_name(model, request.source.name)
        tie_skeleton(model)
        self._skipped = skipped_modules(model, request.skip)
        self.match = Match()
        if request.contents is not None:
            self.match = match_tensors(model, request.contents, strict=request.strict)
            request.contents.note_what_is_not_applied(adapter=request.strict)
            forget_broken_ties(model)

    @cached_property
    def names_in_8_bits(self) -> set[str]:
        """Of the weights that will be, for a `device_map` that is computed from their sizes."""
        match, names = self.match, set()
        if match.is_8_bit:
            names = {*(f"{name}.weight" for name in match.layers), *match.code_stacks}
            names |= match.widened.keys()
        else:
            kept = kept_layers(self._model)
            for name, module in self._model.named_modules():
                if module not in kept and is_convertible(module):
                    names.add(f"{name}.weight")
                elif holds_experts(module) and not why_not_convertible(module):
                    names.update(f"{name}.{stack}" for stack in stack_forms(module))
        return {name for name in names if self._owner(name) not in self._skipped}

    def read(self, model: Any, load_config: Any, load_floats: Callable[..., Any]) -> Any:
        allow_disk_offloading()
        device = self._request.device
        self._placement = Placement(
            model,
            {"": device} if device else load_config.device_map or {"": "cpu"},
            load_config.disk_offload_folder,
            load_config.offload_buffers,
        )
        contents = self._request.contents
        if contents is None:
            self._report = load_floats()
        else:
            apply_dtype_plan(model, load_config)
            self._report = self._leave_to_transformers(contents, load_floats)
            self._claim()
            if self._request.strict:
                self._check_report(contents)
        return self._report, self._placement.disk_index

    def finish(self, model: Any, load_config: Any) -> None:
        request = self._request
        if request.skeleton is not None:
            _take_computed_buffers(model, request.skeleton)
        # A layer that was initialized anew is there to be trained.
        skipped = self._skipped | {
            self._owner(name)
            for name in self._report.missing_and_mismatched()
            if not request.strict and not name.endswith(".bias")
        }
        sharding = None if request.ranks is None else plan_sharding(model, request.ranks)
        scheme = request.scheme_on(self._placement.main)
        Filler(model, self.match, scheme, skipped, self._placement, sharding).fill(request.progress)
        untie_heads(model)
        forget_broken_ties(model)
        if sharding is not None:
            sharding.connect(model)
        source = request.source
        remember_origin(model, source.options if source else load_config.download_kwargs)

    def _leave_to_transformers(self, contents: Contents, load_floats: Callable[..., Any]) -> Any:
        match, model = self.match, self._model
        tied = {name: match.tensors[name] for name in match.tied_on_disk}
        self.match = replace(match, tensors=dict(match.tensors.items() - tied.items()))
        left = [*match.derived, *match.misshapen, *tied.values()]
        if not self._request.strict:  # it reports these, unless a key_mapping gives them a place
            left += (contents.others[name] for name in match.unused)
        if not left:
            return empty_report(model)
        conversions = source_conversions(model)  # it would keep only those that it has used
        report = load_floats({each.name: each.mapped() for each in left})
        set_source_conversions(model, conversions)
        return report

    def _claim(self) -> None:
        """What riffle8 will read is not missing, and stays empty until `finish`."""
        match, state = self.match, self._model.state_dict(keep_vars=True)
        names = (*match.tensors, *match.stacks, *(f"{name}.weight" for name in match.layers))
        claimed = {id(state[name]): state[name] for name in names}
        mark_as_loaded(claimed.values())
        aliases = {name for name, tensor in state.items() if id(tensor) in claimed}
        self._report.missing_keys -= aliases - self._model.all_tied_weights_keys.keys()

    def _check_report(self, contents: Contents) -> None:
        report, ties = self._report, self._model.all_tied_weights_keys
        for name, found, expected in sorted(report.mismatched_keys):
            raise CheckpointError(
                f"{name} in {contents.folder} has shape {tuple(found)}, not {tuple(expected)}"
            )
        for name in sorted(report.conversion_errors):
            raise CheckpointError(
                f"{contents.folder} does not fit its model: the parts of {name} are missing or "
                "misshapen"
            )
        absent = report.missing_keys - ties.keys() - set(ties.values())
        check_none_is_needed(sorted(absent), self._model, contents)

    def _owner(self, name: str) -> nn.Module:
        return self._model.get_submodule(name.rpartition(".")[0])


def _give_name(model: Any, name: str) -> None:
    for module in model.modules():
        if getattr(module, "config", None) is model.config and hasattr(module, "name_or_path"):
            module.name_or_path = name
    model.config.name_or_path = name


def _take_computed_buffers(model: nn.Module, skeleton: nn.Module) -> None:
    """transformers leaves them empty, unless the model's code says how to compute them again."""
    stored = skeleton.state_dict().keys()
    for name, buffer in skeleton.named_buffers(remove_duplicate=False):
        if name not in stored and not buffer.is_meta:
            owner, _, own = name.rpartition(".")
            own_buffers(model.get_submodule(owner))[own] = buffer
