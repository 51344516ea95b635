"""Reads a module's source to tell whether its own code can call attention.

Watching for attention costs on every op, so it is kept to the modules that need it. Whatever this
reader cannot follow counts as needing it.
"""

import ast
import builtins
import functools
import inspect
import linecache
import re
import textwrap
import tokenize
import types
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from attn8.hosts.patch import has_own_forward

_SDPA_NAMES = {"scaled_dot_product_attention", "multi_head_attention_forward"}
_PRODUCTS = {"matmul", "bmm", "baddbmm", "einsum"}
_PLAIN_METHODS = {name for kind in (torch.Tensor, list, dict, str) for name in dir(kind)} - {
    "apply"
}
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
# These call attention under its own name, if at all, so what they call unseen is no attention.
_OPEN_BOOKS = ("transformers.", "sentence_transformers.")
_NOT_FOLLOWED = ("torch", "math", "builtins", "einops", "numpy", "typing", "warnings", "logging")
_MOST_FUNCTIONS = 60
_UNKNOWN = object()


@dataclass
class Reading:
    names_sdpa: bool = False
    calls_unseen_code: bool = False
    asks_for_a_function: bool = False  # From the registry of transformers.
    may_write_out: bool = False  # Whether it has two products and a softmax.
    writes_attention_out: bool = False  # Whether its name says that these are attention.

    @property
    def may_call_sdpa(self) -> bool:
        return self.names_sdpa or self.calls_unseen_code


class _Use(NamedTuple):
    path: tuple[str, ...]  # Such as self, layers, []. An expression that has no name begins with ?.
    is_called: bool


class _Code(NamedTuple):
    uses: list[_Use]
    loops: dict[str, tuple[str, ...]]  # The locals that are only ever items of this path.
    products: int


def is_torchs_own(module: nn.Module) -> bool:
    home = getattr(type(module).forward, "__module__", None) or ""
    return isinstance(module, torch.jit.ScriptModule) or (
        home.startswith("torch.nn.") and not has_own_forward(module)
    )


def read(module: nn.Module) -> Reading:
    reader = _Reader(module)
    reader.follow(module.forward, None, lenient=False)
    reading, names = reader.reading, reader.names
    reading.asks_for_a_function = "get_interface" in names
    reading.names_sdpa |= bool(names & _SDPA_NAMES) or (
        "ALL_ATTENTION_FUNCTIONS" in names and not reading.asks_for_a_function
    )
    # Small modules may each hold a part of it.
    helpers = [x for x in module.children() if next(x.parameters(), None) is None]
    has_softmax = any(isinstance(x, nn.Softmax) for x in helpers) or _has_softmax(names)
    is_named = re.search("att(n|en)|mha", type(module).__name__.lower()) is not None
    reading.writes_attention_out = is_named and has_softmax and reader.products >= 2
    products = reader.products
    for helper in helpers:
        if not is_torchs_own(helper) and next(helper.children(), None) is None:
            part = _Reader(helper)
            part.follow(helper.forward, None, lenient=True)
            if part.products < 2:
                products += part.products * (1 if reader.products else 2)
                has_softmax |= _has_softmax(part.names)
    reading.may_write_out = has_softmax and products >= 2
    return reading


def _has_softmax(names: set[str]) -> bool:
    return any("softmax" in name.lower() for name in names)


class _Reader:
    def __init__(self, module: nn.Module) -> None:
        self.reading, self.products = Reading(), 0
        self.names: set[str] = set()
        self._module = module
        self._followed: set[tuple[int, int]] = set()

    def follow(self, target: Any, owner: Any, lenient: bool) -> None:
        """Takes in what calling the target would do. A function's first argument is the owner."""
        if isinstance(target, types.MethodType):
            target, owner = target.__func__, target.__self__
        elif isinstance(target, types.BuiltinMethodType):  # As Function.apply is in newer torch.
            owner = target.__self__
        if getattr(target, "__name__", None) in _SDPA_NAMES:
            self.reading.names_sdpa = True
        elif isinstance(target, nn.Module):
            self._doubt(lenient or any(target is part for part in self._module.modules()))
        elif (wrapped := getattr(target, "__wrapped__", None)) is not None:
            if isinstance(target, types.FunctionType):
                self._read_function(target, owner, lenient=True)  # It calls what it wraps.
            self.follow(wrapped, owner, lenient)
        elif isinstance(target, functools.partial):
            self.follow(target.func, None, lenient)
        elif isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
            self.follow(inspect.getattr_static(owner, "forward"), None, lenient)
        elif isinstance(target, types.FunctionType):
            self._read_function(target, owner, lenient)
        else:
            self._doubt(lenient or isinstance(target, type) or inspect.isroutine(target))

    def _doubt(self, is_harmless: bool) -> None:
        self.reading.calls_unseen_code |= not is_harmless

    def _read_function(self, function: types.FunctionType, owner: Any, lenient: bool) -> None:
        home = function.__globals__.get("__name__") or ""
        if home == "torch.utils.checkpoint":
            return self._doubt(lenient)
        in_open_book = home.startswith(_OPEN_BOOKS)
        is_a_helper = in_open_book and ".models." not in home
        if is_a_helper or (home.partition(".")[0] in _NOT_FOLLOWED and "fx" not in home):
            return None
        if (id(function), id(owner)) in self._followed:
            return None
        self._followed.add((id(function), id(owner)))
        code, lenient = _parse(function.__code__), lenient or in_open_book
        if code is None or len(self._followed) > _MOST_FUNCTIONS:
            self.names.update(function.__code__.co_names)
            return self._doubt(lenient)
        self.products += code.products
        for use in code.uses:
            self.names.update(use.path)
            self._take(use, function, code, owner, lenient)
        return None

    def _take(self, use: _Use, function: Any, code: _Code, owner: Any, lenient: bool) -> None:
        path = use.path
        if path[0] in code.loops:
            path = (*code.loops[path[0]], "[]", *path[1:])
        if path[0] == "super()" and owner is not None and len(path) == 2:
            for base in type(owner).__mro__:
                if path[1] in vars(base):
                    self.follow(vars(base)[path[1]], owner, lenient)
            return
        for target in _resolve(path, function, owner):
            if target is _UNKNOWN:
                is_plain_method = len(path) > 1 and path[-1] in _PLAIN_METHODS
                self._doubt(lenient or not use.is_called or is_plain_method)
            elif use.is_called or (callable(target) and not lenient):
                # A function that is only handed on may be called by whoever gets it.
                self.follow(target, None, lenient)


