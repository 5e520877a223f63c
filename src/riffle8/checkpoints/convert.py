"""Converting a checkpoint on disk, one tensor at a time."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch

from riffle8.checkpoints.companions import copy_companions
from riffle8.checkpoints.contents import Contents, read_contents
from riffle8.checkpoints.diffusion_models import build_skeleton, left_in_floats, match_by_name
from riffle8.checkpoints.errors import first_names
from riffle8.checkpoints.expert_matching import stored_names
from riffle8.checkpoints.expert_writing import (
    note_expert_codes,
    write_experts,
    write_float_matrices,
)
from riffle8.checkpoints.files import (
    CONFIG,
    GENERATION_CONFIG,
    Progress,
    StoredTensor,
    files_kept_open,
    find_folder,
    folder_if_here,
    is_diffusers_config,
    read_json,
    write_json,
)
from riffle8.checkpoints.matching import Match, match_tensors
from riffle8.checkpoints.shards import DEFAULT_SHARD_BYTES
from riffle8.checkpoints.skeleton import model_dtype, read_skeleton
from riffle8.checkpoints.source import Place, Source
from riffle8.checkpoints.stacks import CodeStack, FloatStack
from riffle8.checkpoints.staging import check_target, staged_folder
from riffle8.checkpoints.stored_layer import LayerSource, StoredLayer
from riffle8.checkpoints.writer import CheckpointWriter
from riffle8.convert.expert_weights import find_experts, is_llama4, pack_stack, stack_forms
from riffle8.convert.kept_layers import is_diffusers_model
from riffle8.convert.linear_layers import is_conv1d
from riffle8.convert.linear_weights import find_weights, skipped_modules
from riffle8.convert.scheme import SCHEMES, Scheme
from riffle8.convert.small_changes import warn_of_unknown_changes
from riffle8.functional import quantize
from riffle8.tensor import PackedTensor

DEFAULT_SCHEME = "fp8"  # whatever the machine, since the checkpoint is for others too

_CPU = torch.device("cpu")

_Step = Callable[[CheckpointWriter], object]


def check_paths(source: Source, target: str | os.PathLike[str], *, overwrite: bool) -> None:
    check_target(target, overwrite=overwrite, source=folder_if_here(source))


def convert(
    source: Place,
    target: str | os.PathLike[str],
    scheme: Scheme | None = None,
    *,
    skip: Iterable[str] = (),
    device: torch.device = _CPU,
    overwrite: bool = False,
    compact: bool = False,
    shard_bytes: int = DEFAULT_SHARD_BYTES,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
) -> None:
    """Write `source` as an 8-bit compressed-tensors checkpoint. 8-bit layers keep their codes."""
    if scheme is not None and (scheme.needs_calibration or scheme.head):
        raise ValueError("a static scheme, or one with head=True, needs the model in memory")
    source = Source.of(source)
    check_paths(source, target, overwrite=overwrite)
    contents = read_contents(find_folder(source))
    fields = read_json(contents.folder / CONFIG)
    if is_diffusers_config(fields):
        model, dtype = build_skeleton(contents), model_dtype(None, contents.others.values())
        match = match_by_name(model, contents)
    else:
        model = read_skeleton(contents, source, None, trust_remote_code)
        match, dtype = match_tensors(model, contents), model.config.dtype
        fields["model_type"] = model.config.model_type
    contents.note_what_is_not_applied()
    if match.is_8_bit and (scheme is not None or skip):
        warnings.warn(f"{source} is already 8-bit, so every layer keeps its scheme", stacklevel=2)
    plan = _Plan(model, contents, match, scheme or SCHEMES[DEFAULT_SCHEME], dtype, device, compact)
    steps = plan.steps_with_codes(skip)
    if not steps:
        raise ValueError(f"{source} has no linear layer left to convert")
    steps += plan.remaining_steps()

    with staged_folder(target, overwrite=overwrite, source=contents.folder) as folder:
        copy_companions(source, folder)  # first, as the hub may fail
        if (contents.folder / GENERATION_CONFIG).is_file():  # in UTF-8, whatever it was in
            write_json(folder / GENERATION_CONFIG, read_json(contents.folder / GENERATION_CONFIG))
        writer = CheckpointWriter(folder, shard_bytes)
        with files_kept_open():
            for done, step in enumerate(steps, 1):
                step(writer)
                if progress is not None:
                    progress(done, len(steps))
        writer.finish(fields, model)


class _Plan:
    """Gives each stored tensor to exactly one step."""

    def __init__(
        self,
        model: Any,
        contents: Contents,
        match: Match,
        scheme: Scheme,
        dtype: torch.dtype,
        device: torch.device,
        compact: bool,
    ) -> None:
        self._model, self._contents, self._match = model, contents, match
        self._scheme, self._device, self._compact = scheme, device, compact
        self._dtype = dtype
        self._taken: set[str] = set()
        self._rearranged: list[str] = []

    def steps_with_codes(self, skip: Iterable[str]) -> list[_Step]:
        model, match = self._model, self._match
        steps = list(self._stored_layer_steps())
        if match.is_8_bit:
            stacks = (*match.code_stacks, *match.widened)
            experts = sorted({name.rpartition(".")[0] for name in stacks})
        else:
            warn_of_unknown_changes(model)
            skipped = (left_in_floats if is_diffusers_model(model) else skipped_modules)(
                model, skip
            )
            steps += self._linear_steps(skipped)
            experts = list(find_experts(model, skipped))
        for name in experts:
            steps += self._expert_steps(name)
        if self._rearranged:
            warnings.warn(
                f"{first_names(self._rearranged)} stay in 16 bits, as transformers rearranges "
                "them when it loads; r8.load and r8.save convert them",
                stacklevel=3,
            )
        return steps

    def remaining_steps(self) -> Iterator[_Step]:
        """Also for what the model passes over, such as layers that a server speculates with."""
        for name, stack in self._match.stacks.items():
            module = self._model.get_submodule(name.rpartition(".")[0])
            if (
                is_llama4(module)
                and isinstance(stack, FloatStack)
                and self._take(stored_names(stack))
            ):
                yield partial(self._write_float_matrices, name, stack)
        for layer in self._contents.layers.values():
            if layer.codes.name not in self._taken:
                yield self._copy_spare_layer(layer)
        for stored in self._contents.others.values():
            if stored.name not in self._taken:
                yield partial(_copy_tensors, [stored])

    def _take(self, names: set[str]) -> bool:
        is_new = self._taken.isdisjoint(names)
        self._taken |= names
        return is_new

    def _stored_layer_steps(self) -> Iterator[_Step]:
        for name, layer in self._match.layers.items():
            for source in [layer] if isinstance(layer, LayerSource) else layer.sources:
                if source.stored.codes.name in self._taken:
                    yield partial(CheckpointWriter.add_alias, name=source.stored.name, alias=name)
                else:
                    yield self._copy_layer(name, source)

    def _linear_steps(self, skipped: set[torch.nn.Module]) -> Iterator[_Step]:
        name_of = {module: name for name, module in self._model.named_modules()}
        for group in find_weights(self._model, skipped, head=False):
            names = (name_of[layer] for layer in group.layers)
            # Scales go by their module's name, which a bare parameter on disk does not give.
            found = {
                name: stored
                for name in names
                if (stored := self._match.tensors.get(f"{name}.weight"))
                and stored.name.endswith(".weight")
            }
            for name, stored in found.items():
                yield self._quantize(stored, name, transposed=is_conv1d(group.layers[0]))
            self._rearranged += [] if found else [group.name]

    def _expert_steps(self, name: str) -> Iterator[_Step]:
        kinds = stack_forms(self._model.get_submodule(name))
        stacks = {
            kind: self._match.stacks[key]
            for kind in kinds
            if (key := f"{name}.{kind}") in self._match.stacks
        }
        if len(stacks) < len(kinds):
            self._rearranged.append(name)
        elif any(each.is_whole for each in stacks.values()):
            self._take({each for stack in stacks.values() for each in stored_names(stack)})
            yield partial(self._write_experts, name, stacks)
        else:
            for stack in stacks.values():
                if isinstance(stack, CodeStack):
                    scheme = stack.matrices[0].scheme
                    yield from (self._copy_layer(each.stored.name, each) for each in stack.matrices)
                else:
                    scheme = self._match.widened.get(f"{name}.down_proj", self._scheme)
                    yield from (self._quantize(each) for each in stack.matrices)
            yield partial(note_expert_codes, model=self._model, name=name, scheme=scheme)

    def _copy_layer(self, alias: str, source: LayerSource) -> _Step:
        self._take({source.stored.codes.name})
        return lambda writer: writer.add_layer(
            source.stored.name, alias, source.read(_CPU, self._dtype), transposed=source.transposed
        )

    def _copy_spare_layer(self, layer: StoredLayer) -> _Step:
        if len(layer.shape) == 3:  # without its module, nothing says which way a stack lies
            return partial(_copy_tensors, layer.tensors)
        source = LayerSource(layer, self._contents.scheme_of(layer), transposed=False)
        return self._copy_layer(layer.name, source)

    def _quantize(
        self, stored: StoredTensor, alias: str = "", *, transposed: bool = False
    ) -> _Step:
        self._take({stored.name})
        name, scheme = stored.name.removesuffix(".weight"), self._scheme

        def step(writer: CheckpointWriter) -> None:
            values = stored.mapped().to(self._device, self._dtype)
            matrix = values.t() if transposed else values
            weight = quantize(matrix, scheme.dtype, scheme.block, rotation=scheme.rotation)
            writer.add_layer(
                name, alias or name, weight.with_inputs(scheme.inputs), transposed=transposed
            )

        return step

    def _write_experts(
        self, name: str, sources: dict[str, FloatStack | CodeStack], writer: CheckpointWriter
    ) -> None:
        stacks: dict[str, PackedTensor] = {}
        for kind, form in stack_forms(self._model.get_submodule(name)).items():
            values = sources[kind].read(self._device, self._dtype)
            scheme = self._match.widened.get(f"{name}.{kind}", self._scheme)
            stacks[kind] = (
                values if isinstance(values, PackedTensor) else pack_stack(values, form, scheme)
            )
        write_experts(writer, self._model, name, stacks, compact=self._compact)

    def _write_float_matrices(self, name: str, stack: FloatStack, writer: CheckpointWriter) -> None:
        write_float_matrices(writer, self._model, name, stack.read(_CPU, self._dtype))


def _copy_tensors(tensors: Iterable[StoredTensor], writer: CheckpointWriter) -> None:
    for stored in tensors:
        writer.add_tensor(stored.name, stored.mapped())
