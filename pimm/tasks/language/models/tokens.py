"""What language models do with a batch of tokens before and after their layers. Nothing here waits for the device."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pimm.tasks.language.models.host import eager, places_in_segments, segment_positions, upload
from pimm.utils.errors import ConfigError
from pimm.utils.packed import IMAGE_TOKEN_ID


class ExpandedBatch(NamedTuple):
    """A batch with each placeholder widened to its image's positions. Every entry is (rows, positions).

    `tokens` is 0 where `is_image`. An image's label stands at its last position. `samples` numbers them from 0.
    """

    tokens: Tensor
    is_image: Tensor
    labels: Tensor
    loss_mask: Tensor
    positions: Tensor
    samples: Tensor


@eager
def expand_media(
    batch: Mapping[str, Any], num_image_embeddings_per_tile: int, media_token_index: int = IMAGE_TOKEN_ID
) -> ExpandedBatch:
    """Make room for the images in a padded or packed batch. They fill `is_image` in the order of `media`."""
    check_batch(batch)
    if batch.get("image_inputs"):
        raise ConfigError("This model takes tiles. Give the encoder tokenizer and image_processor, not processor.")
    tokens = batch["tokens"]
    tiles = len(batch["media"]) if batch.get("media") is not None else 0
    _check_room(batch, tiles, num_image_embeddings_per_tile)
    is_image = tokens == media_token_index
    widths = torch.ones_like(tokens)
    if tiles:
        widths = widths.masked_scatter(is_image, batch["num_media_tiles"].long() * num_image_embeddings_per_tile)
    ends = widths.cumsum(dim=1)

    places = torch.arange(_expanded_length(batch, ends), device=tokens.device).repeat(len(tokens), 1)
    source = torch.searchsorted(ends, places, right=True).clamp(max=tokens.shape[1] - 1)
    last = ends.gather(1, source) - 1
    loss_mask = batch["loss_mask"].gather(1, source) * (places == last)
    labels = batch["labels"].gather(1, source)
    samples, positions = _samples_and_positions(batch, places)
    return ExpandedBatch(
        tokens=tokens.masked_fill(is_image, 0).gather(1, source),
        is_image=is_image.gather(1, source) & (places <= last),
        labels=labels.masked_fill(loss_mask == 0, -1),
        loss_mask=loss_mask * (labels >= 0),
        positions=positions,
        samples=samples,
    )


def _expanded_length(batch: Mapping[str, Any], ends: Tensor) -> int:
    if batch.get("packed_seq_params") is not None:
        return sum(batch["packed_seq_params"].seqlens_padded)
    if "layout" in batch:
        return max(batch["layout"].lengths)
    return int(ends.max())


def _samples_and_positions(batch: Mapping[str, Any], places: Tensor) -> tuple[Tensor, Tensor]:
    if batch.get("packed_seq_params") is None:
        sequences = torch.arange(len(places), device=places.device)[:, None].expand_as(places)
        positions = places
    else:
        lengths = batch["packed_seq_params"].seqlens_padded
        sequences, positions = (values[None] for values in segment_positions(lengths, places.device))
    if counts := getattr(batch.get("layout"), "sequences_per_sample", ()):
        [samples] = upload(places.device, places_in_segments(counts)[0])
        return samples[sequences], positions
    return sequences, positions


def check_batch(batch: Mapping[str, Any]) -> None:
    needed = ("tokens",) if "generate" in batch else ("tokens", "labels", "loss_mask")
    if missing := [key for key in needed if key not in batch]:
        raise ConfigError(f"The batch has no {missing[0]}. Set data.packing, or data.collate='TokenCollator'.")


def _check_room(batch: Mapping[str, Any], tiles: int, per_tile: int) -> None:
    """The encoder planned lengths for its own number of embeddings a tile, which must be the model's."""
    planned = getattr(batch.get("layout"), "image_positions", None)
    if planned is not None and planned != tiles * per_tile:
        raise ConfigError(
            f"The encoder has num_image_embeddings_per_tile={planned // max(tiles, 1)}, but the model makes "
            f"{per_tile} embeddings of a tile. Set the encoder's to {per_tile}."
        )


def language_model_outputs(logits: Tensor, batch: ExpandedBatch, training: bool) -> dict[str, Tensor]:
    """`loss` over the supervised tokens and their `loss_count`. In evaluation, more for `AnswerEvaluator`."""
    labels = batch.labels.clamp(min=-1)
    losses = functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), ignore_index=-1, reduction="none")
    count = batch.loss_mask.sum()
    outputs = {
        "loss": (losses * batch.loss_mask.flatten()).sum() / torch.where(count > 0, count, 1),
        "loss_count": count,
    }
    if training:
        return outputs
    is_supervised = batch.loss_mask > 0
    is_wrong = (logits.argmax(dim=-1) != labels) & is_supervised
    # No batch has more samples than positions.
    return outputs | {"logits": logits} | count_answers(batch.samples, is_supervised, is_wrong, labels.numel())


def count_answers(samples: Tensor, is_supervised: Tensor, is_wrong: Tensor, size: int) -> dict[str, Tensor]:
    """The `answers` and `correct_answers` among at most `size` samples, from each position's sample and outcome."""
    blank = samples.new_zeros(size)
    supervised_tokens = blank.index_add(0, samples.flatten(), is_supervised.flatten().long())
    wrong_tokens = blank.index_add(0, samples.flatten(), is_wrong.flatten().long())
    answers = supervised_tokens.count_nonzero()
    return {"answers": answers, "correct_answers": answers - wrong_tokens.count_nonzero()}
