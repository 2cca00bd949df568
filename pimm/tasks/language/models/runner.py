"""Runs the layers of a transformers model on a batch, so that no sequence sees another, up to the output head.

- A model that keeps packed samples apart gets one row without padding, also for a padded batch. A prefix that a
  sample's sequences share, such as a pair's prompt, stands in it once.
- Any other model gets a pack as a few padded groups of similar length, and a padded batch as it is.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pimm.parallel.dtensors import is_sharded_tensor
from pimm.tasks.language.models.head import OutputHead
from pimm.tasks.language.models.host import eager, upload
from pimm.tasks.language.models.isolation import Packing, packed_arguments
from pimm.tasks.language.models.rope import LengthDependentRope
from pimm.tasks.language.models.sequences import Sequences
from pimm.utils import comm

Inputs = Mapping[str, Any]


class Hidden(NamedTuple):
    """The head's input, (rows, width), and each router's logits, (rows, experts). `rows` has each place's row."""

    states: Tensor
    router_logits: Sequence[Tensor]
    rows: np.ndarray


class _Call(NamedTuple):
    """The arguments of one call to the model, and the length of the sequence that each of its positions is in."""

    inputs: dict[str, Any]
    lengths: np.ndarray


class _Plan(NamedTuple):
    """The calls for a batch, and each place's row among their outputs."""

    calls: list[_Call]
    rows: np.ndarray


class Runner:
    """Runs `model` up to its `head`. `isolates` says that `isolate_samples` has prepared it."""

    def __init__(self, model: Any, head: OutputHead, isolates: bool, has_router: bool) -> None:
        self.model = model
        self.head = head
        self.isolates = isolates
        self.has_router = has_router
        self.rope = LengthDependentRope(model)

    def __call__(self, batch: Inputs, sequences: Sequences) -> Hidden:
        plan = self._plan(batch, sequences)
        options = {"output_router_logits": self.model.training} if self.has_router else {}
        states = []
        router_logits = []
        for call in plan.calls:
            self.rope.lengths = call.lengths
            hidden, outputs = self.head.run(self.model, **call.inputs, **options, use_cache=False)
            self.rope.lengths = None
            states.append(hidden.flatten(0, 1))
            router_logits.append([layer.flatten(0, -2) for layer in getattr(outputs, "router_logits", None) or ()])
        return Hidden(_joined(states), [_joined(layer) for layer in zip(*router_logits, strict=True)], plan.rows)

    @eager
    def _plan(self, batch: Inputs, sequences: Sequences) -> _Plan:
        by_token = {"input_ids": batch["tokens"], **batch.get("token_inputs", {})}
        images = batch.get("image_inputs", {})
        mask = batch.get("attention_mask")
        if self.isolates and (sequences.is_packed or mask is None):
            return self._as_one_row(sequences, by_token, images)
        if sequences.is_packed:
            return self._in_groups(sequences, by_token, images, batch.get("image_input_rows"))
        is_real = np.arange(sequences.shape[1]) < sequences.lengths[:, None]
        call = _Call({**by_token, **images, "attention_mask": mask}, is_real * sequences.lengths[:, None])
        return _Plan([call], np.arange(len(sequences.tokens)))

    def _as_one_row(self, sequences: Sequences, by_token: Inputs, images: Inputs) -> _Plan:
        places, owners, positions = sequences.real_places()
        # An image's tokens stand for its pixels, so equal tokens need not be equal inputs.
        may_share = not images and not self.rope
        shared = sequences.shared_prefixes() if may_share else np.zeros(len(sequences), dtype=np.int64)
        is_computed = positions >= shared[owners]
        computed = np.flatnonzero(is_computed)
        sources = np.cumsum(is_computed) - 1  # Each real token's row. A shared one takes the previous sequence's.
        firsts = np.cumsum(sequences.lengths) - sequences.lengths
        for index in np.flatnonzero(shared):
            sources[firsts[index] :][: shared[index]] = sources[firsts[index - 1] :][: shared[index]]

        device = by_token["input_ids"].device
        taken, position_ids, *sharing = upload(device, places[computed], positions[computed][None], sources, computed)
        packing = Packing(tuple(sequences.lengths.tolist()), *(sharing if shared.any() else ()))
        if images and hasattr(self.model.base_model, "get_rope_index"):
            position_ids = self._image_positions(sequences, by_token, images)
        inputs = {key: values.flatten()[taken][None] for key, values in by_token.items()}
        inputs |= {**images, **packed_arguments(packing, position_ids)}
        rows = np.zeros(len(sequences.tokens), dtype=np.int64)
        rows[places] = sources
        return _Plan([_Call(inputs, sequences.lengths[owners[computed]][None])], rows)

    def _image_positions(self, sequences: Sequences, by_token: Inputs, images: Inputs) -> Tensor:
        """(3, 1, tokens): the positions that each sequence gets alone, in a model whose positions have three axes."""
        locate = self.model.base_model.get_rope_index
        places, is_real = sequences.as_rows(np.arange(len(sequences)))
        taken, mask, real = upload(by_token["input_ids"].device, places, is_real, np.flatnonzero(is_real))
        offered = {**images, **_padded(by_token, taken, mask), "attention_mask": mask}
        known = inspect.signature(locate).parameters
        positions, _ = locate(**{key: value for key, value in offered.items() if key in known})
        return positions.flatten(1)[:, None, real]

    def _in_groups(
        self, sequences: Sequences, by_token: Inputs, images: Inputs, image_rows: Mapping[str, Sequence[int]] | None
    ) -> _Plan:
        can_split = not images or image_rows is not None
        groups = sequences.similar_groups() if can_split else [np.arange(len(sequences))]
        if any(map(is_sharded_tensor, self.model.parameters())):
            # Each call gathers the weights, so every rank makes as many. The repeats get a gradient of zero.
            most = int(comm.all_reduce(torch.tensor(len(groups)), "max"))
            groups = [groups[-1][:1] if can_split else groups[-1]] * (most - len(groups)) + groups
        rows = np.zeros(len(sequences.tokens), dtype=np.int64)
        calls = []
        done = 0
        for members in groups:
            places, is_real = sequences.as_rows(members)
            rows[places[is_real]] = done + np.flatnonzero(is_real)
            done += is_real.size
            taken, mask = upload(by_token["input_ids"].device, places, is_real)
            inputs = _padded(by_token, taken, mask) | _images_of(members, images, image_rows)
            calls.append(_Call(inputs | {"attention_mask": mask}, is_real * sequences.lengths[members, None]))
        return _Plan(calls, rows)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _padded(by_token: Inputs, places: Tensor, is_real: Tensor) -> dict[str, Tensor]:
    return {key: values.flatten()[places] * is_real.to(values.dtype) for key, values in by_token.items()}


def _images_of(members: np.ndarray, images: Inputs, image_rows: Mapping[str, Sequence[int]] | None) -> dict[str, Any]:
    """The part of each of `images` that belongs to these sequences."""
    if image_rows is None:
        return dict(images)
    chosen = {}
    for key, values in images.items():
        by_sequence = values.split(list(image_rows[key]))
        chosen[key] = torch.cat([by_sequence[member] for member in members])
    return {key: values for key, values in chosen.items() if len(values)}
