"""Context parallelism: neighbouring ranks take the same batch, and each computes a share of its tokens.

Only self-attention needs all tokens. Around it, an all-to-all gives each rank all tokens for a share of the heads, and
another turns that back (DeepSpeed-Ulysses, arXiv 2309.14509). Shares may differ in size, so nothing is padded.

Every rank ends with the whole output and the same loss. The gather's backward multiplies by the number of ranks, so the
average of gradients that DDP and FSDP2 take over all ranks is the gradient of that loss.
"""

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Protocol, runtime_checkable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pimm.utils.errors import ConfigError

_HEADS, _TOKENS = 1, 2  # The dimensions of attention's (B, heads, tokens, width).


class TokenSplit:
    """One rank's part in splitting tokens over `group`. All its ranks make the same calls in the same order."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.size = group.size()
        self.rank = group.rank()
        self._sequences: list[list[int]] = []

    def begin(self, token_counts: Sequence[int]) -> None:
        """Before a forward: state the whole length of each sequence that is split. Self-attention sees them joined."""
        if min(token_counts) < self.size:
            raise ConfigError(f"parallel.context={self.size} is more than a sample's {min(token_counts)} tokens.")
        self._sequences = [self._shares(count) for count in token_counts]

    def _shares(self, count: int) -> list[int]:
        each, extra = divmod(count, self.size)
        return [each + (rank < extra) for rank in range(self.size)]

    def share(self, tensor: Tensor, dim: int) -> Tensor:
        """This rank's tokens of a whole `tensor`."""
        shares = self._shares(tensor.shape[dim])
        return tensor.narrow(dim, sum(shares[: self.rank]), shares[self.rank])

    def gather(self, tensor: Tensor, dim: int) -> Tensor:
        """The whole of the last sequence that `begin` named, from each rank's share."""
        return _Gather.apply(tensor, self, dim, self._sequences[-1])

    def attend_across_ranks(self, module: nn.Module) -> None:
        """Make the calls of `scaled_dot_product_attention` in a self-attention layer see the tokens of all ranks."""
        forward = module.forward

        @torch.compiler.disable
        @wraps(forward)
        def attend(*args: Any, **kwargs: Any) -> Any:
            with _AttentionMode(self) as mode:
                output = forward(*args, **kwargs)
            if not mode.has_attended:
                raise ConfigError(
                    f"parallel.context={self.size} needs {type(module).__name__} to call torch's "
                    "scaled_dot_product_attention. Switch off any other attention backend."
                )
            return output

        module.forward = attend

    def attention(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """Attention of this rank's tokens to those of all ranks. Each tensor is (B, heads, tokens, width)."""
        if options.get("attn_mask") is not None or options.get("is_causal"):
            raise ConfigError(f"parallel.context={self.size} cannot split attention that has a mask.")
        heads = self._shares(query.shape[_HEADS])
        tokens = [sum(shares) for shares in zip(*self._sequences, strict=True)]
        if key.shape[_TOKENS] != tokens[self.rank]:
            raise RuntimeError(f"This rank has {key.shape[_TOKENS]} tokens, and `begin` gave it {tokens[self.rank]}.")
        dtype = value.dtype  # Under autocast, a norm may have left the query and the key wider.
        inputs = [_AllToAll.apply(one.to(dtype), self, _HEADS, heads, _TOKENS, tokens) for one in (query, key, value)]
        output = F.scaled_dot_product_attention(*inputs, **options)
        return _AllToAll.apply(output, self, _TOKENS, tokens, _HEADS, heads)

    def exchange(self, pieces: Sequence[Tensor], dim: int, sizes: Sequence[int]) -> Tensor:
        """Send `pieces[r]` to rank r, and join what arrives along `dim`, where rank r's piece has `sizes[r]`."""
        like = pieces[self.rank]
        shapes = [(*like.shape[:dim], size, *like.shape[dim + 1 :]) for size in sizes]
        counts = [math.prod(shape) for shape in shapes]
        sent = torch.cat([piece.reshape(-1) for piece in pieces])
        received = sent.new_empty(sum(counts))
        dist.all_to_all_single(received, sent, counts, [piece.numel() for piece in pieces], group=self.group)
        return torch.cat([part.view(shape) for part, shape in zip(received.split(counts), shapes, strict=True)], dim)


@runtime_checkable
class SplitsTokens(Protocol):
    """A model that can run under `parallel.context`."""

    def split_tokens(self, split: TokenSplit) -> None:
        """From now on, compute this rank's share of the tokens, and gather the output. May raise `ConfigError`."""


class _AttentionMode(TorchFunctionMode):
    """Hands torch's attention to `TokenSplit.attention`."""

    def __init__(self, split: TokenSplit) -> None:
        super().__init__()
        self.split = split
        self.has_attended = False

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.scaled_dot_product_attention:
            self.has_attended = True
            function = self.split.attention
        return function(*args, **(kwargs or {}))


class _AllToAll(torch.autograd.Function):
    """Scatters one dimension over the ranks and gathers another. Its backward is the reverse."""

    @staticmethod
    def forward(
        ctx: Any,
        tensor: Tensor,
        split: TokenSplit,
        scattered_dim: int,
        scattered_sizes: list[int],
        gathered_dim: int,
        gathered_sizes: list[int],
    ) -> Tensor:
        ctx.reverse = (split, gathered_dim, gathered_sizes, scattered_dim, scattered_sizes)
        return split.exchange(tensor.split(scattered_sizes, scattered_dim), gathered_dim, gathered_sizes)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(gradient, *ctx.reverse), None, None, None, None, None


class _Gather(torch.autograd.Function):
    """Joins the ranks' shares. All ranks go on with the same numbers, so its backward needs no exchange."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, split: TokenSplit, dim: int, sizes: list[int]) -> Tensor:
        ctx.split = split
        ctx.dim = dim
        return split.exchange([tensor] * split.size, dim, sizes)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.split.share(gradient, ctx.dim) * ctx.split.size, None, None, None