def _resolve(path: tuple[str, ...], function: types.FunctionType, owner: Any) -> list[Any]:
    """What the path may stand for when the function runs."""
    code, (name, *steps) = function.__code__, path
    if owner is not None and code.co_argcount and name == code.co_varnames[0]:
        targets = [owner]
    elif name in code.co_freevars and function.__closure__:
        targets = [_content(function.__closure__[code.co_freevars.index(name)])]
    elif name in code.co_varnames or name in code.co_cellvars:
        targets = [_UNKNOWN]
    else:
        targets = [function.__globals__.get(name, vars(builtins).get(name, _UNKNOWN))]
    for step in steps:
        targets = [found for target in targets for found in _step(target, step)]
    return targets


def _content(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNKNOWN


def _step(target: Any, step: str) -> list[Any]:
    if step == "[]":
        return list(target.children()) if isinstance(target, _CONTAINERS) else [_UNKNOWN]
    # Reading a property, or the attribute of a lazy module, could do anything.
    static = inspect.getattr_static(target, step, _UNKNOWN)
    if isinstance(static, property | functools.cached_property) or target is _UNKNOWN:
        return [_UNKNOWN]
    if static is _UNKNOWN:
        children = target.named_children() if isinstance(target, nn.Module) else ()
        return [dict(children).get(step, _UNKNOWN)]
    return [getattr(target, step, _UNKNOWN)]


@functools.lru_cache(maxsize=4096)
def _parse(code: types.CodeType) -> _Code | None:
    # inspect.getsource would first look at every module that is loaded.
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    try:
        (definition,) = ast.parse(textwrap.dedent("".join(inspect.getblock(lines)))).body
    except (ValueError, SyntaxError, tokenize.TokenError):
        return None
    if not isinstance(definition, ast.FunctionDef) or definition.name != code.co_name:
        return None
    nodes = [node for statement in definition.body for node in ast.walk(statement)]
    called = {id(node.func) for node in nodes if isinstance(node, ast.Call)}
    inner = {id(node.value) for node in nodes if isinstance(node, ast.Attribute | ast.Subscript)}
    uses = [
        _Use(_path(node), id(node) in called)
        for node in nodes
        if id(node) in called
        or (isinstance(node, ast.Name | ast.Attribute) and id(node) not in inner)
    ]
    products = sum(isinstance(node, ast.MatMult) for node in nodes)
    products += sum(use.is_called and use.path[-1] in _PRODUCTS for use in uses)
    return _Code(uses, _loops(nodes, inspect.getargs(code).args), products)


def _path(node: ast.AST) -> tuple[str, ...]:
    match node:
        case ast.Name(id=name):
            return (name,)
        case ast.Attribute(value=inner, attr=name):
            return (*_path(inner), name)
        case ast.Subscript(value=inner, slice=index):
            return _path(inner) if isinstance(index, ast.Slice) else (*_path(inner), "[]")
        case ast.Call(func=ast.Name(id="super")):
            return ("super()",)
    return ("?",)


def _loops(nodes: list[ast.AST], arguments: list[str]) -> dict[str, tuple[str, ...]]:
    stored = [x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)]
    loops = {}
    for node in nodes:
        match node:
            case (
                ast.For(target=ast.Name(id=name), iter=items)
                | ast.For(
                    target=ast.Tuple(elts=[_, ast.Name(id=name)]),
                    iter=ast.Call(func=ast.Name(id="enumerate"), args=[items]),
                )
            ) if stored.count(name) == 1 and name not in arguments:
                loops[name] = _path(items)
    return loops
