"""One cloud file, prepared for prediction in the way that a run prepares its test or validation data."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pimm.tasks.points.data.defaults import DefaultDataset
from pimm.tasks.points.data.fields import Fields, read_fields
from pimm.tasks.points.data.formats import open_cloud
from pimm.tasks.points.data.tiles import cut_tiles
from pimm.tasks.points.drawing import class_colors
from pimm.tasks.points.transforms.points import POINT_KEYS, Sample
from pimm.utils.errors import ConfigError
from pimm.utils.fs import AnyPath
from pimm.utils.registry import type_name

_UNPREDICTED_KEYS = ("segment", "origin_segment", "inverse", "name")


class Scan(DefaultDataset):
    """The tiles of `path` as test items. `like` is the config of a dataset, whose transforms and tiles it takes."""

    def __init__(self, path: AnyPath, like: Mapping[str, Any], fields: Fields, tile_points: int | None) -> None:
        self.file = open_cloud(path)
        self.cloud = read_fields(self.file, {**(like.get("fields") or {}), **fields, "segment": None, "instance": None})
        self.tiles = cut_tiles(self.cloud["coord"], tile_points or like.get("tile_points"), like.get("tile_size"))
        # Of several codes that share a class, the first stands for it.
        self._codes = {label: code for code, label in reversed(dict(like.get("label_map") or {}).items())}
        transform, test_cfg = like.get("transform") or [], like.get("test_cfg")
        if not like.get("test_mode"):
            transform, test_cfg = _as_test_stages(transform)
        super().__init__(path.name, str(path.parent), transform, test_mode=True, test_cfg=test_cfg)

    def get_data_list(self) -> list[Any]:
        return self.tiles

    def get_data_name(self, idx: int) -> str:
        return self.file.path.name

    def get_split_name(self, idx: int) -> str:
        return "predict"

    def sample_id(self, idx: int) -> str:
        return str(self.file.path)

    def read_cloud(self, entry: np.ndarray) -> Sample:
        tile: Sample = {key: values.take(entry, axis=0) for key, values in self.cloud.items()}
        return tile | {"index_valid_keys": list(dict.fromkeys([*POINT_KEYS, *tile]))}

    def __getitem__(self, idx: int) -> Sample:
        try:
            return super().__getitem__(idx)
        except ValueError as error:  # Usually the model reads a feature that the file lacks.
            raise ConfigError(f"{error}\nThe fields of {self.file.path} are: {', '.join(self.file.names)}.") from error

    def write(self, path: Path, classes: np.ndarray, is_colored: bool) -> None:
        """The file again with `prediction`: each point's class or, with a `label_map`, the code of that class."""
        codes = np.array([self._codes.get(label, -1 if self._codes else label) for label in range(classes.max() + 1)])
        self.file.write(path, codes.astype(np.int32)[classes], class_colors(classes) if is_colored else None)


def _as_test_stages(transform: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """From a validation pipeline. As there, all the points of a voxel get the class of one of them."""
    kinds = [type_name(entry) if isinstance(entry, Mapping) else None for entry in transform]
    if "Collect" not in kinds:
        raise ConfigError("The transforms have no Collect, so the model's input is unknown. Add data.test.")
    end = min(kinds.index(kind) for kind in ("ToTensor", "Collect") if kind in kinds)
    before = [dict(type="Copy", keys_dict={"segment": "origin_segment"}), *transform[:end]]
    after = list(transform[end:])
    if "GridSample" in kinds[:end]:
        place = kinds.index("GridSample")
        before[place + 1] = {**transform[place], "return_inverse": True}
    collect = transform[kinds.index("Collect")]
    keys = [collect["keys"]] if isinstance(collect["keys"], str) else collect["keys"]
    after[kinds.index("Collect") - end] = {
        **collect,
        "keys": [*(k for k in keys if k not in _UNPREDICTED_KEYS), "index"],
    }
    return before, {"post_transform": after}
