"""Finds the assistant's turns in what a chat template wrote.

A turn starts where generation would, after the template's generation prompt. To find that place and the turn's end, the
conversation is written again with a mark at the end of each message.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pimm.tasks.language.encoders.records import REASONING_FIELDS

_MARK = re.compile("\ufdd0([0-9]+)\ufdd1")  # Code points that Unicode reserves for a program's internal use.

Messages = Sequence[dict[str, Any]]


class Rendering:
    """One conversation's `text`. `ends` has the place at which each message's content ends, where that is known."""

    def __init__(self, messages: Messages, render: Callable[[Messages, bool], str]) -> None:
        self.messages, self._render = messages, render
        self.text = render(messages, False)
        self._leads: dict[Any, tuple[str, str]] = {}
        self._closer: str | None = None
        self.ends: dict[int, int] = {}
        self.dropped: set[int] = set()
        # A template that edits a message may trip over its mark. Then fewer messages are marked, at last none.
        for roles in (None, ("user", "assistant"), ("assistant",), ()):
            turns = {
                n for n, m in enumerate(messages) if m["content"].strip() and (roles is None or m["role"] in roles)
            }
            self._marked = [_with_mark(message, n) if n in turns else message for n, message in enumerate(messages)]
            parts = _MARK.split(render(self._marked, False))
            found = list(map(int, parts[1::2]))
            if roles is None:
                self.dropped = {n for n in turns - set(found) if self._is_ignored(n)}
            if "".join(parts[::2]) == self.text:
                place = 0
                for part, turn in zip(parts[::2], found, strict=False):
                    self.ends[turn] = place = place + len(part)
                return

    def _is_ignored(self, turn: int) -> bool:
        """Whether the text is the same whatever this message says."""
        changed = [{**message, "content": "?"} if n == turn else message for n, message in enumerate(self.messages)]
        return self._render(changed, False) == self.text

    def _after(self, anchor: int | None, count: int, prompt: bool = False) -> str:
        """What the first `count` messages are written as, from the end of the content of message `anchor`."""
        text = self._render(self._marked[:count], prompt) if count else ""
        return _MARK.sub("", text if anchor is None else text.rpartition(f"\ufdd0{anchor}\ufdd1")[2])

    def _anchor(self, turn: int) -> tuple[int | None, int]:
        """The last marked message before `turn`, and where its content ends."""
        anchor = next((earlier for earlier in reversed(range(turn)) if earlier in self.ends), None)
        return anchor, 0 if anchor is None else self.ends[anchor]

    def start(self, turn: int) -> int:
        anchor, base = self._anchor(turn)
        kind = self.messages[turn - 1]["role"] if anchor == turn - 1 else turn
        if kind not in self._leads:
            self._leads[kind] = self._after(anchor, turn), self._after(anchor, turn, prompt=True)
        history, prompt = self._leads[kind]
        shared = len(os.path.commonprefix([prompt, self.text[base : base + len(prompt)]]))
        is_reached = shared >= len(os.path.commonprefix([history, prompt]).rstrip())
        content = self.messages[turn]["content"].strip()
        if turn in self.ends and self.text.endswith(content, 0, self.ends[turn]):
            start = self.ends[turn] - len(content)
            has_more = any(self.messages[turn].get(name) for name in ("tool_calls", *REASONING_FIELDS))
            # Without a generation prompt to go by, the turn's header is told from its content alone.
            if not is_reached or (history == prompt and not has_more):
                return start
            return min(base + shared, start)
        if not is_reached:
            raise self._rewritten(turn)
        return base + shared

    def closer(self, turn: int) -> str:
        """What the template puts after an answer that ends the conversation."""
        if self._closer is None:
            plain = _with_mark({"role": "assistant", "content": "Yes"}, turn)
            self._closer = self._render([*self.messages[:turn], plain], False).rpartition("\ufdd1")[2].strip()
        return self._closer

    def end_by_prefix(self, turn: int, stops: Sequence[str]) -> int:
        """The end of a turn, from the conversation that ends with it."""
        anchor, base = self._anchor(turn)
        through = self._after(anchor, turn + 1).rstrip()
        if self.text.startswith(through, base):
            return base + len(through)
        # The template writes the last turn differently, as those that keep only the last reasoning do.
        stop = next((stop for stop in stops if through.endswith(stop)), self.closer(turn))
        if not stop or (place := self.text.find(stop, self.start(turn))) < 0:
            raise self._rewritten(turn)
        return place + len(stop)

    def _rewritten(self, turn: int) -> ValueError:
        return ValueError(
            f"The chat template rewrites message {turn}, so its answer cannot be located. "
            "Set multimodal_sample_config.chat_template to one that keeps earlier turns as they are."
        )


def _with_mark(message: Mapping[str, Any], turn: int) -> dict[str, Any]:
    """The mark stands before any final spaces, so that a template that trims them still does."""

    def marked(text: str) -> str:
        core = text.rstrip()
        return f"{core}\ufdd0{turn}\ufdd1{text[len(core) :]}"

    content = message["content"]
    changed = type(content)(marked(content))
    if parts := getattr(content, "parts", None):
        changed.parts = [*parts, marked("")] if parts[-1] is None else [*parts[:-1], marked(parts[-1])]
    return {**message, "content": changed}
