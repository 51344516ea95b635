"""transformers' attention functions and collectors of outputs, as a fused block meets them."""

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from transformers.integrations import sdpa_attention
from transformers.utils import output_capturing

from attn8.blocks.capture import host_calls, natives
from attn8.blocks.capture.host_calls import HostAttention, Meaning
from attn8.blocks.capture.operators import DROPOUT
from attn8.blocks.capture.proxies import target_of
from attn8.blocks.capture.reader import Reader
from attn8.blocks.check import Replay
from attn8.blocks.errors import UnfusableError
from attn8.blocks.guards import WITHHELD, Guards
from attn8.hosts.transformers.cache_proxy import CacheProxy as CacheProxy
from attn8.hosts.transformers.cache_proxy import is_a_cache as is_a_cache
from attn8.hosts.transformers.cache_proxy import is_of_transformers
from attn8.hosts.transformers.paged import with_indices_withheld as with_indices_withheld
from attn8.hosts.transformers.route import CHECKED, route
from attn8.torch_private import FORWARD_HOOKS, builtin_sdpa

# transformers' SDPA function means nothing by these that a native step does not.
_KNOWN = {"dropout", "scaling", "is_causal", "position_bias", "sliding_window", "position_ids"}
_KNOWN |= {"use_cache", "output_hidden_states", "return_dict", "cache_position", "logits_to_keep"}
_CACHED_FUNCTION = type(functools.cache(len))


def is_a_collector(hook: Any) -> bool:
    """Such a hook stays for good once outputs have been asked for."""
    return getattr(hook, "__module__", None) == output_capturing.__name__


def is_collecting(hook: Any) -> bool:
    """Whether the hook would keep anything now."""
    if not (collected := output_capturing._active_collector.get()):
        return False
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
    return "key" not in cells or cells["key"].cell_contents in collected


def substitute(reader: Reader, function: Any) -> Callable[..., Any] | None:
    if function is route:
        return functools.partial(_capture_attention, reader)
    # These say which packages are there, or log a message once.
    if type(function) is _CACHED_FUNCTION and function.__module__.startswith("transformers.utils."):
        return functools.partial(natives.ask, reader, function)
    return None


def for_copy(original: Any, replay: Replay) -> dict[str, Any]:
    """The attributes that send a copied module's attention and collected outputs to the check."""

    def collect(hook: Any, _: Any, args: Any, result: Any) -> None:
        if is_collecting(hook):
            replay.apply(host_calls.collect, hook, args[:1], result)

    def attend(host: Any, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operands, options = _operands(args, kwargs)
        meaning = _meaning(host, module, operands, options, Guards())
        own = HostAttention(functools.partial(host, module), None, meaning)
        return replay.apply(host_calls.attend, own, *operands, options)

    hooks = vars(original)[FORWARD_HOOKS[0]].items()
    own = {key: functools.partial(collect, x) if is_a_collector(x) else x for key, x in hooks}
    return {CHECKED: attend, FORWARD_HOOKS[0]: own}


class _Attention:
    """One module's attention function. The module may be the block, which must be free to go."""

    __slots__ = ("_function", "_host", "_module")

    def __init__(self, name: str, host: Any, is_eager: bool, module: Any) -> None:
        self._function, self._host = functools.partial(route, name, host, is_eager), host
        self._module = weakref.ref(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(self._module(), *args, **kwargs)

    def may_need_gradients(self, cache: Any) -> bool:
        """transformers' own functions read no weights but those of the module itself."""
        weights = self._module().parameters(recurse=False)  # type: ignore[union-attr]
        return not is_of_transformers(self._host) or any(x.requires_grad for x in weights)


def _capture_attention(
    reader: Reader, name: str, host: Any, is_eager: bool, module: Any, /, *args: Any, **kwargs: Any
) -> Any:
    operands, options = _operands(args, kwargs)
    host, real, recorder = target_of(host), target_of(module), reader.recorder
    meaning = _meaning(host, module, operands, options, reader.guards)
    if meaning is None and any(x is WITHHELD for x in kwargs.values()):
        raise UnfusableError("its attention reads the indices of a paged cache")
    own = HostAttention(_Attention(name, host, is_eager, real), recorder.scope.handler, meaning)
    return reader.show(host_calls.attend(recorder, own, *target_of((*operands, options))))


def _operands(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if kwargs.get("dropout"):
        raise UnfusableError(DROPOUT)
    options = {name: x for name, x in kwargs.items() if x is not WITHHELD}
    operands = (*args, options.pop("attention_mask")) if "attention_mask" in options else args
    if len(operands) != 4:
        raise UnfusableError("it names the operands of its attention")
    return operands, options


def _meaning(
    host: Any, module: Any, operands: Any, options: dict[str, Any], guards: Guards
) -> Meaning | None:
    given = (name for name, x in options.items() if x is not None and x is not False)
    if not (_KNOWN.issuperset(given) and _is_plain_sdpa(host, guards)):
        return None
    query, key, _, mask = operands
    if query.shape[1] != key.shape[1] * getattr(module, "num_key_value_groups", 1):
        return None
    is_causal = options.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    scale = None if options.get("scaling") is None else float(options["scaling"])
    bias = None if options.get("position_bias") is None else "position_bias"
    return Meaning(bool(is_causal and mask is None and query.shape[2] > 1), scale, bias)


def _is_plain_sdpa(host: Any, guards: Guards) -> bool:
    """Whether it is transformers' own function, and nobody has replaced what that calls."""
    if not (_is_of_sdpa_attention(host) and host.__name__ == "sdpa_attention_forward"):
        return False
    home = vars(sdpa_attention)
    names = [name for name in guards.field(host, "__code__").co_names if name in home]
    called = [x for name in names if callable(x := guards.look_up(home, name))]
    sdpa = guards.look_up(vars(torch.nn.functional), "scaled_dot_product_attention")
    return sdpa is builtin_sdpa and all(map(is_of_transformers, called))


def _is_of_sdpa_attention(x: Any) -> bool:
    return type(x) is types.FunctionType and x.__code__.co_filename == sdpa_attention.__file__
