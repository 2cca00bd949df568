"""A config file as a syntax tree: its bases, and the names that it assigns and reads."""

import ast
import os
import re
import tokenize
from collections import Counter
from pathlib import Path

from pimm.config.imports import as_submitted
from pimm.utils.errors import ConfigError

_BASE = "_base_"


class ConfigSource:
    """One parsed file. `tree` is without its `_base_` assignment, whose entries are in `bases`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tree = _parse(path)
        self.bases = _take_bases(self.tree, path)
        #: The top-level names that become keys.
        self.assigned = _assigned_names(self.tree)
        #: The variables of its loops, which mean nothing to another file.
        self.loop_names = _loop_names(self.tree)
        #: The names that it reads as `_base_.name`.
        self.inherited_reads = _inherited_reads(self.tree)
        #: The names from which it computes others. `hooks = [*_base_.hooks, ...]` computes no other.
        self.reads = {name for statement in self.tree.body for name in _reads(statement) - _sole_target(statement)}
        #: Every attribute name in it. A hook that it defines may read a key as `cfg.name`.
        self.attributes = {node.attr for node in ast.walk(self.tree) if isinstance(node, ast.Attribute)}

    def reused_names(self) -> set[str]:
        """The names that it gives unrelated values, one after another."""
        counts = Counter(name for statement in self.tree.body for name in _sole_target(statement) - _reads(statement))
        return {name for name, count in counts.items() if count > 1}


def _parse(path: Path) -> ast.Module:
    try:
        with tokenize.open(as_submitted(path)) as file:
            return ast.parse(_fill_templates(file.read(), path), str(path))
    except SyntaxError as error:
        if error.lineno is None:
            raise ConfigError(f"{path}: {error.msg}. Save it as UTF-8.") from None
        raise ConfigError(f"{path}, line {error.lineno}: {error.msg}") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path}: {error}. Save it as UTF-8.") from None
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path}: {error}") from None


def _fill_templates(source: str, path: Path) -> str:
    """mmengine's `{{_base_.key}}`, `{{$VARIABLE:default}}` and `{{fileDirname}}` family."""
    of_file = {
        "fileDirname": str(path.parent),
        "fileBasename": path.name,
        "fileBasenameNoExtension": path.stem,
        "fileExtname": path.suffix,
    }

    def from_environment(match: re.Match[str]) -> str:
        value = os.environ.get(match[1], match[2])
        if value is None:
            raise ValueError(f"the environment variable {match[1]} is not set, and has no default")
        return value

    def from_file(match: re.Match[str]) -> str:
        return repr(of_file.get(match[1], match[0]))[1:-1]

    source = re.sub(r"\{\{\s*(_base_\.[\w.]+)\s*\}\}", r"\1", source)
    source = re.sub(r"""\{\{['"]?\s*\$(\w+)\s*(?::\s*(\S*?))?\s*['"]?\}\}""", from_environment, source)
    return re.sub(r"\{\{\s*(file\w+)\s*\}\}", from_file, source)


def _take_bases(tree: ast.Module, path: Path) -> list[str]:
    """Remove the `_base_` assignment from `tree`, and return the names in it."""
    names: list[str] = []
    for statement in list(tree.body):
        if isinstance(statement, ast.Assign) and _BASE in _assigned_names(statement):
            tree.body.remove(statement)
            names = _base_names(statement, path)
    if _BASE in _assigned_names(tree):
        raise ConfigError(f"{path}: _base_ must be set by one plain assignment at the top level.")
    return names


def _base_names(statement: ast.Assign, path: Path) -> list[str]:
    try:
        value = ast.literal_eval(statement.value)
    except ValueError:
        value = None
    if isinstance(value, str):
        return [value]
    if not isinstance(value, list | tuple) or not all(isinstance(name, str) for name in value):
        raise ConfigError(f"{path}, line {statement.lineno}: _base_ must be a literal path, or a list of them.")
    return list(value)


def _assigned_names(node: ast.AST) -> set[str]:
    """The names that assignments and loops bind at the top level. `import`, `def`, `class` and `with` make no keys."""
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Store) else set()
    if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda | ast.comprehension | ast.withitem):
        return set()
    return {name for child in ast.iter_child_nodes(node) for name in _assigned_names(child)}


def _loop_names(tree: ast.Module) -> set[str]:
    loops = (node for node in ast.walk(tree) if isinstance(node, ast.For))
    return {name for loop in loops for name in _assigned_names(loop.target)}


def _sole_target(statement: ast.stmt) -> set[str]:
    """The name that `name = ...` assigns. Nothing for any other statement."""
    if isinstance(statement, ast.Assign) and len(names := _assigned_names(statement)) == 1:
        return names
    return set()


def _reads(root: ast.AST) -> set[str]:
    names = {node.id for node in ast.walk(root) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    return (names | _inherited_reads(root)) - {_BASE}


def _inherited_reads(root: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(root):
        if isinstance(node, ast.Attribute) and _is_base(node.value):
            names.add(node.attr)
        elif isinstance(node, ast.Subscript) and _is_base(node.value) and isinstance(node.slice, ast.Constant):
            names.add(str(node.slice.value))
    return names


def _is_base(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) and node.id == _BASE
