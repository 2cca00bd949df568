"""From text to token ids, and which of them are supervised.

Answers are located as characters, before tokenising, and mapped to tokens by their offsets. Searching the tokens for
an answer would fail wherever its tokens depend on what surrounds it.
"""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from pimm.tasks.language.encoders.config import MultiModalSampleConfig
from pimm.utils.errors import ConfigError

_HALF_CHARACTER = re.compile("[\ud800-\udfff]")  # What JSON gives for an emoji that was cut in two.

Span = tuple[int, int]


class Tokenizer(Protocol):
    """The least that a tokenizer is. One that has only `encode(text, add_special_tokens)` serves too."""

    def __call__(self, text: Any, **options: Any) -> Any: ...


@runtime_checkable
class ChatTokenizer(Tokenizer, Protocol):
    """A tokenizer of Hugging Face."""

    def apply_chat_template(self, conversation: Any, **options: Any) -> Any: ...

    def get_added_vocab(self) -> dict[str, int]: ...

    def convert_ids_to_tokens(self, ids: Any) -> Any: ...

    def add_tokens(self, tokens: Any, special_tokens: bool = False) -> int: ...

    def save_pretrained(self, folder: Any) -> Any: ...

    def __len__(self) -> int: ...


class Piece(NamedTuple):
    """A stretch of text, and whether the model is trained to produce it."""

    text: str
    supervised: bool


def joined(pieces: Sequence[Piece]) -> tuple[str, list[Span]]:
    """The pieces as one text, and the spans of it that are supervised."""
    text = ""
    spans = []
    for piece in pieces:
        if piece.supervised and piece.text:
            spans.append((len(text), len(text) + len(piece.text)))
        text += piece.text
    if not text.isascii():
        text = _HALF_CHARACTER.sub("\ufffd", text)
    return text, spans


def covered(offsets: Sequence[Span], spans: Sequence[Span]) -> list[bool]:
    """For each token, whether any of its characters lies in one of `spans`."""
    flags = []
    current = 0
    for start, end in offsets:
        # Some tokenizers trim spaces from offsets, which leaves a token of spaces empty, at its end.
        while current < len(spans) and min(start, end - 1) >= spans[current][1]:
            current += 1
        flags.append(current < len(spans) and end > spans[current][0])
    return flags


def tokenize(tokenizer: Tokenizer, pieces: Sequence[Piece]) -> tuple[list[int], list[bool]]:
    """The ids of the pieces joined, and for each whether it covers any supervised character."""
    text, spans = joined(pieces)
    if not text:
        return [], []
    if not getattr(tokenizer, "is_fast", False):
        return _tokenize_without_offsets(tokenizer, text, spans)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    return list(encoded["input_ids"]), covered(encoded["offset_mapping"], spans)


def _token_ids(tokenizer: Any, text: str, add_special_tokens: bool = False) -> list[int]:
    encode = tokenizer if callable(tokenizer) else tokenizer.encode
    result = encode(text, add_special_tokens=add_special_tokens)
    if isinstance(result, Mapping):
        return list(result["input_ids"])
    return list(getattr(result, "input_ids", result))


def _tokenize_without_offsets(tokenizer: Tokenizer, text: str, spans: list[Span]) -> tuple[list[int], list[bool]]:
    """A span's tokens are those that the text up to its end has beyond the text up to its start."""
    ids = _token_ids(tokenizer, text)
    flags = [False] * len(ids)
    for start, end in spans:
        first = _shared_length(_token_ids(tokenizer, text[:start]), ids)
        through = _token_ids(tokenizer, text[:end])
        last = _shared_length(through, ids)
        if last < len(through):  # The span ends inside a token.
            last += 1
        for index in range(first, min(last, len(ids))):
            flags[index] = True
    return ids, flags


def _shared_length(one: list[int], other: list[int]) -> int:
    return len(os.path.commonprefix([one, other]))  # type: ignore[type-var]


def start_tokens(tokenizer: Tokenizer) -> list[int]:
    """The start token, if this tokenizer puts one before a text."""
    start = getattr(tokenizer, "bos_token_id", None)
    if start is not None and _token_ids(tokenizer, "a", add_special_tokens=True)[:1] == [start]:
        return [start]
    return []


def stop_string(tokenizer: Tokenizer, config: MultiModalSampleConfig) -> str:
    """The text that ends a sample, where no chat template says otherwise."""
    if config.stop_string is not None:
        return config.stop_string
    stop = getattr(tokenizer, "eos_token", None)
    if stop is None:
        raise ConfigError(
            "The tokenizer has no eos_token to end a text with. Set multimodal_sample_config.stop_string."
        )
    return stop
