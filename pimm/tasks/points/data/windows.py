"""Prepares parts of a new scan for the model, in the way that a run prepares its test or validation data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pimm.tasks.points.data.arrays import Cloud
from pimm.tasks.points.data.defaults import DefaultDataset, TransformConfig
from pimm.tasks.points.transforms.points import POINT_KEYS, Sample
from pimm.utils.errors import ConfigError
from pimm.utils.registry import type_name

_LABEL_KEYS = ("segment", "origin_segment", "instance", "origin_instance", "instance_centroid", "bbox")
_UNPREDICTED_KEYS = (*_LABEL_KEYS, "origin_coord", "inverse", "name")


class WindowPipeline(DefaultDataset):
    """A test dataset of one item at a time. `like` is the config of the dataset whose transforms it takes."""

    def __init__(self, like: Mapping[str, Any]) -> None:
        transform = like.get("transform") or []
        test_cfg = like.get("test_cfg")
        if not like.get("test_mode"):
            transform, test_cfg = _as_test_stages(transform)
        self._name = ""
        super().__init__("predict", "", transform, test_mode=True, test_cfg=test_cfg)

    def prepare(self, cloud: Cloud, rows: np.ndarray, name: str) -> Sample:
        """These rows of the scan `name`, as a test item."""
        window: Sample = {key: values.take(rows, axis=0) for key, values in cloud.items()}
        window["index_valid_keys"] = list(dict.fromkeys([*POINT_KEYS, *window]))
        self.data_list = [window]
        self._name = name
        return self[0]

    def get_data_list(self) -> list[Sample]:
        return []

    def read_cloud(self, entry: Sample) -> Sample:
        return entry

    def get_data_name(self, idx: int) -> str:
        return self._name

    def get_split_name(self, idx: int) -> str:
        return "predict"

    def sample_id(self, idx: int) -> str:
        return self._name


def _as_test_stages(transform: Sequence[Any]) -> tuple[list[TransformConfig], dict[str, Any]]:
    """From a validation pipeline. As there, all the points of a voxel get the class of one of them."""
    kinds = [type_name(entry) if isinstance(entry, Mapping) else None for entry in transform]
    if "Collect" not in kinds:
        raise ConfigError("The transforms have no Collect, so the model's input is unknown. Add data.test.")
    entries = list(transform)
    collect = entries[kinds.index("Collect")]
    keys = [collect["keys"]] if isinstance(collect["keys"], str) else collect["keys"]
    kept = [key for key in keys if key not in _UNPREDICTED_KEYS]
    entries[kinds.index("Collect")] = {**collect, "keys": [*kept, "index"], "offset_keys_dict": None}

    end = min(kinds.index(kind) for kind in ("ToTensor", "Collect") if kind in kinds)
    if "GridSample" in kinds[:end]:
        place = kinds.index("GridSample")
        entries[place] = {**entries[place], "return_inverse": True}
    copy_labels = dict(type="Copy", keys_dict={"segment": "origin_segment"})
    return [copy_labels, *entries[:end]], {"post_transform": entries[end:]}
