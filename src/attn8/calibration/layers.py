"""Runs a job a few times, and rounds a group of layers by their inputs after each run."""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from attn8.calibration.rounding import Rounded, rounded
from attn8.weights import coding
from attn8.weights.coded import CodedWeight
from attn8.weights.multiply import observers

# Of the layers' weights, which then have just under 4.5 bits each.
SHARE_IN_8_BITS = 0.1225
# Where the KL can be predicted, layers keep 8 bits only to bring it down to this.
_KL_THAT_WILL_DO = 0.03
# The moments of one group may take this share of the layers' bytes, or else so many.
_SHARE_FOR_MOMENTS, _LEAST_BYTES = 0.25, 1 << 27
_STRIP = 128  # Of the moments' rows.


@dataclass(eq=False)
class Layer:
    """A weight in 8 bits, and each module that holds it, with its name there."""

    places: list[tuple[nn.Module, str]]
    importance: float = 0.0  # The KL that a squared error of its outputs adds, if that is known.

    @property
    def weight(self) -> CodedWeight:
        return getattr(*self.places[0])  # type: ignore[no-any-return]

    def round_with(self, moments: Sequence[Tensor | None]) -> Rounded:
        form, each = self.weight.form, self.weight.form.split(self.weight.codes)
        found = [
            rounded(coding.decode(codes, form, torch.float32), form, own)
            for codes, own in zip(each, moments, strict=True)
        ]
        codes, errors, sizes = zip(*found, strict=True)
        return Rounded(torch.cat(codes), sum(errors), sum(sizes))

    def take(self, codes: Tensor) -> None:
        old = self.weight
        new = nn.Parameter(CodedWeight.around(codes, old.form, old.dtype), old.requires_grad)
        for module, name in self.places:
            setattr(module, name, new)


class _SeenAllError(Exception):
    """Ends a run that has no more to show."""


class _Moments:
    """Of the inputs of a group of layers, for each of their matrices."""

    def __init__(self, group: list[Layer], may_stop: bool) -> None:
        self.sums: dict[Layer, list[Any]] = {
            x: [None] * max(1, x.weight.form.experts) for x in group
        }
        self._may_stop, self._lock = may_stop, threading.Lock()

    def add(self, run: Callable[[], object]) -> None:
        unseen = {(x, index) for x, own in self.sums.items() for index in range(len(own))}

        def observe(layer: Layer, index: int, x: Tensor) -> None:
            rows = x.detach().flatten(0, -2).float() if x.ndim > 1 else x.float()[None]
            with (
                self._lock,
                torch.inference_mode(False),
                torch.autocast(x.device.type, enabled=False),
            ):
                if (sums := self.sums[layer])[index] is None:
                    sums[index] = torch.zeros(
                        (x.shape[-1],) * 2, dtype=torch.float32, device=x.device
                    )
                _add_products(sums[index], rows)
                unseen.discard((layer, index))
            if self._may_stop and not unseen:
                raise _SeenAllError

        with ExitStack() as watching, suppress(_SeenAllError):
            for layer in self.sums:
                for index, codes in enumerate(layer.weight.form.split(layer.weight.codes)):
                    observers[codes.data_ptr()] = functools.partial(observe, layer, index)
                    watching.callback(observers.pop, codes.data_ptr())
                for module, _ in layer.places:  # A hook keeps its block from fusing.
                    watching.enter_context(module.register_forward_pre_hook(lambda *_: None))
            run()

    def take(self, layer: Layer) -> list[Tensor | None]:
        """None for a matrix that has had no usable input."""
        sums = [x if x is None else _mirrored(x) for x in self.sums.pop(layer)]
        return [
            x if x is not None and x.sum().isfinite() and x.diagonal().any() else None for x in sums
        ]


def _add_products(sums: Tensor, rows: Tensor) -> None:
    """Only the upper triangle is right."""
    width = max(_STRIP, len(sums) // 8)
    for first in range(0, len(sums), width):
        sums[first : first + width, first:].addmm_(
            rows[:, first : first + width].T, rows[:, first:]
        )


def _mirrored(sums: Tensor) -> Tensor:
    for first in range(0, len(sums), _STRIP):
        own = slice(first, first + _STRIP)
        sums[own, own] = sums[own, own].triu() + sums[own, own].triu(1).T
        sums[own.stop :, own] = sums[own, own.stop :].T
    return sums


def _groups(layers: list[Layer]) -> Iterator[list[Layer]]:
    most = max(_LEAST_BYTES, _SHARE_FOR_MOMENTS * sum(len(x.weight.codes) for x in layers))
    group, held = list[Layer](), 0
    for layer in layers:
        form = layer.weight.form
        size = 4 * form.inputs**2 * max(1, form.experts)
        if group and held + size > most:
            yield group
            group, held = [], 0
        group.append(layer)
        held += size
    yield group


def calibrate(
    layers: list[Layer], runs: Sequence[Callable[[nn.Module], object]], may_stop: bool,
    allowance: float, advance: Callable[[], None],
) -> None:  # fmt: skip
    """Up to `allowance` weights keep 8 bits: those of the layers that gain most for each.

    So does a layer that no run reaches. A run is told the first module of a group. If it
    `may_stop`, it ends once the group has been seen.
    """
    are_weighed = any(x.importance for x in layers)
    kept: list[tuple[float, Layer, Tensor]] = []  # With the codes that each would otherwise get.
    predicted = 0.0
    for group in [*_groups(layers)]:
        moments = _Moments(group, may_stop)
        for run in runs:
            moments.add(functools.partial(run, group[0].places[0][0]))
        for layer in group:
            sums = moments.take(layer)
            if any(x is not None for x in sums):
                codes, error, size = layer.round_with(sums)
                # Without gradients, all that is known is how far a layer's own outputs move.
                harm = error * layer.importance if are_weighed else error / (size or 1)
                kept.append((harm / layer.weight.numel(), layer, codes))
            advance()
        kept.sort(key=lambda x: -x[0])
        left, candidates, kept = allowance, kept, []
        for candidate in candidates:
            if (count := candidate[1].weight.numel()) <= left:
                left -= count
                kept.append(candidate)
            else:
                candidate[1].take(candidate[2])
                predicted += candidate[0] * count
    for harm, layer, codes in kept[::-1] if are_weighed else ():
        if (predicted := predicted + harm * layer.weight.numel()) <= _KL_THAT_WILL_DO:
            layer.take(codes)
