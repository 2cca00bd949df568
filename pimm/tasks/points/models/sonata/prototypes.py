"""The head, and the two computations on the table of points and prototypes. The table exists only in chunks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

_SINKHORN_ROUNDS = 3
#: The entries of the table that exist at once. On the CPU they should fit its cache.
_CHUNK_ENTRIES = {"cpu": 2**20}
_DEVICE_CHUNK_ENTRIES = 2**26


class PrototypeHead(nn.Module):
    """An MLP whose unit-length output is compared with each of the unit-length `prototypes`."""

    def __init__(self, in_channels: int, hidden_channels: int, embed_channels: int, num_prototypes: int) -> None:
        super().__init__()
        first = nn.Linear(in_channels, hidden_channels)
        second = nn.Linear(hidden_channels, embed_channels)
        for layer in (first, second):
            nn.init.normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)
        self.mlp = nn.Sequential(first, nn.GELU(), second)
        self.prototype = nn.utils.parametrizations.weight_norm(nn.Linear(embed_channels, num_prototypes, bias=False))
        nn.init.ones_(self.prototype.parametrizations.weight.original0.requires_grad_(False))

    def forward(self, features: Tensor) -> Tensor:
        """The embeddings (N, E)."""
        embeddings = self.mlp(features)
        return F.normalize(embeddings, dim=1, eps=1e-6 if embeddings.dtype == torch.float16 else 1e-12)

    def prototypes(self) -> Tensor:
        """(K, E)"""
        return self.prototype.weight


class Targets(NamedTuple):
    """One loss. A row learns softmax(cosines / `temperature` + `bias`), of the teacher's `embeddings[rows]`."""

    embeddings: Tensor
    rows: Tensor
    prototypes: Tensor
    temperature: float
    bias: Tensor
    #: (M,): each of the student's rows' weight in this loss, and the weight of this loss in their sum.
    weights: Tensor
    loss_weight: float


def chunks(rows: int, prototypes: Tensor) -> Iterator[slice]:
    step = max(_CHUNK_ENTRIES.get(prototypes.device.type, _DEVICE_CHUNK_ENTRIES) // len(prototypes), 1)
    return (slice(start, start + step) for start in range(0, rows, step))


def _logits(embeddings: Tensor, prototypes: Tensor, temperature: float) -> Tensor:
    cosines = embeddings @ prototypes.T
    return cosines.to(torch.promote_types(cosines.dtype, torch.float32)).div_(temperature)


@torch.no_grad()
def balance(
    parts: Sequence[tuple[Tensor, Tensor]], prototypes: Tensor, temperature: float, total: Callable[[Tensor], Tensor]
) -> Tensor:
    """The biases (losses, K) that give the prototypes about equal shares of each loss's pairs (arXiv 2006.09882).

    Each part holds the teacher's embeddings (M, E), and how many pairs (losses, M) each is in. `total` sums over ranks.
    """
    losses = len(parts[0][1])
    used = [uses.any(dim=0).nonzero()[:, 0] for _, uses in parts]
    biases = prototypes.new_zeros(losses, len(prototypes), dtype=torch.float64)
    for round_number in range(_SINKHORN_ROUNDS):
        gains = biases.exp()
        shares = torch.zeros_like(biases)
        for (embeddings, uses), used_rows in zip(parts, used, strict=True):
            for chunk in chunks(len(used_rows), prototypes):
                logits = _logits(embeddings[used_rows[chunk]], prototypes, temperature)
                shares += _column_sums(logits, uses[:, used_rows[chunk]], gains if round_number else None)
        biases -= total(shares).clamp(min=torch.finfo(torch.float64).tiny).log()
        biases -= biases.amax(dim=1, keepdim=True)
    return biases


def _column_sums(logits: Tensor, uses: Tensor, gains: Tensor | None) -> Tensor:
    """(losses, K): of softmax(`logits` + log `gains`), or else of exp(`logits`), with rows counted `uses` times."""
    peaks = logits.amax(dim=1, keepdim=True)
    table = logits.sub_(peaks).exp_()
    with torch.autocast(table.device.type, enabled=False):
        if gains is None:
            factors = uses * peaks.T.double().exp()
        else:
            factors = uses / (gains.to(table.dtype) @ table.T).double().clamp(min=torch.finfo(table.dtype).tiny)
        # The product runs in float32, on factors that are scaled to at most 1.
        scales = factors.amax(dim=1, keepdim=True).clamp(min=torch.finfo(torch.float64).tiny)
        sums = ((factors / scales).to(table.dtype) @ table) * scales
    return sums if gains is None else sums * gains


def distillation_losses(
    embeddings: Tensor, prototypes: Tensor, temperature: float, targets: Sequence[Targets]
) -> tuple[Tensor, Tensor]:
    """The weighted sum of the cross-entropies of the student's `embeddings` (M, E), and each of them detached."""
    return _Distillation.apply(embeddings, prototypes, temperature, targets)


class _Distillation(torch.autograd.Function):
    """Works out the gradients with the losses, so that no chunk is kept or made twice."""

    @staticmethod
    def forward(
        ctx: Any, embeddings: Tensor, prototypes: Tensor, temperature: float, targets: Sequence[Targets]
    ) -> tuple[Tensor, Tensor]:
        wide = torch.promote_types(embeddings.dtype, torch.float32)
        losses = embeddings.new_zeros(len(targets), dtype=wide)
        weights = torch.stack([target.weights * target.loss_weight for target in targets]).to(wide)
        # The products may run in float16, where weights this small would vanish.
        scale = weights.amax().clamp(min=torch.finfo(wide).tiny)
        weights = weights[:, :, None] / scale
        of_embeddings = torch.empty_like(embeddings, dtype=wide)
        of_prototypes = torch.zeros_like(prototypes, dtype=wide)
        for rows in chunks(len(embeddings), prototypes):
            log_shares = _logits(embeddings[rows], prototypes, temperature).log_softmax(dim=1)
            errors = log_shares.exp().mul_(weights[:, rows].sum(dim=0))
            for number, target in enumerate(targets):
                teacher = target.embeddings.index_select(0, target.rows[rows])
                wanted = (
                    _logits(teacher, target.prototypes, target.temperature).add_(target.bias.to(wide)).softmax(dim=1)
                )
                errors.addcmul_(wanted, weights[number, rows], value=-1)
                losses[number] -= (wanted.mul_(log_shares).sum(dim=1) * target.weights[rows]).sum()
            of_embeddings[rows] = errors @ prototypes
            of_prototypes += errors.T @ embeddings[rows]
        ctx.save_for_backward(of_embeddings, of_prototypes, scale / temperature)
        ctx.mark_non_differentiable(losses)
        return torch.stack(
            [loss * target.loss_weight for loss, target in zip(losses, targets, strict=True)]
        ).sum(), losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, Tensor, None, None]:
        of_embeddings, of_prototypes, scale = ctx.saved_tensors
        return of_embeddings * (gradient * scale), of_prototypes * (gradient * scale), None, None
