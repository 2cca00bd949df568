"""Trains the language and image+text models of transformers, on padded or packed batches."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pimm.models.builder import MODELS
from pimm.parallel.dtensors import is_sharded_tensor
from pimm.tasks.language.models.base import TransformersModel
from pimm.tasks.language.models.host import eager, upload
from pimm.tasks.language.models.runner import Hidden
from pimm.tasks.language.models.sequences import Sequences
from pimm.tasks.language.models.tokens import check_batch, count_answers
from pimm.utils.attention import kernels_for_changing_shapes
from pimm.utils.errors import ConfigError

Batch = Mapping[str, Any]


@MODELS.register_module()
class HuggingFaceCausalLM(TransformersModel):
    """A language model of transformers, trained to predict the supervised tokens. It stays usable as `.model`.

    Args:
        pretrained: A name on the Hub, a folder or a model object. It may also be a LoRA adapter: with `lora` that
            adapter trains on, and without it, it is merged into its base.
        revision: The branch, tag or commit on the Hub. The run keeps the commit that this is when it begins.
        config: Changes to the pretrained model's config. Without `pretrained`, `dict(model_type="llama", ...)` makes
            a model with new weights.
        lora: The arguments of peft's `LoraConfig`, or None to train all weights. Where peft has no default
            `target_modules` for the model, all linear layers are taken.
        quantize: "4bit" or "8bit" holds the frozen linear layers in that many bits. It needs `lora`.
        freeze: Parts of parameter names. What matches does not train, and gets no adapter.
        dtype: "float32" or "bfloat16": the type in which the model computes, holds frozen weights and is exported.
        float32_weights: Whether the weights that train are held in float32. bfloat16 rounds most updates away.
        packed: What to do with a model that cannot keep the samples of a pack apart. True refuses it. None runs each
            pack as a few padded batches. False takes padded batches only.
        gradient_checkpointing: Whether to recompute each layer's activations in backward, to save memory.
        trust_remote_code: Whether a model may run the code in its repository.
        encoder: The encoder whose tokens the model must be able to learn. By default it is that of `data.train`.
    """

    generates = True

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """`loss` over the supervised tokens, and their `loss_count`. In evaluation, more for `AnswerEvaluator`.

        A batch of prompts with the key "generate", the options of transformers' `generate`, gives the new tokens as
        `generated`. That goes through here because a sharded model has its weights only within `forward`.
        """
        self._check(batch)
        with self._autocast(batch["tokens"].device):
            if "generate" in batch:
                return {"generated": self._generate(batch)}
            outputs = self._outputs(batch)
        if self.has_vision and self.training:
            outputs["loss"] = outputs["loss"] + self._zero_from_vision()
        return outputs

    def _outputs(self, batch: Batch) -> dict[str, Tensor]:
        if "pair_key" in batch:
            raise ConfigError("The batch holds chosen and rejected answers, so the model must be a HuggingFaceDPO.")
        sequences, hidden = self._run(batch)
        states, labels, weights, owners = self._at_supervised(batch, sequences, hidden)
        count = weights.sum()
        divisor = torch.where(count > 0, count, 1)
        if not self.training:
            losses, is_wrong = self._head.score(states, labels)
            [samples] = upload(labels.device, sequences.samples)
            metrics = {"loss": (losses * weights).sum() / divisor, "loss_count": count}
            metrics |= count_answers(samples[owners], torch.ones_like(is_wrong), is_wrong, len(sequences))
            return _EvaluationOutputs(metrics, lambda: self._logits(hidden, sequences.shape))
        outputs = {"loss": self._head.loss(states, labels, weights) / divisor, "loss_count": count}
        if self._router is not None:
            outputs["router_loss"] = (self._router_losses(sequences, hidden)[owners] * weights).sum() / divisor
            outputs["loss"] = outputs["loss"] + self._router.coefficient * outputs["router_loss"]
        return outputs

    def _run(self, batch: Batch) -> tuple[Sequences, Hidden]:
        sequences = self._read(batch)
        return sequences, self._runner(batch, sequences)

    @eager
    def _read(self, batch: Batch) -> Sequences:
        sequences = Sequences(batch, (batch["loss_mask"] != 0) & (batch["labels"] >= 0))
        if sequences.is_packed and self.packed is False:
            raise ConfigError("The batch is packed, but the model has packed=False. Change that, or drop data.packing.")
        longest = int(sequences.lengths.max())
        if longest > (limit := getattr(self.transformer.config, "n_positions", longest)):
            raise ConfigError(
                f"A sample has {longest} tokens, but the model has {limit} positions. "
                f"Set data.packing=dict(capacity={limit}, overflow='truncate')."
            )
        unknown = sequences.tokens[sequences.tokens >= self.vocabulary_size]
        if len(unknown) and not self.has_vision:  # An image's token may have no row.
            raise ConfigError(
                f"The batch has token {unknown[0]}, but the model's embeddings have {self.vocabulary_size} rows. "
                "Use the model's own tokenizer, or name the token in the encoder's added_tokens."
            )
        return sequences

    @eager
    def _at_supervised(self, batch: Batch, sequences: Sequences, hidden: Hidden) -> tuple[Tensor, ...]:
        """For each supervised token: the head's input, the label, its weight, and the number of its sequence."""
        supervised = sequences.supervised
        places, rows, owners = upload(
            hidden.states.device, supervised, hidden.rows[supervised], sequences.owners[supervised]
        )
        states = hidden.states.index_select(0, rows)
        return states, batch["labels"].flatten()[places], batch["loss_mask"].flatten()[places], owners

    @eager
    def _router_losses(self, sequences: Sequences, hidden: Hidden) -> Tensor:
        """The load-balancing loss of each sequence."""
        assert self._router is not None
        places, owners, _ = sequences.real_places()
        rows, members = upload(hidden.states.device, hidden.rows[places], owners)
        return self._router.per_sample([layer[rows] for layer in hidden.router_logits], members, len(sequences))

    def _logits(self, hidden: Hidden, shape: tuple[int, ...]) -> Tensor:
        [rows] = upload(hidden.states.device, np.reshape(hidden.rows, shape))
        with self._autocast(rows.device), torch.set_grad_enabled(hidden.states.requires_grad):
            return self._head.logits(hidden.states[rows])

    @property
    def generates_in_batches(self) -> bool:
        """False where a prompt's answer would depend on the length of the others in its batch."""
        return not self._runner.rope

    def _generate(self, batch: Batch) -> Tensor:
        self._runner.rope.forget_lengths()
        tokens = batch["tokens"]
        mask = torch.ones_like(tokens) if batch.get("attention_mask") is None else batch["attention_mask"]
        inputs = {"input_ids": tokens, **batch.get("token_inputs", {}), **batch.get("image_inputs", {})}
        with kernels_for_changing_shapes(tokens.device):
            generated = self.model.generate(**inputs, attention_mask=mask, **batch["generate"])
        return generated[:, tokens.shape[1] :]

    @eager
    def _check(self, batch: Batch) -> None:
        check_batch(batch)
        has_tiles = batch.get("media") is not None and len(batch["media"])
        if not self.has_vision and (has_tiles or batch.get("image_inputs")):
            raise ConfigError(
                f"This {type(self).__name__} reads text only, but a sample has an image. "
                "Use an image+text model, in HuggingFaceVisionLanguageModel or HuggingFaceDPO."
            )
        if has_tiles:
            raise ConfigError(
                f"{type(self).__name__} needs the tokens and pixels of the model's own processor. "
                "Give the encoder processor=..., in place of tokenizer and image_processor."
            )

    def _zero_from_vision(self) -> Tensor | float:
        """A zero that depends on the vision tower's weights.

        With it, a batch without images, and a layer past the one whose features are used, give a gradient of 0 instead
        of none. So all ranks exchange the same gradients, and the optimizer treats every split of a batch alike.
        """
        parameters = (parameter for module in self._vision_modules for parameter in module.parameters(recurse=False))
        trained = [
            parameter for parameter in parameters if parameter.requires_grad and not is_sharded_tensor(parameter)
        ]
        return torch.cat([parameter.flatten()[:0].float() for parameter in trained]).sum() if trained else 0.0

    def _autocast(self, device: torch.device) -> AbstractContextManager[Any]:
        if not self._autocasts or self.compute_dtype == torch.float32 or torch.is_autocast_enabled(device.type):
            return nullcontext()
        return torch.autocast(device.type, self.compute_dtype)


@MODELS.register_module()
class HuggingFaceVisionLanguageModel(HuggingFaceCausalLM):
    """An image+text model of transformers, fed by `MultiModalTaskEncoder(processor=...)`.

    It takes the arguments of `HuggingFaceCausalLM`, but `packed` is None unless given.
    """

    def __init__(self, pretrained: Any = None, config: Any = None, packed: bool | None = None, **options: Any) -> None:
        super().__init__(pretrained, config, packed, **options)

    def _wants_vision(self, pretrained: object, config: object) -> bool:
        return True


class _EvaluationOutputs(dict[str, Any]):
    """Computes `logits`, which can take gigabytes, only if someone asks for them."""

    def __init__(self, metrics: Any = (), logits: Callable[[], Tensor] | None = None) -> None:
        super().__init__(metrics)
        self._logits = logits

    def __missing__(self, key: str) -> Tensor:
        if key != "logits" or self._logits is None:
            raise KeyError(key)
        return self.setdefault(key, self._logits())

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or (key == "logits" and self._logits is not None)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401
