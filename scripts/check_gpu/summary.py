"""What a run leaves: one archive, and a last screen with the failures and the headline figures."""

import tarfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks import report
from check_gpu.steps import Outcome, Verdict

# So that the whole summary fits in 10,000 characters. The archive has the rest.
FAILURES_CHARACTERS, PROBLEM_CHARACTERS = 4500, 300


def summarize(logs: Path, outcomes: Sequence[Outcome], machine: str) -> str:
    bad = [outcome for outcome in outcomes if outcome.is_bad]
    figures = report.against_targets([own for path in sorted(logs.glob("headline*.csv")) for own in report.read(path)])
    sections = {
        "Steps": [str(outcome) for outcome in outcomes],
        "Failures": [_failure(outcome, FAILURES_CHARACTERS // len(bad)) for outcome in bad if outcome.problems],
        "Headline figures": [text for text, _ in figures],
    }
    lines = [line for title, own in sections.items() if own for line in ["", f"== {title}", *own]]
    skipped = [outcome.name for outcome in outcomes if outcome.verdict is Verdict.SKIPPED]
    ending = [f"FAILED on {machine}: {', '.join(outcome.name for outcome in bad)}" if bad else f"Passed on {machine}"]
    if skipped:
        ending.append(f"Skipped: {', '.join(skipped)}")
    if figures:
        ending.append(f"Targets met: {sum(is_met for _, is_met in figures)} of {len(figures)}")
    return "\n".join([*lines, "", ". ".join(ending) + "."])


def _failure(outcome: Outcome, characters: int) -> str:
    lines = [" ".join(problem[:PROBLEM_CHARACTERS].split()) for problem in outcome.problems]
    text = "\n  ".join([f"{outcome.name}:", *lines])
    return text if len(text) <= characters else f"{text[:characters]}\n  and more in {outcome.name}.log"


def write_archive(archive: Path, logs: Path, summary: str) -> None:
    """With results.csv, summary.txt and each step's log."""
    (results := logs.parent / "results.csv").unlink(missing_ok=True)
    report.save([], results)
    for path in sorted(logs.glob("*.csv"), key=lambda path: path.stat().st_mtime_ns):
        report.save(report.read(path), results)
    (text := logs.parent / "summary.txt").write_text(summary.lstrip() + "\n", "utf-8")
    with tarfile.open(archive, "w:gz") as file:
        for path in results, text:
            file.add(path, path.name)
        for path in sorted(logs.glob("*.log")):
            file.add(path, f"logs/{path.name}")
