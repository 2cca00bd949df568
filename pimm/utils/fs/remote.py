"""Requests to object storage, through fsspec. Nothing here is cached.

A missing file raises `FileNotFoundError`, and any other failure `StorageError`. The libraries of object stores retry
by themselves. fsspec's client for web servers does not, so its requests are repeated here.
"""

import asyncio
import errno
import os
import queue
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pimm.utils.errors import ConfigError, StorageError, import_extra
from pimm.utils.fs.atomic import replacing

#: How many requests one task keeps under way.
CONCURRENCY = 16

_WEB_PAUSES = (0.2, 1, 3, 10)  # Seconds before each further attempt.
_MISSING = (404, 410)
_URL = re.compile(r"([a-zA-Z][\w+.-]+)://([^/]*)")
_VERSION_KEYS = ("ETag", "etag", "mtime", "created")

Item = TypeVar("Item")
Result = TypeVar("Result")


class Entry(NamedTuple):
    """A file or a folder. A file's `version` changes with its content."""

    url: str
    is_folder: bool
    size: int = 0
    version: str = ""


def is_url(path: Any) -> bool:
    return _URL.match(str(path)) is not None


# By process. A forked child keeps its parent's clients: closing them would close the parent's connections.
_clients: dict[tuple[int, str], Any] = {}
_locks: dict[int, threading.Lock] = {}


def _client(url: str) -> Any:
    root = _URL.match(url)
    pid = os.getpid()
    assert root is not None, url
    with _locks.setdefault(pid, threading.Lock()):
        if (pid, root[0]) not in _clients:
            _clients[pid, root[0]] = _connect(url, *root.groups())
        return _clients[pid, root[0]]


def _connect(url: str, scheme: str, host: str) -> Any:
    import fsspec

    if ":" in host.rpartition("@")[0]:
        raise ConfigError(f"A {scheme}:// URL holds a password, which the run's files would keep. Use fsspec's config.")
    options: dict[str, Any] = {"skip_instance_cache": True}
    if scheme not in ("http", "https"):
        options["use_listings_cache"] = False
    if scheme in ("s3", "s3a"):
        import_extra("s3fs", "s3")
        retries = {
            "mode": os.environ.get("AWS_RETRY_MODE", "standard"),
            "total_max_attempts": int(os.environ.get("AWS_MAX_ATTEMPTS", 10)),
        }
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = {"retries": retries, "max_pool_connections": 4 * CONCURRENCY} | configured
    try:
        client = fsspec.url_to_fs(url, **options)[0]
    except (ImportError, ValueError) as error:
        raise ConfigError(f"{url} cannot be opened: {error}") from None
    if scheme in ("s3", "s3a"):
        client.connect()  # Now, since threads that began together would each open a session.
    return client


def _request(url: str, verb: str, send: Callable[[Any], Result]) -> Result:
    """`send(client)`, with its errors as this module's. `verb` completes "could not be ..."."""
    pauses = list(_WEB_PAUSES) if url.lower().startswith(("http://", "https://")) else []
    while True:
        try:
            return send(_client(url))
        except ConfigError:
            raise
        except Exception as error:
            cause = _true_cause(error)
            if isinstance(cause, FileNotFoundError) and verb != "written":  # In writing, the bucket is missing.
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url) from None
            if not pauses or not _may_pass(cause):
                raise StorageError(f"{url} could not be {verb}: {type(cause).__name__}: {cause}") from error
        time.sleep(pauses.pop(0))


def _true_cause(error: BaseException) -> BaseException:
    """fsspec reports any failure of a web server as a missing file."""
    cause = error.__cause__
    if not isinstance(error, FileNotFoundError) or cause is None or getattr(cause, "status", None) in _MISSING:
        return error
    is_from_web = type(cause).__module__.startswith("aiohttp") or isinstance(cause, asyncio.TimeoutError)
    return cause if is_from_web else error


