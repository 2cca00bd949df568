"""Direct preference optimization (Rafailov et al., 2023, arXiv 2305.18290, equation 7).

    reward = beta * (log p(answer) - log p_reference(answer))
    loss   = -log sigmoid(reward of the chosen answer - reward of the rejected one)

A pair's prompt runs through the layers once, and the head runs a chunk of answer tokens at a time.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pimm.engines.hooks.default import HookBase
from pimm.models.builder import MODELS
from pimm.tasks.language.models.host import eager, upload
from pimm.tasks.language.models.hugging_face import Batch, HuggingFaceCausalLM
from pimm.tasks.language.models.reference import REFERENCE_ONLY, Reference
from pimm.tasks.language.models.runner import Hidden
from pimm.tasks.language.models.sequences import Sequences
from pimm.utils.errors import ConfigError
from pimm.utils.records import current_records, recording, remember

#: The initialisations with which a new adapter changes nothing.
_NEUTRAL_INITS = (True, "gaussian")


@MODELS.register_module()
class HuggingFaceDPO(HuggingFaceCausalLM, HookBase):
    """Trains a language or image+text model of transformers to prefer `chosen` answers to `rejected` ones.

    It is fed by `PreferenceEncoder`. The reference is `pretrained`, so the first loss is ln 2. With a new LoRA adapter
    that is the model with the adapter off. Otherwise its log-probabilities are computed before the first step, and
    cached. Dropout is off, as in TRL. The outputs are `loss`, `reward_chosen`, `reward_rejected`, `reward_margin` and
    `reward_accuracy`, each a mean over pairs.

    Args:
        pretrained: As for `HuggingFaceCausalLM`, whose other arguments this takes too. `packed` is None unless given.
        beta: How strongly the model is held near the reference. Usual values are 0.05 to 0.5.
    """

    def __init__(self, pretrained: Any = None, beta: float = 0.1, packed: bool | None = None, **options: Any) -> None:
        if not beta > 0:
            raise ConfigError(f"beta={beta} must be above 0.")
        lora = options.get("lora")
        if isinstance(lora, Mapping) and lora.get("lora_dropout"):
            raise ConfigError("lora_dropout would make the rewards random, so HuggingFaceDPO has none. Leave it out.")
        untouched = copy.deepcopy(pretrained) if isinstance(pretrained, nn.Module) else pretrained
        random_state = torch.get_rng_state()
        super().__init__(pretrained, packed=packed, **options)
        self.beta = beta
        _turn_dropout_off(self.model)
        self.reference: Reference | None = None
        if not self._is_reference_without_adapter():
            self.initial_checksum = self._checksum(name for name, _ in self.named_parameters())
            recorded = remember("reference_checksum", lambda: self.initial_checksum)
            arguments = dict(options, pretrained=untouched, packed=packed)
            rebuild = partial(_rebuild, arguments, random_state, dict(current_records()), recorded)
            self.reference = Reference(rebuild, recorded)

    def _wants_vision(self, pretrained: object, config: object) -> bool:
        if self.source is not None:
            return self.source.has_vision()
        config = getattr(pretrained, "config", config)
        return "vision_config" in config if isinstance(config, Mapping) else hasattr(config, "vision_config")

    def _is_reference_without_adapter(self) -> bool:
        if not self.has_lora or (self.source is not None and self.source.adapter is not None):
            return False
        settings = self.model.peft_config["default"]
        return settings.init_lora_weights in _NEUTRAL_INITS and settings.bias == "none"

    def before_train(self) -> None:
        trainer = self.trainer
        if trainer.cfg.test_only:
            return
        if trainer.cfg.get("weight") and not trainer.global_step:
            raise ConfigError(
                f"weight={trainer.cfg.weight!r} would start DPO away from its reference, which is pretrained. "
                "Export that run, and give the export as pretrained."
            )
        if self.reference is not None:
            self.reference.prepare(trainer)

    def _outputs(self, batch: Batch) -> dict[str, Tensor]:
        if "pair_key" not in batch:
            raise ConfigError(
                "HuggingFaceDPO needs pairs. Give its datasets encoder=dict(type='PreferenceEncoder', ...)."
            )
        sequences, hidden = self._run(batch)
        log_probs = self._log_probs(batch, sequences, hidden)
        if batch.get(REFERENCE_ONLY):
            return {"log_probs": log_probs}
        rewards = self.beta * (log_probs - self._reference_log_probs(batch, sequences))
        chosen, rejected = rewards.unbind(dim=1)
        margins = chosen - rejected
        outputs = {
            "loss": -functional.logsigmoid(margins).mean(),
            "loss_count": margins.new_full((), len(margins)),
            "supervised_tokens": margins.new_full((), len(sequences.supervised)),
            "reward_chosen": chosen.detach().mean(),
            "reward_rejected": rejected.detach().mean(),
            "reward_margin": margins.detach().mean(),
            "reward_accuracy": (margins > 0).float().mean(),
        }
        if self._router is not None and self.training:
            # The mean over each pair's sequences, and then over the pairs.
            [pairs] = upload(margins.device, sequences.samples)
            members = pairs == torch.arange(len(margins), device=margins.device)[:, None]
            by_pair = (members * self._router_losses(sequences, hidden)).sum(dim=1) / members.sum(dim=1)
            outputs["router_loss"] = by_pair.mean()
            outputs["loss"] = outputs["loss"] + self._router.coefficient * outputs["router_loss"]
        return outputs

    @eager
    def _log_probs(self, batch: Batch, sequences: Sequences, hidden: Hidden) -> Tensor:
        """(pairs, 2): the log-probabilities of the chosen and the rejected answers."""
        states, labels, weights, owners = self._at_supervised(batch, sequences, hidden)
        by_token = -self._head.cross_entropies(states, labels) * weights
        pairs, numbers = upload(states.device, sequences.samples, sequences.numbers)
        answers = 2 * pairs + (numbers >= batch["chosen_sequences"])
        # A masked sum, since `index_add` on a GPU adds in any order.
        members = answers[owners] == torch.arange(2 * (sequences.samples[-1] + 1), device=states.device)[:, None]
        return torch.where(members, by_token, 0).sum(dim=1).view(-1, 2)

    @torch.no_grad()
    def _reference_log_probs(self, batch: Batch, sequences: Sequences) -> Tensor:
        if self.reference is not None:
            return self.reference.log_probs(batch)
        with _adapter_off(self.model):
            return self._log_probs(batch, sequences, self._runner(batch, sequences))


def _rebuild(arguments: dict[str, Any], random_state: Tensor, records: dict[str, Any], checksum: int) -> nn.Module:
    """The model as it was before training."""
    with torch.random.fork_rng([]), recording(records):
        torch.set_rng_state(random_state)
        model = HuggingFaceDPO(**arguments)
    if model.initial_checksum != checksum:
        raise ConfigError(
            f"pretrained={arguments['pretrained']!r}, which is the run's reference, has changed since the run began. "
            "Put the earlier weights back."
        )
    return model.requires_grad_(False).eval()


def _turn_dropout_off(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        if isinstance(getattr(module, "attention_dropout", None), float):
            module.attention_dropout = 0.0  # type: ignore[assignment]


@contextmanager
def _adapter_off(adapted: nn.Module) -> Iterator[None]:
    """Sets the flag that peft's `disable_adapter` does.

    That also freezes and thaws the adapter, which undoes what a hook has frozen, and under FSDP2 leaves the gathered
    weights of the forward pass before it without gradients.
    """
    layers: list[Any] = [module for module in adapted.modules() if hasattr(type(module), "disable_adapters")]
    for layer in layers:
        layer._disable_adapters = True
    try:
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False
