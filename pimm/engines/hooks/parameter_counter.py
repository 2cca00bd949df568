"""Says how large the model is."""

from torch import nn

from pimm.engines.hooks.builder import HOOKS
from pimm.engines.hooks.default import HookBase


@HOOKS.register_module()
class ParameterCounter(HookBase):
    """Logs the number of parameters at the start, with `show_details` as a table of the top two levels of modules."""

    draws_random = False

    def __init__(self, show_details: bool = True) -> None:
        self.show_details = show_details

    def before_train(self) -> None:
        model = self.trainer.module
        total, trainable = _count(model)
        lines = [f"The model has {total:,} parameters, of which {trainable:,} train."]
        rows = [
            (name, part) for name, part in model.named_modules() if name and name.count(".") < 2 and _count(part)[0]
        ]
        if self.show_details and rows:
            labels = [f"{'  ' * name.count('.')}{name} ({type(part).__name__})" for name, part in rows]
            width = max(map(len, labels))
            lines.append(f"  {'Module':<{width}} {'Parameters':>14} {'Trainable':>14} {'Share':>7}")
            for label, (_, part) in zip(labels, rows, strict=True):
                size, trained = _count(part)
                lines.append(f"  {label:<{width}} {size:>14,} {trained:>14,} {size / total:>7.1%}")
        for line in lines:
            self.trainer.logger.info(line)


def _count(module: nn.Module) -> tuple[int, int]:
    sizes = [(parameter.numel(), parameter.requires_grad) for parameter in module.parameters()]
    return sum(size for size, _ in sizes), sum(size for size, trains in sizes if trains)