def _may_pass(error: BaseException) -> bool:
    """Whether another attempt may succeed: the server was unreachable, busy or failing."""
    status = getattr(error, "status", None)
    return status is None or status in (408, 429) or status >= 500


def _entry(url: str, info: dict[str, Any]) -> Entry:
    version = next((str(info[key]).strip('"') for key in _VERSION_KEYS if info.get(key)), "")
    return Entry(url, info["type"] == "directory", info.get("size") or 0, version)


def stat(url: str) -> Entry | None:
    """None if nothing is there. fsspec's own `exists` would say the same of a server that is down."""
    try:
        return _entry(url, _request(url, "read", lambda client: client.info(url)))
    except FileNotFoundError:
        return None


def entries(url: str, recursive: bool = False) -> list[Entry]:
    """What a folder holds, sorted. With `recursive`, its files at any depth. A missing folder holds nothing."""
    url = url.rstrip("/")
    try:
        return sorted(_request(url, "listed", lambda client: _listing(client, url, recursive)))
    except FileNotFoundError:
        return []


def _listing(client: Any, url: str, recursive: bool) -> list[Entry]:
    if not recursive:
        infos = client.ls(url, detail=True)
    elif url.startswith(("s3://", "s3a://")):  # One listing of all keys, which raises by itself.
        infos = client.find(url, detail=True).values()
    else:  # A walk, which would pass over a folder that fails.
        infos = client.find(url, detail=True, on_error="raise").values()
    prefix = client._strip_protocol(url).rstrip("/") + "/"
    found = []
    for info in infos:
        name = info["name"].removeprefix(prefix).rstrip("/")
        is_marker = info["name"].endswith("/") and info["type"] != "directory"  # As a web console makes them.
        if name and info["name"].startswith(prefix) and not is_marker:
            found.append(_entry(f"{url}/{name}", info))
    return found


def read(url: str, start: int | None = None, stop: int | None = None) -> bytes:
    return _request(url, "read", lambda client: client.cat_file(url, start=start, end=stop))


def write(url: str, data: bytes, replace: bool = True) -> None:
    """Readers see the whole file or none of it. Without `replace`, it fails if the file exists."""
    options = {} if replace else {"mode": "create"}
    _request(url, "written", lambda client: _make_parent(client, url))
    _request(url, "written", lambda client: client.pipe_file(url, data, **options))


def upload(path: Path, url: str) -> None:
    _request(url, "written", lambda client: _make_parent(client, url))
    _request(url, "written", lambda client: client.put_file(str(path), url))


def _make_parent(client: Any, url: str) -> None:
    """Only a file system has folders. Asking an object store for one would create the bucket."""
    if not client.async_impl:
        client.makedirs(url.rpartition("/")[0], exist_ok=True)


def download(url: str, path: Path) -> None:
    with replacing(path) as partial:
        _request(url, "read", lambda client: client.get_file(url, str(partial)))


def delete(url: str) -> None:
    with suppress(FileNotFoundError):
        _request(url, "deleted", lambda client: client.rm_file(url))


def concurrently(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, on threads, for a function that mostly waits for requests. The first error cancels what has not begun."""
    with ThreadPoolExecutor(CONCURRENCY, "pimm-storage") as pool:
        yield from pool.map(function, items)


_tasks: "dict[int, queue.SimpleQueue[Callable[[], object]]]" = {}  # By process, since threads do not fork.


def in_background(task: Callable[[], object]) -> None:
    """Begin to fetch something that will be read later. A failure is left for that reader to meet, and to report."""
    if os.getpid() not in _tasks:
        waiting = _tasks.setdefault(os.getpid(), queue.SimpleQueue())
        for _ in range(CONCURRENCY):  # Daemons, so that no process waits for them at its exit.
            threading.Thread(target=_serve, args=(waiting,), name="pimm-prefetch", daemon=True).start()
    _tasks[os.getpid()].put(task)


def _serve(waiting: "queue.SimpleQueue[Callable[[], object]]") -> None:
    while True:
        with suppress(StorageError, ConfigError, FileNotFoundError):
            waiting.get()()
