"""Every runtime key, with its default, its type and its meaning. The table in the docs is checked against this one."""

import math
import numbers
import os
from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, NamedTuple


class Kind(NamedTuple):
    """What a value may be."""

    text: str
    accepts: Callable[[Any], bool]

    def optional(self) -> "Kind":
        return Kind(f"{self.text}, or None", lambda value: value is None or self.accepts(value))


def _integer(least: int) -> Kind:
    return Kind(
        f"an integer of at least {least}",
        lambda value: isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= least,
    )


def _number(text: str, within: Callable[[Any], bool]) -> Kind:
    return Kind(text, lambda value: isinstance(value, numbers.Real) and not isinstance(value, bool) and within(value))


def _choice(*options: Any) -> Kind:
    text = f"{', '.join(map(repr, options[:-1]))} or {options[-1]!r}"
    return Kind(text, lambda value: any(type(value) is type(option) and value == option for option in options))


def _names_steps(entry: Any) -> bool:
    ends = entry if isinstance(entry, list | tuple) else (entry, entry)
    return len(ends) == 2 and all(map(COUNT.accepts, ends)) and ends[0] <= ends[1]


FLAG = _choice(True, False)
COUNT = _integer(1)
POSITIVE = _number("a number above 0", lambda value: 0 < value <= math.inf)
TEXT = Kind("a string", lambda value: isinstance(value, str | os.PathLike) and value != "").optional()
DICT = Kind("a dict", lambda value: isinstance(value, Mapping))
LIST = Kind("a list", lambda value: isinstance(value, list | tuple))
STEPS = Kind(
    "a list of step numbers, from 1, and of pairs (first, last)",
    lambda value: LIST.accepts(value) and all(map(_names_steps, value)),
)
OPTIMIZERS = Kind(
    "a dict, or a list of dicts",
    lambda value: DICT.accepts(value) or (LIST.accepts(value) and len(value) > 0 and all(map(DICT.accepts, value))),
)
ANY = Kind("anything", lambda value: True)


class Key(NamedTuple):
    default: Any
    kind: Kind
    meaning: str


def default_hooks() -> list[dict[str, Any]]:
    """The hooks of a config that sets none."""
    return [{"type": name} for name in ("CheckpointLoader", "IterationTimer", "InformationWriter", "CheckpointSaver")]


