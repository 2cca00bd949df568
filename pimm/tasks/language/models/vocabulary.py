"""Fits a model's embeddings to the training data's tokenizer, and finds the rows that must train even under LoRA.

Those are the rows of added tokens, and of chat tokens that a base model has never seen. An unseen token's row in the
head is nearly that of every other unseen one, so no hidden state could single it out, and the model could not stop.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pimm.tasks.language.encoders.messages import Message
from pimm.tasks.language.encoders.pretrained import from_pretrained
from pimm.tasks.language.encoders.samples import ConversationSample, ImageTextSample
from pimm.tasks.language.encoders.task_encoder import MultiModalTaskEncoder
from pimm.tasks.language.encoders.text import ChatTokenizer
from pimm.tasks.language.hub import find_file, pinned_revision
from pimm.utils.errors import ConfigError

_SAME_DIRECTION = 0.99  # The cosine from which two rows count as copies of one untrained row.
_ROWS_AT_ONCE = 8192

_QUESTION: Message = {"role": "user", "content": "a"}
_ANSWER: Message = {"role": "assistant", "content": "b"}
_CALL: Message = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"x": 1}}]}
_TRIAL_CHATS = ([_QUESTION, _ANSWER], [_QUESTION, _CALL, {"role": "tool", "content": "c"}, _ANSWER])


class VocabularyPlan(NamedTuple):
    """The rows that the embeddings need, and the tokens whose rows have yet to be learnt."""

    size: int
    new_tokens: list[int]


def embedding_rows(model: Any) -> int:
    return model.get_input_embeddings().num_embeddings


def plan_vocabulary(model: Any, encoder: MultiModalTaskEncoder, base_name: str | None) -> VocabularyPlan:
    """What `model`, which was loaded from `base_name`, needs for the tokens of `encoder`."""
    rows = embedding_rows(model)
    tokenizer = encoder.tokenizer
    if not isinstance(tokenizer, ChatTokenizer):
        return VocabularyPlan(rows, [])
    special = tokenizer.get_added_vocab()
    in_chats = _chat_tokens(encoder) & set(special.values())
    added = {special[token] for token in encoder.added_tokens if token in special}
    added |= set(range(_base_vocabulary_size(base_name, default=rows), len(tokenizer)))
    added |= {token for token in in_chats if token >= rows}
    untrained = _untrained(model, sorted(in_chats - added))
    return VocabularyPlan(max(rows, max(added, default=0) + 1), sorted({*added, *untrained}))


def _chat_tokens(encoder: MultiModalTaskEncoder) -> set[int]:
    """The tokens that the template writes in a chat, and around a tool call."""
    tokens: set[int] = set()
    for messages in _TRIAL_CHATS:
        with suppress(ValueError):  # This template cannot write such a chat, so the data has none.
            sample = encoder.encoders["ConversationSample"].encode(
                ConversationSample(messages=messages), ImageTextSample()
            )
            tokens.update(sample.tokens.tolist(), sample.labels.tolist())
    return tokens


def _base_vocabulary_size(name: str | None, default: int) -> int:
    """The size of the tokenizer that came with the model. It may be below or above the rows of the embeddings."""
    if name is None or find_file(name, "tokenizer_config.json", pinned_revision(name)) is None:
        return default
    return len(from_pretrained("AutoTokenizer", name, {}))


@torch.no_grad()
def _untrained(model: Any, tokens: list[int]) -> list[int]:
    head = model.get_output_embeddings()
    if not tokens or not isinstance(head, nn.Linear):
        return []
    directions = functional.normalize(head.weight[tokens].float(), dim=1)
    alike = torch.zeros(len(tokens), dtype=torch.int64, device=directions.device)
    for rows in head.weight.split(_ROWS_AT_ONCE):
        alike += (directions @ functional.normalize(rows.float(), dim=1).T > _SAME_DIRECTION).sum(dim=1)
    return [token for token, count in zip(tokens, alike.tolist(), strict=True) if count != 1]  # One is the row itself.


@torch.no_grad()
def grow_embeddings(model: Any, size: int) -> None:
    """Give the embeddings and the head `size` rows. A new row starts as the mean of the others."""
    rows = embedding_rows(model)
    if size <= rows:
        return
    model.resize_token_embeddings(size, mean_resizing=False)
    for layer in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        for parameter in layer.parameters():
            parameter[rows:] = _mean_row(parameter[:rows])


def _mean_row(rows: Tensor) -> Tensor:
    """Summed in float64, so that every machine rounds it alike."""
    sums = [part.sum(dim=0, dtype=torch.float64) for part in rows.split(_ROWS_AT_ONCE)]
    return torch.stack(sums).sum(dim=0) / len(rows)


def with_trainable_tokens(lora: Mapping[str, Any], model: Any, tokens: list[int]) -> dict[str, Any]:
    """The LoRA settings, with the rows of `tokens` trained in the embeddings and in the head."""
    if not tokens:
        return dict(lora)
    names = {module: name for name, module in model.named_modules()}
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    given = lora.get("trainable_token_indices") or {}
    if not isinstance(given, Mapping):
        given = {names[embedding]: given}
    is_tied = head.weight is embedding.weight
    layers = [names[layer] for layer in (embedding, head) if not _has_adapter(names[layer], lora)]
    if is_tied and len(layers) == 1:
        raise ConfigError(
            f"The tokens {tokens[:5]} are new to the model, and lora trains only one of its two tied ends. "
            f"Name both {names[embedding]!r} and {names[head]!r} there, or neither."
        )
    indices = {key: list(rows) for key, rows in given.items()}
    for name in layers[:1] if is_tied else layers:  # peft ties the head's rows to the embedding's by itself.
        key = next((key for key in indices if _is_named(name, key)), name)
        indices[key] = list(dict.fromkeys([*indices.get(key, ()), *tokens]))
    return {**lora, "trainable_token_indices": indices or None}


def _has_adapter(name: str, lora: Mapping[str, Any]) -> bool:
    """Whether `lora` trains the layer with this name in some other way."""
    targets = lora.get("target_modules") or ()
    if isinstance(targets, str):
        if re.fullmatch(targets, name):
            return True
        targets = ()
    return any(_is_named(name, key) for key in (*targets, *(lora.get("modules_to_save") or ())))


def _is_named(name: str, key: str) -> bool:
    return f".{name}".endswith(f".{key}")
