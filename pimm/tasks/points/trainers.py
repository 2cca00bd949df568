"""Trainers that differ from the default only in the order in which they draw from a `ConcatDataset`."""

from collections.abc import Sized
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

from pimm.config import Config
from pimm.datasets.mixtures import PartlySampled, TakingTurns
from pimm.engines.train import TRAINERS, Trainer
from pimm.utils.errors import ConfigError


def _parts(cfg: Config, dataset: Any) -> list[range]:
    """The indices of each of the joined datasets."""
    name = cfg.train["type"]
    if not (isinstance(dataset, Sized) and hasattr(dataset, "datasets")):
        raise ConfigError(f"{name} needs data.train to be a ConcatDataset.")
    for key in ("packing", "replay"):
        if cfg.data.get(key) is not None:
            raise ConfigError(f"{name} sets the order of the samples, and so does data.{key}. Choose one.")
    return [range(*ends) for ends in pairwise(accumulate(map(len, dataset.datasets), initial=0))]


@TRAINERS.register_module()
class MultiDatasetTrainer(Trainer):
    """Each step comes from one dataset. They take turns, each for as many steps as its `loop`."""

    def build_train_dataset(self) -> Any:
        cfg = self.cfg
        dataset = super().build_train_dataset()
        parts = _parts(cfg, dataset)
        if cfg.data.get("max_bad_samples"):
            raise ConfigError("data.max_bad_samples could fill a step from another dataset. Set it to 0.")
        turns = [getattr(part, "loop", 1) for part in dataset.datasets]
        unlooped = [part[: len(part) // loop] for part, loop in zip(parts, turns, strict=True)]
        step_size = cfg.batch_size * cfg.gradient_accumulation_steps
        dataset.make_order = partial(TakingTurns, unlooped, turns, getattr(dataset, "loop", 1), step_size)
        return dataset


@TRAINERS.register_module()
class PartialSampledTrainer(Trainer):
    """Each pass takes only `data.sampled_dataset_limit` samples of dataset number `data.sampled_dataset_index`."""

    def build_train_dataset(self) -> Any:
        cfg = self.cfg
        dataset = super().build_train_dataset()
        parts = _parts(cfg, dataset)
        number = cfg.data.get("sampled_dataset_index")
        limit = cfg.data.get("sampled_dataset_limit")
        if number not in range(len(parts)) or not isinstance(limit, int) or limit < 1:
            raise ConfigError(
                f"data.sampled_dataset_index={number} must be the place of one of the {len(parts)} datasets, and "
                f"data.sampled_dataset_limit={limit} a number of samples."
            )
        if getattr(dataset, "loop", 1) != 1:
            raise ConfigError(f"data.train.loop={dataset.loop} would have no effect here. Raise epoch instead.")
        dataset.make_order = partial(PartlySampled, parts[-1].stop, parts[number], limit)
        return dataset
