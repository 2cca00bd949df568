"""Lays out a step's samples as one page, with a card for each."""

from collections.abc import Mapping, Sequence
from typing import Any

from pimm.diagnostics.inspect.views import View
from pimm.diagnostics.report.markup import Markup, document, element, figure_text, picture
from pimm.writers import media


def render_step(run: str, step: int, notes: Sequence[str], samples: Sequence[tuple[Mapping[str, Any], View]]) -> str:
    """Each sample comes with its entry in the command's JSON."""
    if any(view.text for _, view in samples):
        notes = [*notes, "Marked text is supervised: the model is trained to produce it."]
    body = [
        element("h1", element("small", "pimm inspect"), element("bdi", run), element("bdi", f"step {step:,}")),
        [element("p", note, class_="note") for note in notes],
        element("div", [_card(entry, view) for entry, view in samples], class_="samples"),
    ]
    return document(f"{run} · step {step} | pimm inspect", body)


def _card(entry: Mapping[str, Any], view: View) -> Markup:
    loss = None if "loss" not in entry else element("b", f"loss {figure_text(entry['loss'])}", class_="loss")
    facts = [f"rank {entry['rank']}", f"micro-batch {entry['micro_batch']}", entry["size"]]
    text = [element("mark" if is_supervised else "span", stretch) for stretch, is_supervised in view.text]
    pictures = [
        element("figure", [picture(media.png(own), caption) for own in row], element("figcaption", caption))
        for caption, row in view.pictures.items()
    ]
    fields = [[element("dt", name), element("dd", value)] for name, value in view.fields.items()]
    return element(
        "article",
        element("h3", element("bdi", entry["id"]), element("bdi", entry["file"], class_="series"), loss),
        element("p", " · ".join(filter(None, facts)), class_="note"),
        element("div", pictures, class_="strip") if pictures else None,
        element("pre", text) if text else None,
        element("dl", fields),
        class_="card grids",
    )
