"""Trains the language and image+text models of transformers, on padded or packed batches."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pimm.models.builder import MODELS
from pimm.models.finetuning import FineTunedModel, add_lora, freeze_parameters, train_in_float32
from pimm.tasks.language.models.head import OutputHead
from pimm.tasks.language.models.isolation import isolate_samples, packed_arguments, probe_tokens
from pimm.tasks.language.models.loading import load_model, merged, save_model, tensor_plan, transformer_shape
from pimm.tasks.language.models.router import find_router_loss
from pimm.tasks.language.models.rows import Rows
from pimm.tasks.language.models.tokens import check_batch, count_answers
from pimm.utils.errors import ConfigError
from pimm.utils.seeding import preserved_rng

logger = logging.getLogger("pimm")

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


@MODELS.register_module()
class HuggingFaceCausalLM(FineTunedModel):
    """Wraps `pretrained` (a hub name, a folder or a model object), or a new model made from `config`.

    `config` is `dict(model_type="llama", ...)`; beside a name it holds changes to that model's config. `lora` holds the
    arguments of peft's `LoraConfig`, and `freeze` parts of the names of parameters that do not train. With
    `dtype="bfloat16"` the model computes in that type, but what trains is held in float32 unless `float32_weights` is
    False. A model that cannot be shown to keep the samples of a pack apart is refused with `packed=True`, and pads them
    with `packed=None`. The model stays usable as `.model`.
    """

    auto_class = "AutoModelForCausalLM"
    generates = True

    def __init__(
        self,
        pretrained: Any = None,
        config: Any = None,
        packed: bool | None = True,
        dtype: str = "float32",
        gradient_checkpointing: bool = False,
        trust_remote_code: bool = False,
        lora: Any = None,
        freeze: Sequence[str] = (),
        float32_weights: bool = True,
    ) -> None:
        super().__init__()
        if dtype not in _DTYPES:
            raise ConfigError(f"dtype={dtype!r} must be 'float32' or 'bfloat16'.")
        options = dict(dtype=_DTYPES[dtype], trust_remote_code=trust_remote_code)
        model, loaded = load_model(self.auto_class, pretrained, config, **options)
        self.packed, self.compute_dtype, self.has_lora = packed, model.dtype, lora is not None
        self._isolates = packed is not False and _try_to_isolate(model, required=bool(packed))
        if gradient_checkpointing:
            # transformers 5 renamed it, and warns of the old name.
            getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
        words = [freeze] if isinstance(freeze, str) else list(freeze or ())
        self.model = model if lora is None else add_lora(model, lora, exclude=words)
        freeze_parameters(model, words)

        def probe(**arguments: Any) -> Any:
            return model.eval()(input_ids=probe_tokens(model), use_cache=False, **arguments)

        with preserved_rng():
            self._head = OutputHead(model, probe)
            is_off = isinstance(config, Mapping) and config.get("output_router_logits") is False
            self._router = None if is_off else find_router_loss(model, probe)
        if float32_weights:
            train_in_float32(model)
        self._autocasts = any(parameter.dtype != self.compute_dtype for parameter in model.parameters())
        self.transformer_shape = transformer_shape(model)
        if loaded and (self.has_lora or words):
            self.omit_frozen(os.fspath(pretrained), loaded)
        self.train()

    @property
    def _transformer(self) -> Any:
        """The transformers model, with any adapters inside it."""
        return self.model.get_base_model() if self.has_lora else self.model

    def tensor_plan(self, ranks: int) -> dict[str, str]:
        """The layers that `parallel.tensor` splits."""
        decoder = self._transformer.get_decoder()
        prefix = next(name for name, module in self.named_modules() if module is decoder)
        return {f"{prefix}.{key}": style for key, style in tensor_plan(self._transformer, ranks).items()}

    def forward(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        """`loss` over the supervised tokens, and their `loss_count`. In evaluation, more for `AnswerEvaluator`.

        A batch of one prompt with the key "generate", the options of transformers' `generate`, gives the new tokens as
        `generated`. That goes through here because a sharded model has its weights only within `forward`.
        """
        check_batch(batch)
        images = self._image_inputs(batch)
        by_token = {"input_ids": batch["tokens"], **batch.get("token_inputs", {})}
        with self._autocast(batch["tokens"].device):
            if "generate" in batch:
                mask = torch.ones_like(batch["tokens"])
                tokens = self.model.generate(**by_token, **images, attention_mask=mask, **batch["generate"])
                return {"generated": tokens[:, mask.shape[1] :]}
            weights = (batch["loss_mask"] * (batch["labels"] >= 0)).flatten()
            supervised = weights.nonzero()[:, 0]  # The one wait for the device, before the layers are queued.
            rows = Rows(batch)
            hidden, router_logits = self._run(rows, by_token, images, batch.get("attention_mask"))
            chosen = hidden.flatten(0, 1).index_select(0, supervised)
            labels, weights, samples = (x.flatten()[supervised] for x in (batch["labels"], weights, rows.samples))
            count = weights.sum()
            shares = weights / torch.where(count > 0, count, 1)
            if not self.training:
                losses, is_wrong = self._head.score(chosen, labels)
                figures = {"loss": (losses * shares).sum(), "loss_count": count}
                figures |= count_answers(samples, torch.ones_like(is_wrong), is_wrong, len(rows.lengths))
                return _EvaluationOutputs(figures, lambda: self._logits(hidden))
            outputs = {"loss": self._head.loss(chosen, labels, weights) / torch.where(count > 0, count, 1)}
        if self._router is not None:
            balance = self._router.per_sample(router_logits, rows.real_samples(), len(rows.lengths))
            outputs["router_loss"] = (balance[samples] * shares).sum()
            outputs["loss"] = outputs["loss"] + self._router.coefficient * outputs["router_loss"]
        return outputs | {"loss_count": count}

    def _image_inputs(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        if batch.get("image_inputs") or (batch.get("media") is not None and len(batch["media"])):
            raise ConfigError(
                "HuggingFaceCausalLM reads text only, but a sample has an image. Use HuggingFaceVisionLanguageModel."
            )
        return {}

    def _autocast(self, device: torch.device) -> AbstractContextManager[Any]:
        if not self._autocasts or self.compute_dtype == torch.float32 or torch.is_autocast_enabled(device.type):
            return nullcontext()
        return torch.autocast(device.type, self.compute_dtype)

    def _logits(self, hidden: Tensor) -> Tensor:
        with self._autocast(hidden.device), torch.set_grad_enabled(hidden.requires_grad):
            return self._head.logits(hidden)

    def _run(self, rows: Rows, by_token: dict[str, Any], images: Mapping[str, Any], mask: Any) -> tuple[Tensor, Any]:
        """The head's input and each router's logits, both laid out as the batch is."""
        model, longest = self._transformer, max(rows.lengths)
        if longest > (limit := getattr(model.config, "n_positions", longest)):
            raise ConfigError(
                f"A sample has {longest} tokens, but the model has {limit} positions. "
                f"Set data.packing=dict(capacity={limit}, overflow='truncate')."
            )
        if rows.params is not None and self.packed is False:
            raise ConfigError("The batch is packed, but the model has packed=False. Change that, or drop data.packing.")
        unpacks = rows.params is not None and not self._isolates
        if rows.params is None:
            inputs = by_token | {"attention_mask": mask}
        elif unpacks:
            inputs = {key: rows.unpack(values) for key, values in by_token.items()}
            inputs["attention_mask"] = rows.unpack(rows.real_samples()[None] < len(rows.lengths)).long()
        else:
            inputs = by_token | packed_arguments(rows.params, rows.packed_positions(model, by_token, images))
        if self._router is not None:
            inputs["output_router_logits"] = self.training
        hidden, outputs = self._head.run(model, **inputs, **images, use_cache=False)
        router_logits = getattr(outputs, "router_logits", None) or ()
        if unpacks:
            router_logits = [rows.repack(layer.view(*hidden.shape[:2], -1)) for layer in router_logits]
            hidden = rows.repack(hidden)
        return hidden, router_logits

    def export(self, folder: Path, adapter: bool = False, encoder: Any = None) -> None:
        """Write the model for `from_pretrained` with LoRA merged into it, or the `adapter` alone for peft.

        The tokenizer or processor is that of `encoder`, the run's `MultiModalTaskEncoder`, else the pretrained one.
        """
        if adapter and not self.has_lora:
            raise ConfigError("--adapter needs a model with lora=dict(...). Leave it out for the whole model.")
        model = self.model if adapter else merged(self.model) if self.has_lora else self.model
        for parameter in model.parameters() if self._autocasts and not adapter else ():
            parameter.data = parameter.data.to(self.compute_dtype)
        save_model(model, folder, encoder)


@MODELS.register_module()
class HuggingFaceVisionLanguageModel(HuggingFaceCausalLM):
    """An image+text model of transformers, fed by `MultiModalTaskEncoder(processor=...)`.

    It takes the arguments of `HuggingFaceCausalLM`, but `packed` is None unless given.
    """

    auto_class = "AutoModelForImageTextToText"

    def __init__(self, pretrained: Any = None, config: Any = None, packed: bool | None = None, **options: Any) -> None:
        super().__init__(pretrained, config, packed, **options)
        text = {*self._transformer.get_decoder().modules(), *self._transformer.get_output_embeddings().modules()}
        self._vision_modules = [module for module in self.model.modules() if module not in text]
        # FSDP2 reduces the first layer's gradients later if its input needs none, as on a rank that has no image.
        self._transformer.get_input_embeddings().register_forward_hook(_require_gradient)

    def forward(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        outputs = super().forward(batch)
        if self.training and "loss" in outputs:
            # A batch without images, and a layer past the one whose features are used, give a gradient of 0 instead of
            # none. So all ranks exchange the same gradients, and the optimizer treats every split of a batch alike.
            own = (parameter for module in self._vision_modules for parameter in module.parameters(recurse=False))
            whole = (parameter for parameter in own if not hasattr(parameter, "to_local"))  # Not sharded apart.
            if nothing := [parameter.flatten()[:0].float() for parameter in whole if parameter.requires_grad]:
                outputs["loss"] = outputs["loss"] + torch.cat(nothing).sum()
        return outputs

    def shard_blocks(self) -> list[nn.Module]:
        """The blocks that FSDP2 gathers one at a time. The vision tower is not among them: some ranks may skip it."""
        lists = (child for child in self._transformer.get_decoder().children() if isinstance(child, nn.ModuleList))
        return [block for blocks in lists for block in blocks]

    def _image_inputs(self, batch: Mapping[str, Any]) -> Mapping[str, Any]:
        if batch.get("media") is not None and len(batch["media"]):
            raise ConfigError(
                "HuggingFaceVisionLanguageModel needs the tokens and pixels of the model's own processor. "
                "Give the encoder processor=..., in place of tokenizer and image_processor."
            )
        return batch.get("image_inputs", {})


class _EvaluationOutputs(dict[str, Any]):
    """Computes `logits`, which can take gigabytes, only if someone asks for them."""

    def __init__(self, figures: Any = (), logits: Callable[[], Tensor] | None = None) -> None:
        super().__init__(figures)
        self._logits = logits

    def __missing__(self, key: str) -> Tensor:
        if key != "logits" or self._logits is None:
            raise KeyError(key)
        return self.setdefault(key, self._logits())

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or (key == "logits" and self._logits is not None)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def _require_gradient(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
    return output.requires_grad_().clone() if torch.is_grad_enabled() and not output.requires_grad else output


def _try_to_isolate(model: Any, required: bool) -> bool:
    reason = isolate_samples(model)
    if reason is None:
        return True
    problem = f"{type(model).__name__} cannot keep the samples of a pack apart: {reason}."
    if required:
        raise ConfigError(f"{problem} Train it on padded batches: set packed=False, and leave out data.packing.")
    logger.warning(f"{problem} It trains on padded batches: the samples of each pack get a row each.")
    return False
