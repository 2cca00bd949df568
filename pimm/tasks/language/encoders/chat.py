"""Writes a conversation by its chat template, with the assistant's turns supervised through their stop tokens."""

import logging
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from pimm.datasets import tally
from pimm.tasks.language.encoders.config import MultiModalSampleConfig
from pimm.tasks.language.encoders.records import REASONING_FIELDS
from pimm.tasks.language.encoders.text import Piece, start_tokens, stop_string
from pimm.tasks.language.encoders.turns import Messages, Rendering
from pimm.utils.errors import ConfigError

logger = logging.getLogger("pimm")

_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_CHANGE_TEMPLATE = "Set multimodal_sample_config.chat_template to one that"


def is_answer(message: Mapping[str, Any]) -> bool:
    """Whether a message is supervised. `weight=0` marks an assistant's turn that is only context."""
    return message["role"] == "assistant" and message.get("weight") != 0


class ChatFormat:
    """Writes a conversation by the chat template, else as `USER: ... ASSISTANT: ...` and the stop token.

    With a `processor`, the template is the processor's, and each message reaches it as a list of text and image parts.
    """

    def __init__(self, tokenizer: Any, config: MultiModalSampleConfig, processor: Any = None) -> None:
        self.tokenizer, self.config, self.processor = tokenizer, config, processor
        own = (getattr(owner, "chat_template", None) for owner in (processor, tokenizer))
        self.template = config.chat_template or next(filter(None, own), None)
        self.has_template = bool(self.template)
        if self.has_template and not hasattr(tokenizer, "apply_chat_template"):
            raise ConfigError(f"{type(tokenizer).__name__} cannot apply a chat_template. Use a Hugging Face tokenizer.")
        self._date = None
        if "strftime_now" in str(self.template):
            self._date = datetime.fromisoformat(config.date or datetime.now().date().isoformat())
        self.is_quiet = False
        self._warned: set[str] = set()

    def fingerprint(self) -> Any:
        return self.tokenizer, self.config, self.template, str(self._date)

    def warn(self, key: str, problem: str, counter: str | None = None) -> None:
        """Log a problem the first time that this process meets it, and count it each time as `data/<counter>`."""
        if self.is_quiet:
            return
        if counter:
            tally.count(counter)
        if problem not in self._warned:
            self._warned.add(problem)
            logger.warning(f"Sample {key!r}: {problem}")

    def pieces(
        self,
        messages: Messages,
        tools: Sequence[Any] = (),
        options: Mapping[str, Any] | None = None,
        key: str = "",
        has_images: bool = True,
    ) -> list[Piece]:
        """The conversation's text, with the assistant's turns supervised. `options` are variables of the template."""
        if self.config.system is not None and all(message["role"] != "system" for message in messages):
            messages = [{"role": "system", "content": self.config.system}, *messages]
        options = {**(self.config.chat_template_kwargs or {}), **(options or {})}
        for name in [name for name in options if name not in str(self.template)]:
            self.warn(key, f"the chat template has no variable {name!r}, which chat_template_kwargs sets.")
        if not self.has_template:
            return self._fallback(messages, tools, key)
        if self._date and not self.config.date:
            self.warn(
                key,
                "the chat template writes today's date, so a run that is resumed or repeated on another day sees other "
                f"tokens. Set multimodal_sample_config.date='{self._date:%Y-%m-%d}'.",
            )
        options = {"tools": list(tools) or None, **options}
        chat = Rendering(messages, lambda part, prompt: self._render(part, prompt, has_images, options))
        self._warn_of_omissions(messages, tools, chat.text, chat.dropped, key)
        pieces, done = [], 0
        for turn, message in enumerate(messages):
            if is_answer(message) and turn not in chat.dropped:
                start, (end, added) = max(chat.start(turn), done), self._end(chat, turn, key)
                pieces += [Piece(chat.text[done:start], False), Piece(chat.text[start:end] + added, True)]
                done = max(start, end)
        return [*pieces, Piece(chat.text[done:], False)]

    def _render(self, messages: Messages, prompt: bool, has_images: bool, options: Mapping[str, Any]) -> str:
        if self.processor is not None:
            messages = [{**message, "content": self._parts(message, has_images)} for message in messages]
        template: Any = self.template
        if isinstance(template, Mapping):
            template = template.get("tool_use" if options.get("tools") else "default", template.get("default"))
        if date := self._date:
            template = _TODAY.sub(lambda call: repr(date.strftime(call[2])), template)
        # A processor renders as its tokenizer does, but takes variables that the template lacks for its own settings.
        return self.tokenizer.apply_chat_template(
            list(messages), chat_template=template, tokenize=False, add_generation_prompt=prompt, **options
        )

    def around_image(self, image_token: str) -> tuple[str, str]:
        """What the template writes before and after an image's placeholder, for images that stand in plain text."""
        content = f"\ufdd0{self.config.image_token.token_str}\ufdd1"
        text = self._render([{"role": "user", "content": content}], False, True, {}) if self.has_template else ""
        found = re.search(f"\ufdd0(.*){re.escape(image_token)}(.*)\ufdd1", text, re.DOTALL)
        return (found[1], found[2]) if found else ("", "")

    def _parts(self, message: Mapping[str, Any], has_images: bool) -> Any:
        """The content as a list. The line breaks that LLaVA's form puts around an image are the template's to write."""
        content, mark = message["content"], self.config.image_token.token_str
        pattern = f"\n?{re.escape(mark)}\n?" if has_images and message["role"] != "assistant" else "(?!)"
        parts = []
        for given in getattr(content, "parts", None) or [content]:
            texts = ["", ""] if given is None else re.split(pattern, given)
            for number, text in enumerate(texts):
                parts += [{"type": "image"}] * bool(number) + [{"type": "text", "text": text}] * bool(text)
        return parts or [{"type": "text", "text": ""}]

    def _end(self, chat: Rendering, turn: int, key: str) -> tuple[int, str]:
        """Where a turn ends, and the stop string to add if the template writes none."""
        if turn not in chat.ends or chat.messages[turn].get("tool_calls"):
            end = chat.end_by_prefix(turn, self._stops)
            if chat.text[:end].endswith((*self._stops, chat.closer(turn) or "\ufdd0")):
                return end, ""
        else:
            end, closer = chat.ends[turn], chat.closer(turn)
            rest = chat.text[end:].lstrip()
            wanted = [self.config.stop_string] if self.config.stop_string else []
            if closer or not wanted:
                wanted += [*self._stops, closer]
            if stop := next((stop for stop in wanted if stop.strip() and rest.startswith(stop.strip())), None):
                return len(chat.text) - len(rest) + len(stop.strip()), ""
        if self.config.stop_string is None:
            self.warn(
                key,
                "the chat template ends an answer with no stop token, so the model does not learn to stop. "
                "Set multimodal_sample_config.stop_string to add one.",
            )
        return end, self.config.stop_string or ""

    @cached_property
    def _stops(self) -> list[str]:
        """The tokens that may end a turn, longest first."""
        added = [*getattr(self.tokenizer, "get_added_vocab", dict)(), getattr(self.tokenizer, "eos_token", None)]
        stops = {stop for stop in (*added, self.config.stop_string) if stop and stop.strip()}
        return sorted(stops, key=lambda stop: (-len(stop), stop))

    def _warn_of_omissions(
        self, messages: Messages, tools: Sequence[Any], text: str, dropped: set[int], key: str
    ) -> None:
        missing = [f"a message of the {messages[turn]['role']}" for turn in sorted(dropped)]
        for message in messages:
            thoughts = {name: message[name] for name in REASONING_FIELDS if isinstance(message.get(name), str)}
            missing += [f"a message's {name}" for name, value in thoughts.items() if value.strip() not in text]
        if self.has_template and "tool_calls" not in str(self.template):
            missing += ["a message's tool_calls" for message in messages if message.get("tool_calls")]
        if any(str(tool.get("function", tool).get("name", "")) not in text for tool in tools if isinstance(tool, dict)):
            missing.append("the tools")
        for what in missing:
            problem = f"the chat template leaves out {what}, which the model never sees. {_CHANGE_TEMPLATE} writes it."
            self.warn(key, problem, "dropped_chat_parts")

    def _fallback(self, messages: Messages, tools: Sequence[Any], key: str) -> list[Piece]:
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
        self._warn_of_omissions(messages, tools, "".join(piece.text for piece in pieces), set(), key)
        return pieces


def fallback_template(tokenizer: Any, config: MultiModalSampleConfig) -> str:
    """The Jinja template that writes what `ChatFormat` does without one."""
    return (
        "{{ bos_token }}" * len(start_tokens(tokenizer)) + "{% for m in messages %}"
        "{% if m.role != 'system' %}{{ m.role | upper }}: {% endif %}"
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        "{{ part.text if part.type == 'text' else image_token ~ '\n' }}{% endfor %}{% endif %}"
        f"{{{{ {stop_string(tokenizer, config)!r} if m.role == 'assistant' else ' ' }}}}"
        "{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}"
    )
