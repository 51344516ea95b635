"""Brings the patches of a model in line with a policy, and keeps them so as the model changes."""

import threading
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.compiler import is_compiling

from attn8.dispatch.caller import Caller, Notices
from attn8.hosts import transformers
from attn8.hosts.classify import (
    ENCODER_LAYER,
    OF_WEIGHTS,
    PRODUCTS,
    UNWRAPPED,
    WATCHED,
    blocks_among,
    classify,
    classify_weights,
    foldable_beside,
    holders_of,
    stacks_among,
    wrapped,
)
from attn8.hosts.convert import has_coded_weights
from attn8.hosts.modules import named_modules, roots, suited_linear_layers, tree
from attn8.hosts.patch import (
    Forward,
    Installation,
    Patch,
    Role,
    Target,
    patch_of,
)
from attn8.hosts.policy import Policy
from attn8.hosts.runners import (
    RUNNERS,
    run_block,
    run_foldable,
    run_padded,
    run_scope,
    run_stack,
    runner_for,
)
from attn8.hosts.structure import Structure
from attn8.spec.method import Method
from attn8.torch_private import is_compiled, is_replica
from attn8.weights import layers, state
from attn8.weights.mirror import Mirror

_FOREIGN_LINEAR = "another library has replaced the forward of its linear layers"

_updating = threading.RLock()  # A thread that serves would put back what another removes.


def install_policy(model: Any, policy: Policy) -> None:
    """Raises, and changes nothing, if the policy does not fit the model."""
    policy = policy.fitted(dict(named_modules(model)), suited_linear_layers(model))
    install(model, Installation(policy, Notices(type(model).__name__, policy.strict)))


def install(model: Any, installation: Installation) -> None:
    """Replaces any earlier installation."""
    transformers.refuse_if_too_old(module for _, module in named_modules(model))
    transformers.connect()
    with _updating:
        uninstall(model)
        for prefix, root in roots(model).items():
            _update(root, prefix, installation)


def uninstall(model: Any) -> None:
    with _updating:
        for _, module in named_modules(model):
            _remove_patch(module)


def _remove_patch(module: nn.Module) -> None:
    if (patch := patch_of(module)) is not None:
        patch.detach(module)
        patch.structure = None
        for weight in module.parameters(recurse=False) if patch.role.kind in OF_WEIGHTS else ():
            Mirror.forget(weight)


def _wanted(
    modules: dict[str, nn.Module], installation: Installation
) -> Iterator[tuple[str, tuple[Role, Method] | None]]:
    """What each module is to be, the root first. A part that was applied by itself is left out."""
    policy, prefix = installation.policy, next(iter(modules))
    uses = layers.uses(modules, prefix)
    is_watched: dict[str, bool | None] = {}  # Whether a mode is on inside. None if left out.
    for name, module in modules.items():
        is_root, patch = name == prefix, patch_of(module)
        is_watched[name] = outer = not is_root and is_watched.get(name.rpartition(".")[0], False)
        if outer is None or (patch is not None and patch.is_root and not is_root):
            is_watched[name] = None
            continue
        use, is_coded = uses.get(name), has_coded_weights(module)
        if is_convolution := isinstance(module, layers.CONVOLUTIONS) and use is not None:
            use = layers.Use(layers.OWN_CODE)  # One that stays float still keeps channels last.
        multiplies = isinstance(use, layers.Use) and use.kind != layers.TABLE
        if multiplies and (method := policy.for_weights(name, is_coded, is_convolution)):
            if role := classify_weights(module, use, is_coded):  # type: ignore[arg-type]
                yield name, (role, method)
                continue
            installation.notices.give(_FOREIGN_LINEAR)
        role, method = classify(module, is_root, outer), policy.for_attention(name)
        if role and method and role.kind != UNWRAPPED:
            is_watched[name] = role.watches
        yield name, (role, method) if role and method else None


