"""FSDP2: each rank holds a shard of every parameter, and the ranks gather one block at a time."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pimm.parallel.block_order import END, BlockOrder
from pimm.parallel.blocks import find_blocks
from pimm.parallel.dtensors import is_sharded_tensor
from pimm.parallel.placeholders import use_placeholders
from pimm.utils import torch_compat
from pimm.utils.errors import ConfigError, some
from pimm.utils.nested import map_leaves

logger = logging.getLogger("pimm")


def is_unit(module: nn.Module) -> bool:
    """Whether `fully_shard` was applied to this very module."""
    return hasattr(module, "set_requires_gradient_sync")


def shard(
    model: nn.Module,
    names: Sequence[str] | None,
    mesh: Any,
    dtype: torch.dtype | None,
    prepare: Callable[[nn.Module], None] = lambda _: None,
) -> "Shards":
    """Shard `model` in place. `names` are the classes of its blocks, and `dtype` is that of autocast, if it is on.

    `prepare` gets each block, and last the model, just before it is sharded.
    """
    _check_parameters(model)
    _make_contiguous(model)
    fsdp = torch_compat.fsdp()
    policy = fsdp.MixedPrecisionPolicy(dtype, dtype and torch.float32, cast_forward_inputs=False)
    for unit in dict.fromkeys([*reversed(_untied_blocks(model, names)), model]):
        if not is_unit(unit):
            prepare(unit)
            fsdp.fully_shard(unit, mesh=mesh, mp_policy=policy)
    shards = Shards(model)
    if dtype is not None:
        for module in model.modules():
            _compute_in_stored_dtype(module, mesh.device_type)
    return shards


def _check_parameters(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if parameter.ndim == 0:
            raise ConfigError(
                f"parallel.strategy='fsdp2' cannot shard the scalar parameter {name}. Give it shape (1,)."
            )
        if parameter.dtype in (torch.uint8, torch.int8):
            raise ConfigError(
                f"FSDP2 and parallel.tensor cannot split the quantized weight {name}. "
                "Leave out quantize, or use parallel.strategy='ddp' alone."
            )


def _make_contiguous(model: nn.Module) -> None:
    strided = {name: parameter for name, parameter in model.named_parameters() if not parameter.is_contiguous()}
    if strided:
        logger.warning(f"FSDP2 shards only contiguous parameters, so the layout of {some(list(strided))} is changed.")
    for parameter in strided.values():
        parameter.data = parameter.data.contiguous()


def _untied_blocks(model: nn.Module, names: Sequence[str] | None) -> list[nn.Module]:
    """A block with tied weights stays with the root."""
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    blocks = find_blocks(model, names, "parallel.wrap")
    return [block for block in blocks if all(uses[id(parameter)] == 1 for parameter in block.parameters())]


def _compute_in_stored_dtype(module: nn.Module, device_type: str) -> None:
    """Parameters travel in autocast's dtype. Widen those again that autocast would not have narrowed.

    Those are the vectors, such as a norm layer's, and outside autocast all of them.
    """
    dtypes = {
        name: parameter.dtype for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
    }

    def widened(name: str, gathered: Tensor) -> Tensor:
        return gathered if gathered.ndim > 1 and torch.is_autocast_enabled(device_type) else gathered.to(dtypes[name])

    use_placeholders(module, widened)


def reshard(module: nn.Module) -> None:
    """Drop the gathered parameters that FSDP2 keeps after a forward with no backward."""
    for unit in filter(is_unit, module.modules()):
        unit.reshard()  # type: ignore[operator]


@contextmanager
def gathering_in(model: nn.Module, methods: Sequence[str]) -> Iterator[None]:
    """Within the block, these methods of a sharded model gather its parameters as `forward` does."""
    added = [name for name in methods if is_unit(model) and hasattr(model, name) and name not in vars(model)]
    for name in added:
        torch_compat.fsdp().register_fsdp_forward_method(model, name)
    try:
        yield
    finally:
        for name in added:  # Left in place, they would run FSDP2's hooks twice when `forward` calls them in training.
            delattr(model, name)


class Shards:
    """Keeps the ranks' exchanges matched when their batches use different layers.

    FSDP2 exchanges whatever a rank happens to have, and ranks that differ get wrong numbers or abort. So a parameter
    that a rank left unused gets a gradient of zero there, and `BlockOrder` checks which block comes next.
    """

    def __init__(self, model: nn.Module) -> None:
        self._units = {name: unit for name, unit in model.named_modules() if is_unit(unit)}
        self._places = [
            (module, key) for module in model.modules() for key, _ in module.named_parameters(recurse=False)
        ]
        self._order = BlockOrder(list(self._units))
        self._used: set[int] = set()
        self._used_by_any = np.ones(len(self._places))
        self._trains: list[bool] = []
        self._watched: dict[int, Tensor] = {}
        numbers = {place: number for number, place in enumerate(self._places)}
        for number, unit in enumerate(self._units.values()):
            places = [
                numbers[module, key]
                for module in _own_modules(unit)
                for key, _ in module.named_parameters(recurse=False)
            ]
            unit.register_forward_hook(
                torch.compiler.disable(partial(self._after_forward, number, places)), prepend=True
            )
            if unit is not model:
                unit.register_forward_pre_hook(
                    torch.compiler.disable(partial(self._before_forward, number)), prepend=True
                )
        self._root = model

    def _before_forward(self, number: int, *_: Any) -> None:
        self._order.check(number)

    def _after_forward(self, number: int, places: list[int], unit: nn.Module, inputs: Any, outputs: Any) -> None:
        if unit is self._root:
            self._order.check(END)
        if not torch.is_grad_enabled():
            return
        gathered = []
        for place in places:
            parameter = getattr(*self._places[place])
            if parameter.requires_grad:
                gathered.append(parameter)
                if self._watched.get(place) is not parameter:
                    self._watched[place] = parameter
                    parameter.register_post_accumulate_grad_hook(lambda _, place=place: self._used.add(place))
        pending = [gathered]

        def before_backward(_: Tensor) -> None:
            if pending:
                self._order.check(number)
                for parameter in pending.pop():
                    if parameter.grad is None:
                        parameter.grad = torch.zeros_like(parameter)

        def watch(leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and leaf.requires_grad:
                leaf.register_hook(before_backward)
            return leaf

        map_leaves(outputs, watch)

    def begin_step(self) -> None:
        self._used.clear()
        trains = [getattr(*place).requires_grad for place in self._places]
        if trains != self._trains:
            self._order.forget()
            for unit in self._units.values():
                torch_compat.refresh_gradient_dtypes(unit)
        self._trains = trains

    def gradient_sync(self, on: bool) -> AbstractContextManager[None]:
        """Gradients are reduced after every micro-batch, which keeps them sharded."""
        return self._order.training_pass()

    def usage(self) -> np.ndarray:
        """1 for each parameter that this rank has used in the step, else 0. The step's exchange sums these."""
        used = np.zeros(len(self._places))
        used[list(self._used)] = 1
        return used

    def note_usage(self, used_by_any: np.ndarray) -> None:
        self._used_by_any = used_by_any

    def end_backward(self) -> None:
        """A parameter that no rank used has no gradient, as on one rank."""
        for place in np.flatnonzero(self._used_by_any == 0).tolist():
            if place in self._watched and is_sharded_tensor(parameter := getattr(*self._places[place])):
                parameter.grad = None


def _own_modules(unit: nn.Module) -> Iterator[nn.Module]:
    """The unit, and the modules in it that belong to no inner unit."""
    yield unit
    for child in unit.children():
        if not is_unit(child):
            yield from _own_modules(child)
