"""The hooks that time steps, write their figures and name the run."""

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
def _columns(keys: tuple[str, ...]) -> list[tuple[str, str, str]]:
    """(key in the outputs, name, tag) of what to log if it is one number. `total_loss` takes the place of `loss`."""
    key_of = {str(key): key for key in keys if key != "loss_count"}
    if "total_loss" in key_of:
        key_of["loss"] = key_of.pop("total_loss")
    return [(key, name, f"train_batch/{name}") for name, key in key_of.items()]


@HOOKS.register_module()
class IterationTimer(HookBase):
    """Times loading and the whole step, and estimates the time left. The first `warmup_iter` steps skew no average."""

    draws_random = False

    def __init__(self, warmup_iter: int = 1) -> None:
        if warmup_iter < 0:
            raise ConfigError(f"warmup_iter={warmup_iter} must be at least 0.")
        self.warmup_iter = warmup_iter
        self._steps = 0
        self._seconds = 0.0

    def before_step(self) -> None:
        self.trainer.storage.histories()["data_time"].update(
            self.trainer.data_time, int(self._steps >= self.warmup_iter)
        )

    def after_step(self) -> None:
        trainer = self.trainer
        data_time, batch_time = trainer.data_time, perf_counter() - trainer.step_started
        self._steps += 1
        counts = int(self._steps > self.warmup_iter)
        histories = trainer.storage.histories()
        data, batch = histories["data_time"], histories["batch_time"]
        batch.update(batch_time, counts)
        self._seconds += batch_time * counts
        if counts:
            data_mean, batch_mean, pace = data.avg, batch.avg, self._seconds / (self._steps - self.warmup_iter)
        else:
            data_mean, batch_mean, pace = data_time, batch_time, batch_time
        total = trainer.total_steps
        remain = "--:--:--" if total is None else clock_text(int(max(total - trainer.global_step, 0) * pace))
        trainer.comm_info["iter_info"] += (
            f"Data {data_time:.3f} ({data_mean:.3f}) Batch {batch_time:.3f} ({batch_mean:.3f}) Remain {remain} "
        )


@HOOKS.register_module()
class InformationWriter(HookBase):
    """Logs the model's scalar outputs and the rate every `log_frequency` steps, and their means after each round."""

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
        info, result, histories = trainer.comm_info, trainer.step_result, trainer.storage.histories()
        outputs, values = info.get("model_output_dict") or {}, {}
        for key, name, tag in _columns(tuple(outputs)):
            if is_scalar(value := outputs[key]):
                if name not in self._tags:
                    self._add(name)
                histories[name].update(value, 0 if result.is_faulty else result.weight)
                values[tag] = value
        if trainer.global_step % self.log_frequency == 0:
            trainer.log(values, result.weight)
            trainer.log({"params/lr": trainer.lr})
            trainer.log_line(self._render)
            rounds, steps = trainer.max_epoch or "?", info["iter_per_epoch"] or "?"
            info["iter_info"] = f"Train: [{trainer.epoch + 1}/{rounds}][{info['iter'] + 1}/{steps}] {info['iter_info']}"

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
        trainer, histories = self.trainer, self.trainer.storage.histories()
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
    scale, suffix = next(
        (s, letter)
        for s, letter in zip((1e3, 1e6, 1e9, 1e12), "KMBT", strict=True)
        if abs(round(value / s, 1)) < 1000 or letter == "T"
    )
    return f"{round(value / scale, 1):g}{suffix}"


@HOOKS.register_module()
class WandbNamer(HookBase):
    """Joins the values at dotted `keys`, and then `extra`, into `wandb_run_name`, unless the command line set that."""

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
        node = vars(node) if isinstance(node, SimpleNamespace | Namespace) else node
        pairs = enumerate(node) if isinstance(node, list | tuple) else node.items() if isinstance(node, dict) else ()
        children = {str(name): child for name, child in pairs}
        if part not in children:
            raise ConfigError(f"the config has no key {key!r}.{suggest(part, children)}")
        node = children[part]
    return node
