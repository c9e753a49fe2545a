"""What is wrong with a data set, and where."""

import logging
from pathlib import Path
from typing import NamedTuple


class Problem(NamedTuple):
    file: Path
    line: int | None  # JSON has none to speak of, so its messages name the record
    message: str
    is_error: bool = True  # otherwise it is left out, and the rest is usable

    def __str__(self) -> str:
        return f"{self.file}{f':{self.line}' if self.line else ''}: {self.message}"


def refuse_errors(problems: list[Problem]) -> None:
    """Raise the first error, or else log the first few warnings."""
    if errors := [problem for problem in problems if problem.is_error]:
        more = f" ({len(errors) - 1} more errors; `fastdet check` lists them)" if len(errors) > 1 else ""
        raise ValueError(f"{errors[0]}{more}")
    log = logging.getLogger("fastdet")
    for problem in problems[:5]:
        log.warning("%s", problem)
    if len(problems) > 5:
        log.warning("%d more such problems; `fastdet check` lists them", len(problems) - 5)
