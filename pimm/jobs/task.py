"""One training command as a process of its own, to which signals are passed on."""

import os
import signal
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from pimm.utils.errors import import_extra

#: Slurm sends it to every process of the job shortly before the time limit. Training saves and stops on it.
WARNING = signal.SIGUSR1
_TOO_LATE = (
    b"The job is being ended while it saves, so it does not requeue itself. If that is the time limit, "
    b"submit it again with resume=auto and a larger --save-seconds.\n"
)


def run_command(command: Sequence[str]) -> tuple[int, list[int]]:
    """The exit status as a shell gives it, and the signals that came meanwhile."""
    received: list[int] = []
    process = None

    def pass_on(number: int, frame: Any) -> None:
        if number == signal.SIGTERM and WARNING in received and number not in received:
            os.write(2, _TOO_LATE)
        received.append(number)
        if process and number != signal.SIGINT:  # A terminal sends that to both, and a second one means not to save.
            process.send_signal(number)

    with ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM, WARNING):
            stack.callback(signal.signal, number, signal.signal(number, pass_on))
        process = stack.enter_context(subprocess.Popen(command))
        if received:  # It came while the process was being started.
            process.send_signal(received[0])
        status = process.wait()
    return status if status >= 0 else 128 - status, received


class SlurmTask:
    """What submitit calls on each machine of a job. The command must continue its run when it is run again."""

    def __init__(self, command: Sequence[str]) -> None:
        self.command = list(command)

    def __call__(self) -> None:
        status, received = run_command(self.command)
        if status == 128 + WARNING and signal.SIGTERM not in received:  # A requeue would undo `scancel`.
            # Now that the run is saved, give submitit the signal on which its first task requeues the job.
            signal.raise_signal(signal.Signals[f"SIG{import_extra('submitit', 'slurm').JobEnvironment.USR_SIG}"])
        elif status:
            raise SystemExit(status)

    def checkpoint(self) -> Any:
        """What submitit is to run after the requeue."""
        return import_extra("submitit.helpers", "slurm").DelayedSubmission(self)
