"""Tensor parallelism: neighbouring ranks take the same batch, and each computes a part of every planned layer.

A plan maps patterns of module names to styles, which have transformers' names. "colwise" splits a linear layer's
outputs and "rowwise" its inputs, so a pair of them needs one all-reduce (Megatron-LM, arXiv 1909.08053).
"""

from collections import Counter
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from pimm.parallel.dtensors import is_split_along, local
from pimm.parallel.placeholders import use_placeholders
from pimm.utils import comm, torch_compat
from pimm.utils.errors import ConfigError, suggest

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

#: For a layer between a colwise and a rowwise one, such as a norm of each head: every rank sees a part of its input.
SUMMED = "replicated_with_grad_allreduce"
STYLES = ("colwise", "rowwise", "colwise_gather_output", "rowwise_split_input", SUMMED)
_STEPS_CHECKED = 2


class Splitter:
    """Splits the layers of `model` over the one-dimensional `mesh`. Without a `plan`, by its `tensor_plan(ranks)`."""

    def __init__(self, model: nn.Module, plan: Mapping[str, str] | None, mesh: "DeviceMesh") -> None:
        self.mesh = mesh
        modules = dict(model.named_modules())
        uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
        self._pending: dict[nn.Module, str] = {}
        for name, style in _styles(model, plan, mesh).items():
            if style == SUMMED:
                self._pending[modules[name]] = style
                continue
            for layer in _linear_layers(modules[name], name, style):
                _check_splittable(layer, name, style, mesh.size(), uses)
                self._pending[layer] = style

    def split(self, block: nn.Module) -> None:
        """Split the layers in `block` that are still whole. A block at a time, so that FSDP2 can shard it at once."""
        for layer in [layer for layer in block.modules() if layer in self._pending]:
            if (style := self._pending.pop(layer)) == SUMMED:
                _sum_gradients(layer, self.mesh)
            else:
                _split(layer, style, self.mesh)


def _styles(model: nn.Module, plan: Mapping[str, str] | None, mesh: "DeviceMesh") -> dict[str, str]:
    """The style of each module that the plan names."""
    if plan is None and hasattr(model, "tensor_plan"):
        plan = model.tensor_plan(mesh.size())  # type: ignore[operator]
    if not plan:
        raise ConfigError(
            f"parallel.tensor={mesh.size()}: {type(model).__name__} brings no plan. Name the layers to split, as in "
            "parallel.plan={'blocks.*.up': 'colwise', 'blocks.*.down': 'rowwise'}."
        )
    modules = dict(model.named_modules())
    styles: dict[str, str] = {}
    for pattern, style in plan.items():
        if style not in STYLES:
            raise ConfigError(
                f"parallel.tensor: the plan has the style {style!r} for {pattern}, and pimm knows "
                f"{', '.join(STYLES)}. Set parallel.plan to the layers that these fit."
            )
        if not (names := [name for name in modules if _matches(name, pattern)]):
            raise ConfigError(f"parallel.plan: the model has no module {pattern!r}.{suggest(pattern, modules)}")
        styles |= dict.fromkeys(names, style)
    return styles


def _matches(name: str, pattern: str) -> bool:
    """A `*` stands within one part of a dotted name. A pattern may leave out the first parts."""
    parts = name.split(".")
    wanted = pattern.split(".")
    return len(parts) >= len(wanted) and all(map(fnmatchcase, reversed(parts), reversed(wanted)))


def _linear_layers(module: Any, name: str, style: str) -> list[nn.Module]:
    """Of a layer with LoRA, its base and the one factor that touches the dimension that is split."""
    layers = [module]
    if hasattr(module, "lora_A") and not module.lora_variant:
        factors = module.lora_B if style.startswith("colwise") else module.lora_A
        layers = [module.base_layer, *factors.values()]
    if not all(isinstance(layer, nn.Linear) for layer in layers):
        raise ConfigError(
            f"parallel.tensor: {style!r} splits an nn.Linear, with or without plain LoRA, and {name} is a "
            f"{type(module).__module__}.{type(module).__name__}. Set parallel.plan to other layers."
        )
    return layers


