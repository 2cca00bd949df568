"""From a record in any usual form to a sample: chat messages, LLaVA, ShareGPT, Alpaca, prompt and completion, text."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from pimm.tasks.language.encoders.samples import CompletionSample, ConversationSample, Sample, TextSample
from pimm.utils.images import is_image

_ROLES = {
    **dict.fromkeys(("gpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "function"), "tool"),
    "human": "user",
}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_FORM_KEYS = ("messages", "conversations", "completion", "instruction", "text")
_UNSUPPORTED = ("video", "videos", "audio", "audios")
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


class JoinedParts(str):
    """A message's parts as one text. `parts` has them apart, with None for an image, for templates that take a list."""

    parts: list[str | None]


def parse_record(record: Any, key: str, image_token: str, load_image: Callable[[Any], Any]) -> Sample:
    """The sample that `record` holds. `load_image` gets each image as the record gives it, in order."""
    if not isinstance(record, Mapping):
        raise ValueError(f"a record must be a JSON object, not {type(record).__name__}")
    if unsupported := [name for name in _UNSUPPORTED if record.get(name)]:
        raise ValueError(f"the record has {unsupported[0]}, but only text and images are read")
    listed = record.get("images") or record.get("image") or []
    listed = list(listed) if isinstance(listed, list) else [listed]
    prompt, completion = record.get("prompt"), record.get("completion")
    turns = record.get("messages") or record.get("conversations") or _alpaca_turns(record)
    if not turns and prompt is not None and completion is not None:
        if isinstance(prompt, str) and not isinstance(completion, list) and not (listed or record.get("system")):
            return CompletionSample(__key__=key, prompt=prompt, completion=completion)
        context = [{**turn, "weight": 0} if isinstance(turn, dict) else turn for turn in _turns(prompt, "user")]
        turns = context + _turns(completion, "assistant")
    if not turns and isinstance(record.get("text"), str) and not listed:
        return TextSample(__key__=key, text=record["text"])
    if not turns or not isinstance(turns, list):
        found = ", ".join(f"{name} ({type(value).__name__})" for name, value in record.items()) or "nothing"
        raise ValueError(
            "a record needs a list of messages or conversations, prompt and completion, instruction and output, "
            f"or text alone. It has {found}"
        )
    messages, inline = parse_messages(turns, image_token)
    if (system := record.get("system")) and all(message["role"] != "system" for message in messages):
        messages = parse_messages(_turns(system, "system"), image_token)[0] + messages
    if any(image is not None for image in inline):
        if listed not in ([], inline):
            raise ValueError("the record names images both in its messages and beside them")
        listed = inline
    return ConversationSample(
        __key__=key,
        messages=messages,
        images=[load_image(image) for image in listed],
        tools=_tools(record),
        chat_template_kwargs=_nested(record.get("chat_template_kwargs"), dict, "chat_template_kwargs"),
    )


def is_shard_record(sample: Any) -> bool:
    """Whether `sample` is a shard's decoded parts, with a chat or the like in its `json` part."""
    record = sample.get("json") if isinstance(sample, Mapping) else None
    return isinstance(record, Mapping) and not record.keys().isdisjoint(_FORM_KEYS)


def parse_shard_record(parts: Mapping[str, Any], image_token: str) -> Sample:
    """The images are the parts that the record names, or else all of the sample's, in the order of their names."""
    record, key = parts["json"], parts.get("__key__", "")
    images = {name: part for name, part in parts.items() if is_image(part)}
    names = sorted(images, key=lambda name: [run.zfill(9) for run in re.split("([0-9]+)", name)])
    unnamed = iter(names)

    def load_image(name: Any) -> Any:
        spellings = (str(name).lower(), str(name).lower().rpartition("/")[2].partition(".")[2])
        part = next((spelling for spelling in spellings if spelling in images), None) or next(unnamed, None)
        if part is None:
            raise ValueError(f"Sample {key!r} has no part for the image {name!r}. Its parts are {', '.join(parts)}.")
        return images[part]

    sample = parse_record(record, key, image_token, load_image)
    if images and not getattr(sample, "images", None):
        sample = parse_record({**record, "images": names}, key, image_token, load_image)
    return sample


