"""One chat template, and what small trial chats show: its stop tokens, and how it takes calls and reasoning."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple

from pimm.tasks.language.encoders.messages import REASONING_FIELDS, JoinedParts, Message, reasoning_of
from pimm.tasks.language.encoders.text import ChatTokenizer
from pimm.tasks.language.encoders.turns import (
    MARK,
    THINK_END,
    THINK_START,
    ChatError,
    Stops,
    Turn,
    TurnFinder,
    call_names,
    shared_start,
)
from pimm.utils.errors import ConfigError

Variables = Mapping[str, Any]

_HIDDEN_THINK_END = "\ufdd1"

_QUESTION: Message = {"role": "user", "content": "Question?"}
_ANSWER: Message = {"role": "assistant", "content": "Reply."}
_ARGUMENTS = {"place": "Xanadu"}
_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "look_up", "arguments": _ARGUMENTS}}],
}
#: The arguments as Python writes them, and as JSON that is escaped a second time.
_GARBLED_ARGUMENTS = (repr(_ARGUMENTS), json.dumps(json.dumps(_ARGUMENTS)))
_MOST_WORDS_IN_CALL = 40  # With more, the template's instructions stand inside the assistant's turn.
_RESULT: Message = {"role": "tool", "content": "Outcome"}
_PARAMETERS = {"type": "object", "properties": {"place": {"type": "string", "description": "Where."}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "look_up", "description": "Looks.", "parameters": _PARAMETERS}}]


class _CallForm(NamedTuple):
    """How a template takes a tool call. `id_format` makes the ids that a record lacks, if the template needs some."""

    id_format: str | None
    empty_content: str | None
    takes_json_text: bool


_ID_FORMATS = (None, "call{number:05}", "functions.{name}:{number}")  # Mistral wants nine characters, Kimi the name.
_CALL_FORMS = [_CallForm(*form) for form in itertools.product(_ID_FORMATS, ("", None), (False, True))]


class Dialect:
    """Writes chats by the template `source`.

    `known_stops` are the texts at which the model's generation stops. The first ends a turn that the template
    leaves open. With `takes_parts`, each message reaches the template as a list of text and image parts.
    """

    def __init__(
        self,
        tokenizer: ChatTokenizer,
        source: str,
        known_stops: Sequence[str],
        image_token: str,
        takes_parts: bool = False,
    ) -> None:
        self.tokenizer = tokenizer
        self.source = source
        self.known_stops = tuple(known_stops)
        self.image_token = image_token
        self.takes_parts = takes_parts

    def render(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool,
        variables: Variables | None = None,
        hides_thought: bool = False,
    ) -> str:
        """The text. With `hides_thought`, the template cannot tell that the last answer holds reasoning."""
        messages = list(messages)
        if hides_thought and not add_generation_prompt and THINK_END in (messages[-1]["content"] or ""):
            messages[-1] = {**messages[-1], "content": messages[-1]["content"].replace(THINK_END, _HIDDEN_THINK_END)}
        if self.takes_parts:
            messages = [{**message, "content": self._as_parts(message)} for message in messages]
        try:
            # A processor renders as its tokenizer does, but takes unknown variables for its own settings.
            text = self.tokenizer.apply_chat_template(
                messages,
                chat_template=self.source,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                **(variables or {}),
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise ChatError(f"the chat template fails with {type(error).__name__}: {error}") from error
        return text.replace(_HIDDEN_THINK_END, THINK_END) if hides_thought else text

    def turns(self, messages: Sequence[Message], variables: Variables) -> list[Turn]:
        """The checked turns of messages that `translate` returned."""
        has_thought = any(THINK_END in (message["content"] or "") for message in messages)
        names = {name for message in messages for name in call_names(message)}
        has_one_tool = len(names) == 1 and len(variables.get("tools") or ()) <= 1
        names_calls = not has_one_tool or self._named_call_form is not None
        return self._finder(variables, has_thought and self._cuts_thoughts, names_calls).turns(messages)

    def prompt(self, messages: Sequence[Message], variables: Variables) -> str:
        """The checked prompt for the answer to messages that `translate` returned."""
        prompt = self.render(messages, True, variables)
        self._finder(variables).check_prompt(prompt, messages)
        return prompt

    def translate(self, messages: Sequence[Message], may_invent_thoughts: bool) -> list[Message]:
        """The messages with their calls and reasoning as this template takes them.

        With `may_invent_thoughts`, reasoning is written as `<think>` text also where the template knows no such tag.
        """
        if any(message.get("tool_calls") for message in messages):
            if self._call_form is None:
                raise ChatError("the chat template cannot write tool calls")
            has_text_beside_call = any(message.get("tool_calls") and message["content"] for message in messages)
            if has_text_beside_call and self._repeats_text_beside_call:
                raise ChatError("the chat template moves the text beside a tool call into the next answer")
            messages = _in_call_form(messages, self._call_form)
        return [self._translate_answer(message, may_invent_thoughts) for message in messages]

    def _translate_answer(self, message: Message, may_invent_thoughts: bool) -> Message:
        if message["role"] != "assistant":
            return message
        message = self._without_final_stop(message)
        content = message["content"] or ""
        reasoning = reasoning_of(message)
        if not reasoning and THINK_END not in content:
            return message
        others = {name: value for name, value in message.items() if name not in REASONING_FIELDS}
        if self._reasoning_field is not None:
            if not reasoning:
                thought, _, content = content.partition(THINK_END)
                reasoning = thought.replace(THINK_START, "", 1).strip()
                others["content"] = content.lstrip()
            return {**others, self._reasoning_field: reasoning}
        if reasoning and (may_invent_thoughts or THINK_END in self.source):
            return {**others, "content": f"{THINK_START}\n{reasoning.strip()}\n{THINK_END}\n\n{content}"}
        return message

    def _without_final_stop(self, message: Message) -> Message:
        """Some data sets end their answers with the stop token, which the template writes again."""
        content = (message["content"] or "").rstrip()
        for stop in self.stops.known:
            if content.endswith(stop):
                return {**message, "content": content.removesuffix(stop)}
        return message

    def _finder(self, variables: Variables, hides_thought: bool = False, names_calls: bool = True) -> TurnFinder:
        render = partial(self.render, variables=variables, hides_thought=hides_thought)
        return TurnFinder(render, self.stops, self.image_token, names_calls)

    def _as_parts(self, message: Message) -> list[dict[str, str]]:
        """The line breaks that LLaVA's form puts around an image go, since those are the template's to write."""
        content = message["content"] or ""
        parts = []
        for given in content.parts if isinstance(content, JoinedParts) else [content]:
            if given is None:
                texts = ["", ""]
            elif message["role"] == "assistant":
                texts = [given]
            else:
                texts = re.split(f"\n?{re.escape(self.image_token)}\n?", given)
            for number, text in enumerate(texts):
                if number:
                    parts.append({"type": "image"})
                if text:
                    parts.append({"type": "text", "text": text})
        return parts or [{"type": "text", "text": ""}]

    # What trial chats show.

    @cached_property
    def stops(self) -> Stops:
        answer = {"role": "assistant", "content": MARK}
        at_end = self._after_mark([_QUESTION, answer])
        before_question = self._after_mark([_QUESTION, answer, _QUESTION])
        closer = shared_start(at_end, before_question).strip() or at_end.strip()
        if closer:
            stop = self._stop_within(closer)
            return Stops(tuple(dict.fromkeys([stop, *self.known_stops])), stop, stop)
        # Nothing closes a turn. Some models, such as GLM, stop at the marker of the next role.
        if not self.known_stops:
            raise ConfigError("Nothing ends an answer under this template. Set multimodal_sample_config.stop_string.")
        before_result = self._after_mark([_QUESTION, {**_CALL, "content": MARK}, _RESULT])
        after_answer = self._first_known(before_question) or self.known_stops[0]
        after_call = self._first_known(before_result.partition(_RESULT["content"])[0]) or after_answer
        return Stops(tuple(dict.fromkeys([after_answer, *self.known_stops])), after_answer, after_call)

    def _after_mark(self, messages: Sequence[Message]) -> str:
        """What follows the marked message, up to any question."""
        for variables in ({}, {"tools": _TOOLS}):  # Some templates work only with tools.
            with suppress(ChatError):
                text = self.render(messages, False, variables)
                return text.partition(MARK)[2].partition(_QUESTION["content"])[0]
        return ""

    def _first_known(self, text: str) -> str | None:
        return min((stop for stop in self.known_stops if stop in text), key=text.find, default=None)

    def _stop_within(self, closer: str) -> str:
        """The real stop among what follows every answer: a known one, else its last special token, else all of it."""
        if known := self._first_known(closer):
            return known
        special = [token for token in self.tokenizer.get_added_vocab() if token.strip() and token in closer]
        special.sort(key=lambda token: (closer.find(token), len(token)))
        if not special:
            return closer
        # A template that always writes its generation prompt has that in the closer too.
        has_prompt = self._after_mark([{**_QUESTION, "content": MARK}]).lstrip().startswith(closer)
        return special[0] if has_prompt else special[-1]

    def _trial(
        self, messages: Sequence[Message], variables: Variables | None = None, names_calls: bool = True
    ) -> list[Turn] | None:
        try:
            return self._finder(variables or {}, names_calls=names_calls).turns(messages)
        except ChatError:
            return None

    @cached_property
    def _call_form(self) -> _CallForm | None:
        return self._named_call_form or self._find_call_form(names_calls=False)

    @cached_property
    def _named_call_form(self) -> _CallForm | None:
        return self._find_call_form(names_calls=True)

    def _find_call_form(self, names_calls: bool) -> _CallForm | None:
        """The plainest form in which a call and its result are written, or failing that a call alone."""
        for messages in ([_QUESTION, _CALL, _RESULT, _ANSWER], [_QUESTION, _CALL]):
            answers = {}
            for form in _CALL_FORMS:
                if turns := self._trial(_in_call_form(messages, form), {"tools": _TOOLS}, names_calls):
                    answers[form] = turns[0].answer
            working = [form for form, answer in answers.items() if len(answer.split()) <= _MOST_WORDS_IN_CALL]
            if working:
                return min(working, key=lambda form: any(garbled in answers[form] for garbled in _GARBLED_ARGUMENTS))
        return None

    @cached_property
    def _repeats_text_beside_call(self) -> bool:
        messages = [_QUESTION, {**_CALL, "content": "Wait"}, _RESULT, _ANSWER]
        turns = self._trial(_in_call_form(messages, self._call_form or _CALL_FORMS[0]), {"tools": _TOOLS})
        return turns is not None and "Wait" in turns[-1].answer

    @cached_property
    def _reasoning_field(self) -> str | None:
        thinking_on = {"enable_thinking": True, "thinking": True}
        for name in REASONING_FIELDS:
            if self._trial([_QUESTION, {**_ANSWER, name: "Pondering"}], thinking_on):
                return name
        return None

    @cached_property
    def _cuts_thoughts(self) -> bool:
        """Whether the template drops the reasoning even of the last answer, as DeepSeek-R1's does."""
        answer = {"role": "assistant", "content": f"{THINK_START}Pondering{THINK_END}Reply."}
        return self._reasoning_field is None and "Pondering" not in self.render([_QUESTION, answer], False)

    def writes_calls(self) -> bool:
        """Whether it writes calls and their results."""
        if self._call_form is None:
            return False
        messages = _in_call_form([_QUESTION, _CALL, _RESULT, _ANSWER], self._call_form)
        return self._trial(messages, {"tools": _TOOLS}) is not None

    def writes_tools(self) -> bool:
        turns = self._trial([_QUESTION, _ANSWER], {"tools": _TOOLS})
        return turns is not None and "look_up" in turns[0].prompt

    def writes_system(self) -> bool:
        return self._trial([{"role": "system", "content": "Instruction."}, _QUESTION, _ANSWER]) is not None


def _in_call_form(messages: Sequence[Message], form: _CallForm) -> list[Message]:
    """The messages with each call in `form`. Where ids are made, results are matched to calls in order."""
    numbers = itertools.count()
    unanswered: list[dict[str, Any]] = []
    result = []
    for message in messages:
        if message.get("tool_calls"):
            calls = [_call_in_form(call, form, next(numbers)) for call in message["tool_calls"]]
            message = {**message, "content": message["content"] or form.empty_content, "tool_calls": calls}
            unanswered = list(calls)
        elif message["role"] == "tool" and form.id_format and unanswered:
            call = unanswered.pop(0)
            message = {"tool_call_id": call["id"], "name": call["function"]["name"], **message}
        result.append(message)
    return result


def _call_in_form(call: dict[str, Any], form: _CallForm, number: int) -> dict[str, Any]:
    function = call["function"]
    if form.takes_json_text:
        function = {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}
    if form.id_format:
        call = {"id": form.id_format.format(name=function["name"], number=number), **call}
    return {**call, "function": function}
