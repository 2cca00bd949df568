"""From text to token ids, and which of them are supervised.

Answers are located as characters, before tokenising, and mapped to tokens by their offsets. Searching the tokens for
an answer would fail wherever its tokens depend on what surrounds it.
"""

import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from pimm.tasks.language.encoders.config import MultiModalSampleConfig
from pimm.utils.errors import ConfigError

_HALF_CHARACTER = re.compile("[\ud800-\udfff]")  # What JSON gives for an emoji that was cut in two.

_Span = tuple[int, int]


class Piece(NamedTuple):
    """A stretch of text, and whether the model is trained to produce it."""

    text: str
    supervised: bool


def joined(pieces: Sequence[Piece]) -> tuple[str, list[_Span]]:
    """The pieces as one text, and the spans of it that are supervised."""
    text, spans = "", []
    for piece in pieces:
        if piece.supervised and piece.text:
            spans.append((len(text), len(text) + len(piece.text)))
        text += piece.text
    return text if text.isascii() else _HALF_CHARACTER.sub("\ufffd", text), spans


def covered(offsets: Sequence[_Span], spans: Sequence[_Span]) -> list[bool]:
    """For each token, whether any of its characters lies in one of `spans`."""
    flags, current = [], 0
    for start, end in offsets:
        # Some tokenizers trim spaces from offsets, which leaves a token of spaces empty, at its end.
        while current < len(spans) and min(start, end - 1) >= spans[current][1]:
            current += 1
        flags.append(current < len(spans) and end > spans[current][0])
    return flags


def tokenize(tokenizer: Any, pieces: Sequence[Piece]) -> tuple[list[int], list[bool]]:
    """The ids of the pieces joined, and for each whether it covers any supervised character."""
    text, spans = joined(pieces)
    if not text:
        return [], []
    if not getattr(tokenizer, "is_fast", False):
        return _tokenize_without_offsets(tokenizer, text, spans)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    return list(encoded["input_ids"]), covered(encoded["offset_mapping"], spans)


def _token_ids(tokenizer: Any, text: str, add_special_tokens: bool) -> list[int]:
    """From a tokenizer that is called as Hugging Face's are, or that has only `encode`."""
    result = (tokenizer if callable(tokenizer) else tokenizer.encode)(text, add_special_tokens=add_special_tokens)
    return list(result["input_ids"] if isinstance(result, Mapping) else getattr(result, "input_ids", result))


def _tokenize_without_offsets(tokenizer: Any, text: str, spans: list[_Span]) -> tuple[list[int], list[bool]]:
    encode = partial(_token_ids, tokenizer, add_special_tokens=False)
    ids = encode(text)
    flags = [False] * len(ids)
    for start, end in spans:
        first = len(os.path.commonprefix([encode(text[:start]), ids]))  # type: ignore[type-var]
        through = encode(text[:end])
        shared = len(os.path.commonprefix([through, ids]))  # type: ignore[type-var]
        for index in range(first, min(shared + (shared < len(through)), len(ids))):
            flags[index] = True
    return ids, flags


def start_tokens(tokenizer: Any) -> list[int]:
    """The start token, if this tokenizer puts one before a text."""
    bos = getattr(tokenizer, "bos_token_id", None)
    return [bos] if bos is not None and _token_ids(tokenizer, "a", True)[:1] == [bos] else []


def stop_string(tokenizer: Any, config: MultiModalSampleConfig) -> str:
    stop = config.stop_string if config.stop_string is not None else getattr(tokenizer, "eos_token", None)
    if stop is None:
        raise ConfigError(
            "The tokenizer has no eos_token to end a text with. Set multimodal_sample_config.stop_string."
        )
    return stop
