"""A linear probe: how well a pre-trained model's frozen features tell the classes apart."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor, nn

from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.evaluator import Evaluator
from pimm.evaluation.class_counts import class_counts, summarize
from pimm.tasks.points.models.heads import per_point_features
from pimm.tasks.points.models.losses import Losses, build_criteria
from pimm.utils import comm
from pimm.utils.errors import ConfigError, suggest
from pimm.utils.seeding import derive_seed

_RATES = (*(factor * 10.0**power for power in range(-5, -1) for factor in (1, 2, 5)), 0.1)
#: With `held_out_selection`, this share of the fitting clouds chooses the learning rate.
_SELECTING_SHARE = 0.2

#: The features (N, C) and the labels (N,) of labelled points, on the CPU.
Points = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class _Training:
    learning_rates: Sequence[float] = _RATES
    epochs: int = 10
    batch_size: int = 32768
    weight_decay: float = 0.01
    criteria: Losses = None


@HOOKS.register_module()
class PretrainEvaluator(Evaluator):
    """Fits linear layers on the features of the first validation clouds, and scores them on the next.

    It logs `val/mIoU`, `val/mPrecision`, `val/mRecall` and `val/mF1`, which chooses the best weights.

    Args:
        label: The batch's key that holds the classes.
        max_train_events: How many clouds to fit on, and `max_test_events` to score. Fewer clouds are split alike.
        class_names: By default `data.names`.
        prefix: Goes before the metrics' names.
        train_config: Any of `learning_rates` (one layer for each), `epochs=10`, `batch_size=32768` points,
            `weight_decay=0.01` and `criteria`.
        held_out_selection: A fifth of the fitting points chooses among the layers. With False the scored clouds
            choose, which flatters the score.
        write_cls_iou: Also logs each class's IoU.
        select_best: With False, the score does not choose `model_best.pth`.
    """

    higher_is_better = True
    amp = False

    def __init__(
        self,
        label: str = "segment",
        write_cls_iou: bool = True,
        every_n_steps: int = 1,
        max_train_events: int = 250,
        max_test_events: int = 250,
        class_names: Sequence[str] | None = None,
        prefix: str = "",
        train_config: Mapping[str, Any] | None = None,
        held_out_selection: bool = True,
        select_best: bool = True,
    ) -> None:
        self.set_period(every_n_steps)
        self.select_best = select_best
        known = [field.name for field in fields(_Training)]
        for key in (train_config or {}).keys() - known:
            raise ConfigError(f"train_config has an unknown key {key!r}.{suggest(key, known)}")
        if min(max_train_events, max_test_events) < 1:
            raise ConfigError("max_train_events and max_test_events must be at least 1.")
        self.label = label
        self.write_cls_iou = write_cls_iou
        self.max_train_events = max_train_events
        self.max_test_events = max_test_events
        self.class_names = class_names
        self.prefix = f"{prefix.rstrip('/')}/" if prefix else ""
        self.metric = f"{self.prefix}mF1"
        self.training = _Training(**train_config or {})
        self.held_out_selection = held_out_selection

    def check_setup(self) -> None:
        super().check_setup()
        data = self.trainer.cfg.data
        self._names = self.class_names or data.get("names") or list(range(data.get("num_classes") or 0))
        if self.trainer.cfg.evaluate:
            if not self._names:
                raise ConfigError("it needs the classes. Set class_names, or data.num_classes.")
            events = self.max_train_events + self.max_test_events
            self._loader = self.trainer.build_eval_loader("val", 1, max_samples=events)

    def validate(self) -> dict[str, float]:
        clouds = {}
        with self.trainer.evaluating(False, self.amp) as model:
            for batch in self._loader.batches():
                outputs = model(dict(self.trainer.to_device(batch.data)), return_point=True)
                if batch.samples:
                    clouds[batch.ids[0]] = self._labelled(per_point_features(outputs["point"]), batch.data)
        clouds = {number: cloud for part in self.trainer.parallel.data.gather(clouds) for number, cloud in part.items()}
        return comm.on_main(self._probe, [clouds[number] for number in sorted(clouds)])

    def _labelled(self, features: Tensor, cloud: Mapping[str, Any]) -> Points:
        if self.label not in cloud:
            raise ConfigError(f"PretrainEvaluator needs {self.label!r} among the keys of data.val's Collect.")
        labels = cloud[self.label].reshape(-1).cpu()
        is_labelled = (labels >= 0) & (labels != self.trainer.cfg.data.get("ignore_index", -1))
        return features.cpu()[is_labelled].bfloat16(), labels[is_labelled].long()

    def _probe(self, clouds: list[Points]) -> dict[str, float]:
        share = self.max_train_events / (self.max_train_events + self.max_test_events)
        fitted = min(max(round(share * len(clouds)), 1), len(clouds) - 1)
        if not all(sum(len(labels) for _, labels in part) for part in (clouds[:fitted], clouds[fitted:])):
            raise ConfigError("PretrainEvaluator needs two or more clouds with labels in data.val.")
        fitting = _joined(clouds[:fitted])
        scored = _joined(clouds[fitted:])
        selecting = scored
        if self.held_out_selection:
            cut = max(round((1 - _SELECTING_SHARE) * len(fitting[1])), 1)
            selecting = fitting[0][cut:], fitting[1][cut:]
            fitting = fitting[0][:cut], fitting[1][:cut]

        layers = self._fit(*fitting)
        best = max(layers, key=lambda layer: _metrics(self._counts(layer, *selecting))["mF1"])
        counts = self._counts(best, *scored)
        metrics = _metrics(counts)
        if self.write_cls_iou:
            for number, (hits, union, _) in enumerate(counts.T.tolist()):
                if union:
                    metrics[f"cls_{number}-{self._names[number]} IoU"] = hits / union
        return {f"val/{self.prefix}{name}": value for name, value in metrics.items()}

    @torch.enable_grad()
    def _fit(self, features: Tensor, labels: Tensor) -> list[nn.Linear]:
        training = self.training
        device = self.trainer.device
        generator = torch.Generator().manual_seed(derive_seed(self.trainer.cfg.seed, "probe"))
        layers = [nn.utils.skip_init(nn.Linear, features.shape[1], len(self._names)) for _ in training.learning_rates]
        for layer in layers:
            nn.init.normal_(layer.weight, std=0.01, generator=generator)
            nn.init.zeros_(layer.bias)
            layer.to(device)
        groups = [
            {"params": layer.parameters(), "lr": rate}
            for layer, rate in zip(layers, training.learning_rates, strict=True)
        ]
        optimizer = torch.optim.AdamW(groups, weight_decay=training.weight_decay)
        criteria = build_criteria(training.criteria or [dict(type="CrossEntropyLoss")])
        for _ in range(training.epochs):
            for rows in torch.randperm(len(labels), generator=generator).split(training.batch_size):
                inputs = features[rows].to(device).float()
                targets = labels[rows].to(device)
                optimizer.zero_grad()
                torch.stack([criteria(layer(inputs), targets) for layer in layers]).sum().backward()
                optimizer.step()
        return layers

    @torch.no_grad()
    def _counts(self, layer: nn.Linear, features: Tensor, labels: Tensor) -> Tensor:
        parts = features.split(self.training.batch_size)
        prediction = torch.cat([layer(part.to(self.trainer.device).float()).argmax(dim=1).cpu() for part in parts])
        return class_counts(prediction, labels, len(self._names))

    def describe(self, when: str, values: Mapping[str, float]) -> list[str]:
        return super().describe(when, {tag: value for tag, value in values.items() if not tag.endswith(" IoU")})


def _joined(clouds: Sequence[Points]) -> Points:
    return torch.cat([features for features, _ in clouds]), torch.cat([labels for _, labels in clouds])


def _metrics(counts: Tensor) -> dict[str, float]:
    """Means over the classes that are labelled or predicted."""
    hits, union, labelled = counts[:, counts[1] > 0].double()
    predicted = union - labelled + hits
    return {
        "mIoU": summarize(counts)["mIoU"],
        "mPrecision": float((hits / predicted.clamp(min=1)).mean().nan_to_num()),
        "mRecall": float((hits / labelled.clamp(min=1)).mean().nan_to_num()),
        "mF1": float((2 * hits / (predicted + labelled)).mean().nan_to_num()),
    }
