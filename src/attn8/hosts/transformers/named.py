"""Makes ``attn_implementation="attn8"`` mean the model's default implementation, with `apply`.

Model code branches on the name of its implementation, and misreads its masks under one that it does
not know. So a model never runs under the name "attn8". Importing this installs the translation.
"""

import functools
from typing import Any

from transformers import PreTrainedModel

from attn8.hosts.install import install_policy
from attn8.hosts.modules import named_modules
from attn8.hosts.patch import patch_of
from attn8.hosts.policy import Policy
from attn8.hosts.transformers.route import NAME

# Equal to the plain names, but other objects. A name that is read from a config and put back, or
# that builds another model, thus still asks for attn8.
_MARKED = {name: "".join(list(name)) for name in ("sdpa", "eager")}

_resolve = PreTrainedModel.get_correct_attn_implementation
_post_init: Any = PreTrainedModel.post_init
_set_implementation = PreTrainedModel.set_attn_implementation


def _asks_for_attn8(name: Any) -> bool:
    return isinstance(name, str) and (name == NAME or name is _MARKED.get(name))


def follow_names(model: Any) -> None:
    """Patches the parts whose config asks for attn8, unless `apply` has patched the model."""
    modules = dict(named_modules(model))
    patches = [patch for patch in map(patch_of, modules.values()) if patch is not None]
    if not all(patch.installation.policy.by_name for patch in patches):
        return
    asks = {"": False} | {
        name: _asks_for_attn8(module.config._attn_implementation)
        for name, module in modules.items()
        if isinstance(module, PreTrainedModel)
    }
    if patches or any(asks.values()):
        install_policy(model, Policy(reaches=asks, by_name=True))


@functools.wraps(_resolve)
def _resolve_attn8(self: Any, requested_attention: Any, *args: Any, **kwargs: Any) -> str:
    if not _asks_for_attn8(requested_attention):
        return _resolve(self, requested_attention, *args, **kwargs)
    # transformers allows this setting under "eager" alone.
    default = "eager" if getattr(self.config, "output_attentions", False) else None
    return _MARKED[_resolve(self, default, *args, **kwargs)]


@functools.wraps(_post_init)
def _post_init_and_follow(self: Any) -> None:
    _post_init(self)
    if _asks_for_attn8(self.config._attn_implementation):
        follow_names(self)


@functools.wraps(_set_implementation)
def _set_and_follow(self: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> None:
    # transformers skips a config whose name equals the request, so these get one that differs.
    configs = [part.config for part in self.modules() if isinstance(part, PreTrainedModel)]
    marked = [
        (x, x._attn_implementation) for x in configs if _asks_for_attn8(x._attn_implementation)
    ]
    for config, _ in marked:
        config._attn_implementation_internal = NAME
    request = NAME if _asks_for_attn8(attn_implementation) else attn_implementation
    try:
        _set_implementation(self, request, *args, **kwargs)
    finally:
        for config, name in marked:
            if config._attn_implementation == NAME:
                config._attn_implementation_internal = name
    follow_names(self)


PreTrainedModel.get_correct_attn_implementation = _resolve_attn8  # type: ignore[method-assign]
PreTrainedModel.post_init = _post_init_and_follow  # type: ignore[method-assign]
PreTrainedModel.set_attn_implementation = _set_and_follow  # type: ignore[method-assign]
