"""`samestep.loaders`: the batches of a run, for a training loop of the user's."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from samestep import config, process, sources
from samestep.api import jobs
from samestep.data import loader as dealing
from samestep.data.custom.rows import Collate
from samestep.data.feeds import Place
from samestep.data.fingerprint import digest
from samestep.data.samplers import InOrder
from samestep.data.tokenizer import Tokenizers
from samestep.distributed.context import DistributedContext
from samestep.errors import UserError
from samestep.settings import LoaderSettings

_ORDERING = ("seed", "data.", "sampler.", "loader.")


class Loader:
    """This process's share of each batch of a split. Each loop over it is the next epoch.

    It asks for its rank when it is iterated, so it may be built before the processes have met.
    """

    batch_sampler = None  # Lightning reads it wherever it finds a `sampler`

    def __init__(
        self, build: Callable[[DistributedContext], dealing.Loader], mark: str, trains: bool
    ) -> None:
        self._build, self._mark, self._trains = build, mark, trains
        self._built: dict[DistributedContext, dealing.Loader] = {}
        self._start = self._now = Place()  # of the next loop; after the latest batch
        # Of the latest batch:
        self.rows = np.zeros(0, np.int64)  # their numbers in the split
        self.weight = 1.0  # times its mean loss, makes the average over processes that of all rows

    def __iter__(self) -> Iterator[Any]:
        context, loader = self._for_this_rank()
        loader.seek(*self._start)
        for (micro,) in loader:
            self._now = micro.info.next_position
            if self._now.epoch > self._start.epoch:  # not every loop asks for a batch too many
                self._start = self._now
            self.rows = micro.example_indices[:0] if micro.is_dummy else micro.example_indices
            self.weight = context.world_size * len(self.rows) / micro.info.size
            if micro.info.log_message and context.is_main_process:
                print(micro.info.log_message)
            if self._trains or not micro.is_dummy:
                yield micro.tensors

    def __len__(self) -> int:
        """The batches of the whole epoch. A stream has no length."""
        context, loader = self._for_this_rank()
        if (steps := loader.feed.steps(self._start.epoch)) is None:
            raise TypeError("a stream has no length")
        if self._trains or context.is_main_process:
            return steps
        return sum(len(drawn.rows) > context.rank for drawn in loader.feed.batches(Place()))

    def __bool__(self) -> bool:
        return True

    @property
    def epoch(self) -> int:
        """That of the next batch, from 0."""
        return self._now.epoch

    def set_epoch(self, epoch: int) -> None:
        """Only a loop that leaves its epochs unfinished needs this."""
        if epoch != self._start.epoch:
            self._start = self._now = Place(epoch)

    @property
    def sampler(self) -> Loader:
        """Where Lightning and loops for a `DistributedSampler` look for `set_epoch`."""
        return self

    def state_dict(self) -> dict[str, Any]:
        """The place after the latest batch, in plain values. It is the same on every process."""
        return {"place": json.loads(json.dumps(self._now)), "order": self._mark}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """The next loop goes on from there, on any number of processes."""
        if state.get("order") != self._mark:
            raise UserError(
                "That state is of another loader; use the same split, data, seed, sampler and "
                "batch size."
            )
        self._start = self._now = Place(*state["place"])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_built": {}}  # they may hold workers

    def _for_this_rank(self) -> tuple[DistributedContext, dealing.Loader]:
        rank, size = process.rank(), process.world_size()
        if dist.is_initialized():
            rank, size = dist.get_rank(), dist.get_world_size()
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")  # for pinning
        if (context := DistributedContext(rank, size, device)) not in self._built:
            self._built[context] = self._build(context)
        return context, self._built[context]


@dataclass(frozen=True)
class Loaders:
    train: Loader
    held_out: dict[str, Loader]  # also MNLI's second pair, and a mixture's, such as "valid/news"
    tokenizer: Tokenizers | None
    task_args: dict[str, Any]  # such as `vocab_size` or `classes`

    @property
    def valid(self) -> Loader:
        return self._split("valid")

    @property
    def test(self) -> Loader:
        return self._split("test")

    def _split(self, name: str) -> Loader:
        if name not in self.held_out:
            raise UserError(f"There is no {name} split; held_out has {list(self.held_out)}.")
        return self.held_out[name]


def loaders(
    *overrides: str,
    train: Any = None,
    valid: Any = None,
    test: Any = None,
    collate_fn: Collate | None = None,
    config_dir: jobs.Folder | None = None,
) -> Loaders:
    """The batches that `samestep.train` would take with the same arguments, on the CPU.

    Held-out rows come in their own order, each once over all processes.
    """
    datasets = {"train": train, "valid": valid, "test": test}
    job = jobs.job_from(overrides, datasets, collate_fn, config_dir)
    start, data = job.read_data()
    tree = start.tree
    settings = config.parse(LoaderSettings, tree["loader"] | {"micro_batches": None}, "loader.")
    values = config.flatten(tree)
    keys = [k for k in values if k.startswith(_ORDERING) and config.may_alter_a_result(k)]
    order = [data.fingerprint, {key: values[key] for key in keys if values[key] is not None}]

    def of(split: str) -> Loader:
        rows, build = data.splits[split], partial(_in_order, data.splits[split], settings)
        if split == "train":
            build = partial(dealing.Loader, rows, sources.sampler(tree), settings, tree["seed"])
        return Loader(build, digest([split, order]), trains=split == "train")

    made = {split: of(split) for split in data.splits}
    made["train"]._for_this_rank()[1].steps_in(1)  # so that a sampler refuses its rows now
    return Loaders(made.pop("train"), made, data.tokenizer, data.task_args)


def _in_order(rows: Any, settings: LoaderSettings, context: DistributedContext) -> dealing.Loader:
    return dealing.evaluation_loader(rows, settings, context, InOrder())
