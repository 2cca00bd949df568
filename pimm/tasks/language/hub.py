"""Names of pretrained models, and the revision of each that a run keeps using, whatever is published later."""

import os
from pathlib import Path

from pimm.utils.errors import ConfigError, import_extra
from pimm.utils.records import remember


def source_name(pretrained: str | os.PathLike[str]) -> str:
    """The absolute path of a folder, or the name of a model on the Hub."""
    name = os.path.expanduser(pretrained)
    return os.path.abspath(name) if os.path.exists(name) else name


def pinned_revision(name: str, revision: str | None = None, filename: str = "config.json") -> str | None:
    """The commit that `revision` of the Hub model `name` was when the run began. None for a folder.

    Without a `revision` it is the first that the run used for that name, so a tokenizer follows its model.
    """
    if os.path.exists(name):
        if revision is not None:
            raise ConfigError(f"revision={revision!r} is for a model on the Hub, but {name} is a folder.")
        return None
    if revision is None:
        return remember(f"revision:{name}", lambda: _commit_of(name, None, filename))
    commit = remember(f"revision:{name}@{revision}", lambda: _commit_of(name, revision, filename))
    remember(f"revision:{name}", lambda: commit)
    return commit


def find_file(name: str, filename: str, revision: str | None) -> Path | None:
    """A file of a folder or of a Hub model, or None if it cannot be had."""
    try:
        return require_file(name, filename, revision)
    except ConfigError:
        return None


def require_file(name: str, filename: str, revision: str | None) -> Path:
    """A file of a folder or of a Hub model."""
    cached_file = import_extra("transformers", "hf").utils.cached_file
    try:
        path = cached_file(name, filename, revision=revision)
    except (OSError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise ConfigError(f"cannot load pretrained={name!r}. Give a model on the hub or a folder. {cause}") from error
    if path is None:
        raise ConfigError(f"cannot load pretrained={name!r}: it has no {filename}.")
    return Path(path)


def _commit_of(name: str, revision: str | None, filename: str) -> str | None:
    """The Hub's cache keeps each file in a folder that is named after its commit."""
    path = find_file(name, filename, revision) or find_file(name, "adapter_config.json", revision)
    return revision if path is None else path.parent.name
