"""Writes a chat as sequences of text, in which the assistant's turns are supervised through their stop tokens."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pimm.config.config import plain
from pimm.tasks.language.encoders import templates
from pimm.tasks.language.encoders.config import MultiModalSampleConfig
from pimm.tasks.language.encoders.dialect import Dialect
from pimm.tasks.language.encoders.messages import Message, is_answer, reasoning_of
from pimm.tasks.language.encoders.text import ChatTokenizer, Piece, Tokenizer, start_tokens, stop_string
from pimm.tasks.language.encoders.turns import MARK, ChatError, TurnFinder, join_turns
from pimm.utils.errors import ConfigError

Tools = Sequence[Mapping[str, Any]]


def chat_format(
    tokenizer: Tokenizer, config: MultiModalSampleConfig, image_template: object = None, takes_parts: bool = False
) -> "ChatFormat":
    """The format for the config's template, else the processor's `image_template`, else the tokenizer's, else none."""
    template = config.chat_template or image_template or getattr(tokenizer, "chat_template", None)
    if not template and not config.extend_template:
        return PlainFormat(tokenizer, config)
    if not isinstance(tokenizer, ChatTokenizer):
        raise ConfigError(f"{type(tokenizer).__name__} cannot apply a chat template. Use a Hugging Face tokenizer.")
    return TemplateFormat(tokenizer, config, template or _plain_template(tokenizer, config), takes_parts)


class TemplateFormat:
    """Writes chats by a chat template: Jinja source, or several by name, with "tool_use" for chats with tools."""

    has_template = True

    def __init__(
        self, tokenizer: ChatTokenizer, config: MultiModalSampleConfig, template: Any, takes_parts: bool
    ) -> None:
        self.tokenizer = tokenizer
        self.config = config
        self.takes_parts = takes_parts
        stops = [config.stop_string, getattr(tokenizer, "eos_token", None), *getattr(tokenizer, "generation_stops", ())]
        self._known_stops = list(dict.fromkeys(filter(None, stops)))
        sources = dict(template) if isinstance(template, Mapping) else {"default": template}
        for name in config.chat_template_kwargs or {}:
            if not any(name in source for source in sources.values()):
                raise ConfigError(f"chat_template_kwargs sets {name!r}, but the chat template has no such variable.")
        self._dialects = {name: self._dialect(self._with_settings(source)) for name, source in sources.items()}

    def fingerprint(self) -> object:
        return self.tokenizer, self.config, self.template(), self._known_stops, Dialect, TurnFinder

    def template(self) -> str | dict[str, str]:
        """The template with the run's settings written into it, as training uses it and as it is exported."""
        sources = {name: dialect.source for name, dialect in self._dialects.items()}
        return sources["default"] if list(sources) == ["default"] else sources

    def stops(self) -> list[str]:
        """The texts that end an answer in training."""
        return list(dict.fromkeys(stop for dialect in self._dialects.values() for stop in dialect.stops.known))

    def sequences(
        self, messages: Sequence[Message], tools: Tools = (), variables: Mapping[str, Any] | None = None
    ) -> list[list[Piece]]:
        """One sequence, or several where the template rewrites earlier turns. `variables` are the template's."""
        try:
            dialect, messages, variables = self._prepare(messages, tools, variables)
            turns = dialect.turns(messages, variables)
            _check_tools(turns[-1].prompt, tools)
            whole = dialect.render(messages, False, variables)
        except ChatError as error:
            raise self._with_remedy(error) from error
        sequences = join_turns(turns)
        written = turns[-1].prompt + turns[-1].answer
        if whole.startswith(written):
            sequences[-1].append(Piece(whole[len(written) :], False))
        return sequences

    def prompt(self, messages: Sequence[Message], tools: Tools = (), variables: Mapping[str, Any] | None = None) -> str:
        """The text from which the model answers these messages."""
        try:
            dialect, messages, variables = self._prepare(messages, tools, variables)
            prompt = dialect.prompt(messages, variables)
            _check_tools(prompt, tools)
        except ChatError as error:
            raise self._with_remedy(error) from error
        return prompt

    def around_image(self, image_token: str) -> tuple[str, str]:
        """What the template writes before and after an image's placeholder, for images that stand in plain text."""
        question = {"role": "user", "content": f"{MARK}{self.config.image_token.token_str}{MARK}"}
        text = self._dialect_for(()).render([question], False)
        found = re.search(f"{MARK}(.*){re.escape(image_token)}(.*){MARK}", text, re.DOTALL)
        return (found[1], found[2]) if found else ("", "")

    def _prepare(
        self, messages: Sequence[Message], tools: Tools, variables: Mapping[str, Any] | None
    ) -> tuple[Dialect, list[Message], dict[str, Any]]:
        dialect = self._dialect_for(tools)
        for name, value in (variables or {}).items():
            if value and name not in dialect.source:
                raise ChatError(f"the chat template has no variable {name!r}, which chat_template_kwargs sets")
        messages = dialect.translate(_with_system(messages, self.config), self.config.extend_template)
        return dialect, messages, {"tools": list(tools) or None, **(variables or {})}

    def _dialect_for(self, tools: Tools) -> Dialect:
        for name in ("tool_use", "default") if tools else ("default",):
            if name in self._dialects:
                return self._dialects[name]
        raise ConfigError(
            f"The tokenizer has the chat templates {', '.join(self._dialects)}, and no default. "
            "Set multimodal_sample_config.chat_template to the source of one."
        )

    def _dialect(self, source: str) -> Dialect:
        image_token = self.config.image_token.token_str
        return Dialect(self.tokenizer, source, self._known_stops, image_token, self.takes_parts)

    def _with_settings(self, source: str) -> str:
        """Each preamble runs before those that were added earlier."""
        config = self.config
        if templates.writes_date(source):
            source = templates.with_date(source, config.today())
        source = templates.with_defaults(source, plain(config.chat_template_kwargs or {}))
        if config.extend_template and not self.takes_parts:
            if not self._dialect(source).writes_system():
                source = templates.with_system_as_user(source)
            if not self._dialect(source).writes_tools():
                source = templates.with_tools_as_system(source)
            if not self._dialect(source).writes_calls():
                source = templates.with_calls_as_text(source)
        return _with_default_system(source, config, self.takes_parts)

    def _with_remedy(self, error: ChatError) -> ChatError:
        remedy = "Change the record, or set multimodal_sample_config.chat_template to one that writes it."
        if not self.config.extend_template and not self.takes_parts:
            remedy += (
                " If the template knows no tools, system message or reasoning at all, extend_template=True adds them. "
                "It is an option of the starters, and a key of multimodal_sample_config."
            )
        return ChatError(f"{str(error).rstrip('.')}. {remedy}")


