"""Where this installation has its configuration."""

from pathlib import Path


def conf_dir() -> Path:
    """A wheel carries conf/ inside the package. An editable install uses the checkout's."""
    package = Path(__file__).resolve().parent
    return package / "conf" if (package / "conf").is_dir() else package.parents[1] / "conf"
