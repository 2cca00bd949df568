"""Shows what a language model answers, as training goes."""

import html
import logging
from collections.abc import Mapping, Sized
from typing import Any

import torch
from torch import nn

from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.every_n import EveryN, warn_if_never_due
from pimm.tasks.language.encoders.joining import slice_tokens, split_sequences
from pimm.tasks.language.encoders.task_encoder import MultiModalTaskEncoder
from pimm.tasks.language.generation import Prompter
from pimm.utils.errors import ConfigError

logger = logging.getLogger("pimm")

_SHOWN = 200  # Characters of each text in the console's line.


@HOOKS.register_module()
class GeneratedAnswers(EveryN):
    """Logs the model's answers to the first samples of `data.val`, beside the right ones, as `answers/<number>`.

    The model is given all that comes before a sample's last answer. For a preference pair, the chosen answer is shown.

    Args:
        every_n: The steps between two reports.
        samples: How many samples are answered.
        max_new_tokens: The longest answer.
        generation: More options of transformers' `generate`. Without them it decodes greedily.
        is_ema: Whether the averaged weights answer.
    """

    def __init__(
        self,
        every_n: int = 100,
        samples: int = 3,
        max_new_tokens: int = 64,
        generation: Mapping[str, Any] | None = None,
        is_ema: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(every_n, **options)
        if samples < 1 or max_new_tokens < 1:
            raise ConfigError(f"samples={samples} and max_new_tokens={max_new_tokens} must be at least 1.")
        if not isinstance(generation, Mapping | None):
            raise ConfigError(f"generation={generation!r} must be a dict, such as dict(num_beams=2).")
        self.samples = samples
        self.is_ema = is_ema
        self.generation = {"max_new_tokens": max_new_tokens, **(generation or {})}

    def check_setup(self) -> None:
        trainer = self.trainer
        trainer.wants_ema(self.is_ema)
        if not getattr(trainer.module, "generates", False):
            raise ConfigError("it needs a HuggingFaceCausalLM or a HuggingFaceVisionLanguageModel.")
        if not trainer.cfg.evaluate:
            self.every_n = 0
            return
        if not self.run_at_start:
            warn_if_never_due(self, "every_n", self.every_n * self.step_size)
        self._dataset: Any = getattr(trainer.val_loader, "dataset", None)
        encoder = getattr(trainer.val_loader, "collate", None)
        if not isinstance(self._dataset, Sized) or not isinstance(encoder, MultiModalTaskEncoder):
            raise ConfigError("it needs a data.val with a length and a MultiModalTaskEncoder.")
        self._prompter = Prompter(encoder, *encoder.stops(), self.generation)

    def every_n_impl(self, trainer: Any, *_: Any) -> None:  # type: ignore[override]
        # Every rank generates the same, since a sharded model needs them all to gather its weights.
        with trainer.evaluating(ema=self.is_ema) as model:
            for index in range(min(self.samples, len(self._dataset))):
                texts = self._answer(model, index)
                if texts and trainer.is_main:
                    self._show(index, texts)

    def _answer(self, model: nn.Module, index: int) -> dict[str, str]:
        """The prompt, the generated answer and the expected one. Nothing if the sample has no answer to ask for."""
        encoder = self._prompter.encoder
        encoded = encoder.prepare(self._dataset[index])
        sample = split_sequences(encoded)[encoded.extras.get("chosen_sequences", 0) - 1]
        places = sample.loss_mask.nonzero()[:, 0]
        if not len(places):
            return {}
        # The labels are shifted, so the last position of the prompt is the first that is supervised.
        answer_starts = places[places.diff(prepend=places[:1] - 2) > 1]
        last = int(answer_starts[-1])
        if last < sample.images_end - 1:
            return {}
        prompt = slice_tokens(sample, slice(last + 1))
        batch = self.trainer.to_device(self._prompter.batch([prompt]))
        device = self.trainer.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(index)  # Ranks that share a sharded model must draw the same tokens.
            generated = model(batch | {"generate": self._prompter.options})["generated"]
        expected = sample.labels[last : places[-1] + 1]
        return {
            "prompt": encoder.tokenizer.decode(prompt.tokens, skip_special_tokens=True).strip(),
            "generated": self._prompter.answers(generated)[0].text.strip(),
            "expected": encoder.tokenizer.decode(expected, skip_special_tokens=True).strip(),
        }

    def _show(self, index: int, texts: dict[str, str]) -> None:
        page = "\n".join(f"<b>{name}</b><pre>{html.escape(text)}</pre>" for name, text in texts.items())
        self.trainer.writer.add_text(f"answers/{index}", page, self.trainer.global_step)
        logger.info(
            f"Answer {index}: {texts['prompt'][-_SHOWN:]!r} -> {texts['generated'][:_SHOWN]!r}, "
            f"expected {texts['expected'][:_SHOWN]!r}"
        )
