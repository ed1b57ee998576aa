"""Sequential recommendation: from the items that a user has had, rank all items for the next one.

`python next_item.py FILE` prints the scores of ranking by popularity.
"""

import sys
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import samestep

PADDING = 0  # items count from 1
HIDDEN = {"train": 2, "valid": 1, "test": 0}  # of the items at the end of a history
TOP = 10


class Histories(torch.utils.data.Dataset[Tensor]):
    """A row is one user's items, up to the one that the split predicts.

    The file has a line for each user: `user item item ...`, oldest first.
    """

    def __init__(self, path: str, split: str, max_items: int = 50) -> None:
        numbers: dict[str, int] = {}
        users = [
            [numbers.setdefault(item, len(numbers) + 1) for item in line.split()[1:]]
            for line in Path(path).read_text(encoding="utf-8-sig").splitlines()
        ]
        known = (items[: max(0, len(items) - HIDDEN[split])] for items in users)
        self.rows = [torch.tensor(items) for items in known if len(items) > 1]
        self.max_items = max_items
        self.lengths = [min(len(row) - 1, max_items) for row in self.rows]  # for the sampler
        self.task_args = {"items": len(numbers)}  # for the task

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Tensor:
        return self.rows[index]

    def collate_fn(self, rows: list[Tensor]) -> dict[str, Tensor]:
        recent = [row[-self.max_items - 1 :] for row in rows]
        return {
            "inputs": pad_sequence([row[:-1] for row in recent], batch_first=True),
            "targets": pad_sequence([row[1:] for row in recent], batch_first=True),
            "history": pad_sequence([row[:-1] for row in rows], batch_first=True),
            "next": torch.stack([row[-1] for row in rows]),
        }


class NextItem(samestep.Task):
    """A causal transformer over items. It trains on every position, and is scored on the last."""

    monitor = f"ndcg@{TOP}"
    higher_is_better = True
    targets = "items"

    def __init__(self, model: samestep.Transformer, tokenizer: None, items: int) -> None:
        super().__init__()
        self.model = model.causal_lm(1 + items, tied=True)

    def forward(self, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
        real = batch["targets"] != PADDING
        return self.model.loss(batch["inputs"], batch["targets"], real), real.sum()

    def predict(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        hidden = self.model.hidden(batch["inputs"])  # (users, length, width)
        last = (batch["inputs"] != PADDING).sum(1) - 1
        with torch.autocast(hidden.device.type, enabled=False):  # bf16 would make many ties
            scores = self.model.logits(hidden[torch.arange(len(last)), last].float())
        return ranked(scores, batch)


def ranked(scores: Tensor, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each user's hit and gain, from a score for every item, (users, 1 + items).

    The rivals are all items that the user has not had. They win ties.
    """
    wanted = batch["next"][:, None]
    ahead = ~(scores < scores.gather(1, wanted))
    ahead.scatter_(1, torch.cat([batch["history"], wanted], dim=1), False)
    ahead[:, PADDING] = False
    rank = 1 + ahead.sum(1)
    hit = (rank <= TOP).float()
    return {f"hr@{TOP}": hit, f"ndcg@{TOP}": hit / torch.log2(1 + rank)}


def popularity(path: str) -> dict[str, float]:
    """The test scores of ranking the items by how often the training data has them."""
    train, test = Histories(path, "train"), Histories(path, "test")
    counts = torch.cat(train.rows).bincount(minlength=1 + train.task_args["items"])
    loader = torch.utils.data.DataLoader(test, 1024, collate_fn=test.collate_fn)
    parts = [ranked(counts.expand(len(batch["next"]), -1), batch) for batch in loader]
    return {name: float(torch.cat([part[name] for part in parts]).mean()) for name in parts[0]}


if __name__ == "__main__":
    print(*(f"{name} {score:.4f}" for name, score in popularity(sys.argv[1]).items()), sep="  ")
