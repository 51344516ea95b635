"""What attn8 needs of torch's private interface. Each name here has a test of its own."""

import sys
import types
import uuid
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import _disable_current_modes, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map

Function = TypeVar("Function", bound=Callable[..., Any])

# Other libraries replace the attribute of torch.nn.functional; a mode is shown this one.
builtin_sdpa: Callable[..., torch.Tensor] = torch._C._nn.scaled_dot_product_attention

# The stack of function modes. These are single C calls, which Ctrl-C cannot cut in half.
mode_count: Callable[[], int] = torch._C._len_torch_function_stack
mode_at: Callable[[int], Any] = torch._C._get_function_stack_at
push_mode: Callable[[Any], None] = torch._C._push_on_torch_function_stack
pop_mode: Callable[[], Any] = torch._C._pop_torch_function_stack

subclasses_disabled: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass
functions_disabled: Callable[[], Any] = torch._C.DisableTorchFunction  # Modes as well.
without_dispatch_modes: Callable[[], Any] = _disable_current_modes

# That function, less its check for modes. torch.overrides.redispatch_function does the same, but
# not under torch.compile, nor in every torch that attn8 supports.
multi_head_body = types.FunctionType(
    functional.multi_head_attention_forward.__code__,
    {name: x for name, x in vars(functional).items() if name != "__name__"}
    | {"has_torch_function": lambda _: False},
    argdefs=functional.multi_head_attention_forward.__defaults__,
)


def unfused_encoder_layer(
    layer: Any,
    src: torch.Tensor,
    src_mask: Any = None,
    src_key_padding_mask: Any = None,
    is_causal: bool = False,
) -> torch.Tensor:
    """What a TransformerEncoderLayer computes off its fused path."""
    masks = [
        functional._canonical_mask(x, "mask", None, "", src.dtype, check_other=False)
        for x in (src_mask, src_key_padding_mask)
    ]
    if layer.norm_first:
        x = src + layer._sa_block(layer.norm1(src), *masks, is_causal)
        return x + layer._ff_block(layer.norm2(x))  # type: ignore[no-any-return]
    x = layer.norm1(src + layer._sa_block(src, *masks, is_causal))
    return layer.norm2(x + layer._ff_block(x))  # type: ignore[no-any-return]


assert_on_device: Callable[[torch.Tensor, str], None] = torch._assert_async

children_by_name: Callable[[nn.Module], dict[str, nn.Module | None]] = attrgetter("_modules")

# What nn.DataParallel calls on each module to copy it.
REPLICATE = "_replicate_for_data_parallel"


def run_while_tracing(function: Function) -> Function:
    """torch.compiler.assume_constant_result, without the seconds that importing Dynamo takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def _tracer() -> Any:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return InstructionTranslator.current_tx()


@run_while_tracing
def may_break_graph() -> bool:
    """Whether the code that Dynamo is tracing may leave the graph."""
    return not (_tracer().one_graph or getattr(_tracer(), "error_on_graph_break", False))


def _traced_operations() -> Iterator[Any]:
    """The nodes of Dynamo's graph, latest first, less those that give sizes."""
    for node in reversed(_tracer().output.current_tracer.graph.nodes):
        if not isinstance(node.meta.get("example_value"), int | torch.SymInt | torch.Size):
            yield node


def _memory_of(node: Any) -> str:
    x = node.meta.get("example_value")
    is_dense = isinstance(x, torch.Tensor) and x.layout is torch.strided
    return str(x.untyped_storage()._cdata) if is_dense else ""


@run_while_tracing
def last_traced() -> tuple[str, str]:
    """Names for the operation that Dynamo traced last, and for its result's memory."""
    node = next(_traced_operations())  # Dynamo changes its own name for it.
    return node.meta.setdefault("attn8", uuid.uuid4().hex), _memory_of(node)


@run_while_tracing
def may_have_used(memory: str, since: str) -> bool:
    """Whether a later operation than that one may have taken a tensor in this memory."""
    for node in _traced_operations():
        if node.meta.get("attn8") == since:
            return False
        if any(_memory_of(x) == memory for x in node.all_input_nodes):
            break
    return True


