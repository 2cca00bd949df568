"""Generates answers to a batch of encoded prompts."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from pimm.tasks.language.encoders.joining import join_image_inputs, join_tiles
from pimm.tasks.language.encoders.samples import ImageTextSample
from pimm.tasks.language.encoders.task_encoder import MultiModalTaskEncoder


class Answer(NamedTuple):
    """`has_stopped` is False where the limit on new tokens cut the text off."""

    text: str
    has_stopped: bool


class Prompter:
    """Makes the batches from which a `HuggingFaceCausalLM` generates, and reads what comes back.

    `stop_ids` and `stop_strings` end an answer. `options` go to transformers' `generate`, and are greedy unless they
    say otherwise.
    """

    def __init__(
        self,
        encoder: MultiModalTaskEncoder,
        stop_ids: Sequence[int],
        stop_strings: Sequence[str],
        options: Mapping[str, Any],
    ) -> None:
        self.encoder = encoder
        self.stop_ids = list(stop_ids)
        self.stop_strings = list(stop_strings)
        self.options: dict[str, Any] = {"do_sample": False, "use_cache": True, "pad_token_id": encoder.pad_token_id}
        if self.stop_ids:
            self.options["eos_token_id"] = self.stop_ids
        if self.stop_strings:
            self.options |= {"stop_strings": self.stop_strings, "tokenizer": encoder.tokenizer}
        self.options |= options

    def batch(self, prompts: Sequence[ImageTextSample]) -> dict[str, Any]:
        """The prompts, padded on the left so that all end together. Add `options` as "generate" on the device."""
        width = max(len(prompt.tokens) for prompt in prompts)

        def rows(values: Sequence[Tensor], repeats_last: bool = False) -> Tensor:
            paddings = [int(row[-1]) if repeats_last else 0 for row in values]
            pairs = zip(values, paddings, strict=True)
            return torch.stack([functional.pad(row, (width - len(row), 0), value=padding) for row, padding in pairs])

        keys = dict.fromkeys(key for prompt in prompts for key in prompt.token_inputs)
        blanks = [torch.zeros_like(prompt.tokens) for prompt in prompts]
        return {
            # A repetition penalty counts the padding too, so that must be a token that the prompt has anyway.
            "tokens": rows([prompt.tokens for prompt in prompts], repeats_last=True),
            "attention_mask": rows([blank + 1 for blank in blanks]),
            "token_inputs": {
                key: rows([prompt.token_inputs.get(key, blank) for prompt, blank in zip(prompts, blanks, strict=True)])
                for key in keys
            },
            "image_inputs": join_image_inputs([prompt.image_inputs for prompt in prompts]),
            "media": join_tiles([prompt.images for prompt in prompts]),
        }

    def answers(self, generated: Tensor) -> list[Answer]:
        """From the new tokens, (prompts, length)."""
        return [self._answer(row) for row in generated.tolist()]

    def _answer(self, tokens: list[int]) -> Answer:
        end = next((place for place, token in enumerate(tokens) if token in self.stop_ids), None)
        text = self.encoder.tokenizer.decode(tokens[:end], skip_special_tokens=True)
        has_stopped = end is not None
        for stop in self.stop_strings:
            text, found, _ = text.partition(stop)
            has_stopped |= bool(found)
        return Answer(text, has_stopped)
