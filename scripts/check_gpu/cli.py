"""Build fastdet on a GPU machine, offline, and run the checks that need a GPU, the most valuable first."""

import argparse
import os
import signal
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from check_gpu import ROOT, building, offline
from check_gpu.stages import STAGES, Plan
from check_gpu.steps import Outcome, Runner, Verdict
from check_gpu.summary import summarize, write_archive

# Ten seconds under 8 and 20 minutes, which leaves time for the archive.
STAGE_SECONDS, RUN_SECONDS = 470, 1190
BUILD = ROOT / "build" / "check-gpu"
REHEARSAL = "the CPU and the emulator, as a rehearsal: nothing ran on a GPU, and the times mean nothing"


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/check-gpu",
        description=__doc__,
        epilog="stages:\n" + "\n".join(f"  {name:12}{stage.purpose}" for name, stage in STAGES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="by default all")
    parser.add_argument("--out", type=Path, default=ROOT / "build", help="the archive's folder; by default build/")
    parser.add_argument("--minutes", type=float, default=20, help="stop sooner than after 20")
    parser.add_argument("--rehearse", action="store_true", help="try the script itself, with the installed fastdet")
    parser.add_argument("--prepare", action="store_true", help="with a network: fill .offline/, and stop")
    parser.add_argument("--python", default="3.12", help="for --prepare: the GPU machine's version; by default 3.12")
    parser.add_argument("--machine", default="x86_64", help="for --prepare: its processor; by default x86_64")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]}; give any of {', '.join(STAGES)}, and a folder as --out")
    if not 1 <= options.minutes <= 20:
        parser.error(f"--minutes is {options.minutes:g} but must be from 1 to 20")
    return options


def allowance(stages: Sequence[str], seconds_left: float) -> float:
    """The seconds for the first of these: all that the others do not need, and its own share even if they do."""
    own, *others = (STAGES[name].seconds for name in stages)
    return min(max(seconds_left - sum(others), own), seconds_left, STAGE_SECONDS)


def environment_for(is_rehearsal: bool) -> dict[str, str]:
    paths = [str(ROOT), *([] if is_rehearsal else [str(BUILD / "site")]), os.environ.get("PYTHONPATH", "")]
    data = offline.DATA if offline.DATA.exists() and not is_rehearsal else offline.real_data()
    return {
        **os.environ,
        **dict.fromkeys(("PYTHONUNBUFFERED", "HF_HUB_OFFLINE", "YOLO_OFFLINE"), "1"),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "FASTDET_DATA": str(data),
    }


def check(runner: Runner, stages: Sequence[str], archive: Path, is_rehearsal: bool) -> str:
    """Run the stages by the runner's deadline, and give the summary."""
    end, plan = runner.deadline, Plan(is_rehearsal, len(os.sched_getaffinity(0)))
    runner.deadline = min(end, time.monotonic() + STAGE_SECONDS)
    machine = REHEARSAL if is_rehearsal else building.build(runner, BUILD)

    def save(stages_to_come: Sequence[str]) -> str:
        missing = [Outcome(name, Verdict.UNFINISHED, remark="the stage did not run") for name in stages_to_come]
        summary = summarize(runner.logs, [*runner.outcomes, *missing], machine or "this machine")
        write_archive(archive, runner.logs, summary)
        return summary

    if not machine:
        return save(stages)
    for index, name in enumerate(stages):
        save(stages[index:])  # in case this process is killed
        seconds = allowance(stages[index:], end - time.monotonic())
        print(f"== {name}, within {max(seconds, 0):.0f} s", flush=True)
        runner.deadline = time.monotonic() + seconds
        STAGES[name].run(runner, plan)
    return save([])


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse(arguments)
    if options.prepare:
        offline.prepare(options.python, options.machine)
        return 0
    stages = [name for name in STAGES if name in (options.stages or STAGES)]
    seconds = min(options.minutes / 20 * RUN_SECONDS, STAGE_SECONDS * len(stages))
    name = ["check-gpu", *(["rehearsal"] if options.rehearse else []), *(stages if options.stages else [])]
    archive = options.out.resolve() / f"{'-'.join(name)}.tar.gz"
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        (logs := Path(scratch, "logs")).mkdir()
        runner = Runner(logs, environment_for(options.rehearse), time.monotonic() + seconds)

        def interrupt(*_: object) -> None:
            runner.is_interrupted = True

        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            signal.signal(number, interrupt)
        summary = check(runner, stages, archive, options.rehearse)
    print(f"The results and logs are in {archive}", summary, sep="\n")
    return int(any(outcome.is_bad for outcome in runner.outcomes))
