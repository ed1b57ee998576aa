"""Muon: momentum that is orthogonalized before it is applied to a weight matrix."""

import torch
from torch import Tensor

from samestep.distributed.context import DistributedContext

# An iteration maps each singular value s to a*s + b*s^3 + c*s^5. Each polynomial is the closest
# to one over the range that the previous one leaves, starting from [0.02, 1], so four are enough.
_NEWTON_SCHULZ_COEFFICIENTS = [
    (7.6075, -21.2365, 15.2643),
    (3.1862, -2.3423, 0.4772),
    (2.1983, -1.5489, 0.3910),
    (1.8657, -1.2233, 0.3578),
]


def transpose_if_tall(matrix: Tensor) -> Tensor:
    """Return a view with no more rows than columns, so that transposed shapes stack together."""
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix


def orthogonalize(x: Tensor) -> Tensor:
    """Move the singular values of each matrix of (count, rows, columns >= rows) close to one."""
    x = x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-12)
    for iteration, (a, b, c) in enumerate(_NEWTON_SCHULZ_COEFFICIENTS):
        gram = x @ x.mT
        if iteration == 0:  # The Gram matrix gives a tighter bound on the largest singular value.
            bound = 1.02 * torch.linalg.matrix_norm(gram, keepdim=True) + 1e-12
            x, gram = x * bound.rsqrt(), gram / bound
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def orthogonalize_sharded(stacks: list[Tensor], context: DistributedContext) -> list[Tensor]:
    """Orthogonalize this rank's shard of each stack, and all-gather the results in one call."""
    if context.world_size == 1:
        return [orthogonalize(stack) for stack in stacks]
    shards = []
    for stack in stacks:
        shard_size = -(-len(stack) // context.world_size)
        local = stack[context.rank * shard_size :][:shard_size]
        shards.append(stack.new_zeros(shard_size, *stack.shape[1:]))
        shards[-1][: len(local)] = orthogonalize(local)
    gathered = context.all_gather(torch.cat([shard.flatten() for shard in shards]))
    parts = gathered.split([shard.numel() for shard in shards], dim=1)
    return [
        part.reshape(-1, *stack.shape[1:])[: len(stack)]
        for part, stack in zip(parts, stacks, strict=True)
    ]
