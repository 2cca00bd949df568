"""Builds a run's trainer without training, rebuilds one step, and reports it. No run's folder is written or locked."""

import json
import math
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pimm.checkpoint.remote_store import open_store
from pimm.checkpoint.versions import upgrade_metadata
from pimm.config import Config
from pimm.config.load import load_config, load_run_config, stored_run
from pimm.config.run_record import read_record
from pimm.datasets.loading.batches import Step
from pimm.datasets.loading.custom import count_samples
from pimm.datasets.loading.indexed import TrainLoader
from pimm.diagnostics.inspect.page import render_step, worst_first
from pimm.diagnostics.inspect.rebuild import SeenSample, add_losses, read_to, samples_of
from pimm.diagnostics.inspect.views import View, view_of
from pimm.engines.launch import launch
from pimm.engines.run import metadata
from pimm.engines.train import Trainer, build_trainer
from pimm.utils import comm
from pimm.utils.arguments import is_builtin
from pimm.utils.errors import ConfigError, some
from pimm.utils.fs import AnyPath, as_path
from pimm.utils.fs.outputs import write_page
from pimm.utils.logger import aligned, printable, show
from pimm.utils.records import recording

# One process holds the whole model, and only loads and scores.
_ALONE = dict(save_path=None, resume=False, overwrite=False, evaluate=False, sync_bn=False, compile=False, num_worker=0)
_COLUMNS = ("rank", "id", "loss", "size", "file")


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
    trust_code: bool = False


def inspect_step(request: Request) -> None:
    """Write the page of a step.

    Data with an index is looked up for all ranks in this process. Any other needs the ranks' own processes.
    """
    source = as_path(request.source)
    run = source if source.is_dir() else stored_run(source)
    record = {} if run is None else read_record(run)
    ranks = request.ranks or record.get("data_ranks", record.get("world_size", 1))
    cfg = _load_config(request, run, record, ranks)
    notes = ["The config has no seed, so a run will draw other samples. Set one."] if cfg.seed is None else []
    with closing(build_trainer(cfg)) as trainer, recording(trainer.run.records):
        if request.step > (trainer.total_steps or math.inf):
            raise ConfigError(f"--step {request.step} is beyond the run, which has {trainer.total_steps} steps.")
        _check_data(trainer, record, run)
        checkpoint = None if run is None else open_store(run / "model").before(request.step)
        if isinstance(trainer.feed, TrainLoader):
            parts = trainer.feed.look_up(request.step, ranks)
        elif comm.get_world_size() == ranks:
            parts = comm.gather(read_to(trainer, request.step, checkpoint))
        else:
            launch(inspect_step, ranks, cfg=(request,))
            return
        if trainer.is_main:
            _show(request, trainer, parts, checkpoint, notes + _caveats(trainer, request.step, record))


def _show(request: Request, trainer: Trainer, parts: list[Step], checkpoint: AnyPath | None, notes: list[str]) -> None:
    """`parts` has each rank's part of the step."""
    samples = samples_of(parts)
    views = [_view(trainer, sample) for sample in samples]
    batches = [batch for part in parts for batch in part.micro_batches]
    if trainer.cfg.mix_prob and any(count_samples(batch.data) < batch.samples for batch in batches):
        notes.append("mix_prob merged this step's samples in pairs.")
    if request.wants_loss:
        add_losses(trainer, samples, checkpoint)
        notes.append(f"Each loss is the sample's alone, in eval mode, under {checkpoint or 'the initial weights'}.")
    _report(request, notes, trainer.feed.read_only_dataset, samples, views)


def _load_config(request: Request, run: AnyPath | None, record: dict[str, Any], ranks: int) -> Config:
    if run is None:
        cfg = load_config(request.source, request.options)
    else:
        cfg = load_run_config(run, request.options, request.trust_code)
    metadata.inherit(cfg, upgrade_metadata(record, record.get("format_version")))
    device = "auto" if request.wants_loss and ranks == 1 else "cpu"
    cfg.update(_ALONE, parallel=dict(strategy="ddp"), device=device)
    if not request.wants_loss:
        cfg.update(weight=None, weight_ema=False)
    return cfg


def _check_data(trainer: Trainer, record: dict[str, Any], run: AnyPath | None) -> None:
    cfg = trainer.cfg
    if cfg.allow_changed_data or any(key.startswith("data.") for key in cfg._cli_options):
        return
    if change := comm.on_main(trainer.run.data.change_since, record.get("data"), run):
        raise ConfigError(
            f"data.train is not what {run} trained on: {change}. So its steps cannot be rebuilt. "
            "To see the data as it is now, pass --options allow_changed_data=True."
        )


def _view(trainer: Trainer, sample: SeenSample) -> View:
    feed = trainer.feed
    view = view_of(sample.content, feed.batching.collate, trainer.cfg.data.get("ignore_index", -1), sample.is_collated)
    if not view.pictures and isinstance(sample.id, int) and hasattr(feed.read_only_dataset, "preview"):
        view.pictures = view_of(feed.read_only_dataset.preview(sample.id), None).pictures
    return view


def _caveats(trainer: Trainer, step: int, record: dict[str, Any]) -> list[str]:
    notes = ["skip_steps passes over this step."] if step in trainer.feed.batching.skipped else []
    runner = trainer.hook_runner
    calls = [call for phase in ("before_epoch", "before_step", "after_epoch") for call in runner.phases[phase]]
    editors = {call.identity for call in calls if not is_builtin(type(call.hook))}
    editors |= record.get("hooks", {}).keys() - runner.hooks.keys()  # Defined inside the config, and so left out.
    if editors:
        notes.append(f"Hooks are not run, so any change that {some(sorted(editors))} made to the data is not shown.")
    return notes


def _file(dataset: Any, index: Any) -> str | None:
    return str(dataset.sample_id(index)) if isinstance(index, int) and hasattr(dataset, "sample_id") else None


def _entry(sample: SeenSample, view: View, dataset: Any) -> dict[str, Any]:
    entry = {
        "id": sample.id,
        "file": _file(dataset, sample.id),
        "size": ", ".join(view.sizes),
        "rank": sample.rank,
        "micro_batch": sample.micro_batch,
    }
    if sample.loss is not None:
        entry["loss"] = sample.loss
    return entry


def _report(request: Request, notes: list[str], dataset: Any, samples: list[SeenSample], views: list[View]) -> None:
    entries = [_entry(sample, view, dataset) for sample, view in zip(samples, views, strict=True)]
    write_page(request.output, render_step(request.source, request.step, notes, list(zip(entries, views, strict=True))))
    ids = [name for sample in samples for name in (sample.id if isinstance(sample.id, list) else [sample.id])]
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
    names = [name for name in _COLUMNS if any(entry.get(name) is not None for entry in entries)]
    rows = [[_cell(entry[name]) for name in names] for entry in sorted(entries, key=worst_first)]
    return aligned([names, *rows])


def _cell(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else printable(str(value)).replace("\n", "\\n")
