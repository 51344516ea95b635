"""The estimators of TabPFN and TabICL, which load their networks anew at each fit.

An applied estimator gets a subclass of its class, which installs the policy on whatever it loads.
Unlike methods of the instance, that survives copy and sklearn's clone.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from attn8.hosts.install import install_policy
from attn8.hosts.patch import handler_of
from attn8.hosts.policy import Policy
from attn8.hosts.tabular.libraries import TABPFN, library_of, networks
from attn8.stored import reduced


def policy_of(model: Any) -> Policy | None:
    return vars(model).get("_attn8_policy") if "_attn8_base" in vars(type(model)) else None


def apply(estimator: Any, policy: Policy) -> None:
    if networks(estimator):
        _install(estimator, policy)
    estimator.__class__ = applied_class(_base(estimator))
    vars(estimator)["_attn8_policy"] = policy


def release(estimator: Any) -> None:
    """Call it after the networks have lost their patches."""
    estimator.__class__ = _base(estimator)
    del vars(estimator)["_attn8_policy"]
    _hand_to_executor(estimator)


def _base(estimator: Any) -> type:
    return vars(type(estimator)).get("_attn8_base", type(estimator))  # type: ignore[no-any-return]


def _install(estimator: Any, policy: Policy) -> None:
    if library_of(type(estimator)) is not TABPFN:
        install_policy(estimator, policy)
        return
    # TabPFN may share a network between estimators, and the others must stay as they are.
    shared = estimator.models_
    estimator.models_ = [_shallow_copy(x) for x in shared]
    try:
        install_policy(estimator, policy)
    except BaseException:
        estimator.models_ = shared
        raise
    _hand_to_executor(estimator)


def _shallow_copy(network: nn.Module) -> nn.Module:
    """New modules around the same weights."""
    return copy.deepcopy(network, {id(x): x for x in (*network.parameters(), *network.buffers())})


def _hand_to_executor(estimator: Any) -> None:
    """A fitted TabPFN runs what its executor holds: a copy of each network for each device."""
    if hasattr(estimator, "executor_"):
        estimator.executor_._set_models(estimator.models_)
        if len(estimator.devices_) > 1:
            estimator.to(estimator.device)


@functools.cache
def applied_class(base: Any) -> type:
    def __reduce_ex__(self: Any, _: int) -> tuple[Any, ...]:
        return *reduced("estimator", {}, base), self.__getstate__()

    def __sklearn_clone__(self: Any) -> Any:
        clone = base.__sklearn_clone__(self)
        if policy := policy_of(self):
            apply(clone, policy)
        return clone

    library = library_of(base)
    assert library is not None
    members = {
        name: _installing_first(method)
        for name, method in inspect.getmembers(base, inspect.isfunction)
        if name.startswith("predict")
    }
    members[library.loader] = _installing_after(getattr(base, library.loader))
    members |= {"__reduce_ex__": __reduce_ex__, "__sklearn_clone__": __sklearn_clone__}
    about = {"__module__": base.__module__, "__doc__": base.__doc__, "_attn8_base": base}
    return type(base)(base.__name__, (base,), members | about)  # type: ignore[no-any-return]


def _installing_after(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def loading(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = load(self, *args, **kwargs)
        if policy := policy_of(self):
            _install(self, policy)
        return result

    return loading


def _installing_first(predict: Callable[..., Any]) -> Callable[..., Any]:
    """For a network that came past the loader: by assignment, or from stored weights."""

    @functools.wraps(predict)
    def predicting(self: Any, *args: Any, **kwargs: Any) -> Any:
        policy = policy_of(self)
        if policy and not all(map(handler_of, (networks(self) or {}).values())):
            _install(self, policy)
        return predict(self, *args, **kwargs)

    return predicting
