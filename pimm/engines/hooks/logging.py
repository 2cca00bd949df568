"""The hooks that time steps, log their metrics and name the run."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from functools import lru_cache
from time import perf_counter
from types import SimpleNamespace
from typing import Any

from pimm.config.config import plain
from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.default import HookBase
from pimm.utils.errors import ConfigError, suggest
from pimm.utils.events import is_scalar
from pimm.utils.timer import clock_text

LARGE_MODEL_OUTPUT_KEYS = frozenset(
    (
        "seg_logits",
        "sem_logits",
        "instance_embedding",
        "vertex_embedding",
        "sigma",
        "point",
        "pred_logits",
        "pred_masks",
        "teacher_logits",
    )
)


def model_output_scalar_keys(outputs: Mapping[str, Any]) -> list[str]:
    """The keys worth logging: all but the large ones and those containing `match_`. `total_loss` counts as `loss`."""
    keys = (key for key in outputs if key not in LARGE_MODEL_OUTPUT_KEYS and "match_" not in str(key))
    return list(dict.fromkeys("loss" if key == "total_loss" else key for key in keys))


def model_output_scalar_value(outputs: Mapping[str, Any], key: str) -> float | None:
    """The output as a float, or None if it is absent or is not one number. Waits for the device."""
    value: Any = outputs.get("total_loss" if key == "loss" and "total_loss" in outputs else key)
    return float(value.item() if hasattr(value, "item") else value) if is_scalar(value) else None


@lru_cache(maxsize=256)
def _keys_by_name(keys: tuple[str, ...]) -> dict[str, str]:
    """The outputs to log, if they are one number. `total_loss` takes the place of `loss`."""
    by_name = {str(key): key for key in keys if key != "loss_count"}
    if "total_loss" in by_name:
        by_name["loss"] = by_name.pop("total_loss")
    return by_name


@HOOKS.register_module()
class IterationTimer(HookBase):
    """Times loading and the whole step, and estimates the time left.

    Args:
        warmup_iter: So many of a job's first steps count in no mean.
    """

    draws_random = False

    def __init__(self, warmup_iter: int = 1) -> None:
        if warmup_iter < 0:
            raise ConfigError(f"warmup_iter={warmup_iter} must be at least 0.")
        self.warmup_iter = warmup_iter
        self._steps = 0
        self._seconds = 0.0

    def before_step(self) -> None:
        is_counted = self._steps >= self.warmup_iter
        self.trainer.storage.put_scalar("data_time", self.trainer.data_time, int(is_counted))

    def after_step(self) -> None:
        trainer = self.trainer
        batch_time = perf_counter() - trainer.step_started
        is_counted = self._steps >= self.warmup_iter
        self._steps += 1
        histories = trainer.storage.histories()
        histories["batch_time"].update(batch_time, int(is_counted))
        data_mean = trainer.data_time
        batch_mean = pace = batch_time
        if is_counted:
            self._seconds += batch_time
            data_mean = histories["data_time"].avg
            batch_mean = histories["batch_time"].avg
            pace = self._seconds / (self._steps - self.warmup_iter)
        trainer.comm_info["iter_info"] += (
            f"Data {trainer.data_time:.3f} ({data_mean:.3f}) Batch {batch_time:.3f} ({batch_mean:.3f}) "
            f"Remain {self._time_left(pace)} "
        )

    def _time_left(self, seconds_a_step: float) -> str:
        total = self.trainer.total_steps
        if total is None:
            return "--:--:--"
        return clock_text(int(max(total - self.trainer.global_step, 0) * seconds_a_step))


@HOOKS.register_module()
class InformationWriter(HookBase):
    """Logs the model's one-element outputs and the learning rate, and the outputs' means after each round.

    Args:
        log_frequency: The steps between two rows. The means still cover every step.
        step_offset: Shifts these tags along TensorBoard's axis.
    """

    draws_random = False
    shared_state = True

    def __init__(self, log_frequency: int = 1, step_offset: int = 0) -> None:
        if log_frequency < 1:
            raise ConfigError(f"log_frequency={log_frequency} must be at least 1.")
        self.log_frequency = log_frequency
        self.step_offset = step_offset
        self._tags: dict[str, str] = {}

    def after_step(self) -> None:
        trainer = self.trainer
        result = trainer.step_result
        values = self._scalars(trainer.comm_info.get("model_output_dict") or {})
        weight_in_mean = 0 if result.is_faulty else result.weight
        for name, value in values.items():
            trainer.storage.put_scalar(name, value, weight_in_mean)
        if trainer.global_step % self.log_frequency == 0:
            trainer.log({self._tags[name]: value for name, value in values.items()}, result.weight)
            trainer.log({"params/lr": trainer.lr})
            self._write_line()

    def _scalars(self, outputs: Mapping[str, Any]) -> dict[str, Any]:
        values = {name: outputs[key] for name, key in _keys_by_name(tuple(outputs)).items() if is_scalar(outputs[key])}
        for name in values:
            if name not in self._tags:
                self._add(name)
        return values

    def _write_line(self) -> None:
        trainer = self.trainer
        info = trainer.comm_info
        steps = info["iter_per_epoch"]
        if steps and trainer.total_steps:  # The run may end inside its last round.
            steps = min(steps, trainer.total_steps - trainer.global_step + info["iter"] + 1)
        place = f"[{trainer.epoch + 1}/{trainer.max_epoch or '?'}][{info['iter'] + 1}/{steps or '?'}]"
        info["iter_info"] = f"Train: {place} {info['iter_info']}"
        trainer.log_line(self._render)

    def _add(self, name: str) -> None:
        self._tags = {**self._tags, name: f"train_batch/{name}"}  # Replaced, since the writer's thread reads it.
        if self.step_offset:
            self.trainer.offset_steps([self._tags[name], f"train/{name}", "params/lr"], self.step_offset)

    def _render(self, text: str, values: dict[str, Any]) -> str:
        for name, tag in self._tags.items():
            if tag in values:
                text += f"{name}: {values[tag]:.4f} "
        return f"{text}Lr: {_learning_rate_text(values['params/lr'])}"

    def after_epoch(self) -> None:
        trainer = self.trainer
        histories = self.trainer.storage.histories()
        for name in self._tags:
            if name in histories and histories[name].count:
                trainer.log({f"train/{name}": histories[name].avg}, histories[name].count)

    def state_dict(self) -> dict[str, Any]:
        return {"names": list(self._tags)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in state["names"]:
            self._add(name)


def _learning_rate_text(rate: float) -> str:
    """Five decimals, as in Pointcept's log, unless those would show fewer than two digits."""
    return f"{rate:.5f}" if rate == 0 or rate >= 1e-4 else f"{rate:.2e}"


