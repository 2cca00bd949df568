"""What packing does with a sample: measure it, split it, cut it and join it with others.

A collate may define any of the methods of the protocols here. Without them, point clouds and dicts of tokens are
recognised.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import numpy as np

from pimm.datasets import tally
from pimm.datasets.builder import COLLATES
from pimm.datasets.collate import Collate, collate_fn, is_offset_key, natural_length
from pimm.datasets.packing.settings import PackingSettings
from pimm.utils.errors import ConfigError
from pimm.utils.importing import resolve_name
from pimm.utils.packed import BatchLayout


@runtime_checkable
class Prepares(Protocol):
    def prepare(self, sample: Any) -> Any:
        """The sample in the form that the other methods take."""


@runtime_checkable
class Measures(Protocol):
    def sample_length(self, sample: Any) -> int:
        """The room that the sample takes in a pack."""


@runtime_checkable
class Truncates(Protocol):
    def truncate(self, sample: Any, length: int) -> Any:
        """The sample cut to `length`, or None to drop it."""


@runtime_checkable
class Splits(Protocol):
    def split_sample(self, sample: Any, length: int, may_cut: bool) -> list[Any]:
        """Parts that together train all of the sample. Without `may_cut`, only those that never see one another."""

    def splitting_at(self, length: int) -> Collate:
        """This collate, for batches that are not packed, in which a longer document becomes several rows."""


@runtime_checkable
class JoinsPacks(Protocol):
    def collate_packs(self, packs: Sequence[Sequence[Any]]) -> Any:
        """One micro-batch."""


class SampleFormat:
    """The collate's own methods where it has them, and defaults elsewhere."""

    def __init__(self, collate: Collate, settings: PackingSettings) -> None:
        self.collate = collate
        self.settings = settings
        #: With capacity="auto", the stage raises this once the samples are measured.
        self.capacity = settings.split_length
        if settings.length is not None and isinstance(collate, Measures):
            raise ConfigError(
                f"data.packing.length is set, but {type(collate).__name__} measures its samples. Drop it."
            )
        self.can_split = isinstance(collate, Splits)
        self._abilities: dict[tuple[int, type], bool] = {}

    @cached_property
    def _token_collator(self) -> Collate:
        return COLLATES.build(dict(type="TokenCollator"))

    def _owner(self, sample: object) -> Any:
        """The collate for this sample. The default one cannot join tokens, so it yields to one that can."""
        if self.collate is collate_fn and self.settings.length is None and _holds_tokens(sample):
            return self._token_collator
        return self.collate

    def _is(self, collate: Collate, protocol: type) -> bool:
        """`isinstance`, which on a protocol is too slow to ask for each sample."""
        key = (collate is self.collate, protocol)
        if key not in self._abilities:
            self._abilities[key] = isinstance(collate, protocol)
        return self._abilities[key]

    def __call__(self, samples: Sequence[Any]) -> Any:
        """A batch that is not packed, for validation, in the form that the model knows from training."""
        return self._owner(samples[0])(samples)

    def prepare(self, sample: Any) -> Any:
        owner = self._owner(sample)
        return owner.prepare(sample) if self._is(owner, Prepares) else sample

    def length(self, sample: Any) -> int:
        """The room that a prepared sample takes."""
        owner = self._owner(sample)
        rule = self.settings.length
        if self._is(owner, Measures):
            return int(owner.sample_length(sample))
        if callable(rule):
            return int(rule(sample))
        keys = list(sample) if isinstance(sample, Mapping) else []
        if rule is not None:
            return _length_by_name(rule, sample, keys)
        if (length := natural_length(sample)) is not None:
            return length
        raise ConfigError(
            f"data.packing cannot measure a {type(sample).__name__} with keys {keys}: it has no offset, tokens or "
            "input_ids. Give the dataset an encoder, or set data.packing.length to a key or a function."
        )

    def parts(self, sample: Any) -> list[Any]:
        """A prepared sample as the parts that are packed one by one. Most samples are one part."""
        if not self.can_split or self.length(sample) <= self.settings.split_length:
            return [sample]
        may_cut = self.settings.overflow == "error"
        return self._owner(sample).split_sample(sample, self.settings.split_length, may_cut)

    def fit(self, sample: Any, name: object, room: int) -> Any:
        """A prepared sample as it is if it fits `room`. Else an error, or it is cut or dropped (None), and counted."""
        length = self.length(sample)
        if length <= room:
            return sample
        if self.settings.overflow == "error":
            raise self.overflow_error(name, length, room)
        cut = self._truncate(sample, length, room) if self.settings.overflow == "truncate" else None
        # Samples above the capacity are expected. Only one that outgrew its planned length gets a warning.
        note = _outgrown(name, length, room) if room < self.capacity else None
        tally.count("dropped_samples" if cut is None else "truncated_samples", note=note)
        return cut

    def overflow_error(self, name: object, length: int, room: int) -> ConfigError:
        if room < self.capacity:
            return ConfigError(_outgrown(name, length, room))
        return ConfigError(
            f"Sample {name} has length {length}, above data.packing.capacity={room}. "
            "Raise the capacity or set it to 'auto', or set data.packing.overflow to 'truncate' or 'drop'."
        )

    def _truncate(self, sample: Any, length: int, room: int) -> Any:
        owner = self._owner(sample)
        if self._is(owner, Truncates):
            return owner.truncate(sample, room)
        if isinstance(sample, Mapping) and not self._is(owner, Measures):
            cut = _truncate_dict(sample, length, room)
            if self.length(cut) <= room:
                return cut
        raise ConfigError(
            "data.packing.overflow='truncate' does not know how to cut these samples. "
            "Crop them in a transform, give the collate a truncate(sample, length) method, or use 'drop'."
        )

    def collate_packs(self, packs: Sequence[Sequence[Any]]) -> Any:
        """One micro-batch. A dict gets a "layout" that says how full its packs are."""
        samples = [sample for pack in packs for sample in pack]
        owner = self._owner(samples[0])
        batch = owner.collate_packs(packs) if self._is(owner, JoinsPacks) else owner(samples)
        if not isinstance(batch, dict):
            return batch
        if "layout" not in batch:
            lengths = tuple(map(self.length, samples))
            batch["layout"] = BatchLayout(lengths, sum(lengths))
        if isinstance(batch["layout"], BatchLayout):
            batch["layout"] = replace(batch["layout"], packs=len(packs), capacity=self.capacity)
        return batch


