"""The default chain for one square leaf in plain PyTorch, as a careful user would write it.

It is spared some of our work: it packs no bits, breaks ties as it likes and checks nothing.
"""

import torch

SIDE, KEEP, DECAY, LLOYD_STEPS = 64, 128, 0.95, 6

Payload = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]


def _tiles(matrix: torch.Tensor) -> torch.Tensor:
    rows, cols = matrix.shape
    return matrix.view(rows // SIDE, SIDE, cols // SIDE, SIDE).transpose(1, 2)


def _values(negative: torch.Tensor, upper: torch.Tensor, levels: torch.Tensor) -> torch.Tensor:
    magnitude = torch.where(upper, levels[:, 1:], levels[:, :1])
    return torch.where(negative, -magnitude, magnitude)


def encode(delta: torch.Tensor, error: torch.Tensor) -> Payload:
    """Updates `error` in place."""
    torch.add(delta, error, alpha=DECAY, out=error)
    chunks = _tiles(error).reshape(-1, SIDE * SIDE)
    magnitude, indices = chunks.abs().topk(KEEP, sorted=False)
    negative = chunks.gather(1, indices) < 0

    upper = magnitude > magnitude.mean(1, keepdim=True)
    for _ in range(1 + LLOYD_STEPS):
        means = [(magnitude * side).sum(1) / side.sum(1).clamp(min=1) for side in (~upper, upper)]
        levels = torch.stack(means, 1)
        upper = magnitude > levels.mean(1, keepdim=True)

    chunks.scatter_add_(1, indices, -_values(negative, upper, levels))
    _tiles(error).copy_(chunks.view(_tiles(error).shape))
    return indices, negative, upper, levels


def _joined(payloads: list[Payload]) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.cat([p[0] for p in payloads], 1), torch.cat([_values(*p[1:]) for p in payloads], 1)


def apply_by_reduce(anchor: torch.Tensor, payloads: list[Payload]) -> None:
    indices, values = _joined(payloads)
    mean = torch.zeros(len(indices), SIDE * SIDE)
    mean.scatter_reduce_(1, indices, values, "mean", include_self=False)
    _tiles(anchor).sub_(mean.view(_tiles(anchor).shape))


def apply_by_add(anchor: torch.Tensor, payloads: list[Payload]) -> None:
    """The same without `scatter_reduce`, which makes several dense temporaries."""
    indices, values = _joined(payloads)
    senders = torch.zeros(len(indices), SIDE * SIDE, dtype=torch.uint8)
    senders.scatter_add_(1, indices, torch.ones_like(indices, dtype=torch.uint8))
    mean = torch.zeros(senders.shape).scatter_add_(1, indices, values / senders.gather(1, indices))
    _tiles(anchor).sub_(mean.view(_tiles(anchor).shape))
