"""Joins several datasets into one."""

from collections.abc import Sequence
from typing import Any

from pimm.datasets.builder import DATASETS
from pimm.datasets.loading.order import Order, ShuffledOrder
from pimm.datasets.protocol import CompositeDataset
from pimm.datasets.sources.local_order import LocalOrder
from pimm.utils.arguments import is_builtin
from pimm.utils.errors import ConfigError


@DATASETS.register_module()
class ConcatDataset(CompositeDataset):
    """The samples of several indexed datasets, one dataset after another, `loop` times over.

    A blend among them keeps its weights in training.
    """

    def __init__(self, datasets: Sequence[Any], loop: int = 1) -> None:
        super().__init__(datasets, loop)
        if 0 in self.sizes:
            raise ConfigError(f"datasets[{self.sizes.index(0)}] is empty.")

    def blend(self) -> tuple[list[int], list[int]]:
        sizes: list[int] = []
        draws: list[int] = []
        for dataset in self.datasets:
            inner_sizes, inner_draws = _blend_of(dataset)
            sizes += inner_sizes
            draws += inner_draws
        return sizes * self.loop, draws * self.loop

    def make_order(self, seed: int) -> Order:
        for place, dataset in enumerate(self.datasets):
            if hasattr(dataset, "make_order") and not is_builtin(dataset.make_order):
                raise ConfigError(f"ConcatDataset cannot keep the make_order of datasets[{place}]. Order the whole.")
        sizes, draws = self.blend()
        return ShuffledOrder(len(self), seed) if sizes == draws else LocalOrder(sizes, draws, seed, 1, 8192)


def _blend_of(dataset: Any) -> tuple[list[int], list[int]]:
    """A plain dataset is one source, from which an epoch draws each sample."""
    return dataset.blend() if hasattr(dataset, "blend") else ([len(dataset)], [len(dataset)])
