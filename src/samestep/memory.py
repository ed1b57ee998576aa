"""Refuse a model that cannot fit, before the system has to kill the process for it."""

import os
import resource

from samestep.distributed.context import DistributedContext
from samestep.errors import UserError

_TO_HOLD, _TO_TRAIN = 4, 12  # bytes a parameter: itself; also its gradient and one moment


def check_host_memory(parameters: int, trains: bool, context: DistributedContext) -> None:
    """Only the host's memory is checked. A GPU says by itself when it is full."""
    each = parameters * (_TO_TRAIN if trains and context.device.type == "cpu" else _TO_HOLD)
    whole = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    room = whole // int(os.getenv("LOCAL_WORLD_SIZE", "1"))
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        room = min(room, limit)
    if each > room:
        raise UserError(
            f"A model of {parameters:,} parameters needs over {each / 1e9:,.1f} GB, and a process "
            f"has {room / 1e9:,.1f} GB here; lower model.width, model.layers or the vocabulary."
        )
