"""Testers score a trained model on `data.test`, and write its predictions to `<save_path>/result/`."""

import io
import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pimm.datasets.collate import build_collate
from pimm.datasets.loading.batches import MicroBatch
from pimm.datasets.loading.evaluation import EvalLoader, batches_of
from pimm.datasets.transform.points import checked_inverse
from pimm.engines.data import dataset_of, eval_loader_of
from pimm.engines.device import to_device
from pimm.engines.setup import default_setup
from pimm.engines.tested_run import load_tested_model
from pimm.parallel.parallel import pick_device
from pimm.utils import comm
from pimm.utils.class_report import ClassReport
from pimm.utils.errors import ConfigError
from pimm.utils.fs import write_atomically
from pimm.utils.logger import get_root_logger
from pimm.utils.metrics import summarize
from pimm.utils.nested import map_leaves
from pimm.utils.registry import Registry
from pimm.utils.seeding import derive_seed, preserved_rng, seed_all

TESTERS = Registry("testers")

RESULT_VERSION = 1
# With the usual views, a cloud's fragments take a hundred times its memory, and each worker holds some clouds ready.
_MOST_CLOUD_WORKERS = 2


def build_tester(cfg: Any, model: nn.Module | None = None) -> Any:
    """The tester that `cfg.test` names. Without `model`, it builds one and loads the weights to test."""
    if cfg.test is None:
        raise ConfigError("test=None names no tester. Set test=dict(type='SemSegTester') or 'ClsTester'.")
    if problems := TESTERS.problems(cfg.test, "test", ["cfg", "model"]):
        raise ConfigError("\n".join(problems))
    arguments = {key: cfg.test[key] for key in cfg.test if key != "type"}
    return TESTERS.resolve(cfg.test["type"])(cfg=cfg, model=model, **arguments)


class TesterBase:
    """Runs `test_batch` on each sample once, on any number of ranks. `verbose` logs each sample's or batch's result.

    `model` must hold all of its weights, since ranks make different numbers of calls.
    """

    def __init__(
        self, cfg: Any, model: nn.Module | None = None, test_loader: Any = None, verbose: bool = False
    ) -> None:
        self.cfg = default_setup(cfg)
        self.logger = get_root_logger()
        self.device = pick_device(self.cfg)
        self.verbose = verbose
        self.report = ClassReport(self.cfg.data)
        self.model = self.build_model() if model is None else model
        self.test_loader = self.build_test_loader() if test_loader is None else test_loader

    def build_model(self) -> nn.Module:
        return load_tested_model(self.cfg).to(self.device)

    def build_test_loader(self) -> Any:
        return eval_loader_of(self.cfg, dataset_of(self.cfg, "test", self.model), self.cfg.batch_size_test_per_gpu)

    @property
    def result_folder(self) -> Path:
        return Path(self.cfg.save_path).expanduser() / "result"

    def test(self) -> dict[str, float]:
        """`mIoU`, `mAcc` and `allAcc`, or nothing for data without labels. All ranks call this together."""
        self.report, kept = ClassReport(self.cfg.data), []
        precision = torch.autocast(self.device.type, getattr(torch, self.cfg.amp_dtype), bool(self.cfg.eval_amp))
        self.model.eval()
        with preserved_rng(), torch.no_grad(), precision:
            for batch in batches_of(self.test_loader):
                if batch.samples:
                    seed_all(derive_seed(self.cfg.seed, "test", *batch.ids[:1]))
                    kept += self.test_batch(batch)
        self.report.join_ranks()
        comm.on_main(self._write, [entry for part in comm.gather(kept) for entry in part])
        return self.report.figures()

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

    def save_prediction(self, name: str, classes: Any) -> None:
        file = io.BytesIO()
        np.save(file, np.asarray(classes, dtype=np.int64))
        write_atomically(self.result_folder / f"{name}_pred.npy", file.getvalue())

    def _write(self, entries: list[Any]) -> None:
        self.finish(entries)
        figures = self.report.figures()
        summary = json.dumps({"format_version": RESULT_VERSION, **figures}, indent=2) + "\n"
        write_atomically(self.result_folder / "metrics.json", summary.encode())
        write_atomically(self.result_folder / "per_class.csv", self.report.csv().encode())
        for line in self.report.lines() if figures else ():
            self.logger.info(line)
        shown = " ".join(f"test/{name}: {value:.4f}" for name, value in figures.items())
        self.logger.info(f"Test: {shown or 'the data has no labels, so there are no figures.'}")
        self.logger.info(f"The predictions are in {self.result_folder}")


@TESTERS.register_module()
class ClsTester(TesterBase):
    """Scores `cls_logits` against `category`, and writes `category_pred.npy` in the dataset's order."""

    def test_batch(self, batch: MicroBatch) -> list[Any]:
        logits = self.logits(batch.data, "cls_logits")
        prediction = logits.argmax(dim=1).cpu()
        if "category" in batch.data:
            counts = self.report.add(prediction, batch.data["category"].cpu(), logits.shape[1], f"Samples {batch.ids}")
            if self.verbose:
                self.logger.info(f"Test: samples {batch.ids} allAcc: {summarize(counts)['allAcc']:.4f}")
        return list(zip(batch.ids or [0] * len(prediction), prediction.tolist(), strict=True))

    def finish(self, entries: list[Any]) -> None:
        self.save_prediction("category", [label for _, label in sorted(entries, key=lambda entry: entry[0])])


