"""What `apply` puts on a module: a patch, and on some a wrapper around the forward.

Both are attributes of the instance, so the class and every other model stay as they are.
"""

import functools
import inspect
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_compiling

from attn8.dispatch.caller import Caller, Notices
from attn8.hosts.policy import Policy
from attn8.hosts.structure import Structure
from attn8.intercept.handler import Handler
from attn8.spec.method import Method
from attn8.torch_private import REPLICATE

Forward = Callable[..., Any]

_OF_A_FUNCTION = ("__name__", "__qualname__", "__code__", "__annotations__", "__globals__")


@dataclass(eq=False)
class Installation:
    """One call of `apply`. All its patches share it."""

    policy: Policy
    notices: Notices
    make_handler: Callable[[Method, Caller], Handler] = Handler
    programs: dict[str, Any] = field(default_factory=dict)  # Which its fused blocks share.


class Role(NamedTuple):
    """What `classify` makes of a module."""

    kind: str  # Names its runner.
    watches: bool = False  # Whether its own code can call SDPA.
    asks: bool = False  # Whether it asks transformers for an attention function.
    writes_out: bool = False  # Whether its name says that its products and softmax are attention.
    is_block: bool = False  # Whether it may run fused.
    is_stack: bool = False  # Whether it holds a list of blocks, which may run as one program.
    is_padded: bool = False  # Whether it is a whole model of transformers that has such blocks.
    is_scope: bool = False  # Whether images may stay pending between the convolutions in it.
    is_foldable: bool = False  # Whether it is a norm or an upsampler beside a convolution.


@dataclass(eq=False)
class Patch:
    installation: Installation
    role: Role
    handler: Handler | None  # None once removed, for a wrapper that another library has built upon.
    is_root: bool = False
    replaced: Forward | None = None  # The instance's own forward, if it had one.
    runners: tuple[Forward, ...] = ()  # Each calls the next: a root's, its role's, its kind's.
    structure: Structure | None = None  # A root's, as it was when it was last classified.

    def attach(self, module: nn.Module, runner: Forward | None) -> None:
        attributes = vars(module)
        attributes["_attn8"] = self
        if runner is None:
            return
        self.replaced = attributes.get("forward")
        is_a_method = inspect.isfunction(inspect.getattr_static(type(module), "forward", None))
        is_fixed = self.replaced is not None or not is_a_method
        target = Target(module, module.forward if is_fixed else None)
        if not is_fixed:
            attributes[REPLICATE] = target
        attributes["forward"] = Wrapper(runner, self, target)

    def detach(self, module: nn.Module, keeps_state: bool = False) -> Callable[[], None]:
        """The function that it returns puts the same objects back."""
        attributes, names = vars(module), ["_attn8"]
        if type(attributes.get(REPLICATE)) is Target:
            names.append(REPLICATE)
        if self.wraps(module):
            names.append("forward")
        taken = {name: attributes.pop(name) for name in names}
        if type(wrapper := taken.get("forward")) is Wrapper and not keeps_state:
            wrapper.args[1].state.clear()
        if "forward" in taken and self.replaced is not None:
            attributes["forward"] = self.replaced
        handler, self.handler = self.handler, None

        def put_back() -> None:
            attributes.update(taken)
            self.handler = handler

        return put_back

    def wraps(self, module: nn.Module) -> bool:
        """Whether the module's forward is this patch's wrapper, with no other around it."""
        forward = vars(module).get("forward")
        return isinstance(forward, functools.partial) and next(iter(forward.args), None) is self


class Target:
    """What a wrapper wraps: a fixed function, or else the forward that the class has at the time.

    It refers to the module weakly, or `del model` would free nothing until the next collection.
    It does hold the module's attributes, so that a forward which outlives its module still runs.
    """

    def __init__(self, module: nn.Module, fixed: Forward | None = None) -> None:
        self._class, self._attributes, self.fixed = type(module), vars(module), fixed
        self._namespaces = [vars(base) for base in self._class.__mro__]
        self.class_name = self._class.__name__
        self.state: dict[Any, Any] = {}  # A runner's, which may refer to the attributes.
        self._module = weakref.ref(module, functools.partial(_let_go, self._attributes, self.state))

    def is_alive(self) -> bool:
        return self._module() is not None

    def module(self) -> Any:
        module = self._module()
        if module is None:
            module = object.__new__(self._class)
            object.__setattr__(module, "__dict__", self._attributes)
        return module

    def forward(self) -> Forward:
        if self.fixed is not None:
            return self.fixed
        module = self.module()
        if not is_compiling():
            return types.MethodType(type(module).forward, module)
        # Dynamo reads no attribute of a class that is allowed in its graphs, as diffusers' are.
        for namespace in self._namespaces:
            if "forward" in namespace:
                break
        return functools.partial(namespace["forward"], module)

    def __call__(self) -> nn.Module:
        """A replica for nn.DataParallel, which would otherwise run the original's weights."""
        module = self.module()
        replica: nn.Module = getattr(type(module), REPLICATE)(module)
        if type(wrapper := vars(module).get("forward")) is Wrapper:
            target = vars(replica)[REPLICATE] = Target(replica)
            vars(replica)["forward"] = Wrapper(wrapper.func, wrapper.args[0], target)
        return replica


def _let_go(attributes: dict[str, Any], state: dict[Any, Any], _: object) -> None:
    state.clear()
    for name in ("forward", REPLICATE):
        attributes.pop(name, None)


class Wrapper(functools.partial[Any]):
    """A runner with its patch and target. To `inspect` and hosts it looks like the forward."""

    def __getattr__(self, name: str) -> Any:
        if not (self.args and name in (*_OF_A_FUNCTION, "__wrapped__")):
            raise AttributeError(name)
        inner = self.args[1].forward()
        return inner if name == "__wrapped__" else getattr(inner, name)


def patch_of(module: Any) -> Patch | None:
    return module.__dict__.get("_attn8") if isinstance(module, nn.Module) else None


def handler_of(module: Any) -> Handler | None:
    patch = patch_of(module)
    return None if patch is None else patch.handler


def has_own_forward(module: nn.Module) -> bool:
    """Whether anyone but attn8 has given this instance a forward."""
    patch = patch_of(module)
    if patch is not None and patch.wraps(module):
        return patch.replaced is not None
    return "forward" in vars(module)


def without_patch(module: nn.Module) -> dict[str, Any]:
    """Its attributes, less those that attn8 has given it."""
    own = (Patch, Wrapper, Target)
    return {name: x for name, x in vars(module).items() if not issubclass(type(x), own)}
