"""Runs a config file and its bases, eagerly, and merges what they assign."""

import ast
import logging
import os
import re
import tokenize
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from pimm.config.config import ConfigDict, plain
from pimm.config.imports import add_import_dir, as_submitted, find_config, shipped_root
from pimm.config.runtime import KEYS
from pimm.utils.errors import ConfigError

logger = logging.getLogger("pimm")

_SYNONYMS = ("use_wandb", "enable_wandb")


class _Namespace(dict[str, Any]):
    """The globals of a config, in which assigning to an overridden name stores the override."""

    overrides: Mapping[str, Any] = {}

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, plain(self.overrides[name]) if name in self.overrides else value)


class ConfigFiles:
    """Reads one config. Afterwards `assigned` and `read` hold the top-level names that its files wrote and used."""

    def __init__(self, overrides: Mapping[str, Any]) -> None:
        self.overrides = overrides
        self.assigned: set[str] = set()
        self.read: set[str] = set()

    def run(self, path: Path, chain: tuple[Path, ...] = ()) -> dict[str, Any]:
        """The values of the file at `path`, merged over those of its bases. `chain` lists the files inheriting it."""
        if any(as_submitted(path).samefile(as_submitted(heir)) for heir in chain):
            raise ConfigError(f"_base_ forms a cycle: {' -> '.join(map(str, (*chain, path)))}")
        if not path.is_relative_to(shipped_root()):
            add_import_dir(path.parent)
        tree = _parse(path)
        inherited: dict[str, Any] = {}
        for name in _take_bases(tree, path):
            try:
                base_path = find_config(name, path.parent)
            except ConfigError as error:
                raise ConfigError(f"{path}: _base_: {error}") from None
            base = self.run(base_path, (*chain, path))
            if twice := sorted(key for key in base if key in inherited and repr(base[key]) != repr(inherited[key])):
                raise ConfigError(f"{path}: two of its bases set {', '.join(twice)}. Set each key in one base only.")
            inherited |= base
        bases = ConfigDict(inherited)
        used_by_bases, self.read = self.read, set()
        own = self._execute(tree, path, bases)
        for name in sorted((own.keys() & inherited.keys() & used_by_bases) - self.read - KEYS.keys()):
            if repr(own[name]) != repr(inherited[name]):
                logger.warning(f"{path} sets {name!r}, which does not change what its base computed from that name.")
        self.read |= used_by_bases
        return merge(plain(bases), match_synonyms(own))

    def _execute(self, tree: ast.Module, path: Path, bases: Any) -> dict[str, Any]:
        namespace = _Namespace(_base_=bases, __file__=str(path), __name__="__config__")
        namespace.overrides = self.overrides
        try:
            exec(compile(tree, str(path), "exec", dont_inherit=True), namespace)
        except (Exception, SystemExit) as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
            line = frames[-1].lineno if frames else getattr(error, "lineno", None)
            raise ConfigError(f"{path}, line {line}: {type(error).__name__}: {error}") from error
        assigned = _assigned_names(tree)
        self.assigned |= assigned
        for node in ast.walk(tree):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                self.read.add(node.id)
            elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "_base_":
                self.read.add(node.attr)
        return {
            name: plain(value)
            for name, value in namespace.items()
            if name in assigned and not name.startswith("__") and not isinstance(value, ModuleType)
        }


def match_synonyms(values: dict[str, Any]) -> dict[str, Any]:
    """Setting one spelling of `use_wandb` sets the other."""
    given = [name for name in _SYNONYMS if name in values]
    return values | dict.fromkeys(_SYNONYMS, values[given[0]]) if len(given) == 1 else values


def merge(base: Any, child: Any) -> Any:
    """Dicts merge key by key, unless the child's has `_delete_=True`. Anything else is replaced."""
    if not isinstance(child, dict):
        return child
    merged = dict(base) if isinstance(base, dict) and not child.get("_delete_") else {}
    for key, value in child.items():
        if key != "_delete_":
            merged[key] = merge(merged.get(key), value)
    return merged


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

    def from_environment(match: re.Match[str]) -> str:
        value = os.environ.get(match[1], match[2])
        if value is None:
            raise ValueError(f"the environment variable {match[1]} is not set, and has no default")
        return value

    facts = dict(fileDirname=str(path.parent), fileBasename=path.name, fileExtname=path.suffix)
    facts["fileBasenameNoExtension"] = path.stem
    source = re.sub(r"\{\{\s*(_base_\.[\w.]+)\s*\}\}", r"\1", source)
    source = re.sub(r"""\{\{['"]?\s*\$(\w+)\s*(?::\s*(\S*?))?\s*['"]?\}\}""", from_environment, source)
    return re.sub(r"\{\{\s*(file\w+)\s*\}\}", lambda match: repr(facts.get(match[1], match[0]))[1:-1], source)


def _take_bases(tree: ast.Module, path: Path) -> list[str]:
    """Remove the `_base_` assignment from `tree`, and return the names in it."""
    names: Any = []
    for node in list(tree.body):
        if isinstance(node, ast.Assign) and any(getattr(target, "id", "") == "_base_" for target in node.targets):
            tree.body.remove(node)
            try:
                value = ast.literal_eval(node.value)
            except ValueError:
                value = None
            names = [value] if isinstance(value, str) else value
            if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
                raise ConfigError(f"{path}, line {node.lineno}: _base_ must be a literal path, or a list of them.")
    if "_base_" in _assigned_names(tree):
        raise ConfigError(f"{path}: _base_ must be set by one plain assignment at the top level.")
    return list(names)


def _assigned_names(node: ast.AST) -> set[str]:
    """The names that assignments and loops bind at the top level. `import`, `def`, `class` and `with` make no keys."""
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Store) else set()
    if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda | ast.comprehension | ast.withitem):
        return set()
    return {name for child in ast.iter_child_nodes(node) for name in _assigned_names(child)}
