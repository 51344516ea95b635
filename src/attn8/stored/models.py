"""How an applied model, an estimator or an Attn8Cache is pickled and copied.

A model holds its policy, and its modules are classified again at its first call. Each keeps its
role too, so that it can be compiled before that, or run apart from its model.
"""

import copyreg
from typing import Any

from torch import nn

from attn8.dispatch.caller import Caller, Notices
from attn8.hosts import transformers
from attn8.hosts.install import runner_of
from attn8.hosts.patch import Installation, Patch, Role, Target, Wrapper
from attn8.hosts.policy import Policy
from attn8.hosts.tabular.estimators import applied_class
from attn8.spec.method import Method
from attn8.stored import BUILDERS, reduced
from attn8.stored.formats import State


def _reduce_policy(policy: Policy) -> tuple[Any, ...]:
    attention = {name: method._asdict() for name, method in policy.attention.items()}
    state = vars(policy) | {"method": policy.method._asdict(), "attention": attention}
    return reduced("policy", {"fields": state})


def _policy(state: State) -> Policy:
    fields = state["fields"]
    attention = {name: Method(**method) for name, method in fields["attention"].items()}
    return Policy(**fields | {"method": Method(**fields["method"]), "attention": attention})


def _reduce_installation(installation: Installation) -> tuple[Any, ...]:
    return reduced("installation", {"subject": installation.notices.subject}, installation.policy)


def _installation(state: State, policy: Policy) -> Installation:
    transformers.connect()
    return Installation(policy, Notices(state["subject"], policy.strict))


def reduce_patch(patch: Patch, kind: str = "patch") -> tuple[Any, ...]:
    state: State = {"role": patch.role._asdict(), "is_root": patch.is_root}
    del state["role"]["is_stack"], state["role"]["is_padded"]  # Its first call finds these out.
    if patch.handler is not None:
        state |= {"name": patch.handler.caller.name, "method": patch.handler.method._asdict()}
    return reduced(kind, state, patch.installation, patch.replaced)


def build_patch(state: State, installation: Installation, replaced: Any) -> Patch:
    patch = Patch(installation, Role(**state["role"]), None, state["is_root"], replaced)
    if "method" in state:
        caller = Caller(state["name"], installation.notices)
        patch.handler = installation.make_handler(Method(**state["method"]), caller)
    return patch


def _target(_: State, module: nn.Module, fixed: Any) -> Target:
    return Target(module, fixed)


def build_forward(_: State, patch: Patch, target: Target) -> Wrapper:
    return Wrapper(runner_of(patch, target.module()), patch, target)


def _estimator(_: State, base: type) -> Any:
    """Its attributes follow, as the library pickles them."""
    return object.__new__(applied_class(base))


def _cache_part(state: State) -> Any:
    """Without bits, its attributes follow."""
    from attn8.hosts.transformers.cache import PARTS  # It imports transformers.

    part = PARTS[state["part"]]
    return part(state["bits"]) if "bits" in state else object.__new__(part)


BUILDERS["cache part"] = _cache_part
BUILDERS.update(
    policy=_policy,
    installation=_installation,
    patch=build_patch,
    target=_target,
    forward=build_forward,
    estimator=_estimator,
)
copyreg.pickle(Policy, _reduce_policy)
copyreg.pickle(Installation, _reduce_installation)
copyreg.pickle(Patch, reduce_patch)
copyreg.pickle(Target, lambda x: reduced("target", {}, x.module(), x.fixed))
copyreg.pickle(Wrapper, lambda x: reduced("forward", {}, *x.args))
