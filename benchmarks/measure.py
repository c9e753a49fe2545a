"""What is measured besides a plain call."""

import itertools
import statistics
import time

import torch


def median_within(seconds, run, device):
    """Of as many calls as start within that time."""
    marks = [time.perf_counter()]
    while len(marks) == 1 or marks[-1] - marks[0] < seconds:
        run()
        torch.cuda.synchronize() if device == "cuda" else None
        marks.append(time.perf_counter())
    return statistics.median(end - start for start, end in itertools.pairwise(marks))


def as_graph(run):
    """Replaying a CUDA graph leaves out the time that the host takes to launch."""
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        run()
    return graph.replay


def peak_bytes(run, device):
    """The kernels take all their memory from torch, so its allocator sees it."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