def _check_splittable(layer: Any, name: str, style: str, ranks: int, uses: Mapping[int, int]) -> None:
    if any(uses[id(parameter)] > 1 for parameter in layer.parameters()):
        raise ConfigError(f"parallel.plan: {name} shares a weight, which splitting would untie. Leave it out.")
    width, side = (layer.out_features, "outputs") if style.startswith("colwise") else (layer.in_features, "inputs")
    if width % ranks:
        raise ConfigError(f"parallel.tensor={ranks} must divide the {width} {side} of {name}.")


def _split(layer: Any, style: str, mesh: "DeviceMesh") -> None:
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    # The two plain styles leave the activations between them split. The others gather or split them.
    layout = None if style in ("colwise", "rowwise") else Replicate()
    is_colwise = style.startswith("colwise")
    parallel_style = ColwiseParallel(output_layouts=layout) if is_colwise else RowwiseParallel(input_layouts=layout)
    trains = {name: parameter.requires_grad for name, parameter in layer.named_parameters()}
    parallelize_module(layer, mesh, parallel_style, **torch_compat.accepted(parallelize_module, src_data_rank=None))
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_(trains[name])


def _sum_gradients(module: nn.Module, mesh: "DeviceMesh") -> None:
    from torch.distributed.tensor import DTensor, Partial, Replicate

    def summing(_: str, parameter: Tensor) -> Tensor:
        return DTensor.from_local(parameter, mesh, [Replicate()]).to_local(grad_placements=[Partial()])

    for part in module.modules():
        use_placeholders(part, summing)


class Copies:
    """Keeps the gradients of the layers that are not split alike on the ranks of `mesh`."""

    def __init__(self, model: nn.Module, mesh: "DeviceMesh") -> None:
        self.model = model
        self.mesh = mesh
        self._steps_to_check = _STEPS_CHECKED

    @torch.no_grad()
    def end_backward(self) -> None:
        """Each rank computes the gradients of what is not split. A GPU's sums vary, so all take the first rank's."""
        gradients = self._unsplit_gradients()
        if self._steps_to_check:
            self._steps_to_check -= 1
            if name := comm.first_of(self._first_partial(gradients) if gradients else None):
                raise ConfigError(
                    f"parallel.tensor={self.mesh.size()}: each rank has another gradient for {name}, as for a layer "
                    f"between a colwise and a rowwise one. In parallel.plan, give its module the style {SUMMED!r}. "
                    "A hook that changes the weights on one rank alone has the same effect."
                )
        if gradients:
            torch_compat.broadcast_tensors(list(gradients.values()), self.mesh.get_group())

    def _unsplit_gradients(self) -> dict[str, Tensor]:
        """This rank's shards of them, without the empty ones."""
        gradients = {}
        for name, parameter in self.model.named_parameters():
            if parameter.grad is not None and not is_split_along(parameter, "tensor"):
                gradients[name] = local(parameter.grad)
        return {name: gradient for name, gradient in gradients.items() if gradient.numel()}

    def _first_partial(self, gradients: Mapping[str, Tensor]) -> str | None:
        """The first gradient that differs from the first rank's by far more than rounding."""
        references = [gradient.clone() for gradient in gradients.values()]
        torch_compat.broadcast_tensors(references, self.mesh.get_group())
        pairs = zip(gradients.values(), references, strict=True)
        gaps = torch.stack([(gradient - reference).float().norm() for gradient, reference in pairs])
        sizes = torch.stack([reference.float().norm() for reference in references])
        differs = (gaps > 0.05 * sizes + 1e-5 * sizes.max()).tolist()
        return next((name for name, flag in zip(gradients, differs, strict=True) if flag), None)
