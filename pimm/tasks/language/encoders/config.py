"""The settings that sample encoders share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from pimm.utils.arguments import argument_problems
from pimm.utils.errors import ConfigError
from pimm.utils.packed import IGNORE_INDEX, IMAGE_TOKEN_ID


@dataclass
class ImageToken:
    """How an image's place is written in a prompt, and the placeholder that stands for it among the tokens."""

    token_str: str = "<image>"
    token_id: int = IMAGE_TOKEN_ID


@dataclass
class MultiModalSampleConfig:
    """`chat_template` (Jinja) replaces the tokenizer's, and `stop_string` the token that ends an answer.

    `system` opens every conversation that has no system message. `caption_prompt` is the question of a caption.
    `chat_template_kwargs` are variables of the template, and `date` is its "today", as in "2025-06-30".
    """

    image_token: ImageToken = field(default_factory=ImageToken)
    ignore_place_holder: int = IGNORE_INDEX
    image_following_text: bool = True
    system: str | None = None
    chat_template: str | None = None
    stop_string: str | None = None
    caption_prompt: str = "Describe the image."
    chat_template_kwargs: Any = None
    date: str | None = None

    def __post_init__(self) -> None:
        self.image_token = _from_mapping(ImageToken, self.image_token, "image_token")
        if not self.image_token.token_str:
            raise ConfigError("image_token.token_str='' must be some text, such as '<image>'.")
        try:
            datetime.fromisoformat(self.date or "2025-06-30")
        except ValueError:
            raise ConfigError(f"date={self.date!r} must read like '2025-06-30'.") from None
        if self.ignore_place_holder >= 0:
            raise ConfigError(f"ignore_place_holder={self.ignore_place_holder} must be negative, unlike any token.")


def as_sample_config(value: Any) -> MultiModalSampleConfig:
    """The config itself, from a dict of its fields, or the default for None."""
    return _from_mapping(MultiModalSampleConfig, {} if value is None else value, "multimodal_sample_config")


def _from_mapping(kind: type, value: Any, name: str) -> Any:
    if not isinstance(value, Mapping):
        return value
    if problems := argument_problems(kind, value):
        raise ConfigError(f"{name}: {problems[0]}")
    return kind(**value)
