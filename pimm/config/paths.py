"""Makes the paths in a config absolute, so that a stored config means the same files from any working directory."""

import glob
import os
import re
from pathlib import PurePath
from typing import Any

from pimm.utils.fs import is_url

_PATH_KEY = re.compile(
    r"(^|_)(root|path|dir|file|folder|shard|image|video|scan|pretrained|tokenizer|processor|weight|checkpoint)s?$"
)
# These hold names, or paths that start from another folder than the working directory.
_NAME_KEYS = ("type", "name", "names", "split", "imports", "keyword", "keywords", "replacement", "caption", "prompts")
_WILDCARD = re.compile(r"[*?\[{]")


def with_absolute_paths(value: Any, key: str = "") -> Any:
    """A copy of a plain config in which each relative path starts from the working directory.

    A string counts as a path if that file or folder exists, and either its key or its form says so.
    """
    if key in _NAME_KEYS or key.endswith("_split") or key.startswith("wandb_"):
        return value
    if isinstance(value, dict):
        return {name: with_absolute_paths(child, str(name)) for name, child in value.items()}
    if type(value) in (list, tuple):
        return type(value)(with_absolute_paths(child, key) for child in value)
    if isinstance(value, PurePath) and os.path.exists(value):
        return type(value)(os.path.abspath(value))
    if isinstance(value, str):
        return _absolute(value, key)
    return value


def _absolute(text: str, key: str) -> str:
    if not text or is_url(text) or os.path.isabs(text):
        return text
    path = os.path.expanduser(text)
    has_path_key = _PATH_KEY.search(key) is not None
    has_path_form = "/" in text or ("." in text and os.path.isfile(path))
    if (has_path_key or has_path_form) and os.path.exists(path):
        return os.path.abspath(path)
    if has_path_key and _is_pattern_of_files(path):
        return os.path.join(glob.escape(os.getcwd()), path)
    return text


def _is_pattern_of_files(text: str) -> bool:
    if not _WILDCARD.search(text) or "\0" in text:
        return False
    return next(glob.iglob(re.sub(r"\{[^{}]*\}", "*", text), recursive=True), None) is not None
