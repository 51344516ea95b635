"""Makes a copy of a forward whose `for` loops offer each turn to attn8 before they run it.

    for item in (turns := loop.start(self, ITEMS)).items:
        if (assigned := turns.run(item, locals())) is not None:
            ...  # Each variable that it names gets its value.
            continue
        TARGET = item
        BODY

The source must compile to the very code that the function has, or else there is no copy.
"""

import ast
import inspect
import linecache
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from attn8.blocks.guards import MISSING, Guards

_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
# These leave the loop, or bind a variable otherwise than by assigning to its name.
_UNFOLLOWED = (ast.Return, ast.Delete, ast.Import, ast.ImportFrom, ast.Match, ast.ExceptHandler)
# These would see the variables that the copy adds.
_INTROSPECTION = {"locals", "vars", "dir", "eval", "exec"}
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MARK, _TURN = "attn8 loop", "_attn8_turn"

_LOOP = """
for _attn8_item in (_attn8_turns := {mark!r}.start({module}, ITEMS)).items:
    if (_attn8_assigned := _attn8_turns.run(_attn8_item, {mark!r}.variables())) is not None:
        {assignments}
        continue
    TARGET = _attn8_item
"""
_ASSIGNMENT = "if {0!r} in _attn8_assigned: {0} = _attn8_assigned[{0!r}]"
# A bare `except` looks up no name, which a capture would replace.
_ONE_TURN = """
def _attn8_turn(_attn8_item, _attn8_given):
    {loads}
    for TARGET in (_attn8_item,):
        BODY
    else:
        _attn8_found = {{}}
        {stores}
        return _attn8_found
"""
_LOAD = "if {0!r} in _attn8_given: {0} = _attn8_given[{0!r}]"
_STORE = "try: _attn8_found[{0!r}] = {0}\n        except: pass"


class Body(NamedTuple):
    """Of one loop."""

    # Gets an item and a dict of variables. Gives those that it assigns, or None after `break`.
    turn: types.FunctionType
    module: str  # The name of the forward's first argument.
    reads: tuple[str, ...]  # The other variables that it may read.


def with_loops(forward: Any, make_loop: Callable[[Body], Any], guards: Guards) -> Any:
    """None if it has no such loop. The copy stands for the forward while the guards hold."""
    if type(forward) is not types.FunctionType:
        return None
    code, cells = guards.field(forward, "__code__"), [*(forward.__closure__ or ())]
    if (inner := vars(forward).get("__wrapped__")) is None:
        code = _rewritten(forward, make_loop)
    else:  # A decorator, which is copied to call the copy.
        places = [i for i, x in enumerate(cells) if guards.field(x, "cell_contents") is inner]
        if len(places) != 1 or (own := with_loops(inner, make_loop, guards)) is None:
            return None
        cells[places[0]] = types.CellType(own)
    if code is None:
        return None
    defaults = guards.field(forward, "__defaults__")
    function = types.FunctionType(code, forward.__globals__, None, defaults, tuple(cells))
    function.__kwdefaults__ = guards.field(forward, "__kwdefaults__")
    for name in ("__dict__", "__name__", "__qualname__", "__module__", "__annotations__"):
        setattr(function, name, getattr(forward, name))
    return function


