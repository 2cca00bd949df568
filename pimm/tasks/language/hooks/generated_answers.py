"""Shows what a language model answers, as training goes."""

import html
import logging
from collections.abc import Mapping
from typing import Any

import torch

from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.every_n import EveryN, warn_if_never_due
from pimm.tasks.language.encoders.task_encoder import MultiModalTaskEncoder
from pimm.utils.errors import ConfigError

logger = logging.getLogger("pimm")

_SHOWN = 200  # Characters of each text in the console's line.


@HOOKS.register_module()
class GeneratedAnswers(EveryN):
    """Logs the model's answers to the first `samples` of `data.val`, beside the right ones, as `answers/<number>`.

    The model is given all that comes before a sample's last answer. It decodes greedily, unless `generation` has other
    options of transformers' `generate`.
    """

    def __init__(
        self,
        every_n: int = 100,
        samples: int = 3,
        max_new_tokens: int = 64,
        generation: Any = None,
        is_ema: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(every_n, **options)
        if samples < 1 or max_new_tokens < 1:
            raise ConfigError(f"samples={samples} and max_new_tokens={max_new_tokens} must be at least 1.")
        if not isinstance(generation, Mapping | None):
            raise ConfigError(f"generation={generation!r} must be a dict, such as dict(num_beams=2).")
        self.samples, self.is_ema = samples, is_ema
        self.generation = {
            "do_sample": False,
            "max_new_tokens": max_new_tokens,
            "use_cache": True,
            **(generation or {}),
        }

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
        if not hasattr(self._dataset, "__len__") or not isinstance(encoder, MultiModalTaskEncoder):
            raise ConfigError("it needs a data.val with a length and a MultiModalTaskEncoder.")
        self._encoder = encoder
        self.generation.setdefault("pad_token_id", self._encoder.pad_token_id)
        if (stop := self._encoder.stop_token_id()) is not None:
            self.generation.setdefault("eos_token_id", stop)

    def every_n_impl(self, trainer: Any, *_: Any) -> None:  # type: ignore[override]
        # Every rank generates the same, since a sharded model needs them all to gather its weights.
        with trainer.evaluating(ema=self.is_ema) as model:
            for index in range(min(self.samples, len(self._dataset))):
                if (texts := self._answer(model, index)) and trainer.is_main:
                    page = "\n".join(f"<b>{name}</b><pre>{html.escape(text)}</pre>" for name, text in texts.items())
                    trainer.writer.add_text(f"answers/{index}", page, trainer.global_step)
                    logger.info(
                        f"Answer {index}: {texts['prompt'][-_SHOWN:]!r} -> {texts['generated'][:_SHOWN]!r}, "
                        f"expected {texts['expected'][:_SHOWN]!r}"
                    )

    def _answer(self, model: Any, index: int) -> dict[str, str]:
        encoder = self._encoder
        sample = encoder.prepare(self._dataset[index])
        places = sample.loss_mask.nonzero()[:, 0]
        if not len(places):
            return {}
        # The labels are shifted, so the last position of the prompt is the first that is supervised.
        first = int(places[places.diff(prepend=places[:1] - 2) > 1][-1])
        if first < sample.images_end - 1:
            return {}
        batch = encoder([sample])
        by_token = {key: row[:, : first + 1] for key, row in batch.get("token_inputs", {}).items()}
        batch |= {"tokens": batch["tokens"][:, : first + 1], "token_inputs": by_token}
        with torch.random.fork_rng([self.trainer.device] if self.trainer.device.type == "cuda" else []):
            torch.manual_seed(index)  # Ranks that share a sharded model must draw the same tokens.
            generated = model(self.trainer.to_device(batch) | {"generate": self.generation})["generated"]
        ids = {
            "prompt": batch["tokens"][0],
            "generated": generated[0],
            "expected": sample.labels[first : places[-1] + 1],
        }
        return {name: encoder.tokenizer.decode(row, skip_special_tokens=True).strip() for name, row in ids.items()}
