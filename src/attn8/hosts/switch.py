"""Switches a model between installations without making any of them again.

A new one has new wrappers, for which a compiled model would be compiled anew.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from attn8.dispatch.caller import Caller, Notices
from attn8.hosts.install import install, uninstall
from attn8.hosts.modules import named_modules, with_autoencoders
from attn8.hosts.patch import Installation, patch_of
from attn8.hosts.policy import Policy
from attn8.hosts.tabular import estimators
from attn8.intercept.handler import Handler
from attn8.weights import state
from attn8.weights.coded import CodedWeight

Steps = list[Callable[[], None]]


class Switch:
    """Within the block the model is plain. Afterwards it has its own patches and weights again."""

    def __init__(self, model: Any) -> None:
        self._model = with_autoencoders(model)
        self._variants: dict[str, Steps] = {}

    def __enter__(self) -> "Switch":
        self._weights: list[tuple[nn.Module, str, Any]] = [
            (module, key, weight)
            for _, module in named_modules(self._model)
            for key, weight in module.named_parameters(recurse=False, remove_duplicate=False)
            if type(weight) in (nn.Parameter, CodedWeight)
        ]
        self._own = self._detach()
        return self

    def __exit__(self, *_: object) -> None:
        for variant in self._variants.values():
            _attach(variant)
            uninstall(self._model)  # This also frees its packed weights.
            self._detach()
        _attach(self._own)

    @contextmanager
    def using(self, name: str, make: Callable[[], object]) -> Iterator[None]:
        """`make` patches the model, the first time that this name is used."""
        try:
            if name in self._variants:
                _attach(self._variants[name])
            else:
                make()
            yield
        finally:
            self._variants[name] = self._detach()

    def _detach(self) -> Steps:
        model = self._model
        steps = [own.detach(x, True) for _, x in list(named_modules(model)) if (own := patch_of(x))]
        if policy := estimators.policy_of(model):  # By then it may have loaded other networks.
            estimators.release(model)
            return [lambda: estimators.apply(model, policy)]
        for module, key, weight in self._weights:
            if type(coded := getattr(module, key, None)) is CodedWeight and coded is not weight:
                setattr(module, key, weight)
                if type(weight) is not CodedWeight:
                    state.remove_hooks(module)
                steps.append(functools.partial(setattr, module, key, coded))
        return steps


def _attach(steps: Steps) -> None:
    for put_back in steps:
        put_back()


def install_observers(
    model: Any, make: Callable[[Caller], Handler], subject: str, linear: bool = False
) -> None:
    notices = Notices(subject, met_attention=True)
    install(model, Installation(Policy(linear=linear), notices, lambda _, caller: make(caller)))


@contextmanager
def observed(model: Any, make: Callable[[Caller], Handler], linear: bool = False) -> Iterator[None]:
    """Within the block, each module's calls go to the handler that `make` gives it."""
    name = type(model).__name__
    with (
        Switch(model) as switch,
        switch.using("", lambda: install_observers(model, make, name, linear)),
    ):
        yield
