"""What a column of labels means: which classes it has, or that it holds scores."""

import math
import re
import unicodedata
from collections.abc import Callable, Sequence

from samestep.errors import UserError

_FEW = 20  # different labels, which are surely not measurements
MOST_CLASSES = 50_000
_WRITTEN_NUMBER = re.compile(r"[-+$€£\s]*\d[\d.,'\s]*[%$€£]?")  # 1,5  1.200,5  $12  85%
_FRACTION = re.compile(r"\d[.,]\d")
_GAPS = ("na", "n/a", "nan", "null", "none")

Where = Callable[[str], str]  # the file and line of a label


def number(label: str) -> float | None:
    try:
        value = float(label)
    except ValueError:
        return None
    return value if math.isfinite(value) and "_" not in label else None


def is_regression(labels: Sequence[str], where: Where) -> bool:
    """Numbers with a fraction are scores. Names, and a few or consecutive integers, are classes."""
    words = [label for label in labels if number(label) is None]
    if words:
        if len(labels) - len(words) > 1 and all(word.lower() in _GAPS for word in words):
            raise UserError(
                f"{where(words[0])} has the label {words[0]!r}, a gap among numbers; give it "
                "a label or remove it, or add data.regression=false to make that a class."
            )
        numeric = 2 * len(words) < len(labels) or all(map(_WRITTEN_NUMBER.fullmatch, words))
        if numeric and (len(labels) > _FEW or any(map(_FRACTION.search, labels))):
            raise UserError(
                f"{where(words[0])} has the label {words[0]!r} among what look like scores; write "
                "it as a number with a decimal point, or add data.regression=false for classes."
            )
        return False
    values = list(map(float, labels))
    if any(value % 1 for value in values):
        return True
    if len(values) > _FEW and max(values) - min(values) >= len(values):
        raise UserError(
            f"The labels are {len(values):,} different whole numbers, which may be scores or "
            "classes; say which with data.regression=true or data.regression=false."
        )
    return False


def classes_of(labels: Sequence[str], where: Where) -> list[str]:
    """In the order of their numbers, or of the alphabet."""
    seen: dict[str, str] = {}
    for label in labels:
        plain = unicodedata.normalize("NFKC", label).casefold()
        if (other := seen.setdefault(plain, label)) != label:
            raise UserError(
                f"{where(label)} has the label {label!r}, and {where(other)} has {other!r}; "
                "spell them alike or, if they are two classes, list all classes in data.labels."
            )
    if len(labels) > MOST_CLASSES:
        raise too_many_classes("There")
    return sorted(labels, key=lambda label: (number(label) or 0, label))


def too_many_classes(opening: str) -> UserError:
    return UserError(
        f"{opening} are over {MOST_CLASSES:,} different labels, the limit for classes; "
        "check data.label, and that scores are all numbers."
    )


def values_of(labels: Sequence[str], classes: Sequence[str] | None, where: Where) -> list[float]:
    """The number of each label's class or, without `classes`, its own value."""
    numbers = {name: place for place, name in enumerate(classes or ())}
    for truth in ("true", "false"):  # each format spells these in its own way
        if len(alike := [place for name, place in numbers.items() if name.lower() == truth]) == 1:
            numbers |= dict.fromkeys((truth, truth.title(), truth.upper()), alike[0])
    values = []
    for label in labels:
        if (value := numbers.get(label) if classes else number(label)) is None:
            known = f"one of the classes {list(classes[:_FEW])}" if classes else "a number"
            raise UserError(
                f"{where(label)} has the label {label[:40]!r}, which is not {known}; "
                "mend or remove that row."
            )
        values.append(value)
    return values
