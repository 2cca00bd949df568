"""Keeps secrets out of everything that pimm writes."""

from collections.abc import Iterable
from typing import Any

_secrets: set[str] = set()


def add_secret(value: Any) -> None:
    # A value this short is no key, and replacing it would mangle ordinary text.
    if isinstance(value, str) and len(value) >= 6:
        _secrets.add(value)


def redact(text: str) -> str:
    for secret in _secrets:
        text = text.replace(secret, "***")
    return text


def redact_command(words: Iterable[str]) -> list[str]:
    """A command line without the value of `wandb_key`."""
    parts = [word.partition("wandb_key=") for word in words]
    return [redact(before) + (f"{key}***" if key else "") for before, key, _ in parts]