def _holds_tokens(sample: object) -> bool:
    if isinstance(sample, Mapping):
        return "offset" not in sample and ("tokens" in sample or "input_ids" in sample)
    return hasattr(sample, "num_image_tiles")  # An `ImageTextSample`, which the core cannot import.


def _outgrown(name: object, length: int, room: int) -> str:
    return (
        f"Sample {name} has length {length}, above the {room} planned for it. If its length is random, raise "
        "data.packing.length_margin or give the dataset a sample_length(index) that is an upper bound. "
        "If the data changed, set data.packing.cache=False."
    )


def _length_by_name(name: str, sample: Any, keys: list[Any]) -> int:
    if name in keys:
        return len(sample[name]) if np.ndim(sample[name]) else int(sample[name])
    try:
        function = resolve_name(name)  # How a run's config.py spells a function.
    except (ImportError, AttributeError, ValueError):
        function = None
    if not callable(function):
        raise ConfigError(f"data.packing.length={name!r} is neither a function nor one of the sample's keys: {keys}.")
    return int(function(sample))


def _truncate_dict(sample: Mapping[str, Any], length: int, room: int) -> dict[str, Any]:
    """The first `room` rows, or evenly spaced ones of a cloud. A dict of several clouds stays as it is."""
    offsets = [key for key in sample if is_offset_key(key)]
    if not offsets:
        return _take_rows(sample, length, np.arange(room))
    if offsets == ["offset"] and np.size(np.asarray(sample["offset"])) == 1:
        # Points are often stored in scan order, so the first ones would be one corner of the cloud.
        return _take_rows(sample, length, np.arange(room) * length // room) | {"offset": np.array([room])}
    return dict(sample)


def _take_rows(sample: Mapping[str, Any], length: int, rows: np.ndarray) -> dict[str, Any]:
    def take(value: Any) -> Any:
        if isinstance(value, list) and len(value) == length:
            return [value[row] for row in rows]
        if tuple(getattr(value, "shape", ()))[:1] == (length,):
            return value[rows]
        return value

    return {key: take(value) for key, value in sample.items()}
