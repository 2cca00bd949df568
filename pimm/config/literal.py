"""Reads the text that `dump_config` writes as data. Nothing in it is executed."""

import ast
import pkgutil
import re
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pimm.config.dump import Unwritten

_DOTTED_PATH = re.compile(r"[A-Za-z_]\w*([.:]\w+)+")
_IMPORTS = {"pkgutil": {"resolve_name"}, "pimm.config": {"Unwritten", "add_import_dir"}}
_BUILDERS: dict[str, Callable[..., Any]] = {
    kind.__name__: kind for kind in (dict, OrderedDict, set, frozenset, float, range, slice, Unwritten)
}
# These make a value, and call none of their arguments.
_NAMED_BUILDERS = ("functools.partial", "pathlib.Path", "torch.tensor", "numpy.array")


class NotDataError(ValueError):
    """The text holds a statement or an expression that would have to be executed."""

    def __init__(self, node: ast.stmt | ast.expr) -> None:
        super().__init__(f"line {node.lineno}")


class LiteralConfig:
    """A parsed config. Raises `NotDataError` unless it consists of plain assignments of values."""

    def __init__(self, text: bytes | str, name: str | Path) -> None:
        self._tree = ast.parse(text, str(name))
        self._assignments: dict[str, ast.expr] = {}
        #: The folders that it asks to import from, the last to be searched first.
        self.import_dirs: list[str] = []
        for statement in self._tree.body:
            self._take(statement)

    def _take(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value) if name != "_base_":
                self._assignments[name] = value
            case ast.Expr(value=ast.Call(func=ast.Name(id="add_import_dir"), args=[ast.Constant(value=str(folder))])):
                self.import_dirs.append(folder)
            case ast.ImportFrom(module=str(module), names=names) if _is_known_import(module, names):
                pass
            case ast.Expr(value=ast.Constant()):
                pass
            case _:
                raise NotDataError(statement)

    def dotted_paths(self) -> set[str]:
        """Every string in it that could be the import path of an object."""
        constants = (node.value for node in ast.walk(self._tree) if isinstance(node, ast.Constant))
        return {value for value in constants if isinstance(value, str) and _DOTTED_PATH.fullmatch(value)}

    def values(self, resolve: Callable[[str], Any]) -> dict[str, Any]:
        """The keys with their values. `resolve` gives the class or function that `resolve_name(path)` stands for."""
        return {name: _evaluate(node, resolve) for name, node in self._assignments.items()}


def _is_known_import(module: str, names: list[ast.alias]) -> bool:
    return all(alias.name in _IMPORTS.get(module, ()) and alias.asname is None for alias in names)


def _evaluate(node: ast.expr, resolve: Callable[[str], Any]) -> Any:
    match node:
        case ast.List(elts=items):
            return [_evaluate(item, resolve) for item in items]
        case ast.Tuple(elts=items):
            return tuple(_evaluate(item, resolve) for item in items)
        case ast.Dict(keys=keys, values=values) if None not in keys:
            pairs = zip(filter(None, keys), values, strict=True)
            return {_evaluate(key, resolve): _evaluate(value, resolve) for key, value in pairs}
        case ast.Call(func=ast.Name(id="resolve_name"), args=[ast.Constant(value=str(path))]):
            return resolve(path)
        case ast.Call(func=ast.Name(id=name)) if name in _BUILDERS:
            return _call(_BUILDERS[name], node, resolve)
        case ast.Call(func=ast.Call(func=ast.Name(id="resolve_name"), args=[ast.Constant(value=str(path))])):
            if path in _NAMED_BUILDERS:
                return _call(pkgutil.resolve_name(path), node, resolve)
    try:
        return ast.literal_eval(node)
    except ValueError:
        raise NotDataError(node) from None


def _call(builder: Callable[..., Any], node: ast.Call, resolve: Callable[[str], Any]) -> Any:
    args = []
    for argument in node.args:
        if isinstance(argument, ast.Starred):
            args.extend(_evaluate(argument.value, resolve))
        else:
            args.append(_evaluate(argument, resolve))
    keywords: dict[str, Any] = {}
    for keyword in node.keywords:
        value = _evaluate(keyword.value, resolve)
        keywords.update(value if keyword.arg is None else {keyword.arg: value})
    return builder(*args, **keywords)
