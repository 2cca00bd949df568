"""What packing does with a sample: measure it, cut it and join it with others.

A collate may define any of `prepare(sample)`, `sample_length(sample)`, `truncate(sample, length)` and
`collate_packs(packs)`. Without them, point clouds and dicts of tokens are recognised.
"""

import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from pimm.datasets import tally
from pimm.datasets.builder import COLLATES
from pimm.datasets.collate import collate_fn, is_offset_key, natural_length
from pimm.datasets.packing.settings import PackingSettings
from pimm.utils.errors import ConfigError
from pimm.utils.packed import BatchLayout


class SampleFormat:
    """The collate's own methods where it has them, and defaults elsewhere."""

    def __init__(self, collate: Any, settings: PackingSettings) -> None:
        self.collate, self.settings = collate, settings
        size = getattr(collate, "packed_sequence_size", -1)
        if size not in (-1, settings.capacity):
            raise ConfigError(
                f"The encoder's packed_sequence_size={size} differs from data.packing.capacity={settings.capacity}. "
                "Leave packed_sequence_size out."
            )
        if settings.length is not None and hasattr(collate, "sample_length"):
            raise ConfigError(
                f"data.packing.length is set, but {type(collate).__name__} measures its samples. Drop it."
            )

    @cached_property
    def _tokens(self) -> Any:
        return COLLATES.build(dict(type="TokenCollator"))

    def _owner(self, sample: Any) -> Any:
        """The collate for this sample. The default one cannot join tokens, so it yields to one that can."""
        if self.collate is not collate_fn or self.settings.length is not None:
            return self.collate
        if isinstance(sample, Mapping):
            return self._tokens if "offset" not in sample and sample.keys() & {"tokens", "input_ids"} else self.collate
        return self._tokens if hasattr(sample, "num_image_tiles") else self.collate

    def __call__(self, samples: Sequence[Any]) -> Any:
        """A batch that is not packed, for validation, in the form that the model knows from training."""
        return self._owner(samples[0])(samples)

    def prepare(self, sample: Any) -> Any:
        owner = self._owner(sample)
        return owner.prepare(sample) if hasattr(owner, "prepare") else sample

    def length(self, sample: Any) -> int:
        """The room that a prepared sample takes."""
        owner, rule = self._owner(sample), self.settings.length
        if hasattr(owner, "sample_length"):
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

    def fit(self, sample: Any, name: Any, room: int) -> Any:
        """A prepared sample as it is if it fits `room`. Else an error, or it is cut or dropped (None), and counted."""
        length, overflow = self.length(sample), self.settings.overflow
        if length <= room:
            return sample
        if overflow == "error":
            raise self.overflow_error(name, length, room)
        cut = self._truncate(sample, length, room) if overflow == "truncate" else None
        # Samples above the capacity are expected. Only one that outgrew its planned length gets a warning.
        note = self._outgrown(name, length, room) if room < self.settings.capacity else None
        tally.count("dropped_samples" if cut is None else "truncated_samples", note=note)
        return cut

    def overflow_error(self, name: Any, length: int, room: int) -> ConfigError:
        if room < self.settings.capacity:
            return ConfigError(self._outgrown(name, length, room))
        return ConfigError(
            f"Sample {name} has length {length}, above data.packing.capacity={room}. "
            "Raise the capacity, or set data.packing.overflow to 'truncate' or 'drop'."
        )

    @staticmethod
    def _outgrown(name: Any, length: int, room: int) -> str:
        return (
            f"Sample {name} has length {length}, above the {room} planned for it. If its length is random, raise "
            "data.packing.length_margin or give the dataset a sample_length(index) that is an upper bound. "
            "If the data changed, set data.packing.cache=False."
        )

    def _truncate(self, sample: Any, length: int, room: int) -> Any:
        owner = self._owner(sample)
        if hasattr(owner, "truncate"):
            return owner.truncate(sample, room)
        if isinstance(sample, Mapping) and not hasattr(owner, "sample_length"):
            offsets = [key for key in sample if is_offset_key(key)]
            if not offsets:
                cut = _take_rows(sample, length, np.arange(room))
            elif offsets == ["offset"] and np.size(np.asarray(sample["offset"])) == 1:
                # Points are often stored in scan order, so the first ones would be one corner of the cloud.
                cut = _take_rows(sample, length, np.arange(room) * length // room)
                cut["offset"] = np.array([room])
            else:
                cut = dict(sample)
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
        batch = owner.collate_packs(packs) if hasattr(owner, "collate_packs") else owner(samples)
        if isinstance(batch, dict):
            if "layout" not in batch:
                lengths = tuple(map(self.length, samples))
                batch["layout"] = BatchLayout(lengths, sum(lengths))
            if isinstance(batch["layout"], BatchLayout):
                batch["layout"] = replace(batch["layout"], packs=len(packs), capacity=self.settings.capacity)
        return batch


def _length_by_name(name: str, sample: Any, keys: list[Any]) -> int:
    if name in keys:
        return len(sample[name]) if np.ndim(sample[name]) else int(sample[name])
    try:
        function = pkgutil.resolve_name(name)  # How a run's config.py spells a function.
    except (ImportError, AttributeError, ValueError):
        function = None
    if not callable(function):
        raise ConfigError(f"data.packing.length={name!r} is neither a function nor one of the sample's keys: {keys}.")
    return int(function(sample))


def _take_rows(sample: Mapping[str, Any], length: int, rows: np.ndarray) -> dict[str, Any]:
    def take(value: Any) -> Any:
        if isinstance(value, list) and len(value) == length:
            return [value[row] for row in rows]
        return value[rows] if tuple(getattr(value, "shape", ()))[:1] == (length,) else value

    return {key: take(value) for key, value in sample.items()}
