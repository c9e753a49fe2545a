"""Fitting a run to its machine: the parts of a batch to a GPU's memory, and the workers to the cores."""

import copy
import logging
import math
import platform

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from fastdet.data.batches import Batch, Sources, make_batch
from fastdet.engine.learner import Learner, Loss, autocast
from fastdet.engine.ranks import Rank
from fastdet.engine.recipe import Recipe

GIB = 2**30
PEAK_OVER_SAVED = 1.6  # for the backward pass's temporaries, and the allocator's fragments
RESERVED_BYTES = GIB  # for cuDNN's workspaces and the kernels that load later
COPIES_OF_WEIGHTS = 4  # still to come: a part's gradients, their sum, and AdamW's two moments

PARTS_PER_WORKER = 2  # DataLoader's prefetch_factor
MAX_PREFETCHED_BYTES = 8 * GIB  # for each rank, since they are pinned


def free_memory(device: torch.device) -> int | None:
    """None unless it is a CUDA GPU. What torch keeps for reuse counts as free."""
    if device.type != "cuda":
        return None
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def fitting_accumulate(learner: Learner, sources: Sources, rank: Rank, free_bytes: int) -> int:
    """Give the fewest equal parts of a rank's share of the batch that fit on every rank's device."""
    recipe, fill = learner.recipe, learner.detector.description.preprocessing.grey
    request = next(recipe.requests(0, sources.count, 0, 1))
    request = request._replace(places=range(2), images=[0, sources.count - 1], size=recipe.largest_sides)
    image_bytes = saved_bytes(learner, make_batch(sources.__getitem__, sources.count, fill, request)) / 2
    weight_bytes = sum(weight.nbytes for weight in learner.detector.parameters() if weight.requires_grad)
    room = free_bytes - RESERVED_BYTES - COPIES_OF_WEIGHTS * weight_bytes
    most_images = max(min(rank.gather(room / (PEAK_OVER_SAVED * image_bytes))), 1)
    share = recipe.batch // rank.total
    parts = next(parts for parts in range(math.ceil(share / most_images), share + 1) if share % parts == 0)
    if parts > 1 and rank.number == 0:
        logging.getLogger("fastdet").warning(
            "a GPU's %d images of each batch go in parts of %d, to fit its memory; --accumulate sets how many parts",
            share,
            share // parts,
        )
    return parts


def saved_bytes(learner: Learner, batch: Batch) -> int:
    """Count what the loss saves for its backward pass, besides weights. None of it is kept, and nothing is learned."""
    detector, sizes = copy.deepcopy(learner.detector), dict[StorageWeakRef, int]()

    def count(tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        sizes[StorageWeakRef(storage)] = storage.nbytes()

    with (
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(count, lambda nothing: nothing),
        autocast(learner.device, learner.recipe.precision),
    ):
        Loss(detector)(batch.to(learner.device))
    weights = {StorageWeakRef(tensor.untyped_storage()) for tensor in detector.state_dict().values()}
    return sum(size for storage, size in sizes.items() if storage not in weights)


def default_workers(recipe: Recipe, rank: Rank) -> int:
    """One for each core of a rank's share but the one that trains, as far as their batches fit in memory."""
    if rank.device.type == "cpu":
        return 0
    import joblib  # its count heeds the affinity and a container's quota

    neighbours = rank.gather(platform.node()).count(platform.node())  # the ranks on this machine
    wanted = max(int(joblib.cpu_count()) // neighbours - 1, 1)
    images = recipe.batch // (rank.total * recipe.accumulate)
    worker_bytes = PARTS_PER_WORKER * images * 3 * math.prod(recipe.largest_sides)
    return min(wanted, max(MAX_PREFETCHED_BYTES // worker_bytes, 1))
