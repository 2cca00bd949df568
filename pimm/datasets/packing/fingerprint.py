"""A digest of all that a dataset's lengths may depend on: its settings, code, tokenizer, arrays and files.

An object can stand in for its own attributes with a `fingerprint()` method, whose result is digested instead.
"""

import hashlib
import inspect
import logging
import os
import pickle
import re
import sys
import types
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from pimm.utils.fs import RemotePath, file_stamp, is_url, known_file, was_seen

_NAMES_A_PATH = re.compile("path|root|dir|folder|file", re.IGNORECASE)
_READS_AS_PATH = re.compile(r"/\w|\w/")
_LONGEST_PATH = 1024


class OpaqueError(Exception):
    """Some object's content cannot be seen, so a change in it would go unnoticed."""


def fingerprint(*things: Any) -> str:
    """The same text for the same things in any process. Raises `OpaqueError`."""
    digest = _Digest()
    try:
        digest.add(things)
    except RecursionError:
        raise OpaqueError("an object that is nested too deeply") from None
    return digest.hash.hexdigest()


class _Digest:
    def __init__(self) -> None:
        self.hash = hashlib.blake2b(digest_size=16)
        self._seen: dict[int, Any] = {}  # Holds the objects, so that no id is used twice.
        self._folders: set[str] = set()

    def _write(self, *values: Any) -> None:
        self.hash.update(ascii(values).encode())

    def add(self, value: Any, name: str = "") -> None:
        """`name` is the attribute or key under which the value was found."""
        if value is None or isinstance(value, int | float | bytes | range | np.generic | np.dtype | torch.dtype):
            self._write(value)
        elif isinstance(value, RemotePath):
            self._write(value.url, file_stamp(value))
        elif isinstance(value, str | os.PathLike):
            self._add_text(os.fspath(value), isinstance(value, os.PathLike) or bool(_NAMES_A_PATH.search(name)))
        elif isinstance(value, np.ndarray | torch.Tensor):
            self._add_array(value, name)
        elif isinstance(value, list | tuple | set | frozenset):
            self._add_collection(value, name)
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            self._add_object(value)

    def _add_collection(self, items: Collection[Any], name: str) -> None:
        self._write(len(items))
        if not isinstance(items, list | tuple):
            items = sorted(items, key=repr)
        elif all(type(item) is int for item in items):
            self._write(items)
            return
        for item in items:
            self.add(item, name)

    def _add_text(self, text: str, may_be_folder: bool) -> None:
        self._write(text)
        if len(text) > _LONGEST_PATH or not (may_be_folder or "." in text):
            return
        path = os.path.expanduser(text)
        if is_url(text):
            self._add_url(text)
        elif os.path.isfile(path):
            self._write(file_stamp(path))
        elif may_be_folder and os.path.isdir(path):
            self._add_folder(path)

    def _add_folder(self, path: str) -> None:
        for folder, subfolders, files in os.walk(path, followlinks=True):
            real_path = os.path.realpath(folder)
            if real_path in self._folders:
                subfolders.clear()
                continue
            self._folders.add(real_path)
            subfolders[:] = sorted(name for name in subfolders if not name.startswith((".", "__pycache__")))
            self._write([(name, file_stamp(os.path.join(folder, name))) for name in sorted(files)])

    def _add_url(self, url: str) -> None:
        """One that the dataset merely holds, as in a caption, and has never looked up is left alone."""
        if known_file(url) is not None:
            self._write(file_stamp(url))
        elif was_seen(url) and url not in self._folders:
            self._folders.add(url)
            self._write(RemotePath(url).entries(recursive=True))

    def _add_array(self, array: Any, name: str) -> None:
        self._write(tuple(array.shape), str(array.dtype))
        if isinstance(array, np.memmap) and array.filename:  # May be far larger than memory.
            return self._write(str(array.filename), array.offset, file_stamp(array.filename))
        if isinstance(array, torch.Tensor):
            array = array.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        if array.dtype.kind in "OU":
            return self.add(array.tolist(), name)
        self.hash.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def _add_object(self, value: Any) -> None:
        if isinstance(value, logging.Logger | types.ModuleType):
            return
        if isinstance(value, type):
            for kind in value.__mro__:
                source_file = getattr(sys.modules.get(kind.__module__), "__file__", None)
                self._write(kind.__qualname__, file_stamp(source_file or ""))
        elif isinstance(value, types.FunctionType):
            cells = inspect.getclosurevars(value).nonlocals
            self.add((value.__code__, value.__defaults__, value.__kwdefaults__, cells))
        elif isinstance(value, types.CodeType):
            self.add((value.co_code, value.co_names, value.co_consts))
        elif isinstance(value, types.MethodType):
            self.add((value.__func__, value.__self__))
        elif isinstance(value, partial):
            self.add((value.func, value.args, value.keywords))
        else:
            self.add(type(value))
            for key, item in _content(value).items():
                self._write(key)
                is_path = isinstance(item, str) and not isinstance(value, Mapping) and _READS_AS_PATH.search(item)
                self.add(item, "path" if is_path else str(key))


def _content(value: Any) -> Mapping[Any, Any]:
    """What stands for an object. This is a guess by design: it must work on any user's dataset."""
    if isinstance(value, Mapping):
        return value
    if callable(getattr(value, "fingerprint", None)):
        return {"fingerprint": value.fingerprint()}
    if isinstance(getattr(value, "_fingerprint", None), str):  # Hugging Face datasets keep their own.
        return {"fingerprint": value._fingerprint}
    if hasattr(value, "get_vocab") and hasattr(value, "special_tokens_map"):
        backend = getattr(value, "backend_tokenizer", None)
        rules = backend.to_str() if backend is not None else (sorted(value.get_vocab().items()), value.init_kwargs)
        return {"rules": repr(rules), "special": repr(value.special_tokens_map), "template": value.chat_template}
    if getattr(value, "__dict__", None) and not hasattr(value, "getpixel"):  # A PIL image keeps its pixels elsewhere.
        return vars(value)
    try:
        return {"pickle": pickle.dumps(value)}
    except Exception:
        raise OpaqueError(f"a {type(value).__name__}") from None
