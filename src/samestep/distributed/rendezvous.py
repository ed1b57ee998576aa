"""Create the process groups of a launch, and exchange Python objects and errors between ranks.

All control messages use samestep's own gloo groups, so they need no GPU and do not depend on the
backend of the default group. A single process creates no group, and imports torch here only if
torchrun may restart it.
"""

import atexit
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple, cast

lazy import torch.distributed as dist
lazy from torch.distributed import ProcessGroup, Store

from samestep import process
from samestep.errors import CollectiveError, UserError

_STARTUP_TIMEOUT = timedelta(minutes=30)
_COLLECTIVE_TIMEOUT = timedelta(minutes=30)
_LONG_TIMEOUT = timedelta(days=1)  # another node may be tokenizing a large corpus
_CONNECTION_LOST = re.compile("Connection (closed|reset) by peer|Broken pipe")  # gloo's messages


class ProcessGroups(NamedTuple):
    """The fields are typed `Any` because a named tuple would import torch to evaluate them."""

    store: Any  # a `Store` whose keys belong to the current restart attempt
    gloo_group: Any  # for control messages and CPU tensors
    long_timeout_group: Any  # also gloo


@cache
def _get_launcher_store() -> Store:
    """Return torchrun's store, which outlives a restart of the ranks."""
    with process.importing():
        store = next(dist.rendezvous("env://"))[0]
    store.set_timeout(_STARTUP_TIMEOUT)
    return store


@cache
def init_process_groups() -> ProcessGroups:
    """Create the gloo groups on the first call, and return them. All jobs of a sweep share them."""
    store, rank, world_size = _get_launcher_store(), process.rank(), process.world_size()
    # After a restart, the store still contains the addresses of the ranks that died.
    attempt_store = dist.PrefixStore(
        f"samestep/{_agree_on_attempt(store, rank, world_size)}", store
    )
    if not dist.is_initialized():  # a script that calls `samestep.train` may have done it
        dist.init_process_group("gloo", store=attempt_store, rank=rank, world_size=world_size)
        atexit.register(dist.destroy_process_group)
    return ProcessGroups(
        attempt_store,
        gloo_group=dist.new_group(backend="gloo", timeout=_COLLECTIVE_TIMEOUT),
        long_timeout_group=dist.new_group(backend="gloo", timeout=_LONG_TIMEOUT),
    )


@cache
def init_nccl_group() -> ProcessGroup:
    """Create the NCCL group on the first call, and return it. Each rank needs a distinct GPU."""
    return cast("ProcessGroup", dist.new_group(backend="nccl", timeout=_COLLECTIVE_TIMEOUT))


def _agree_on_attempt(store: Store, rank: int, world_size: int) -> int:
    """Return an id that changes with each restart, and is the same on every rank.

    `TORCHELASTIC_RESTART_COUNT` differs between nodes, since each counts only its own failures. So
    each rank posts a request, and rank 0 responds to requests until all ranks have acknowledged.
    """
    if rank:
        request_id = store.add("samestep/requests", 1)
        attempt = int(store.get(f"samestep/response/{request_id}"))
        store.add(f"samestep/acknowledged/{attempt}", 1)
        return attempt
    attempt, response_count = store.add("samestep/attempts", 1), 0
    deadline = time.monotonic() + _STARTUP_TIMEOUT.total_seconds()
    while store.add(f"samestep/acknowledged/{attempt}", 0) < world_size - 1:
        if time.monotonic() > deadline:
            raise UserError(
                f"Not all of the {world_size} processes have started; check each machine."
            )
        if response_count < store.add("samestep/requests", 0):
            response_count += 1
            store.set(f"samestep/response/{response_count}", str(attempt))
        else:
            time.sleep(0.01)
    return attempt


def get_first_attempt_value[T](key: str, value: T) -> T:
    """Return the JSON-serializable `value` that this rank passed for `key` before any restart."""
    if not int(os.getenv("TORCHELASTIC_MAX_RESTARTS", "0")) and process.world_size() == 1:
        return value
    store_key = f"samestep/first/{process.rank()}/{key}"
    return json.loads(_get_launcher_store().compare_set(store_key, "", json.dumps(value)))


def all_gather_object[T](value: T, use_long_timeout: bool = False) -> list[T]:
    """Return every rank's picklable `value`, in rank order."""
    values = [value] * process.world_size()
    if len(values) > 1:
        groups = init_process_groups()
        group = groups.long_timeout_group if use_long_timeout else groups.gloo_group
        dist.all_gather_object(values, value, group)
    return values


@contextmanager
def synchronize_errors() -> Iterator[None]:
    """Wait for all ranks after the block, and raise a `UserError` of any rank on all of them.

    The block must not call a collective. The error is raised as a `CollectiveError`.
    """
    if process.world_size() == 1:
        yield
        return
    local_error = None
    try:
        yield
    except UserError as error:
        local_error = error
    for rank, rank_error in enumerate(all_gather_object(local_error, use_long_timeout=True)):
        if rank_error is not None:
            is_collective = isinstance(rank_error, CollectiveError)
            error_type = type(rank_error) if is_collective else CollectiveError
            raise error_type(f"On rank {rank}: {rank_error}" if rank else str(rank_error))


def call_on_main[T](function: Callable[[], T]) -> T | None:
    """Return `function()` on rank 0 and None on other ranks. Its `UserError` is raised on all."""
    with synchronize_errors():
        result = function() if process.rank() == 0 else None
    return result


def broadcast_from_main[T](function: Callable[[], T]) -> T:
    """Call `function` on rank 0, which has the run directory, and return its result on all."""
    objects: list[Any] = [call_on_main(function)]
    if process.world_size() > 1:
        dist.broadcast_object_list(objects, src=0, group=init_process_groups().gloo_group)
    return objects[0]


def resolve_root_cause(error: Exception) -> Exception:
    """Return the error to report: for a lost connection, the failure of the rank that exited.

    Any other error is published to the store, for the ranks that will lose their connection.
    """
    if process.world_size() == 1 or isinstance(error, CollectiveError):
        return error
    is_connection_lost = isinstance(error, RuntimeError) and _CONNECTION_LOST.search(str(error))
    cause = "Another process of this launch was killed, or has said why it ended."
    with suppress(RuntimeError):  # the node that hosts the store may be the one that failed
        store = init_process_groups().store
        if not is_connection_lost:
            message = f"Rank {process.rank()} failed: {process.summary_of(error)}"
            store.set("cause", json.dumps(message))
        elif store.check(["cause"]):
            cause = json.loads(store.get("cause"))
    return UserError(cause) if is_connection_lost else error
