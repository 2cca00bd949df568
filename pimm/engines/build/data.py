"""Builds the datasets and the loaders that a config's `data` describes."""

from collections.abc import Generator, Iterable, Mapping, Sized
from contextlib import closing
from dataclasses import replace
from typing import Any

import torch

from pimm.config import Config
from pimm.datasets.builder import DATASETS
from pimm.datasets.collate import Collate, build_collate, collate_fn
from pimm.datasets.loading.batches import Step
from pimm.datasets.loading.budget import with_equal_micro_batches
from pimm.datasets.loading.custom import CustomFeed
from pimm.datasets.loading.evaluation import EvalLoader
from pimm.datasets.loading.feed import Batching, Feed
from pimm.datasets.loading.indexed import TrainLoader
from pimm.datasets.loading.skips import StepSet
from pimm.datasets.loading.stream import StreamLoader
from pimm.datasets.loading.workers import Workers
from pimm.datasets.protocol import is_stream
from pimm.datasets.replay.feed import ReplayFeed
from pimm.datasets.replay.settings import ReplaySettings
from pimm.engines.loop.progress import Progress
from pimm.engines.loop.usage import check_custom_loader
from pimm.parallel import DataRanks, Parallel
from pimm.utils import comm
from pimm.utils.errors import ConfigError, suggest
from pimm.utils.registry import located, type_name
from pimm.utils.seeding import derive_seed, preserved_rng, seed_all
from pimm.utils.watchdog import PhaseTimer


def dataset_of(cfg: Config, name: str, module: torch.nn.Module | None) -> Any:
    """The dataset `cfg.data[name]`, built under a seed of its own that all ranks share."""
    entry = cfg.data.get(name)
    if not isinstance(entry, Mapping):
        raise ConfigError(f"The config has no dataset data.{name}.{suggest(name, set(cfg.data) - {name})}")
    with preserved_rng():
        seed_all(derive_seed(cfg.seed, "dataset", name))
        dataset = DATASETS.build(entry, where=f"data.{name}")
        if hasattr(dataset, "bind_run"):
            try:
                dataset.bind_run(cfg, module)
            except ConfigError as error:
                raise ConfigError(f"data.{name} ({type_name(entry)}): {error}") from error
    if not is_stream(dataset) and not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")):
        raise ConfigError(f"data.{name} ({type_name(entry)}): a dataset needs __len__ and __getitem__, or __iter__.")
    if isinstance(dataset, Sized) and len(dataset) == 0 and not (is_stream(dataset) and comm.get_world_size() > 1):
        raise ConfigError(f"data.{name} ({type_name(entry)}): the dataset is empty.")
    return dataset


def batching_of(cfg: Config, parallel: Parallel) -> Batching:
    """All of it that does not depend on the dataset."""
    return Batching(
        batch_size=cfg.batch_size,
        accumulation=cfg.gradient_accumulation_steps,
        passes=1 if cfg.eval_epoch is None else max(cfg.epoch // cfg.eval_epoch, 1),
        seed=cfg.seed,
        ranks=parallel.data,
        mix_prob=cfg.mix_prob,
        max_bad_samples=cfg.data.get("max_bad_samples", 0),
        workers=Workers(cfg.num_worker_per_gpu, cfg.prefetch_factor, parallel.device.type == "cuda"),
        skipped=StepSet(cfg.skip_steps),
        budget=cfg.micro_batch_budget,
    )


def train_loader_of(cfg: Config, dataset: Any, parallel: Parallel, splits_streams: bool = True) -> Feed:
    """The feed of `dataset`, with the config's collate, packing and replay."""
    collate = build_collate(cfg.data.get("collate"), dataset)
    replay = None
    slots = cfg.batch_size * cfg.gradient_accumulation_steps
    if cfg.data.get("replay") is not None:
        replay = ReplaySettings.of(cfg.data.replay, cfg.batch_size, parallel.data_size)
        slots = cfg.batch_size // replay.concat_size
    packing = _packing_of(cfg, dataset, collate, slots)
    batching = replace(batching_of(cfg, parallel), collate=collate, packing=packing, splits_streams=splits_streams)
    if replay is not None:
        return ReplayFeed(dataset, batching, replay)
    if is_stream(dataset):
        return StreamLoader(dataset, batching)
    return TrainLoader(dataset, batching)


def feed_of(loader: Feed | Iterable[Any], cfg: Config, parallel: Parallel, trainer_class: type) -> tuple[Feed, Any]:
    """The feed that reads what `build_train_loader` returned, and the `train_loader` that hooks see."""
    if isinstance(loader, Feed):
        feed = loader
    else:
        check_custom_loader(cfg, trainer_class)
        feed = CustomFeed(loader, batching_of(cfg, parallel))
    if feed.steps_per_epoch == 0:
        raise ConfigError("The training loader is empty.")
    if cfg.max_iter is None and not feed.is_bounded:
        raise ConfigError(
            "data.replay: the steps of an epoch are not known, for an augment function of your own without "
            "data.replay.copies, or for buckets with concat_size or accumulation. Set max_iter."
        )
    # Its length must be the steps in a round, which is not always that of the user's loader.
    has_same_length = feed.batching.accumulation == feed.batching.passes == 1
    return feed, loader if has_same_length else feed


def has_default_collate(feed: Feed) -> bool:
    return not isinstance(feed, CustomFeed) and feed.batching.collate is collate_fn


def steps_of(feed: Feed, progress: Progress, timer: PhaseTimer) -> Generator[Step, None, None]:
    """The rest of the current round's steps, as long as the run goes on. The wait for each is timed as loading."""
    steps = feed.steps(progress.round_index, progress.steps_in_round)
    if feed.batching.budget is not None:
        steps = with_equal_micro_batches(steps)
    with closing(steps):
        while progress.has_steps_left():
            timer.switch("loading")
            step = next(steps, None)
            if step is None:
                break
            yield step
    timer.switch("logging")


def _packing_of(cfg: Config, dataset: Any, collate: Collate, packs_per_step: int) -> Any:
    if cfg.data.get("packing") is None:
        return None
    if cfg.mix_prob:
        raise ConfigError(
            f"mix_prob={cfg.mix_prob} pairs samples by their place in a batch, which data.packing changes. Set one off."
        )
    from pimm.datasets.packing import build_packing

    with located("data.packing", cfg.data.packing):
        return build_packing(
            cfg.data.packing,
            dataset,
            collate,
            cfg.seed,
            packs_per_step=packs_per_step,
            max_bad_samples=cfg.data.get("max_bad_samples", 0),
        )


def eval_loader_of(
    cfg: Config, dataset: Any, batch_size: int, max_samples: int | None = None, ranks: DataRanks | None = None
) -> EvalLoader:
    collate = unpacked_collate_of(cfg, build_collate(cfg.data.get("collate"), dataset))
    return EvalLoader(dataset, batch_size, cfg.num_worker_per_gpu, collate, cfg.seed, max_samples, ranks)


def unpacked_collate_of(cfg: Config, collate: Collate) -> Any:
    """The collate that gives the model its usual batches, also where training packs them."""
    if cfg.data.get("packing") is None:
        return collate
    from pimm.datasets.packing import unpacked_collate

    return unpacked_collate(cfg.data.packing, collate)
