"""Running on several processes: under torchrun, or started here."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import distributed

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


@contextlib.contextmanager
def joined(device: torch.device, address: str | None = None) -> Iterator[Rank]:
    """Join the group that the environment describes, if there is one."""
    if not is_launched():
        yield Rank(0, 1, device)
        return
    if device.type == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    rank = Rank(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), device)
    distributed.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", address, rank=rank.number, world_size=rank.total
    )
    try:
        yield rank
    finally:
        distributed.destroy_process_group()


def launch(work: Callable[[Rank], object], count: int, device: torch.device) -> None:
    """Run `work` on that many GPUs, or shares of the CPU's threads. A rank's error is raised here."""
    if device.type == "cuda" and count > torch.cuda.device_count():
        raise ValueError(f"devices is {count}, but there are {torch.cuda.device_count()} GPUs")
    errors = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        arguments = (
            work,
            count,
            device,
            Path(folder, "store").as_uri(),
            max(torch.get_num_threads() // count, 1),
            errors,
        )
        try:
            torch.multiprocessing.spawn(_start, arguments, count)  # type: ignore[attr-defined]
        except torch.multiprocessing.ProcessRaisedException:  # type: ignore[attr-defined]
            if errors.empty():
                raise
            raise errors.get() from None


def _start(
    index: int,
    work: Callable[[Rank], object],
    count: int,
    device: torch.device,
    address: str,
    threads: int,
    errors: Any,
) -> None:
    os.environ.update(RANK=str(index), LOCAL_RANK=str(index), WORLD_SIZE=str(count))
    torch.set_num_threads(threads)
    with joined(device, address) as rank:
        try:
            work(rank)
        except (ValueError, OSError, FloatingPointError) as error:
            errors.put(error)
            raise