class _Clouds(list[Any]):
    """Leaves a worker as one tensor per dtype. Each shared tensor holds a file open, and a cloud may have thousands."""

    def __reduce__(self) -> tuple[Any, ...]:
        parts = defaultdict(list)

        def hollow(value: Any) -> Any:
            if not isinstance(value, Tensor) or value.layout is not torch.strided:
                return value
            parts[value.dtype].append(value.reshape(-1))
            return value.to("meta")

        return _refill, (map_leaves(list(self), hollow), {dtype: torch.cat(own) for dtype, own in parts.items()})


def _refill(clouds: list[Any], joined: dict[torch.dtype, Tensor]) -> list[Any]:
    def fill(value: Any) -> Any:
        if not isinstance(value, Tensor) or not value.is_meta:
            return value
        own, joined[value.dtype] = joined[value.dtype].tensor_split([value.numel()])
        return own.view(value.shape)

    return map_leaves(clouds, fill)


@TESTERS.register_module()
class SemSegTester(TesterBase):
    """Sums each point's softmax scores over all fragments of its cloud, and writes `<name>_pred.npy`.

    `batch_size_test` counts the fragments in a forward. A sample without `fragment_list` is its own single fragment.
    """

    def build_test_loader(self) -> Any:
        dataset = dataset_of(self.cfg, "test", self.model)
        if getattr(dataset, "test_mode", True) is False:
            raise ConfigError("SemSegTester needs data.test.test_mode=True, so that it can cover every point.")
        return EvalLoader(dataset, 1, min(self.cfg.num_worker_per_gpu, _MOST_CLOUD_WORKERS), _Clouds, self.cfg.seed)

    def test_batch(self, batch: MicroBatch) -> list[Any]:
        return [self._test_cloud(cloud, number) for cloud, number in zip(batch.data, batch.ids or [0], strict=True)]

    def _test_cloud(self, cloud: Mapping[str, Any], number: int) -> str:
        name = re.sub(r"[/\\\0]", "-", str(cloud.get("name", number)))
        scores = self._scores(cloud, name)
        prediction = scores.argmax(dim=1).cpu()
        if "inverse" in cloud:
            prediction = prediction[checked_inverse(torch.as_tensor(cloud["inverse"]).long(), "data.test")]
        self.save_prediction(name, prediction)
        labels = cloud.get("origin_segment" if "origin_segment" in cloud else "segment")
        result = ""
        if labels is not None:
            counts = self.report.add(prediction, torch.as_tensor(labels), scores.shape[1], f"Sample {name!r}")
            result = f" allAcc: {summarize(counts)['allAcc']:.4f}" if counts[2].any() else ""
        if self.verbose:
            self.logger.info(f"Test: {name} ({len(prediction):,} points){result}")
        return name

    def _scores(self, cloud: Mapping[str, Any], name: str) -> Tensor:
        fragments = cloud.get("fragment_list")
        if fragments is None:
            if "coord" not in cloud:
                raise ConfigError("SemSegTester needs point clouds in data.test. Is test.type the right tester?")
            fragments = [{**cloud, "index": torch.arange(len(cloud["coord"]))}]
        if not fragments or any("index" not in fragment for fragment in fragments):
            raise ConfigError(f"The fragments of {name!r} have no 'index'. Add it to Collect's keys in post_transform.")
        rows = [torch.as_tensor(fragment["index"]).long() for fragment in fragments]
        size = cloud.get("num_points") or (len(cloud["segment"]) if "segment" in cloud else 0)
        votes = torch.bincount(torch.cat(rows), minlength=size)
        if missed := int((votes == 0).sum()):
            raise ConfigError(
                f"No fragment holds {missed} of the {len(votes)} points of {name!r}. In test_cfg, voxelize needs "
                "mode='test', crop needs mode='all', and no other transform may drop points."
            )
        collate = build_collate(self.cfg.data.get("collate"), getattr(self.test_loader, "dataset", None))
        scores, step = None, self.cfg.batch_size_test_per_gpu
        for start in range(0, len(fragments), step):
            part = self.logits(collate(fragments[start : start + step]), "seg_logits").float().softmax(dim=1)
            scores = part.new_zeros(len(votes), part.shape[1]) if scores is None else scores
            scores.index_add_(0, torch.cat(rows[start : start + step]).to(part.device), part)
        return scores  # type: ignore[return-value]

    def finish(self, entries: list[Any]) -> None:
        if clashes := [name for name, count in Counter(entries).items() if count > 1]:
            raise ConfigError(
                f"Several clouds of data.test are named {clashes[0]!r}, so their predictions overwrote each other. "
                "Rename them, or test each dataset with a save_path of its own."
            )
