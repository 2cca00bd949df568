"""Finds the settings that would change nothing: mistyped keys, and values that an earlier setting overrules."""

import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pimm.config.config import leaves
from pimm.config.override import labels_of
from pimm.config.runtime import KEYS, NESTED_KEYS, PER_RANK
from pimm.utils.errors import closest, some

# What other trainers call our keys.
_OTHER_WORDS = {
    "epoch": "epochs num_epochs n_epochs max_epoch max_epochs num_train_epochs total_epochs",
    "max_iter": "max_iters max_steps num_steps total_steps train_steps max_train_steps",
    "optimizer.lr": "lr learning_rate base_lr",
    "optimizer.weight_decay": "weight_decay",
    "optimizer": "optim optim_wrapper",
    "scheduler": "lr_scheduler lr_scheduler_type param_scheduler warmup_steps warmup_ratio",
    "batch_size": "train_batch_size per_device_train_batch_size",
    "batch_size_val": "val_batch_size eval_batch_size per_device_eval_batch_size",
    "gradient_accumulation_steps": "accumulate_grad_batches accumulation_steps grad_accum grad_accum_steps",
    "num_worker": "workers num_workers dataloader_num_workers",
    "enable_amp": "amp use_amp mixed_precision",
    "amp_dtype": "fp16 bf16 precision",
    "clip_grad": "grad_clip clip_grad_norm max_grad_norm gradient_clip_val",
    "checkpoint_activations": "gradient_checkpointing activation_checkpointing",
    "compile": "torch_compile",
    "save_path": "output_dir out_dir work_dir save_dir default_root_dir",
    "weight": "load_from init_from",
    "resume": "resume_from resume_from_checkpoint",
    "hooks": "callbacks custom_hooks",
    "seed": "random_seed",
}
_OUR_KEY = {word: key for key, words in _OTHER_WORDS.items() for word in words.split()}
_DATA_KEYS = [name.removeprefix("data.") for name in NESTED_KEYS if name.startswith("data.")]
_OUR_DATA_KEY = {"valid": "val", "validation": "val", "eval": "val"}
_NEAR = 0.82


@dataclass
class Settings:
    """A config's values, and what is known of who set them and who reads them."""

    values: Mapping[str, Any]
    #: The keys of `--options`, with any leading `+`.
    options: Collection[str]
    #: How late the file that sets each dotted key comes.
    lateness: Mapping[str, int]
    #: The names that the config's files and the user's modules read.
    read: Collection[str]

    def set_at(self, key: str) -> float:
        """How late `key`, or anything in it, is set. Options come last, and a default first."""
        for option in self.options:
            if _overlap(option.removeprefix("+"), key):
                return math.inf
        return max((place for name, place in self.lateness.items() if _overlap(name, key)), default=-1)


def _overlap(first: str, second: str) -> bool:
    return f"{first}.".startswith(f"{second}.") or f"{second}.".startswith(f"{first}.")


def near_misses(settings: Settings) -> Iterator[str]:
    """A sentence for each name that nothing reads, and that looks like one of our keys or another trainer's."""
    for name in settings.values:
        if not isinstance(name, str) or name in (*KEYS, *PER_RANK, *settings.read) or f"+{name}" in settings.options:
            continue
        meant = _OUR_KEY.get(name) or closest(name, KEYS, _NEAR)
        if meant and not _has_value(settings.values, meant, settings.values[name]):
            yield f"The config sets {name!r}, which nothing reads. Did you mean {meant!r}?"
    data = settings.values.get("data")
    if isinstance(data, Mapping):
        yield from _data_near_misses(data, settings)


def _has_value(values: Mapping[str, Any], key: str, value: object) -> bool:
    """Whether `key` is set to `value` anyway, as in a resolved config that still lists its helper variables."""
    first = key.partition(".")[0]
    last = key.rpartition(".")[2]
    for path, leaf in leaves({first: values.get(first)}):
        if (first == last or path.endswith(f".{last}")) and repr(leaf) == repr(value):
            return True
    return False


