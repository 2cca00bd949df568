"""Reports how much of the compute goes to real tokens."""

import time
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.every_n import EveryN
from pimm.tasks.language.models.flops import TransformerShape, peak_flops
from pimm.tasks.language.models.streams import get_padding_stats
from pimm.utils.arguments import argument_problems
from pimm.utils.errors import ConfigError
from pimm.utils.packed import BatchLayout, find_layout

_PREFIX = "SequencePackingPadding/"
_SUMS = (
    "tokens",
    "positions",
    "packs",
    "packed_samples",
    "packed_tokens",
    "room",
    "spare",
    "flops",
    "steps",
    "image_tokens",
)
_STREAM_LENGTHS = ("und_token_length", "gen_token_length")
_MODALITY_LENGTHS = ("action_token_length", "sound_token_length", "vision_token_length")
_LAYOUT_KEYS = ("layout", "packed_seq_params", "offset")
_MAX_PENDING = 1024


class _Pending(NamedTuple):
    """What tells a micro-batch's lengths, the positions that the model computed, and the tokens that it predicted."""

    batch: dict[str, Any]
    positions: torch.Tensor | int | None
    predicted: torch.Tensor | float | None


@HOOKS.register_module()
class SequencePackingPadding(EveryN):
    """Logs padding, throughput and FLOPs over all ranks since the last report.

    The tags, under `SequencePackingPadding/`:
        real_token_share: Real tokens over the positions of the batches.
        samples_per_pack, pack_fill: For packed batches. The fill is real tokens over capacity.
        packing_would_save: For padded batches, the share of positions that are padding.
        tokens_per_second: Real tokens. Validation between rounds does not count as time.
        image_tokens_per_step, text_tokens_per_step: The real tokens of each kind, where there were images.
        flops_per_step: Forward and backward, on real tokens.
        utilisation: FLOPs a second over the devices' peak.
        max_{causal,full}_len_{image,video}_batch: The four marks of `StreamPadding`.
        {und,gen}_token_length_{image,video}, {vision,action,sound}_token_length: The model's outputs of those names
            at this step, as means over micro-batches and ranks. Its `is_image_batch` picks the suffix.

    Args:
        every_n: The steps between two reports.
        peak_tflops: One device's peak, for utilisation. It is known for A100, H100 and H200.
        transformer: The fields of `TransformerShape`, for the FLOPs of a model that has no `transformer_shape`.
        run_at_start: Whether to report after the first step too.
    """

    draws_random = False

    def __init__(
        self,
        every_n: int = 500,
        peak_tflops: float | None = None,
        transformer: Mapping[str, Any] | None = None,
        run_at_start: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(every_n, run_at_start=run_at_start, **options)
        if peak_tflops is not None and not peak_tflops > 0:
            raise ConfigError(f"peak_tflops={peak_tflops} must be above 0.")
        if transformer is not None and not isinstance(transformer, Mapping):
            raise ConfigError(f"transformer={transformer!r} must be dict(layers=..., width=..., ...).")
        if transformer is not None and (problems := argument_problems(TransformerShape, transformer)):
            raise ConfigError(f"transformer: {' '.join(problems)}")
        self.peak_tflops = peak_tflops
        self.shape = None if transformer is None else TransformerShape(**transformer)
        self._reset()
        # Read only at a report, since some entries lie on the device.
        self._pending: list[_Pending] = []
        self._last = time.perf_counter()
        self._has_warned = False

    def _reset(self) -> None:
        # This rank's sums since the last report: those of this job, which took `_seconds`, and those of earlier jobs.
        self._sums = dict.fromkeys(_SUMS, 0.0)
        self._carried = dict.fromkeys(_SUMS, 0.0)
        self._seconds = 0.0

    def check_setup(self) -> None:
        self.shape = self.shape or getattr(self.trainer.module, "transformer_shape", None)
        if self.peak_tflops is not None and self.shape is None:
            raise ConfigError("peak_tflops needs the model's FLOPs. Give transformer=dict(layers=..., width=..., ...).")

    def before_epoch(self) -> None:
        self._last = time.perf_counter()

    def after_step(self) -> None:
        if not self.every_n:
            return
        for batch, outputs in self._micro_batches():
            kept = {key: batch[key] for key in _LAYOUT_KEYS if key in batch}
            if not kept and isinstance(mask := batch.get("attention_mask"), torch.Tensor) and mask.ndim == 2:
                kept = {"attention_mask": mask.bool()}
            predicted = outputs.get("supervised_tokens", outputs.get("loss_count"))
            self._pending.append(_Pending(kept, outputs.get("padded_token_length"), predicted))
        if len(self._pending) >= _MAX_PENDING:
            self._materialize()
        self._sums["steps"] += 1
        self._stop_clock()
        super().after_step()

    def _micro_batches(self) -> list[tuple[Mapping[str, Any], Mapping[str, Any]]]:
        """The step's batches and outputs on this rank, without fillers."""
        steps = zip(self.trainer.step_data.micro_batches, self.trainer.step_result.micro_outputs, strict=False)
        real = [(batch.data, outputs) for batch, outputs in steps if batch.samples]
        return [(data if isinstance(data, Mapping) else {}, outputs) for data, outputs in real]

    def _stop_clock(self) -> None:
        now = time.perf_counter()
        self._seconds += now - self._last
        self._last = now

    def _materialize(self) -> None:
        for batch, positions, predicted in self._pending:
            if (layout := find_layout(batch)) is not None:
                self._add(layout, positions, predicted)
        self._pending.clear()

    def _add(self, layout: BatchLayout, positions: Any, predicted: Any) -> None:
        sums = self._sums
        tokens = sum(layout.lengths)
        sums["tokens"] += tokens
        sums["image_tokens"] += layout.image_positions or 0
        sums["positions"] += layout.positions if positions is None else int(positions)
        if layout.packs or layout.capacity:
            sums["packs"] += layout.packs
            sums["packed_samples"] += len(layout.sequences_per_sample or layout.lengths)
            sums["packed_tokens"] += tokens * bool(layout.capacity)
            sums["room"] += layout.packs * layout.capacity
        else:
            sums["spare"] += layout.positions - tokens
        if self.shape is not None:
            predicted = tokens if predicted is None else float(predicted)
            sums["flops"] += self.shape.training_flops(layout.und_lengths, layout.gen_lengths, predicted)

    def _totals(self) -> dict[str, float]:
        """The sums over all ranks. So `steps` and `seconds` count each step once for every rank."""
        timed = {"timed_tokens": self._sums["tokens"], "timed_flops": self._sums["flops"], "seconds": self._seconds}
        sums = {name: self._sums[name] + self._carried[name] for name in _SUMS} | timed
        totals = self.trainer.parallel.data.sum(torch.tensor(list(sums.values()), dtype=torch.float64))
        return dict(zip(sums, totals.tolist(), strict=True))

    def every_n_impl(
        self, trainer: Any, model: Any, data_batch: Any, output_batch: Any, loss: Any, iteration: int
    ) -> None:
        if trainer.device.type == "cuda":
            torch.cuda.synchronize(trainer.device)
            self._stop_clock()
        self._materialize()
        lengths = self._lengths()
        totals = self._totals()
        marks = {name.lower(): mark for name, mark in get_padding_stats(trainer.module).items()}
        trainer.log({_PREFIX + name: value for name, value in (marks | lengths | self._rates(totals)).items()})
        if totals["steps"] and not (totals["positions"] or lengths or self._has_warned):
            self._has_warned = True
            trainer.logger.warning(
                "SequencePackingPadding finds no lengths: the batch has no layout, packed_seq_params, offset or "
                "attention_mask. Use data.packing or data.collate='TokenCollator'."
            )
        self._reset()

    def _lengths(self) -> dict[str, float]:
        """The lengths that the model reported in this step, as means over the micro-batches."""
        found = defaultdict(list)
        for batch, outputs in self._micro_batches():
            kind = "image" if outputs.get("is_image_batch", batch.get("is_image_batch", False)) else "video"
            for name in (*_STREAM_LENGTHS, *_MODALITY_LENGTHS):
                if outputs.get(name) is not None:
                    found[f"{name}_{kind}" if name in _STREAM_LENGTHS else name].append(float(outputs[name]))
        return {name: sum(values) / len(values) for name, values in found.items()}

    def _rates(self, totals: dict[str, float]) -> dict[str, float]:
        if not totals["positions"]:
            return {}
        ranks = self.trainer.parallel.data_size
        ratios = {
            "real_token_share": (totals["tokens"], totals["positions"]),
            "tokens_per_second": (totals["timed_tokens"], totals["seconds"] / ranks),
            "samples_per_pack": (totals["packed_samples"], totals["packs"]),
            "pack_fill": (totals["packed_tokens"], totals["room"]),
        }
        if totals["image_tokens"]:
            ratios["image_tokens_per_step"] = (totals["image_tokens"], totals["steps"] / ranks)
            ratios["text_tokens_per_step"] = (totals["tokens"] - totals["image_tokens"], totals["steps"] / ranks)
        if not totals["packs"]:
            ratios["packing_would_save"] = (totals["spare"], totals["positions"])
        if self.shape is not None:
            peak = self.peak_tflops * 1e12 if self.peak_tflops else peak_flops(self.trainer.device) or 0
            ratios["flops_per_step"] = (totals["flops"], totals["steps"] / ranks)
            ratios["utilisation"] = (totals["timed_flops"], totals["seconds"] * peak)
        return {name: above / below for name, (above, below) in ratios.items() if below}

    def state_dict(self) -> dict[str, Any]:
        self._materialize()
        return {
            "ranks": self.trainer.parallel.data_size,
            **{name: self._sums[name] + self._carried[name] for name in _SUMS},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """On another number of ranks one rank's sums say nothing, so the next report covers the new job alone."""
        self._reset()
        if state["ranks"] == self.trainer.parallel.data_size:
            self._carried = {name: state.get(name, 0.0) for name in _SUMS}
