"""From a file and its overrides to a checked config with its defaults filled in."""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from pimm.config import idle
from pimm.config.check import config_problems
from pimm.config.config import Config, leaves, plain
from pimm.config.dump import Unwritten
from pimm.config.files import ConfigFiles, Values, match_synonyms
from pimm.config.imports import add_import_dir, find_config, recorded_import_dirs, run_custom_imports
from pimm.config.literal import LiteralConfig, NotDataError
from pimm.config.options import parse_options
from pimm.config.override import apply_override
from pimm.config.run_record import CONFIG, is_run, read_record, records_in
from pimm.config.runtime import KEYS, PER_JOB, defaults
from pimm.config.stored import parse_stored, stored_values
from pimm.utils import importing
from pimm.utils.errors import ConfigError
from pimm.utils.fs import AnyPath, PathLike, as_path, is_url
from pimm.utils.redaction import add_environment_secrets, add_secret, is_secret_name

Options = Mapping[str, Any] | Iterable[str] | None

# A stored run may be made longer, or go on elsewhere, while what was computed from these keys stays as it was.
_FREE_IN_STORED = ("epoch", "max_iter", "evaluate", "device", "num_worker", "weight", *PER_JOB)


def load_config(path: PathLike, options: Options = None, trust_code: bool = False) -> Config:
    """The config at `path`, or the shipped one of that name. `options` is a dict or a list of `KEY=VALUE`.

    The `config.py` in a run's folder is read as data. The modules that it names are imported if this user trained the
    run, or with `trust_code`.
    """
    return _checked(*read_config(path, options, trust_code))


def read_config(path: PathLike, options: Options = None, trust_code: bool = False) -> tuple[Config, list[str]]:
    """The config, unchecked, and a sentence for each setting that could not be applied or would have no effect."""
    if (run := stored_run(path)) is not None:
        return _read_run(run, _parsed(options), trust_code, is_for_training=True)
    return _read_files(path, _parsed(options))


def load_run_config(run: AnyPath, options: Options = None, trust_code: bool = False) -> Config:
    """The config of a run that is opened to be tested, scored, inspected or exported.

    Hooks that the run's folder could not hold are left out.
    """
    if not (run / CONFIG).is_file():
        raise ConfigError(f"{run} is not a run's folder: it has no {CONFIG}. Give a run's save_path.")
    cfg, problems = _read_run(run, _parsed(options), trust_code, is_for_training=False)
    cfg.hooks = [hook for hook in cfg.hooks if not _holds_unwritten(plain(hook))]
    return _checked(cfg, problems)


def load_stored_text(
    text: str, path: AnyPath, record: Mapping[str, Any], options: Options = None, trust_code: bool = False
) -> Config:
    """As `load_run_config`, for a config that the file at `path` holds as `text`."""
    try:
        config = parse_stored(text, path)
    except NotDataError as error:
        raise ConfigError(f"The config in {path} holds code, at {error}. Export the run again.") from None
    return _checked(*_read_stored(path, config, record, _parsed(options), trust_code, is_for_training=False))


def make_config(values: Mapping[str, Any] | Config) -> Config:
    """A checked config from a dict, with the defaults filled in."""
    given = match_synonyms(plain(values))
    complete = _with_defaults(given)
    _note_own_values(complete)
    _search_working_directory(complete)
    modules = run_custom_imports(complete["custom_imports"])
    lateness = {key: 0 for key, _ in leaves(given)}
    settings = idle.Settings(complete, (), lateness, _words_in(modules, complete))
    return _checked(Config(complete), [*idle.near_misses(settings), *idle.overruled(settings)])


def stored_run(path: PathLike) -> AnyPath | None:
    """The run whose folder or stored config `path` is, if it is one."""
    file = as_path(path)
    if file.suffix != ".py" and is_run(file):
        return file
    if file.name == CONFIG and file.is_file() and is_run(file.parent):
        return file.parent
    return None


def _checked(cfg: Config, problems: list[str]) -> Config:
    if problems := problems + config_problems(cfg, complete=False):
        raise ConfigError("\n".join(problems))
    return cfg


def _parsed(options: Options) -> Values:
    given = dict(options) if isinstance(options, Mapping) else parse_options(options or ())
    _note_own_values(given)
    return match_synonyms(given)


