"""Tells the hooks that only watch a model from those that may change what it computes.

Trying a hook would prove nothing, since it may act only on some inputs. So its source is read, and in doubt it changes.
"""

import ast
import builtins
import functools
import inspect
from collections.abc import Collection
from types import CodeType, FunctionType, MethodType
from typing import Any

from torch import Tensor

_FUNCTIONS = {"print", "len", "int", "float", "bool", "str", "repr", "type", "id", "isinstance", "range", "enumerate"}
_FUNCTIONS |= {"list", "tuple", "dict", "set", "zip", "min", "max", "sum", "abs", "any", "all", "round", "sorted"}
_READERS = {name for name in dir(Tensor) if not name.endswith("_")}
_READERS |= {"cat", "stack", "get", "items", "keys", "values", "decode", "time", "monotonic", "perf_counter"}
# These change only the hook's own object, and give None.
_RECORDERS = {"append", "appendleft", "extend", "update", "clear", "put", "debug", "info", "warning"}
_COUNTS = {"shape", "size", "numel", "item", "len", "int", "float"}


def only_watches(hook: Any) -> bool:
    """Whether it always returns None, changes nothing that it is given, and calls nothing that might."""
    bound, keywords = 0, set[str]()
    while isinstance(hook, functools.partial):
        hook, bound, keywords = hook.func, bound + len(hook.args), keywords | hook.keywords.keys()
    if not isinstance(hook, FunctionType | MethodType):
        hook = hook.__call__
    if isinstance(hook, MethodType):
        hook, bound = hook.__func__, bound + 1
    if not isinstance(hook, FunctionType):
        return False
    code = hook.__code__
    own = {*code.co_varnames[: min(bound, code.co_argcount)], *keywords}
    hidden = {
        name
        for name in _FUNCTIONS
        if hook.__globals__.get(name, getattr(builtins, name)) is not getattr(builtins, name)
    }
    functions = _FUNCTIONS - hidden - {*code.co_freevars, *code.co_varnames}
    definitions = _definitions(code, code.co_filename)
    return bool(definitions) and all(_watches(definition, own, functions) for definition in definitions)


@functools.lru_cache(256)
def _definitions(code: CodeType, _file: str) -> list[ast.Lambda | ast.FunctionDef]:
    """Those that begin on its line. Code objects of different files can be equal."""
    try:
        nodes = ast.walk(ast.parse("".join(inspect.findsource(code)[0])))
    except (OSError, SyntaxError, ValueError):
        return []
    return [
        node
        for node in nodes
        if isinstance(node, ast.Lambda | ast.FunctionDef)
        and (node.lineno, getattr(node, "name", "<lambda>")) == (code.co_firstlineno, code.co_name)
    ]


def _watches(function: ast.Lambda | ast.FunctionDef, own: Collection[str], functions: Collection[str]) -> bool:
    nodes = list(ast.walk(function))
    outside = {name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    # Any argument or local variable may be one of the model's tensors.
    given = {node.arg for node in nodes if isinstance(node, ast.arg)}.difference(own)
    given |= {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)} - outside

    def is_own(node: ast.expr) -> bool:
        while isinstance(node, ast.Attribute | ast.Subscript):
            node = node.value
        return isinstance(node, ast.Name) and node.id not in given

    def records(node: ast.expr) -> bool:
        return isinstance(node, ast.Attribute) and node.attr in _RECORDERS and is_own(node)

    def is_none(node: ast.expr | None) -> bool:
        if isinstance(node, ast.Call):
            return records(node.func) or getattr(node.func, "id", None) == "print"
        return node is None or (isinstance(node, ast.Constant) and node.value is None)

    def is_harmless(node: ast.AST) -> bool:
        match node:
            case ast.Return(value):
                return is_none(value)
            case ast.Call(ast.Name(name)):
                return name in functions
            case ast.Call(callee):
                return records(callee) or (isinstance(callee, ast.Attribute) and callee.attr in _READERS)
            case ast.keyword(name):
                return name not in ("out", "inplace", None)
            case ast.AugAssign(target, _, value):
                return is_own(target) and _is_count(value)
            case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                return is_own(node) and not isinstance(getattr(node, "slice", None), ast.Slice | ast.Tuple)
        return not isinstance(node, ast.Yield | ast.YieldFrom | ast.Import | ast.ImportFrom)

    return all(map(is_harmless, nodes)) and (isinstance(function, ast.FunctionDef) or is_none(function.body))


def _is_count(node: ast.expr) -> bool:
    while isinstance(node, ast.Subscript | ast.Call):
        node = node.value if isinstance(node, ast.Subscript) else node.func
    return getattr(node, "value", None) == 1 or getattr(node, "attr", getattr(node, "id", None)) in _COUNTS
