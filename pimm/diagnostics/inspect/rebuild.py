"""Loads the samples of any step again, as the run's ranks loaded them, and scores each alone."""

import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch

from pimm.checkpoint.weights import load_weights, read_weights
from pimm.datasets.loading.batches import MicroBatch, Step
from pimm.datasets.loading.custom import count_samples
from pimm.engines.build import data
from pimm.engines.run.resume import Resume
from pimm.engines.train import Trainer
from pimm.utils.errors import ConfigError
from pimm.utils.fs import AnyPath
from pimm.utils.seeding import derive_seed, seed_all

logger = logging.getLogger("pimm")


@dataclass
class SeenSample:
    """`content` is the sample before the collate or, from a feed that has only batches, a batch of this one sample."""

    id: Any
    rank: int
    micro_batch: int
    content: Any
    is_collated: bool
    loss: float | None = None


def samples_of(parts: Sequence[Step]) -> list[SeenSample]:
    """In the order of the global batch. `parts` has each rank's part of the step."""
    samples = [
        SeenSample(name, rank, number, content, batch.uncollated is None)
        for rank, part in enumerate(parts)
        for number, batch in enumerate(part.micro_batches)
        if batch.samples
        for name, content in _separated(batch)
    ]
    return sorted(samples, key=lambda sample: sample.micro_batch)


def _separated(batch: MicroBatch) -> list[tuple[Any, Any]]:
    """A batch that cannot be taken apart, such as a replayed pack, stays whole under the list of its ids."""
    ids = list(batch.ids) or [None] * batch.samples
    if batch.uncollated is not None:
        return list(zip(ids, batch.uncollated, strict=True))
    if not isinstance(batch.data, Mapping) or count_samples(batch.data) != len(ids):
        return [(ids, batch.data)]
    return [(name, _row(batch.data, place, len(ids))) for place, name in enumerate(ids)]


def _row(batch: Mapping[str, Any], place: int, size: int) -> dict[str, Any]:
    ends = [0, *(batch["offset"].tolist() if "offset" in batch else range(1, size + 1))]
    cuts = {size: slice(place, place + 1), ends[-1]: slice(ends[place], ends[place + 1])}
    row = dict(batch)
    for key, value in batch.items():
        if (isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0) and len(value) in cuts:
            row[key] = value[cuts[len(value)]]
    return row | ({"offset": torch.tensor([ends[place + 1] - ends[place]])} if "offset" in batch else {})


def read_to(trainer: Trainer, number: int, checkpoint: AnyPath | None) -> Step:
    """This rank's part of a step of a feed that cannot seek, read on from `checkpoint`. All ranks call this."""
    feed = trainer.feed
    progress = trainer.progress
    feed.keep_samples()
    if checkpoint is not None:
        resume = Resume(checkpoint, trainer.cfg.allow_pickle)
        resume.read(trainer.module, trainer.parallel.data, feed.steps_per_epoch)
        progress.load_state_dict(resume.state)
        feed.load_state_dict(resume.state["loader"])
    if trainer.is_main:
        start = "its start" if checkpoint is None else f"where {checkpoint} left it"
        logger.info(f"This data has no index to seek in. Reading {number - progress.global_step:,} steps from {start}.")

    def remaining() -> Iterator[Step]:
        while progress.has_steps_left():
            with closing(feed.steps(progress.rounds_done, progress.steps_in_round)) as steps:
                for step in steps:
                    progress.count_step(step.samples, is_skipped=False)
                    yield step
            if not progress.steps_in_round:
                return
            progress.close_round(is_whole=True)

    progress.stop_reason = None
    if (step := next(itertools.islice(remaining(), number - progress.global_step - 1, None), None)) is None:
        raise ConfigError(f"--step {number} is beyond the run, whose data ends after step {progress.global_step}.")
    return step


def add_losses(trainer: Trainer, samples: Sequence[SeenSample], checkpoint: AnyPath | None) -> None:
    """Each sample goes through the model alone, in eval mode. Without a checkpoint the weights are the initial ones."""
    cfg = trainer.cfg
    if checkpoint is not None:
        load_weights(trainer.module, read_weights(checkpoint, allow_pickle=cfg.allow_pickle), strict=True)
    collate = data.unpacked_collate_of(cfg, trainer.feed.batching.collate)
    trainer.module.eval()
    with torch.no_grad(), trainer.parallel.autocast(cfg.eval_amp or False):
        for sample in samples:
            seed_all(derive_seed(cfg.seed, "inspect"))  # A model that draws noise gives each sample the same.
            outputs = trainer.module(
                trainer.to_device(sample.content if sample.is_collated else collate([sample.content]))
            )
            if "loss" not in outputs:
                raise ConfigError(f"--loss: in eval mode the model returns no 'loss', only {', '.join(outputs)}.")
            sample.loss = float(outputs["loss"])
