"""What each stage runs. A rehearsal runs the same steps on the CPU and the emulator, on a sample of the tests."""

import dataclasses
import os
import shutil
import sys
from collections.abc import Callable
from typing import NamedTuple

from check_gpu.steps import Outcome, Runner, Step, Verdict

KERNEL_TESTS = ["tests/ops", "tests/test_cases.py", "tests/test_contract.py", "tests/test_approximate_maths.py"]
SANITIZER_TOOLS = ["memcheck", "racecheck", "synccheck"]
PYRAMID_BENCHMARKS = ["benchmarks/test_one_stage.py", "benchmarks/test_two_stage.py"]
STEP_BENCHMARKS = ["benchmarks/test_train.py", "benchmarks/test_training.py"]
ALL = 10**6  # to rehearse one test in so many is to rehearse the first alone


@dataclasses.dataclass(frozen=True)
class Plan:
    """Makes the steps, for a GPU or for a rehearsal."""

    is_rehearsal: bool
    cores: int

    @property
    def backend(self) -> str:
        return "emulator" if self.is_rehearsal else "cuda"

    @property
    def device(self) -> str:
        return "cpu" if self.is_rehearsal else "cuda"

    @property
    def in_parallel(self) -> list[str]:
        return ["-n", str(0 if self.is_rehearsal else min(self.cores, 12))]  # each worker takes a CUDA context

    def pytest(self, name: str, *arguments: str, rehearse_one_in: int = 1, needs_a_gpu: bool = False) -> Step:
        options = ["-v", "--tb=short", "-p", "no:cacheprovider", "--require-all", f"--backend={self.backend}"]
        if self.is_rehearsal:
            options += ["--rehearse", f"--shard=1/{rehearse_one_in}"]
        command = [sys.executable, "-m", "pytest", *options, *arguments]
        return Step(name, command, is_pytest=True, may_all_skip=needs_a_gpu and self.is_rehearsal)

    def benchmarks(self, name: str, *arguments: str, which: str = "test", rehearse_one_in: int = 1) -> Step:
        # YOLOX 0.3.0 has no wheel to carry, and Numba's peers run on the CPU alone.
        selected = f"{self.device} and not (yolox-0.3.0 or lsnms or powerboxes) and ({which})"
        options = ["--benchmark-only", "--benchmark-quiet", "--benchmark-max-time=0.1", "-k", selected]
        if self.is_rehearsal:
            options += ["--benchmark-min-rounds=1"]
        return self.pytest(name, *options, *arguments, rehearse_one_in=rehearse_one_in)


def kernels(runner: Runner, plan: Plan) -> None:
    selected = f"{plan.backend} and not compile"
    options = [*plan.in_parallel, f"--hypothesis-profile={'brief' if plan.is_rehearsal else 'quick'}"]
    runner.run(plan.pytest("twins", *KERNEL_TESTS, "-k", selected, *options, rehearse_one_in=40))
    # Alone, since these check that calls return while the GPU is busy.
    selected = "not training_step and not compile"
    runner.run(plan.pytest("streams-and-graphs", "tests/test_gpu.py", "-k", selected, needs_a_gpu=True))


def headline(runner: Runner, plan: Plan) -> None:
    """In two processes, so that a fault in one leaves the other's times."""
    runner.run(plan.benchmarks("headline-ops", "benchmarks", "-m", "headline", which="not throughput"))
    runner.run(plan.benchmarks("headline-training", "benchmarks", "-m", "headline", which="throughput"))


def training(runner: Runner, plan: Plan) -> None:
    commands = ["tests/test_gpu_commands.py", "-k", "not compile"]
    runner.run(
        plan.pytest("commands", *commands, *plan.in_parallel, rehearse_one_in=ALL),
        plan.pytest("losses", "tests/test_gpu_losses.py", *plan.in_parallel, rehearse_one_in=ALL),
    )
    runner.run(plan.pytest("no-waits", "tests/test_gpu.py", "-k", "training_step", *plan.in_parallel, needs_a_gpu=True))


