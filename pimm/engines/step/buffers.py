"""Puts a model's buffers back after a skipped step or an evaluation."""

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from pimm.utils.torch_compat import foreach_copy_, saved_buffers


class BufferBackup:
    """A copy of the buffers that are part of the state dict, such as batch norm's statistics."""

    def __init__(self, module: nn.Module) -> None:
        #: Each buffer's owner and name. It is looked up at each use, because a module may replace it.
        self.places = [(owner, name) for owner, name, _ in saved_buffers(module)]
        self._saved_places: list[tuple[nn.Module, str]] = []
        self._copies: list[Tensor] = []

    def save(self) -> None:
        buffers = {place: getattr(*place) for place in self.places}
        # A lazy one gets its shape in the first forward.
        live = {place: buffer for place, buffer in buffers.items() if buffer is not None and not is_lazy(buffer)}
        self._saved_places = list(live)
        tensors = [buffer.detach() for buffer in live.values()]
        if _forms(tensors) == _forms(self._copies):
            foreach_copy_(self._copies, tensors)
        else:
            self._copies = [tensor.clone() for tensor in tensors]

    def restore(self) -> None:
        for (owner, name), copy in zip(self._saved_places, self._copies, strict=True):
            buffer = getattr(owner, name)
            if buffer is not None and buffer.shape == copy.shape:
                buffer.detach().copy_(copy)
            else:
                setattr(owner, name, copy.clone())


def _forms(tensors: list[Tensor]) -> list[object]:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]
