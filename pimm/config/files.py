"""Runs a config file and its bases, and merges what they assign.

A value that a child or `--options` gives to a name replaces the base's own while the base runs, so whatever the base
computes from that name follows. The child therefore runs first, and its bases only when it asks for `_base_` or ends.
"""

import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from pimm.config.config import ConfigDict, leaves, plain
from pimm.config.imports import add_import_dir, as_submitted, find_config, shipped_root
from pimm.config.override import apply_override
from pimm.config.runtime import KEYS
from pimm.config.source import ConfigSource
from pimm.utils.errors import ConfigError

_SYNONYMS = ("use_wandb", "enable_wandb")
_MOST_RERUNS = 5

Values = dict[str, Any]


class _BaseError(ConfigError):
    """A mistake in a base, on its way through the child that was running."""


class ConfigFiles:
    """Reads one config with its bases. `options` are the command line's, by dotted key."""

    def __init__(self, path: Path, options: Mapping[str, Any]) -> None:
        self._options = {key.removeprefix("+"): value for key, value in options.items()}
        self._sources: dict[Path, ConfigSource] = {}
        self._bases: dict[Path, list[Path]] = {}
        self._path = path
        self._parse(path, ())
        #: The top-level names that the files write.
        self.assigned = {name for source in self._sources.values() for name in source.assigned}
        #: The names from which they compute others.
        self.read = self._reads_of([path])
        #: The attribute names in them.
        self.attributes = {name for source in self._sources.values() for name in source.attributes}
        #: For each dotted key, how late the last file that sets it comes. A child comes after its bases.
        self.lateness: dict[str, int] = {}

    def run(self) -> Values:
        """The config's values."""
        return self._run(self._path, [])

    def _parse(self, path: Path, heirs: tuple[Path, ...]) -> None:
        if any(as_submitted(path).samefile(as_submitted(heir)) for heir in heirs):
            raise ConfigError(f"_base_ forms a cycle: {' -> '.join(map(str, (*heirs, path)))}")
        if not path.is_relative_to(shipped_root()):
            add_import_dir(path.parent)
        source = ConfigSource(path)
        try:
            self._bases[path] = [find_config(name, path.parent) for name in source.bases]
        except ConfigError as error:
            raise ConfigError(f"{path}: _base_: {error}") from None
        for base in self._bases[path]:
            self._parse(base, (*heirs, path))
        self._sources[path] = source

    def _family(self, paths: Sequence[Path]) -> Iterator[ConfigSource]:
        for path in paths:
            yield self._sources[path]
            yield from self._family(self._bases[path])

    def _reads_of(self, paths: Sequence[Path]) -> set[str]:
        return {name for source in self._family(paths) for name in source.reads}

    def _run(self, path: Path, heirs: list[Values]) -> Values:
        """The file's values, merged over its bases'. `heirs` are those of the files that inherit it, nearest first."""
        source = self._sources[path]
        bases = _Bases(lambda handed: self._run_bases(path, [handed, *heirs]))
        namespace = self._execute_until_settled(source, heirs, bases)
        assigned = namespace.values_so_far()
        self._note_lateness(path, assigned)
        inherited = bases.given(self._handed_down(source, assigned))
        edited = merge(plain(inherited), namespace.edits_of_base())
        return merge(edited, match_synonyms(assigned))

    def _execute_until_settled(self, source: ConfigSource, heirs: list[Values], bases: "_Bases") -> "_Namespace":
        """A file that reads `_base_` before it has set a name that the bases use runs again, to see the effect."""
        known: Values = {}

        def handed(assigned: Values) -> Values:
            # In `lr = _base_.lr / 10`, the file must see the base's own value.
            values = self._handed_down(source, known | assigned)
            return {name: value for name, value in values.items() if name not in source.inherited_reads}

        def inherit(assigned: Values) -> Values:
            return _with_heirs(bases.given(handed(assigned)), heirs)

        for _ in range(_MOST_RERUNS):
            namespace = _Namespace(source, heirs, self._options, inherit)
            namespace.execute()
            known = namespace.values_so_far()
            if "_base_" not in namespace or bases.last_ran_with(handed(known)):
                return namespace
        raise ConfigError(f"{source.path} and its bases compute their values from each other. Set one of them plainly.")

    def _handed_down(self, source: ConfigSource, assigned: Values) -> Values:
        """Those of a file's values from which its bases compute others."""
        family = list(self._family(self._bases[source.path]))
        names = assigned.keys() & self._reads_of(self._bases[source.path])
        names -= {name for member in (source, *family) for name in member.loop_names}
        for base in family:
            for name in sorted((names & base.reads & base.reused_names()) - KEYS.keys()):
                raise ConfigError(
                    f"{source.path} sets {name!r}, to which its base {base.path} gives several values in turn, so it "
                    "is not clear which one is meant. Rename the variable in one of them."
                )
        return {name: assigned[name] for name in sorted(names)}

    def _run_bases(self, path: Path, heirs: list[Values]) -> Values:
        inherited: Values = {}
        for base_path in self._bases[path]:
            base = self._run(base_path, heirs)
            twice = sorted(key for key in base if key in inherited and repr(base[key]) != repr(inherited[key]))
            if twice := [key for key in twice if not any(key in heir for heir in heirs)]:
                raise ConfigError(f"{path}: two of its bases set {', '.join(twice)}. Set each key in one base only.")
            inherited |= base
        return inherited

    def _note_lateness(self, path: Path, assigned: Values) -> None:
        place = list(self._sources).index(path)
        for key, _ in leaves(assigned):
            self.lateness[key] = max(place, self.lateness.get(key, place))


