"""A grid of runs in one folder: which of them are still to do, and how they compare."""

import argparse
import json
import math
from collections.abc import Sequence
from typing import Any

from pimm.config import Config
from pimm.config.dump import flatten
from pimm.config.run_record import read_record
from pimm.diagnostics.report import read_runs, render_page
from pimm.diagnostics.report.runs import Run
from pimm.jobs.grid import GridPoint
from pimm.jobs.plan import PlannedRun, plan_run
from pimm.utils import fs
from pimm.utils.errors import ConfigError, some
from pimm.utils.logger import aligned

RECORD = "sweep.json"
RECORD_VERSION = 1
_MAY_CHANGE = ("epoch", "eval_epoch", "max_iter", "num_worker", "device")


class Sweep:
    """Checks every run's config. `sweep.json` keeps the config that each run was started with, and its Slurm job."""

    def __init__(
        self, args: argparse.Namespace, options: Sequence[str], points: Sequence[GridPoint], folder: str
    ) -> None:
        self.folder = fs.as_path(folder)
        self.points = points
        self.started = self._read()
        self.runs: dict[str, PlannedRun] = {}
        problems: dict[str, list[str]] = {}
        for point in points:
            try:
                self.runs[point.name] = plan_run(args, [*options, *point.options], str(self.folder / point.name))
                self._check_unchanged(point.name)
            except ConfigError as error:
                problems.setdefault(str(error), []).append(point.name)
        if problems:
            lines = [f"{some(names)}:\n  " + problem.replace("\n", "\n  ") for problem, names in problems.items()]
            count = sum(map(len, problems.values()))
            raise ConfigError("\n".join([f"{count} of {len(points)} runs would fail, so none was started.", *lines]))

    def _read(self) -> dict[str, dict[str, Any]]:
        if read_record(self.folder):
            raise ConfigError(f"save_path={str(self.folder)!r} holds a single run. Name another folder for the sweep.")
        try:
            record = json.loads((self.folder / RECORD).read_bytes())
            if record["format_version"] <= RECORD_VERSION:
                return record["runs"]
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ConfigError(f"{self.folder / RECORD} cannot be read: {error}") from None
        raise ConfigError(f"{self.folder / RECORD} needs a later pimm. Upgrade it.")

    def _check_unchanged(self, name: str) -> None:
        """Refuse a changed config. The table would compare runs that differ in more than the grid says."""
        current = flatten(self.runs[name].cfg)
        saved = self.started.get(name, {}).get("config", current)
        changed = [key for key in saved | current if saved.get(key) != current.get(key) and key not in _MAY_CHANGE]
        if saved == current or not (record := read_record(self.folder / name)).get("step"):
            return
        if changed:
            raise ConfigError(
                f"It was started with another {some(changed)}. Change that back, or name another save_path."
            )
        for key, earlier in zip(("epoch", "max_iter"), record.get("length", ()), strict=False):
            if (self.runs[name].cfg[key] or math.inf) < (earlier or math.inf):
                raise ConfigError(f"It was started with {key}={earlier}. A sweep's runs can only be made longer.")

    def unfinished(self) -> list[str]:
        def is_finished(name: str, cfg: Config) -> bool:
            record = read_record(self.folder / name)
            return record.get("status") == "finished" and record.get("length") == [cfg.epoch, cfg.max_iter]

        return [name for name, run in self.runs.items() if not is_finished(name, run.cfg)]

    def job_of(self, name: str) -> str | None:
        return self.started.get(name, {}).get("job")

    def note_started(self, jobs: dict[str, str | None]) -> None:
        """`jobs` has the id of each run's Slurm job, if any."""
        self.started |= {name: {"config": flatten(self.runs[name].cfg), "job": job} for name, job in jobs.items()}
        self._write(RECORD, json.dumps({"format_version": RECORD_VERSION, "runs": self.started}, indent=2))

    def _write(self, name: str, text: str) -> None:
        try:
            fs.write_file(self.folder / name, text.encode())
        except OSError as error:
            raise ConfigError(f"save_path={str(self.folder)!r} cannot be written to: {error}") from None

    def summarize(self) -> list[str]:
        """Write `report.html`, and return the lines of a table."""
        begun = [name for name in self.runs if read_record(self.folder / name)]
        runs = dict(zip(begun, read_runs([str(self.folder / name) for name in begun]), strict=True))
        rows = [point.values | _outcome(runs.get(point.name)) for point in self.points]
        columns = list(dict.fromkeys(column for row in rows for column in row))
        lines = aligned([columns, *([row.get(column, "") for column in columns] for row in rows)])
        if runs:
            self._write("report.html", render_page(list(runs.values())))
            lines.append(f"The report is {self.folder / 'report.html'}")
        return lines


def _outcome(run: Run | None) -> dict[str, str]:
    if run is None:
        return {"status": "not started"}
    cells = {"status": run.status, "steps": str(run.step)}
    if loss := run.curves.get("train/loss") or run.curves.get("train_batch/loss"):
        cells["last loss"] = f"{loss.last.value:.4g}"
    if (best := run.entry("best", "value", kind=float)) is not None:
        cells[f"best {run.entry('best', 'name', kind=str) or 'metric'}"] = f"{best:.4g}"
    return cells
