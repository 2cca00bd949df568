"""Keeps tokens and passwords out of everything that pimm writes.

A secret is the value of an environment variable or a config key whose name says so, or the password or signature in a
URL.
"""

import os
import re
from collections.abc import Iterable

MASK = "***"

_SECRET_NAME = re.compile(
    r"(^|_)(password|passwd|secret|(api|access|secret|wandb)_?key|(auth|access|api|hf|hub|session)_token)$|^token$",
    re.IGNORECASE,
)
_SECRET_VARIABLE = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|(API|ACCESS|SECRET)_KEY)$")
_URL_PASSWORD = re.compile(r"(://[^/\s:@'\"]*:)[^/\s'\"]+(?=@)")
_URL_SIGNATURE = re.compile(r"([?&](?:[\w-]*(?:token|signature|credential)|sig)=)[^&\s'\"]+", re.IGNORECASE)
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
# A shorter value is no key, and replacing it would mangle ordinary text.
_SHORTEST_SECRET = 6
_SHORTEST_VARIABLE = 12

_secrets: set[str] = set()


def is_secret_name(key: object) -> bool:
    """Whether a config key of this name holds a secret. A tokenizer's `pad_token` does not."""
    return _SECRET_NAME.search(str(key)) is not None


def add_secret(value: object) -> None:
    """Have `redact` mask this value from now on."""
    if isinstance(value, str) and len(value) >= _SHORTEST_SECRET:
        _secrets.add(value)


def add_environment_secrets() -> None:
    """`add_secret` for variables such as HF_TOKEN and AWS_SECRET_ACCESS_KEY."""
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value) >= _SHORTEST_VARIABLE:
            add_secret(value)


def redact(text: str) -> str:
    """`text` with each secret replaced by `***`."""
    for secret in _secrets:
        text = text.replace(secret, MASK)
    if "://" in text:
        text = _URL_PASSWORD.sub(rf"\1{MASK}", text)
        text = _URL_SIGNATURE.sub(rf"\1{MASK}", text)
    if "hf_" in text:
        text = _HUB_TOKEN.sub(MASK, text)
    return text


def redact_command(words: Iterable[str]) -> list[str]:
    """A command line without its secrets, also where no config has been loaded."""
    return [_redact_word(word) for word in words]


def _redact_word(word: str) -> str:
    for setting in re.finditer(r"(\w+)=", word):
        if is_secret_name(setting[1]):
            return redact(word[: setting.end()]) + MASK
    return redact(word)
