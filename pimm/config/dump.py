"""Writes a config as a Python file that loads back to the same values."""

import enum
import keyword
import logging
import math
import pkgutil
import re
from functools import partial
from pathlib import PurePath
from typing import Any, NoReturn

from pimm.config.config import Config, leaves, plain
from pimm.config.runtime import PER_JOB
from pimm.utils.errors import ConfigError
from pimm.utils.redaction import MASK, is_secret_name, redact

logger = logging.getLogger("pimm")

_WIDTH = 110


class Unwritten:
    """Stands in a written config for a value that has no source form, such as a lambda."""

    def __init__(self, description: str) -> None:
        self.description = description

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ConfigError(
            f"{self.description} was defined inside the config, so the run's config.py does not hold it. "
            "Set it again with --options, or use the original config."
        )

    def __repr__(self) -> str:
        return f"Unwritten({self.description!r})"


class _Source:
    """Turns values into source text, noting the imports that it needs and the keys that it cannot write."""

    def __init__(self) -> None:
        self.imports: set[str] = set()
        self.failed: list[str] = []

    def write(self, value: Any, path: str, depth: int = 0) -> str:
        if isinstance(value, dict):
            return self._dict(value, path, depth)
        if type(value) in (list, tuple):
            return self._sequence(value, path, depth)
        if type(value) in (set, frozenset):
            return f"{type(value).__name__}({self.write(sorted(value, key=repr), path, depth)})"
        if isinstance(value, partial):
            function, args, keywords = (self.write(part, path) for part in (value.func, value.args, value.keywords))
            return f"{self._named('functools.partial')}({function}, *{args}, **{keywords})"
        return self._scalar(value) or self._array(value, path) or self._reference(value) or self._give_up(value, path)

    def _dict(self, value: dict[Any, Any], path: str, depth: int) -> str:
        children = {key: self.write(child, f"{path}.{key}", depth + 1) for key, child in value.items()}
        if all(map(_is_name, value)):
            return _wrap("dict(", [f"{key}={text}" for key, text in children.items()], ")", depth)
        return _wrap("{", [f"{self.write(key, path)}: {text}" for key, text in children.items()], "}", depth)

    def _sequence(self, value: list[Any] | tuple[Any, ...], path: str, depth: int) -> str:
        items = [self.write(child, f"{path}.{index}", depth + 1) for index, child in enumerate(value)]
        if isinstance(value, list):
            return _wrap("[", items, "]", depth)
        if len(items) == 1:
            return f"({items[0]},)"
        return _wrap("(", items, ")", depth)

    def _scalar(self, value: Any) -> str | None:
        if type(value) in (str, bytes):  # A doubled brace would be read as a template.
            return repr(redact(value) if type(value) is str else value).replace("{{", "{\\x7b")
        if type(value) is float and not math.isfinite(value):
            return f"float('{value}')"
        if value is None or type(value) in (bool, int, float, complex, range, slice):
            return repr(value)
        return f"{self._named('pathlib.Path')}({self._scalar(str(value))})" if isinstance(value, PurePath) else None

    def _array(self, value: Any, path: str) -> str | None:
        library = type(value).__module__
        if library not in ("numpy", "torch") or not hasattr(value, "tolist"):
            return None
        items = self.write(value.tolist(), path)
        if library == "torch":
            return f"{self._named('torch.tensor')}({items}, dtype={self._named(str(value.dtype))})"
        return f"{self._named('numpy.array')}({items}, dtype={str(value.dtype)!r})" if value.ndim else items

    def _reference(self, value: Any) -> str | None:
        if isinstance(value, enum.Enum):
            names = [f"{type(value).__module__}.{type(value).__qualname__}.{value.name}"]
        elif type(value).__module__ == "torch" and type(value).__name__ == "dtype":
            names = [str(value)]
        else:
            module = getattr(value, "__module__", None)
            names = [f"{module}.{getattr(value, attribute, '')}" for attribute in ("__qualname__", "__name__")]
        for name in names:
            try:
                if not name.startswith("__") and pkgutil.resolve_name(name) == value:
                    return self._named(name)
            except (ImportError, AttributeError, ValueError):
                continue
        return None

    def _named(self, dotted: str) -> str:
        self.imports.add("from pkgutil import resolve_name")
        return f"resolve_name({dotted!r})"

    def _give_up(self, value: Any, path: str) -> str:
        self.imports.add("from pimm.config import Unwritten")
        self.failed.append(path)
        if isinstance(value, Unwritten):
            return repr(value)
        return repr(Unwritten(getattr(value, "__qualname__", None) or f"{type(value).__name__} object"))


def _is_name(key: Any) -> bool:
    return isinstance(key, str) and key.isascii() and key.isidentifier() and not keyword.iskeyword(key)


def _wrap(opener: str, items: list[str], closer: str, depth: int) -> str:
    line = f"{opener}{', '.join(items)}{closer}"
    if "\n" not in line and len(line) + 4 * depth < _WIDTH - 20:
        return line
    pad = "    " * depth
    return f"{opener}\n" + "".join(f"{pad}    {item},\n" for item in items) + pad + closer


def portable(cfg: Config | dict[str, Any]) -> dict[str, Any]:
    """The values that define the run: no secret, and nothing that belongs to one job alone."""
    return _without_secrets({key: value for key, value in plain(cfg).items() if key not in PER_JOB})


def _without_secrets(value: Any, key: object = "") -> Any:
    """A secret becomes None, for which libraries fall back on the login of whoever runs the config."""
    if isinstance(value, dict):
        return {name: _without_secrets(child, name) for name, child in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_without_secrets, value))
    if isinstance(value, str) and (is_secret_name(key) or (value != MASK and redact(value) == MASK)):
        return None
    return value


def dump_config(cfg: Config | dict[str, Any]) -> str:
    """The source of a config file with the values of `cfg`. It says which keys cannot be written."""
    source = _Source()
    body = [f"{key} = {source.write(value, key)}" for key, value in portable(cfg).items() if key.isidentifier()]
    for path in source.failed:
        logger.warning(f"{path} cannot be written to config.py, which will not repeat the run. Define it in a module.")
    import_dirs = cfg._import_dirs if isinstance(cfg, Config) else []
    folders = [f"add_import_dir({folder!r})" for folder in reversed(import_dirs)]
    if folders:
        source.imports.add("from pimm.config import add_import_dir")
    sections = (sorted(source.imports), folders, body)
    return "\n\n".join("\n".join(lines) for lines in sections if lines) + "\n"


def flatten(cfg: Config | dict[str, Any]) -> dict[str, str]:
    """Each dotted key with its value as text, for comparing two configs without running either."""
    source = _Source()
    return {path: re.sub(r"\n *", "", source.write(value, path)) for path, value in leaves(portable(cfg))}


def jsonable(value: Any) -> Any:
    """A plain config with whatever JSON cannot hold turned into text."""
    if isinstance(value, dict):
        return {str(key): jsonable(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(child) for child in value]
    if value is None or type(value) in (bool, int, float):
        return value
    return redact(getattr(value, "__qualname__", None) or str(value))