def outside_graphs(function: Function) -> Function:
    """torch.compiler.disable, without importing Dynamo until it is called."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined,return-value]


def only_inlined(function: Function) -> Function:
    """Dynamo traces it within a graph, but starts no graph in it, or in what it calls."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def is_transformed() -> bool:
    """Whether vmap, grad or another transform of torch.func is at work."""
    return bool(torch._C._are_functorch_transforms_active())


jit_tracing_state: Callable[[], Any] = torch._C._get_tracing_state


def is_jit_tracing() -> bool:
    return not torch.compiler.is_compiling() and torch._C._get_tracing_state() is not None


def is_traced() -> bool:
    """Whether something other than a kernel is to receive torch's operators."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )


def in_forward_differentiation() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def in_differentiated_function() -> bool:
    """Whether this is the forward of an autograd.Function with an input that needs gradients.

    Gradients are off there, yet the pass belongs to training: reentrant checkpointing works so.
    """
    if torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return False
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        if _is_differentiated(frame):
            return True
        frame = frame.f_back
    return False


def _is_differentiated(frame: types.FrameType) -> bool:
    """A Function's forward takes its context first, or else only the inputs."""
    code = frame.f_code
    first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    if isinstance(first, torch.autograd.function.BackwardCFunction):
        return any(first.needs_input_grad)
    if code.co_name != "forward" or isinstance(first, nn.Module):
        return False
    held = tree_leaves([*frame.f_locals.values()])
    return any(isinstance(x, torch.Tensor) and x.requires_grad for x in held)


