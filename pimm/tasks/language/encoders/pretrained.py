"""Loads Hugging Face tokenizers and processors as they were when the run began."""

import json
import zlib
from typing import Any

from pimm.config.config import plain
from pimm.tasks.language.hub import find_file, pinned_revision, source_name
from pimm.utils.errors import ConfigError, import_extra
from pimm.utils.records import remember

_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token")


def from_pretrained(auto_class: str, name: str, options: dict[str, Any]) -> Any:
    """What transformers' `auto_class` loads, with the template, stop tokens and image settings that the run recorded.

    Its tokenizer gets `generation_stops`, the special tokens at which the model beside it stops generating.
    """
    name = source_name(name)
    options = {"trust_remote_code": False, **plain(options)}
    options["revision"] = pinned_revision(name, options.get("revision"))
    try:
        loaded = getattr(import_extra("transformers", "hf"), auto_class).from_pretrained(name, **options)
    except (OSError, ImportError, ValueError) as error:
        raise ConfigError(f"cannot load {name!r}. Give a model on the hub or a folder. {error}") from error
    # Options may change what is loaded, so each set of them has a record of its own.
    key = f"{name}:{zlib.crc32(repr(sorted(options.items())).encode()):08x}"
    if auto_class != "AutoImageProcessor":
        _restore_text_settings(loaded, name, options["revision"], key)
    if auto_class == "AutoImageProcessor":
        return _as_recorded(loaded, key)
    if getattr(loaded, "image_processor", None) is not None:
        loaded.image_processor = _as_recorded(loaded.image_processor, key)
    return loaded


def _restore_text_settings(loaded: Any, name: str, revision: str | None, key: str) -> None:
    tokenizer = getattr(loaded, "tokenizer", loaded)
    vocabulary = zlib.crc32(json.dumps(sorted(tokenizer.get_vocab().items())).encode())

    def current() -> dict[str, Any]:
        return {
            "vocabulary": vocabulary,
            "chat_template": loaded.chat_template,
            "special_tokens": {role: getattr(tokenizer, role) for role in _SPECIAL_TOKENS},
            "generation_stops": _generation_stops(tokenizer, name, revision),
        }

    recorded = remember(f"{'tokenizer' if loaded is tokenizer else 'processor'}:{key}", current)
    if recorded["vocabulary"] != vocabulary:
        raise ConfigError(f"The vocabulary of {name} has changed since the run began. Put the earlier tokenizer back.")
    loaded.chat_template = recorded["chat_template"]
    for role, token in recorded["special_tokens"].items():
        if getattr(tokenizer, role) != token:
            setattr(tokenizer, role, token)
    tokenizer.generation_stops = recorded["generation_stops"]


def _generation_stops(tokenizer: Any, name: str, revision: str | None) -> list[str]:
    path = find_file(name, "generation_config.json", revision)
    stops = json.loads(path.read_bytes()).get("eos_token_id") if path else None
    stop_ids = stops if isinstance(stops, list) else [stops]
    return [token for token, token_id in sorted(tokenizer.get_added_vocab().items()) if token_id in stop_ids]


def _as_recorded(image_processor: Any, key: str) -> Any:
    current = json.loads(image_processor.to_json_string())
    recorded = remember(f"image_processor:{key}", lambda: current)
    if recorded == current:
        return image_processor
    return type(image_processor).from_dict(dict(recorded))
