"""Starts the ranks of `--num-gpus` with torch's launcher, passes signals on to them, and reports how they ended."""

import logging
import os
import shlex
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from pimm.engines.build.slurm import slurm_task
from pimm.engines.run import restart
from pimm.utils.errors import ConfigError
from pimm.utils.process import STOP_SIGNALS, own_command

logger = logging.getLogger("pimm")

_SHUTDOWN_SECONDS = 600
_RESTART = -1


def launch(
    main_func: Callable[..., Any],
    num_gpus_per_machine: int = 1,
    num_machines: int = 1,
    machine_rank: int = 0,
    dist_url: str = "auto",
    cfg: Sequence[Any] = (),
    restarts: bool = False,
) -> None:
    """Call `main_func(*cfg)` on every rank.

    For several ranks, this program is run again with the same command line, once per rank, and `main_func` is called
    there. Under `torchrun` or `srun` the ranks exist already. Raises `SystemExit` if one does not finish.
    With `restarts`, the ranks of one machine are started again whenever one of them asks for that.
    """
    _check_counts(num_gpus_per_machine, num_machines, machine_rank)
    if dist_url == "auto" and "RANK" not in os.environ and (task := slurm_task()):
        if task.ranks == task.machines and num_gpus_per_machine > 1:  # Each task launches its machine's ranks.
            machine_rank = task.machine_rank
            dist_url = f"tcp://{task.host}:{task.port}"
        else:
            task.become_rank()
        if num_gpus_per_machine > 1 or num_machines > 1:
            num_machines = task.machines
    ranks = num_gpus_per_machine * num_machines
    if "WORLD_SIZE" in os.environ and "RANK" in os.environ:
        if ranks not in (1, int(os.environ["WORLD_SIZE"])):
            raise ConfigError(f"The launcher started {os.environ['WORLD_SIZE']} ranks, and the flags ask for {ranks}.")
        _run_as_rank(main_func, cfg)
    elif ranks == 1:
        main_func(*cfg)
    else:
        run_ranks = partial(_run_ranks, num_gpus_per_machine, num_machines, machine_rank, dist_url)
        status = _with_restarts(run_ranks) if restarts and num_machines == 1 else run_ranks(None)
        if status:
            raise SystemExit(status)


def _check_counts(gpus: int, machines: int, machine_rank: int) -> None:
    if gpus < 1 or machines < 1:
        raise ConfigError(f"--num-gpus {gpus} and --num-machines {machines} must be at least 1.")
    if not 0 <= machine_rank < machines:
        raise ConfigError(f"--machine-rank {machine_rank} must be from 0 to {machines - 1}. See --num-machines.")


def _with_restarts(run_ranks: Callable[[Path], int]) -> int:
    with tempfile.TemporaryDirectory() as folder:
        request = Path(folder, "restart")
        os.environ[restart.REQUEST_FILE] = str(request)
        try:
            while (status := run_ranks(request)) == _RESTART:
                os.environ[restart.RESTARTED_RUN] = os.fsdecode(request.read_bytes())
                request.unlink()
                logger.info("The ranks start again, from the last checkpoint.")
        finally:
            del os.environ[restart.REQUEST_FILE]
            os.environ.pop(restart.RESTARTED_RUN, None)
    return status


def _run_as_rank(main_func: Callable[..., Any], cfg: Sequence[Any]) -> None:
    from pimm.utils import comm  # Not at the top, since it imports torch.

    try:
        main_func(*cfg)
    except SystemExit:  # The ranks have agreed to stop.
        comm.leave()
        raise
    comm.leave()


def _endpoint(url: str, machines: int) -> str:
    if url == "auto":
        if machines > 1:
            raise ConfigError("--num-machines above 1 needs --dist-url tcp://HOST:PORT, the address of machine 0.")
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            return f"127.0.0.1:{probe.getsockname()[1]}"
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"tcp://{url}")
        if parts.scheme == "tcp" and parts.hostname and parts.port:
            return parts.netloc
    raise ConfigError(f"--dist-url {url!r} must be auto or tcp://HOST:PORT.")


def _run_ranks(per_machine: int, machines: int, machine_rank: int, url: str, request: Path | None) -> int:
    """Returns the job's exit status, or `_RESTART` once a rank has written the file `request`."""
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    from pimm.utils.torch_compat import accepted

    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.update(PIMM_LAUNCHER_PID=str(os.getpid()), PIMM_COMMAND=shlex.join(own_command()))
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    logging.getLogger("torch.distributed.elastic.multiprocessing.api").setLevel(logging.CRITICAL)
    config = LaunchConfig(
        min_nodes=machines,
        max_nodes=machines,
        nproc_per_node=per_machine,
        run_id="pimm",
        rdzv_backend="static",
        rdzv_endpoint=_endpoint(url, machines),
        rdzv_configs={"rank": machine_rank},
        max_restarts=0,
        **accepted(LaunchConfig, shutdown_timeout=_SHUTDOWN_SECONDS),
    )
    errors: list[Exception] = []

    def supervise() -> None:
        try:
            elastic_launch(config, sys.executable)("-u", *sys.orig_argv[1:])
        except Exception as error:
            errors.append(error)

    # Off the main thread, torch installs no signal handlers. Its own would hide the ranks' exit statuses.
    thread = threading.Thread(target=supervise, daemon=True)
    received = _forward_signals()
    thread.start()
    while thread.is_alive():
        thread.join(0.2)
        if request is not None and request.exists():  # The other ranks wait in an exchange, and hear no signal.
            _signal_ranks(signal.SIGKILL)
    if request is not None and request.exists():
        return 128 + received[0] if received else _RESTART
    if not errors:
        return 0
    if not isinstance(errors[0], ChildFailedError):
        raise errors[0]
    return _status({rank: failure.exitcode for rank, failure in errors[0].failures.items()})


def _signal_ranks(number: int) -> None:
    for rank in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            rank.send_signal(number)


def _forward_signals() -> list[int]:
    """Returns the list to which each signal is added."""
    received: list[int] = []

    def forward(number: int, frame: Any) -> None:
        at_once = not psutil.Process().children() or (number == signal.SIGINT and number in received)
        received.append(number)
        _signal_ranks(signal.SIGKILL if at_once else number)
        if at_once:
            os._exit(128 + number)

    for number in STOP_SIGNALS:
        signal.signal(number, forward)
    return received


def _status(codes: dict[int, int]) -> int:
    """One exit status for the job, from those of its ranks. A negative one is a death by that signal."""
    crashed = {rank: -code for rank, code in codes.items() if code < 0 and -code not in STOP_SIGNALS}
    for rank, number in crashed.items():
        hint = " The machine may have run out of memory." if number == signal.SIGKILL else ""
        logger.error(f"Rank {rank} was killed by {signal.Signals(number).name}.{hint}")
    if 2 in codes.values():
        return 2
    if crashed:
        return 1
    if failed := {rank: code for rank, code in codes.items() if 0 < code <= 128}:
        logger.error(f"Ranks that failed, with their exit statuses: {failed}.")
        return 1
    highest = max(codes.values())
    return highest if highest > 0 else 128 - highest
