"""Making batches in worker processes."""

import contextlib
import logging
import pickle
import re
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any

import cv2
import torch
from torch.utils.data import DataLoader

from fastdet.data.batches import Batch, Request, Sources, make_batch
from fastdet.data.memory import return_freed_memory

_LOST_WORKER = "a loader's worker was killed, most often for lack of memory; go on with --resume and fewer --workers"
_MORE_SHARED_MEMORY = "enlarge /dev/shm, as by Docker's --shm-size"


def load_batches(
    sources: Sources, fill: int, requests: Iterable[Request], workers: int, *, pin: bool = False
) -> Generator[Batch, None, None]:
    return_freed_memory()  # that of reading the labels
    options = {"num_workers": workers, "pin_memory": pin, "worker_init_fn": _start_worker}
    loader = DataLoader(
        _Batches(sources, fill),
        None,
        sampler=requests,
        collate_fn=_packed if workers else lambda batch: (batch, False),  # type: ignore[arg-type]
        **options,  # type: ignore[arg-type]
    )
    try:
        batches, has_warned = iter(loader), False
    except RuntimeError as error:  # workers that are not forked get the sources through shared memory
        if "shared memory" not in str(error) and "No space left" not in str(error):
            raise
        raise OSError(
            f"shared memory is too small to start the workers; {_MORE_SHARED_MEMORY}, or pass --workers 0"
        ) from error
    try:
        for batch, is_piped in batches:
            if isinstance(batch, Exception):
                raise batch
            if is_piped and not has_warned:
                has_warned = True
                logging.getLogger("fastdet").warning(
                    "shared memory is full, so batches come through a pipe, which is slower; %s", _MORE_SHARED_MEMORY
                )
            yield batch
    except (ConnectionError, EOFError) as error:  # it died while it handed a batch over
        raise ChildProcessError(_LOST_WORKER) from error
    finally:
        del batches  # which stops the workers; a traceback would keep them alive


@contextlib.contextmanager
def reporting_lost_workers() -> Iterator[None]:
    """torch raises from a signal handler, wherever the program then is, so this goes around all of the training."""
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith("DataLoader worker (pid"):
            raise
        raise ChildProcessError(_LOST_WORKER) from error


def _packed(batch: Batch | Exception) -> tuple[object, bool]:
    """Also tell whether it goes through the pipe.

    Left to torch, a queue's thread would ask for the shared memory, drop the batch if there is none, and hang the run.
    """
    try:
        for tensor in () if isinstance(batch, Exception) else (*batch[:3], *(batch.masks or ())):
            if tensor is not None:
                tensor.share_memory_()
    except RuntimeError as error:
        if left := re.search(r"</(torch_\w+)>", str(error)):  # torch leaves this file behind, at each failure
            Path("/dev/shm", left[1]).unlink(missing_ok=True)
        return _ByValue(batch), True
    return batch, False


class _ByValue:
    """Arrives as what it wraps, with the tensors' bytes in the message itself."""

    def __init__(self, value: object) -> None:
        self.pickled = pickle.dumps(value)

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.pickled,)


class _Batches(torch.utils.data.Dataset[Batch | Exception]):
    def __init__(self, sources: Sources, fill: int) -> None:
        self.sources, self.fill = sources, fill

    def __getitem__(self, request: Request) -> Batch | Exception:
        try:
            return make_batch(self.sources.__getitem__, self.sources.count, self.fill, request)
        except (OSError, ValueError) as error:
            return error  # raised in a worker, it would arrive buried in a traceback


def _start_worker(_: int) -> None:
    cv2.setNumThreads(0)  # the workers already fill the cores
