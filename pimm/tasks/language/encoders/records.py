"""From a record in any usual form to a sample: chats, ShareGPT, Alpaca, prompt and completion, preferences, text."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from pimm.tasks.language.encoders.messages import Message, as_function, parse_messages, parse_nested
from pimm.tasks.language.encoders.samples import (
    CompletionSample,
    ConversationSample,
    PreferenceSample,
    Sample,
    TextSample,
)
from pimm.utils.images import is_image

Record = Mapping[str, Any]
LoadImage = Callable[[Any], Any]

_FORM_KEYS = ("messages", "conversations", "completion", "instruction", "text", "chosen")
_UNSUPPORTED_MEDIA = ("video", "videos", "audio", "audios")
_VERDICT_KEYS = ("label", "kto_tag")


def parse_record(record: object, key: str, image_token: str, load_image: LoadImage) -> Sample:
    """The sample that `record` holds. `load_image` gets each image as the record gives it, in order."""
    if not isinstance(record, Mapping):
        raise ValueError(f"a record must be a JSON object, not {type(record).__name__}")
    for name in _UNSUPPORTED_MEDIA:
        if record.get(name):
            raise ValueError(f"the record has {name}, but only text and images are read")
    if record.get("chosen") is not None or record.get("rejected") is not None:
        return _parse_preference(record, key, image_token, load_image)

    turns = _chat_turns(record)
    if turns:
        _refuse_bad_answer(record)
    elif record.get("prompt") is not None and record.get("completion") is not None:
        return _parse_completion(record, key, image_token, load_image)
    elif isinstance(record.get("text"), str) and not _listed_images(record):
        return TextSample(__key__=key, text=record["text"])
    if not turns or not isinstance(turns, list):
        raise _unknown_form(record)
    return _parse_chat(record, turns, key, image_token, load_image)


def _parse_completion(record: Mapping[str, Any], key: str, image_token: str, load_image: LoadImage) -> Sample:
    """A prompt and its completion, each of them text or turns. Only the completion is trained on."""
    _refuse_bad_answer(record)
    prompt = record["prompt"]
    completion = record["completion"]
    if _is_plain_text(record, prompt, completion):
        return CompletionSample(__key__=key, prompt=prompt, completion=completion)
    context = [{**turn, "weight": 0} for turn in _as_turns(prompt, "user")]
    turns = context + _as_turns(completion, "assistant")
    if not turns:
        raise _unknown_form(record)
    return _parse_chat(record, turns, key, image_token, load_image)


def _unknown_form(record: Mapping[str, Any]) -> ValueError:
    found = ", ".join(f"{name} ({type(value).__name__})" for name, value in record.items())
    return ValueError(
        "a record needs a list of messages or conversations, prompt and completion, instruction and output, "
        f"chosen and rejected, or text alone. It has {found or 'nothing'}"
    )


def with_empty_answer(record: object) -> object:
    """A record that may be only a question, in a form that `parse_record` takes."""
    if not isinstance(record, Mapping) or record.get("chosen") is not None:
        return record
    question = {name: value for name, value in record.items() if name not in _VERDICT_KEYS and value is not None}
    if "instruction" in question:
        return {"output": question.get("response", ""), **question}
    if "prompt" in question:
        return {"completion": "", **question}
    return question


def _refuse_bad_answer(record: Record) -> None:
    for name in _VERDICT_KEYS:
        if record.get(name) is False:
            raise ValueError(
                f"the record has {name} false, which marks its answer as bad. Remove such records, or pair them as "
                "chosen and rejected for HuggingFaceDPO"
            )


def _is_plain_text(record: Record, prompt: object, *answers: object) -> bool:
    """Whether these are texts to join with no chat template, as in TRL."""
    if _listed_images(record) or record.get("system"):
        return False
    return isinstance(prompt, str) and not any(isinstance(answer, list | dict) for answer in answers)


def _parse_chat(record: Record, turns: list[Any], key: str, image_token: str, load: LoadImage) -> ConversationSample:
    messages, inline_images = parse_messages(turns, image_token)
    if record.get("system") and all(message["role"] != "system" for message in messages):
        system, _ = parse_messages(_as_turns(record["system"], "system"), image_token)
        messages = system + messages
    images = _listed_images(record)
    if any(image is not None for image in inline_images):
        if images not in ([], inline_images):
            raise ValueError("the record names images both in its messages and beside them")
        images = inline_images
    return ConversationSample(
        __key__=key,
        messages=messages,
        images=[load(image) for image in images],
        tools=_tools(record),
        chat_template_kwargs=parse_nested(record.get("chat_template_kwargs"), dict, "chat_template_kwargs"),
    )


def _parse_preference(record: Record, key: str, image_token: str, load_image: LoadImage) -> PreferenceSample:
    chosen = record.get("chosen")
    rejected = record.get("rejected")
    if chosen is None or rejected is None:
        raise ValueError("a preference record needs both chosen and rejected")
    history = record.get("messages") or record.get("conversations") or _alpaca_question(record)
    if not history and _is_plain_text(record, record.get("prompt") or "", chosen, rejected):
        return _text_preference(key, record.get("prompt"), str(chosen), str(rejected))

    chosen = _as_turns(chosen, "assistant")
    rejected = _as_turns(rejected, "assistant")
    is_demonstration = history == chosen
    if _opens_a_chat(chosen, image_token):  # Both sides repeat the prompt.
        shared = _shared_turns(chosen, rejected)
        history = chosen[:shared]
        chosen = chosen[shared:]
        rejected = rejected[shared:]
    elif not history and record.get("prompt") is not None:
        history = _as_turns(record["prompt"], "user")
    if not history or not isinstance(history, list):
        raise ValueError("chosen and rejected share no prompt")
    prompt = _parse_chat(record, history, key, image_token, load_image)
    return PreferenceSample(
        __key__=key,
        prompt=prompt.messages,
        chosen=_parse_answer(chosen, image_token),
        rejected=_parse_answer(rejected, image_token),
        images=prompt.images,
        tools=prompt.tools,
        chat_template_kwargs=prompt.chat_template_kwargs,
        is_demonstration=is_demonstration,
    )


def _text_preference(key: str, prompt: str | None, chosen: str, rejected: str) -> PreferenceSample:
    if prompt is None:
        prompt = os.path.commonprefix([chosen, rejected]).removesuffix(" ")
        chosen = chosen[len(prompt) :]
        rejected = rejected[len(prompt) :]
    return PreferenceSample(__key__=key, prompt=prompt, chosen=chosen, rejected=rejected)


def _opens_a_chat(turns: list[Any], image_token: str) -> bool:
    messages, _ = parse_messages(turns[:1], image_token)
    return any(message["role"] != "assistant" for message in messages)


def _shared_turns(chosen: list[Any], rejected: list[Any]) -> int:
    """The number of turns that both begin with, short of either's last."""
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    return shared


