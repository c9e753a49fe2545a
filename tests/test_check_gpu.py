"""scripts/check-gpu's verdicts, deadlines and results. `.ci/run` rehearses its stages."""

import os
import re
import sys
import tarfile
import time

import pytest
from _pytest.mark.expression import Expression
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import report
from check_gpu import ROOT, building, cli, offline, stages, steps, summary
from check_gpu.steps import Outcome, Runner, Step, Verdict


@pytest.fixture
def runner(tmp_path):
    (logs := tmp_path / "logs").mkdir()
    return Runner(logs, dict(os.environ), time.monotonic() + 100)


def python(code, name="step"):
    return Step(name, [sys.executable, "-c", code])


def verdicts(runner):
    return {outcome.name: outcome.verdict for outcome in runner.outcomes}


def test_a_failure_brings_the_end_of_its_log(runner):
    assert not runner.run(python("pass", "good"), python("raise SystemExit('the cause')", "bad"))
    assert verdicts(runner) == {"good": Verdict.PASSED, "bad": Verdict.FAILED}
    assert runner.outcomes[1].problems == ["the cause"]


@pytest.mark.parametrize(
    ("body", "verdict", "problem"),
    [
        ("pass", Verdict.PASSED, ""),
        ("pytest.skip('needs a GPU')", Verdict.FAILED, "1 skipped"),
        ("raise ValueError('the cause')", Verdict.FAILED, "test_it: ValueError: the cause"),
    ],
)
def test_tests_pass_only_if_some_ran(runner, tmp_path, body, verdict, problem):
    (tmp_path / "conftest.py").write_text("def pytest_addoption(parser): parser.addoption('--results-file')")
    (tmp_path / "test_it.py").write_text(f"import pytest\ndef test_it(): {body}")
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", str(tmp_path)]
    (outcome,) = runner.attempt(Step("tests", command, {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, is_pytest=True))
    assert outcome.verdict is verdict
    assert problem in "".join(outcome.problems)


def test_the_deadline_stops_even_a_step_that_ignores_interrupts(runner, monkeypatch):
    monkeypatch.setattr(steps, "GRACE_SECONDS", 0.2)
    runner.deadline = time.monotonic() + 0.6
    assert not runner.run(Step("stubborn", ["sh", "-c", "trap '' INT; sleep 999"]))
    assert not runner.run(python("pass", "late"))
    assert verdicts(runner) == {"stubborn": Verdict.UNFINISHED, "late": Verdict.UNFINISHED}


@given(st.lists(st.floats(0, 1), min_size=len(stages.STAGES), max_size=len(stages.STAGES)), st.floats(0, 120))
def test_each_stage_gets_its_share_and_all_keep_to_the_limits(shares_used, build_seconds):
    names, left = list(stages.STAGES), cli.RUN_SECONDS - build_seconds
    for index, used in enumerate(shares_used):
        seconds = cli.allowance(names[index:], left)
        assert stages.STAGES[names[index]].seconds - 1e-6 <= seconds < 8 * 60
        left -= used * seconds
    assert cli.RUN_SECONDS - left < 20 * 60


def selects(command, path, test):
    if f"tests/{path.name}" not in command or "-k" not in command:
        return f"tests/{path.name}" in command
    return Expression.compile(command[command.index("-k") + 1]).evaluate(lambda word: word in f"{path.name} {test}")


def test_each_gpu_test_runs_once_and_only_one_stage_compiles(runner, monkeypatch):
    commands = {name: [] for name in stages.STAGES}
    monkeypatch.setattr(stages, "_working_sanitizer", lambda _: ["compute-sanitizer"])
    runner.environment["FASTDET_DATA"] = "data"
    for name, stage in stages.STAGES.items():
        runner.run = lambda *own, name=name: commands[name].extend(step.command for step in own)
        stage.run(runner, stages.Plan(is_rehearsal=False, cores=1))
    files = list(ROOT.glob("tests/test_gpu*.py"))
    assert files
    for path in files:
        for test in re.findall(r"^def (test_\w+)", path.read_text(), re.MULTILINE):
            running = [name for name in commands for command in commands[name] if selects(command, path, test)]
            assert len(running) == 1, test
            assert (running == ["compile"]) == ("compile" in test), test


def test_all_that_training_needs_is_carried_or_asked_of_the_machine():
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    asked = re.search(r"The GPU machine needs (.*?)\. ", (ROOT / "docs/testing.md").read_text("utf-8"), re.DOTALL)[1]
    provided = re.findall(r"\w+", " ".join([*offline.FOR_THE_ENGINE, asked.lower()]))
    assert {re.match(r"\w+", name)[0] for name in project["optional-dependencies"]["train"]} <= set(provided)


def test_without_a_gpu_it_fails_and_runs_no_stage(runner, tmp_path):
    runner.environment["CUDA_VISIBLE_DEVICES"] = ""
    text = cli.check(runner, ["kernels"], tmp_path / "out.tar.gz", is_rehearsal=False)
    assert verdicts(runner) == {"gpu": Verdict.FAILED}
    assert "sees no NVIDIA GPU" in text
    assert text.endswith("FAILED on this machine: gpu, kernels.")


def test_a_build_is_reused_until_its_sources_change_or_it_fails_its_proof(runner, tmp_path, monkeypatch):
    (source := tmp_path / "csrc" / "a.cu").parent.mkdir()
    source.write_text("old")
    builds = []
    monkeypatch.setattr(building, "ROOT", tmp_path)
    monkeypatch.setattr(building, "FIND_GPU", "print('Some GPU, compute capability 8.6')")
    monkeypatch.setattr(building, "_install", lambda *_, architecture: builds.append(architecture) or True)

    def build(proof="pass"):
        monkeypatch.setattr(building, "PROVE_KERNELS", proof)
        return bool(building.build(runner, tmp_path)), len(builds)

    assert [build(), build()] == [(True, 1), (True, 1)]
    source.write_text("new")
    assert [build(), build("assert False"), build()] == [(True, 2), (False, 2), (True, 3)]
    assert set(builds) == {"8.6"}


FINDS_A_FAULT = 'case "$*" in *memcheck*) printf "========= Invalid __global__ read\\n=========  at k\\n"; exit 1; esac'


@pytest.mark.parametrize(
    ("script", "name", "verdict", "said"),
    [
        (None, "sanitizers", Verdict.SKIPPED, "has no compute-sanitizer"),
        ("echo '========= Error: Device not supported'; exit 1", "sanitizers", Verdict.SKIPPED, "Device not supported"),
        (FINDS_A_FAULT, "memcheck-1", Verdict.FAILED, "Invalid __global__ read"),
    ],
)
def test_a_sanitizer_is_skipped_only_if_the_host_lacks_or_refuses_it(runner, tmp_path, script, name, verdict, said):
    if script:
        (tool := tmp_path / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}\n")
        tool.chmod(0o755)
    runner.environment |= {"PATH": str(tmp_path), "CUDA_HOME": str(tmp_path)}
    stages.sanitizers(runner, stages.Plan(is_rehearsal=False, cores=1))
    assert runner.outcomes[0][:2] == (name, verdict)
    assert said in summary.summarize(runner.logs, runner.outcomes, "a GPU")


TIMINGS = [
    report.Timing("SimOTA, Some GPU", "64 images", "fastdet", 120e-6, limit=100e-6),
    report.Timing("nms, Some GPU", "1,000", "fastdet", 50e-6, target=3),
    report.Timing("nms, Some GPU", "1,000", "torchvision", 200e-6, target=3),
]


def test_the_summary_ends_with_failures_and_figures_and_stays_short(runner):
    report.save(TIMINGS, runner.logs / "headline-ops.csv")
    outcomes = [Outcome(f"step-{number}", Verdict.FAILED, problems=["word " * 999] * 999) for number in range(25)]
    text = summary.summarize(runner.logs, outcomes, "Some GPU")
    assert len(text) < 10_000
    *_, missed, met, _, ending = text.splitlines()
    assert missed == "MISSED SimOTA, Some GPU; 64 images: fastdet 120 µs; target 100 µs"
    assert met == "met    nms, Some GPU; 1,000: fastdet 50.0 µs, 4.00x torchvision; target 3x"
    assert ending.startswith("FAILED on Some GPU: step-0,")
    assert ending.endswith("Targets met: 1 of 2.")


def test_the_archives_results_merge_into_the_docs(runner, tmp_path):
    report.save(TIMINGS[:1], runner.logs / "one.csv")
    report.save(TIMINGS[1:], runner.logs / "other.csv")
    summary.write_archive(tmp_path / "out.tar.gz", runner.logs, "")
    with tarfile.open(tmp_path / "out.tar.gz") as archive:
        (results := tmp_path / "unpacked.csv").write_bytes(archive.extractfile("results.csv").read())
    assert sorted(report.read(results)) == sorted(TIMINGS)
    page = report.with_tables("## On a GPU\n", TIMINGS)
    assert "\n\n| nms, Some GPU | fastdet | torchvision |\n" in page
    assert report.with_tables(page, TIMINGS) == page


def test_a_rehearsals_times_cannot_reach_the_docs(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "RESULTS", path := tmp_path / "results.csv")
    with pytest.raises(ValueError, match="a rehearsal's"):
        report.save([report.Timing(f"nms, {report.REHEARSAL}", "1,000", "fastdet", 1)], path)
