from pathlib import Path

from torch.utils.data import IterableDataset


class Lines(IterableDataset):
    def __init__(self, path, split):
        lines = Path(path).read_bytes().splitlines()
        self.lines = {"train": lines[:100], "valid": lines[100:110], "test": lines[110:]}[split]
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]

    def __iter__(self):
        while self.done < len(self.lines):
            self.done += 1
            yield {"input_ids": list(self.lines[self.done - 1])}
        self.done = 0
