"""The simulator is plain Python, and runs much that no card could. This finds the usual cases of it."""

import ast
import dis
import inspect
import textwrap
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from llamalab.kernel_runner.errors import KernelError

MAKERS = {"empty", "zeros", "ones", "full", "arange", "empty_like", "zeros_like", "ones_like", "full_like"}
MISSING_BUILTINS = {"list", "dict", "set", "sorted", "reversed"}
COLLECTIONS = ast.List | ast.Dict | ast.Set | ast.ListComp | ast.DictComp | ast.SetComp | ast.GeneratorExp


def refuse_uncompilable(kernel: Callable[..., Any]) -> None:
    function = getattr(kernel, "py_func", kernel)
    if not isinstance(function, FunctionType):
        return
    for step in dis.get_instructions(function):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in MAKERS:
            raise KernelError(f"np.{step.argval} makes an array, and a GPU cannot. Use plain variables")
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, SyntaxError):  # a notebook keeps its cells' text, but `exec` does not
        return
    if isinstance(tree, ast.FunctionDef):
        for objection in _objections(tree, function):
            raise KernelError(objection)


def _objections(tree: ast.FunctionDef, function: FunctionType) -> Iterator[str]:
    nodes = [node for statement in tree.body for node in ast.walk(statement)]
    # Python itself makes a tuple of the list in `for step in [4, 2, 1]`, or in `if i in [0, 1]`.
    tuples = [node.iter for node in nodes if isinstance(node, ast.For)]
    tuples += [node.comparators[-1] for node in nodes if isinstance(node, ast.Compare)]
    for node in nodes:
        match node:
            case ast.List(ctx=context) if node in tuples or isinstance(context, ast.Store):
                pass
            case ast.expr() if isinstance(node, COLLECTIONS):
                yield f"a GPU cannot build {ast.unparse(node)}. Use plain variables, a tuple or a loop"
            case ast.Call(ast.Name(name)) if name not in function.__code__.co_varnames:
                helper = function.__globals__.get(name)
                if helper is None and name in MISSING_BUILTINS:
                    yield f"a GPU has no {name}(). Use plain variables, a tuple or a range"
                if getattr(helper, "__globals__", None) is function.__globals__:
                    yield f"a GPU cannot call plain Python. Put @cuda.jit(device=True) above {name}"
            case ast.Call(ast.Attribute(ast.Attribute(attr="shared" | "local"), "array")):
                for size in node.args[:1] or [word.value for word in node.keywords if word.arg == "shape"]:
                    if not _is_fixed(size, tree):
                        yield (
                            "a GPU must know an array's size when it compiles the kernel. "
                            f"Write a plain number in place of {ast.unparse(size)}"
                        )
            case ast.Return(ast.expr() as value) if value in _results(tree):
                yield "a kernel cannot return a value. Leave the result in out"


def _results(tree: ast.AST) -> Iterator[ast.expr]:
    """What a function returns, but for None, and for a call, which may give None."""
    for node in ast.iter_child_nodes(tree):
        if isinstance(node, ast.Return) and node.value:
            if not isinstance(node.value, ast.Call) and ast.unparse(node.value) != "None":
                yield node.value
        elif not isinstance(node, ast.FunctionDef):
            yield from _results(node)


def _is_fixed(size: ast.expr, tree: ast.FunctionDef) -> bool:
    """Numba takes a number, or a name for one, and does no arithmetic on names."""
    if isinstance(size, ast.Tuple):
        return all(_is_fixed(part, tree) for part in size.elts)
    if not isinstance(size, ast.Name):
        return not any(isinstance(node, ast.Name) for node in ast.walk(size))
    earlier = [
        (node.lineno, value)
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign) and node.lineno < size.lineno
        for target in node.targets
        for value in _given(size.id, target, node.value)
    ]
    return not earlier or _is_fixed(max(earlier, key=lambda pair: pair[0])[1], tree)


def _given(name: str, target: ast.expr, value: ast.expr) -> Iterator[ast.expr]:
    """What `target = value` takes `name` from, if it sets it."""
    if isinstance(target, ast.Tuple):
        parts = value.elts if isinstance(value, ast.Tuple) else [value] * len(target.elts)
        for pair in zip(target.elts, parts, strict=False):
            yield from _given(name, *pair)
    elif isinstance(target, ast.Name) and target.id == name:
        yield value
