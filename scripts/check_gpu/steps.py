"""Running commands against a deadline, and judging how they ended."""

import contextlib
import dataclasses
import enum
import os
import re
import shlex
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from check_gpu import ROOT

GRACE_SECONDS = 5  # between an interrupt, on which pytest reports what it has, and the kill
LOG_LINES = 12


class Verdict(enum.Enum):
    PASSED = "passed"
    SKIPPED = "skipped"
    UNFINISHED = "UNFINISHED"
    FAILED = "FAILED"


class Step(NamedTuple):
    name: str
    command: Sequence[str]
    environment: Mapping[str, str] = {}
    is_pytest: bool = False
    may_all_skip: bool = False  # otherwise, tests of which none ran are a failure


class Outcome(NamedTuple):
    name: str
    verdict: Verdict
    seconds: float = 0
    remark: str = ""
    problems: Sequence[str] = ()

    @property
    def is_bad(self) -> bool:
        return self.verdict in (Verdict.FAILED, Verdict.UNFINISHED)

    def __str__(self) -> str:
        return f"{self.name}: {self.verdict.value}, {self.seconds:.0f} s" + (f"; {self.remark}" if self.remark else "")


@dataclasses.dataclass
class Runner:
    """Keeps each step's log in `logs`, and its outcome in `outcomes`."""

    logs: Path
    environment: dict[str, str]
    deadline: float  # on time.monotonic's clock
    outcomes: list[Outcome] = dataclasses.field(default_factory=list)
    is_interrupted: bool = False

    def run(self, *steps: Step) -> bool:
        """Run the steps side by side, and tell whether all was well."""
        outcomes = self.attempt(*steps)
        for outcome in outcomes:
            self.record(outcome)
        return not any(outcome.is_bad for outcome in outcomes)

    def record(self, outcome: Outcome) -> None:
        self.outcomes.append(outcome)
        print(outcome, flush=True)

    def attempt(self, *steps: Step) -> list[Outcome]:
        """Like `run`, but leave it to the caller what the outcomes mean."""
        if self._must_stop():
            return [Outcome(step.name, Verdict.UNFINISHED, remark="no time was left to start it") for step in steps]
        start = time.monotonic()
        processes = [self._start(step) for step in steps]
        while any(process.poll() is None for process in processes) and not self._must_stop():
            time.sleep(0.05)
        statuses = [process.poll() for process in processes]
        _stop(processes)
        seconds = time.monotonic() - start
        return [self._judge(step, status, seconds) for step, status in zip(steps, statuses, strict=True)]

    def log_of(self, step: Step) -> str:
        """Without the first line, which is the command."""
        return (self.logs / f"{step.name}.log").read_text(errors="replace").partition("\n")[2]

    def _must_stop(self) -> bool:
        return self.is_interrupted or time.monotonic() >= self.deadline - GRACE_SECONDS

    def _start(self, step: Step) -> subprocess.Popen[bytes]:
        command, stem = list(step.command), self.logs / step.name
        if step.is_pytest:
            command += [f"--junitxml={stem}.xml", f"--results-file={stem}.csv"]
        with open(f"{stem}.log", "w") as log:
            print("$", shlex.join(command).replace("\n", " "), file=log, flush=True)
            return subprocess.Popen(
                command,
                cwd=ROOT,
                env={**self.environment, **step.environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # so that its workers can be stopped with it
            )

    def _judge(self, step: Step, status: int | None, seconds: float) -> Outcome:
        """The status is None if the step was stopped."""
        tests, log = _read_tests(self.logs / f"{step.name}.xml"), self.log_of(step)
        problems = [*_SANITIZER_REPORT.findall(log), *tests.failures]
        if problems or status not in (0, None):
            verdict = Verdict.FAILED
        elif status is None:
            verdict = Verdict.UNFINISHED
        elif step.is_pytest and not tests.passed:
            verdict = Verdict.SKIPPED if step.may_all_skip else Verdict.FAILED
        else:
            verdict = Verdict.PASSED
        counts = f"{tests.passed} passed, {len(tests.failures)} failed, {tests.skipped} skipped"
        outcome = Outcome(step.name, verdict, seconds, counts if step.is_pytest else "")
        return (
            outcome._replace(problems=problems or log.strip().splitlines()[-LOG_LINES:]) if outcome.is_bad else outcome
        )


def _stop(processes: Sequence[subprocess.Popen[bytes]]) -> None:
    """Also whatever they left running, which would disturb the next step's times."""

    def send(number: signal.Signals) -> None:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)

    send(signal.SIGINT)
    end = time.monotonic() + GRACE_SECONDS
    while any(process.poll() is None for process in processes) and time.monotonic() < end:
        time.sleep(0.05)
    send(signal.SIGKILL)


# A sanitizer that is stopped has no exit status to tell of what it found.
_SANITIZER_REPORT = re.compile(r"========= ((?:Invalid |Error: Race|Barrier error).*\n=========.*)")


class _Tests(NamedTuple):
    passed: int = 0
    skipped: int = 0
    failures: Sequence[str] = ()


def _read_tests(report: Path) -> _Tests:
    try:
        cases = [case for case in ElementTree.parse(report).iter("testcase") if case.get("name")]
    except (FileNotFoundError, ElementTree.ParseError):  # it was not pytest, or was killed
        return _Tests()
    failures = [
        f"{case.get('classname')}.{case.get('name')}: {problem.get('message')}"
        for case in cases
        for problem in [*case.findall("failure"), *case.findall("error")][:1]
    ]
    skipped = sum(case.find("skipped") is not None for case in cases)
    return _Tests(len(cases) - skipped - len(failures), skipped, failures)
