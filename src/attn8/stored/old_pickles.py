"""Opens the pickles of releases that named inner classes: models 1 to 3, caches 1, estimators 1.

Importing this makes their names resolve to the stand-ins here, which build today's objects.
"""

import copyreg
import functools
import importlib
import sys
import types
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from attn8.cache.kv_cache import KVCache
from attn8.dispatch.caller import Caller, Notices
from attn8.hosts import apply, classify, transformers  # noqa: F401  apply gets an old name.
from attn8.hosts.patch import Forward, Installation, Patch, Role, Target, Wrapper
from attn8.hosts.policy import Policy
from attn8.hosts.runners import RUNNERS
from attn8.hosts.tabular.estimators import applied_class
from attn8.intercept.handler import Handler
from attn8.plans.plan import Plan
from attn8.spec.method import Method
from attn8.stored import BUILDERS
from attn8.stored.formats import State
from attn8.stored.models import build_forward, build_patch, reduce_patch
from attn8.torch_private import remove_pre_hook

_EAGER_NAME = "attn8_eager"  # Version 1 gave an eager transformers model a config with this name.

_installations: "weakref.WeakKeyDictionary[Notices, Any]" = weakref.WeakKeyDictionary()
_FIRST_RELEASE = Notices("a stored model")


class _Attributes:
    """An old object of which only the attributes matter."""


class _OldPatch(Patch):
    """Its module may also have a hook, or a renamed config, that go when it does."""

    def __setstate__(self, state: State) -> None:
        site = vars(state["site"]) if state["site"] else {}
        role, is_root = _role(state), state.get("is_root", False)
        caller = site.get("caller") or Caller(site.get("module"), _FIRST_RELEASE)
        method = Method(*(site.get(name) for name in Method._fields))  # type: ignore[arg-type]
        installation = _installation_of(caller.notices, site.get("by_name", False))
        if site and state["version"] > 1:
            installation.policy = _learn(installation.policy, caller.name or "", role, method)
        handler = Handler(method, caller) if site else None
        vars(self).update(vars(Patch(installation, role, handler, is_root, state["replaced"])))
        _connect_transformers()

    def detach(self, module: nn.Module, keeps_state: bool = False) -> Callable[[], None]:
        attributes = vars(module)
        remove_pre_hook(module, keep_unfused)
        if "_attn8_config" in attributes:
            original, current = attributes.pop("_attn8_config"), attributes["config"]
            for name, setting in vars(current).items():
                is_the_name = isinstance(setting, str) and setting == _EAGER_NAME
                if name not in type(current).sub_configs and not is_the_name:
                    vars(original)[name] = setting
            attributes["config"] = original
        return super().detach(module, keeps_state)


def _role(state: State) -> Role:
    watches = state["watches"] if "watches" in state else not state["is_torch_encoder"]
    writes_out = bool(state.get("writes_out"))
    if state.get("transposed") is not None:
        kind = classify.LINEAR
    elif state["is_multi_head"]:
        kind = classify.MULTI_HEAD
    elif state["is_torch_encoder_layer"]:
        kind = classify.ENCODER_LAYER
    elif watches or writes_out or state.get("widths") is not None:
        kind = classify.WATCHED
    else:
        kind = classify.UNWATCHED
    return Role(kind, watches, state.get("asks", False), writes_out)


def _installation_of(notices: Notices, by_name: bool) -> Installation:
    """The modules of one `apply` shared their notices."""
    if (found := _installations.get(notices, lambda: None)()) is None:
        reaches = {"": False} if by_name else {}
        found = Installation(
            Policy(strict=notices.strict, reaches=reaches, by_name=by_name), notices
        )
        _installations[notices] = weakref.ref(found)
    return found  # type: ignore[no-any-return]


def _learn(policy: Policy, name: str, role: Role, method: Method) -> Policy:
    """These versions kept no policy, but the settings of each module."""
    policy = replace(policy, method=Method(backend=method.backend))
    if policy.by_name:
        return replace(policy, reaches={**policy.reaches, name: True})
    if role.kind == classify.LINEAR:
        return replace(policy, linear_layers={**policy.linear_layers, name: method.precision})
    return replace(policy, attention={**policy.attention, name: method})


def _connect_transformers() -> None:
    transformers.connect()
    if route := sys.modules.get("attn8.hosts.transformers.route"):
        route.register(_EAGER_NAME)


