"""Finds what the model must generate in each of the assistant's turns, and checks it.

A turn's prompt is what the chat template writes for the messages before it, with the generation prompt: exactly what
the model will see. Its answer is what the template adds once the turn is there, through the stop token. Then the result
is checked against the record: all that the assistant said must be in the answer, and all else in the prompt.

Where a prompt goes on from the previous answer, the two turns share one sequence. Where the template has rewritten the
history, as those that drop earlier reasoning do, the turn starts a new sequence.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pimm.tasks.language.encoders.messages import JoinedParts, Message, is_answer, reasoning_of
from pimm.tasks.language.encoders.text import Piece

#: Writes messages by a chat template, with the generation prompt or without.
Render = Callable[[Sequence[Message], bool], str]

MARK = "\ufdd0"  # A code point that Unicode reserves for a program's internal use.
THINK_START = "<think>"
THINK_END = "</think>"

_LEXEME = re.compile(r"<[^<>\s]*>|\[/?[A-Z_]+\]|\w+|.", re.DOTALL)
_EMPTY_THOUGHT_BEFORE_ANOTHER = re.compile(r"^\s*(<think>)?\s*</think>\s*(?=<think>)")
_NOT_A_LETTER = re.compile(r"[\W_]+")
#: What templates take out of a message, and act on.
_CONTROL_WORDS = r"</?think>|/no_?think\b|/think\b|/system_override\b"


class ChatError(ValueError):
    """The chat template cannot write a chat so that the right tokens are trained."""


class Turn(NamedTuple):
    prompt: str
    answer: str


@dataclass(frozen=True)
class Stops:
    """The texts at which generation stops, and those to add where the template ends a turn with none of them."""

    known: tuple[str, ...]
    after_answer: str
    after_call: str


class TurnFinder:
    """Splits a chat into turns. `image_token` is how an image's place is written in a message.

    Without `names_calls`, the template is one for a single tool, whose name it leaves out.
    """

    def __init__(self, render: Render, stops: Stops, image_token: str, names_calls: bool = True) -> None:
        self.render = render
        self.stops = stops
        self.names_calls = names_calls
        self._separator = re.compile(f"{_CONTROL_WORDS}|{re.escape(image_token)}")

    def turns(self, messages: Sequence[Message]) -> list[Turn]:
        """One for each supervised message. Raises `ChatError` if the template loses anything."""
        turns = []
        checked = 0
        for index, message in enumerate(messages):
            if not is_answer(message):
                continue
            turn = self._find_turn(messages[:index], message)
            self.check_prompt(turn.prompt, messages[:index], checked)
            self._check_answer(turn.answer, message, index)
            turns.append(turn)
            checked = index + 1
        return turns

    def check_prompt(self, prompt: str, messages: Sequence[Message], first: int = 0) -> None:
        """Make sure that `prompt` holds the messages from `first` on. Earlier answers may be shortened by design."""
        for index, message in enumerate(messages[first:], first):
            if message["role"] == "assistant":
                continue
            if not all(contains(prompt, text) for text in self._texts(message["content"])):
                raise ChatError(f"the chat template leaves out message {index}, of the {message['role']}")

    def _find_turn(self, history: Sequence[Message], message: Message) -> Turn:
        whole = self.render([*history, message], False)
        prompt = self.render(history, True) if history else self._opening(whole)
        if _has_reasoning(message) and prompt.rstrip().endswith(THINK_END):
            raise _thinking_is_off(len(history))
        answer = whole[len(prompt) :]
        if not whole.startswith(prompt):
            answer = self._answer_after_other_prompt(history, message)
        return Turn(prompt, _with_one_thought(prompt, self._through_stop(answer, message)))

    def _opening(self, whole: str) -> str:
        """The prompt of an answer that opens its chat. No template writes one for an empty chat."""
        marked = self.render([{"role": "assistant", "content": MARK}], False)
        return shared_start(marked.partition(MARK)[0], whole)

    def _answer_after_other_prompt(self, history: Sequence[Message], message: Message) -> str:
        """The answer, where the template writes its history or its header otherwise than in the prompt.

        The texts are compared from the end of the previous message, which a mark shows.
        """
        marked = [*history[:-1], _with_mark(history[-1])]
        texts = [self.render(marked, False), self.render(marked, True), self.render([*marked, message], False)]
        if not all(MARK in text for text in texts):
            raise ChatError(f"the chat template leaves out or rewrites message {len(history) - 1}")
        history_end, prompt_end, whole_end = (text.rpartition(MARK)[2] for text in texts)
        header = prompt_end[len(shared_start(history_end, prompt_end)) :].lstrip()
        first_word = _LEXEME.match(header)
        if first_word and not whole_end.startswith(prompt_end.removesuffix(header)):
            # The previous message is closed in another way too, so the comparison starts at the header.
            if first_word[0] not in whole_end:
                raise ChatError(f"the chat template opens message {len(history)} otherwise than its prompt does")
            prompt_end = header
            whole_end = whole_end[whole_end.index(first_word[0]) :]
        shared = len(shared_start(prompt_end, whole_end))
        if _has_reasoning(message) and prompt_end[shared:].strip() not in ("", THINK_START):
            raise _thinking_is_off(len(history))
        return whole_end[shared:]

    def _through_stop(self, answer: str, message: Message) -> str:
        """`answer` up to the first stop after all that the message says, or with a stop added."""
        said = [*self._texts(message["content"]), reasoning_of(message).strip()]
        said += [*call_names(message), *_argument_texts(message)]
        said_end = max(answer.find(text) + len(text) if text in answer else 0 for text in said)
        places = [(answer.find(stop, said_end), -len(stop)) for stop in self.stops.known]
        found = [place for place in places if place[0] >= 0]
        if found:
            start, negated_length = min(found)
            return answer[: start - negated_length]
        added = self.stops.after_call if message.get("tool_calls") else self.stops.after_answer
        return answer.rstrip() + added

    def _check_answer(self, answer: str, message: Message, index: int) -> None:
        if not all(contains(answer, text) for text in self._texts(message["content"])):
            what = "the text beside the tool call" if message.get("tool_calls") else "text"
            raise ChatError(f"the chat template leaves out {what} of message {index}")
        if not contains(answer, reasoning_of(message)):
            raise ChatError(f"the chat template leaves out the reasoning of message {index}")
        names = Counter(call_names(message) if self.names_calls else ())
        has_every_name = all(answer.count(name) >= calls for name, calls in names.items())
        if not (has_every_name and all(contains(answer, text) for text in _argument_texts(message))):
            raise ChatError(f"the chat template leaves out a tool call of message {index}")

    def _texts(self, content: str | None) -> list[str]:
        """The stretches of a message that must reach the text as they are."""
        parts = content.parts if isinstance(content, JoinedParts) else [content]
        return [text.strip() for part in parts for text in self._separator.split(part or "")]


def join_turns(turns: Sequence[Turn]) -> list[list[Piece]]:
    """The fewest sequences in which each answer follows exactly its prompt."""
    sequences: list[list[Piece]] = []
    written = ""
    for prompt, answer in turns:
        if not sequences or not prompt.startswith(written):
            sequences.append([])
            written = ""
        sequences[-1] += [Piece(prompt[len(written) :], False), Piece(answer, True)]
        written = prompt + answer
    return sequences


def contains(text: str, part: str) -> bool:
    """Whether `text` holds `part`, perhaps with other spacing, or escaped as JSON."""
    if part in text:
        return True
    letters = _NOT_A_LETTER.sub("", text)
    spellings = (part, json.dumps(part, ensure_ascii=False), json.dumps(part))
    return any(_NOT_A_LETTER.sub("", spelling) in letters for spelling in spellings)


def shared_start(one: str, other: str) -> str:
    """The longest start of both texts that does not end inside a word or a special token."""
    return "".join(os.path.commonprefix([_LEXEME.findall(one), _LEXEME.findall(other)]))


def _with_one_thought(prompt: str, answer: str) -> str:
    """`answer`, such that a thought is opened once and closed once, whichever of the two the prompt has done."""
    answer = _EMPTY_THOUGHT_BEFORE_ANOTHER.sub("", answer)
    if not prompt.rstrip().endswith(THINK_START):
        return answer
    if answer.lstrip().startswith(THINK_START):
        return answer.lstrip().removeprefix(THINK_START).lstrip()
    if THINK_END in answer:
        return answer
    space = "\n" if prompt.endswith("\n") else ""
    return f"{space}{THINK_END}{space}{space}{answer}"


def _has_reasoning(message: Message) -> bool:
    thought, is_closed, _ = (message["content"] or "").partition(THINK_END)
    return bool(reasoning_of(message) or (is_closed and thought.replace(THINK_START, "").strip()))


def _thinking_is_off(index: int) -> ChatError:
    return ChatError(
        f"message {index} has reasoning, but the template's generation prompt turns thinking off. Turn it on in "
        "multimodal_sample_config.chat_template_kwargs, as with dict(enable_thinking=True)"
    )


def call_names(message: Message) -> list[str]:
    return [call["function"]["name"] for call in message.get("tool_calls", ())]


def _argument_texts(message: Message) -> Iterator[str]:
    """The strings and integers among the arguments of the tool calls."""
    for call in message.get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        yield from _leaves(json.loads(arguments) if isinstance(arguments, str) else arguments)


def _leaves(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    elif type(value) in (str, int):
        yield str(value)


def _with_mark(message: Message) -> Message:
    """The message with a mark after its content."""
    content = message["content"] or ""
    if not isinstance(content, JoinedParts):
        return {**message, "content": content.rstrip() + MARK}
    marked = JoinedParts(content + MARK)
    marked.parts = [*content.parts, MARK]
    return {**message, "content": marked}