def _rewritten(function: Any, make_loop: Callable[[Body], Any]) -> types.CodeType | None:
    code = function.__code__
    if code.co_flags & _RESUMABLE or not code.co_argcount or _INTROSPECTION & {*code.co_names}:
        return None
    try:
        tree = ast.parse("".join(linecache.getlines(code.co_filename, function.__globals__)))
    except (SyntaxError, ValueError):
        return None
    tree.body = [x for x in tree.body if not isinstance(x, _SCOPES) or _holds(x, code)]
    scopes = [x for x in ast.walk(tree) if isinstance(x, _SCOPES) and _holds(x, code)]
    if not scopes or _compiled(tree, code).get((code.co_name, code.co_firstlineno)) != code:
        return None
    definition, marks = scopes[-1], dict[str, Any]()
    if any(isinstance(x, ast.Global | ast.Nonlocal) for x in ast.walk(definition)):
        return None
    module, own = code.co_varnames[0], {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    for loop in [*_loops(definition)]:
        reads, writes = _variables(loop, own)
        # A closure could show a block what the loop has assigned so far.
        is_watched = {module, *code.co_cellvars, *code.co_freevars}.intersection(writes)
        if is_watched or any(map(_needs_its_class, ast.walk(loop))):
            continue
        turn = _compiled(ast.Module([_one_turn(loop, reads, writes)], []), code)[_TURN, loop.lineno]
        others = tuple(x for x in reads if x != module)
        body = Body(types.FunctionType(turn, function.__globals__), module, others)
        marks[mark := f"{_MARK} {len(marks)}"] = make_loop(body)
        _offer_turns(loop, mark, module, writes)
    if not marks:
        return None
    new = _compiled(tree, code)[code.co_name, code.co_firstlineno]
    return new.replace(
        co_consts=(*(marks.get(x, x) if type(x) is str else x for x in new.co_consts),)
    )


def _holds(node: Any, code: types.CodeType) -> bool:
    first = min(x.lineno for x in (node, *node.decorator_list))
    return bool(first <= code.co_firstlineno <= node.end_lineno)


def _compiled(tree: Any, like: types.CodeType) -> dict[tuple[str, int], types.CodeType]:
    """All its functions, by name and line."""
    codes = [compile(tree, like.co_filename, "exec", dont_inherit=True)]
    for code in codes:
        codes += [x for x in code.co_consts if type(x) is types.CodeType]
    return {(x.co_name, x.co_firstlineno): x for x in codes}


def _loops(node: ast.AST) -> Iterator[ast.For]:
    """The outermost ones whose body calls something, and can be a function of its own."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.For):
            kinds = {type(x) for statement in child.body for x in ast.walk(statement)}
            if ast.Call in kinds and kinds.isdisjoint((*_UNFOLLOWED, *_SCOPES)):
                yield child
        elif not isinstance(child, (*_SCOPES, ast.expr)):
            yield from _loops(child)


def _needs_its_class(node: ast.AST) -> bool:
    name = getattr(node, "id", None) or getattr(node, "attr", "")
    is_private = name.startswith("__") and not name.endswith("__")
    return is_private or (isinstance(node, ast.Name) and name in ("super", "__class__"))


def _names(loop: ast.For, context: type) -> set[str]:
    nodes = (x for part in (loop.target, *loop.body) for x in ast.walk(part))
    return {x.id for x in nodes if isinstance(x, ast.Name) and isinstance(x.ctx, context)}


def _variables(loop: ast.For, own: set[str]) -> tuple[list[str], list[str]]:
    """Those of the function that a turn may read before it has assigned them, and may assign."""
    nodes = [x for statement in loop.body for x in ast.walk(statement)]
    updated = {getattr(x.target, "id", MISSING) for x in nodes if isinstance(x, ast.AugAssign)}
    targets = [x for x in ast.walk(loop.target) if isinstance(x, ast.Name)]
    fresh = {x.id for x in targets if isinstance(x.ctx, ast.Store)}
    reads = (_names(loop, ast.Load) | updated) - fresh
    return sorted(reads & own), sorted(_names(loop, ast.Store) & own)


def _parsed(source: str, at: ast.For) -> Any:
    """One statement, for which a traceback shows the head of the loop."""
    (statement,) = ast.parse(source).body
    for node in ast.walk(statement):
        ast.copy_location(node, at.target)
    return statement


def _one_turn(loop: ast.For, reads: list[str], writes: list[str]) -> Any:
    loads, stores = map(_LOAD.format, reads), map(_STORE.format, writes)
    source = _ONE_TURN.format(loads="\n    ".join(loads), stores="\n        ".join(stores))
    definition = _parsed(source, loop)
    definition.lineno = loop.lineno
    definition.body[-1].target, definition.body[-1].body = loop.target, loop.body
    return definition


def _offer_turns(loop: ast.For, mark: str, module: str, writes: list[str]) -> None:
    assignments = "\n        ".join(map(_ASSIGNMENT.format, writes))
    source = _LOOP.format(mark=mark, module=module, assignments=assignments)
    new = _parsed(source, loop)
    match loop.iter:
        case ast.Call(func=ast.Name(id="enumerate"), args=[items, *_]) | items:
            if isinstance(items, ast.Subscript) and isinstance(items.slice, ast.Slice):
                call = _parsed(f"{mark!r}.to_slice(ITEMS)", loop).value
                call.args, items.value = [items.value], call
    new.iter.value.value.args[1], new.body[-1].targets = loop.iter, [loop.target]
    loop.target, loop.iter, loop.body = new.target, new.iter, [*new.body, *loop.body]
