"""JSON and JSON Lines in the LLaVA (`conversations`) and chat (`messages`) forms, or as plain `text`."""

import base64
import contextlib
import logging
import os
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pimm.datasets.builder import DATASETS
from pimm.datasets.multimodal.config import ImageToken
from pimm.datasets.multimodal.samples import ConversationSample, TextSample
from pimm.datasets.packing.fingerprint import file_stamp
from pimm.datasets.sources.decoding import Limits, decode_image
from pimm.datasets.sources.records import RecordFile
from pimm.datasets.sources.shards import find_files
from pimm.datasets.sources.source import DamagedSampleError, Source
from pimm.utils.errors import ConfigError

logger = logging.getLogger("pimm")

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "observation": "tool"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool")
_PASSED_ON = ("name", "tool_calls", "tool_call_id", "reasoning_content", "weight")
_UNSUPPORTED = ("video", "videos", "audio", "audios", "tools")


@DATASETS.register_module()
class JsonConversations(Source):
    """`path` is a file, a folder, a brace or glob pattern, or a list of those.

    Images are named relative to `image_folder`, by default the folder of their file.
    """

    def __init__(self, path: Any, image_folder: str | None = None, limits: Any = None, **options: Any) -> None:
        super().__init__(**options)
        self.image_folder = image_folder and os.path.abspath(os.path.expanduser(image_folder))
        if self.image_folder and not os.path.isdir(self.image_folder):
            raise ConfigError(f"image_folder={self.image_folder!r} is not a folder.")
        self.limits = Limits.from_config(limits)
        self.image_token = getattr(getattr(self.encoder, "sample_config", None), "image_token", ImageToken()).token_str
        self.files = [RecordFile(file, self.limits) for file in find_files(path, (".jsonl", ".json"), "path")]
        self.set_parts([len(file) for file in self.files])
        if empty := [file.path for file in self.files if not len(file)]:
            logger.warning(f"{len(empty)} of {len(self.files)} files hold no record. The first is {empty[0]}.")

    def sample_id(self, index: int) -> str:
        part, place = self.locate(index)
        return self.files[part].place(place)

    def read(self, index: int) -> ConversationSample | TextSample:
        part, place = self.locate(index)
        file = self.files[part]
        try:
            record = file.record(place)
            messages, names = _parse(record, self.image_token)
            if messages is None:
                return TextSample(__key__=file.place(place), text=record["text"])
            images = [self._image(name, file) for name in names]
            return ConversationSample(__key__=file.place(place), messages=messages, images=images)
        except (OSError, ValueError) as error:
            raise DamagedSampleError(f"{file.place(place)}: {error}") from error

    def _image_path(self, name: str, file: RecordFile) -> str:
        """Also under the spellings that Windows and macOS give the same name."""
        folder = self.image_folder or os.path.dirname(file.path)
        name = name.removeprefix("file://")
        spellings = [name, *(unicodedata.normalize(form, name.replace("\\", "/")) for form in ("NFC", "NFD"))]
        paths = [os.path.join(folder, spelling) for spelling in spellings]
        return next(filter(os.path.isfile, paths), paths[0])

    def _image(self, name: str, file: RecordFile) -> Any:
        is_inline = name.startswith("data:")
        if "://" in name and not is_inline and not name.startswith("file://"):
            raise ValueError(f"the image {name} is not local. Download it into image_folder")
        path = "given inline" if is_inline else self._image_path(name, file)
        try:
            if is_inline:
                return decode_image(base64.b64decode(name.partition(",")[2]), self.limits)
            if not os.path.isfile(path):
                raise ValueError("there is no such file. Check image_folder")
            self.limits.check_size(os.path.getsize(path), "it")
            return decode_image(Path(path).read_bytes(), self.limits)
        except Exception as error:
            raise ValueError(f"image {path}: {error}") from error

    def fingerprint(self) -> Any:
        """The settings and the files, with the images that they name instead of whatever else is in those folders."""
        files = [(file.path, file.stamp) for file in self.files]
        has_images = getattr(self.encoder, "image_processor", True) is not None
        return {**vars(self), "files": files, "image_folder": has_images and ascii(list(self._image_stamps())).encode()}

    def _image_stamps(self) -> Iterator[Any]:
        for file in self.files:
            for place in range(len(file)):
                with contextlib.suppress(ValueError):  # A damaged record is reported when it is read.
                    names = _parse(file.record(place), self.image_token)[1]
                    yield from (file_stamp(self._image_path(name, file)) for name in names)


def _parse(record: Any, image_token: str) -> tuple[list[dict[str, Any]] | None, list[str]]:
    """A record's messages, or None for plain text, and the names of its images."""
    if not isinstance(record, dict):
        raise ValueError(f"a record must be a JSON object, not {type(record).__name__}")
    if unsupported := [key for key in _UNSUPPORTED if record.get(key)]:
        raise ValueError(f"the record has {unsupported[0]}, which JsonConversations does not read")
    listed = record.get("images") or record.get("image") or []
    listed = list(listed) if isinstance(listed, list) else [listed]
    turns = record.get("messages") or record.get("conversations")
    if turns is None and isinstance(record.get("text"), str) and not listed:
        return None, []
    if not isinstance(turns, list):
        found = ", ".join(f"{key} ({type(value).__name__})" for key, value in record.items()) or "nothing"
        raise ValueError(f"a record needs a list of messages or conversations, or text alone. It has {found}")
    inline: list[Any] = []
    messages = [_message(turn, image_token, inline) for turn in turns]
    if (system := record.get("system")) and all(message["role"] != "system" for message in messages):
        messages.insert(0, _message({"role": "system", "content": system}, image_token, inline))
    if any(name is not None for name in inline):
        if listed not in ([], inline):
            raise ValueError("the record names images both in its messages and beside them")
        listed = inline
    if not all(isinstance(name, str) for name in listed):
        raise ValueError("each image must be given by its path")
    return messages, listed


def _message(turn: Any, image_token: str, images: list[Any]) -> dict[str, Any]:
    """One turn as `role` and text `content`. The names of the images among its parts are added to `images`."""
    role = turn.get("role", turn.get("from")) if isinstance(turn, dict) else None
    if not isinstance(role, str):
        raise ValueError("each message needs a role and content, or from and value")
    role = _ROLES.get(role.strip().lower(), role.strip().lower())
    if role not in _KNOWN_ROLES:
        raise ValueError(f"the role {role!r} is none of {', '.join((*_KNOWN_ROLES, *_ROLES))}")
    content = turn.get("content", turn.get("value"))
    if content is None and turn.get("tool_calls"):
        content = ""
    elif isinstance(content, list):
        content = "\n".join(_part(part, image_token, images) for part in content)
    elif type(content) in (int, float):
        content = str(content)
    if not isinstance(content, str):
        raise ValueError(f"a message of the {role} has no text")
    if turn.get("weight") not in (None, 0, 1):
        raise ValueError(f"a message has weight {turn['weight']!r}, which must be 0 or 1")
    return {"role": role, "content": content, **{key: turn[key] for key in _PASSED_ON if turn.get(key) is not None}}


def _part(part: Any, image_token: str, images: list[Any]) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, dict) else None
    if kind == "text" and isinstance(part.get("text"), str):
        return part["text"]
    if kind not in ("image", "image_url"):
        raise ValueError(f"a message has a part of type {kind!r}. Only text and images are read")
    name = next((part[key] for key in ("image", "image_url", "url", "path") if part.get(key)), None)
    images.append(name.get("url") if isinstance(name, dict) else name)
    return image_token
