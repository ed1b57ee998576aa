"""The baseline: nanoGPT's recipe for characters, written in plain PyTorch from its description.

The defaults are those of its CPU recipe. Prints one JSON line at the end.
"""

import argparse
import json
import math
import time
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    """A GPT-2 block without biases."""

    def __init__(self, width: int, heads: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.drop = heads, nn.Dropout(dropout)
        self.norms = nn.ModuleList(nn.LayerNorm(width, bias=False) for _ in range(2))
        self.qkv = linear(width, 3 * width)
        self.up = linear(width, 4 * width)
        self.mix = linear(width, width, 0.02 / math.sqrt(2 * layers))
        self.down = linear(4 * width, width, 0.02 / math.sqrt(2 * layers))

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.norms[0](x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        dropout = self.drop.p * self.training
        seen = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        x = x + self.drop(self.mix(seen.transpose(1, 2).flatten(2)))
        return x + self.drop(self.down(F.gelu(self.up(self.norms[1](x)))))


class GPT(nn.Module):
    """Learned positions, and a head that is tied to the embedding."""

    def __init__(
        self, vocab: int, context: int, layers: int, width: int, heads: int, dropout: float
    ) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(vocab, width))
        self.places = nn.Parameter(0.02 * torch.randn(context, width))
        blocks = (Block(width, heads, layers, dropout) for _ in range(layers))
        self.body = nn.Sequential(nn.Dropout(dropout), *blocks, nn.LayerNorm(width, bias=False))

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        x = self.body(F.embedding(inputs, self.tokens) + self.places[: inputs.shape[1]])
        return F.cross_entropy(F.linear(x, self.tokens).flatten(0, 1), targets.flatten())


def linear(inputs: int, outputs: int, std: float = 0.02) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=std)
    return layer


def random_batch(ids: np.ndarray, rows: int, context: int) -> tuple[Tensor, Tensor]:
    """Slice each row, then stack."""
    starts = torch.randint(len(ids) - context, (rows,)).tolist()
    inputs, targets = (
        torch.stack(
            [torch.from_numpy(ids[i + by : i + by + context].astype(np.int64)) for i in starts]
        )
        for by in (0, 1)
    )
    return inputs, targets


def rate(step: int, steps: int, peak: float, warmup: int) -> float:
    if step < warmup:
        return peak * (step + 1) / (warmup + 1)
    return peak * (0.55 + 0.45 * math.cos(math.pi * (step - warmup) / (steps - warmup)))


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("text", type=Path)
    options = {"layers": 4, "heads": 4, "width": 128, "context": 64, "batch": 12, "steps": 2000}
    options |= {"lr": 1e-3, "warmup": 100, "estimate-every": 250, "vocab": 0, "device": "cpu"}
    options |= {"estimate-batches": 20, "dropout": 0.0, "stop-at": 0.0}
    for name, default in options.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--bf16", action="store_true")
    args = parser.parse_args()
    cuda = args.device == "cuda"
    torch.set_float32_matmul_precision("high" if cuda else "highest")
    torch.manual_seed(1337)

    codes = np.frombuffer(args.text.read_text(encoding="utf-8").encode("utf-32-le"), np.uint32)
    alphabet, ids = np.unique(codes, return_inverse=True)
    train, valid = np.split(ids.astype(np.uint16), [int(0.9 * len(ids))])

    size = args.context, args.layers, args.width, args.heads
    model = GPT(args.vocab or len(alphabet), *size, args.dropout).to(args.device)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=args.bf16 or None)
    trained = torch.compile(model) if args.compile else model

    def loss(forward: nn.Module, *batch: Tensor) -> Tensor:
        if cuda:
            batch = tuple(part.pin_memory().to("cuda", non_blocking=True) for part in batch)
        with torch.autocast(args.device, torch.bfloat16, enabled=args.bf16):
            return forward(*batch)

    @torch.no_grad()
    def estimate(split: np.ndarray) -> float:
        batches = range(args.estimate_batches)
        losses = [loss(trained, *random_batch(split, args.batch, args.context)) for _ in batches]
        return torch.stack(losses).mean().item()

    curve, estimates = [], []  # each loss with its time of day
    for step in range(args.steps):
        if args.estimate_every and step % args.estimate_every == 0:
            model.eval()
            _, found = estimate(train), estimate(valid)
            estimates.append((time.time(), found))
            model.train()
            if found <= args.stop_at:
                break
        for group in optimizer.param_groups:
            group["lr"] = rate(step, args.steps, args.lr, args.warmup)
        last = loss(trained, *random_batch(train, args.batch, args.context))
        last.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if (step + 1) % 10 == 0:
            value = last.item()  # waits for the device
            curve.append((time.time(), value))
    finished = time.perf_counter()

    # Not part of the recipe, so it is timed, to be taken off: the loss on all held-out text.
    held_out, nats = torch.from_numpy(valid.astype(np.int64)), 0.0
    whole = (len(held_out) - 1) // args.context * args.context
    inputs, targets = (held_out[by : whole + by].view(-1, args.context) for by in (0, 1))
    model.eval()
    with torch.no_grad():
        for batch in zip(inputs.split(args.batch), targets.split(args.batch), strict=True):
            nats += loss(model, *batch).item() * batch[1].numel()
    late = curve[len(curve) // 2 - 1 :]
    rate_of_tokens = 10 * (len(late) - 1) * args.batch * args.context / (late[-1][0] - late[0][0])
    result = {"loss": nats / whole, "tokens_per_second": rate_of_tokens}
    result |= {"curve": curve, "estimates": estimates}
    result["gpu_bytes"] = torch.cuda.max_memory_reserved()
    print(json.dumps(result | {"scoring_seconds": time.perf_counter() - finished}))


if __name__ == "__main__":
    main()
