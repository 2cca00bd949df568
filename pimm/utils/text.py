"""From a user's bytes to text."""

import json


def decode_text(data: bytes, name: str = "the text") -> str:
    """UTF-8, or UTF-16 or UTF-32 as Windows tools write them, without the byte order mark."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        place = f"byte {error.start}" if line == 1 else f"line {line}"
        raise ValueError(f"{name} is not UTF-8 at {place}. Save it as UTF-8") from None
