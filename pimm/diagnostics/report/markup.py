"""Builds HTML in which every string is text, unless it was itself built here."""

import base64
import hashlib
import html
import math
from collections.abc import Iterable
from importlib.resources import files
from typing import TypeAlias

import pimm
from pimm.utils.logger import printable

_VOID = ("meta", "link", "img", "input")
_COLOURS = 8


class Markup(str):
    """HTML that is already safe."""


#: What an element may hold. Lists may be nested, and None is left out.
Content: TypeAlias = "str | float | Iterable[Content] | None"


def element(name: str, /, *children: Content, **attributes: Content) -> Markup:
    """One HTML element. The attributes `class_` and `data_x` become `class` and `data-x`."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_render(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    if name in _VOID:
        return Markup(f"<{name}{written}>")
    return Markup(f"<{name}{written}>{_render(children)}</{name}>")


def _render(value: Content) -> str:
    if isinstance(value, Markup):
        return value
    if isinstance(value, Iterable) and not isinstance(value, str):
        return "".join(map(_render, value))
    return "" if value is None else html.escape(printable(str(value)))


def document(title: str, body: Content, script_file: str | None = None) -> str:
    """A whole page. It loads nothing, and its policy forbids the browser to."""
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    script = None
    if script_file is not None:
        code = _resource(script_file)
        policy += f"; script-src 'sha256-{base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()}'"
        script = element("script", code)
    head = [
        element("meta", charset="utf-8"),
        element("meta", http_equiv="Content-Security-Policy", content=policy),
        element("meta", name="viewport", content="width=device-width, initial-scale=1"),
        element("meta", name="generator", content=f"pimm {pimm.__version__}"),
        element("link", rel="icon", href="data:,"),  # Or the browser asks the server for one.
        element("title", title),
        element("style", _resource("page.css")),
    ]
    page = element("html", element("head", head), element("body", body, script), lang="en")
    return f"<!doctype html>\n{page}\n"


def _resource(name: str) -> Markup:
    return Markup(files(__package__).joinpath(name).read_text("utf-8"))


def picture(png: bytes, description: str) -> Markup:
    return element("img", src=Markup("data:image/png;base64," + base64.b64encode(png).decode()), alt=description)


def colour_of(index: int) -> str:
    """The classes that give run number `index` its colour and, once the colours are used up, its dashes."""
    return f"c{index % _COLOURS} d{index // _COLOURS % 3}"


def swatch(index: int) -> Markup:
    return element("i", class_=f"swatch {colour_of(index)}")


def number_text(value: float) -> str:
    """Four significant digits, and whole numbers in full."""
    if not math.isfinite(value):
        return "not finite"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"
