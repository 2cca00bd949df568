"""Writes a LoRA adapter in the form that diffusers loads, and in the form that ComfyUI loads."""

import logging
from pathlib import Path

import torch
from safetensors.torch import save_file

from pimm.models.lora import Adapter, PeftModel, portable_adapter
from pimm.tasks.diffusion.models.families.base import PipelineFamily
from pimm.utils.errors import ConfigError, import_extra, some

logger = logging.getLogger("pimm")

COMFY_FILE = "comfyui.safetensors"
_PEFT_PREFIX = "base_model.model."
_COMFY_FACTORS = {"A.weight": "lora_down.weight", "B.weight": "lora_up.weight"}


def save_adapter(network: PeftModel, family: PipelineFamily, folder: Path) -> None:
    """For `load_lora_weights` and ComfyUI or, where diffusers cannot add LoRA to the network, for peft."""
    adapter = portable_adapter(network)
    if not hasattr(network.get_base_model(), "load_lora_adapter"):
        adapter.config.save_pretrained(folder)
        save_file(adapter.weights, folder / "adapter_model.safetensors", metadata={"format": "pt"})
        return
    _check_loadable(adapter)
    _save_for_diffusers(adapter, folder, prefix=type(family).network)
    try:
        save_for_comfy(network, family, folder / COMFY_FILE)
    except ConfigError as error:
        logger.warning(f"{COMFY_FILE} is not written. {error}")


def _check_loadable(adapter: Adapter) -> None:
    """Refuse the settings under which more than the factors differ from the pretrained network."""
    for name, is_set in (("modules_to_save", adapter.config.modules_to_save), ("bias", adapter.config.bias != "none")):
        if is_set:
            raise ConfigError(
                f"lora.{name}={getattr(adapter.config, name)!r} trains weights outside the adapter, which "
                "load_lora_weights cannot load. Leave out --adapter, to export the whole pipeline."
            )


def _save_for_diffusers(adapter: Adapter, folder: Path, prefix: str) -> None:
    import_extra("diffusers.loaders.lora_base", "diffusion").LoraBaseMixin.write_lora_layers(
        {f"{prefix}.{key.removeprefix(_PEFT_PREFIX)}": value for key, value in adapter.weights.items()},
        save_directory=folder,
        is_main_process=True,
        weight_name=None,
        save_function=None,
        safe_serialization=True,
        lora_adapter_metadata={f"{prefix}.{key}": value for key, value in adapter.config.to_dict().items()},
    )


def save_for_comfy(network: PeftModel, family: PipelineFamily, path: Path) -> None:
    """ComfyUI adds alpha / rank · up · down to each weight. It skips the names that it does not know, so we refuse."""
    adapter = portable_adapter(network)
    _check_loadable(adapter)
    tensors = {}
    unknown = []
    for key, weight in adapter.weights.items():
        layer, _, factor = key.removeprefix(_PEFT_PREFIX).partition(".lora_")
        name = family.comfy_name(layer)
        if name is None or factor not in _COMFY_FACTORS:
            unknown.append(key.removeprefix(_PEFT_PREFIX))
            continue
        tensors[f"{name}.{_COMFY_FACTORS[factor]}"] = weight.contiguous()
        if factor == "A.weight":
            scale = network.get_base_model().get_submodule(layer).scaling[network.active_adapter]
            tensors[f"{name}.alpha"] = torch.tensor(float(scale * len(weight)))
    if unknown:
        raise ConfigError(f"pimm knows no form in which ComfyUI reads {some(unknown)}.")
    save_file(tensors, path, metadata={"format": "pt"})
