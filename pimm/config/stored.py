"""Reads the config in a run's folder as data, and imports what it names only if the user vouches for it."""

import logging
from collections.abc import Mapping
from typing import Any

from pimm.config import project_code
from pimm.config.dump import Unwritten
from pimm.config.imports import add_import_dir, custom_import_names
from pimm.config.literal import LiteralConfig, NotDataError
from pimm.config.ownership import CONSENTS, is_own
from pimm.utils import importing
from pimm.utils.errors import ConfigError, some
from pimm.utils.fs import AnyPath

logger = logging.getLogger("pimm")


def parse_stored(text: bytes | str, path: AnyPath) -> LiteralConfig:
    """Raises `NotDataError` if someone has added code to the file."""
    try:
        config = LiteralConfig(text, str(path))
        config.values(resolve=str)
    except SyntaxError as error:
        raise ConfigError(f"{path}, line {error.lineno}: {error.msg}") from None
    except NotDataError:
        raise
    except (ValueError, TypeError, RecursionError):
        pass  # An argument of the wrong kind. It is reported once the names are resolved, if it still is.
    return config


def stored_values(
    run: AnyPath, config: LiteralConfig, record: Mapping[str, Any], trust_code: bool, is_for_training: bool
) -> dict[str, Any]:
    """The values of a run's config, with the folders of its modules made importable if it is trusted.

    Training takes the project's modules as they are now. Every other command takes them as the run had them.
    """
    is_trusted = trust_code or is_own(run, config, record)
    if is_trusted:
        importing.trust(config.dotted_paths())
        _add_import_dirs(run, config.import_dirs, record.get("code", {}), is_for_training)
    else:
        importing.distrust(config.dotted_paths(), str(run))
    try:
        values = config.values(_resolve)
    except ConfigError:
        raise
    except (ValueError, TypeError) as error:
        raise ConfigError(f"The config of {run} cannot be read: {error}") from None
    if is_trusted:
        return values
    _check_custom_imports(run, values)
    return _without_consents(values)


def _resolve(path: str) -> Any:
    """A class that is gone is missed only by the commands that build it."""
    try:
        return importing.resolve_name(path)
    except (ImportError, AttributeError):
        return Unwritten(path)


def _add_import_dirs(run: AnyPath, folders: list[str], code: project_code.Digests, is_for_training: bool) -> None:
    for folder in folders:
        add_import_dir(folder)
    changed = project_code.changed_files(code, folders)
    if not changed:
        return
    add_import_dir(project_code.restored_copy(run, code), first=not is_for_training)
    if not is_for_training:
        logger.info(f"The project's {some(changed)} changed since the run, so the run's own copy is used.")


def _check_custom_imports(run: AnyPath, values: Mapping[str, Any]) -> None:
    for name in custom_import_names(values.get("custom_imports")):
        if not name.startswith("pimm.compat.") and not importing.is_users_module(name):
            raise importing.UntrustedCodeError(run, f"imports the module {name}")


def _without_consents(value: Any) -> Any:
    """Whether pickles and a model's own code may run is for this user to say."""
    if isinstance(value, dict):
        return {key: False if key in CONSENTS else _without_consents(child) for key, child in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_without_consents, value))
    return value