def _parse_answer(turns: list[Any], image_token: str) -> list[Message]:
    messages, images = parse_messages(turns, image_token)
    if not messages or messages[0]["role"] != "assistant" or images:
        raise ValueError("after their shared prompt, chosen and rejected must each begin with the assistant's text")
    return messages


def _listed_images(record: Record) -> list[Any]:
    images = record.get("images") or record.get("image") or []
    return list(images) if isinstance(images, list) else [images]


def _chat_turns(record: Record) -> Any:
    if turns := record.get("messages") or record.get("conversations"):
        return turns
    answer = record.get("output", record.get("response"))
    if answer is None or not isinstance(record.get("instruction"), str):
        return []
    return _alpaca_question(record) + _as_turns(answer, "assistant")


def _alpaca_question(record: Record) -> list[Any]:
    """The turns before the answer. Preference sets also call the instruction `question`."""
    instruction = record.get("instruction", record.get("question"))
    if not isinstance(instruction, str):
        return []
    history = record.get("history") or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise ValueError("history must be a list of [question, answer] pairs")
    turns = []
    for question, answer in history:
        turns += _as_turns(question, "user") + _as_turns(answer, "assistant")
    parts = (instruction, record.get("input", record.get("context")))
    return turns + _as_turns("\n\n".join(str(part) for part in parts if part not in (None, "")), "user")


def _as_turns(value: object, role: str) -> list[Any]:
    """A message, a list of them, or the content of one with this role."""
    if isinstance(value, dict) and "type" not in value:
        return [value]
    if isinstance(value, list) and all(isinstance(turn, dict) and "type" not in turn for turn in value):
        return list(value)
    return [{"role": role, "content": value}]


def _tools(record: Record) -> list[Any]:
    tools = [parse_nested(tool, dict, "a tool") for tool in parse_nested(record.get("tools"), list, "tools")]
    if record.get("conversations"):
        return [as_function(tool) for tool in tools]
    return tools


def is_shard_record(sample: object) -> bool:
    """Whether `sample` is a shard's decoded parts, with a chat or the like in its `json` part."""
    if not isinstance(sample, Mapping) or not isinstance(sample.get("json"), Mapping):
        return False
    return not sample["json"].keys().isdisjoint(_FORM_KEYS)


def parse_shard_record(parts: Mapping[str, Any], image_token: str) -> Sample:
    """The images are the parts that the record names, or else all of the sample's, in the order of their names."""
    record = parts["json"]
    key = parts.get("__key__", "")
    images = {name: part for name, part in parts.items() if is_image(part)}
    names = sorted(images, key=lambda name: [run.zfill(9) for run in re.split("([0-9]+)", name)])
    unnamed = iter(names)

    def load_image(name: object) -> Any:
        whole = str(name).lower()
        extension = whole.rpartition("/")[2].partition(".")[2]
        part = next((spelling for spelling in (whole, extension) if spelling in images), None) or next(unnamed, None)
        if part is None:
            raise ValueError(f"Sample {key!r} has no part for the image {name!r}. Its parts are {', '.join(parts)}.")
        return images[part]

    sample = parse_record(record, key, image_token, load_image)
    if images and not getattr(sample, "images", None):
        sample = parse_record({**record, "images": names}, key, image_token, load_image)
    return sample
