"""Tables that people will open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable

SEPARATORS = {".csv": ",", ".tsv": "\t"}
_FORMULA = re.compile(r"(?![+-]\d+(\.\d+)?(e[+-]?\d+)?\Z)\s*[=+\-@]|[\t\r]")  # but no number


def as_csv(rows: Iterable[Iterable[object]], separator: str = ",") -> str:
    """A `'` is put before text that would be run as a formula."""
    lines = []
    for row in rows:
        cells = (f"'{c}" if isinstance(c, str) and _FORMULA.match(c) else c for c in row)
        csv.writer(line := io.StringIO(), delimiter=separator).writerow(cells)
        lines.append(line.getvalue().removesuffix("\r\n"))  # told "\n", it would not quote a "\r"
    return "".join(f"{line}\n" for line in lines)
