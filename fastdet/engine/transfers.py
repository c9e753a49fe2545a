"""Getting a batch to the device, and its results back."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

Work = Callable[[Tensor], Sequence[Tensor]]
Awaited = Callable[[], list[Tensor]]  # waits for the results, and gives them on the host


class Transfers:
    """Upload, work and download, one after the other."""

    batches_ahead = 0

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def host_buffer(self, *shape: int) -> Tensor:
        """Give bytes to fill, and to hand to `launch`. They must not be written after that."""
        return torch.empty(shape, dtype=torch.uint8, device="cpu")

    def launch(self, work: Work, batch: Tensor) -> Awaited:
        results = [result.cpu() for result in work(batch.to(self.device))]
        return lambda: results

    def in_turn(self, launches: Iterable[T]) -> Iterator[T]:
        """Give each item once `batches_ahead` more are launched, so that the device has work while the host waits."""
        pending: deque[T] = deque()
        for launched in launches:
            pending.append(launched)
            if len(pending) > self.batches_ahead:
                yield pending.popleft()
        yield from pending


class CudaTransfers(Transfers):
    """A batch uploads while the one before it runs, and nothing waits until its results are asked for.

    No buffer is kept between batches. Torch's allocators cache them, and hand out pinned memory again only once the
    copies that use it are done. So any number of batches may be in flight, or be abandoned.
    """

    batches_ahead = 1

    def __init__(self, device: torch.device) -> None:
        self._upload_stream = torch.cuda.Stream(device)
        super().__init__(self._upload_stream.device)  # with its index, whichever device is current later

    def host_buffer(self, *shape: int) -> Tensor:
        with torch.cuda.device(self.device):  # or pinning would open a context on the current one
            return torch.empty(shape, dtype=torch.uint8, device="cpu", pin_memory=True)

    def launch(self, work: Work, batch: Tensor) -> Awaited:
        with torch.cuda.device(self.device):
            work_stream = torch.cuda.current_stream()
            with torch.cuda.stream(self._upload_stream):
                uploaded = batch.to(self.device, non_blocking=True)
            work_stream.wait_stream(self._upload_stream)
            uploaded.record_stream(work_stream)  # or the next upload could take its memory while the work reads it
            return self._download(work(uploaded), work_stream)

    def _download(self, results: Sequence[Tensor], stream: torch.cuda.Stream) -> Awaited:
        """One copy, on the work's own stream: on the other, it would hold up the next upload until the work is done."""
        layouts = [(result.dtype, result.shape, result.nbytes) for result in results]
        order = sorted(range(len(results)), key=lambda index: -results[index].itemsize)  # which aligns each
        packed = torch.cat([results[index].flatten().view(torch.uint8) for index in order])
        downloaded = self.host_buffer(len(packed)).copy_(packed, non_blocking=True)
        is_done = stream.record_event()

        def awaited() -> list[Tensor]:
            is_done.synchronize()
            parts = dict(zip(order, downloaded.split_with_sizes([layouts[index][2] for index in order]), strict=True))
            return [parts[index].view(dtype).view(shape) for index, (dtype, shape, _) in enumerate(layouts)]

        return awaited


def transfers_for(device: torch.device) -> Transfers:
    return CudaTransfers(device) if device.type == "cuda" else Transfers(device)