def _old_patch(state: State, *objects: Any) -> Patch:
    patch = build_patch(state, *objects)
    patch.__class__ = _OldPatch
    _connect_transformers()
    return patch


class _OldTarget(Target):
    @property
    def replicate(self) -> Target:
        """The pickle asks for this before it builds the wrapper."""
        return self


class _OldWrapper(Wrapper):
    def __setstate__(self, state: Any) -> None:
        patch, inner, *_ = state[1]
        if isinstance(inner, Target):
            inner.__class__ = Target
            new = build_forward({}, patch, inner)
            state = new.func, new.args, {}, None
            self.__class__ = Wrapper  # type: ignore[assignment]
        else:
            self.__class__ = _Partial  # type: ignore[assignment]
        functools.partial.__setstate__(self, state)  # type: ignore[attr-defined]


class _Partial(functools.partial[Any]):
    """Around another library's forward, whose module the pickle does not name."""

    @property
    def __wrapped__(self) -> Any:
        return self.args[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (self.func, *self.args)


class _Function:
    """A target for a wrapper that holds only a function."""

    def __init__(self, function: Forward) -> None:
        self.function, self.class_name = function, "a stored module"

    def forward(self) -> Forward:
        return self.function

    def module(self) -> Any:
        return getattr(self.function, "__self__", None)


def run_forward(patch: Patch, function: Forward, /, *args: Any, **kwargs: Any) -> Any:
    target, kind = _Function(function), patch.role.kind
    if kind != classify.UNWATCHED and not isinstance(target.module(), nn.Module):
        kind = classify.WATCHED
    return RUNNERS[kind](patch, target, *args, **kwargs)


def keep_unfused(module: nn.Module, args: Any) -> None:
    """A hook that kept torch's encoder layer off its fused path."""


def _policy_of_an_estimator(
    precision: str, backend: Any, plan: Any, skip: Any, tolerance: Any, linear: bool, strict: bool
) -> Policy:
    return Policy(Method(precision, backend, tolerance), linear, strict, tuple(skip), plan)


def _blank_estimator(base: type) -> Any:
    def __setstate__(self: Any, state: State) -> None:
        order = state.pop("_attn8_standing").cover
        self.__class__ = applied_class(base)
        self.__setstate__(state | {"_attn8_policy": order.func(*order.args)})

    return object.__new__(type(base.__name__, (base,), {"__setstate__": __setstate__}))


def _of_wrap(name: str) -> Any:
    if name.startswith("run_forward") or name == "run_linear":
        return run_forward
    classes = {"Wrapping": _OldPatch, "ClassForward": _OldTarget, "Wrapper": _OldWrapper}
    return (classes | {"keep_unfused": keep_unfused}).get(name)


def _of_transformers_cache(name: str) -> Any:
    home = {"Attn8Cache": ("cache", name), "_Layer": ("cache_layers", "PagedLayer")}.get(name)
    return home and getattr(importlib.import_module(f"attn8.hosts.transformers.{home[0]}"), home[1])


def _add_module(path: str, find: Callable[[str], Any]) -> None:
    def __getattr__(name: str) -> Any:
        if (found := find(name)) is None:
            raise AttributeError(name)
        return found

    vars(sys.modules.setdefault(path, types.ModuleType(path)))["__getattr__"] = __getattr__


_OLD_NAMES: dict[str, Callable[[str], Any]] = {
    "attn8.intercept.wrap": _of_wrap,
    "attn8.integrations.wrap": _of_wrap,
    "attn8.intercept.site": {"Site": _Attributes}.get,
    "attn8.integrations.intercept": {"Site": _Attributes}.get,
    "attn8.dispatch.record": {"ModuleName": str}.get,
    "attn8.hosts.cover": {"cover_again": _Attributes}.get,
    "attn8.hosts.apply": {"cover_with": _policy_of_an_estimator}.get,
    "attn8.hosts.estimators": {"Standing": _Attributes, "blank": _blank_estimator}.get,
    "attn8.integrations.plan": {"Plan": Plan}.get,
    "attn8.dispatch.cache": {"KVCache": KVCache}.get,
    "attn8.integrations.transformers_cache": _of_transformers_cache,
}
for _path, _find in _OLD_NAMES.items():
    _add_module(_path, _find)

# Such a model may be pickled again.
run_forward.__module__ = keep_unfused.__module__ = "attn8.intercept.wrap"
BUILDERS["old patch"] = _old_patch
copyreg.pickle(_OldPatch, functools.partial(reduce_patch, kind="old patch"))
