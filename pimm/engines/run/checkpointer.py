"""Saves and restores a run, over one mapping of named parts."""

import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

from torch import nn

from pimm.checkpoint.format import FORMAT_VERSION, decode, digest, encode
from pimm.checkpoint.saver import Saver
from pimm.checkpoint.weights import load_weights
from pimm.datasets.protocol import Stateful
from pimm.parallel import DataRanks
from pimm.utils import comm
from pimm.utils.errors import ConfigError
from pimm.utils.events import pooled

logger = logging.getLogger("pimm")

# The entries of these parts stand at the top of the file, where those who call `torch.load` look for them.
_UNNESTED = ("progress", "optimization")
# These differ between ranks. Rank 0's stand under their names, and the others' under "ranks".
_PER_RANK = ("loader", "storage", "hooks")


class Weights:
    """A module as a part. Every key must match."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def state_dict(self) -> dict[str, Any]:
        return self.module.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        try:
            load_weights(self.module, state, strict=True)
        except ConfigError as error:
            raise ConfigError(f"Cannot resume. {error}") from None


class Checkpointer:
    """`shared_hooks` names the hooks whose state is the same on all ranks. `saver` is set once there is a folder."""

    def __init__(self, parts: Mapping[str, Stateful], ranks: DataRanks, saver: Saver | None = None) -> None:
        self.parts, self.ranks, self.saver = parts, ranks, saver
        self.shared_hooks: Sequence[str] = ()

    def save(
        self, run: dict[str, Any], names: Sequence[str] = (), keep_last: int = 2, log_marks: Future[Any] | None = None
    ) -> None:
        """Start writing all parts, with the facts about the `run`, also under `names`. All ranks call this together."""
        content = self._gather(list(self.parts))
        content |= {"ranks": self._other_ranks(content), "run": run, "names": list(names)}
        if self.saver is not None:
            self.saver.save(content, content["global_step"], names, keep_last, log_marks)

    def reserve(self) -> None:
        """Get ready for the first save, once the optimizer has made its state. All ranks call this together."""
        if self.saver is not None:
            self.saver.reserve(self._gather(["state_dict", "optimization", "hooks"]))

    def restore(self, content: dict[str, Any], names: Sequence[str]) -> None:
        """Give these parts their state, and take it out of `content`. A part that it lacks is left as it is."""
        for name in names:
            if name in _UNNESTED:
                self.parts[name].load_state_dict(content)
            elif name in content:
                self.parts[name].load_state_dict(self._own(content, name) if name in _PER_RANK else content.pop(name))

    def save_weights(self, names: Sequence[str], keep_last: int) -> None:
        """Write a checkpoint that cannot be resumed from. Unless the model is sharded, rank 0 may call this alone."""
        if self.saver is not None:
            self.saver.save(self._gather(["progress", "state_dict", "hooks"]), None, names, keep_last)

    def _gather(self, names: Sequence[str]) -> dict[str, Any]:
        content: dict[str, Any] = {"format_version": FORMAT_VERSION}
        for name in names:
            state = self.parts[name].state_dict()
            content |= state if name in _UNNESTED else {name: state}
        return content

    def _other_ranks(self, content: dict[str, Any]) -> list[dict[str, Any]]:
        """Each further rank's own state. Of the hooks' states, only those that differ from rank 0's travel."""
        if self.ranks.size == 1:
            return []
        own = {name: content[name] for name in _PER_RANK}
        private = {name: state for name, state in own["hooks"].items() if name not in self.shared_hooks}
        digests = {name: digest(state, f"hooks[{name!r}]") for name, state in private.items()}
        first = comm.broadcast(digests)
        own["hooks"] = {name: state for name, state in private.items() if digests[name] != first.get(name)}
        on_host = {name: decode(encode(own[name], name, lambda tensor, _: tensor.detach().cpu())) for name in own}
        return self.ranks.gather(on_host)[1:]

    def _own(self, content: dict[str, Any], name: str) -> Any:
        """This rank's state of a part. On another number of ranks, all take the same."""
        states = [content.pop(name), *(other[name] for other in content["ranks"])]
        if len(states) == self.ranks.size:
            return states[0] | states[self.ranks.rank] if name == "hooks" else states[self.ranks.rank]
        if name == "hooks" and (varied := sorted({hook for state in states[1:] for hook in state})):
            logger.warning(f"The state of {', '.join(varied)} differed between ranks. Every rank now has rank 0's.")
        return pooled(states) if name == "storage" else states[0]

    def check(self) -> None:
        """Raise the error of a save that has failed."""
        if self.saver is not None:
            self.saver.check()

    def wait(self) -> None:
        """Return once this rank's saves are on disk."""
        if self.saver is not None:
            self.saver.wait()
