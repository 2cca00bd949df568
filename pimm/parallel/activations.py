"""`checkpoint_activations`: blocks keep only their inputs, and compute the rest again in the backward pass.

Only a block's `forward` is replaced, so its class, its hooks and the names of its weights stay as they are.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pimm.parallel.blocks import find_blocks, repeated_children
from pimm.utils import torch_compat
from pimm.utils.errors import ConfigError
from pimm.utils.nested import map_leaves

#: A module's table of parameters or of buffers, a name in it, and a value for that.
Entry = tuple[dict[str, Any], str, Tensor]


def checkpoint_activations(model: nn.Module, names: Sequence[str] | None) -> None:
    """`names` are the classes of the blocks. None takes the model's repeated layers."""
    blocks = find_blocks(model, names, "checkpoint_activations") or list(repeated_children(model))
    if not blocks:
        raise ConfigError(
            f"checkpoint_activations finds no repeated block in {type(model).__name__}. Name the classes of the "
            "modules to compute again, as in checkpoint_activations=['Block']."
        )
    for block in dict.fromkeys(blocks):
        block.forward = update_wrapper(partial(_checkpointed, block, block.forward), block.forward)


def _checkpointed(block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    state = _state_of(block)
    if state or any(isinstance(value, (dict, list)) for value in (*args, *kwargs.values())):
        return _checkpointed_with_state(forward, args, kwargs, state)
    # torch.compile can trace this. torch puts back the generators of those devices whose tensors it gets by position.
    named = [value for value in kwargs.values() if isinstance(value, Tensor)]
    return checkpoint(lambda *given: forward(*given[: len(args)], **kwargs), *args, *named, use_reentrant=False)


def _state_of(block: nn.Module) -> list[Entry]:
    """Copies of the block's buffers, and the placeholders that replace its parameters during this call."""
    state = []
    for part in block.modules():
        buffers = torch_compat.own_buffers(part)
        state += [(buffers, name, buffer.clone()) for name, buffer in buffers.items() if buffer is not None]
    parameters = torch_compat.own_parameters(block)
    for name, value in parameters.items():
        if value is not None and not isinstance(value, nn.Parameter):
            state.append((parameters, name, value))
    return state


@torch.compiler.disable
def _checkpointed_with_state(forward: Callable[..., Any], args: Any, kwargs: Any, state: list[Entry]) -> Any:
    """For a block that may change its buffers, as batch norm does, or its arguments, as Pointcept's blocks do.

    The second run gets copies of both as the first found them, so that it repeats the first and leaves no trace.
    """
    tensors: list[Tensor] = []

    def note(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            tensors.append(leaf)
        return leaf

    as_found = map_leaves((args, kwargs), note)
    for_first_run = [(args, kwargs)]  # Taken out, so that nothing here keeps the changed arguments alive.

    def run(*_: Tensor) -> Any:
        if for_first_run:
            positional, named = for_first_run.pop()
            return forward(*positional, **named)
        positional, named = map_leaves(as_found, lambda leaf: leaf)
        with _restored(state):
            return forward(*positional, **named)

    return checkpoint(run, *tensors, use_reentrant=False)


@contextmanager
def _restored(state: list[Entry]) -> Iterator[None]:
    with ExitStack() as stack:
        for table, name, value in state:
            stack.callback(table.__setitem__, name, table[name])
            table[name] = value
        yield
