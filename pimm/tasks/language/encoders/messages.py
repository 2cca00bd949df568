"""Chat messages in one form, whichever way a file spells them: `role`, text `content`, and any other fields."""

import json
from collections.abc import Mapping
from typing import Any

Message = dict[str, Any]

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_OTHER_ROLE_NAMES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function_response": "tool",
    "function": "tool",
}
#: The names under which OpenAI, LLaMA-Factory and Axolotl say whether a message is trained on.
_WEIGHT_FIELDS = ("weight", "loss_weight", "train", "training")


class JoinedParts(str):
    """A message's parts as one text. `parts` has them apart, with None for an image, for templates that take a list."""

    parts: list[str | None]


def is_answer(message: Message) -> bool:
    """Whether a message is supervised. `weight=0` marks an assistant's turn that is only context."""
    return message["role"] == "assistant" and message.get("weight") != 0


def reasoning_of(message: Message) -> str:
    """The reasoning that a message holds in a field, or an empty text."""
    for name in REASONING_FIELDS:
        if isinstance(message.get(name), str) and message[name].strip():
            return message[name]
    return ""


def parse_messages(turns: object, image_token: str) -> tuple[list[Message], list[Any]]:
    """The turns as messages, and the images among their parts. An image that is only a placeholder is None."""
    if not isinstance(turns, list | tuple):
        raise ValueError(f"messages must be a list, not {type(turns).__name__}")
    images: list[Any] = []
    messages = [_parse_message(turn, image_token, images) for turn in turns]
    return messages, images


def parse_nested(value: object, kind: type, name: str) -> Any:
    """A list or a dict, which tables and ShareGPT files hold as a string of JSON."""
    if isinstance(value, str) and value:
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError(f"{name} is a string that is not JSON") from None
    if not value:
        return kind()
    if kind is list and isinstance(value, dict):
        return [value]
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
    return value


def as_function(entry: dict[str, Any]) -> dict[str, Any]:
    """A tool or a call as chat templates take it. ShareGPT gives them bare."""
    if "function" in entry:
        return entry
    return {"type": "function", "function": entry}


def _parse_message(turn: object, image_token: str, images: list[Any]) -> Message:
    if not isinstance(turn, Mapping) or not isinstance(turn.get("role", turn.get("from")), str):
        raise ValueError("each message needs a role and content, or from and value")
    speaker = turn.get("role", turn.get("from")).strip().lower()
    role = _OTHER_ROLE_NAMES.get(speaker, speaker)
    if role not in _KNOWN_ROLES:
        raise ValueError(f"the role {role!r} is none of {', '.join((*_KNOWN_ROLES, *_OTHER_ROLE_NAMES))}")

    message = {name: value for name, value in turn.items() if value is not None and name not in ("from", "value")}
    message["role"] = role
    content = turn.get("content", turn.get("value"))
    if speaker == "function_call":
        message["function_call"] = content
        content = ""
    _parse_calls(message)
    _parse_weight(message)
    if content is None and (message.get("tool_calls") or reasoning_of(message)):
        content = ""
    message["content"] = _parse_content(content, role, image_token, images)
    return message


def _parse_calls(message: Message) -> None:
    """Leaves all calls under `tool_calls`, wrapped, with their arguments as objects."""
    calls = parse_nested(message.pop("tool_calls", None), list, "tool_calls")
    calls = calls or parse_nested(message.pop("function_call", None), list, "a function_call")
    if calls:
        message["tool_calls"] = [_parse_call(call) for call in calls]


def _parse_call(call: object) -> dict[str, Any]:
    wrapped = as_function(parse_nested(call, dict, "a tool call"))
    function = parse_nested(wrapped["function"], dict, "a tool call's function")
    if not isinstance(function.get("name"), str):
        raise ValueError("a tool call needs a name")
    given = function.get("arguments", function.get("parameters"))
    arguments = parse_nested(given, dict, f"the arguments of the call to {function['name']}")
    return {**wrapped, "function": {**function, "arguments": arguments}}


def _parse_weight(message: Message) -> None:
    for name in _WEIGHT_FIELDS:
        weight = message.get(name)
        if weight not in (None, 0, 1):
            raise ValueError(f"a message has {name} {weight!r}, which must be 0 or 1")
        if weight == 0:
            message["weight"] = 0


def _parse_content(content: object, role: str, image_token: str, images: list[Any]) -> str:
    if isinstance(content, str):
        return content
    if role == "tool" and isinstance(content, dict | list) and not _is_list_of_parts(content):
        return json.dumps(content, ensure_ascii=False)
    if isinstance(content, list):
        parts = [_parse_part(part, images) for part in content]
        joined = JoinedParts("\n".join(image_token if part is None else part for part in parts))
        joined.parts = parts
        return joined
    if type(content) in (int, float):
        return str(content)
    raise ValueError(f"a message of the {role} has no text")


def _is_list_of_parts(content: object) -> bool:
    if not isinstance(content, list):
        return False
    return all(isinstance(part, str) or (isinstance(part, dict) and "type" in part) for part in content)


def _parse_part(part: object, images: list[Any]) -> str | None:
    """A part's text. For an image it is None, and the image is added to `images`."""
    if isinstance(part, str):
        return part
    fields = part if isinstance(part, dict) else {}
    kind = fields.get("type")
    if kind == "text" and isinstance(fields.get("text"), str):
        return fields["text"]
    if kind == "text":
        raise ValueError("a part of type 'text' needs its text under the key 'text'")
    if kind not in ("image", "image_url"):
        raise ValueError(f"a message has a part of type {kind!r}. Only text and images are read")
    image = next((fields[key] for key in ("image", "image_url", "url", "path") if fields.get(key) is not None), None)
    if isinstance(image, dict) and "url" in image:
        image = image["url"]
    images.append(image)
    return None
