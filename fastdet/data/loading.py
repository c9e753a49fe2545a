"""Making batches in worker processes."""

from collections.abc import Generator, Iterable

import cv2
import torch
from torch.utils.data import DataLoader

from fastdet.data.batches import Batch, Request, Sources, make_batch


def load_batches(
    sources: Sources, fill: int, requests: Iterable[Request], workers: int, *, pin: bool = False
) -> Generator[Batch, None, None]:
    options = {"num_workers": workers, "pin_memory": pin, "worker_init_fn": _start_worker}
    for batch in DataLoader(_Batches(sources, fill), None, sampler=requests, **options):  # type: ignore[arg-type]
        if isinstance(batch, Exception):
            raise batch
        yield batch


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
