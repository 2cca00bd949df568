"""Shows a sample's text in `pimm inspect`, with the supervised tokens marked."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from pimm.diagnostics.inspect.views import VIEWS, View, ViewedSample
from pimm.tasks.language.encoders.collator import TokenCollator
from pimm.tasks.language.encoders.joining import split_sequences
from pimm.tasks.language.encoders.samples import ImageTextSample
from pimm.tasks.language.encoders.token_dicts import is_token_dict

_TOKEN_FIELDS = ("tokens", "labels", "loss_mask", "input_ids", "attention_mask")
_BOOKKEEPING_FIELDS = ("image_tokens", "images_end", "is_document", "sequence_sizes")
_LONGEST_RUN = 8
_NEXT_SEQUENCE = "\n\n[next sequence]\n\n"


@VIEWS.register_module()
def text_view(view: View, sample: ViewedSample) -> None:
    """Shows the text of an encoded sample or of a dict of tokens."""
    if not isinstance(sample.content, ImageTextSample) and not is_token_dict(sample.content):
        return
    rows = {key: torch.as_tensor(sample.fields.pop(key)).flatten() for key in _TOKEN_FIELDS if key in sample.fields}
    for name in [name for name in sample.fields if name.startswith(_BOOKKEEPING_FIELDS)]:
        del sample.fields[name]
    encoded = TokenCollator().prepare(rows)
    has_sequences = isinstance(sample.content, ImageTextSample) and sample.content.sequence_sizes
    tokenizer = getattr(sample.collate, "tokenizer", None)
    for number, sequence in enumerate(split_sequences(sample.content) if has_sequences else [encoded]):
        if number:
            view.text.append((_NEXT_SEQUENCE, False))
        view.text += _stretches(sequence, tokenizer)
    view.sizes.append(f"{len(encoded.tokens):,} tokens, {int(encoded.loss_mask.count_nonzero()):,} supervised")


def _stretches(sequence: ImageTextSample, tokenizer: Any) -> Iterator[tuple[str, bool]]:
    """The text in stretches, each with whether it is supervised."""
    tokens = sequence.tokens.tolist()
    supervised = [False, *(sequence.loss_mask > 0).tolist()]  # The label at a position is the next token.
    if supervised[-1]:  # The last one, such as the stop token, stands only among the labels.
        tokens.append(int(sequence.labels[-1]))
    pairs = zip(tokens, supervised, strict=False)
    for (is_image, is_supervised), run in itertools.groupby(pairs, lambda pair: (pair[0] < 0, pair[1])):
        ids = [token for token, _ in run]
        if is_image:
            yield "<image>" * len(ids), False
        else:
            yield _decoded(ids, tokenizer), is_supervised


def _decoded(ids: list[int], tokenizer: Any) -> str:
    """A long run of one token, such as an image's, is written once with its count."""
    decode = getattr(tokenizer, "decode", _as_numbers)
    text = ""
    pending: list[int] = []
    for token, repeats in itertools.groupby(ids):
        count = len(list(repeats))
        if count > _LONGEST_RUN:
            text += f"{decode([*pending, token])}×{count}"
            pending = []
        else:
            pending += [token] * count
    return text + decode(pending)


def _as_numbers(ids: list[int]) -> str:
    return "".join(f"{token} " for token in ids)