KEYS: dict[str, Key] = {
    "model": Key(None, DICT, "The model. Required."),
    "data": Key(None, DICT, "The datasets and the loader's stages. `data.train` is required."),
    "optimizer": Key(None, OPTIMIZERS, "One of torch's optimizers by name, or a list of them. Required."),
    "param_dicts": Key(None, LIST.optional(), "Parameter groups, chosen by a `keyword` in the parameter's name."),
    "scheduler": Key(None, DICT.optional(), "The schedule of the learning rate. None is a constant learning rate."),
    "hooks": Key(default_hooks(), LIST, "The hooks, in order. Replaces the default list."),
    "train": Key({"type": "DefaultTrainer"}, DICT, "The trainer's class."),
    "test": Key(
        {"type": "SemSegTester", "verbose": True},
        DICT.optional(),
        "The tester of `pimm test`. By default `SemSegTester`.",
    ),
    "custom_imports": Key(None, DICT.optional(), "`dict(imports=[...])`: modules that register your classes."),
    "seed": Key(None, _integer(0).optional(), "None draws one and records it."),
    "epoch": Key(100, COUNT, "Passes over the data in all."),
    "eval_epoch": Key(None, COUNT.optional(), "The number of rounds. None is one round an epoch."),
    "max_iter": Key(None, COUNT.optional(), "The length of the run in steps, in place of `epoch`."),
    "batch_size": Key(16, COUNT, "Samples (or packs) in a micro-batch, over all ranks."),
    "batch_size_val": Key(None, COUNT.optional(), "Over all ranks. None is 1 per rank."),
    "batch_size_test": Key(None, COUNT.optional(), "Over all ranks. None is 1 per rank."),
    "gradient_accumulation_steps": Key(1, COUNT, "Micro-batches in a step. Multiplies `batch_size`."),
    "micro_batch_budget": Key(None, COUNT.optional(), "The most points or tokens in one forward pass on one rank."),
    "num_worker": Key(
        min(16, os.cpu_count() or 1), _integer(0), "Loader processes over all ranks. By default the cores, up to 16."
    ),
    "prefetch_factor": Key(None, COUNT.optional(), "Steps that each worker reads ahead. None is 2."),
    "mix_prob": Key(
        0, _number("a number from 0 to 1", lambda value: 0 <= value <= 1), "Chance that a step's clouds merge in pairs."
    ),
    "evaluate": Key(True, FLAG, "Build the validation loader and run the evaluators."),
    "test_only": Key(False, FLAG, "Skip training: run `before_train`, the evaluators and `after_train`."),
    "save_path": Key(None, TEXT, "The run's folder, or a URL. None is a new one under `exp/<config name>/`."),
    "save_checkpoints": Key(True, FLAG, "False saves no weights, except when a signal stops the run."),
    "overwrite": Key(False, FLAG, "Replace the run that `save_path` holds."),
    "resume": Key(False, _choice(True, False, "auto"), 'Continue a run. `"auto"` starts afresh where there is none.'),
    "allow_changed_data": Key(False, FLAG, "Resume, or inspect, although the training files have changed."),
    "weight": Key(None, TEXT, "Initial weights or, with `resume=True`, the checkpoint to continue from."),
    "weight_ema": Key(False, FLAG, "Take the averaged weights from `weight`."),
    "allow_pickle": Key(False, FLAG, "Let `weight` unpickle arbitrary objects, which can run code."),
    "device": Key("auto", Kind("a string", lambda value: isinstance(value, str)), "CUDA where present, else the CPU."),
    "parallel": Key({"strategy": "ddp"}, DICT, "How ranks share the model."),
    "checkpoint_activations": Key(
        False,
        Kind("True, False or a list of class names", lambda value: isinstance(value, bool | list | tuple)),
        "Compute each block's activations again in the backward pass, to save memory.",
    ),
    "compile": Key(
        False,
        Kind("True, False or a dict", lambda value: isinstance(value, bool | Mapping)),
        "Use `torch.compile`. A dict holds its arguments.",
    ),
    "enable_amp": Key(False, FLAG, "Mixed precision, by autocast."),
    "amp_dtype": Key(
        "float16",
        _choice("float16", "bfloat16", "auto"),
        'Of mixed precision: `"float16"`, `"bfloat16"` or `"auto"`.',
    ),
    "eval_amp": Key(
        None,
        _choice(True, False, None),
        "Mixed precision in evaluation. None is off for classes and clouds, else as `enable_amp`.",
    ),
    "clip_grad": Key(None, POSITIVE.optional(), "The largest global L2 norm of the gradient."),
    "on_nonfinite": Key(
        "error", _choice("error", "skip"), 'At a NaN or infinite loss or gradient: `"error"` stops, `"skip"` goes on.'
    ),
    "on_out_of_memory": Key(
        "split", _choice("split", "error"), '`"split"` runs the step again in smaller micro-batches. `"error"` stops.'
    ),
    "skip_steps": Key(None, STEPS.optional(), "Steps to pass over, as in `[7, (100, 120)]`."),
    "sync_bn": Key(False, FLAG, "Share batch-norm statistics between ranks. Needs CUDA."),
    "find_unused_parameters": Key(False, FLAG, "Let DDP train a model that leaves parameters unused."),
    "empty_cache": Key(False, FLAG, "Free the CUDA cache after each step."),
    "empty_cache_per_epoch": Key(False, FLAG, "Free the CUDA cache after each round."),
    "detect_anomaly": Key(False, FLAG, "Turn on autograd's anomaly detection."),
    "deterministic": Key(False, FLAG, "Make torch use deterministic algorithms only."),
    "matmul_precision": Key(None, _choice("highest", "high", "medium", None), "torch's float32 matmul precision."),
    "watchdog": Key({}, DICT, "Arguments of the trainer's `OperationWatchdog`."),
    "dist_timeout": Key(1800, POSITIVE, "Seconds that a rank waits for the others before it fails."),
    "use_wandb": Key(False, FLAG, "Log to W&B too."),
    "enable_wandb": Key(False, FLAG, "A synonym of `use_wandb`."),
    "wandb_project": Key("pimm", TEXT, "The W&B project."),
    "wandb_run_name": Key(None, TEXT, "None is the name of the run's folder."),
    "wandb_entity": Key(None, TEXT, "The W&B user or team."),
    "wandb_group": Key(None, TEXT, "The W&B group."),
    "wandb_job_type": Key(None, TEXT, "The W&B job type."),
    "wandb_tags": Key(
        None, Kind("a list", lambda value: isinstance(value, list | tuple | str)).optional(), "The W&B tags."
    ),
    "wandb_run_id": Key(None, TEXT, "None draws one, which a resume reuses."),
    "wandb_key": Key(None, TEXT, "The API key. Written to no file."),
}

