"""The settings that sample encoders share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, TypeVar

from pimm.utils.arguments import argument_problems
from pimm.utils.errors import ConfigError
from pimm.utils.packed import IGNORE_INDEX, IMAGE_TOKEN_ID
from pimm.utils.records import remember

Settings = TypeVar("Settings")


@dataclass
class ImageToken:
    """How an image's place is written in a prompt, and the placeholder that stands for it among the tokens."""

    token_str: str = "<image>"
    token_id: int = IMAGE_TOKEN_ID


@dataclass
class MultiModalSampleConfig:
    """How samples are written as text. `MultiModalTaskEncoder` describes the fields."""

    image_token: ImageToken = field(default_factory=ImageToken)
    ignore_place_holder: int = IGNORE_INDEX
    image_following_text: bool = True
    system: str | None = None
    chat_template: str | None = None
    stop_string: str | None = None
    caption_prompt: str = "Describe the image."
    chat_template_kwargs: Mapping[str, Any] | None = None
    date: str | None = None
    extend_template: bool = False

    def __post_init__(self) -> None:
        self.image_token = _from_mapping(ImageToken, self.image_token, "image_token")
        if not self.image_token.token_str:
            raise ConfigError("image_token.token_str='' must be some text, such as '<image>'.")
        if self.date is not None:
            try:
                datetime.fromisoformat(self.date)
            except ValueError:
                raise ConfigError(f"date={self.date!r} must read like '2025-06-30'.") from None
        if self.ignore_place_holder >= 0:
            raise ConfigError(f"ignore_place_holder={self.ignore_place_holder} must be negative, unlike any token.")
        if self.chat_template is not None and "{" not in str(self.chat_template):
            raise ConfigError(
                f"chat_template={self.chat_template!r} must be Jinja source. For a file, give Path(...).read_text()."
            )

    def today(self) -> str:
        """The date that a chat template writes: `date`, or else the day on which the run began."""
        return self.date or remember("chat_date", lambda: datetime.now().date().isoformat())


SampleSettings = MultiModalSampleConfig | Mapping[str, Any] | None


def as_sample_config(value: SampleSettings) -> MultiModalSampleConfig:
    """The config itself, from a dict of its fields, or the default for None."""
    if value is None:
        return MultiModalSampleConfig()
    return _from_mapping(MultiModalSampleConfig, value, "multimodal_sample_config")


def _from_mapping(kind: type[Settings], value: Settings | Mapping[str, Any], name: str) -> Settings:
    if not isinstance(value, Mapping):
        return value
    if problems := argument_problems(kind, value):
        raise ConfigError(f"{name}: {problems[0]}")
    return kind(**value)
