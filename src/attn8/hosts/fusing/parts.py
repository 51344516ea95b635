"""What one block holds."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from attn8.blocks import guards
from attn8.blocks.run import Layer, Weights
from attn8.blocks.steps import UnfusableError
from attn8.hosts import classify, torch_nn
from attn8.hosts.fusing.arguments import transformers_host
from attn8.hosts.patch import has_own_forward, patch_of
from attn8.intercept.handler import Handler
from attn8.torch_private import forward_hooks, global_forward_hooks, is_compiled, tensors_by_name
from attn8.weights.coded import CodedWeight
from attn8.weights.layers import is_transposed_by

INDEX = "layer_idx"  # The one attribute in which the blocks of a kind differ.


class Parts:
    """It refers to the modules inside the block, but not to the block. Raises if it cannot fuse."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        host = transformers_host()
        hooks = [hook for name, x in modules.items() if name for hook in forward_hooks(x)]
        if any(global_forward_hooks) or not all(host and host.is_a_collector(x) for x in hooks):
            raise UnfusableError("it has a hook")
        self.modules = {name: x for name, x in modules.items() if name}
        if any(map(has_own_forward, modules.values())) or any(
            map(is_compiled, self.modules.values())
        ):
            raise UnfusableError("a part of it is compiled, or has a forward of its own")
        self.has_collectors = bool(hooks)
        self.handlers: dict[str, Handler] = {}
        self.layers: dict[str, Callable[[], Layer]] = {}
        self.tensors: dict[str, Tensor] = {}
        for name, module in modules.items():
            self._read(name, module)
        if not self.layers:
            raise UnfusableError("its linear layers stay float")
        indices = {vars(x).get(INDEX) for x in modules.values()} - {None}
        if len(indices) > 1:
            raise UnfusableError("its parts have different indices")
        self.index = next(iter(indices), None)
        # Whether a short call of attention is one that runs in floats.
        methods = [handler.method for handler in self.handlers.values()]
        self.is_usual = all(x.backend is None and x.precision != "fp8" for x in methods)
        self._settings = [(name, type(x), _settings(x)) for name, x in modules.items()]

    def _read(self, name: str, module: Any) -> None:
        for key, x in (item for table in tensors_by_name(module) for item in table.items()):
            if type(x) in (Tensor, nn.Parameter, CodedWeight):
                self.tensors[f"{name}.{key}".lstrip(".")] = x
            elif x is not None:
                raise UnfusableError("a weight is of another library's type")
        if (patch := patch_of(module)) is None or (handler := patch.handler) is None:
            return
        (precision, backend, _), caller = handler.method, handler.caller
        if type(handler) is not Handler or backend not in (None, "cpu"):
            raise UnfusableError("another backend was asked for")
        if patch.role.kind not in classify.OF_WEIGHTS:
            self.handlers[name] = handler
        transposed = is_transposed_by(type(module).forward)
        if precision != "exact" and patch.role.kind == classify.LINEAR and transposed is not None:
            given = module.weight, module.bias, transposed, precision, caller
            self.layers[name] = functools.partial(Layer, *given)
        elif precision != "exact" and torch_nn.is_plain_self_attention(module):
            policy = patch.installation.policy
            for key, pair in torch_nn.projections(module).items():
                if policy.linear and not policy.skips(f"{caller.name}.{key}"):
                    self.layers[f"{name}.{key}"] = functools.partial(
                        Layer, *pair, False, "auto", caller
                    )

    def kind(self) -> Any:
        """Equal for blocks that compute the same on their own weights."""
        tensors = [(name, x.shape, x.dtype) for name, x in self.tensors.items()]
        return *self._settings, *tensors, tuple(self.layers), tuple(self.handlers)

    def weights(self) -> Weights:
        layers = {name: make() for name, make in self.layers.items()}
        taken = {id(x) for layer in layers.values() for x in (layer.weight, layer.bias)}
        others = {name: x for name, x in self.tensors.items() if id(x) not in taken}
        if not all(x.is_cpu and type(x) is not CodedWeight for x in others.values()):
            raise UnfusableError("a weight is not on the CPU, or is coded outside a linear layer")
        return Weights(layers, others)


def _settings(module: nn.Module) -> Any:
    own = guards.attributes(module)
    return guards.frozen(own | {INDEX: own.get(INDEX) is not None}, [])