# Keys inside the dicts above that pimm itself reads. They are checked if present, and not filled in.
NESTED_KEYS: dict[str, Key] = {
    "data.train": Key(None, DICT, "The training set."),
    "data.val": Key(None, DICT.optional(), "The validation set."),
    "data.test": Key(None, DICT.optional(), "The test set."),
    "data.collate": Key(None, ANY, "Joins a list of samples. None is the dataset's `collate_fn`, or the default."),
    "data.packing": Key(None, DICT.optional(), "Packs samples of varying length."),
    "data.replay": Key(None, DICT.optional(), "Serves each fetched batch several times."),
    "data.max_bad_samples": Key(0, _integer(0), "Failed loads to replace before the run stops."),
    "data.allow_overlap": Key(False, FLAG, "Let validation or test data hold training samples."),
    "data.num_classes": Key(None, COUNT.optional(), "Read by evaluators."),
    "data.ignore_index": Key(-1, ANY, "The label that evaluators leave out."),
    "data.names": Key(None, ANY, "The classes' names."),
    "parallel.strategy": Key("ddp", _choice("ddp", "fsdp2"), '`"ddp"` replicates the model, and `"fsdp2"` shards it.'),
    "parallel.wrap": Key(None, LIST.optional(), "Class names of the modules that FSDP2 gathers one at a time."),
    "parallel.replicate": Key(1, COUNT, "Copies of the model under FSDP2, each sharded over its share of the ranks."),
    "parallel.tensor": Key(1, COUNT, "Neighbouring ranks that take the same batch and split each planned layer."),
    "parallel.context": Key(1, COUNT, "Neighbouring ranks that take the same batch and split its tokens."),
    "parallel.plan": Key(None, DICT.optional(), "The layers that `parallel.tensor` splits. None asks the model."),
    "parallel.init": Key(None, _choice("meta", None), '`"meta"`: no rank holds the whole of a sharded model.'),
    "watchdog.warning_threshold": Key(100, POSITIVE, "Seconds after which an operation counts as stalled."),
    "watchdog.verbose_interval": Key(600, POSITIVE, "Seconds between summaries of the timings."),
    "custom_imports.imports": Key(None, ANY, "A module's name, or several."),
    "custom_imports.allow_failed_imports": Key(False, FLAG, "Warn of a module that is not found, and go on."),
}

REQUIRED = ("model", "data", "optimizer")
# Worked out at set-up from the number of ranks.
PER_RANK = ("batch_size_per_gpu", "batch_size_val_per_gpu", "batch_size_test_per_gpu", "num_worker_per_gpu")
# These say where and how one job runs, not what the run is.
PER_JOB = ("save_path", "resume", "overwrite", "allow_changed_data", "wandb_run_id", "wandb_key", *PER_RANK)


def defaults() -> dict[str, Any]:
    """A fresh copy of every default."""
    return {name: deepcopy(key.default) for name, key in KEYS.items() if name not in REQUIRED}
