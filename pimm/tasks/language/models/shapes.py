"""Reads from a transformers model what FLOP counts and tensor parallelism need to know."""

import fnmatch
from typing import Any

from torch import nn

from pimm.tasks.language.models.flops import TransformerShape
from pimm.utils.errors import ConfigError


def tensor_plan(model: Any, ranks: int) -> dict[str, str]:
    """The language model's own plan for its layers, by their names in it. The embedding and the head stay whole."""
    config = model.config.get_text_config()
    plan = {key: style for key, style in (config.base_model_tp_plan or {}).items() if "embedding" not in style}
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    if heads % ranks and any("attn" in key and style == "colwise" for key, style in plan.items()):
        raise ConfigError(f"parallel.tensor={ranks} must divide the {heads} key-value heads of {type(model).__name__}.")
    names = [name for name, _ in model.get_decoder().named_modules()]
    return {key: style for key, style in plan.items() if fnmatch.filter(names, key)}  # Some are of other variants.


def transformer_shape(model: Any) -> TransformerShape | None:
    """The shape of the language model as it trains now. None where the formula does not hold, as with experts."""
    config = model.config.get_text_config()
    named = dict(model.get_decoder().named_parameters())
    width = getattr(config, "hidden_size", None)
    heads = getattr(config, "num_attention_heads", None)
    if not width or not heads or any("expert" in name for name in named):
        return None
    head = list((model.get_output_embeddings() or nn.Identity()).parameters())
    ends = {id(parameter) for parameter in (*head, *model.get_input_embeddings().parameters())}
    layers = [parameter for parameter in named.values() if id(parameter) not in ends]
    mlp_widths = (getattr(config, name, None) for name in ("intermediate_size", "n_inner", "ffn_dim"))
    return TransformerShape(
        layers=config.num_hidden_layers,
        width=width,
        heads=heads,
        kv_heads=getattr(config, "num_key_value_heads", None) or heads,
        head_size=getattr(config, "head_dim", None) or width // heads,
        mlp_width=next(filter(None, mlp_widths), 4 * width),
        gated_mlp=any("gate" in name for name in named),
        vocab_size=config.vocab_size,
        trained_layers=_trained_share(layers),
        trained_head=_trained_share(head),
    )


def _trained_share(parameters: list[nn.Parameter]) -> float:
    trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    return trained / max(sum(parameter.numel() for parameter in parameters), 1)
