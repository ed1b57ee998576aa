"""Train small transformers on text, with the same steps on any number of processes."""

# Lazy, so that the command line starts without torch.
lazy from samestep.api.loading import Loader, Loaders, loaders
lazy from samestep.api.runs import Run, load
lazy from samestep.api.training import train
lazy from samestep.data.tokenizer import Tokenizer
lazy from samestep.errors import UserError
lazy from samestep.models.architecture import Transformer
lazy from samestep.tasks.base import Task

__version__ = "0.8.0"
__all__ = [
    "Loader",
    "Loaders",
    "Run",
    "Task",
    "Tokenizer",
    "Transformer",
    "UserError",
    "load",
    "loaders",
    "train",
]
