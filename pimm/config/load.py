"""From a file and its overrides to a checked config with its defaults filled in."""

import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from pimm.config.check import check_config, near_misses
from pimm.config.config import Config, plain
from pimm.config.files import ConfigFiles, match_synonyms
from pimm.config.imports import find_config, recorded_import_dirs, run_custom_imports
from pimm.config.options import parse_options
from pimm.config.override import apply_override, check_rate_override, idle_overrides
from pimm.config.runtime import KEYS, defaults
from pimm.utils.errors import ConfigError
from pimm.utils.fs import PathLike, is_url
from pimm.utils.redaction import add_secret

logger = logging.getLogger("pimm")

Options = Mapping[str, Any] | Iterable[str] | None


def load_config(path: PathLike, options: Options = None) -> Config:
    """Run the config at `path`, or the shipped one of that name. `options` is a dict or a list of `KEY=VALUE`."""
    cfg, problems = read_config(path, options)
    if problems:
        raise ConfigError("\n".join(problems))
    check_config(cfg, complete=False)
    return cfg


def read_config(path: PathLike, options: Options = None) -> tuple[Config, list[str]]:
    """The config, unchecked, and a sentence for each override that could not be applied."""
    given = match_synonyms(dict(options) if isinstance(options, Mapping) else parse_options(options or ()))
    add_secret(given.get("wandb_key"))
    file = find_config(str(path), Path.cwd())
    files = ConfigFiles({key.removeprefix("+"): value for key, value in given.items() if "." not in key})
    with recorded_import_dirs() as folders:
        values = files.run(file)
        add_secret(values.get("wandb_key"))
        values = _with_defaults(values)
        problems = _override(values, given, files)
        modules = run_custom_imports(values["custom_imports"])
    cfg = Config(values, str(path) if is_url(path) else file)
    cfg._cli_options.update(key.removeprefix("+") for key in given)
    cfg._import_dirs.extend(folders)
    read = files.read | _words_in(modules)
    assigned = [key for key in given if not key.startswith("+") and not any(f" {key}:" in text for text in problems)]
    for warning in near_misses(values, read | cfg._cli_options) + idle_overrides(values, assigned, read):
        logger.warning(warning)
    return cfg, problems


def make_config(values: Mapping[str, Any] | Any) -> Config:
    """A checked config from a dict, with the defaults filled in."""
    cfg = Config(_with_defaults(match_synonyms(plain(values))))
    add_secret(cfg.wandb_key)
    check_config(cfg, complete=False)
    run_custom_imports(cfg.custom_imports)
    return cfg


def _with_defaults(values: dict[str, Any]) -> dict[str, Any]:
    return values | {name: value for name, value in defaults().items() if name not in values}


def _override(values: dict[str, Any], given: Mapping[str, Any], files: ConfigFiles) -> list[str]:
    problems = []
    for key in sorted(given, key=lambda key: "." in key):
        name, dot, _ = key.removeprefix("+").partition(".")
        if not dot and name in files.assigned:
            continue  # Replaced while the files ran.
        try:
            apply_override(values, key, given[key])
        except ConfigError as error:
            problems.append(str(error))
            continue
        if dot and name in files.read and name not in KEYS:
            logger.warning(f"--options {key} does not reach what the config computed from {name!r}. Override that key.")
    try:
        check_rate_override(values, [key.removeprefix("+") for key in given])
    except ConfigError as error:
        problems.append(str(error))
    return problems


def _words_in(modules: list[ModuleType]) -> set[str]:
    """The attribute names and quoted words of the user's modules, any of which may be a config key being read."""
    files = [Path(module.__file__) for module in modules if module.__file__ and module.__file__.endswith(".py")]
    return {word for file in files for word in re.findall(r"[.'\"](\w+)", file.read_text("utf-8", "replace"))}
