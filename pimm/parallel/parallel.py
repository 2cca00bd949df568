"""This rank's device, its share of each batch, and the wrappers around its model."""

import copy
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pimm.config import Config
from pimm.parallel import fsdp, tensor
from pimm.parallel.activations import checkpoint_activations
from pimm.parallel.building import build_in_slices
from pimm.parallel.context import SplitsTokens, TokenSplit
from pimm.parallel.ddp import Replicas, replicate
from pimm.parallel.dtensors import first_difference, is_sharded_tensor, is_split_along, whole
from pimm.parallel.mesh import MeshShape, data_mesh
from pimm.parallel.precision import settle_for_device, settle_for_model
from pimm.parallel.ranks import DataRanks
from pimm.parallel.same_batch import SameBatchCheck
from pimm.utils import comm, torch_compat
from pimm.utils.arguments import argument_problems
from pimm.utils.errors import ConfigError
from pimm.utils.process import exit_with_parent
from pimm.utils.seeding import track_device


def unwrap(model: nn.Module) -> nn.Module:
    """The user's own module, inside the wrappers of `torch.compile` and DDP."""
    return _layers(model)[-1]


def _layers(model: nn.Module) -> list[nn.Module]:
    inner = model.module if isinstance(model, DistributedDataParallel) else torch_compat.inside_compile(model)
    return [model] if inner is None else [model, *_layers(inner)]


def _ddp_in(model: nn.Module) -> DistributedDataParallel | None:
    return next((layer for layer in _layers(model) if isinstance(layer, DistributedDataParallel)), None)


def _mesh_of(model: nn.Module) -> Any:
    """The mesh of a model that arrives sharded, else None."""
    sharded: Any = next(filter(is_sharded_tensor, model.parameters()), None)
    return None if sharded is None else sharded.device_mesh


def pick_device(cfg: Config) -> torch.device:
    """This rank's device."""
    name = cfg.device
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ConfigError(f"device={cfg.device!r} must be 'auto' or one of torch's, such as 'cpu' or 'cuda'.") from None
    if device.type == "cuda":
        count = torch.cuda.device_count()
        index = device.index
        if index is None:
            # With --gpus-per-task=1, Slurm shows each rank its own GPU alone.
            index = 0 if count == 1 and "PIMM_SLURM_RANKS" in os.environ else int(os.environ.get("LOCAL_RANK", 0))
        if index >= count:
            raise ConfigError(f"device={cfg.device!r} needs GPU {index}, and {count} are visible. Set device=cpu.")
        return torch.device("cuda", index)
    backend = getattr(torch, device.type, None)
    if backend is None or not backend.is_available():
        raise ConfigError(f"device={cfg.device!r} is not available here. Set device=auto.")
    return device


def enter_device(cfg: Config) -> torch.device:
    """Make this rank's device the current one, and connect to the other ranks. Calling it again does no harm."""
    device = pick_device(cfg)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    settle_for_device(cfg, device)
    join_ranks(device, cfg.dist_timeout)
    track_device(device)
    return device


def join_ranks(device: torch.device, timeout: float) -> None:
    """Connect to the other ranks that the environment names, unless that is done."""
    comm.set_timeout(timedelta(seconds=timeout))
    if dist.is_initialized():
        return
    if "TORCHELASTIC_RUN_ID" in os.environ:
        exit_with_parent(int(os.environ.get("PIMM_LAUNCHER_PID", os.getppid())))
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        comm.join("nccl" if device.type == "cuda" else "gloo", timedelta(seconds=timeout))


