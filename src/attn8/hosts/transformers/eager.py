"""Runs a model's eager attention function on attn8, once it has shown that they agree.

There are dozens of these functions, and a model's own code may bring more. One is taken over only
if attn8 knows every argument that it reads and every name that it uses, and if it gives attn8's
result on a probe. Otherwise it runs itself.
"""

import dis
import functools
import inspect
import types
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from transformers.utils import output_capturing

from attn8.cache.cached_tensor import CachedTensor
from attn8.hosts.patch import patch_of
from attn8.intercept.deferred import Deferred, Step
from attn8.intercept.handler import Handler
from attn8.intercept.mode import run_with
from attn8.intercept.written.formula import snapshot
from attn8.numerics.exact import exact
from attn8.numerics.metrics import relative_error
from attn8.spec.describe import describe
from attn8.torch_private import has_forward_hooks, run_while_tracing

Host = Callable[..., Any]

_ROLES = ("query", "key", "value", "attention_mask")  # Of the arguments after the module.
_KEYWORDS = ("scaling", "dropout", "softcap", "position_bias")
_ATTRIBUTES = ("num_key_value_groups", "head_dim", "training", "sinks")  # Of the module.
# Nothing among these can hide a key by its position, which a small probe might not show.
_VOCABULARY = {
    *("torch", "nn", "functional", "F", "repeat_kv", "getattr", "hasattr", "maybe_autocast"),
    *_ATTRIBUTES,
    *("matmul", "transpose", "mT", "softmax", "dropout", "tanh", "logsumexp", "sigmoid"),
    *("cat", "max", "values", "reshape", "view", "expand", "unsqueeze", "contiguous"),
    *("size", "shape", "device", "type", "dtype", "to", "float", "float32"),
}
_KEYWORDS_OF_CALLS = ("p", "dim", "keepdim", "device_type", "enabled")
_NUMBERS = (-2, -1, -0.5, 0, 1, 2, 3)
_PROBE_HEADS, _PROBE_QUERIES, _PROBE_KEYS, _PROBE_WIDTH = 4, 9, 11, 8


