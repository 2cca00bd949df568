"""Several optimizers over disjoint parameters, which schedulers, hooks and checkpoints see as one."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.optim import Optimizer

_MEMBER = "member"


class CombinedOptimizer(Optimizer):
    """Holds the groups and the state of all `members`. Each group names the member that updates it."""

    def __init__(self, members: Sequence[Optimizer]) -> None:
        self.members = list(members)
        groups = []
        for number, member in enumerate(members):
            for group in member.param_groups:
                group[_MEMBER] = number
                groups.append(group)
        super().__init__(groups, {})
        for member in members:
            self.state.update(member.state)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """A group that names no member goes to the first, and takes that one's defaults."""
        number = param_group.setdefault(_MEMBER, 0)
        super().add_param_group(self.members[number].defaults | param_group)

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = None if closure is None else closure()
        for number, member in enumerate(self.members):
            # Loading a checkpoint, or a hook, may have replaced the groups and the state.
            member.param_groups = [group for group in self.param_groups if group[_MEMBER] == number]
            member.state = self.state
            member.step()
        return loss