class Parallel:
    """This rank's device and its place among the others, with the model that `wrap` has distributed.

    `model` is what a step calls, and `module` is the user's own inside it.
    All ranks call the methods together. Slices, seeds, counts and metrics go by `data_rank` and `data_size`.
    """

    model: Any
    module: nn.Module

    def __init__(self, cfg: Config) -> None:
        self.cfg = cfg
        self.device = pick_device(cfg)
        self.shape = MeshShape.of(cfg.parallel)
        self.data = DataRanks.of(cfg)
        self.data_rank = self.data.rank
        self.data_size = self.data.size
        self.is_distributed = comm.get_world_size() > 1
        self.is_main = comm.is_main_process()
        #: The device mesh of a sharded model, else None.
        self.mesh: Any = None
        self._strategy: Replicas | fsdp.Shards | None = None
        self._copies: tensor.Copies | None = None
        self._same_batch: SameBatchCheck | None = None

    @property
    def strategy(self) -> Replicas | fsdp.Shards | None:
        """How the ranks share the model. None on one rank."""
        return self._strategy

    @property
    def is_sharded(self) -> bool:
        return self.mesh is not None

    @property
    def needs_every_gradient(self) -> bool:
        """Whether each backward must reach every parameter that trains."""
        return not (self.is_sharded or self.cfg.find_unused_parameters)

    @property
    def _wants_shards(self) -> bool:
        return self.is_distributed and (self.cfg.parallel.get("strategy") == "fsdp2" or self.shape.tensor > 1)

    def build(self, construct: Callable[[], nn.Module]) -> Any:
        """`wrap` what `construct` returns. With `parallel.init="meta"`, no rank holds all of it meanwhile."""
        if self._wants_shards and self.cfg.parallel.get("init") == "meta":
            return build_in_slices(construct, self.wrap)
        return self.wrap(construct())

    def wrap(self, model: nn.Module) -> Any:
        """Move, distribute and compile the model. Whatever of that it arrives with is kept."""
        cfg = self.cfg
        self.mesh = _mesh_of(model)
        if self.is_distributed and cfg.sync_bn and _ddp_in(model) is None:
            model = _sync_batch_norm(model, self.device)
        self.module = unwrap(model)
        settle_for_model(cfg, self.module)
        if self.shape.context > 1:
            self._split_tokens()
        if blocks := cfg.checkpoint_activations:
            checkpoint_activations(self.module, None if blocks is True else blocks)
        self.model = _compiled(self._distribute(model), cfg.compile)
        return self.model

    def _distribute(self, model: nn.Module) -> nn.Module:
        ddp = _ddp_in(model)
        if ddp is not None and self.shape.tensor > 1:
            raise ConfigError(f"parallel.tensor={self.shape.tensor} cannot split a model that arrives in DDP.")
        if self.is_sharded or (self._wants_shards and ddp is None):
            self._shard()
            return model
        if not self.is_distributed:
            model.to(self.device)
            return model
        if ddp is None:
            model = ddp = replicate(model.to(self.device), self.cfg.find_unused_parameters)
        self._strategy = Replicas(ddp, is_exact=self.device.type == "cpu" or self.cfg.deterministic)
        return model

    def _split_tokens(self) -> None:
        splitting = [module for module in self.module.modules() if isinstance(module, SplitsTokens)]
        if not splitting:
            raise ConfigError(
                f"parallel.context={self.shape.context}: {type(self.module).__name__} has no split_tokens method, so "
                "its tokens cannot be split over ranks. Remove that key."
            )
        mesh = self.shape.build_context(self.device.type, timedelta(seconds=self.cfg.dist_timeout))
        for module in splitting:
            module.split_tokens(TokenSplit(mesh.get_group()))
        self._same_batch = SameBatchCheck(mesh, "context")

    def _shard(self) -> None:
        cfg = self.cfg
        shape = self.shape
        if shape.tensor > 1:
            torch_compat.require_torch("2.7", f"parallel.tensor={shape.tensor}")
        if self.device.type != "cuda":
            torch_compat.require_torch("2.7", f"parallel.strategy='fsdp2' on the device {self.device.type}")
        if self.is_sharded:  # By the user. The root takes whatever that left whole.
            self._strategy = fsdp.shard(self.module, [], self.mesh, None)
            return
        self.mesh = shape.build(self.device.type, timedelta(seconds=cfg.dist_timeout))
        dtype = getattr(torch, cfg.amp_dtype) if cfg.enable_amp else None
        shard = partial(fsdp.shard, self.module, cfg.parallel.get("wrap"), data_mesh(self.mesh), dtype)
        if shape.tensor > 1:
            self._strategy = shard(tensor.Splitter(self.module, cfg.parallel.get("plan"), self.mesh["tensor"]).split)
            self._copies = tensor.Copies(self.module, self.mesh["tensor"])
            self._same_batch = SameBatchCheck(self.mesh["tensor"], "tensor")
        else:
            self._strategy = shard()

    def _along(self, dimension: str) -> Any:
        """The ranks that differ from this one in that dimension of the mesh, if it has it."""
        return self.mesh[dimension] if dimension in (getattr(self.mesh, "mesh_dim_names", None) or ()) else None

    def autocast(self, enabled: bool | None = None) -> AbstractContextManager[Any]:
        """Autocast to `amp_dtype`, by default as `enable_amp` says."""
        enabled = self.cfg.enable_amp if enabled is None else enabled
        return torch.autocast(self.device.type, getattr(torch, self.cfg.amp_dtype)) if enabled else nullcontext()

    def begin_step(self) -> None:
        """Follow what hooks have frozen or thawed."""
        if self._strategy is not None:
            self._strategy.begin_step()

    def check_batch(self, batch: Any, ids: Sequence[Any]) -> None:
        """Make sure that the ranks that share a batch have the same."""
        if self._same_batch is not None:
            self._same_batch(batch, ids)

    def gradient_sync(self, on: bool) -> AbstractContextManager[None]:
        """Goes around one forward and backward. The ranks exchange gradients only if it is `on`, or they must."""
        return nullcontext() if self._strategy is None else self._strategy.gradient_sync(on)

    def end_backward(self) -> None:
        """Complete the gradients, after a step's last backward."""
        if self._strategy is not None:
            self._strategy.end_backward()
        if self._copies is not None:
            self._copies.end_backward()

    def reshard(self) -> None:
        """Put the shards back in place of the gathered parameters that a forward with no backward leaves."""
        if self.is_sharded:
            fsdp.reshard(self.module)

    def broadcast_buffers(self) -> None:
        """Give every rank the buffers of rank 0, which are those that a checkpoint holds."""
        if self.is_distributed and (buffers := [buffer for _, _, buffer in torch_compat.saved_buffers(self.module)]):
            torch_compat.broadcast_tensors(buffers)

    def full_state_dict(self, module: nn.Module) -> dict[str, Any]:
        """A copy of the module's state, whole and on the host."""
        state = {}
        for key, value in module.state_dict().items():
            state[key] = whole(value).to("cpu", copy=True) if torch.is_tensor(value) else copy.deepcopy(value)
        return state

    def check_replicas(self) -> None:
        """Stop if the ranks' copies of the weights have drifted apart."""
        if name := self._first_drifted():
            raise RuntimeError(
                f"The ranks hold different values of {name}, so no checkpoint is written. A hook, the model or the "
                "optimizer changes it in a way that depends on the rank. Each rank draws its own random numbers."
            )

    def _first_drifted(self) -> str | None:
        if isinstance(self._strategy, Replicas):
            return first_difference(self._strategy.parameters)
        for dimension in ("replicate", "tensor"):
            if (mesh := self._along(dimension)) is not None:
                self.reshard()
                copied = {
                    name: parameter
                    for name, parameter in self.module.named_parameters()
                    if not is_split_along(parameter, dimension)
                }
                if name := comm.first_of(first_difference(copied, mesh)):
                    return name
        return None


def _sync_batch_norm(model: nn.Module, device: torch.device) -> nn.Module:
    converted = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    if device.type == "cpu" and any(isinstance(module, nn.SyncBatchNorm) for module in converted.modules()):
        raise ConfigError("sync_bn=True needs CUDA: torch has no SyncBatchNorm for CPU ranks. Set sync_bn=False.")
    return converted


def _compiled(model: nn.Module, setting: bool | Mapping[str, Any]) -> Any:
    """The model under `torch.compile`, if the config's `compile` asks for that and it is not yet."""
    if setting is False or any(torch_compat.inside_compile(layer) is not None for layer in _layers(model)):
        return model
    options = dict(setting) if isinstance(setting, Mapping) else {}
    if problems := argument_problems(torch.compile, options, ["model"]):
        raise ConfigError(f"compile: {problems[0]}")
    return torch.compile(model, **options)
