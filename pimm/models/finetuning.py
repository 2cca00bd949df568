"""What wrappers of pretrained models share: LoRA, freezing, float32 weights, and checkpoints without frozen weights."""

import json
import zlib
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pimm.models.lora import add_lora, changed_base_weights
from pimm.models.quantization import QuantizedLinear, checksum_of
from pimm.utils.errors import ConfigError

__all__ = ["FineTunedModel", "add_lora", "freeze_parameters", "train_in_float32"]

_SOURCE_KEY = "pretrained_source"
_SOURCE_VERSION = 1
_SOURCE_BYTES = 1024
_HALF_PRECISION = (torch.bfloat16, torch.float16)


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
        if parameter.requires_grad and parameter.dtype in _HALF_PRECISION:
            parameter.data = parameter.data.float()


class FineTunedModel(nn.Module):
    """The base of models that start from pretrained weights.

    After `omit_frozen`, `state_dict` leaves out the weights that can be loaded again, and records their source and
    checksum, which `load_state_dict` checks. A weight that is thawed or loaded is kept from then on.
    """

    #: Whether a weight that trains must be in float32.
    float32_weights = True

    def __init__(self) -> None:
        super().__init__()
        self._omitted: dict[str, tuple[nn.Module, str]] = {}  # By owner, since sharding replaces the parameters.
        self._source: dict[str, Any] = {}
        self._changed_by_lora: list[str] = []
        self._checksum_with_changed: int | None = None

    def export(self, folder: Path, adapter: bool = False) -> None:
        """Write what the model's own library opens, for `pimm export`. This may change the model.

        Where the training data has an encoder with `save_pretrained`, that is passed too, as `encoder`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define export.")

    def omit_frozen(self, source: str, loaded: Collection[nn.Parameter]) -> None:
        """Leave out of checkpoints those of the parameters `loaded` from `source` that are frozen now.

        Weights that PiSSA or OLoRA has changed are kept, since another machine would not compute the same bits.
        """
        frozen = {id(parameter) for parameter in loaded if not parameter.requires_grad}
        # peft may have replaced the parameter of a quantized layer.
        frozen |= {id(module.weight) for module in self.modules() if isinstance(module, QuantizedLinear)}
        changed = {id(parameter) for parameter in changed_base_weights(self)}
        named = dict(self.named_parameters(remove_duplicate=False))
        frozen_names = [name for name, parameter in named.items() if id(parameter) in frozen]
        if not frozen_names:
            return
        for name in frozen_names:
            if id(named[name]) in changed:
                self._changed_by_lora.append(name)
            else:
                self._omitted[name] = self._place_of(name)
        if self._changed_by_lora:
            self._checksum_with_changed = self._checksum(frozen_names)
        self._record_source(source, self._checksum(self._omitted))

    def _record_source(self, source: str, checksum: int) -> None:
        """From now on state dicts name `source`, and one with another `checksum` is refused."""
        short_name = source.encode(errors="replace")[-_SOURCE_BYTES // 4 :].decode(errors="ignore")
        if not self._source:
            self.register_forward_pre_hook(_keep_thawed)
            self.register_state_dict_post_hook(_omit)
            self.register_load_state_dict_pre_hook(_check_source)
            self.register_load_state_dict_post_hook(_excuse_omitted)
        self._source = {"version": _SOURCE_VERSION, "name": short_name, "crc32": checksum}

    def _place_of(self, name: str) -> tuple[nn.Module, str]:
        owner, _, key = name.rpartition(".")
        return self.get_submodule(owner), key

    def _checksum(self, names: Iterable[str]) -> int:
        checksum = 0
        for owner, key in map(self._place_of, names):
            if isinstance(owner, QuantizedLinear) and key == "weight":
                checksum = zlib.crc32(owner.source_checksum, checksum)
            else:
                checksum = checksum_of(getattr(owner, key), checksum)
        return checksum


def _keep_thawed(model: FineTunedModel, *_: Any) -> None:
    for name, (owner, key) in list(model._omitted.items()):
        parameter = getattr(owner, key)
        if not parameter.requires_grad:
            continue
        if parameter.dtype in _HALF_PRECISION and model.float32_weights:
            raise ConfigError(
                f"{name} was thawed in {parameter.dtype}, which rounds small updates away. Set dtype='float32'."
            )
        del model._omitted[name]


def _omit(model: FineTunedModel, state: dict[str, Any], prefix: str, _: Any) -> None:
    _keep_thawed(model)
    for name in model._omitted:
        state.pop(prefix + name, None)
    # As a tensor of one size, the record goes wherever weights can: into safetensors, and into sharded checkpoints.
    record = json.dumps(model._source, ensure_ascii=False).encode().ljust(_SOURCE_BYTES)
    state[prefix + _SOURCE_KEY] = torch.tensor(list(record), dtype=torch.uint8)


def _check_source(model: FineTunedModel, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    if (record := state.pop(prefix + _SOURCE_KEY, None)) is not None:
        saved = json.loads(bytes(record.tolist()))
        if saved["version"] > _SOURCE_VERSION:
            raise ConfigError("The checkpoint was written by a later release of pimm. Upgrade pimm.")
        if saved["crc32"] == model._checksum_with_changed:  # Earlier releases left those out too.
            for name in model._changed_by_lora:
                state.setdefault(prefix + name, model.get_parameter(name).detach())
            for name, buffer in model.named_buffers():
                if ".initial_adapter." in name:
                    state.setdefault(prefix + name, buffer)
        elif saved["crc32"] != model._source["crc32"]:
            raise ConfigError(
                f"The checkpoint builds on frozen weights that came from {saved['name']!r} (checksum "
                f"{saved['crc32']:08x}), and those of pretrained={model._source['name']!r} differ "
                f"({model._source['crc32']:08x}). "
                "Give the pretrained model, revision, dtype, quantize and freeze that the run began with."
            )
    for name in [name for name in model._omitted if prefix + name in state]:
        del model._omitted[name]


def _excuse_omitted(model: FineTunedModel, keys: Any) -> None:
    names = tuple(f".{name}" for name in model._omitted)
    keys.missing_keys[:] = [key for key in keys.missing_keys if not f".{key}".endswith(names)]
