import copy
import pickle

import pytest
import torch
from torch.utils._pytree import tree_map

from fastdet.contract.postprocess import Detections
from fastdet.models.detector import MaskedDetections


@pytest.fixture
def found():
    rows = torch.arange(6).view(2, 3)
    plain = Detections(torch.ones(2, 3, 4), rows / 6, rows, rows, torch.tensor([2, 0]))
    return MaskedDetections.of(plain, torch.arange(24.0).view(2, 3, 2, 2))


@pytest.mark.parametrize(
    "copied",
    [
        copy.copy,
        copy.deepcopy,
        lambda own: pickle.loads(pickle.dumps(own)),
        lambda own: own._replace(boxes=own.boxes.clone()),
        lambda own: type(own)(**own._asdict()),
        lambda own: tree_map(torch.clone, own),
    ],
)
def test_every_copy_keeps_the_masks(found, copied):
    for own in found, found.unpadded()[0]:
        twin = copied(own)
        assert type(twin) is type(own)
        torch.testing.assert_close((*twin, twin.masks), (*own, own.masks))


def test_masks_are_mapped_replaced_and_unpadded_like_any_field(found):
    assert tree_map(torch.Tensor.double, found).masks.dtype == torch.float64
    assert found._replace(masks=None).masks is None
    torch.testing.assert_close([own.masks for own in found.unpadded()], [found.masks[0, :2], found.masks[1, :0]])
    assert len(found) == len(Detections._fields)
    with pytest.raises(TypeError, match="masks"):
        MaskedDetections._make(found)
