"""Replay around any iterable, with or without the trainer."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from pimm.datasets.replay.augment import check_count, duplicate_batches
from pimm.datasets.replay.cache import DEFAULT_MAX_BYTES, ReplayCache, check_sizes, serve
from pimm.datasets.replay.copies import Copier, PassKey
from pimm.datasets.replay.threaded import ThreadedSource, state_of
from pimm.utils import comm
from pimm.utils.seeding import derive_seed
from pimm.utils.watchdog import OperationWatchdog

_FORMAT_VERSION = 1


class _Pass(NamedTuple):
    source: ThreadedSource
    cache: ReplayCache


class CachedReplayDataLoader:
    """Fetches batches in the background, turns each into several, and serves those in a random order, each once.

    The order depends on `seed` (by default torch's), the rank and the pass. `copies` states how many batches the
    function returns, so that `len` is known. `watchdog` holds arguments of the `OperationWatchdog` that reports stalls.

    A thread reads the source two batches ahead, so the source must not reuse a batch's memory, and must load in worker
    processes if it draws from the global generators. The function runs in that thread if it takes a `generator`, and
    otherwise on the consuming thread, seeded. A served batch may be changed in place.

    `state_dict` holds positions. On a resume a list is sought, a source with `state_dict` is restored through it, and
    any other is read again from its start. An error in the background is raised at the next draw, or by `close`. A
    thread that is blocked in the source is reported after a second, and never holds up the exit.
    """

    def __init__(
        self,
        data_loader: Iterable[Any],
        cache_size: int,
        cache_augmentation_fn: Callable[..., Sequence[Any]],
        concat_size: int = 1,
        name: str = "cached_replay_dataloader",
        *,
        seed: int | None = None,
        max_bytes: float = DEFAULT_MAX_BYTES,
        copies: int | None = None,
        watchdog: dict[str, Any] | None = None,
    ) -> None:
        check_sizes(cache_size, concat_size, max_bytes)
        self.data_loader = data_loader
        self.cache_size = cache_size
        self.cache_augmentation_fn = cache_augmentation_fn
        self.concat_size = concat_size
        self.name = name
        self.seed = torch.initial_seed() if seed is None else seed
        self.max_bytes = max_bytes
        self.copier = Copier(cache_augmentation_fn, copies)
        self.watchdog = OperationWatchdog(**(watchdog or {}), name=name)
        self.epoch = 0
        self._pass: _Pass | None = None
        self._restored: dict[str, Any] | None = None
        self._state_at_close: dict[str, Any] | None = None

    @property
    def dataset(self) -> Any:
        return getattr(self.data_loader, "dataset", None)

    def __len__(self) -> int:
        total = self.copier.total(len(self.data_loader))  # type: ignore[arg-type]
        if total is None:
            raise TypeError(f"{self.name}: the number of batches that the function returns is not known. Pass copies.")
        return math.ceil(total / self.concat_size)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        """A new pass or, after `load_state_dict`, the rest of the saved one. The last batch may join fewer entries."""
        if self._pass is not None:
            self.set_epoch(self.epoch + 1)
        self._state_at_close = None
        key = PassKey(self.seed, comm.get_rank(), self.epoch)
        bookmarks = self._restored["marks"] if self._restored else [(0, None)]
        state = self._restored or ReplayCache.state_at_start(state_of(self.data_loader))
        with closing(ThreadedSource(self.data_loader, self.copier, key, bookmarks, self.watchdog)) as source:
            cache = ReplayCache(source, self.cache_size, self.max_bytes, derive_seed("replay draws", *key), state)
            this_pass = self._pass = _Pass(source, cache)
            self._restored = None
            while self._pass is this_pass:  # Until it ends, is closed, or another one begins.
                source.check()
                if drawn := cache.draw(self.concat_size):
                    yield serve(drawn, self.concat_size > 1)
                elif self._pass is this_pass:
                    self._pass = None
                    self.epoch += 1

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that of number `epoch`."""
        self.close()
        if epoch != self.epoch:
            self._restored = None
        self.epoch = epoch
        self._state_at_close = None

    def state_dict(self) -> dict[str, Any]:
        """Positions only, and the source's states if it has `state_dict`."""
        cache = self._restored or self._state_at_close
        if cache is None and self._pass is not None:
            cache = self._pass.cache.state_dict()
        if cache is None:  # Between passes.
            cache = ReplayCache.state_at_start(state_of(self.data_loader))
        return {"format_version": _FORMAT_VERSION, "seed": self.seed, "epoch": self.epoch, "cache": cache}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["format_version"] > _FORMAT_VERSION:
            raise ValueError(f"{self.name}: this state has format_version {state['format_version']}. Upgrade pimm.")
        self.close()
        self.seed = state["seed"]
        self.epoch = state["epoch"]
        self._restored = state["cache"]
        self._state_at_close = None

    def close(self) -> None:
        """End the pass under way, and raise an error of the background that has not been raised yet."""
        if self._pass is None:
            return
        source, cache = self._pass
        self._pass = None
        self._restored = None
        self._state_at_close = cache.state_dict()
        source.close()
        source.check()

    def __enter__(self) -> "CachedReplayDataLoader":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def get_cached_replay_dataloader(
    use_cache: bool = False,
    cache_size: int = 32,
    concat_size: int = 1,
    cache_augment_fn: Callable[..., Sequence[Any]] | None = None,
    cache_replay_name: str = "cached_replay_dataloader",
    webdataset: bool = True,
    **loader_kwargs: Any,
) -> DataLoader[Any] | CachedReplayDataLoader:
    """torch's `DataLoader(**loader_kwargs)` or, with `use_cache`, replay around one.

    `batch_size` is then the size after joining, and `num_workers` is 1 unless given, which keeps the dataset's random
    draws apart from the model's. `webdataset` has no effect: shards and other datasets load alike.
    """
    if (collate := getattr(loader_kwargs.get("dataset"), "collate_fn", None)) is not None:
        loader_kwargs.setdefault("collate_fn", collate)
    if not use_cache:
        return DataLoader(**loader_kwargs)
    check_count("concat_size", concat_size)
    size = loader_kwargs.get("batch_size", 1)
    if concat_size > 1:
        if size is None or size % concat_size:
            raise ValueError(
                f"batch_size={size} is the size after joining, so concat_size={concat_size} must divide it."
            )
        loader_kwargs["batch_size"] = size // concat_size
    generator = loader_kwargs.get("generator")
    loader_kwargs.setdefault("num_workers", 1)
    return CachedReplayDataLoader(
        DataLoader(**loader_kwargs),
        cache_size,
        cache_augment_fn or partial(duplicate_batches, n=1),
        concat_size,
        cache_replay_name,
        seed=None if generator is None else generator.initial_seed(),
    )
