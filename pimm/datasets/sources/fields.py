"""Builds a sample from the parts of a WebDataset sample, by a map from its fields to those parts."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from pimm.datasets.builder import SAMPLE_TYPES
from pimm.datasets.sources.decoding import IMAGE_EXTENSIONS, Limits, decode_part, is_pickle
from pimm.utils.arguments import argument_problems
from pimm.utils.errors import ConfigError, suggest
from pimm.utils.importing import resolve_name

_ACCESS = re.compile(r"([^\[\]]+)((?:\[[^\[\]]+\])*)")
_OPTIONAL = {"ConversationSample": ("images",), "VQASample": ("image",)}

_Options = list[tuple[str, list[str]]]  # Alternatives, each a part and then the keys to follow within it.


class _Field(NamedTuple):
    """Where a field's value lies. A field that `is_list` has one value for each of its `rules`."""

    is_list: bool
    rules: list[_Options]


def resolve_sample_type(kind: Any) -> Any:
    """A class, from itself, from the name of one of ours, or from a dotted path. None stays."""
    if not isinstance(kind, str):
        return kind
    try:
        return SAMPLE_TYPES.get(kind) or resolve_name(kind if "." in kind else "")
    except ConfigError:
        raise
    except (ImportError, AttributeError, ValueError):
        hint = suggest(kind, SAMPLE_TYPES.module_dict)
        raise ConfigError(
            f"sample_type={kind!r} is none of {', '.join(SAMPLE_TYPES.module_dict)}, nor a class.{hint}"
        ) from None


class SampleBuilder:
    """Makes a sample from its parts.

    Without `sample_type`, samples are dicts. Without `field_map` or `loader`, their fields are the parts.
    A field maps to `jpg`, to `json[qa][0][q]`, to `jpg,png` for the first that exists, or to a list of those.
    `loader` takes the dict of all parts and returns the fields.
    """

    def __init__(
        self,
        sample_type: str | type | None = None,
        field_map: Mapping[str, Any] | None = None,
        loader: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
        limits: Limits | Mapping[str, int] | None = None,
        allow_pickle: bool = False,
    ) -> None:
        self.sample_type = resolve_sample_type(sample_type)
        self.loader = loader
        self.limits = Limits.from_config(limits)
        self.allow_pickle = allow_pickle
        self.fields: dict[str, _Field] | None = None
        self.parts: frozenset[str] | None = None
        self._optional = _OPTIONAL.get(getattr(self.sample_type, "__name__", ""), ())
        if field_map is None:
            if self.sample_type is not None and loader is None:
                raise ConfigError("sample_type needs a field_map, such as dict(image='jpg', caption='txt').")
            return
        if not isinstance(field_map, Mapping):
            raise ConfigError(f"field_map={field_map!r} must be a dict, such as dict(image='jpg', caption='txt').")
        if self.sample_type and (problems := argument_problems(self.sample_type, dict(field_map), ["__key__"])):
            raise ConfigError(f"field_map does not fit {self.sample_type.__name__}: {problems[0]}")
        self.fields = {name: _parse_field(name, rule) for name, rule in field_map.items()}
        rules = (options for field in self.fields.values() for options in field.rules)
        self.parts = frozenset(part for options in rules for part, _ in options)
        if not allow_pickle and (pickles := sorted(filter(is_pickle, self.parts))):
            raise ConfigError(f"loading the part {pickles[0]} can run code. If you trust it, set allow_pickle=True.")

    def __call__(self, key: str, parts: dict[str, bytes]) -> Any:
        decoded: dict[str, Any] = {}

        def decode(part: str) -> Any:
            if part not in decoded:
                try:
                    decoded[part] = decode_part(part, parts[part], self.limits, self.allow_pickle)
                except Exception as error:
                    raise ValueError(f"part {part}: {error}") from error
            return decoded[part]

        fields: dict[str, Any] = {"__key__": key}
        if self.fields is not None:
            fields |= self._mapped(self.fields, parts, decode)
        elif self.loader is not None:
            fields |= self.loader(fields | {part: decode(part) for part in parts})
        else:
            fields |= {part: decode(part) for part in parts}
        return fields if self.sample_type is None else self.sample_type(**fields)

    def _mapped(
        self, fields: Mapping[str, _Field], parts: Mapping[str, bytes], decode: Callable[[str], Any]
    ) -> dict[str, Any]:
        values = {}
        for name, (is_list, rules) in fields.items():
            if name in self._optional and not _has_image(parts) and _has_image(part for part, _ in rules[0]):
                continue  # Text alone, among samples that have images.
            found = [_look_up(name, options, parts, decode) for options in rules]
            values[name] = found if is_list else found[0]
        return values


def _has_image(parts: Iterable[str]) -> bool:
    return any(part.rpartition(".")[2] in IMAGE_EXTENSIONS for part in parts)


def _parse_field(name: str, rule: object) -> _Field:
    if isinstance(rule, list | tuple):
        return _Field(True, [_parse(name, text) for text in rule])
    return _Field(False, [_parse(name, rule)])


def _parse(name: str, text: object) -> _Options:
    options = []
    for option in text.split(",") if isinstance(text, str) else [""]:
        if not (match := _ACCESS.fullmatch(option.strip())):
            raise ConfigError(f"field_map.{name}={text!r} must read like 'jpg', 'jpg,png' or 'json[qa][0]'.")
        options.append((match[1].lower(), re.findall(r"\[(.*?)\]", match[2])))
    return options


def _look_up(name: str, options: _Options, parts: Mapping[str, bytes], decode: Callable[[str], Any]) -> Any:
    for part, keys in options:
        if part in parts:
            value = decode(part)
            try:
                for key in keys:
                    value = value[int(key)] if isinstance(value, list) else value[key]
                return value
            except (LookupError, TypeError, ValueError):
                continue
    wanted = " or ".join(part + "".join(f"[{key}]" for key in keys) for part, keys in options)
    raise ValueError(f"it has no {wanted} for the field {name}. Its parts are {', '.join(parts)}")
