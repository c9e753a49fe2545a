"""Times contenders side by side, and ends the run with a table of ratios."""

import contextlib
import os
import statistics

import pytest
import torch

import fastdet
from benchmarks import report
from benchmarks.measure import median_within, peak_bytes
from fastdet.data.memory import ANY_SIZE, keep_freed_memory

TIMINGS, NOTES = [], []


@pytest.fixture(autouse=True)
def _equal_terms(pytestconfig):
    keep_freed_memory(ANY_SIZE)  # or page faults would slow whoever has the most temporaries, by chance
    torch.manual_seed(0)
    torch.set_num_threads(pytestconfig.getoption("threads"))
    os.environ["RAYON_NUM_THREADS"] = str(pytestconfig.getoption("threads"))  # hotcoco reads it on first use


@pytest.fixture(autouse=True)
def _keep_results(pytestconfig, is_rehearsal):
    """After each benchmark, so that a crash or a deadline loses only the one that was running."""
    known = len(TIMINGS)
    yield
    if is_rehearsal:
        TIMINGS[known:] = [own._replace(table=f"{own.table}, {report.REHEARSAL}") for own in TIMINGS[known:]]
    if path := pytestconfig.getoption("results_file"):
        report.save(TIMINGS, path)


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


def record(table, row, contender, seconds, *, device="cpu", target=None, limit=0, mebibytes=0):
    """Where a row also has the patched peer, `target` is a pair: for the direct call, and for the patch."""
    threads = torch.get_num_threads()
    isa = os.environ.get("FASTDET_ISA")
    setting = [torch.cuda.get_device_name()] if device == "cuda" else [isa, threads > 1 and f"{threads} threads"]
    targets = target if isinstance(target, tuple) else (target or 0, 0)
    TIMINGS.append(
        report.Timing(", ".join(filter(None, [table, *setting])), row, contender, seconds, *targets, limit, mebibytes)
    )


@pytest.fixture
def race(benchmark, is_rehearsal):
    """`race(table, row, contender, run)` times `run`; fastdet is to be `target` times as fast as it.

    `gpu_seconds` is the most that it may take on an H100.
    """

    def race(table, row, contender, run, *, device="cpu", target=None, gpu_seconds=0, with_memory=False):
        def finished():
            run()
            torch.cuda.synchronize()

        benchmark.group = f"{table}, {device}: {row}"
        benchmark(finished if device == "cuda" else run)
        extras = {
            "limit": gpu_seconds * (device == "cuda" or is_rehearsal),
            "mebibytes": with_memory and peak_bytes(run, device) / 2**20,
        }
        record(
            table, row, contender, statistics.median(benchmark.stats.stats.data), device=device, target=target, **extras
        )

    return race


@pytest.fixture
def race_together(benchmark, pytestconfig):
    """Like `race`, for contenders that are slow to set up: `runs` names them, and they take turns.

    A run may come in a pair with the context that it needs.
    """

    def race(table, row, runs, *, device="cpu", target=None):
        times, share = {name: [] for name in runs}, float(pytestconfig.getoption("benchmark_max_time")) / 10

        def turn():
            for name, own in runs.items():
                run, context = own if isinstance(own, tuple) else (own, contextlib.nullcontext)
                with context():
                    times[name].append(median_within(share, run, device))

        benchmark.pedantic(turn, rounds=3)
        for name, own in times.items():
            record(table, row, name, statistics.median(own), device=device, target=target)

    return race


@pytest.fixture
def note(benchmark):
    """Prints a line below the tables."""
    yield NOTES.append
    benchmark.stats or benchmark.pedantic(lambda: None)  # it warns if it goes unused


@pytest.fixture
def note_time(benchmark):
    """For a time that was measured elsewhere. Asking for `benchmark` keeps it out of the tests."""

    def note(table, row, contender, seconds, *, target, device="cpu"):
        if not benchmark.stats:  # it may be used only once
            benchmark.pedantic(lambda: None)
        record(table, row, contender, seconds, device=device, target=target)

    return note


@pytest.fixture
def check_memory():
    """Notes a call's peak memory below the tables. Unlike time it is repeatable, so too much is a failure."""

    def check(what, run, device, most_mib):
        mib = peak_bytes(run, device) / 2**20
        NOTES.append(f"{what}, {device}: {mib:.1f} MiB at the peak, results included")
        assert mib < most_mib

    return check


def pytest_terminal_summary(terminalreporter, config):
    if not TIMINGS and not NOTES:
        return
    terminalreporter.section(f"medians, with {fastdet.active_backends()['cpu']} on the CPU; bold misses its target")
    terminalreporter.write_line("\n".join(["", *report.tables(TIMINGS).values(), *NOTES]))
    if config.getoption("save_results"):
        report.save(TIMINGS)
