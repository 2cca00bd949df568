"""Reads the `KEY=VALUE` words of `--options`."""

import ast
import re
from collections.abc import Iterable
from typing import Any

from pimm.config.runtime import KEYS, TEXT
from pimm.utils.errors import ConfigError

_WORDS = {"true": True, "false": False, "none": None}
_CLOSERS = {"[": "]", "(": ")", "{": "}"}
_INTEGER = re.compile(r"[+-]?\d+(_\d{3})*")
_FLOAT = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|nan)", re.IGNORECASE)


def parse_options(words: Iterable[str]) -> dict[str, Any]:
    """A dict from dotted key to value. The last of two equal keys wins."""
    options = {}
    for word in words:
        key, equals, text = word.partition("=")
        key = key.strip()
        if not equals or not key.lstrip("+"):
            raise ConfigError(f"--options: {word!r} is not of the form KEY=VALUE.")
        # A path or a name such as 007 or a,b stays as it was typed.
        is_text = key in KEYS and KEYS[key].kind is TEXT and text.lower() != "none" and not _is_quoted(text)
        options[key] = text if is_text else parse_value(text)
    return options


def parse_value(text: str) -> Any:
    """None, a boolean, a number, a quoted string, `[a,b]`, `(a,b)`, `a,b`, a dict, or else the text itself."""
    text = text.strip()
    if _is_quoted(text):
        return text[1:-1]
    parts = split_commas(text)
    if parts is None:
        return text
    if len(parts) > 1:
        return _parse_items(parts)
    if (items := _inside(text, "[", "]")) is not None:
        return _parse_items(items)
    if (items := _inside(text, "(", ")")) is not None:
        return tuple(_parse_items(items))
    if (items := _inside(text, "dict(", ")")) is not None:
        return parse_options(filter(str.strip, items))
    return _parse_single(text)


def _inside(text: str, opener: str, closer: str) -> list[str] | None:
    """The items between these brackets, or None if they do not enclose the whole text."""
    if text.startswith(opener) and text.endswith(closer):
        return split_commas(text[len(opener) : -1])
    return None


def _parse_items(items: list[str]) -> list[Any]:
    return [parse_value(item) for item in items if item.strip()]


def _parse_single(text: str) -> Any:
    if text.startswith("{"):
        try:
            return ast.literal_eval(text)
        except (ValueError, SyntaxError, TypeError):
            return text
    if _INTEGER.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    return _WORDS.get(text.lower(), text)


def _is_quoted(text: str) -> bool:
    return len(text) >= 2 and text[0] in "'\"" and text.find(text[0], 1) == len(text) - 1


def split_commas(text: str) -> list[str] | None:
    """`text` cut at the commas outside brackets and quotes. None if those do not pair up."""
    parts: list[str] = []
    awaited: list[str] = []
    start = 0
    for index, char in enumerate(text):
        if awaited and char == awaited[-1]:
            awaited.pop()
        elif awaited and awaited[-1] in "'\"":
            continue
        elif char in _CLOSERS:
            awaited.append(_CLOSERS[char])
        elif char in "'\"" and not text[index - 1 : index].isalnum():
            awaited.append(char)
        elif char in _CLOSERS.values():
            return None
        elif char == "," and not awaited:
            parts.append(text[start:index])
            start = index + 1
    return None if awaited else [*parts, text[start:]]
