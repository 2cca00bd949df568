"""Makes a loaded model ready to train: more tokens, fewer bits, an adapter and frozen parts."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from pimm.models.lora import Adapter, PeftModel, add_lora, load_adapter_weights
from pimm.models.quantization import quantize_linear_layers
from pimm.tasks.language.models.vocabulary import embedding_rows, with_trainable_tokens
from pimm.utils.errors import ConfigError

#: What may differ from an adapter's own config when its training goes on.
_CHANGEABLE = ("lora_dropout", "task_type")
_NOT_SETTINGS = ("peft_type", "peft_version", "auto_mapping", "base_model_name_or_path", "revision", "runtime_config")


def continued_settings(adapter: Adapter, lora: Mapping[str, Any]) -> dict[str, Any]:
    """The adapter's own LoRA settings. Those in `lora` must agree with them, unless they may be changed."""
    names = [field.name for field in dataclasses.fields(adapter.config) if field.name not in _NOT_SETTINGS]
    settings = {name: getattr(adapter.config, name) for name in names} | {"inference_mode": False}
    for name, value in lora.items():
        if name in _CHANGEABLE:
            settings[name] = value
        elif value != "all-linear" and _comparable(value) != _comparable(settings[name]):
            raise ConfigError(
                f"lora sets {name}={value!r}, but pretrained is an adapter with {name}={settings[name]!r}. Set "
                "lora=dict() to go on with that adapter, or give its merged export as pretrained to start a new one."
            )
    return settings


def _comparable(value: object) -> object:
    return set(value) if isinstance(value, list | tuple) else value


def adapter_rows(model: Any, adapter: Adapter) -> int:
    """The rows that the embeddings had when `adapter` was trained."""
    saved = [len(weight) for key, weight in adapter.weights.items() if _is_whole_embedding(model, key)]
    return max([embedding_rows(model), *saved])


def holds_embeddings(model: Any, adapter: Adapter) -> bool:
    return any(_is_whole_embedding(model, key) for key in adapter.weights)


def _is_whole_embedding(model: Any, key: str) -> bool:
    embedding = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embedding)
    return key.endswith((f"{name}.weight", f"{name}.base_layer.weight", f"{name}.token_adapter.base_layer.weight"))


def quantize_base(model: Any, quantize: str, lora: Mapping[str, Any]) -> None:
    """The head stays in full precision, as does what trains whole and what the architecture says is sensitive."""
    head = model.get_output_embeddings()
    keep = [name for name, module in model.named_modules() if module is head]
    keep += [*(lora.get("modules_to_save") or ()), *(model._keep_in_fp32_modules or ())]
    quantize_linear_layers(model, quantize, keep)


def adapt(
    model: nn.Module, lora: Mapping[str, Any], adapter: Adapter | None, new_tokens: list[int], frozen: Sequence[str]
) -> PeftModel:
    """`model` with a new adapter, or with `adapter` to go on from. The rows of `new_tokens` train too."""
    if adapter is None:
        return add_lora(model, with_trainable_tokens(lora, model, new_tokens), exclude=frozen)
    if _trained_tokens(with_trainable_tokens(lora, model, new_tokens)) != _trained_tokens(lora):
        raise ConfigError(
            f"The tokens {new_tokens[:5]} are new to the model, and the adapter that pretrained names does not train "
            "them. Give its merged export as pretrained, to start a new adapter."
        )
    adapted = add_lora(model, lora)
    load_adapter_weights(adapted, adapter.weights)
    return adapted


def _trained_tokens(lora: Mapping[str, Any]) -> set[int]:
    indices = lora.get("trainable_token_indices") or ()
    if isinstance(indices, Mapping):
        return {token for tokens in indices.values() for token in tokens}
    return set(indices)