def _turns(value: Any, role: str) -> list[Any]:
    is_messages = isinstance(value, list) and all(isinstance(turn, dict) and "type" not in turn for turn in value)
    return list(value) if is_messages else [{"role": role, "content": value}]


def _alpaca_turns(record: Mapping[str, Any]) -> list[Any]:
    answer = record.get("output", record.get("response"))
    if answer is None or not isinstance(record.get("instruction"), str):
        return []
    history = record.get("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise ValueError("history must be a list of [question, answer] pairs")
    parts = (record["instruction"], record.get("input", record.get("context")))
    question = "\n\n".join(str(part) for part in parts if part not in (None, ""))
    pairs = [*history, (question, answer)]
    return [turn for asked, said in pairs for turn in (*_turns(asked, "user"), *_turns(said, "assistant"))]


def _nested(value: Any, kind: type, name: str) -> Any:
    """A list or a dict, which tables and ShareGPT files hold as a string of JSON."""
    if isinstance(value, str) and value:
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError(f"{name} is a string that is not JSON") from None
    value = [value] if kind is list and isinstance(value, dict) and value else value or kind()
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
    return value


def _tools(record: Mapping[str, Any]) -> list[Any]:
    tools = [_nested(tool, dict, "a tool") for tool in _nested(record.get("tools"), list, "tools")]
    return [_as_function(tool) for tool in tools] if record.get("conversations") else tools


def _as_function(entry: Any) -> Any:
    """ShareGPT gives a tool or a call bare, and chat templates take it wrapped."""
    return entry if not isinstance(entry, dict) or "function" in entry else {"type": "function", "function": entry}


def parse_messages(turns: Any, image_token: str) -> tuple[list[dict[str, Any]], list[Any]]:
    """The turns as `role`, text `content` and all their other fields, and the images among their parts."""
    if not isinstance(turns, list | tuple):
        raise ValueError(f"messages must be a list, not {type(turns).__name__}")
    images: list[Any] = []
    return [_message(turn, image_token, images) for turn in turns], images


def _message(turn: Any, image_token: str, images: list[Any]) -> dict[str, Any]:
    speaker = turn.get("role", turn.get("from")) if isinstance(turn, Mapping) else None
    if not isinstance(speaker, str):
        raise ValueError("each message needs a role and content, or from and value")
    speaker = speaker.strip().lower()
    role, content = _ROLES.get(speaker, speaker), turn.get("content", turn.get("value"))
    if role not in _KNOWN_ROLES:
        raise ValueError(f"the role {role!r} is none of {', '.join((*_KNOWN_ROLES, *_ROLES))}")
    fields = {name: value for name, value in turn.items() if value is not None and name not in ("from", "value")}
    if speaker == "function_call":
        fields["tool_calls"], content = list(map(_as_function, _nested(content, list, "a function_call"))), ""
    elif "tool_calls" in fields:
        fields["tool_calls"] = _nested(fields["tool_calls"], list, "tool_calls")
    if content is None and any(fields.get(name) for name in ("tool_calls", *REASONING_FIELDS)):
        content = ""
    elif role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        parts = [_part(part, images) for part in content]
        content = JoinedParts("\n".join(image_token if part is None else part for part in parts))
        content.parts = parts
    elif type(content) in (int, float):
        content = str(content)
    if not isinstance(content, str):
        raise ValueError(f"a message of the {role} has no text")
    if turn.get("weight") not in (None, 0, 1):
        raise ValueError(f"a message has weight {turn['weight']!r}, which must be 0 or 1")
    return {**fields, "role": role, "content": content}


def _part(part: Any, images: list[Any]) -> str | None:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "text" and isinstance(part.get("text"), str):
        return part["text"]
    if kind not in ("image", "image_url"):
        raise ValueError(f"a message has a part of type {kind!r}. Only text and images are read")
    image = next((part[key] for key in ("image", "image_url", "url", "path") if part.get(key) is not None), None)
    images.append(image["url"] if isinstance(image, dict) and "url" in image else image)
    return None