def _update(root: nn.Module, prefix: str, installation: Installation) -> None:
    """Touches only the patches that differ, since other threads may be running the model."""
    modules = dict(tree(root, prefix))
    roles = dict(_wanted(modules, installation))
    blocks = blocks_among(modules, {name: x[0] for name, x in roles.items() if x})
    stacks, models = stacks_among(modules, blocks), transformers.whole_models(modules, blocks)
    kinds = {name: x[0].kind if x else UNWRAPPED for name, x in roles.items()}
    convolutions = [
        x
        for x, kind in kinds.items()
        if kind == PRODUCTS and isinstance(modules[x], layers.CONVOLUTIONS)
    ]
    holders = [x for x in holders_of(convolutions, modules) if kinds.get(x) not in OF_WEIGHTS]
    foldable = {x for x in foldable_beside(convolutions, modules) if kinds.get(x) not in OF_WEIGHTS}
    for name in roles.keys() & {*blocks, *stacks, *models, *holders, *foldable}:
        if method := installation.policy.for_attention(name):
            role = wrapped((roles[name] or (None,))[0])
            flags = name in blocks, name in stacks, name in models, name in holders
            roles[name] = Role(*role[:4], *flags, name in foldable and not any(flags)), method
    for name, wanted in roles.items():
        module, patch = modules[name], patch_of(modules[name])
        if has_coded_weights(module):
            state.add_hooks(module)
        if wanted is None:
            _remove_patch(module)
            continue
        (role, method), old = wanted, patch.handler if patch else None
        is_own = patch is not None and patch.installation is installation
        caller = old.caller if old and is_own and old.caller.name == name else None
        handler = installation.make_handler(method, caller or Caller(name, installation.notices))
        is_same = old is not None and old.method == method
        if patch and caller and (patch.is_root or (is_same and _fits(patch, role, module))):
            patch.role, patch.handler = role, old if is_same else handler
            if patch.is_root:
                runner_of(patch, module)
            continue
        _remove_patch(module)
        patch = Patch(installation, role, handler, is_root=name == prefix)
        patch.attach(module, None if role.kind == UNWRAPPED else runner_of(patch, module))
    if patch := patch_of(modules[prefix]):
        attending = [x for x in modules.values() if (own := patch_of(x)) and _attends(own.role)]
        patch.structure = Structure(modules[prefix], attending)


def _fits(patch: Patch, role: Role, module: nn.Module) -> bool:
    is_in_place = role.kind in (UNWRAPPED, *OF_WEIGHTS) or patch.wraps(module)
    return type(patch) is Patch and patch.role == role and is_in_place


def _attends(role: Role) -> bool:
    return role.watches or role.asks or role.kind == WATCHED


def runner_of(patch: Patch, module: nn.Module) -> Forward:
    role = patch.role
    fuses = role.is_block and role.kind != ENCODER_LAYER  # That runner knows when it may.
    runners = (
        [run_root] * patch.is_root
        + [run_scope] * role.is_scope
        + [run_foldable] * role.is_foldable
        + [run_padded] * role.is_padded
    )
    runners += [run_block] * fuses + [run_stack] * role.is_stack + [RUNNERS[role.kind]]
    patch.runners = tuple(runner_for(runner, module) for runner in runners)
    return patch.runners[0]


def run_root(patch: Patch, target: Target, /, *args: Any, **kwargs: Any) -> Any:
    handler = patch.handler
    if handler is None:
        return target.forward()(*args, **kwargs)
    if is_compiling():
        result = patch.runners[1](patch, target, *args, **kwargs)
        handler.caller.expect_attention()
        return result
    module = target.module()
    if (structure := patch.structure) is None or structure.differs_from(module):
        with _updating:
            if patch_of(module) is patch and not is_replica(module):
                _update(module, handler.caller.name or "", patch.installation)
    result = patch.runners[1](patch, target, *args, **kwargs)
    # Compiled parts may run graphs that another model compiled, and on a GPU they count no calls.
    if not (handler.caller.notices.met_attention or any(map(is_compiled, module.modules()))):
        handler.caller.expect_attention()
    return result
