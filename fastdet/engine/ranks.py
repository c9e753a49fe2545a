"""Running on several processes: under torchrun, or started here."""

import contextlib
import multiprocessing
import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import distributed

from fastdet.data.memory import keep_freed_memory

T = TypeVar("T")


class Rank(NamedTuple):
    number: int
    total: int
    device: torch.device

    def gather(self, own: T) -> list[T]:
        """Give every rank's value to each. All must call this, so it is also a barrier."""
        values = [own] * self.total
        if self.total > 1:
            distributed.all_gather_object(values, own)
        return values


def is_launched() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1


def choose_devices(device: torch.device, devices: int | Sequence[int] | str) -> list[torch.device]:
    """Give the device of each process on this machine. `devices` counts them, or lists their GPUs."""
    wanted = _count_or_list(devices)
    local_rank = int(os.environ.get("LOCAL_RANK", 0)) if is_launched() else 0
    launched = int(os.environ.get("LOCAL_WORLD_SIZE", 0)) if is_launched() else 0
    if isinstance(wanted, int):
        count = max(launched, local_rank + 1) if is_launched() else wanted
        if device.type != "cuda" or count == 1:
            return [device] * count
        if device.index not in (None, 0, local_rank):
            example = ",".join(str(device.index + offset) for offset in range(count))
            raise ValueError(
                f"device is {device}, but {count} processes need a GPU each; list them, as in --devices {example}"
            )
        wanted = list(range(count))
    elif device.type != "cuda":
        raise ValueError(f"devices lists the GPUs {wanted}, but the device is {device}; give a number of processes")
    elif device.index not in (None, *wanted):
        raise ValueError(f"device is {device}, but devices lists the GPUs {wanted}; give only the list")
    elif launched not in (0, len(wanted)) or local_rank >= len(wanted):
        raise ValueError(f"devices is {wanted}, but must list one GPU for each process launched on this machine")
    if max(wanted) >= (present := torch.cuda.device_count()):
        raise ValueError(f"the run needs the GPUs {wanted}, but there are {present}, numbered from 0")
    return [torch.device("cuda", index) for index in wanted]


def _count_or_list(devices: int | Sequence[int] | str) -> int | list[int]:
    wanted: int | list[int]
    if not isinstance(devices, Sequence) or (isinstance(devices, str) and devices.strip().isdecimal()):
        wanted = int(devices)
    else:
        items = devices.strip("[]() ").replace(",", " ").split() if isinstance(devices, str) else map(str, devices)
        wanted = [int(item) if item.isdecimal() else -1 for item in items]
    is_valid = wanted >= 1 if isinstance(wanted, int) else min(wanted, default=-1) >= 0
    if not is_valid or (isinstance(wanted, list) and len(set(wanted)) < len(wanted)):
        raise ValueError(f"devices is {devices}, but must be at least 1, or a list of different GPUs such as 2,3")
    return wanted


@contextlib.contextmanager
def joined(devices: Sequence[torch.device], address: str | None = None) -> Iterator[Rank]:
    """Join the group that the environment describes, if there is one. `devices` are as `choose_devices` gives them."""
    device = devices[int(os.environ.get("LOCAL_RANK", 0)) if is_launched() else 0]
    # Pinning memory and NCCL go by the current GPU, and would otherwise take memory on the first.
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        if is_launched():
            yield from _in_group(device, address)
        else:
            yield Rank(0, 1, device)


def _in_group(device: torch.device, address: str | None) -> Iterator[Rank]:
    rank = Rank(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), device)
    distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", address, rank=rank.number, world_size=rank.total
    )
    try:
        yield rank
    finally:
        distributed.destroy_process_group()


def launch(work: Callable[[Rank], object], devices: Sequence[torch.device]) -> None:
    """Run `work` on each GPU, or on shares of the CPU's threads. A rank's error is raised here."""
    count = len(devices)
    errors = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        arguments = (
            work,
            devices,
            Path(folder, "store").as_uri(),
            max(torch.get_num_threads() // count, 1),
            errors,
        )
        started = torch.multiprocessing.spawn(_start, arguments, count, join=False)  # type: ignore[attr-defined]
        try:
            while not started.join():
                pass
        except torch.multiprocessing.ProcessRaisedException:  # type: ignore[attr-defined]
            if errors.empty():
                raise
            raise errors.get() from None
        except torch.multiprocessing.ProcessExitedException as error:  # type: ignore[attr-defined]
            raise ChildProcessError(
                f"training {error}; if memory ran out, free some, and go on with --resume"
            ) from None
        finally:
            for process in started.processes:  # an interrupt may have reached this process alone
                process.kill()
                process.join()


def _start(
    index: int,
    work: Callable[[Rank], object],
    devices: Sequence[torch.device],
    address: str,
    threads: int,
    errors: Any,
) -> None:
    os.environ.update(RANK=str(index), LOCAL_RANK=str(index), WORLD_SIZE=str(len(devices)))
    torch.set_num_threads(threads)
    keep_freed_memory()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with joined(devices, address) as rank:
        try:
            work(rank)
        except (ValueError, OSError, FloatingPointError) as error:
            errors.put(error)
            raise


def _end_with_parent() -> None:
    """Or a killed command's ranks would train on, and hold its folder."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
