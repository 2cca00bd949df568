"""Trains a Hugging Face causal language model on padded or packed batches."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pimm.models.builder import MODELS
from pimm.models.sequence.flops import TransformerShape
from pimm.models.sequence.isolation import isolate_samples, packed_arguments
from pimm.models.sequence.tokens import expand_media, language_model_outputs
from pimm.utils.errors import ConfigError, import_extra

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


@MODELS.register_module()
class HuggingFaceCausalLM(nn.Module):
    """Wraps `pretrained` (a hub name, a folder or a model object), or a new model made from `config`.

    `config` is `dict(model_type="llama", ...)`; beside a name it holds changes to that model's config. With `packed`,
    the model is refused unless it can be shown to keep the samples of a pack apart. It stays usable as `.model`, for
    `generate` and `save_pretrained`.
    """

    def __init__(
        self,
        pretrained: Any = None,
        config: Any = None,
        packed: bool = True,
        dtype: str = "float32",
        gradient_checkpointing: bool = False,
        trust_remote_code: bool = False,
    ) -> None:
        super().__init__()
        if dtype not in _DTYPES:
            raise ConfigError(f"dtype={dtype!r} must be 'float32' or 'bfloat16'.")
        self.model = _load(pretrained, config, dtype=_DTYPES[dtype], trust_remote_code=trust_remote_code)
        if getattr(self.model.config, "output_router_logits", False):
            raise ConfigError("The router's loss is not a mean over tokens. Set config.output_router_logits=False.")
        self.packed = packed
        if packed:
            isolate_samples(self.model)
        if gradient_checkpointing:
            # transformers 5 renamed it, and warns of the old name.
            enable = getattr(self.model, "activation_checkpointing_enable", self.model.gradient_checkpointing_enable)
            enable()
        self.transformer_shape = _shape(self.model)
        self.train()

    def forward(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        if batch.get("media") is not None and len(batch["media"]):
            raise ConfigError("HuggingFaceCausalLM reads text only, but a sample has an image.")
        expanded, params = expand_media(batch, 1), batch.get("packed_seq_params")
        longest = expanded.tokens.shape[1] if params is None else max(params.seqlens)
        if longest > (limit := getattr(self.model.config, "n_positions", longest)):
            raise ConfigError(
                f"A sample has {longest} tokens, but the model has {limit} positions. "
                f"Set data.packing=dict(capacity={limit}, overflow='truncate')."
            )
        if params is None:
            arguments = {"attention_mask": batch.get("attention_mask")}
        elif self.packed:
            arguments = packed_arguments(
                params, expanded.positions.clamp(max=longest - 1)
            )  # Padding may reach further.
        else:
            raise ConfigError("The batch is packed, but the model has packed=False. Change that, or drop data.packing.")
        logits = self.model(input_ids=expanded.tokens, use_cache=False, **arguments).logits
        return language_model_outputs(logits, expanded, self.training)


def _load(pretrained: Any, config: Any, **options: Any) -> Any:
    if isinstance(pretrained, nn.Module):
        if config is not None:
            raise ConfigError("config cannot change a model that is already built. Leave it out.")
        return pretrained
    transformers = import_extra("transformers", "hf")
    if pretrained is not None:
        name = os.path.expanduser(pretrained)
        try:
            return transformers.AutoModelForCausalLM.from_pretrained(name, **options, **dict(config or {}))
        except OSError as error:
            raise ConfigError(
                f"cannot load pretrained={name!r}. Give a model on the hub or a folder. {error}"
            ) from error
    if isinstance(config, Mapping) and "model_type" in config:
        config = transformers.AutoConfig.for_model(**config)
    if not isinstance(config, transformers.PretrainedConfig):
        raise ConfigError("Give pretrained='name or folder', or config=dict(model_type='llama', ...).")
    return transformers.AutoModelForCausalLM.from_config(config, **options)


def _shape(model: Any) -> TransformerShape | None:
    """None for architectures that the formula does not describe, such as mixtures of experts."""
    config, names = model.config, [name for name, _ in model.named_parameters()]
    width, heads = getattr(config, "hidden_size", None), getattr(config, "num_attention_heads", None)
    if not width or not heads or any("expert" in name for name in names):
        return None
    widths = (getattr(config, name, None) for name in ("intermediate_size", "n_inner", "ffn_dim"))
    return TransformerShape(
        layers=config.num_hidden_layers,
        width=width,
        heads=heads,
        kv_heads=getattr(config, "num_key_value_heads", None) or heads,
        head_size=getattr(config, "head_dim", None) or width // heads,
        mlp_width=next((size for size in widths if size), 4 * width),
        gated_mlp=any("gate" in name for name in names),
    )
