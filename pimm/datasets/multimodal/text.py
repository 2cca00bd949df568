"""From conversations and text to token ids, and which of them are supervised.

Answers are located as characters, before tokenising, and mapped to tokens by their offsets. Searching the tokens for
an answer would fail wherever its tokens depend on what surrounds it.
"""

import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from pimm.datasets.multimodal.config import MultiModalSampleConfig
from pimm.utils.errors import ConfigError

_OPEN, _CLOSE = "\ufdd0", "\ufdd1"  # Code points that Unicode reserves for a program's internal use.

Messages = Sequence[dict[str, Any]]
_Span = tuple[int, int]


class Piece(NamedTuple):
    """A stretch of text, and whether the model is trained to produce it."""

    text: str
    supervised: bool


def tokenize(tokenizer: Any, pieces: Sequence[Piece]) -> tuple[list[int], list[bool]]:
    """The ids of the pieces joined, and for each whether it covers any supervised character."""
    text, spans = "", []
    for piece in pieces:
        if piece.supervised and piece.text:
            spans.append((len(text), len(text) + len(piece.text)))
        text += piece.text
    if not text:
        return [], []
    if not getattr(tokenizer, "is_fast", False):
        return _tokenize_without_offsets(tokenizer, text, spans)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    flags, current = [], 0
    for start, end in encoded["offset_mapping"]:
        # Some tokenizers trim spaces from offsets, which leaves a token of spaces empty, at its end.
        while current < len(spans) and min(start, end - 1) >= spans[current][1]:
            current += 1
        flags.append(current < len(spans) and end > spans[current][0])
    return list(encoded["input_ids"]), flags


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


def is_answer(message: Mapping[str, Any]) -> bool:
    """Whether a message is supervised. `weight=0` marks an assistant's turn that is only context."""
    return message["role"] == "assistant" and message.get("weight") != 0


class ChatFormat:
    """Writes a conversation by the chat template, else as `USER: ... ASSISTANT: ...` and the stop token."""

    def __init__(self, tokenizer: Any, config: MultiModalSampleConfig) -> None:
        self.tokenizer, self.config = tokenizer, config
        self.has_template = bool(config.chat_template or getattr(tokenizer, "chat_template", None))
        if self.has_template and not hasattr(tokenizer, "apply_chat_template"):
            raise ConfigError(f"{type(tokenizer).__name__} cannot apply a chat_template. Use a Hugging Face tokenizer.")

    def pieces(self, messages: Messages) -> list[Piece]:
        """The conversation's text. What the assistant says is supervised, with the token that ends each turn."""
        if self.config.system is not None and all(message["role"] != "system" for message in messages):
            messages = [{"role": "system", "content": self.config.system}, *messages]
        if not self.has_template:
            return self._fallback(messages)
        text = self._render(messages)
        pieces, done = [], 0
        for start, end in self._marked_spans(messages, text) or self._prefix_spans(messages, text):
            pieces += [Piece(text[done:start], False), Piece(text[start:end], True)]
            done = end
        return [*pieces, Piece(text[done:], False)]

    def _fallback(self, messages: Messages) -> list[Piece]:
        pieces = []
        for message in messages:
            role, content = message["role"], message["content"]
            if message.get("tool_calls"):
                raise ValueError("A message has tool_calls, which only a tokenizer with a chat template can write.")
            if role == "assistant":
                answer = content + stop_string(self.tokenizer, self.config)
                pieces += [Piece("ASSISTANT: ", False), Piece(answer, is_answer(message))]
            else:
                pieces.append(Piece(f"{content} " if role == "system" else f"{role.upper()}: {content} ", False))
        return pieces

    def _render(self, messages: Messages, prompt: bool = False) -> str:
        return self.tokenizer.apply_chat_template(
            list(messages), chat_template=self.config.chat_template, tokenize=False, add_generation_prompt=prompt
        )

    def _marked_spans(self, messages: Messages, text: str) -> list[_Span] | None:
        """Renders again with marks around the answers. None if the template does not carry them through."""
        if any(message.get("tool_calls") for message in messages):
            return None
        marked = [{**m, "content": _mark(m["content"])} if is_answer(m) else m for m in messages]
        parts = re.split(f"[{_OPEN}{_CLOSE}]", self._render(marked))
        if "".join(parts) != text or len(parts) != 1 + 2 * sum(map(is_answer, messages)):
            return None
        spans, start = [], 0
        for before, answer, after in zip(parts[0::2], parts[1::2], parts[2::2], strict=False):
            start += len(before)
            spans.append((start, start + len(answer) + self._stop_length(after)))
            start += len(answer)
        return spans

    def _prefix_spans(self, messages: Messages, text: str) -> list[_Span]:
        """Takes for an answer what its turn adds to the conversation before it."""
        spans = []
        for turn, message in enumerate(messages):
            if is_answer(message):
                before, through = self._render(messages[:turn], prompt=True), self._render(messages[: turn + 1])
                if not (through.startswith(before) and text.startswith(through.rstrip())):
                    raise ValueError(
                        f"The chat template rewrites message {turn}, so its answer cannot be located. "
                        "Set multimodal_sample_config.chat_template to one that keeps earlier turns as they are."
                    )
                spans.append((len(before), len(through.rstrip())))
        return spans

    def _stop_length(self, after: str) -> int:
        """How much of the text after an answer is its stop token: the special token that comes next, if one does."""
        if not hasattr(self, "_stops"):
            added = [*getattr(self.tokenizer, "get_added_vocab", dict)(), getattr(self.tokenizer, "eos_token", None)]
            stops = added if self.config.stop_string is None else [self.config.stop_string]
            self._stops = sorted((stop for stop in stops if stop and stop.strip()), key=len, reverse=True)
        for rest in (after, after.lstrip()):
            if stop := next((stop for stop in self._stops if rest.startswith(stop)), None):
                return len(after) - len(rest) + len(stop)
        return 0


def _mark(answer: str) -> str:
    """Inside the answer's outer spaces, so that a template that trims them still does."""
    core = answer.strip()
    start = answer.index(core)
    return f"{answer[:start]}{_OPEN}{core}{_CLOSE}{answer[start + len(core) :]}"
