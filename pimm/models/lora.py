"""LoRA through peft: adding it with checked settings, and taking it out in a form that fits the original base."""

import copy
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pimm.models.quantization import is_quantized
from pimm.utils.arguments import argument_problems
from pimm.utils.errors import ConfigError, import_extra, suggest

#: peft's `PeftModel`. peft is an extra, and is imported only on use.
PeftModel = Any

_FACTORS_A = ("lora_A.weight", "lora_embedding_A")
_FACTORS_B = ("lora_B.weight", "lora_embedding_B")
_NAME_LISTS = ("target_modules", "modules_to_save", "exclude_modules")
_INITS_THAT_NEED_PREPARING = ("eva", "corda", "astra", "lora_ga", "loftq")
_UNMERGEABLE_OPTIONS = ("alora_invocation_tokens", "arrow_config", "layer_replication", "megatron_config")


class Adapter(NamedTuple):
    """peft's `LoraConfig`, and the weights under the names that its files use."""

    config: Any
    weights: dict[str, Tensor]


class _InitialAdapter(nn.Module):
    """What PiSSA or OLoRA took out of the base. An export needs it, so it is among the buffers."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.keys = [key for key in weights if key.endswith((*_FACTORS_A, *_FACTORS_B))]
        for number, key in enumerate(self.keys):
            self.register_buffer(str(number), weights[key].detach().clone())

    def weights(self) -> dict[str, Tensor]:
        return dict(zip(self.keys, self.buffers(), strict=True))


def add_lora(model: nn.Module, lora: Mapping[str, Any], exclude: Sequence[str] = ()) -> PeftModel:
    """`model` as a `PeftModel`. `lora` holds the arguments of peft's `LoraConfig`.

    Modules whose names contain a word of `exclude` get no adapter. Where peft has no default `target_modules` for the
    architecture, all linear layers are taken. A listed module that the model lacks is refused.
    """
    peft = import_extra("peft", "hf")
    check_lora(lora)
    options = {key: list(value) if isinstance(value, tuple) else value for key, value in lora.items()}
    _check_module_names(model, options)
    model_type = getattr(getattr(model, "config", None), "model_type", None)
    if model_type not in peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING:
        options.setdefault("target_modules", "all-linear")
    if exclude:
        options["exclude_modules"] = _exclusion(exclude, options.get("exclude_modules"))
    if _changes_base(options.get("init_lora_weights")) and is_quantized(model):
        raise ConfigError(f"lora: init_lora_weights={lora['init_lora_weights']!r} cannot change quantized weights.")
    try:
        adapted = peft.get_peft_model(model, peft.LoraConfig(**options))
    except (ValueError, TypeError) as error:
        raise ConfigError(f"lora: {error}") from error
    if _changes_base(options.get("init_lora_weights")):
        adapted.initial_adapter = _InitialAdapter(_adapter_weights(adapted))
    return adapted


def check_lora(lora: object) -> None:
    """Refuse settings that are unknown, or whose result could not be exported."""
    if not isinstance(lora, Mapping):
        raise ConfigError(f"lora={lora!r} must be a dict of LoraConfig's arguments, such as dict(r=8).")
    if problems := argument_problems(import_extra("peft", "hf").LoraConfig, lora):
        raise ConfigError(f"lora: {problems[0]}")
    if lora.get("init_lora_weights") in _INITS_THAT_NEED_PREPARING:
        raise ConfigError(
            f"lora: init_lora_weights={lora['init_lora_weights']!r} needs a step of its own before training. "
            "Take True, 'gaussian', 'pissa' or 'olora', or prepare the adapter with peft and give it as pretrained."
        )
    for name in _UNMERGEABLE_OPTIONS:
        if lora.get(name):
            raise ConfigError(f"lora: {name} gives an adapter that cannot be merged into its base. Leave it out.")


def _check_module_names(model: nn.Module, options: Mapping[str, Any]) -> None:
    """peft is content if any one name of a list matches."""
    modules = [name for name, _ in model.named_modules(remove_duplicate=False)]
    for key in _NAME_LISTS:
        if not isinstance(options.get(key), list | set):
            continue
        for wanted in options[key]:
            if not any(f".{module}".endswith(f".{wanted}") for module in modules):
                hint = suggest(wanted, {module.rpartition(".")[2] for module in modules})
                raise ConfigError(f"lora: {key} has {wanted!r}, which is no module of {type(model).__name__}.{hint}")


def _exclusion(words: Sequence[str], given: str | Sequence[str] | None) -> str:
    """One pattern for the modules that contain a word, and for those that the user excludes."""
    patterns = [f".*{re.escape(word)}.*" for word in words]
    if isinstance(given, str):
        patterns.append(given)
    elif given:
        patterns += [rf"(.*\.)?{re.escape(name)}" for name in given]
    return "|".join(f"(?:{pattern})" for pattern in patterns)


def _changes_base(init: object) -> bool:
    """Whether this initialisation takes the adapter's first value out of the base's weights."""
    return isinstance(init, str) and init.lower().startswith(("pissa", "olora"))


def changed_base_weights(model: nn.Module) -> list[nn.Parameter]:
    """The base weights within `model` that PiSSA or OLoRA has changed."""
    adapted = [module for module in model.modules() if "initial_adapter" in dict(module.named_children())]
    named = [pair for module in adapted for pair in module.named_parameters()]
    return [parameter for name, parameter in named if name.endswith(".base_layer.weight")]


def _adapter_weights(adapted: PeftModel, with_embeddings: bool = False) -> dict[str, Tensor]:
    peft = import_extra("peft", "hf")
    weights = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    if with_embeddings:  # peft also adds the trainable rows of a tied head, which it then cannot load.
        with_whole_ends = peft.get_peft_model_state_dict(adapted, save_embedding_layers=True)
        weights |= {key: value for key, value in with_whole_ends.items() if key.endswith((".weight", ".bias"))}
    return weights


def portable_adapter(adapted: PeftModel, with_embeddings: bool = False) -> Adapter:
    """The adapter as plain LoRA on the original base, for an export.

    PiSSA and OLoRA train s·B·A on top of W - s·B0·A0. On W itself that is an adapter of twice the rank, with the
    factors [B, -B0] and [A; A0].
    """
    config = copy.deepcopy(adapted.peft_config["default"])
    config.inference_mode = True
    weights = {key: value.detach().cpu() for key, value in _adapter_weights(adapted, with_embeddings).items()}
    if not _changes_base(config.init_lora_weights):
        return Adapter(config, weights)
    for key, initial in adapted.initial_adapter.weights().items():
        if key.endswith(_FACTORS_A):
            weights[key] = torch.cat([weights[key], initial.to(weights[key])], dim=0)
        else:
            weights[key] = torch.cat([weights[key], -initial.to(weights[key])], dim=1)
    growth = math.sqrt(2) if config.use_rslora else 2  # Keeps the scale s.
    config.init_lora_weights = True
    config.r *= 2
    config.lora_alpha *= growth
    config.rank_pattern = {name: 2 * rank for name, rank in config.rank_pattern.items()}
    config.alpha_pattern = {name: growth * alpha for name, alpha in config.alpha_pattern.items()}
    return Adapter(config, weights)


def load_adapter_weights(adapted: PeftModel, weights: Mapping[str, Tensor], name: str = "default") -> None:
    """Put `weights` into the adapter called `name`. Each must find its place."""
    try:
        result = import_extra("peft", "hf").set_peft_model_state_dict(adapted, dict(weights), adapter_name=name)
    except (RuntimeError, KeyError) as error:
        raise ConfigError(f"The adapter does not fit its base model: {error}") from error
    if result.unexpected_keys:
        raise ConfigError(f"The adapter does not fit its base model, which has no {result.unexpected_keys[0]}.")


def with_adapter(base: nn.Module, adapter: Adapter) -> PeftModel:
    """`base` with `adapter` on it. So an adapter that trained on quantized weights is merged into the full ones."""
    adapted = import_extra("peft", "hf").get_peft_model(base, copy.deepcopy(adapter.config))
    load_adapter_weights(adapted, adapter.weights)
    return adapted
