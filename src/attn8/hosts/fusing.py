"""Decides for each call whether a block runs fused, and traces and checks its kind when needed."""

import functools
import sys
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attn8.backends.cpu import NO_KERNELS, machine
from attn8.blocks import guards, program
from attn8.blocks.run import Layer, Runner, Running, Weights
from attn8.blocks.steps import UnfusableError
from attn8.blocks.trace import PLAIN, Tracer
from attn8.dispatch.caller import Caller
from attn8.dispatch.decide import GRADIENTS
from attn8.dispatch.record import recorders
from attn8.hosts import classify, torch_nn
from attn8.hosts.patch import has_own_forward, patch_of
from attn8.hosts.twin import INDEX, Index, Twin
from attn8.intercept.handler import Handler
from attn8.intercept.mode import Interceptor, modes, run_under
from attn8.spec.method import Method
from attn8.torch_private import (
    forward_hooks,
    functions_disabled,
    global_forward_hooks,
    in_differentiated_function,
    in_forward_differentiation,
    is_compiled,
    is_traced,
    mode_count,
    tensors_by_name,
    tree_leaves,
    tree_map,
)
from attn8.weights.coded import CodedWeight
from attn8.weights.decide import why_exact
from attn8.weights.format import DTYPES
from attn8.weights.layers import is_transposed_by
from attn8.weights.multiply import Product, multiply

UNFUSED = object()  # In place of a result.

_MOST_TRACES, _MOST_SHAPES = 24, 4096  # Of one kind.
# Of what a block adds to its input, by the size of its floats. Rounding flips a few codes.
_MOST_DIFFERENCE = {4: 0.03, 2: 0.2}

_lock = threading.RLock()


class _Variant(NamedTuple):
    """A trace, and the sizes for which it holds."""

    takes: Callable[[list[Tensor]], bool]
    runner: Runner


@dataclass
class Kind:
    """What is known of the blocks that have the same classes, attributes and shapes."""

    code: guards.Watch
    # By the types of the arguments, and which of their sizes are one. A string says why not.
    variants: dict[Any, list[_Variant] | str] = field(default_factory=dict)
    by_shapes: dict[Any, Runner | str] = field(default_factory=dict)