class _Bases:
    """The merged values of a file's bases. They run again only when they are handed other values."""

    def __init__(self, run: Callable[[Values], Values]) -> None:
        self._run = run
        self._handed: str | None = None
        self._values: Values = {}

    def given(self, handed: Values) -> Values:
        if not self.last_ran_with(handed):
            self._values = self._run(handed)
            self._handed = repr(handed)
        return self._values

    def last_ran_with(self, handed: Values) -> bool:
        return self._handed == repr(handed)


class _Namespace(dict[str, Any]):
    """The globals of a config file. Assigning a name that an heir or an option sets stores their value.

    `inherit` gives the values of `_base_`, from those that the file has assigned when it first asks for them.
    """

    def __init__(
        self, source: ConfigSource, heirs: list[Values], options: Values, inherit: Callable[[Values], Values]
    ) -> None:
        super().__init__(__file__=str(source.path), __name__="__config__")
        self._source = source
        self._heirs = heirs
        self._options = options
        self._inherit = inherit
        self._inherited: Values = {}

    def __missing__(self, name: str) -> Any:
        if name != "_base_":
            raise KeyError(name)
        try:
            self._inherited = self._inherit(self.values_so_far())
        except ConfigError as error:
            raise _BaseError(str(error)) from error
        return self.setdefault(name, ConfigDict(plain(self._inherited)))

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self._source.reads and name not in self._source.loop_names:
            value = _with_heirs({name: value}, self._heirs)[name]
        super().__setitem__(name, self._with_options(name, value))

    def _with_options(self, name: str, value: Any) -> Any:
        if name in self._options:
            value = plain(self._options[name])
        if name in KEYS:  # A dotted option of a runtime key sets that one value, after the files have run.
            return value
        holder = {name: value}
        for key, option in self._options.items():
            if key.startswith(f"{name}."):
                holder = plain(holder)
                with suppress(ConfigError):  # A base may have the key. If none has, that is reported later.
                    apply_override(holder, key, option)
        return holder[name]

    def execute(self) -> None:
        path = str(self._source.path)
        try:
            exec(compile(self._source.tree, path, "exec", dont_inherit=True), self)
        except _BaseError:
            raise
        except (Exception, SystemExit) as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == path]
            line = frames[-1].lineno if frames else getattr(error, "lineno", None)
            kind = "" if isinstance(error, ConfigError) else f"{type(error).__name__}: "
            raise ConfigError(f"{path}, line {line}: {kind}{error}") from error

    def edits_of_base(self) -> Values:
        """What statements such as `_base_.model.width = 8` have changed."""
        return _edits(self._inherited, plain(self.get("_base_", {})))

    def values_so_far(self) -> Values:
        return {
            name: plain(value)
            for name, value in self.items()
            if name in self._source.assigned and not name.startswith("__") and not isinstance(value, ModuleType)
        }


def _edits(before: Values, after: Values) -> Values:
    """The dict that turns `before` into `after` when it is merged over it."""
    if before.keys() - after.keys():
        return {"_delete_": True, **after}
    edits = {}
    for key, value in after.items():
        if key in before and repr(before[key]) == repr(value):
            continue
        is_nested = isinstance(before.get(key), dict) and isinstance(value, dict)
        edits[key] = _edits(before[key], value) if is_nested else value
    return edits


def _with_heirs(values: Values, heirs: list[Values]) -> Values:
    """`values`, with what the heirs give to the same names merged over them."""
    for heir in heirs:
        values = values | {name: merge(plain(values[name]), plain(heir[name])) for name in values.keys() & heir.keys()}
    return values


def match_synonyms(values: Values) -> Values:
    """Setting one spelling of `use_wandb` sets the other."""
    given = [name for name in _SYNONYMS if name in values]
    if len(given) != 1:
        return values
    return values | dict.fromkeys(_SYNONYMS, values[given[0]])


def merge(base: Any, child: Any) -> Any:
    """Dicts merge key by key, unless the child's has `_delete_=True`. Anything else is replaced."""
    if not isinstance(child, dict):
        return child
    merged = dict(base) if isinstance(base, dict) and not child.get("_delete_") else {}
    for key, value in child.items():
        if key != "_delete_":
            merged[key] = merge(merged.get(key), value)
    return merged
