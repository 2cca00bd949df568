"""How a model of transformers is built for training, and exported again."""

import inspect
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pimm.config.config import Config
from pimm.models.finetuning import FineTunedModel, freeze_parameters, train_in_float32
from pimm.models.lora import check_lora, portable_adapter, with_adapter
from pimm.models.quantization import check_quantize
from pimm.tasks.language.encoders.task_encoder import MultiModalTaskEncoder, build_encoder, find_encoder
from pimm.tasks.language.models import network, saving
from pimm.tasks.language.models.head import OutputHead
from pimm.tasks.language.models.isolation import isolate_samples, probe_tokens
from pimm.tasks.language.models.loading import IMAGE_TEXT_MODEL, TEXT_MODEL, Loaded, Pretrained, adopt_model, new_model
from pimm.tasks.language.models.router import find_router_loss
from pimm.tasks.language.models.runner import Runner
from pimm.tasks.language.models.shapes import tensor_plan, transformer_shape
from pimm.tasks.language.models.vocabulary import VocabularyPlan, embedding_rows, grow_embeddings, plan_vocabulary
from pimm.utils.errors import ConfigError
from pimm.utils.records import recalled, remember
from pimm.utils.seeding import preserved_rng

logger = logging.getLogger("pimm")


_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


class TransformersModel(FineTunedModel):
    """The base of `HuggingFaceCausalLM`, which describes the arguments and adds the forward pass."""

    def __init__(
        self,
        pretrained: str | os.PathLike[str] | nn.Module | None = None,
        config: Any = None,
        packed: bool | None = True,
        dtype: str = "float32",
        gradient_checkpointing: bool = False,
        trust_remote_code: bool = False,
        lora: Mapping[str, Any] | None = None,
        freeze: str | Sequence[str] | None = (),
        float32_weights: bool = True,
        revision: str | None = None,
        quantize: str | None = None,
        encoder: Mapping[str, Any] | MultiModalTaskEncoder | None = None,
    ) -> None:
        super().__init__()
        if dtype not in _DTYPES:
            raise ConfigError(f"dtype={dtype!r} must be 'float32' or 'bfloat16'.")
        if lora is not None:
            check_lora(lora)
        check_quantize(quantize, has_lora=lora is not None)
        self.packed = packed
        self.has_lora = lora is not None
        self.quantize = quantize
        self.float32_weights = float32_weights
        self.source = _source_of(pretrained, revision, quantize)
        self.has_vision = self._wants_vision(pretrained, config)
        self._load_options = (
            IMAGE_TEXT_MODEL if self.has_vision else TEXT_MODEL,
            config,
            _DTYPES[dtype],
            trust_remote_code,
        )

        model, reloadable = self._load(pretrained)
        self.compute_dtype = model.dtype
        frozen = [freeze] if isinstance(freeze, str) else list(freeze or ())
        isolates = packed is not False and _try_to_isolate(model, required=bool(packed))
        if gradient_checkpointing:
            # transformers 5 renamed it, and warns of the old name.
            getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
        self.model = self._make_trainable(model, reloadable, lora, frozen, encoder)
        self._probe(config, isolates)
        if float32_weights:
            train_in_float32(self.model)
        floats = (parameter for parameter in self.parameters() if parameter.is_floating_point())
        self._autocasts = any(parameter.dtype != self.compute_dtype for parameter in floats)
        self.transformer_shape = transformer_shape(self.transformer)
        if self.source is not None and (self.has_lora or frozen):
            self.omit_frozen(self.source.name, reloadable)
        if self.has_vision:
            self._prepare_vision()
        self.train()

    @classmethod
    def defaults_from_run(cls, cfg: Config) -> dict[str, Any]:
        """The training data's encoder, unless a subclass has a constructor that would not take it."""
        parameters = inspect.signature(cls).parameters.values()
        if not any(parameter.name == "encoder" or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            return {}
        return {"encoder": find_encoder(cfg.get("data"))}

    @property
    def transformer(self) -> Any:
        """The transformers model, with any adapters inside it."""
        return self.model.get_base_model() if self.has_lora else self.model

    # Building.

    def _wants_vision(self, pretrained: object, config: object) -> bool:
        return False

    def _load(self, pretrained: object) -> Loaded:
        auto_class, config, dtype, trust_remote_code = self._load_options
        if self.source is not None:
            return self.source.load(auto_class, config or {}, dtype, trust_remote_code)
        if pretrained is None:
            return new_model(auto_class, config, dtype, trust_remote_code)
        if config is not None:
            raise ConfigError("config cannot change a model that is already built. Leave it out.")
        return adopt_model(pretrained)

    def _make_trainable(
        self,
        model: Any,
        reloadable: list[nn.Parameter],
        lora: Mapping[str, Any] | None,
        frozen: list[str],
        encoder: Any,
    ) -> Any:
        adapter = self.source.adapter if self.source else None
        base_rows = embedding_rows(model)
        self._exports_embeddings = adapter is not None and network.holds_embeddings(model, adapter)
        if adapter is not None:
            grow_embeddings(model, network.adapter_rows(model, adapter))
        if adapter is not None and lora is None:
            model = saving.merged(with_adapter(model, adapter)).requires_grad_()
            reloadable.clear()  # The weights are no longer the base's.
        vocabulary = self._plan_vocabulary(model, encoder)
        grow_embeddings(model, vocabulary.size)
        self.vocabulary_size = embedding_rows(model)
        if self.vocabulary_size > base_rows:
            self._exports_embeddings = True
            if reloadable:  # Growing may have replaced the head, and gives the same rows again.
                reloadable += model.get_output_embeddings().parameters()

        trained = model
        if lora is not None:
            settings = lora if adapter is None else network.continued_settings(adapter, lora)
            self._quantize_base(model, settings, reloadable)
            trained = network.adapt(model, settings, adapter, vocabulary.new_tokens, frozen)
        freeze_parameters(model, frozen)
        if self.vocabulary_size > base_rows and not _trains(model.get_input_embeddings()):
            raise ConfigError(
                f"freeze={frozen} keeps the embeddings as they are, so the added tokens cannot be learnt."
            )
        return trained

    def _quantize_base(self, model: Any, lora: Mapping[str, Any], reloadable: list[nn.Parameter]) -> None:
        """The weights that quantized layers replace also leave `reloadable`."""
        if self.quantize is not None:
            network.quantize_base(model, self.quantize, lora)
            kept = set(map(id, model.parameters()))
            reloadable[:] = [parameter for parameter in reloadable if id(parameter) in kept]

    def _plan_vocabulary(self, model: Any, encoder: Any) -> VocabularyPlan:
        # The optimizer state of a run from before records has no place for more rows.
        if encoder is None or recalled("predates_records"):
            return VocabularyPlan(embedding_rows(model), [])
        name = self.source.name if self.source else None
        return VocabularyPlan(*remember("vocabulary", lambda: plan_vocabulary(model, build_encoder(encoder), name)))

    def _probe(self, config: object, isolates: bool) -> None:
        """Run the model on a few tokens, to learn what its head and its routers do."""
        model = self.transformer

        def probe(**arguments: Any) -> Any:
            return model.eval()(input_ids=probe_tokens(model), use_cache=False, **arguments)

        is_router_off = isinstance(config, Mapping) and config.get("output_router_logits") is False
        with preserved_rng():
            self._head = OutputHead(model, probe)
            self._router = None if is_router_off else find_router_loss(model, probe)
        self._runner = Runner(model, self._head, isolates, has_router=self._router is not None)

    def _prepare_vision(self) -> None:
        text = {*self.transformer.get_decoder().modules(), *self.transformer.get_output_embeddings().modules()}
        self._vision_modules = [module for module in self.model.modules() if module not in text]
        # FSDP2 reduces the first layer's gradients later if its input needs none, as on a rank that has no image.
        self.transformer.get_input_embeddings().register_forward_hook(_require_gradient)
        self.shard_blocks = self._decoder_blocks

    def _decoder_blocks(self) -> list[nn.Module]:
        """The blocks that FSDP2 gathers one at a time. The vision tower is not among them: some ranks may skip it."""
        lists = (child for child in self.transformer.get_decoder().children() if isinstance(child, nn.ModuleList))
        return [block for blocks in lists for block in blocks]

    def tensor_plan(self, ranks: int) -> dict[str, str]:
        """The layers that `parallel.tensor` splits."""
        if self.quantize is not None:
            raise ConfigError(f"parallel.tensor={ranks} cannot split weights with quantize={self.quantize!r}.")
        decoder = self.transformer.get_decoder()
        prefix = next(name for name, module in self.named_modules() if module is decoder)
        return {f"{prefix}.{key}": style for key, style in tensor_plan(self.transformer, ranks).items()}

    # Exporting.

    def export(self, folder: Path, adapter: bool = False, encoder: MultiModalTaskEncoder | None = None) -> None:
        """Write the model for `from_pretrained` with LoRA merged into it, or the `adapter` alone for peft.

        The tokenizer or processor is that of `encoder`, the run's `MultiModalTaskEncoder`, else the pretrained one.
        """
        if adapter and not self.has_lora:
            raise ConfigError("--adapter needs a model with lora=dict(...). Leave it out for the whole model.")
        saving.save_tokenizer(folder, encoder, self.source.name if self.source else None)
        generation_config = saving.generation_config(self.transformer.generation_config, encoder)
        if not adapter:
            model = self._merged_into_full_base() if self.quantize is not None else self.merge_adapter()
            model.generation_config = generation_config
            model.save_pretrained(folder)
            return
        portable = portable_adapter(self.model, self._exports_embeddings)
        if self.source is not None:
            portable.config.base_model_name_or_path = self.source.name
            portable.config.revision = self.source.revision
        saving.save_adapter(portable, folder)
        generation_config.save_pretrained(folder)

    def merge_adapter(self) -> Any:
        """Become the model that an export holds, with any adapter merged and all weights in `dtype`, and return it."""
        if self.has_lora:
            self.model = saving.merged(self.model)
            self.has_lora = False
        if self._autocasts:
            self._cast(self.model)
            self._autocasts = False
        self._omitted.clear()
        return self.model

    def _merged_into_full_base(self) -> Any:
        base = self._load(None).model
        grow_embeddings(base, self.vocabulary_size)
        model = saving.merged(with_adapter(base, portable_adapter(self.model, self._exports_embeddings)))
        self._cast(model)
        return model

    def _cast(self, model: nn.Module) -> None:
        for parameter in model.parameters():
            parameter.data = parameter.data.to(self.compute_dtype)


def _source_of(pretrained: object, revision: str | None, quantize: str | None) -> Pretrained | None:
    if isinstance(pretrained, str | os.PathLike):
        return Pretrained(pretrained, revision)
    if revision is not None or quantize is not None:
        raise ConfigError("revision and quantize need pretrained to be a name on the Hub or a folder.")
    return None


def _trains(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _require_gradient(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
    if torch.is_grad_enabled() and not output.requires_grad:
        return output.requires_grad_().clone()
    return output


def _try_to_isolate(model: Any, required: bool) -> bool:
    reason = isolate_samples(model)
    if reason is None:
        return True
    problem = f"{type(model).__name__} cannot keep the samples of a pack apart: {reason}."
    if required:
        raise ConfigError(f"{problem} Set packed=None to run each pack as a few padded batches, or packed=False.")
    logger.warning(f"{problem} It trains on padded batches, a few for each pack, which is slower.")
    return False
