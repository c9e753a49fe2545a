"""Times contenders side by side, and ends the run with a table of ratios."""

import collections
import os
import statistics
import time

import pytest
import torch

import fastdet
from benchmarks.measure import peak_bytes

OURS, PATCHED = "fastdet", "fastdet, patched in"
RESULTS = collections.defaultdict(lambda: collections.defaultdict(dict))  # table -> row -> column -> seconds
TARGETS, LIMITS, PEAKS = {}, {}, {}
NOTES = []


@pytest.fixture(autouse=True)
def _equal_threads(pytestconfig):
    torch.manual_seed(0)
    torch.set_num_threads(pytestconfig.getoption("threads"))
    os.environ["RAYON_NUM_THREADS"] = str(pytestconfig.getoption("threads"))  # hotcoco reads it on first use


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


@pytest.fixture
def race(benchmark):
    """`race(table, row, contender, run)` times `run`; fastdet is to be `target` times as fast as it.

    Where a row also has the patched peer, `target` is a pair: for the direct call, and for the patch.
    `gpu_seconds` is the most that it may take on an H100.
    """

    def race(table, row, contender, run, *, device="cpu", target=None, gpu_seconds=None, with_memory=False):
        def finished():
            run()
            torch.cuda.synchronize()

        table = f"{table}, {device}"
        benchmark.group = f"{table}: {row}"
        benchmark(finished if device == "cuda" else run)
        RESULTS[table][row][contender] = statistics.median(benchmark.stats.stats.data)
        TARGETS[table, row, contender] = target
        LIMITS[table, row, contender] = gpu_seconds if device == "cuda" else None
        PEAKS[table, row, contender] = f", {peak_bytes(run, device) / 2**20:,.0f} MiB" if with_memory else ""

    return race


@pytest.fixture
def race_together(benchmark, pytestconfig):
    """Like `race`, for contenders that are slow to set up: `runs` names them, and they take turns."""

    def race(table, row, runs, *, device, target=None):
        times, table = {name: [] for name in runs}, f"{table}, {device}"

        def turn():
            for name, run in runs.items():
                start = time.perf_counter()
                run()
                torch.cuda.synchronize() if device == "cuda" else None
                times[name].append(time.perf_counter() - start)

        benchmark.pedantic(turn, rounds=3)
        while sum(map(sum, times.values())) < float(pytestconfig.getoption("benchmark_max_time")):
            turn()
        for name, own in times.items():
            key = table, row, name
            RESULTS[table][row][name], TARGETS[key], LIMITS[key], PEAKS[key] = statistics.median(own), target, None, ""

    return race


@pytest.fixture
def note(benchmark):
    """Prints a line below the tables."""
    yield NOTES.append
    benchmark.stats or benchmark.pedantic(lambda: None)  # it warns if it goes unused


@pytest.fixture
def note_time(benchmark):
    """For a time that was measured elsewhere, on the CPU. Asking for `benchmark` keeps it out of the tests."""

    def note(table, row, contender, seconds, *, target):
        benchmark.pedantic(lambda: None)
        key = table, row, contender = f"{table}, cpu", row, contender
        RESULTS[table][row][contender], TARGETS[key], LIMITS[key], PEAKS[key] = seconds, target, None, ""

    return note


@pytest.fixture
def check_memory():
    """Notes a call's peak memory below the tables. Unlike time it is repeatable, so too much is a failure."""

    def check(what, run, device, most_mib):
        mib = peak_bytes(run, device) / 2**20
        NOTES.append(f"{what}, {device}: {mib:.1f} MiB at the peak, results included")
        assert mib < most_mib

    return check


def duration(seconds):
    value, unit = (seconds * 1e6, "µs") if seconds < 1e-3 else (seconds * 1e3, "ms")
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"


def cell(table, row, contender):
    times = RESULTS[table][row]
    if contender not in times:
        return ""
    measured = duration(times[contender]) + PEAKS[table, row, contender]
    if contender.startswith(OURS) or OURS not in times:
        limit = LIMITS[table, row, contender]
        return measured + (f" (MISSES {duration(limit)})" if limit and times[contender] > limit else "")
    targets = TARGETS[table, row, contender]
    pairs = zip((OURS, PATCHED), targets if isinstance(targets, tuple) else (targets, None), strict=True)
    ratios = (ratio_text(times[contender] / times[ours], target) for ours, target in pairs if ours in times)
    return f"{measured} ({'; '.join(ratios)})"


def ratio_text(ratio, target):
    verdict = f", MISSES {target}x" if target and ratio < target else ""
    return f"{ratio:,.{0 if ratio >= 10 else 1 if ratio >= 2 else 2}f}x{verdict}"


def pytest_terminal_summary(terminalreporter, config):
    if not RESULTS and not NOTES:
        return
    write = terminalreporter.write_line
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    terminalreporter.section(f"medians: {fastdet.active_backends()['cpu']}, {config.getoption('threads')} threads{gpu}")
    for table, rows in RESULTS.items():
        columns = list(dict.fromkeys(contender for times in rows.values() for contender in times))
        write(f"\n| {table} | {' | '.join(columns)} |\n|---|{'---:|' * len(columns)}")
        for row in rows:
            write(f"| {row} | {' | '.join(cell(table, row, column) for column in columns)} |")
    write("\n" + "\n".join(NOTES))