def _data_near_misses(data: Mapping[str, Any], settings: Settings) -> Iterator[str]:
    named_by_hooks = [value for _, value in leaves(settings.values.get("hooks")) if isinstance(value, str)]
    for name, entry in data.items():
        if not isinstance(name, str) or name in (*_DATA_KEYS, *settings.read, *named_by_hooks):
            continue
        meant = _OUR_DATA_KEY.get(name) or closest(name, _DATA_KEYS, _NEAR)
        is_dataset = isinstance(entry, Mapping) and "type" in entry
        if meant and not (is_dataset and meant in data) and f"+data.{name}" not in settings.options:
            yield f"The config sets 'data.{name}', which nothing reads. Did you mean 'data.{meant}'?"


def unread_options(settings: Settings, is_stored: bool) -> Iterator[str]:
    """A sentence for each option that sets a variable which nothing reads."""
    for key in settings.options:
        name = key.partition(".")[0]
        if key.startswith("+") or name in KEYS or name in settings.read or name not in settings.values:
            continue
        if is_stored:
            yield stale_option(key, settings.values)
        elif name not in _OUR_KEY:
            yield f"--options {key} has no effect, since nothing reads {name!r}. Set the key that it was meant for."


def stale_option(key: str, values: Mapping[str, Any]) -> str:
    """The refusal of an option whose effect a stored config has no way to work out."""
    name = key.rpartition(".")[2]
    namesakes = [path for path, _ in leaves(dict(values)) if path.endswith(f".{name}") and path.split(".")[0] in KEYS]
    example = f", such as {some(namesakes)}" if namesakes else ""
    return (
        f"--options {key} cannot reach what was computed from it, since a run's config.py holds only the results. "
        f"Set those keys{example}, or use the original config."
    )


def overruled(settings: Settings) -> Iterator[str]:
    """A sentence for each setting that is void because of one that was made before it."""
    values = settings.values
    is_epoch_unused = values.get("max_iter") is not None and "epoch" not in settings.read
    if is_epoch_unused and settings.set_at("epoch") > settings.set_at("max_iter"):
        yield (
            f"epoch={values['epoch']} has no effect, since max_iter={values['max_iter']} sets the length of the run. "
            "Set max_iter=None too, or change max_iter."
        )
    is_amp_off = not values.get("enable_amp") and not values.get("eval_amp")
    if is_amp_off and settings.set_at("amp_dtype") > settings.set_at("enable_amp"):
        yield f"amp_dtype={values['amp_dtype']!r} has no effect while enable_amp is False. Set enable_amp=True too."
    yield from _overruled_by_one_cycle(settings)


def _overruled_by_one_cycle(settings: Settings) -> Iterator[str]:
    scheduler = settings.values.get("scheduler")
    optimizer = settings.values.get("optimizer")
    if "OneCycleLR" not in labels_of(scheduler) or not isinstance(optimizer, Mapping):
        return
    assert scheduler is not None
    peaks = scheduler.get("max_lr")
    rates = {"optimizer.lr": (optimizer.get("lr"), peaks)}
    if isinstance(peaks, list | tuple):  # A single peak leaves each group its own learning rate.
        groups = [optimizer, *(settings.values.get("param_dicts") or ())]
        keys = ["optimizer.lr", *(f"param_dicts.{place}.lr" for place in range(len(groups) - 1))]
        rates = {key: (group.get("lr"), peak) for key, group, peak in zip(keys, groups, peaks, strict=False)}
    for key, (rate, peak) in rates.items():
        if rate not in (None, peak) and settings.set_at(key) > settings.set_at("scheduler.max_lr"):
            yield f"{key}={rate} has no effect: OneCycleLR ignores this rate. Set scheduler.max_lr instead, or too."
