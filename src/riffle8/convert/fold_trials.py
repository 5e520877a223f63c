"""Deciding by experiment which folds keep a model's function.

With some of the producer's outputs multiplied, and the same inputs of the consumers divided, every
layer must be given what it was given before, and the model must give the same. The factors are
powers of two, which change no rounding.
"""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from riffle8.convert.folds import Fold, ones_and_twos
from riffle8.convert.witness import Run, Sketches, Witness, distance

_LARGEST_TOLERANCE = 0.01
_TRIAL_POWER = 8  # of two: far enough to meet a clamp that the samples stay within


class FoldTrials:
    """`witness` has watched the model on all of the samples."""

    def __init__(self, witness: Witness, called: Iterable[nn.Module]) -> None:
        self._witness, self._called = witness, set(called)
        self._names = {module: name for name, module in witness.model.named_modules()}
        self._is_float16 = any(each.dtype == torch.float16 for each in witness.model.parameters())

    def choose(self, sites: Iterable[Sequence[Fold]], run: Run) -> list[Fold]:
        """The first of each site's candidates that holds. A few runs serve any number of blocks."""
        pending = [
            known for site in sites if (known := list(filter(self._has_known_readers, site)))
        ]
        if not pending or not (expected := self._witness.watch(run)).get(self._witness.model):
            return []
        tolerance, chosen = self._tolerance(run, expected), []
        power = 1 if self._is_float16 else _TRIAL_POWER  # float16 would overflow
        while pending:
            rest = {site[0]: site[1:] for site in pending}
            pending = []
            for family in self._families(rest):
                gains = {fold: _pattern(fold, seed) ** power for seed, fold in enumerate(family)}
                # Whoever is handed a scaled tensor might read it on a path that no sample takes.
                if self._difference(gains, run, expected, map(self._scope, family)) <= tolerance:
                    chosen += family
                else:
                    pending += [rest[fold] for fold in family if rest[fold]]
        return chosen

    def confirm(
        self, factors: Mapping[Fold, Tensor], runs: Iterable[tuple[Run, Sketches]]
    ) -> list[Fold]:
        """The folds that hold in every run, with factors at least as far from 1 as their own."""
        logs = {fold: -each.log2() for fold, each in factors.items()}
        gains = {fold: (log.abs().ceil() * log.sign()).exp2() for fold, log in logs.items()}
        for run, expected in runs:
            if not gains or (difference := self._difference(gains, run, expected)) == 0:
                continue
            if difference > (tolerance := self._tolerance(run, expected)):
                for family in self._families(gains):
                    trial = {fold: gains[fold] for fold in family}
                    if self._difference(trial, run, expected) > tolerance:
                        gains = {fold: each for fold, each in gains.items() if fold not in trial}
        return list(gains)

    def _has_known_readers(self, fold: Fold) -> bool:
        """A layer that never ran might read the producer, and other code might read the weights."""
        is_private = all(map(self._witness.is_read_only_by, fold.modules))
        return is_private and not self._witness.has_idle_part(self._scope(fold))

    def _scope(self, fold: Fold) -> nn.Module:
        """The innermost module whose call includes the producer's and the consumers'."""
        model, path = self._witness.model, self._names[fold.producer]
        while path := path.rpartition(".")[0]:
            holds_all = all(self._names[each].startswith(f"{path}.") for each in fold.modules)
            if holds_all and model.get_submodule(path) in self._called:
                break
        return model.get_submodule(path)

    def _families(self, folds: Iterable[Fold]) -> list[list[Fold]]:
        """The folds that stand in the same place of repeated blocks."""
        alike: dict[tuple[str, ...], list[Fold]] = defaultdict(list)
        for fold in folds:
            names = (self._names[module] for module in fold.modules)
            alike[tuple(re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in names)].append(fold)
        return list(alike.values())

    def _tolerance(self, run: Run, expected: Sketches) -> float:
        if self._is_float16:  # it rounds what scaling takes into or out of the subnormal range
            return _LARGEST_TOLERANCE
        noise = self._difference({}, run, expected)  # some kernels add in no fixed order
        return min(2 * noise, _LARGEST_TOLERANCE)

    def _difference(
        self,
        gains: Mapping[Fold, Tensor],
        run: Run,
        expected: Sketches,
        scopes: Iterable[nn.Module] = (),
    ) -> float:
        with _scaled(gains):
            actual = self._witness.watch(run)
        return distance(actual, expected, {self._witness.model, *self._witness.layers, *scopes})


def _pattern(fold: Fold, seed: int) -> Tensor:
    """Ones and twos for the producer's outputs, with ones wherever no consumer reads."""
    pattern = ones_and_twos(fold.width, seed).to(fold.channels.device)
    return torch.ones_like(pattern).index_put((fold.channels,), pattern[fold.channels])


@contextlib.contextmanager
def _scaled(gains: Mapping[Fold, Tensor]) -> Iterator[None]:
    def multiply_output(gain: Tensor) -> Callable:
        return lambda module, args, y: y * gain.to(y)

    def divide_input(gain: Tensor) -> Callable:
        return lambda module, args: (args[0] / gain.to(args[0]), *args[1:]) if args else None

    with contextlib.ExitStack() as hooks:
        for fold, gain in gains.items():
            # Inside a user's hooks, as the weights are.
            multiply = multiply_output(gain)
            hooks.enter_context(fold.producer.register_forward_hook(multiply, prepend=True))
            divide = divide_input(gain[fold.channels])
            for layer in fold.modules[1:]:
                hooks.enter_context(layer.register_forward_pre_hook(divide))
        yield
