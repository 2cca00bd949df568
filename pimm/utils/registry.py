"""Registries turn `dict(type=..., **arguments)` into objects, and say where in the config a mistake lies."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import mmengine.registry

from pimm.utils.arguments import argument_problems, is_builtin, parameters
from pimm.utils.discovery import import_package, import_tasks
from pimm.utils.errors import ConfigError, add_note, suggest
from pimm.utils.importing import resolve_name

logger = logging.getLogger("pimm")

# The place and the content of the config entry being built. Entries nested in it find their own place from this.
_building: ContextVar[tuple[str, Any]] = ContextVar("building", default=("", None))


class _PlacedError(ConfigError):
    """Already names its place in the config, so enclosing builds pass it on as it is."""


@contextmanager
def located(where: str, cfg: Any) -> Iterator[None]:
    """Within the block, errors from building any part of `cfg` name that part's path under `where`."""
    token = _building.set((where, cfg))
    try:
        yield
    finally:
        _building.reset(token)


def _paths(node: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(node, Mapping):
        yield path, node
        for key, child in dict(node).items():
            yield from _paths(child, f"{path}.{key}" if path else str(key))
    elif isinstance(node, list | tuple):
        for index, child in enumerate(node):
            yield from _paths(child, f"{path}[{index}]")


def _place_of(cfg: Any, fallback: str) -> str:
    where, parent = _building.get()
    return next((path for path, node in _paths(parent, where) if node is cfg), where or fallback)


class Registry(mmengine.registry.Registry):
    """Maps names to classes or functions.

    `modules` hold the core's entries, and are imported at the first look-up that needs them. The tasks are imported
    only when the core lacks a name.
    """

    def __init__(self, name: str, modules: Sequence[str] = ()) -> None:
        super().__init__(name, scope="pimm")
        self._unimported = list(modules)
        self._adopted: list[tuple[Any, bool]] = []
        self._forced: set[str] = set()

    @property
    def module_dict(self) -> dict[str, Any]:
        """Every name that can be built, with its target."""
        self._import_core()
        import_tasks()
        entries = dict(self._module_dict)
        for other, wins in self._adopted:
            entries = entries | other.module_dict if wins else other.module_dict | entries
        return entries

    def imported_entries(self) -> list[Any]:
        """The targets that are registered so far. Nothing is imported for it."""
        return list(self._module_dict.values())

    def __len__(self) -> int:
        return len(self.module_dict)

    def get(self, key: str) -> Any:
        """The target registered as `key`, or None."""
        if key not in self._module_dict:
            self._import_core()
        if key in self._module_dict and not self._adopted:
            return self._module_dict[key]
        return self.module_dict.get(key)

    def adopt(self, other: Any, prefer: str | None = None) -> None:
        """Make the entries of another registry (Pointcept's, mmengine's) buildable here, later additions included.

        Where both have a name, `prefer` decides: "ours" or "theirs". Without it, such a clash is an error.
        """
        if prefer not in (None, "ours", "theirs"):
            raise ConfigError(f"adopt: prefer={prefer!r} must be 'ours' or 'theirs'.")
        if hasattr(other, "import_from_location"):
            other.import_from_location()
        registered = self.module_dict
        clashes = sorted(
            name for name, target in other.module_dict.items() if registered.get(name, target) is not target
        )
        if clashes and prefer is None:
            raise ConfigError(
                f"Both {self.name} registries define {', '.join(clashes)}. "
                "Say which wins: adopt(other, prefer='ours') or adopt(other, prefer='theirs')."
            )
        self._adopted.append((other, prefer == "theirs"))

    def resolve(self, kind: Any) -> Callable[..., Any]:
        """The target of a `type` entry: a registered name, a dotted import path or the class itself."""
        if callable(kind):
            return kind
        if not isinstance(kind, str):
            raise ConfigError(f"type={kind!r} must be a registered name, a class or a dotted import path.")
        if (target := self.get(kind)) is not None:
            return target
        if "." in kind:
            try:
                return resolve_name(kind)
            except ConfigError:
                raise
            except (ImportError, AttributeError, ValueError) as error:
                raise ConfigError(f"cannot import type {kind!r}: {error}.{suggest(kind, self.module_dict)}") from None
        hint = suggest(kind, self.module_dict) or " If it is yours, name its module in custom_imports."
        raise ConfigError(f"unknown type {kind!r} among {self.name}.{hint}")

    def problems(self, cfg: Any, where: str, supplied: Collection[str] = ()) -> list[str]:
        """What `build` would refuse about `cfg`, found without building it."""
        if not isinstance(cfg, Mapping) or "type" not in cfg:
            return [f"{where}: expected dict(type=..., ...), got {cfg!r}."]
        try:
            target = self.resolve(cfg["type"])
        except ConfigError as error:
            return [f"{where}: {error}"]
        arguments = {key: cfg[key] for key in cfg if key != "type"}
        return [f"{where} ({type_name(cfg)}): {text}" for text in argument_problems(target, arguments, supplied)]

    def call_problems(self, cfg: Any, where: str, supplied: Collection[str] = ()) -> list[str]:
        """`problems` of an entry that is a class to build, or else a function that gets its input as first argument."""
        try:
            target = self.resolve(cfg.get("type"))
        except ConfigError as error:
            return [f"{where}: {error}"]
        first = [] if isinstance(target, type) else list(parameters(target)[0])[:1]
        return self.problems(cfg, where, [*first, *supplied])

    def build(self, cfg: Any, default_args: Mapping[str, Any] | None = None, *, where: str | None = None) -> Any:
        """Call the target of `cfg["type"]` with the other entries. Nested dicts are passed on unbuilt."""
        where = where or _place_of(cfg, self.name)
        defaults = dict(default_args or {})
        if "type" in defaults and isinstance(cfg, Mapping):
            cfg = {"type": defaults.pop("type"), **cfg}
        if problems := self.problems(cfg, where, defaults):
            raise _PlacedError("\n".join(problems))
        target = self.resolve(cfg["type"])
        try:
            with located(where, cfg):
                return target(**defaults | {key: cfg[key] for key in cfg if key != "type"})
        except _PlacedError:
            raise
        except Exception as error:
            if _blames_config(target, error):
                raise _PlacedError(f"{where} ({type_name(cfg)}): {error}") from error
            add_note(error, f"Raised while building {where} ({type_name(cfg)}).")
            raise

    def _import_core(self) -> None:
        while self._unimported:
            import_package(self._unimported.pop())

    def _register_module(
        self, module: Any, module_name: str | Sequence[str] | None = None, force: bool = False
    ) -> None:
        if not callable(module):
            raise TypeError(f"Only classes and functions can be registered, not {module!r}.")
        if isinstance(module_name, str | None):
            module_name = [module_name or module.__name__]
        for name in module_name:
            if force:
                self._forced.add(name)
                self._module_dict[name] = module
            else:
                self._module_dict[name] = self._winner(name, module)

    def _winner(self, name: str, new: Any) -> Any:
        old = self._module_dict.get(name, new)
        if _definition(old) == _definition(new):  # A notebook's cell, or a module, has run again.
            return new
        if is_builtin(old) == is_builtin(new):
            raise KeyError(
                f"{name} is already among {self.name}, from {old.__module__}. Pass force=True to replace it."
            )
        # A name that a later release adds must not break a project that already uses it.
        users_class = new if is_builtin(old) else old
        if name not in self._forced:
            logger.info(f"{name} from {users_class.__module__} takes the place of pimm's.")
        return users_class


def _definition(target: Any) -> object:
    """Where a class or a function is defined."""
    if not hasattr(target, "__qualname__") or target.__name__ == "<lambda>":
        return target
    return target.__module__, target.__qualname__


def type_name(cfg: Mapping[str, Any]) -> str:
    """The `type` of a config entry as text."""
    kind = cfg["type"]
    return kind if isinstance(kind, str) else getattr(kind, "__name__", repr(kind))


def _blames_config(target: Any, error: Exception) -> bool:
    """pimm's and torch's constructors fail on bad arguments. A user's may hold a bug, which needs its traceback."""
    if isinstance(error, ConfigError):
        return True
    trusted = is_builtin(target) or (getattr(target, "__module__", None) or "").startswith("torch.")
    return trusted and isinstance(error, ValueError | TypeError | FileNotFoundError | NotADirectoryError)
