"""Testers score a trained model on `data.test`, and write its predictions to `<save_path>/result/`."""

import io
import json
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pimm.config import Config
from pimm.datasets.collate import build_collate
from pimm.datasets.loading.batches import MicroBatch
from pimm.datasets.loading.device import to_device
from pimm.datasets.loading.evaluation import EvalLoader
from pimm.datasets.loading.whole_samples import WholeSamples
from pimm.engines.build.data import dataset_of, eval_loader_of
from pimm.engines.build.held_out import check_held_out
from pimm.engines.build.setup import default_setup
from pimm.engines.run.tested import RESULTS, load_tested_model, uploading_results
from pimm.evaluation.class_report import ClassReport
from pimm.evaluation.loop import map_batches
from pimm.parallel.parallel import pick_device
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from pimm.utils.fs import write_atomically
from pimm.utils.logger import get_root_logger
from pimm.utils.records import recording
from pimm.utils.registry import Registry
from pimm.utils.seeding import derive_seed, preserved_rng, seed_all

TESTERS = Registry("testers")

RESULT_VERSION = 1
# With the usual views, a cloud's fragments take a hundred times its memory, and each worker holds some clouds ready.
_MOST_WHOLE_SAMPLE_WORKERS = 2


def write_metrics(folder: Path, metrics: Mapping[str, float]) -> None:
    """Write `metrics.json`, and log its values."""
    summary = json.dumps({"format_version": RESULT_VERSION, **metrics}, indent=2) + "\n"
    write_atomically(folder / "metrics.json", summary.encode())
    shown = " ".join(f"test/{name}: {value:.4f}" for name, value in metrics.items())
    get_root_logger().info(f"Test: {shown or 'the data has no labels, so there is no score.'}")
    get_root_logger().info(f"The results are in {folder}")


class TesterBase:
    """Runs `test_batch` on each sample once, on any number of ranks. `verbose` logs each sample's or batch's result.

    `model` must hold all of its weights, since ranks make different numbers of calls.
    """

    def __init__(
        self, cfg: Config, model: nn.Module | None = None, test_loader: Any = None, verbose: bool = False
    ) -> None:
        self.cfg = default_setup(cfg)
        self.logger = get_root_logger()
        self.device = pick_device(self.cfg)
        self.verbose = verbose
        self.report = ClassReport(self.cfg.data)
        self.model = self.build_model() if model is None else model
        with recording(self.cfg._records) if model is None else nullcontext():
            self.test_loader = self.build_test_loader() if test_loader is None else test_loader
        if model is None and isinstance(self.test_loader, EvalLoader) and not self._is_data_overridden():
            check_held_out(self.cfg, "test", self.test_loader.dataset, None)

    def _is_data_overridden(self) -> bool:
        return any(key.startswith("data.test") for key in self.cfg._cli_options)

    def build_model(self) -> nn.Module:
        return load_tested_model(self.cfg)

    def build_test_loader(self) -> Any:
        return eval_loader_of(self.cfg, dataset_of(self.cfg, "test", self.model), self.cfg.batch_size_test_per_gpu)

    @property
    def result_folder(self) -> Path:
        return Path(self.cfg.save_path).expanduser() / RESULTS

    def test(self) -> dict[str, float]:
        """`mIoU`, `mAcc` and `allAcc`, or nothing for data without labels. All ranks call this together."""
        with uploading_results(self.cfg):
            return comm.on_main(self._write, self.run_pass(self.test_loader))

    def run_pass(self, loader: Any) -> list[Any]:
        """Fill a new `report` from all ranks. Returns, on rank 0, what `test_batch` has returned on all of them."""
        self.report = ClassReport(self.cfg.data)
        precision = torch.autocast(self.device.type, getattr(torch, self.cfg.amp_dtype), bool(self.cfg.eval_amp))
        may_split = self.cfg.on_out_of_memory == "split"
        self.model.eval()
        with preserved_rng(), torch.no_grad(), precision:
            results = map_batches(loader, self._test_seeded, "Testing", may_split)
            kept = [entry for entries in results for entry in entries]
        self.report.join_ranks()
        return [entry for part in comm.gather(kept) for entry in part]

    def _test_seeded(self, batch: MicroBatch) -> list[Any]:
        if not batch.samples:
            return []
        seed_all(derive_seed(self.cfg.seed, "test", *batch.ids[:1]))
        return self.test_batch(batch)

    def test_batch(self, batch: MicroBatch) -> list[Any]:
        """Predict, and add to `self.report`. What it returns reaches `finish`."""
        raise NotImplementedError

    def finish(self, entries: list[Any]) -> None:
        """Called on rank 0, with what `test_batch` has returned on all ranks."""

    def logits(self, batch: Any, key: str) -> Tensor:
        outputs = self.model(to_device(batch, self.device))
        if not isinstance(outputs, Mapping) or key not in outputs:
            raise ConfigError(f"{type(self).__name__} needs {key!r} from the model. Is test.type the right tester?")
        return outputs[key]

    def collate(self, samples: list[Any]) -> Any:
        """Join the views or fragments of a sample as `data.test`'s samples would be joined."""
        return build_collate(self.cfg.data.get("collate"), getattr(self.test_loader, "dataset", None))(samples)

    def build_whole_sample_loader(self, dataset: Any) -> EvalLoader:
        """For samples that hold many views or fragments. Each batch is a list of one."""
        return EvalLoader(
            dataset, 1, min(self.cfg.num_worker_per_gpu, _MOST_WHOLE_SAMPLE_WORKERS), WholeSamples, self.cfg.seed
        )

    def save_prediction(self, name: str, classes: Any) -> None:
        file = io.BytesIO()
        np.save(file, np.asarray(classes, dtype=np.int64))
        write_atomically(self.result_folder / f"{name}_pred.npy", file.getvalue())

    def write_results(self, entries: list[Any]) -> dict[str, float]:
        """Write and log the table of classes, and return the metrics. A tester with other metrics overrides it."""
        self.finish(entries)
        metrics = self.report.metrics()
        label_map = (self.cfg.data.get("test") or {}).get("label_map")
        write_atomically(self.result_folder / "per_class.csv", self.report.csv(label_map).encode())
        if metrics:
            for line in self.report.lines():
                self.logger.info(line)
        return metrics

    def _write(self, entries: list[Any]) -> dict[str, float]:
        metrics = self.write_results(entries)
        write_metrics(self.result_folder, metrics)
        return metrics


def build_tester(cfg: Config, model: nn.Module | None = None) -> Any:
    """The tester that `cfg.test` names. Without `model`, it builds one and loads the weights to test."""
    if cfg.test is None:
        raise ConfigError("test=None names no tester. Set test=dict(type='SemSegTester') or 'ClsTester'.")
    if problems := TESTERS.problems(cfg.test, "test", ["cfg", "model"]):
        raise ConfigError("\n".join(problems))
    arguments = {key: cfg.test[key] for key in cfg.test if key != "type"}
    return TESTERS.resolve(cfg.test["type"])(cfg=cfg, model=model, **arguments)


def __getattr__(name: str) -> Any:
    """Every built-in tester can be imported from here by name."""
    if name[:1].isupper() and (tester := TESTERS.get(name)) is not None:
        return tester
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
