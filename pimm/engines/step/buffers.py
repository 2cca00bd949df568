"""Puts a model's buffers back after a skipped step or an evaluation."""

import torch
from torch.nn.parameter import is_lazy

from pimm.utils.torch_compat import foreach_copy_, saved_buffers


class BufferBackup:
    def __init__(self, module: torch.nn.Module) -> None:
        self.places = [(owner, name) for owner, name, _ in saved_buffers(module)]
        self._saved: list[tuple[torch.nn.Module, str]] = []
        self._copies: list[torch.Tensor] = []

    def save(self) -> None:
        # A lazy one gets its shape in the first forward.
        self._saved = [place for place in self.places if (own := getattr(*place)) is not None and not is_lazy(own)]
        live = [getattr(owner, name).detach() for owner, name in self._saved]
        if [(t.shape, t.dtype) for t in live] == [(t.shape, t.dtype) for t in self._copies]:
            foreach_copy_(self._copies, live)
        else:
            self._copies = [tensor.clone() for tensor in live]

    def restore(self) -> None:
        for (owner, name), copy in zip(self._saved, self._copies, strict=True):
            if getattr(getattr(owner, name), "shape", None) == copy.shape:
                getattr(owner, name).detach().copy_(copy)
            else:
                setattr(owner, name, copy.clone())