# Whether the storage still has the mark of `mark_unwritten`.
is_unwritten: Callable[[torch.Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]


def mark_unwritten(x: torch.Tensor) -> torch.Tensor | None:
    """Makes the storage copy-on-write, if it can be, and gives a tensor that shares its memory.

    Once that is gone, the storage's owner writes without a copy.
    """
    try:
        return torch._lazy_clone(x.detach())
    except RuntimeError:
        return None


def swap_memory(storage: torch.UntypedStorage, other: torch.UntypedStorage) -> bool:
    """For every tensor on the two storages. False if this torch cannot."""
    if not hasattr(storage, "_swap_data_ptr_"):
        return False
    storage._swap_data_ptr_(other)
    return True


storage_address: Callable[[torch.Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]


def users_of(x: torch.Tensor) -> tuple[int, int]:
    """How many tensors are on its storage, and how many holders it has itself."""
    return torch._C._storage_Use_Count(x.untyped_storage()._cdata) - 1, x._use_count()  # type: ignore[attr-defined]


def is_alias(x: torch.Tensor, other: torch.Tensor) -> bool:
    return bool(torch._C._is_alias_of(x, other))  # type: ignore[attr-defined]


def view_base(x: torch.Tensor) -> torch.Tensor | None:
    return x._base


def is_fake(x: torch.Tensor) -> bool:
    return isinstance(x, torch._subclasses.FakeTensor)


def tensor_without_data(
    cls: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, *view: Any
) -> Any:
    """A view is its strides and offset."""
    x = torch.Tensor._make_wrapper_subclass(cls, shape, *view, dtype=dtype, device=device)  # type: ignore[misc]
    torch._C._set_throw_on_mutable_data_ptr(x)
    return x


_aten = torch.library.Library("aten", "IMPL")
_refusals: dict[type, str] = {}


def refuse_as_data(cls: type, message: str) -> None:
    """torch would let `x.data = y` give a plain tensor the null pointer of one without data."""
    if not _refusals:  # Only subclasses and modes reach this key.
        _aten.impl("_has_compatible_shallow_copy_type", _can_be_data, "PythonTLSSnapshot")
    _refusals[cls] = message


def _can_be_data(x: torch.Tensor, data: torch.Tensor) -> Any:
    if type(data) in _refusals and type(x) is not type(data):
        raise TypeError(_refusals[type(data)])
    with torch._C.DisableTorchFunction():  # As in torch's own call.
        return torch.ops.aten._has_compatible_shallow_copy_type.default.decompose(x, data)


no_function_handling: Any = torch._C._disabled_torch_function_impl


def take_over(x: torch.Tensor, result: torch.Tensor) -> None:
    """Turns the object x into a plain tensor on the result's memory.

    C++ that still holds what x was, as TorchScript may, finds x in its attribute `became`.
    """
    alias = result.detach()
    torch._C._swap_tensor_impl(x, alias)
    alias.__class__, x.__class__ = x.__class__, torch.Tensor
    vars(x).clear()
    vars(alias)["became"] = x


def sdpa_kernel_for(*args: Any, **kwargs: Any) -> SDPBackend:
    """Takes the arguments of SDPA."""
    return SDPBackend(torch._fused_sdp_choice(*args, **kwargs))


# Of the operands that SDPA's fused kernels take.
FUSED_RANKS = (3, 4) if torch.__version__ >= "2.14" else (4,)


def more_graphs(factor: int) -> Any:
    """A context in which torch.compile keeps so many times more graphs of one function."""
    config = torch._dynamo.config
    return config.patch(recompile_limit=factor * config.recompile_limit)


def compile_with_inductor(
    graph: Any, inputs: Any, mode: str | None = None, options: dict[str, Any] | None = None
) -> Any:
    from torch._inductor import list_mode_options
    from torch._inductor.compile_fx import compile_fx

    settings = (list_mode_options(mode) if mode else {}) | (options or {})
    return compile_fx(graph, inputs, config_patches=settings)


# The module and the name of the function with which export takes a subclass's parameters apart.
SUBCLASS_UNWRAPPING = (
    "torch._functorch._aot_autograd.subclass_parametrization",
    "unwrap_tensor_subclass_parameters",
)


def is_compile_shell(module: nn.Module) -> bool:
    """Whether this is what torch.compile(module) returns."""
    return "_orig_mod" in module._modules


def without_compile_shells(name: str) -> str:
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def is_compiled(module: nn.Module) -> bool:
    return is_compile_shell(module) or module._compiled_call_impl is not None


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks)


def forward_hooks(module: nn.Module) -> list[Any]:
    return [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]


global_forward_hooks = (
    nn.modules.module._global_forward_hooks,
    nn.modules.module._global_forward_pre_hooks,
)
# Among a module's attributes: its parameters, buffers and children; its hooks; its compiled call.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
COMPILED_CALL = "_compiled_call_impl"
# A module's `__call__`, and the method in which that runs hooks and the forward.
module_calls = {name: vars(nn.Module)[name] for name in ("_wrapped_call_impl", "_call_impl")}


def is_replica(module: nn.Module) -> bool:
    """Whether nn.DataParallel has made it, for one call."""
    return bool(vars(module).get("_is_replica"))


def remove_pre_hook(module: nn.Module, hook: object) -> None:
    """A hook's handle does not survive a copy of the module."""
    for key in [key for key, other in module._forward_pre_hooks.items() if other is hook]:
        del module._forward_pre_hooks[key]


def add_state_hooks(module: nn.Module, hook: Callable[..., None]) -> None:
    """It gets the module, the state dict and its prefix, after saving and before loading."""
    module._register_state_dict_hook(hook)
    module._register_load_state_dict_pre_hook(hook, with_module=True)


def remove_state_hooks(module: nn.Module, kind: type) -> None:
    for hooks in (module._state_dict_hooks, module._load_state_dict_pre_hooks):
        for key in [key for key, x in hooks.items() if type(getattr(x, "hook", x)) is kind]:
            del hooks[key]


# Makes a subclass's result the view of its argument that the operator promises.
with_aliasing_of: Callable[..., Any] = return_and_correct_aliasing


def operator_name(operator: Any) -> str:
    return operator._opname  # type: ignore[no-any-return]


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def written_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    given = dict(zip(argument_names(operator), args, strict=False)) | kwargs
    written = (x for x in operator._schema.arguments if x.alias_info and x.alias_info.is_write)
    return [given[x.name] for x in written if x.name in given]