class PlainFormat:
    """Writes chats as `USER: ... ASSISTANT: ...` and the stop token, for a tokenizer without a chat template."""

    has_template = False

    def __init__(self, tokenizer: Tokenizer, config: MultiModalSampleConfig) -> None:
        self.tokenizer = tokenizer
        self.config = config
        if config.chat_template_kwargs:
            raise ConfigError("chat_template_kwargs is set, but the tokenizer has no chat template.")

    def template(self) -> str:
        """A template that writes the same."""
        return _with_default_system(_plain_template(self.tokenizer, self.config), self.config, takes_parts=False)

    def stops(self) -> list[str]:
        return [stop_string(self.tokenizer, self.config)]

    def sequences(
        self, messages: Sequence[Message], tools: Tools = (), variables: Mapping[str, Any] | None = None
    ) -> list[list[Piece]]:
        if tools or variables or any(message.get("tool_calls") or reasoning_of(message) for message in messages):
            raise ChatError(
                "the chat has tools, reasoning or chat_template_kwargs, which only a chat template can write. "
                "Set multimodal_sample_config.chat_template, or extend_template=True."
            )
        stop = stop_string(self.tokenizer, self.config)
        pieces = []
        for message in _with_system(messages, self.config):
            role = message["role"]
            content = message["content"]
            if role == "assistant":
                pieces += [Piece("ASSISTANT: ", False), Piece(content.removesuffix(stop) + stop, is_answer(message))]
            elif role == "system":
                pieces.append(Piece(f"{content} ", False))
            else:
                pieces.append(Piece(f"{role.upper()}: {content} ", False))
        return [pieces]

    def prompt(self, messages: Sequence[Message], tools: Tools = (), variables: Mapping[str, Any] | None = None) -> str:
        [pieces] = self.sequences(messages, tools, variables)
        return "".join(piece.text for piece in pieces) + "ASSISTANT:"

    def around_image(self, image_token: str) -> tuple[str, str]:
        return "", ""


ChatFormat = TemplateFormat | PlainFormat


def _plain_template(tokenizer: Tokenizer, config: MultiModalSampleConfig) -> str:
    return templates.plain_template(stop_string(tokenizer, config), bool(start_tokens(tokenizer)))


def _with_system(messages: Sequence[Message], config: MultiModalSampleConfig) -> Sequence[Message]:
    if config.system is None or any(message["role"] == "system" for message in messages):
        return messages
    return [{"role": "system", "content": config.system}, *messages]


def _with_default_system(source: str, config: MultiModalSampleConfig, takes_parts: bool) -> str:
    if config.system is None:
        return source
    content = [{"type": "text", "text": config.system}] if takes_parts else config.system
    return templates.with_default_system(source, content)


def _check_tools(prompt: str, tools: Tools) -> None:
    for tool in tools:
        name = str(tool.get("function", tool).get("name", ""))
        if name not in prompt:
            raise ChatError(f"the chat template leaves out the tool {name!r}")
