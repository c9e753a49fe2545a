from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastdet.losses.sampling import Rois
from fastdet.models.pooling import Pooler
from tests.inputs import assert_identical, random_boxes


def test_one_call_pools_as_torchvision_does_on_each_level(backend, set_threads):
    if backend.runs_cuda_sources:
        pytest.skip("only the CPU has this kernel")
    from torchvision.ops import roi_align

    levels = [torch.randn(2, 37, 160 >> level, 152 >> level, requires_grad=True) for level in range(4)]
    odd = torch.tensor([[0.0, 0, 608, 640], [0, 0, 9, 9], [5, 5, 5, 90], [0, 630, 608, 640], [0, 0, 112, 112]])
    rois = Rois.of(torch.cat([random_boxes(2, 60, size=640), odd.expand(2, -1, 4)], 1).minimum(odd[0, 2:].repeat(2)))
    chosen = ((rois.boxes[:, 2:] - rois.boxes[:, :2]).prod(1).sqrt() / 56).log2().floor().clamp(0, 3).long()
    assert len(chosen.unique()) == 4
    regions, upstream = torch.cat([rois.images[:, None], rois.boxes], 1), torch.randn(len(chosen), 37, 7, 7)
    every = torch.stack([roi_align(x, regions, 7, 0.25 / 2**level, aligned=True) for level, x in enumerate(levels)])

    def with_gradients(pooled):
        return pooled, torch.autograd.grad(pooled, levels, upstream)

    found = with_gradients(Pooler(levels, 4)(rois, 7))
    torch.testing.assert_close(found, with_gradients(every[chosen, range(len(chosen))]), atol=5e-4, rtol=1e-4)
    set_threads(3)
    assert_identical(with_gradients(Pooler(levels, 4)(rois, 7)), found)


@given(count=st.integers(0, 70), size=st.sampled_from([1, 24, 32]))
def test_chunks_that_are_filled_up_begin_with_every_roi_in_order(count, size):
    rois = Rois.of(torch.rand(1, count, 4))
    assert sum(len(chunk.boxes) for chunk in rois.chunks(size)) == count
    with mock.patch("fastdet.losses.sampling._may_count", return_value=False):
        chunks = rois.chunks(size)
    assert {len(chunk.boxes) for chunk in chunks} <= ({16, size} if count else {0})
    for field, parts in zip(rois, zip(*chunks, strict=True), strict=True):
        assert torch.equal(torch.cat(parts)[:count], field)
