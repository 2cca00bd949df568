"""Lays out a step's samples as one page, with a card for each."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from pimm.diagnostics.inspect.views import View
from pimm.diagnostics.report.markup import Markup, document, element, number_text, picture
from pimm.writers import media


def render_step(run: str, step: int, notes: Sequence[str], samples: Sequence[tuple[Mapping[str, Any], View]]) -> str:
    """The page of one step. Each sample comes with its entry in the command's JSON."""
    if any("loss" in entry for entry, _ in samples):
        samples = sorted(samples, key=lambda sample: worst_first(sample[0]))
        notes = [*notes, "The samples with the highest loss come first."]
    if any(view.text for _, view in samples):
        notes = [*notes, "Marked text is supervised: the model is trained to produce it."]
    body = [
        element("h1", element("small", "pimm inspect"), element("bdi", run), element("bdi", f"step {step:,}")),
        [element("p", note, class_="note") for note in notes],
        element("div", [_card(entry, view) for entry, view in samples], class_="samples"),
    ]
    return document(f"{run} · step {step} | pimm inspect", body)


def worst_first(entry: Mapping[str, Any]) -> float:
    """A key that sorts a loss that is not finite first, and then the highest."""
    loss = entry.get("loss", 0.0)
    return -loss if math.isfinite(loss) else -math.inf


def _card(entry: Mapping[str, Any], view: View) -> Markup:
    loss = None if "loss" not in entry else element("b", f"loss {number_text(entry['loss'])}", class_="loss")
    origin = [f"rank {entry['rank']}", f"micro-batch {entry['micro_batch']}", entry["size"]]
    text = [element("mark" if is_supervised else "span", stretch) for stretch, is_supervised in view.text]
    pictures = [
        element("figure", [picture(media.png(pixels), caption) for pixels in row], element("figcaption", caption))
        for caption, row in view.pictures.items()
    ]
    fields = [[element("dt", name), element("dd", value)] for name, value in view.fields.items()]
    return element(
        "article",
        element("h3", element("bdi", entry["id"]), element("bdi", entry["file"], class_="series"), loss),
        element("p", " · ".join(filter(None, origin)), class_="note"),
        element("div", pictures, class_="strip") if pictures else None,
        element("pre", text) if text else None,
        element("dl", fields),
        class_="card grids",
    )
