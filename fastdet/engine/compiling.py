"""A loss and its backward pass through torch.compile, and on a GPU in CUDA graphs.

A CUDA graph's next replay overwrites its results, so the caller copies the losses and gradients that it keeps. Steps
are not marked: with one graph and its backward pass torch sees where each begins, and after a first mark it would
expect them from all other code in the process.
"""

import logging
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fastdet.backends import why_no_kernels
from fastdet.data.batches import Batch
from fastdet.models import Detector, Targets

FEWEST_BOXES = 32
GRAPHS_PER_SIZE = 8  # a run needs one, another for its final phase, and in some losses more for hundreds of boxes


def with_padded_boxes(batch: Batch) -> Batch:
    """Pad to a power of two, since each number of boxes is recorded as a CUDA graph of its own."""
    count = batch.labels.shape[1]
    extra = max(1 << (count - 1).bit_length(), FEWEST_BOXES) - count
    return batch._replace(
        boxes=pad(batch.boxes, (0, 0, 0, extra), value=-1), labels=pad(batch.labels, (0, extra), value=-1)
    )


def _loss(detector: Detector, images: Tensor, boxes: Tensor, labels: Tensor) -> dict[str, Tensor]:
    return detector.loss(images, Targets(boxes, labels))


class CompiledLoss(nn.Module):
    """One graph for each size of image, in which only the number of boxes is a variable."""

    def __init__(self, detector: Detector, device: torch.device) -> None:
        super().__init__()
        self.detector, self.device = detector, device
        self._sizes: set[torch.Size] = set()
        self._said: set[str] = set()
        # With fullgraph, a break or too many graphs is an error. Otherwise the step would be left uncompiled.
        self._compiled = torch.compile(_loss, fullgraph=True, dynamic=False, backend=self._compile_graph)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        from torch._functorch import config as autograd_config

        images, boxes, labels, _ = with_padded_boxes(batch)
        self._sizes.add(images.shape)
        for tensor in boxes, labels:
            torch._dynamo.maybe_mark_dynamic(tensor, 1)
        with (
            torch._dynamo.config.patch(
                recompile_limit=GRAPHS_PER_SIZE * len(self._sizes),
                accumulated_recompile_limit=sys.maxsize,  # it counts earlier runs' too
                optimize_ddp=False,  # which would cut the graph at each bucket of gradients
            ),
            autograd_config.patch(backward_pass_autocast="off"),
        ):
            try:
                return self._compiled(self.detector, images, boxes, labels)
            except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
                raise ValueError(
                    f"torch cannot compile {self.detector.description.model} here; "
                    f"go on with --resume and without --compile. The cause: {error}"
                ) from error

    def close(self) -> None:
        """Drop the graphs, which hold the detector and the device's memory. Those of other code stay."""
        torch._dynamo.eval_frame.remove_from_cache(_loss)

    def _compile_graph(self, graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        self._say_once("compiling the step, which can take minutes for each size of image and for the final epochs")
        is_recorded = self.device.type == "cuda"
        if is_recorded and (obstacle := self._obstacle_to_recording(graph)):
            self._say_once(f"the step is compiled without CUDA graphs, since {obstacle}")
            is_recorded = False
        compiled: Callable[..., Any] = torch._inductor.compile(graph, list(inputs), {"triton.cudagraphs": is_recorded})
        return compiled

    def _obstacle_to_recording(self, graph: torch.fx.GraphModule) -> str | None:
        if has_collective(graph):  # NCCL needs all ranks to record together, and each meets other numbers of boxes
            return "this model's loss averages over the ranks"
        return "fastdet's CUDA kernels are not in use" if why_no_kernels(self.device) else None

    def _say_once(self, message: str) -> None:
        if message not in self._said and not (torch.distributed.is_initialized() and torch.distributed.get_rank()):
            logging.getLogger("fastdet").warning(message)
        self._said.add(message)


def has_collective(graph: torch.fx.GraphModule) -> bool:
    return any("c10d" in str(node.target) for node in graph.graph.nodes if node.op == "call_function")
