"""Shows a sample's text in `pimm inspect`, with the supervised tokens marked."""

import itertools
from typing import Any

import torch

from pimm.diagnostics.inspect.views import VIEWS, View, ViewedSample
from pimm.tasks.language.encoders.collator import TokenCollator, is_token_dict
from pimm.tasks.language.encoders.samples import ImageTextSample

_TOKEN_FIELDS = ("tokens", "labels", "loss_mask", "input_ids", "attention_mask")
_LONGEST_RUN = 8


@VIEWS.register_module()
def text_view(view: View, sample: ViewedSample) -> None:
    if not isinstance(sample.content, ImageTextSample) and not is_token_dict(sample.content):
        return
    rows = {key: sample.fields.pop(key) for key in _TOKEN_FIELDS if key in sample.fields}
    _add_text(view, rows, sample.collate)
    sample.fields.pop("image_tokens", None)
    sample.fields.pop("images_end", None)


def _add_text(view: View, rows: dict[str, Any], collate: Any) -> None:
    encoded = TokenCollator().prepare({key: torch.as_tensor(row).flatten() for key, row in rows.items()})
    tokens = encoded.tokens.tolist()
    supervised = [False, *(encoded.loss_mask > 0).tolist()]  # The label at a position is the next token.
    view.sizes.append(f"{len(tokens):,} tokens, {sum(supervised):,} supervised")
    if supervised[-1]:  # The last one, such as the stop token, stands only among the labels.
        tokens.append(int(encoded.labels[-1]))
    tokenizer = getattr(collate, "tokenizer", None)
    for (is_image, is_supervised), run in itertools.groupby(
        zip(tokens, supervised, strict=False), lambda pair: (pair[0] < 0, pair[1])
    ):
        ids = [token for token, _ in run]
        if is_image:
            view.text.append(("<image>" * len(ids), False))
        else:
            view.text.append((_decoded(ids, tokenizer), is_supervised))


def _decoded(ids: list[int], tokenizer: Any) -> str:
    """A long run of one token, such as an image's, is written once with its count."""
    decode = getattr(tokenizer, "decode", lambda own: "".join(f"{token} " for token in own))
    text, pending = "", []
    for token, repeats in itertools.groupby(ids):
        pending += [token] * (count := len(list(repeats)))
        if count > _LONGEST_RUN:
            text, pending = f"{text}{decode(pending[: 1 - count])}×{count}", []
    return text + decode(pending)