def run_eager(handler: Handler, host: Host, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    given = _bind(host, args, kwargs)
    operands = tuple(given.get(role) for role in _ROLES[:3])
    if _weights_are_wanted(module, kwargs):
        # With linear layers in 8 bits attn8 is at work all the same, as for word timestamps.
        policy = (patch := patch_of(module)) and patch.installation.policy
        is_idle = not policy or policy.strict or not policy.linear
        handler.miss("the attention weights are wanted (output_attentions)", operands, is_idle)
    elif reason := _why_not_understood(host, module, given):
        handler.decline(reason, operands)
    elif (out := handler.attend(**_as_sdpa(module, given, _reads_sinks(host)))) is not None:
        weights = _weights(host, module, given, out)
        return out.transpose(1, 2).contiguous(), weights
    return run_with(None, host, (module, *args), kwargs)


def _bind(host: Host, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that the function reads, defaults included, less those that are None."""
    names, read, defaults, reads_others = _signature(host)
    given = dict(defaults) | dict(zip(names, args, strict=False)) | kwargs
    roles = dict(zip(names, _ROLES, strict=False))
    return {
        roles.get(name, name): x
        for name, x in given.items()
        if x is not None and (name in read or (reads_others and name not in names))
    }


@run_while_tracing
def _signature(host: Host) -> tuple[Any, ...]:
    return _read_signature(host)


@functools.cache
def _read_signature(host: Host) -> tuple[Any, ...]:
    if not isinstance(host, types.FunctionType):
        return _ROLES, _ROLES, (), True
    parameters = list(inspect.signature(host, follow_wrapped=False).parameters.values())[1:]
    read: set[str] = set(host.__code__.co_cellvars)
    for step in dis.get_instructions(host):
        if "LOAD_FAST" in step.opname:  # Later Pythons load two at once.
            read.update(step.argval if isinstance(step.argval, tuple) else [step.argval])
    named = [x for x in parameters if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)]
    return (
        tuple(x.name for x in named),
        tuple(x.name for x in named if x.name in read),
        tuple((x.name, x.default) for x in named if x.default is not x.empty),
        any(x.name in read for x in parameters if x not in named),
    )


@run_while_tracing
def _reads_sinks(host: Host) -> bool:
    return "sinks" in (*host.__code__.co_names, *host.__code__.co_consts)


def _why_not_understood(host: Host, module: Any, given: dict[str, Any]) -> str | None:
    for name in given:
        if name not in _ROLES and name not in _KEYWORDS:
            return f"the model's attention takes {name!r}, which attn8 does not know"
    differs = "the model's own attention function computes something that attn8 does not"
    if not isinstance(host, types.FunctionType) or any(x not in given for x in _ROLES[:3]):
        return differs
    query, key, mask = given["query"], given["key"], given.get("attention_mask")
    if query.ndim != 4 or (mask is not None and not mask.is_floating_point()):
        return differs
    if "scaling" not in given and getattr(module, "head_dim", query.shape[3]) != query.shape[3]:
        return differs
    has_sinks = _reads_sinks(host) and getattr(module, "sinks", None) is not None
    is_grouped = True if query.shape[1] != key.shape[1] else False  # noqa: SIM210  Not symbolic.
    return None if _agrees(host, tuple(given), is_grouped, has_sinks) else differs


def _as_sdpa(module: Any, given: dict[str, Any], reads_sinks: bool) -> dict[str, Any]:
    mask, bias = given.get("attention_mask"), given.get("position_bias")
    if bias is not None:
        mask = bias if mask is None else bias + mask
    call = {role: given[role] for role in _ROLES[:3]} | {
        "attn_mask": mask,
        "dropout_p": given.get("dropout", 0.0) if module.training else 0.0,
        "scale": given.get("scaling"),
        "enable_gqa": True,
    }
    if "softcap" in given:
        call["softcap"] = given["softcap"]
    if reads_sinks and getattr(module, "sinks", None) is not None:
        call["sinks"] = module.sinks.reshape(-1)
    return call


@run_while_tracing
def _agrees(host: Host, names: tuple[str, ...], is_grouped: bool, has_sinks: bool) -> bool:
    return _probe_in_a_thread(host, names, is_grouped, has_sinks)


@functools.cache
def _probe_in_a_thread(host: Host, *case: Any) -> bool:
    """A new thread has none of this one's modes, autocast or tracing."""
    if not _is_in_the_vocabulary(host):
        return False
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_probe, host, *case).result()


def _is_in_the_vocabulary(host: Host) -> bool:
    """A string may name an attribute, and a number or a comparison may single out long inputs."""
    code = host.__code__
    constants = [y for x in code.co_consts for y in (x if isinstance(x, tuple) else (x,))]
    known = (*_VOCABULARY, *_KEYWORDS_OF_CALLS, *_NUMBERS, None, ..., host.__doc__)
    return (
        _VOCABULARY.issuperset(code.co_names)
        and not code.co_freevars
        and all(x in known for x in constants)
        and all(x.opname != "COMPARE_OP" for x in dis.get_instructions(host))
        and all(x.argval in _NUMBERS for x in dis.get_instructions(host) if "SMALL_INT" in x.opname)
    )


def _probe(host: Host, names: tuple[str, ...], is_grouped: bool, has_sinks: bool) -> bool:
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    group = 2 if is_grouped else 1
    scores = (2, _PROBE_HEADS, _PROBE_QUERIES, _PROBE_KEYS)
    sharpness = torch.logspace(-1, 2, _PROBE_QUERIES, dtype=torch.float32)[:, None]
    samples = {
        "query": noise(*scores[:3], _PROBE_WIDTH) * sharpness,
        "key": noise(2, _PROBE_HEADS // group, _PROBE_KEYS, _PROBE_WIDTH),
        "value": noise(2, _PROBE_HEADS // group, _PROBE_KEYS, _PROBE_WIDTH),
        "attention_mask": 2 * noise(2, 1, *scores[2:]),
        "position_bias": noise(1, *scores[1:]),
        "scaling": 0.6,
        "dropout": 0.5,
        "softcap": 3.0,
    }
    module = types.SimpleNamespace(
        num_key_value_groups=group,
        head_dim=_PROBE_WIDTH,
        training=False,
        sinks=1 + noise(_PROBE_HEADS) if has_sinks else None,
    )
    given = {name: samples[name] for name in names}
    try:
        out = _call(host, module, given)[0].transpose(1, 2)
    except Exception:  # Whatever it is, the function needs more than attn8 knows of.
        return False
    want = exact(describe(**_as_sdpa(module, given, has_sinks))[0])[0]
    return out.shape == want.shape and relative_error(out, want) < 1e-4


def _weights_are_wanted(module: Any, kwargs: dict[str, Any]) -> bool:
    default = getattr(getattr(module, "config", None), "output_attentions", False)
    if kwargs.get("output_attentions", default):
        return True
    collector = getattr(output_capturing, "_active_collector", None)
    # While tracing, the collector is a plain attribute, and only if the model's root is traced.
    if torch.compiler.is_dynamo_compiling():
        collected = getattr(collector, "global_var", None)
    else:
        collected = collector and collector.get()
    return any("attentions" in name for name in collected or ())


def _call(host: Host, module: Any, given: dict[str, Any]) -> Any:
    """The reverse of `_bind`."""
    parameters = _signature(host)[0]
    roles = dict(zip(parameters, _ROLES, strict=False))
    arguments = {x: given.get(roles.get(x, x)) for x in parameters}
    return host(module, **arguments | {name: x for name, x in given.items() if name in _KEYWORDS})


def _weights(host: Host, module: Any, given: dict[str, Any], out: torch.Tensor) -> Any:
    """For a hook or a caller that reads them without having said so."""
    if torch.compiler.is_compiling():
        return _call(host, module, given)[1] if has_forward_hooks(module) else None
    # Copies, since the model may write to any of these before the weights are read.
    names = [name for name in _ATTRIBUTES if hasattr(module, name)]
    then = types.SimpleNamespace(**{name: snapshot(getattr(module, name)) for name in names})
    kept = {
        name: x if isinstance(x, CachedTensor) else snapshot(x)
        for name, x in (given | {"value": out.new_zeros(()).expand(given["value"].shape)}).items()
    }
    step = Step.now(lambda: _call(host, then, kept)[1], (), {}, out.device.type)
    return Deferred.of((step,), (*out.shape[:3], given["key"].shape[2]), out)