def sanitizers(runner: Runner, plan: Plan) -> None:
    selected = [*KERNEL_TESTS, "-k", f"{plan.backend} and not compile and not opcheck", "-m", "not slow"]
    tests = plan.pytest("without-sanitizer", *selected, "--hypothesis-profile=brief", rehearse_one_in=100)
    sanitizer = _working_sanitizer(runner)
    if plan.is_rehearsal:
        runner.run(tests)
    elif sanitizer:
        shards = max(1, min(plan.cores // 4, 3))
        # On fastdet's kernels alone. Without torch's cache, each tensor has bounds of its own.
        launcher = [*sanitizer, "--kernel-name", "kns=fastdet"]
        steps = [
            tests._replace(
                name=f"{tool}-{shard}",
                command=[*launcher, "--tool", tool, *tests.command, f"--shard={shard}/{shards}"],
                environment={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
            )
            for tool in SANITIZER_TOOLS
            for shard in range(1, shards + 1)
        ]
        runner.run(*steps)


def _working_sanitizer(runner: Runner) -> list[str] | None:
    """It is tried on torch alone, so that a fault of fastdet's cannot pass for the host's refusal."""
    folders = [runner.environment["PATH"], f"{runner.environment.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
    if not (program := shutil.which("compute-sanitizer", path=os.pathsep.join(folders))):
        runner.record(Outcome("sanitizers", Verdict.SKIPPED, remark="this machine has no compute-sanitizer"))
        return None
    sanitizer = [program, "--error-exitcode", "1", "--report-api-errors", "no"]
    code = "import torch; torch.ones(1, device='cuda').sum().item()"
    trial = Step("sanitizers", [*sanitizer, sys.executable, "-c", code])
    (outcome,) = runner.attempt(trial)
    if outcome.verdict is Verdict.FAILED:
        said = [line.strip("= ") for line in runner.log_of(trial).splitlines() if "error" in line.lower()]
        remark = "compute-sanitizer does not work on this host" + "".join(f": {line[:200]}" for line in said[:1])
        outcome = Outcome(trial.name, Verdict.SKIPPED, outcome.seconds, remark)
    if outcome.verdict is Verdict.PASSED:
        return sanitizer
    runner.record(outcome)
    return None


def rest(runner: Runner, plan: Plan) -> None:
    runner.run(plan.pytest("half-precision", "tests/test_gpu_predict.py", *plan.in_parallel, needs_a_gpu=True))
    scene = f"{runner.environment['FASTDET_DATA']}/yolox_nano/head_outputs.npz"
    runner.run(Step("demo", [sys.executable, "-m", "fastdet.demo", *([] if plan.is_rehearsal else ["--all", scene])]))
    runner.run(plan.benchmarks("pyramid-models", *PYRAMID_BENCHMARKS, rehearse_one_in=ALL))
    if not plan.is_rehearsal:  # the CPU is too slow for these
        runner.run(plan.benchmarks("training-steps", *STEP_BENCHMARKS))


def compiled(runner: Runner, plan: Plan) -> None:
    """Late, since a cold torch.compile takes minutes. A rehearsal turns the compiler off."""
    which = f"compile and (test_gpu or {plan.device})"
    tests = ["tests/test_gpu_commands.py", "tests/test_gpu.py", *KERNEL_TESTS, "-k", which, *plan.in_parallel]
    runner.run(plan.pytest("compiled-tests", *tests, rehearse_one_in=ALL))
    which = "compiled_training or compiled_baseline"
    runner.run(plan.benchmarks("compiled-times", "benchmarks", which=which, rehearse_one_in=ALL))


def ops(runner: Runner, plan: Plan) -> None:
    others = [f"--ignore={path}" for path in (*PYRAMID_BENCHMARKS, *STEP_BENCHMARKS, "benchmarks/test_learning.py")]
    selected = ["benchmarks", *others, "-m", "not headline"]
    runner.run(plan.benchmarks("ops", *selected, which="not (compiled or layouts)", rehearse_one_in=ALL))


class Stage(NamedTuple):
    run: Callable[[Runner, Plan], None]
    seconds: int  # its share of a whole run; it also gets what the stages before it saved
    purpose: str


# The most valuable first.
STAGES = {
    "kernels": Stage(kernels, 180, "the kernels against their twins; streams, graphs and launch counts"),
    "headline": Stage(headline, 180, "the times that have a target"),
    "training": Stage(training, 180, "train, resume, eval and predict; each model's loss against the CPU's"),
    "sanitizers": Stage(sanitizers, 150, "the kernels' tests under compute-sanitizer"),
    "rest": Stage(rest, 150, "half-precision predict, the demo, and the other models' and frameworks' times"),
    "compile": Stage(compiled, 150, "train --compile, and the ops under torch.compile"),
    "ops": Stage(ops, 80, "the ops' other times"),
}
