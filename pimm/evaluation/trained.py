"""A trained model with all that its run remembers: a run's folder, a checkpoint in one, or an export."""

import json
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from pimm.checkpoint.weights import find_checkpoint, load_weights, read_weights
from pimm.config import Config
from pimm.config.load import Options, load_run_config, load_stored_text
from pimm.config.run_record import is_run, read_record, records_in, run_of
from pimm.evaluation.choice import EXPORT_FILE, ChosenWeights, choose_weights, is_export, record_of
from pimm.models.builder import build_run_model
from pimm.parallel.parallel import enter_device, pick_device
from pimm.parallel.precision import settle_for_model
from pimm.utils.errors import ConfigError
from pimm.utils.fs import AnyPath, PathLike, as_path
from pimm.utils.records import Records, recording
from pimm.utils.seeding import derive_seed, preserved_rng, seed_all

EXPORT_VERSION = 1


@dataclass
class TrainedModel:
    """It holds no weights until `build_model`."""

    cfg: Config
    records: Records
    weights: ChosenWeights

    @classmethod
    def open(
        cls,
        path: PathLike,
        options: Options = None,
        weights: str | None = None,
        ema: bool | None = None,
        trust_code: bool = False,
    ) -> "TrainedModel":
        """`options` override the stored config. `weights` ("best" or "last") and `ema` overrule the run's result."""
        source = as_path(path)
        chosen = choose_weights(source, weights, ema)
        if is_export(source):
            content = _read_export(source)
            cfg = load_stored_text(content["config"], source / EXPORT_FILE, {}, options, trust_code)
            records = content["records"]
        else:
            run = run_of(chosen.checkpoint)
            if run is None:
                raise ConfigError(f"{source} is not a run's folder, a checkpoint in one, or a folder from pimm export.")
            cfg = load_run_config(run, options, trust_code)
            records = records_in(record_of(chosen.checkpoint))
        _fit_to_this_machine(cfg)
        return cls(cfg, records, chosen)

    @property
    def checkpoint(self) -> AnyPath:
        return self.weights.checkpoint

    @property
    def is_ema(self) -> bool:
        return self.weights.is_ema

    @property
    def device(self) -> torch.device:
        return pick_device(self.cfg)

    def build_untrained(self) -> nn.Module:
        """The model as its run built it, on the host."""
        with recording(self.records), preserved_rng():
            seed_all(derive_seed(self.cfg.seed, "model"))
            return build_run_model(self.cfg)

    def read_weights(self) -> dict[str, Any]:
        return read_weights(self.checkpoint, self.is_ema, self.cfg.allow_pickle)

    def build_model(self) -> nn.Module:
        """The model with its weights, on the device and in eval mode."""
        model = self.build_untrained()
        load_weights(model, self.read_weights(), strict=True)
        settle_for_model(self.cfg, model)
        return model.to(self.device).eval()

    def autocast(self) -> AbstractContextManager[Any]:
        """Mixed precision, if the config's `eval_amp` asks for it."""
        return torch.autocast(self.device.type, getattr(torch, self.cfg.amp_dtype), bool(self.cfg.eval_amp))


def records_of(path: PathLike) -> Records:
    """What the run behind a folder, a checkpoint or an export has recorded. Nothing for any other weights."""
    source = as_path(path)
    if is_export(source):
        return _read_export(source)["records"]
    record = read_record(source) if is_run(source) else {}
    return records_in(record or record_of(find_checkpoint(source)))


def _read_export(folder: AnyPath) -> dict[str, Any]:
    file = folder / EXPORT_FILE
    try:
        content = json.loads(file.read_bytes())
        version = content["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise ConfigError(f"{file} is damaged: {error!r}. Export the run again.") from None
    if version > EXPORT_VERSION:
        raise ConfigError(f"{file} has format_version {version}, which needs a later pimm. Upgrade it.")
    return content


def _fit_to_this_machine(cfg: Config) -> None:
    """The run may have trained on other devices, and on other numbers of them."""
    if "device" not in cfg._cli_options and cfg.device != "cpu":
        cfg.device = "auto"
    cfg.seed = cfg.seed or 0
    cfg.batch_size_test_per_gpu = cfg.batch_size_test or 1
    enter_device(cfg)
