"""Transfer a trained head to other classes, or to regression targets on another scale."""

from collections.abc import Sequence

from torch import Tensor

type LabelScale = Sequence[float]  # (mean, std): a prediction is mean + std * output.


def match_classes(previous: Sequence[str], current: Sequence[str]) -> dict[int, int]:
    """Map the index of each `current` class to its index in `previous`, ignoring letter case."""
    indices = {name.casefold(): index for index, name in enumerate(previous)}
    indices |= {name: index for index, name in enumerate(previous)}
    matches = (indices.get(name, indices.get(name.casefold())) for name in current)
    return {index: match for index, match in enumerate(matches) if match is not None}


def rescale_head(
    weight: Tensor, bias: Tensor, previous: LabelScale, current: LabelScale
) -> tuple[Tensor, Tensor]:
    """Return the weight and bias that give the same predictions under the `current` scale."""
    ratio = previous[1] / current[1]
    return weight * ratio, bias * ratio + (previous[0] - current[0]) / current[1]
