"""Keeps the samples of a pack apart in a Hugging Face model, and refuses models in which that fails.

The model's attention is replaced through `AttentionInterface`. That is not enough where tokens also mix in another way
(convolution, recurrence), or where a layer ignores the interface. So a small pack is run through the model: no gradient
may flow from one sample to another, and each must get the logits that the unchanged model gives it alone.
"""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from pimm.models.sequence.attention import packed_attention
from pimm.models.sequence.tokens import segment_positions
from pimm.utils.errors import ConfigError
from pimm.utils.packed import PackedSeqParams
from pimm.utils.seeding import preserved_rng

_IMPLEMENTATION = "pimm_packed"
_LAYER_TYPES = {"full_attention", "sliding_attention"}
_UNSUPPORTED = ("softcap", "s_aux", "position_bias", "head_mask")
_PROBE_LENGTHS = (5, 7)

_windows_seen: ContextVar[list[int | None] | None] = ContextVar("windows_seen", default=None)


class _Leak(Exception):
    """Why a model cannot be packed."""


def packed_arguments(params: PackedSeqParams, positions: Tensor) -> dict[str, Any]:
    """What to pass to an isolated model beside the tokens of a pack."""
    # A mask of four dimensions is taken as ready, which stops the model from building one of the pack's square.
    stand_in = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=positions.device)
    return {"position_ids": positions, "attention_mask": stand_in, "packed_seq_params": params}


def isolate_samples(model: Any) -> None:
    """Make `model` accept `packed_arguments`, or raise `ConfigError`. Other calls to it work as before."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    AttentionInterface.register(_IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(_IMPLEMENTATION, sdpa_mask)
    model.eval()
    try:
        _check_architecture(model)
        with preserved_rng():
            _switch_and_probe(model)
    except _Leak as reason:
        raise ConfigError(
            f"{type(model).__name__} cannot keep the samples of a pack apart: {reason}. "
            "Train it on padded batches: set packed=False, and leave out data.packing."
        ) from reason.__cause__


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    """Takes (batch, heads, positions, d) and returns (batch, positions, heads, d), as the interface asks."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    params = options.pop("packed_seq_params", None)
    if params is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    window = options.get("sliding_window")
    if (seen := _windows_seen.get()) is not None:
        seen.append(window)
        if extra := [name for name in _UNSUPPORTED if options.get(name) is not None]:
            raise _Leak(f"its attention uses {extra[0]}, which packed attention lacks")
    rows = [x[0].transpose(0, 1) for x in (query, key, value)]
    scale, dropout = options.get("scaling"), options.get("dropout", 0.0)
    return packed_attention(rows[0], rows[1], rows[2], params, True, scale, dropout, window)[None], None


def _check_architecture(model: Any) -> None:
    """What a short probe could miss: mixing that starts at a distance, or whose weights are still zero."""
    if others := sorted(set(getattr(model.config, "layer_types", None) or ()) - _LAYER_TYPES):
        raise _Leak(f"it has layers of type {others[0]}")
    if any(isinstance(module, nn.Conv1d | nn.RNNBase) for module in model.modules()):
        raise _Leak("it mixes tokens by convolution or recurrence")
    if not model._can_set_attn_implementation():
        raise _Leak("its attention cannot be replaced")


def _switch_and_probe(model: Any) -> None:
    vocabulary, device = model.get_input_embeddings().num_embeddings, model.device
    tokens = (torch.arange(sum(_PROBE_LENGTHS), device=device)[None] * 7 + 3) % vocabulary
    with torch.no_grad():
        alone = torch.cat(
            [model(input_ids=part, use_cache=False).logits for part in tokens.split(_PROBE_LENGTHS, 1)], 1
        )
    model.set_attn_implementation(_IMPLEMENTATION)
    windows: list[int | None] = []
    token = _windows_seen.set(windows)
    try:
        logits, crossing = _run_pack(model, tokens)
    except (TypeError, ValueError, RuntimeError) as error:
        raise _Leak(f"it does not run with packed attention ({error})") from error
    finally:
        _windows_seen.reset(token)
    config = model.config
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    if len(windows) < config.num_hidden_layers:
        raise _Leak("not all of its layers use the attention that they are given")
    if getattr(config, "sliding_window", None) and "sliding_attention" in kinds and not any(windows):
        raise _Leak("its sliding window lives in the mask alone")
    if crossing.count_nonzero():
        raise _Leak("one sample's logits depend on the other's tokens")
    tolerance = 1e-3 if model.dtype == torch.float32 else 0.1
    if not (logits - alone).float().norm() <= tolerance * alone.float().norm():
        raise _Leak("a sample's logits depend on its place in the pack")


def _run_pack(model: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """The logits of the probe, and the gradient of its second sample's logits at its first sample's embeddings."""
    leaves = []

    def make_leaf(module: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        leaves.append(output.detach().requires_grad_())
        return leaves[-1].clone()

    positions = segment_positions(_PROBE_LENGTHS, tokens.device)[1][None]
    arguments = packed_arguments(PackedSeqParams.from_lengths(_PROBE_LENGTHS), positions)
    with model.get_input_embeddings().register_forward_hook(make_leaf), torch.enable_grad():
        logits = model(input_ids=tokens, use_cache=False, **arguments).logits
        (gradient,) = torch.autograd.grad(logits[:, _PROBE_LENGTHS[0] :].float().square().sum(), leaves[0])
    return logits.detach(), gradient[:, : _PROBE_LENGTHS[0]]
