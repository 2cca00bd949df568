"""The config object."""

from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import mmengine.config
from mmengine.config import ConfigDict

from pimm.utils.errors import ConfigError

__all__ = ["Config", "ConfigDict", "leaves", "plain"]


def plain(value: Any) -> Any:
    """A copy of nested dicts, lists and tuples in the built-in types. Other objects are shared."""
    if isinstance(value, mmengine.config.Config):
        value = value._cfg_dict
    if isinstance(value, ConfigDict) or type(value) in (dict, OrderedDict):
        return {key: plain(child) for key, child in value.items()}
    if type(value) in (list, tuple):
        return type(value)(plain(child) for child in value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):  # mmengine would fail to rebuild it.
        raise ConfigError(f"A config cannot hold the named tuple {value!r}. Use a tuple or a dict.")
    return value


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The (dotted key, value) pairs of a plain config. A list that holds no dict counts as one value."""
    if isinstance(value, dict) and value:
        children: Any = value.items()
    elif isinstance(value, list | tuple) and any(isinstance(child, dict | list) for child in value):
        children = enumerate(value)
    else:
        yield path, value
        return
    for key, child in children:
        yield from leaves(child, f"{path}.{key}" if path else str(key))


class Config(mmengine.config.Config):
    """mmengine's `Config`, which also knows where it came from."""

    #: The keys that `--options` set.
    _cli_options: set[str]
    #: The folders in which the user's modules lie.
    _import_dirs: list[str]
    #: The keys that were left open, and that the set-up filled in.
    _drawn: set[str]
    #: The runtime keys from which the config's files computed other values.
    _computed_from: set[str]
    #: What the run has recorded, where this is the config of one that is opened to be scored or used.
    _records: dict[str, Any]

    def __init__(self, cfg_dict: dict[str, Any] | None = None, filename: str | Path | None = None) -> None:
        super().__init__()
        self.__dict__.update(
            _filename=filename and str(filename),
            _cli_options=set(),
            _import_dirs=[],
            _drawn=set(),
            _computed_from=set(),
            _records={},
        )
        for key, value in plain(cfg_dict or {}).items():
            self[key] = value

    def __getattr__(self, name: str) -> Any:
        """A plain look-up. mmengine's goes through three layers, and hooks read the config at every step."""
        values = vars(self).get("_cfg_dict", ())
        if name in values:
            return dict.__getitem__(values, name)
        return super().__getattr__(name)

    @staticmethod
    def fromfile(filename: str | Path) -> "Config":
        """The same as `load_config`."""
        from pimm.config.load import load_config

        return load_config(filename)

    @property
    def pretty_text(self) -> str:
        from pimm.config.dump import dump_config

        return dump_config(self)

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
