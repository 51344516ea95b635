"""The estimators of TabPFN and TabICL, which load their networks anew at each fit.

An applied estimator gets a subclass of its class, which covers whatever it loads. Unlike methods
of the instance, that survives copy and sklearn's clone. A pickled one names `Standing` and `blank`.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from attn8.hosts import tabpfn
from attn8.intercept.wrap import site_of

_VERSION = 1


class _Library(NamedTuple):
    networks: str  # The attribute that holds one, or a list.
    loader: str  # The method that sets it.


_TABPFN = _Library("models_", "_initialize_model_variables")
_LIBRARIES = {"tabpfn": _TABPFN, "tabicl": _Library("model_", "_load_model")}


@dataclass(frozen=True)
class Standing:
    """An order to cover an estimator's networks, which holds until `remove`."""

    cover: Callable[[Any], object]
    version: int = _VERSION

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > _VERSION:
            raise ValueError("this estimator was stored by a later attn8; upgrade attn8")
        vars(self).update(state)


def _library(kind: type) -> _Library | None:
    homes = (_LIBRARIES.get(base.__module__.partition(".")[0]) for base in kind.__mro__)
    return next((x for x in homes if x and hasattr(kind, x.loader)), None)


def networks(estimator: Any) -> dict[str, nn.Module] | None:
    """By name; none before the first fit. None if this is no such estimator."""
    library = _library(type(estimator))
    if library is None:
        return None
    held = getattr(estimator, library.networks, [])
    held = held if isinstance(held, list) else [held]
    return {str(index) if len(held) > 1 else "": x for index, x in enumerate(held)}


def standing_of(model: Any) -> Standing | None:
    return vars(model).get("_attn8_standing") if "_attn8_base" in vars(type(model)) else None


def order(estimator: Any, standing: Standing) -> None:
    if networks(estimator):
        _carry_out(estimator, standing)
    estimator.__class__ = _subclass(_base(estimator))
    vars(estimator)["_attn8_standing"] = standing


def cancel(estimator: Any) -> None:
    """Call it after the networks have been uncovered."""
    estimator.__class__ = _base(estimator)
    del vars(estimator)["_attn8_standing"]
    _hand_to_executor(estimator)


def _base(estimator: Any) -> type:
    return vars(type(estimator)).get("_attn8_base", type(estimator))  # type: ignore[no-any-return]


def _carry_out(estimator: Any, standing: Standing) -> None:
    if _library(type(estimator)) is not _TABPFN:
        standing.cover(estimator)
        return
    # TabPFN may share a network between estimators, and the others must stay as they are.
    shared = estimator.models_
    estimator.models_ = [_twin(x) for x in shared]
    try:
        standing.cover(estimator)
    except BaseException:
        estimator.models_ = shared
        raise
    _hand_to_executor(estimator)


def _twin(network: nn.Module) -> nn.Module:
    """New modules around the same weights."""
    return copy.deepcopy(network, {id(x): x for x in (*network.parameters(), *network.buffers())})


def _hand_to_executor(estimator: Any) -> None:
    """A fitted TabPFN runs what its executor holds: a copy of each network for each device."""
    if hasattr(estimator, "executor_"):
        estimator.executor_._set_models(estimator.models_)
        if len(estimator.devices_) > 1:
            estimator.to(estimator.device)


def blank(base: type) -> Any:
    tabpfn.register()
    return object.__new__(_subclass(base))


@functools.cache
def _subclass(base: Any) -> type:
    def __reduce_ex__(self: Any, _: int) -> tuple[Any, ...]:
        return blank, (base,), self.__getstate__()

    def __sklearn_clone__(self: Any) -> Any:
        clone = base.__sklearn_clone__(self)
        if standing := standing_of(self):
            order(clone, standing)
        return clone

    library = _library(base)
    assert library is not None
    members = {
        name: _covering_first(method)
        for name, method in inspect.getmembers(base, inspect.isfunction)
        if name.startswith("predict")
    }
    members[library.loader] = _covering_after(getattr(base, library.loader))
    members |= {"__reduce_ex__": __reduce_ex__, "__sklearn_clone__": __sklearn_clone__}
    about = {"__module__": base.__module__, "__doc__": base.__doc__, "_attn8_base": base}
    return type(base)(base.__name__, (base,), members | about)  # type: ignore[no-any-return]


def _covering_after(load: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(load)
    def loading(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = load(self, *args, **kwargs)
        if standing := standing_of(self):
            _carry_out(self, standing)
        return result

    return loading


def _covering_first(predict: Callable[..., Any]) -> Callable[..., Any]:
    """For a network that came past the loader: by assignment, or from stored weights."""

    @functools.wraps(predict)
    def predicting(self: Any, *args: Any, **kwargs: Any) -> Any:
        standing = standing_of(self)
        if standing and not all(map(site_of, (networks(self) or {}).values())):
            _carry_out(self, standing)
        return predict(self, *args, **kwargs)

    return predicting