def short_number(value: float) -> str:
    """1500 is `1.5K`, 999999 is `1M` and 2e9 is `2B`. Numbers below a thousand stay as they are."""
    if not 1000 <= abs(value) < 1e15:
        return repr(value)
    for suffix in "KMBT":
        value /= 1000
        if abs(round(value, 1)) < 1000:
            return f"{round(value, 1):g}{suffix}"
    return f"{round(value, 1):g}T"


@HOOKS.register_module()
class WandbNamer(HookBase):
    """Names the W&B run after values of the config, unless the command line sets `wandb_run_name`.

    Args:
        keys: Dotted keys of the config, such as "model.type".
        sep: What joins the values.
        format_numbers: Writes 1500 as 1.5K.
        extra: Further words, for the end.
    """

    draws_random = False

    def __init__(
        self,
        keys: Sequence[str] = (),
        sep: str = "-",
        format_numbers: bool = True,
        extra: str | Sequence[str] | None = None,
    ) -> None:
        self.keys = [keys] if isinstance(keys, str) else list(keys)
        self.sep = sep
        self.format_numbers = format_numbers
        self.extra = list(extra) if isinstance(extra, list | tuple) else [extra]
        if "wandb_key" in self.keys:
            raise ConfigError("keys: wandb_key is a secret, and cannot be part of a name.")

    def modify_config(self, cfg: Any) -> None:
        if "wandb_run_name" in getattr(cfg, "_cli_options", ()):
            return
        values = plain(cfg)
        parts = [self._text(value) for key in self.keys if (value := _look_up(values, key)) is not None]
        parts += [str(extra) for extra in self.extra if extra is not None]
        if parts:
            (cfg if hasattr(cfg, "__setitem__") else vars(cfg))["wandb_run_name"] = self.sep.join(parts)

    def _text(self, value: Any) -> str:
        if self.format_numbers and isinstance(value, int | float) and not isinstance(value, bool):
            return short_number(value)
        return getattr(value, "__name__", None) or str(value)


def _look_up(node: Any, key: str) -> Any:
    for part in key.split("."):
        children = _children_of(node)
        if part not in children:
            raise ConfigError(f"the config has no key {key!r}.{suggest(part, children)}")
        node = children[part]
    return node


def _children_of(node: Any) -> dict[str, Any]:
    if isinstance(node, SimpleNamespace | Namespace):
        return vars(node)
    if isinstance(node, list | tuple):
        return {str(index): child for index, child in enumerate(node)}
    if isinstance(node, dict):
        return {str(name): child for name, child in node.items()}
    return {}