def _read_files(path: PathLike, options: Values) -> tuple[Config, list[str]]:
    file = find_config(str(path), Path.cwd())
    with recorded_import_dirs() as folders:
        files = ConfigFiles(file, options)
        values = _with_defaults(files.run())
        _note_own_values(values)
        # An option that names a variable of the files has taken its place while they ran.
        pending = {key: value for key, value in options.items() if key.removeprefix("+") not in files.assigned}
        problems = _apply(values, pending)
        _search_working_directory(values)
        modules = run_custom_imports(values["custom_imports"])
    applied = [key for key in options if key not in problems]
    settings = idle.Settings(
        values, applied, files.lateness, files.read | files.attributes | _words_in(modules, values)
    )
    cfg = _config_of(values, str(path) if is_url(path) else file, options, folders)
    cfg._computed_from.update(files.read & KEYS.keys())
    found = [*idle.near_misses(settings), *idle.unread_options(settings, is_stored=False), *idle.overruled(settings)]
    return cfg, [*problems.values(), *found]


def _read_run(run: AnyPath, options: Values, trust_code: bool, is_for_training: bool) -> tuple[Config, list[str]]:
    path = (run / CONFIG).absolute()
    if options.get("resume") and not options.keys() & {"save_path", "weight"}:
        options = {**options, "save_path": str(run)}
    try:
        config = parse_stored(path.read_bytes(), path)
    except NotDataError as error:
        if trust_code:
            return _read_files(str(path), options)
        raise ConfigError(
            f"{path} holds code at {error}, which pimm did not write there. To execute it, pass --trust-code."
        ) from None
    return _read_stored(path, config, read_record(run), options, trust_code, is_for_training)


def _read_stored(
    path: AnyPath,
    config: LiteralConfig,
    record: Mapping[str, Any],
    options: Values,
    trust_code: bool,
    is_for_training: bool,
) -> tuple[Config, list[str]]:
    with recorded_import_dirs() as folders:
        stored = stored_values(path.parent, config, record, trust_code, is_for_training)
        values = _with_defaults(match_synonyms({key: stored[key] for key in stored if key not in PER_JOB}))
        _note_own_values(options)
        problems = _apply(values, options)
        if any(key.startswith("custom_imports") for key in options):
            _search_working_directory(values)
        modules = run_custom_imports(values["custom_imports"], may_be_gone=not is_for_training)
    applied = [key for key in options if key not in problems]
    lateness = {key: 0 for key, _ in leaves(stored)}
    settings = idle.Settings(values, applied, lateness, _words_in(modules, values))
    cfg = _config_of(values, str(path), options, folders)
    cfg._computed_from.update(record.get("computed_from", ()))
    found = [*idle.unread_options(settings, is_stored=True), *idle.overruled(settings)]
    if is_for_training:
        found += _stale_runtime_keys(cfg, stored, applied)
    else:
        cfg._records.update(records_in(record))
    return cfg, [*problems.values(), *found]


def _stale_runtime_keys(cfg: Config, stored: Values, options: list[str]) -> Iterator[str]:
    for key in options:
        if key in cfg._computed_from and key not in _FREE_IN_STORED and plain(cfg[key]) != stored.get(key):
            yield idle.stale_option(key, stored)


def _config_of(values: Values, filename: str | Path, options: Values, import_dirs: list[str]) -> Config:
    cfg = Config(values, filename)
    cfg._cli_options.update(key.removeprefix("+") for key in options)
    cfg._import_dirs.extend(import_dirs)
    return cfg


def _with_defaults(values: Values) -> Values:
    return values | {name: value for name, value in defaults().items() if name not in values}


def _apply(values: Values, options: Values) -> dict[str, str]:
    """Set the options, the dotted ones last. Returns the refusal of each that cannot be set."""
    problems = {}
    for key in sorted(options, key=lambda key: "." in key):
        try:
            apply_override(values, key, options[key])
        except ConfigError as error:
            problems[key] = str(error)
    return problems


def _note_own_values(values: Values) -> None:
    """The user wrote these: their secrets are to be masked, and the code that they name may be imported."""
    add_environment_secrets()
    for key, value in leaves(plain(values)):
        if is_secret_name(key.rpartition(".")[2]):
            add_secret(value)
        if isinstance(value, str):
            importing.trust([value])


def _search_working_directory(values: Values) -> None:
    if isinstance(values["custom_imports"], Mapping):
        add_import_dir(os.getcwd(), first=False)


def _holds_unwritten(entry: Any) -> bool:
    return any(isinstance(value, Unwritten) for _, value in leaves(entry))


def _words_in(modules: list[ModuleType], values: Values) -> set[str]:
    """The attribute names and quoted words in the user's modules, any of which may be a config key being read."""
    classes = (value for _, value in leaves(values) if isinstance(value, type))
    modules = [*modules, *filter(None, (sys.modules.get(kind.__module__) for kind in classes))]
    files = {Path(file) for module in modules if (file := getattr(module, "__file__", None)) and file.endswith(".py")}
    texts = (file.read_text("utf-8", "replace") for file in files if file.is_file())
    return {word for text in texts for word in re.findall(r"[.'\"](\w+)", text)}
