"""Keeps the samples of a pack apart in a Hugging Face model, and finds the models in which that fails.

The model's attention is replaced through `AttentionInterface`. That is not enough where tokens also mix in another way
(convolution, recurrence), or where a layer ignores the interface. So a small pack is run through the model: no gradient
may flow from one sample to another, and each must get the logits that the unchanged model gives it alone.
"""

import inspect
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pimm.tasks.language.models.attention import packed_attention
from pimm.tasks.language.models.host import eager, segment_positions
from pimm.utils.attention import kernels_for_changing_shapes
from pimm.utils.seeding import preserved_rng

_IMPLEMENTATION = "pimm_packed"
_LAYER_TYPES = {"full_attention", "sliding_attention"}
_UNSUPPORTED = ("softcap", "s_aux", "position_bias", "head_mask")
_PROBE_LENGTHS = (5, 7)
_FIRST = slice(_PROBE_LENGTHS[0])
_SECOND = slice(_PROBE_LENGTHS[0], None)

_windows_seen: ContextVar[list[int | None] | None] = ContextVar("windows_seen", default=None)


class _Leak(Exception):
    """Why a model cannot be packed."""


@dataclass(frozen=True)
class Packing:
    """The sequences that one row of tokens holds.

    Where they share prefixes, the row has each prefix once. Then `sources` has the row's position for each token of
    the whole sequences, and `computed` the token of those for each position of the row.
    """

    lengths: tuple[int, ...]
    sources: Tensor | None = None
    computed: Tensor | None = None


def packed_arguments(packing: Packing, positions: Tensor) -> dict[str, Any]:
    """What to pass to an isolated model beside the tokens of a pack."""
    # A mask of four dimensions is taken as ready, which stops the model from building one of the pack's square.
    placeholder = torch.ones(1, 1, 1, positions.shape[-1], dtype=torch.bool, device=positions.device)
    return {"position_ids": positions, "attention_mask": placeholder, "pimm_packing": packing}


def probe_tokens(model: Any) -> Tensor:
    """A few tokens to try `model` on, as one row."""
    vocabulary = model.config.get_text_config().vocab_size
    tokens = (torch.arange(sum(_PROBE_LENGTHS), device=model.device)[None] * 7 + 3) % vocabulary
    for name in ("image_token_id", "video_token_id"):
        if isinstance(reserved := getattr(model.config, name, None), int):
            tokens[tokens == reserved] = 2
    return tokens


def isolate_samples(model: Any) -> str | None:
    """Make `model` accept `packed_arguments`, or say why it cannot. Other calls to it work as before."""
    from transformers import AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import sdpa_mask

    AttentionInterface.register(_IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(_IMPLEMENTATION, sdpa_mask)
    model.eval()
    text = _text_model(model)
    implementation = text.config._attn_implementation
    try:
        _check_architecture(text)
        with preserved_rng():
            _switch_and_probe(model, text)
    except _Leak as reason:
        if text.config._attn_implementation != implementation:
            text.set_attn_implementation(implementation)
        return str(reason)
    return None


def _text_model(model: Any) -> Any:
    """The part that sees the pack. A vision tower keeps its own attention."""
    return model if model.config.get_text_config() is model.config else model.get_decoder()


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    """Takes (batch, heads, positions, d) and returns (batch, positions, heads, d), as the interface asks."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    packing = options.pop("pimm_packing", None)
    if packing is None:
        with kernels_for_changing_shapes(query.device):
            return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    return _attend_within(packing, query, key, value, options), None


@eager
def _attend_within(packing: Packing, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
    window = options.get("sliding_window")
    if (seen := _windows_seen.get()) is not None:
        seen.append(window)
        if extra := [name for name in _UNSUPPORTED if options.get(name) is not None]:
            raise _Leak(f"its attention uses {extra[0]}, which packed attention lacks")
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    if packing.sources is not None:
        query, key, value = (x.index_select(0, packing.sources) for x in (query, key, value))
    dropout = options.get("dropout", 0.0)
    output = packed_attention(query, key, value, packing.lengths, True, options.get("scaling"), dropout, window)
    if packing.computed is not None:
        output = output.index_select(0, packing.computed)
    return output[None]


def _check_architecture(model: Any) -> None:
    """What a short probe could miss: mixing that starts at a distance, or whose weights are still zero."""
    if others := sorted(set(getattr(model.config, "layer_types", None) or ()) - _LAYER_TYPES):
        raise _Leak(f"it has layers of type {others[0]}")
    if any(isinstance(module, nn.Conv1d | nn.RNNBase) for module in model.modules()):
        raise _Leak("it mixes tokens by convolution or recurrence")
    if not model._can_set_attn_implementation():
        raise _Leak("its attention cannot be replaced")


def _switch_and_probe(model: Any, text: Any) -> None:
    inputs = _probe_inputs(model, has_images=text is not model)
    samples = [{key: row[:, part] for key, row in inputs.items()} for part in (_FIRST, _SECOND)]
    with torch.no_grad():
        alone = torch.cat([model(**sample, use_cache=False).logits for sample in samples], 1)
    text.set_attn_implementation(_IMPLEMENTATION)
    windows: list[int | None] = []
    token = _windows_seen.set(windows)
    try:
        logits, crossing = _run_pack(model, inputs)
    except (TypeError, ValueError, RuntimeError) as error:
        raise _Leak(f"it does not run with packed attention ({error})") from error
    finally:
        _windows_seen.reset(token)
    _check_windows(text.config, windows)
    if crossing.count_nonzero():
        raise _Leak("one sample's logits depend on the other's tokens")
    tolerance = 1e-3 if model.dtype == torch.float32 else 0.1
    if not (logits - alone).float().norm() <= tolerance * alone.float().norm():
        raise _Leak("a sample's logits in a pack differ from those that it gets alone")


def _probe_inputs(model: Any, has_images: bool) -> dict[str, Tensor]:
    inputs = {"input_ids": probe_tokens(model)}
    if has_images:  # Some models let the tokens of an image see one another, and find them by these marks.
        _, positions = segment_positions(_PROBE_LENGTHS, model.device)
        is_image = (positions[None] % 4 > 0).long()
        known = inspect.signature(model.forward).parameters
        inputs |= {name: is_image for name in ("token_type_ids", "mm_token_type_ids") if name in known}
    return inputs


def _check_windows(config: Any, windows: list[int | None]) -> None:
    """`windows` has the sliding window of each call that reached the packed attention."""
    if len(windows) < config.num_hidden_layers:
        raise _Leak("not all of its layers use the attention that they are given")
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"]
    if getattr(config, "sliding_window", None) and "sliding_attention" in layer_types and not any(windows):
        raise _Leak("its sliding window lives in the mask alone")


def _run_pack(model: Any, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The logits of the probe, and the gradient of its second sample's logits at its first sample's embeddings."""
    leaves = []

    def make_leaf(module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        leaves.append(output.detach().requires_grad_())
        return leaves[-1].clone()

    _, positions = segment_positions(_PROBE_LENGTHS, model.device)
    arguments = packed_arguments(Packing(_PROBE_LENGTHS), positions[None])
    with model.get_input_embeddings().register_forward_hook(make_leaf), torch.enable_grad():
        logits = model(**inputs, use_cache=False, **arguments).logits
        (gradient,) = torch.autograd.grad(logits[:, _SECOND].float().square().sum(), leaves[0])
    return logits.detach(), gradient[:, _FIRST]
