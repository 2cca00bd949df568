"""Builds a run's trainer without training, rebuilds one step, and reports it. No run's folder is written or locked."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pimm.checkpoint.remote_store import open_store
from pimm.checkpoint.versions import upgrade_facts
from pimm.config import load_config
from pimm.datasets.loading.custom import count_samples
from pimm.datasets.loading.indexed import TrainLoader
from pimm.diagnostics.inspect.page import render_step
from pimm.diagnostics.inspect.rebuild import SeenSample, add_losses, read_to, samples_of
from pimm.diagnostics.inspect.views import View, view_of
from pimm.engines.launch import launch
from pimm.engines.run import metadata as facts
from pimm.engines.run.folder import read_record
from pimm.engines.train import Trainer, build_trainer
from pimm.utils import comm
from pimm.utils.arguments import is_builtin
from pimm.utils.errors import ConfigError, some
from pimm.utils.fs import as_path, write_atomically
from pimm.utils.logger import printable, show

# One process holds the whole model, and only loads and scores.
_ALONE = dict(save_path=None, resume=False, overwrite=False, evaluate=False, sync_bn=False, compile=False, num_worker=0)


@dataclass(frozen=True)
class Request:
    """`source` is a run's folder or a config. `ranks` is None for as many as the run had."""

    source: str
    step: int
    output: Path
    options: dict[str, Any]
    ranks: int | None = None
    wants_loss: bool = False
    wants_json: bool = False


def inspect_step(request: Request) -> None:
    """Data with an index is looked up for all ranks in this process. Any other needs the ranks' own processes."""
    folder = as_path(request.source)
    run = folder if folder.is_dir() else None
    if run is not None and not (run / "config.py").is_file():
        raise ConfigError(f"{run} is not a run's folder: it has no config.py. Give a run's save_path, or a config.")
    record = read_record(run) if run else {}
    ranks = request.ranks or record.get("data_ranks", record.get("world_size", 1))
    cfg = load_config(run / "config.py" if run else request.source, request.options)
    notes = ["The config has no seed, so a run will draw other samples. Set one."] if cfg.seed is None else []
    facts.inherit(cfg, upgrade_facts(record, record.get("format_version")))
    cfg.update(_ALONE, parallel=dict(strategy="ddp"), device="auto" if request.wants_loss and ranks == 1 else "cpu")
    if not request.wants_loss:
        cfg.update(weight=None, weight_ema=False)
    trainer = build_trainer(cfg)
    try:
        feed, checkpoint = trainer.feed, run and open_store(run / "model").before(request.step)
        if request.step > (trainer.total_steps or math.inf):
            raise ConfigError(f"--step {request.step} is beyond the run, which has {trainer.total_steps} steps.")
        if isinstance(feed, TrainLoader):
            parts = feed.look_up(request.step, ranks)
        elif comm.get_world_size() == ranks:
            parts = comm.gather(read_to(trainer, request.step, checkpoint))
        else:
            return launch(inspect_step, ranks, cfg=(request,))
        if not trainer.is_main:
            return
        samples = samples_of(parts)
        views = [_view(trainer, sample) for sample in samples]
        if any(count_samples(own.data) < own.samples for part in parts for own in part.micro_batches) and cfg.mix_prob:
            notes.append("mix_prob merged this step's samples in pairs.")
        if request.wants_loss:
            add_losses(trainer, samples, checkpoint)
            notes.append(f"Each loss is the sample's alone, in eval mode, under {checkpoint or 'the initial weights'}.")
        _report(request, [*notes, *_caveats(trainer, request.step)], trainer.feed.dataset, samples, views)
    finally:
        trainer.close()


def _view(trainer: Trainer, sample: SeenSample) -> View:
    feed = trainer.feed
    view = view_of(sample.content, feed.batching.collate, trainer.cfg.data.get("ignore_index", -1), sample.is_collated)
    if not view.pictures and isinstance(sample.id, int) and hasattr(feed.dataset, "preview"):
        view.pictures = view_of(feed.dataset.preview(sample.id), None).pictures
    return view


def _caveats(trainer: Trainer, step: int) -> list[str]:
    notes = ["skip_steps passes over this step."] if step in trainer.feed.batching.skipped else []
    calls = [call for phase in ("before_epoch", "before_step", "after_epoch") for call in trainer.calls.phases[phase]]
    if own := sorted({call.identity for call in calls if not is_builtin(type(call.hook))}):
        notes.append(f"Hooks are not run, so any change that {some(own)} made to the data is not shown.")
    return notes


def _file(dataset: Any, index: Any) -> str | None:
    return str(dataset.sample_id(index)) if isinstance(index, int) and hasattr(dataset, "sample_id") else None


def _report(request: Request, notes: list[str], dataset: Any, samples: list[SeenSample], views: list[View]) -> None:
    entries: list[dict[str, Any]] = [
        {"id": sample.id, "file": _file(dataset, sample.id), "size": ", ".join(view.sizes)}
        | {"rank": sample.rank, "micro_batch": sample.micro_batch}
        | ({} if sample.loss is None else {"loss": sample.loss})
        for sample, view in zip(samples, views, strict=True)
    ]
    page = render_step(request.source, request.step, notes, list(zip(entries, views, strict=True)))
    try:
        write_atomically(request.output, page.encode())
    except OSError as error:
        raise ConfigError(
            f"{request.output} cannot be written: {error.strerror}. Name another with --output."
        ) from None
    ids = [own for sample in samples for own in (sample.id if isinstance(sample.id, list) else [sample.id])]
    for line in [f"Step {request.step:,} has {len(ids)} samples.", *_table(entries), *notes]:
        show(line)
    show(printable(f"Wrote {request.output}. Open it in a browser."))
    if request.wants_json:
        for entry in entries:
            if not math.isfinite(entry.get("loss", 0)):
                entry["loss"] = None
        result = {"step": request.step, "ids": ids, "samples": entries, "page": str(request.output)}
        print(json.dumps(result, default=str), flush=True)


def _table(entries: list[dict[str, Any]]) -> list[str]:
    names = [
        name for name in ("rank", "id", "loss", "size", "file") if any(own.get(name) is not None for own in entries)
    ]
    rows = [names, *([_cell(own[name]) for name in names] for own in entries)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _cell(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else printable(str(value)).replace("\n", "\\n")
