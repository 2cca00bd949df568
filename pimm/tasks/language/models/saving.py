"""Writes a trained model or its adapter as a folder that transformers and peft open."""

import copy
import warnings
from pathlib import Path
from typing import Any

from torch import nn

from pimm.models.lora import Adapter, PeftModel
from pimm.tasks.language.encoders.pretrained import from_pretrained
from pimm.tasks.language.encoders.task_encoder import MultiModalTaskEncoder
from pimm.tasks.language.hub import find_file, pinned_revision
from pimm.utils.errors import import_extra

#: These decide which of the other settings are valid.
_GENERATION_MODES = ("do_sample", "num_beams")


def merged(adapted: PeftModel) -> Any:
    """The transformers model inside a `PeftModel`, with the adapter added to its weights."""
    embedding = adapted.get_input_embeddings()
    head = adapted.get_output_embeddings()
    was_tied = adapted.config.get_text_config().tie_word_embeddings
    if head is not None and not (isinstance(embedding, nn.Embedding) and isinstance(head, nn.Linear)):
        # Were the two tied, the adapter of one would change the other.
        for layer in head.modules():
            if isinstance(layer, nn.Linear) and layer.out_features == adapted.config.get_text_config().vocab_size:
                layer.weight = nn.Parameter(layer.weight.detach().clone())
    with warnings.catch_warnings():  # Whether they stay tied is settled below.
        warnings.filterwarnings("ignore", "Input and output embeddings are no longer tied")
        model = adapted.merge_and_unload()
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    is_tied = was_tied and head is not None and head.weight.equal(embedding.weight)
    if is_tied:
        head.weight = embedding.weight
    model.config.tie_word_embeddings = is_tied
    model.config.get_text_config().tie_word_embeddings = is_tied
    return model


def save_adapter(adapter: Adapter, folder: Path) -> None:
    from safetensors.torch import save_file

    adapter.config.save_pretrained(folder)
    weights = {key: value.contiguous().clone() for key, value in adapter.weights.items()}  # Tied ones are apart now.
    save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})


def save_tokenizer(folder: Path, encoder: MultiModalTaskEncoder | None, base_name: str | None) -> None:
    """The encoder's tokenizer or processor, or else the one that came with the base, if there is one."""
    if encoder is not None:
        encoder.save_pretrained(folder)
    elif base_name is not None and find_file(base_name, "tokenizer_config.json", pinned_revision(base_name)):
        from_pretrained("AutoProcessor", base_name, {}).save_pretrained(folder)


def generation_config(base: Any, encoder: MultiModalTaskEncoder | None) -> Any:
    """The `base` config, made to stop where the answers did in training, and fit to be saved."""
    config = _without_idle_settings(base)
    if encoder is None:
        return config
    stop_ids, stop_strings = encoder.stops()
    known = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    config.eos_token_id = [token for token in dict.fromkeys([*known, *stop_ids]) if token is not None] or None
    config.stop_strings = stop_strings or config.stop_strings
    if config.pad_token_id is None:
        config.pad_token_id = encoder.pad_token_id
    return config


def _without_idle_settings(base: Any) -> Any:
    """transformers loads a config with, say, a temperature but no sampling, and then refuses to save it."""
    config = import_extra("transformers", "hf").GenerationConfig()
    settings = base.to_diff_dict()
    settings.pop("_from_model_config", None)  # With it, transformers would prefer the stops in config.json.
    for name in sorted(settings, key=lambda name: name not in _GENERATION_MODES):
        trial = copy.copy(config)
        setattr(trial, name, getattr(base, name))
        try:
            trial.validate(strict=True)
        except ValueError:
            continue
        config = trial
    return config