class Block:
    """One block as it is now. It is thrown away when anything in it changes."""

    def __init__(self, block: nn.Module, kinds: dict[Any, Kind]) -> None:
        modules = dict(block.named_modules(remove_duplicate=False))
        host = _transformers()
        containers = [x for each in modules.values() for x in guards.containers_of(each)]
        self._watch = guards.Watch(
            [*containers, *global_forward_hooks, *(host.registries() if host else ())]
        )
        self._kinds = kinds
        self._modules = {name: x for name, x in modules.items() if x is not block}
        self._weights: Weights | None = None
        self._kind: Kind | None = None
        self.reason: str | None = None
        try:
            self._read(modules)
            self._kind = self._kind_for(block)
        except UnfusableError as error:
            self.reason = str(error)

    def is_current(self) -> bool:
        return self._watch.holds() and (self._kind is None or self._kind.code.holds())

    def _read(self, modules: dict[str, nn.Module]) -> None:
        host = _transformers()
        hooks = [hook for name, x in modules.items() if name for hook in forward_hooks(x)]
        self._collects = bool(hooks)
        if any(global_forward_hooks) or not all(host and host.is_a_collector(x) for x in hooks):
            raise UnfusableError("it has a hook")
        if any(map(has_own_forward, modules.values())) or any(map(is_compiled, modules.values())):
            raise UnfusableError("a part of it is compiled, or has a forward of its own")
        self._handlers: dict[str, Handler] = {}
        self._layers: dict[str, Callable[[], Layer]] = {}
        for name, module in modules.items():
            if (patch := patch_of(module)) is None or patch.handler is None:
                continue
            if type(patch.handler) is not Handler or patch.handler.method.backend not in (
                None,
                "cpu",
            ):
                raise UnfusableError("another backend was asked for")
            if patch.role.kind not in classify.OF_WEIGHTS:
                self._handlers[name] = patch.handler
        self._layers = _layers_of(modules)
        if not self._layers:
            raise UnfusableError("its linear layers stay float")
        self._tensors = {
            f"{name}.{key}".lstrip("."): x
            for name, module in modules.items()
            for table in tensors_by_name(module)
            for key, x in table.items()
            if x is not None
        }
        if not all(type(x) in (Tensor, nn.Parameter, CodedWeight) for x in self._tensors.values()):
            raise UnfusableError("a weight is of another library's type")
        indices = {vars(x).get(INDEX) for x in modules.values()} - {None}
        if len(indices) > 1:
            raise UnfusableError("it has several indices")
        self._index = next(iter(indices), None)
        self._description = [(name, type(x), self._settings(x)) for name, x in modules.items()]
        self._every_module = list(modules.values())[1:]

    def _settings(self, module: nn.Module) -> Any:
        own = guards.attributes(module)
        if own.get(INDEX) is not None:
            own[INDEX] = True
        return guards.frozen(own, [])

    def _kind_for(self, block: nn.Module) -> Kind:
        tensors = [(name, x.shape, x.dtype) for name, x in self._tensors.items()]
        names = tuple(self._layers), tuple(self._handlers)
        key = *self._description, *tensors, *names
        if key not in self._kinds or not self._kinds[key].code.holds():
            self._kinds[key] = Kind(guards.watch_code([block, *self._every_module]))
        return self._kinds[key]

    def call(self, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """Raises UnfusableError before anything has run."""
        if torch.is_grad_enabled() and any(x.requires_grad for x in self._tensors.values()):
            raise UnfusableError(GRADIENTS)
        if self._collects and _transformers().is_collecting():
            raise UnfusableError("outputs of its parts are wanted")
        weights = self._weights
        if weights is None or not weights.are_current():
            self._weights = None
            weights = self._read_weights()
            self._kind, self._weights = self._kind_for(block), weights
        tensors: list[Tensor] = []
        caches: list[Any] = []
        shapes = _signature((args, *kwargs.items()), tensors, caches, self._index)
        assert self._kind is not None
        runner = self._kind.by_shapes.get(shapes)
        if runner is None:
            with _lock:
                runner = self._runner_for(block, (args, kwargs), tensors, caches, shapes)
        if isinstance(runner, str):
            raise UnfusableError(runner)
        running = Running(
            self._modules | {"": block}, self._handlers, self._index, caches and caches[0]
        )
        return lambda: runner.run(tensors, weights, running, True)

    def _read_weights(self) -> Weights:
        layers = {name: make() for name, make in self._layers.items()}
        taken = {id(x) for layer in layers.values() for x in (layer.weight, layer.bias)}
        others = {name: x for name, x in self._tensors.items() if id(x) not in taken}
        if not all(x.is_cpu and type(x) is not CodedWeight for x in others.values()):
            raise UnfusableError("a weight is not on the CPU, or is not in a linear layer")
        return Weights(layers, others)

    def _runner_for(
        self, block: nn.Module, given: Any, tensors: list[Tensor], caches: list[Any], shapes: Any
    ) -> Runner | str:
        kind = self._kind
        assert kind is not None
        rough = _signature((given[0], *given[1].items()), [], [], self._index, _rough)
        variants = kind.variants.setdefault(rough, [])
        found: Runner | str | None = variants if isinstance(variants, str) else None
        found = found or next((x.runner for x in variants if x.takes(tensors)), None)  # type: ignore[union-attr]
        if found is None:
            try:
                if (
                    sum(len(x) for x in kind.variants.values() if isinstance(x, list))
                    + len(kind.variants)
                    > 2 * _MOST_TRACES
                ):
                    del kind.variants[rough]
                    return "its arguments vary too much"
                variants.append(variant := self._learn(block, given, tensors, caches))  # type: ignore[union-attr]
                found = variant.runner
            except UnfusableError as error:
                found = kind.variants[rough] = str(error)
        if len(kind.by_shapes) >= _MOST_SHAPES:
            kind.by_shapes.clear()
        found = _why_slower(tensors, self._weights) or found
        kind.by_shapes[shapes] = found
        return found

    def _learn(
        self, block: nn.Module, given: Any, tensors: list[Tensor], caches: list[Any]
    ) -> _Variant:
        first = next((i for i, x in enumerate(tensors) if x.ndim == 3), None)
        if first is None or len(caches) > 1 or not all(x.numel() for x in tensors):
            raise UnfusableError("it takes no [batch, tokens, channels]")
        saved, recorders.open = recorders.open, ()
        try:
            with warnings.catch_warnings(action="ignore"), torch.no_grad():
                tracer, result = self._trace(block, given)
                variant = _Variant(
                    tracer.shapes.test(),
                    Runner(program.build(tracer.items, result, tracer.registers), first),
                )
                self._check(block, given, tensors, variant.runner)
        except UnfusableError:
            raise
        except Exception as error:  # Whatever it is, the block's own forward still runs.
            raise UnfusableError(f"tracing it raised {error!r:.150}") from error
        finally:
            recorders.open = saved
        return variant

    def _trace(self, block: nn.Module, given: Any) -> tuple[Tracer, Any]:
        tracer, index = Tracer(), Index(self._index, True)
        twin = Twin(block, index, tracer.weight)
        assert self._weights is not None

        def linear(name: str, x: Tensor) -> Tensor:
            layer = self._weights.layers[name]  # type: ignore[union-attr]
            with functions_disabled():
                dtype = layer.weight.dtype
            return tracer.linear(name, x, layer.form.outputs, dtype)

        def within(name: str, forward: Any, *args: Any, **kwargs: Any) -> Any:
            outer, tracer.module = tracer.module, name
            result = forward(*args, **kwargs)
            tracer.module = outer
            return result

        self._replace_layers(twin, linear)
        for name, module in twin.modules.items():
            if name in self._handlers:
                twin.replace_forward(name, within, name, module.forward)
            if host := _transformers():
                vars(module)["_attn8_attend"] = functools.partial(
                    host.trace_attention, tracer, name
                )
        args, kwargs = _with_stand_ins(given, tracer.argument, index, tracer, None)
        before = twin.state()
        with tracer.tracing():
            result = twin.block.forward(*args, **kwargs)
        if twin.state() != before:
            raise UnfusableError("it keeps something in an attribute")
        return tracer, tracer.exported(result)

    def _replace_layers(self, twin: Twin, linear: Callable[[str, Tensor], Tensor]) -> None:
        for name, module in twin.modules.items():
            if torch_nn.is_plain_self_attention(module):
                twin.replace_forward(name, torch_nn.self_attention, module, name, linear)
            elif name in self._layers:
                twin.replace_forward(
                    name,
                    lambda own, input=None, x=None: linear(own, x if input is None else input),
                    name,
                )
        if isinstance(twin.block, nn.TransformerEncoderLayer):
            twin.replace_forward("", torch_nn.unfused_encoder_layer, twin.block)

    def _check(self, block: nn.Module, given: Any, tensors: list[Tensor], runner: Runner) -> None:
        """Against the block's own code, with the same 8-bit layers, on random hidden states."""
        weights, generator = self._weights, torch.Generator().manual_seed(0)
        assert weights is not None

        def random_like(x: Tensor) -> Tensor:
            if x.ndim == 3 and x.is_floating_point():
                return torch.randn(x.shape, generator=generator, device="cpu").to(x.dtype)
            return x

        def linear(name: str, x: Tensor) -> Any:
            layer = weights.layers[name]
            product = Product(x, layer.weight, layer.bias, layer.transposed)
            return multiply(product, Method(layer.precision, "cpu"), Caller())

        index, tensors = Index(self._index, False), [random_like(x) for x in tensors]
        twin = Twin(block, index, lambda _, x: x)
        self._replace_layers(twin, linear)
        keys = next((x.shape[3] for x in tensors if x.ndim == 4), None)
        results = []
        for is_fused in (False, True):
            queue, caches = iter(tensors), []
            args, kwargs = _with_stand_ins(given, lambda _: next(queue), index, None, keys, caches)  # noqa: B023
            running = Running(twin.modules, {}, self._index, caches and caches[0])
            result = (
                runner.run(tensors, weights, running, False)
                if is_fused
                else twin.block.forward(*args, **kwargs)
            )
            results.append(tree_leaves(result))
        start = next(x for x in tensors if x.ndim == 3)
        for want, got in zip(*results, strict=True):
            if isinstance(want, Tensor) and got is not want:
                if (got.shape, got.dtype) != (want.shape, want.dtype):
                    raise UnfusableError("its native steps gave another shape than its own code")
                size, want, got = want.itemsize, want.float().nan_to_num(), got.float().nan_to_num()
                added = (want - start).norm() if want.shape == start.shape else want.norm()
                rounding = 2 * torch.finfo(start.dtype).eps * want.norm()
                if (
                    not (got - want).norm()
                    <= _MOST_DIFFERENCE[size] * min(added, want.norm()) + rounding
                ):
                    raise UnfusableError("its native steps disagreed with its own code")


def _transformers() -> Any:
    if "attn8.hosts.transformers.route" not in sys.modules:
        return None
    if (host := sys.modules.get("attn8.hosts.transformers.blocks")) is None:
        from attn8.hosts.transformers import blocks as host
    return host


def _layers_of(modules: dict[str, nn.Module]) -> dict[str, Callable[[], Layer]]:
    found: dict[str, Callable[[], Layer]] = {}
    module: Any
    for name, module in modules.items():
        patch = patch_of(module)
        if patch is None or patch.handler is None or patch.handler.method.precision == "exact":
            continue
        caller, transposed = patch.handler.caller, is_transposed_by(type(module).forward)
        if patch.role.kind == classify.LINEAR and transposed is not None:
            own = module.weight, module.bias, transposed, patch.handler.method.precision, caller
            found[name] = functools.partial(Layer, *own)
        elif torch_nn.is_plain_self_attention(module):
            for key, pair in torch_nn.projections(module, name).items():
                found[key] = functools.partial(Layer, *pair, False, "auto", caller)
    return found


def _why_slower(tensors: list[Tensor], weights: Any) -> str | None:
    x = next((x for x in tensors if x.ndim == 3), None)
    if x is None or any(type(layer.weight) is CodedWeight for layer in weights.layers.values()):
        return None
    return why_exact(x.shape[:2].numel(), sys.maxsize, x.dtype, weights.isa, None)


def _rough(x: Tensor) -> Any:
    return x.dtype, *[min(size, 2) for size in x.shape]


def _signature(
    nest: Any, tensors: list[Any], caches: list[Any], index: Any, describe: Any = None
) -> Any:
    """All that a trace may depend on. Collects the tensors and caches on its way."""
    found: list[Any] = []
    for x in nest:
        kind = type(x)
        if kind is Tensor or kind is nn.Parameter:
            if (
                not x.is_cpu
                or x.is_nested
                or x.is_neg()
                or (x.requires_grad and torch.is_grad_enabled())
            ):
                raise UnfusableError(
                    "an argument is not a plain tensor on the CPU, or needs gradients"
                )
            tensors.append(x)
            found.append(describe(x) if describe else (x.shape, x.dtype))
        elif kind in PLAIN:
            found.append(x if kind is str else (kind, x))
        elif kind is tuple or kind is list:
            found.append((kind, _signature(x, tensors, caches, index, describe)))
        elif (host := _transformers()) and (own := host.describe_cache(x, index)):
            caches.append(x)
            found.append(own)
        else:
            raise UnfusableError(f"it takes a {kind.__name__}")
    return tuple(found)


def _with_stand_ins(
    given: Any, tensor_for: Any, index: Index, tracer: Any, keys: Any, caches: Any = None
) -> Any:
    def stand_in(x: Any) -> Any:
        if isinstance(x, Tensor) or type(x) in PLAIN:
            return tensor_for(x) if isinstance(x, Tensor) else x
        cache = _transformers().StandIn(x, index, tracer, keys)
        if caches is not None:
            caches.append(cache)
        return cache

    return tree_map(stand_in, given)


def run_fused(patch: Any, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The block's result, or UNFUSED."""
    module, caller = target.module(), patch.handler.caller
    try:
        if reason := _why_not_now():
            raise UnfusableError(reason)
        block = target.state.get("block")
        if block is None or not block.is_current():
            block = target.state["block"] = Block(module, patch.installation.kinds)
        if block.reason:
            raise UnfusableError(block.reason)
        given = module, args, kwargs
        run = run_under(None, block.call, given, {}) if mode_count() else block.call(*given)
    except UnfusableError as error:
        caller.unfused[str(error)] += 1
        return UNFUSED
    result = run_under(None, run, (), {}) if mode_count() else run()
    caller.block_calls += 1
    caller.notices.met_attention = True
    return result


def _why_not_now() -> str | None:
    if NO_KERNELS:
        return NO_KERNELS
    if is_traced() or (mode_count() and [type(x) for x in modes()] != [Interceptor]):
        return "it runs under a tracer or another mode"
    if torch.is_autocast_enabled("cpu"):
        return "autocast is on"
    return GRADIENTS if in_forward_differentiation() or in_differentiated_function() else None
