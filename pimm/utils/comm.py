"""Ranks, and the exchanges between them. Every function also works in a single process.

All ranks must call the exchanging functions together. Host values travel over gloo, so they never wait for a GPU.
"""

import os
import secrets
import socket
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist

from pimm.utils.torch_compat import default_store

_host_group: tuple[Any, Any] = (None, None)
_timeout = timedelta(seconds=1800)


def _is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def get_world_size() -> int:
    return dist.get_world_size() if _is_distributed() else 1


def get_rank() -> int:
    return dist.get_rank() if _is_distributed() else 0


def get_local_rank() -> int:
    """This process's rank on its machine."""
    return int(os.environ.get("LOCAL_RANK", 0)) if _is_distributed() else 0


def get_local_size() -> int:
    """The number of ranks on this machine."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if _is_distributed() else 1


def is_main_process() -> bool:
    return get_rank() == 0


def join(backend: str, timeout: timedelta) -> None:
    """Connect to the ranks that the environment names, with gloo beside `backend` for host values."""
    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
        _choose_gloo_interface(store, is_last=rank == size - 1)
        dist.init_process_group(
            backend, timeout=timeout, store=dist.PrefixStore("pimm", store), rank=rank, world_size=size
        )
        set_timeout(timeout)
        host_group()
    except RuntimeError as error:
        first = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
        raise RuntimeError(
            f"Rank {os.environ.get('RANK')} could not connect to the other ranks through {first}. If they are running, "
            f"set GLOO_SOCKET_IFNAME to the network interface that joins the machines. torch says: {error}"
        ) from error


def _choose_gloo_interface(store: Any, is_last: bool) -> None:
    """Take the network interface on the route to rank 0's machine, at the address by which the last rank knows it.

    Left to itself, gloo listens at the address of the host's name, which on many systems is loopback.
    """
    port = int(os.environ["MASTER_PORT"])
    if is_last:
        store.set("first machine", socket.getaddrinfo(os.environ["MASTER_ADDR"], port)[0][4][0])
    family, _, _, _, first = socket.getaddrinfo(store.get("first machine").decode(), port)[0]
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(first)  # Sends nothing.
        for name, links in psutil.net_if_addrs().items():
            if any(link.address == probe.getsockname()[0] for link in links):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def set_timeout(timeout: timedelta) -> None:
    """How long the groups that are made from now on wait for a rank."""
    global _timeout
    _timeout = timeout


def new_host_group() -> Any:
    """A further gloo group of all ranks, for a thread of its own."""
    return dist.new_group(backend="gloo", timeout=_timeout)


def host_group() -> Any:
    """The gloo group of all ranks that the training thread uses. The first call makes it."""
    global _host_group
    world = dist.group.WORLD
    if _host_group[0] is not world:
        _host_group = (world, new_host_group())
    return _host_group[1]


def leave() -> None:
    """End the process groups. A gloo thread that is still at work when Python exits aborts the process."""
    global _host_group
    _host_group = (None, None)
    if _is_distributed():
        dist.destroy_process_group()


def synchronize() -> None:
    """Wait until every rank is here."""
    if get_world_size() > 1:
        dist.barrier(group=host_group())


def all_gather(data: Any) -> list[Any]:
    """Every rank's picklable `data`, in rank order."""
    gathered = [data] * get_world_size()
    if len(gathered) > 1:
        dist.all_gather_object(gathered, data, group=host_group())
    return gathered


def gather(data: Any, dst: int = 0) -> list[Any]:
    """Like `all_gather` on rank `dst`, and an empty list elsewhere."""
    gathered = [data] * get_world_size() if get_rank() == dst else []
    if get_world_size() > 1:
        dist.gather_object(data, gathered or None, dst=dst, group=host_group())
    return gathered


def broadcast(data: Any, src: int = 0) -> Any:
    """Rank `src`'s picklable `data`."""
    box = [data]
    if get_world_size() > 1:
        dist.broadcast_object_list(box, src=src, group=host_group())
    return box[0]


def all_reduce(tensor: torch.Tensor, op: str = "sum") -> torch.Tensor:
    """Replace `tensor` by its "sum", "max" or "min" over the ranks, and return it."""
    if get_world_size() > 1:
        dist.all_reduce(tensor, getattr(dist.ReduceOp, op.upper()), group=host_group() if tensor.is_cpu else None)
    return tensor


def reduce_dict(input_dict: dict[str, torch.Tensor], average: bool = True) -> dict[str, torch.Tensor]:
    """The mean or sum over ranks of a dict of scalar tensors with the same keys everywhere."""
    if get_world_size() == 1 or not input_dict:
        return input_dict
    names = sorted(input_dict)
    totals = all_reduce(torch.stack([input_dict[name].detach() for name in names]))
    return dict(zip(names, totals / get_world_size() if average else totals, strict=True))


def shared_random_seed() -> int:
    """A fresh random number, the same on all ranks."""
    return broadcast(secrets.randbelow(2**31))


def on_main(function: Any, *args: Any) -> Any:
    """Call `function` on rank 0 alone. Every rank gets its result, or raises its error."""
    result = None
    error = None
    if is_main_process():
        try:
            result = function(*args)
        except Exception as caught:
            error = caught
    result, shared_error = broadcast((result, error))
    if shared_error is not None:
        raise error or shared_error
    return result


def first_of(data: Any) -> Any:
    """The `data` of the lowest rank on which it is not None, or None. Its cost does not grow with the ranks."""
    if get_world_size() == 1:
        return data
    speaker = int(all_reduce(torch.tensor(get_world_size() if data is None else get_rank()), "min"))
    return None if speaker == get_world_size() else broadcast(data, speaker)


def any_rank(flag: bool) -> bool:
    """Whether `flag` is true on any rank."""
    return flag if get_world_size() == 1 else bool(all_reduce(torch.tensor(int(flag)), "max"))


def all_arrive(occasion: str, seconds: float) -> bool:
    """Whether every rank calls this with the same `occasion` within `seconds`. No occasion may be used twice.

    It uses no process group, so it is safe where other ranks may be stuck in an exchange.
    """
    if get_world_size() == 1:
        return True
    store = default_store()
    deadline = time.monotonic() + seconds
    arrived = store.add(occasion, 1)
    while arrived < get_world_size() and time.monotonic() < deadline:
        time.sleep(0.02)
        arrived = store.add(occasion, 0)
    return arrived == get_world_size()
