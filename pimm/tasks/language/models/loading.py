"""Builds a transformers model from a name, a folder or a config, reads its shape, and writes it back."""

import fnmatch
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from torch import nn

from pimm.parallel.building import loads_weight_by_weight
from pimm.tasks.language.models.flops import TransformerShape
from pimm.utils.errors import ConfigError, import_extra

logger = logging.getLogger("pimm")


def load_model(auto_class: str, pretrained: Any, config: Any, **options: Any) -> tuple[Any, list[nn.Parameter]]:
    """The model, and those of its parameters that loading `pretrained` again would give."""
    if isinstance(pretrained, nn.Module):
        if config is not None:
            raise ConfigError("config cannot change a model that is already built. Leave it out.")
        return pretrained, []
    transformers = import_extra("transformers", "hf")
    auto = getattr(transformers, auto_class)
    if pretrained is not None:
        name = os.path.expanduser(pretrained)
        try:
            with _tensor_by_tensor() if loads_weight_by_weight() else nullcontext():
                model, report = auto.from_pretrained(name, output_loading_info=True, **options, **_plain(config or {}))
        except (OSError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise ConfigError(
                f"cannot load pretrained={name!r} with {auto_class}. Give a model on the hub or a folder. {cause}"
            ) from error
        fresh = {*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}
        return model, [parameter for key, parameter in model.named_parameters() if key not in fresh]
    if isinstance(config, Mapping) and "model_type" in config:
        config = transformers.AutoConfig.for_model(**_plain(config))
    if not isinstance(config, transformers.PretrainedConfig):
        raise ConfigError("Give pretrained='name or folder', or config=dict(model_type='llama', ...).")
    return auto.from_config(config, **options), []


@contextmanager
def _tensor_by_tensor() -> Iterator[None]:
    """Left to itself, transformers reads ahead on other threads, and maps each file until it has read them all."""
    from unittest.mock import patch

    from safetensors import safe_open

    def open_unmapped(*args: Any, **options: Any) -> Any:
        return safe_open(*args, **options | ({"backend": "pread"} if "backend" in options else {}))

    with (
        patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"),
        patch("transformers.modeling_utils.safe_open", open_unmapped),
    ):
        yield


def tensor_plan(model: Any, ranks: int) -> dict[str, str]:
    """The language model's own plan for its layers, by their names in it. The embedding and the head stay whole."""
    config, decoder = model.config.get_text_config(), model.get_decoder()
    plan = {key: style for key, style in (config.base_model_tp_plan or {}).items() if "embedding" not in style}
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    if heads % ranks and any("attn" in key and style == "colwise" for key, style in plan.items()):
        raise ConfigError(f"parallel.tensor={ranks} must divide the {heads} key-value heads of {type(model).__name__}.")
    names = [name for name, _ in decoder.named_modules()]
    return {key: style for key, style in plan.items() if fnmatch.filter(names, key)}  # Some are of other variants.


def _plain(config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy in plain dicts, since transformers changes and keeps what it is given."""
    return {key: _plain(value) if isinstance(value, Mapping) else value for key, value in config.items()}


def merged(adapted: Any) -> Any:
    """The transformers model inside a `PeftModel`, with the adapters added to its weights."""
    ends = adapted.get_input_embeddings(), adapted.get_output_embeddings()
    if any(hasattr(end, "base_layer") for end in ends):  # Were the two tied, one's adapter would change the other.
        head = getattr(ends[1], "base_layer", ends[1])
        head.weight = nn.Parameter(head.weight.detach().clone())
    model = adapted.merge_and_unload()
    if getattr(model.get_output_embeddings(), "weight", None) is not model.get_input_embeddings().weight:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model


def save_model(model: Any, folder: Path, encoder: Any) -> None:
    """The model with its tokenizer or processor. Generation is made to stop at the token that ended the answers."""
    if encoder is not None:
        encoder.save_pretrained(folder)
        known, stop = model.generation_config.eos_token_id, encoder.stop_token_id()
        known = [known] if isinstance(known, int) else list(known or ())
        if stop is not None and stop not in known:
            model.generation_config.eos_token_id = [*known, stop]
    else:
        try:
            import_extra("transformers", "hf").AutoProcessor.from_pretrained(model.name_or_path).save_pretrained(folder)
        except (OSError, ValueError):
            logger.warning("No tokenizer is exported: the config has no encoder, and the model brings none.")
    model.save_pretrained(folder)


def transformer_shape(model: Any) -> TransformerShape | None:
    """Of the language model as it trains now. None where the formula does not hold, as for mixtures of experts."""
    config, named = model.config.get_text_config(), dict(model.get_decoder().named_parameters())
    width, heads = getattr(config, "hidden_size", None), getattr(config, "num_attention_heads", None)
    if not width or not heads or any("expert" in name for name in named):
        return None
    head = list((model.get_output_embeddings() or nn.Identity()).parameters())
    ends = {id(parameter) for parameter in (*head, *model.get_input_embeddings().parameters())}
    layers = [parameter for parameter in named.values() if id(parameter) not in ends]
    widths = (getattr(config, name, None) for name in ("intermediate_size", "n_inner", "ffn_dim"))
    return TransformerShape(
        layers=config.num_hidden_layers,
        width=width,
        heads=heads,
        kv_heads=getattr(config, "num_key_value_heads", None) or heads,
        head_size=getattr(config, "head_dim", None) or width // heads,
        mlp_width=next((size for size in widths if size), 4 * width),
        gated_mlp=any("gate" in name for name in named),
        vocab_size=config.vocab_size,
        trained_layers=_trained_share(layers),
        trained_head=_trained_share(head),
    )


def _trained_share(parameters: list[nn.Parameter]) -> float:
    trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    return trained / max(sum(parameter.numel() for parameter in parameters), 1)
