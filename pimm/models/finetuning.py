"""What wrappers of pretrained models share: LoRA, freezing, float32 weights, and checkpoints without frozen weights."""

import json
import logging
import re
import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pimm.utils.arguments import argument_problems
from pimm.utils.errors import ConfigError, import_extra

logger = logging.getLogger("pimm")

_SOURCE_KEY = "pretrained_source"
_SOURCE_VERSION = 1
_SOURCE_BYTES = 1024


def add_lora(model: nn.Module, lora: Any, exclude: Sequence[str] = ()) -> Any:
    """`model` as a `PeftModel`. `lora` holds the arguments of peft's `LoraConfig`.

    Modules whose names contain a word of `exclude` get no adapter. Where peft has no default `target_modules` for the
    architecture, all linear layers are taken.
    """
    peft = import_extra("peft", "hf")
    if not isinstance(lora, Mapping):
        raise ConfigError(f"lora={lora!r} must be a dict of LoraConfig's arguments, such as dict(r=8).")
    if problems := argument_problems(peft.LoraConfig, lora):
        raise ConfigError(f"lora: {problems[0]}")
    options = {key: list(value) if isinstance(value, tuple) else value for key, value in lora.items()}
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    if model_type not in peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING:
        options.setdefault("target_modules", "all-linear")
    if exclude:
        options.setdefault("exclude_modules", f".*({'|'.join(map(re.escape, exclude))}).*")
    try:
        return peft.get_peft_model(model, peft.LoraConfig(**options))
    except ValueError as error:
        raise ConfigError(f"lora: {error}") from error


def freeze_parameters(model: nn.Module, words: Sequence[str]) -> None:
    """Freeze each parameter whose name contains one of `words`."""
    named = list(model.named_parameters(remove_duplicate=False))
    for word in words:
        matches = [parameter for name, parameter in named if word in name]
        if not matches:
            parts = dict.fromkeys(".".join(name.split(".")[:-1][:2]) for name, _ in named)
            raise ConfigError(f"freeze: no parameter has {word!r} in its name. The model's parts: {', '.join(parts)}.")
        for parameter in matches:
            parameter.requires_grad_(False)


def train_in_float32(model: nn.Module) -> None:
    """Hold what trains in float32. bfloat16 has 8 bits of precision, and rounds most updates away."""
    for parameter in model.parameters():
        if parameter.requires_grad and parameter.dtype in (torch.bfloat16, torch.float16):
            parameter.data = parameter.data.float()


class FineTunedModel(nn.Module):
    """The base of models that start from pretrained weights.

    After `omit_frozen`, `state_dict` leaves out the weights that can be loaded again, and records their source and
    checksum, which `load_state_dict` checks. A weight that is thawed or loaded is kept from then on.
    """

    def __init__(self) -> None:
        super().__init__()
        self._omitted: dict[str, tuple[nn.Module, str]] = {}  # By owner, since sharding replaces the parameters.
        self._source: dict[str, Any] = {}

    def export(self, folder: Path, adapter: bool = False) -> None:
        """Write what the model's own library opens, for `pimm export`. This may change the model.

        Where the training data has an encoder with `save_pretrained`, that is passed too, as `encoder`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define export.")

    def omit_frozen(self, source: str, loaded: Collection[nn.Parameter]) -> None:
        """Leave out of checkpoints those of the parameters `loaded` from `source` that are frozen now."""
        reloadable, checksum = {id(parameter) for parameter in loaded if not parameter.requires_grad}, 0
        for name, parameter in self.named_parameters(remove_duplicate=False):
            if id(parameter) in reloadable:
                owner, _, key = name.rpartition(".")
                self._omitted[name] = self.get_submodule(owner), key
                data = parameter.detach().to("cpu", copy=True).reshape(-1).view(torch.uint8)  # NumPy pins what it sees.
                checksum = zlib.crc32(data.numpy().data, checksum)
        if self._omitted:
            name = source.encode(errors="replace")[-_SOURCE_BYTES // 4 :].decode(errors="ignore")
            self._source = {"version": _SOURCE_VERSION, "name": name, "crc32": checksum}
            self.register_forward_pre_hook(_keep_thawed)
            self.register_state_dict_post_hook(_omit)
            self.register_load_state_dict_pre_hook(_check_source)
            self.register_load_state_dict_post_hook(_excuse_omitted)


def _keep_thawed(model: FineTunedModel, *_: Any) -> None:
    thawed = [name for name, place in model._omitted.items() if getattr(*place).requires_grad]
    dtypes = [getattr(*model._omitted.pop(name)).dtype for name in thawed]
    if torch.bfloat16 in dtypes:
        logger.warning(f"{thawed[0]} was thawed in bfloat16, which rounds small updates away. Use dtype='float32'.")


def _omit(model: FineTunedModel, state: dict[str, Any], prefix: str, _: Any) -> None:
    _keep_thawed(model)
    for name in model._omitted:
        state.pop(prefix + name, None)
    # As a tensor of one size, the record goes wherever weights can: into safetensors, and into sharded checkpoints.
    record = json.dumps(model._source, ensure_ascii=False).encode().ljust(_SOURCE_BYTES)
    state[prefix + _SOURCE_KEY] = torch.tensor(list(record), dtype=torch.uint8)


def _check_source(model: FineTunedModel, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    if (record := state.pop(prefix + _SOURCE_KEY, None)) is not None:
        saved, own = json.loads(bytes(record.tolist())), model._source
        if saved["version"] > _SOURCE_VERSION:
            raise ConfigError("The checkpoint was written by a later release of pimm. Upgrade pimm.")
        if saved["crc32"] != own["crc32"]:
            raise ConfigError(
                f"The checkpoint leaves out frozen weights that came from {saved['name']!r} (checksum "
                f"{saved['crc32']:08x}), and those of pretrained={own['name']!r} differ ({own['crc32']:08x}). "
                "Give the pretrained model, revision, dtype and freeze that the run began with."
            )
    for name in [name for name in model._omitted if prefix + name in state]:
        del model._omitted[name]


def _excuse_omitted(model: FineTunedModel, keys: Any) -> None:
    names = tuple(f".{name}" for name in model._omitted)
    keys.missing_keys[:] = [key for key in keys.missing_keys if not f".{key}".endswith(names)]
