"""The exceptions that are shown as a sentence instead of a traceback."""


class UserError(Exception):
    """A fault that the user can mend. The message names the file or key and what to do."""


class CollectiveError(UserError):
    """An error that all ranks raise at the same point, so a sweep can start its next job."""


class RunDirectoryConflictError(CollectiveError):
    """The directory contains another run. This ends a sweep, so that two are never mixed."""


class Fatal(BaseException):
    """Carries its `__cause__` out through Hydra, which catches every `Exception` and goes on."""


def diverged(what: str, step: int) -> CollectiveError:
    return CollectiveError(
        f"Training has diverged: the {what} at step {step} is not finite. Nothing from then on "
        "was saved; lower optim.lr or set trainer.precision=fp32, in a new run."
    )
