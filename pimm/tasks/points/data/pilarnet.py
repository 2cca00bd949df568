"""PILArNet-M: simulated events in a liquid-argon time projection chamber, in HDF5 files."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pimm.datasets.builder import DATASETS
from pimm.tasks.points.data.defaults import DefaultDataset, TransformConfig
from pimm.tasks.points.data.folders import local_root
from pimm.tasks.points.transforms.points import POINT_KEYS, Sample
from pimm.utils.errors import ConfigError, import_extra

# The columns of the tables `cluster` and `cluster_extra`.
_WIDTHS = {"v1": (5, 0), "v2": (6, 5), "v3": (6, 6)}


def _renumbered(ids: np.ndarray) -> np.ndarray:
    """From 0 in ascending order. Negative ids become -1."""
    return np.where(ids < 0, -1, np.searchsorted(np.unique(ids[ids >= 0]), ids))


@DATASETS.register_module()
class PILArNetH5Dataset(DefaultDataset):
    """The events in `<data_root>/*<split>/*.h5` that store at least `min_points` points, up to `max_len` of them.

    An event has `coord`, `energy`, `momentum`, `vertex`, `segment_motif`, `segment_pid`, `segment_interaction`,
    `instance_particle`, `instance_interaction` and, in v3, `is_primary`. Labels are (N, 1).

    Args:
        data_root: By default $PILARNET_DATA_ROOT_<REVISION>, and then ~/.cache/pimm/pilarnet/<revision>.
        energy_threshold: If above 0, only points with more energy are kept.
        remove_low_energy_scatters: Leaves out each event's first cluster, which holds them.
        old_pid_mapping: A point without a particle type gets the class 6, not 5.
        revision: "v1", "v2" or "v3", the files' layout.
        overlay_n_events: Must be 1, so that `overlay_prob` and `overlay_allow_repeats` have no effect.
    """

    def __init__(
        self,
        data_root: str | None = None,
        split: str | Sequence[str] = "train",
        transform: Sequence[TransformConfig] | None = None,
        test_mode: bool = False,
        test_cfg: Mapping[str, Any] | None = None,
        loop: int = 1,
        ignore_index: int = -1,
        energy_threshold: float = 0.0,
        min_points: int = 1024,
        max_len: int = -1,
        remove_low_energy_scatters: bool = False,
        old_pid_mapping: bool = False,
        revision: str = "v2",
        overlay_n_events: int = 1,
        overlay_prob: float = 1.0,
        overlay_allow_repeats: bool = True,
    ) -> None:
        if revision not in _WIDTHS:
            raise ConfigError(f"revision={revision!r} must be one of {', '.join(_WIDTHS)}.")
        if overlay_n_events != 1:
            raise ConfigError(f"overlay_n_events={overlay_n_events} is not supported. mix_prob merges events in pairs.")
        self.energy_threshold = energy_threshold
        self.min_points = min_points
        self.max_len = max_len
        self.remove_low_energy_scatters = remove_low_energy_scatters
        self.old_pid_mapping = old_pid_mapping
        self.revision = revision
        root = data_root or os.environ.get(self._variable) or f"~/.cache/pimm/pilarnet/{revision}"
        super().__init__(split, root, transform, test_mode, test_cfg, ignore_index=ignore_index, loop=loop)

    @property
    def _variable(self) -> str:
        return f"PILARNET_DATA_ROOT_{self.revision.upper()}"

    def get_data_list(self) -> Any:
        """(events, 2): the file's place in `files`, and the event's row in it."""
        root = local_root(self.data_root)
        self.files = sorted({file for split in self.splits for file in root.glob(f"*{split}/[!.]*.h5")})
        if not self.files:
            raise ConfigError(f"No file matches {root}/*{self.splits[0]}/*.h5. Set data_root, or ${self._variable}.")
        events = np.empty((0, 2), dtype=np.int64)
        limit = self.max_len if self.max_len > 0 else None
        for number, file in enumerate(self.files):
            if limit is None or len(events) < limit:
                rows = np.flatnonzero(self._sizes(file) >= self.min_points)
                events = np.concatenate([events, np.stack([np.full_like(rows, number), rows], axis=1)])
        if not len(events):
            raise ConfigError(f"No event of split={self.split!r} has min_points={self.min_points} points.")
        return events[:limit]

    def _sizes(self, file: Path) -> np.ndarray:
        if (counts := file.with_name(f"{file.stem}_points.npy")).exists():
            return np.load(counts)
        with self._open(file) as tables:
            points = tables["point"]
            return np.array([len(row) // 8 for at in range(0, len(points), 256) for row in points[at : at + 256]])

    def _open(self, file: Path) -> Any:
        try:
            return import_extra("h5py", "points").File(file, "r")
        except OSError as error:
            raise ValueError(f"{file} cannot be read as HDF5 ({error}). Fetch it again, or move it away.") from None

    def get_data_name(self, idx: int) -> str:
        number, row = self.data_list[idx % len(self.data_list)]
        return f"{self.files[number].name}_{row}"

    def get_split_name(self, idx: int) -> str:
        return self.split if isinstance(self.split, str) else "custom"

    def sample_id(self, idx: int) -> str:
        number, row = self.data_list[idx % len(self.data_list)]
        return f"{self.files[number]}_{row}"

    def source_files(self) -> list[str]:
        return [str(file) for file in self.files]

    def _tables(self, idx: int) -> tuple[np.ndarray, np.ndarray]:
        """The event's points (N, 8), and each one's row (N, 12) of `cluster` and `cluster_extra`, as v3 has them."""
        number, row = self.data_list[idx % len(self.data_list)]
        width, extra_width = _WIDTHS[self.revision]
        misfit = f"Sample {self.sample_id(idx)} does not have the tables of revision={self.revision!r}."
        with self._open(self.files[number]) as tables:
            try:
                points = tables["point"][row].reshape(-1, 8)
                stored = tables["cluster"][row].reshape(-1, width)
                clusters = np.tile([0.0] * 5 + [-1] + [0] * 6, (len(stored), 1))
                clusters[:, :width] = stored
                if extra_width:
                    clusters[:, 6 : 6 + extra_width] = tables["cluster_extra"][row].reshape(-1, extra_width)
            except (KeyError, ValueError) as error:
                raise ValueError(misfit) from error
        sizes = clusters[:, 0].astype(np.int64)
        if sizes.sum() != len(points) or (sizes < 0).any():
            raise ValueError(misfit)
        kept = np.ones(len(points), dtype=bool)
        if self.energy_threshold > 0:
            kept = points[:, 3] > self.energy_threshold
        if self.remove_low_energy_scatters:
            kept[: sizes[0]] = False
        return points[kept], np.repeat(clusters, sizes, axis=0)[kept]

    def get_data(self, idx: int) -> Sample:
        points, clusters = self._tables(idx)
        _, _, group, interaction, motif, pid, _, momentum, *_, is_primary = clusters.T
        if self.revision != "v1":
            pid = np.where(pid == -1, 6 if self.old_pid_mapping else 5, pid)
        features = dict(
            coord=points[:, :3], energy=points[:, 3:4], momentum=momentum[:, None], vertex=clusters[:, 8:11]
        )
        labels = dict(
            segment_motif=motif,
            segment_pid=pid,
            instance_particle=_renumbered(group),
            instance_interaction=_renumbered(interaction),
            segment_interaction=interaction != -1,
        )
        if self.revision == "v3":
            labels["is_primary"] = is_primary
        sample: Sample = {key: values.astype(np.float32) for key, values in features.items()}
        sample |= {key: values[:, None].astype(np.int32) for key, values in labels.items()}
        sample["index_valid_keys"] = list(dict.fromkeys([*POINT_KEYS, *sample]))
        sample["position_keys"] = [] if self.revision == "v1" else ["vertex"]
        return sample | dict(name=self.get_data_name(idx), split=self.get_split_name(idx), revision=self.revision)
