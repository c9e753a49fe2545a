import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastdet
from fastdet import reference, scenes
from tests import box_sets
from tests.inputs import BOX_FORMATS, NON_FINITE, SEEDS, assert_identical, from_corners, sprinkle, stored


@st.composite
def requests(draw):
    torch.manual_seed(draw(SEEDS))
    batch = draw(st.sampled_from([(2,), (), (1,), (0,)]))
    anchors, classes = draw(st.sampled_from([(50, 3), (21, 20), (1100, 1), (75, 9), (3, 1203), (1, 1), (0, 3), (4, 0)]))
    options = {
        "from_logits": draw(st.booleans()),
        "score_threshold": draw(st.sampled_from([0.01, 0.25, 0.0, 0.5, 1.0, 1e-44])),
        "iou_threshold": draw(st.sampled_from([0.65, 0.1, 0.0, 1.0])),
        "max_detections": draw(st.sampled_from([300, 2, 20, 0, *([None] if classes < 100 else [])])),
        "class_agnostic": draw(st.booleans()),
        "multi_label": draw(st.booleans()),
        "classes": draw(st.sampled_from([None, None, list(range(0, classes, 2)), []])),
        "box_format": draw(BOX_FORMATS),
    }
    make = draw(st.sampled_from([box_sets.clustered, box_sets.scattered]))
    boxes = make(torch.Size(batch).numel() * anchors).view(*batch, anchors, 4)
    cls, obj = torch.randn(*batch, anchors, classes) * 3 - 1, torch.randn(*batch, anchors) * 4
    if draw(st.booleans()):  # ties, also with the threshold
        cls, obj = cls.round(), obj.round()
    if not options["from_logits"]:
        cls, obj = cls.sigmoid(), obj.sigmoid()
    if draw(st.booleans()):
        boxes = sprinkle(boxes, (*NON_FINITE, 0), 0.03)
        cls, obj = (sprinkle(scores, (*NON_FINITE, 0, 1, 20, 30, -100), 0.2) for scores in (cls, obj))
    obj = draw(st.sampled_from([lambda obj: obj, lambda obj: obj[..., None], lambda obj: None]))(stored(draw, obj))
    return (stored(draw, from_corners(boxes, options["box_format"])), stored(draw, cls), obj), options


@given(requests())
def test_it_equals_the_reference(backend, request_):
    arguments, options = request_
    assert_identical(backend(fastdet.postprocess, *arguments, **options), reference.postprocess(*arguments, **options))


@pytest.mark.slow
@pytest.mark.parametrize("channel_first", [False, True])
@pytest.mark.parametrize("options", [{"score_threshold": 0.001}, {"multi_label": True, "max_detections": None}])
def test_real_outputs(backend, real_scene, set_threads, channel_first, options):
    set_threads(3)
    predictions = [tensor.mT.contiguous().mT if channel_first else tensor for tensor in real_scene[:3]]
    found = backend(fastdet.postprocess, *predictions, from_logits=True, **options)
    assert_identical(found, reference.postprocess(*predictions, from_logits=True, **options))
    assert found.counts.min() > 20


@pytest.mark.parametrize("ties", [False, True])
def test_no_candidate_is_cut_before_nms(backend, ties):
    # Only the very worst of 3,000 candidates is not a copy of the best.
    boxes = torch.cat([box_sets.identical(2999), torch.tensor([[0.0, 0, 1, 1]])])
    scores = torch.full((3000,), 0.5) if ties else torch.linspace(0.9, 0.1, 3000)
    found = backend(fastdet.postprocess, boxes, scores[:, None], from_logits=False, max_detections=3)
    assert found.anchor_index.tolist() == [0, 2999, -1]


def test_the_label_is_taken_before_the_sigmoid_and_before_the_filter(backend):
    boxes, logits = box_sets.disjoint(2), torch.tensor([[20, 30, torch.nan], [2, 1, 3]])
    assert backend(fastdet.postprocess, boxes, logits, from_logits=True, max_detections=None).labels.tolist() == [1, 2]
    for classes in 1, (0, 1), torch.tensor([1]), np.int64(1), [np.int32(1)], {1}:
        found = backend(fastdet.postprocess, boxes, logits, from_logits=True, max_detections=None, classes=classes)
        assert found.labels.tolist() == [1]


def test_unpadded_gives_each_image_its_own():
    scene = scenes.generate(images=3, size=96, boxes=4)
    scene.pred_obj[1] = -50
    images = fastdet.postprocess(*scene[:3], from_logits=True).unpadded()
    assert [len(image.boxes) > 0 for image in images] == [True, False, True]
    for index, image in enumerate(images):
        alone = fastdet.postprocess(*(tensor[index] for tensor in scene[:3]), from_logits=True, max_detections=None)
        assert_identical(tuple(image), alone[:4])
        assert_identical(alone.unpadded(), [image])


@pytest.mark.parametrize("class_agnostic", [False, True])
def test_more_candidates_than_one_block_takes_without_a_cap(backend, class_agnostic):
    boxes, logits = box_sets.clustered(1800).view(2, 900, 4), torch.randn(2, 900, 10).round()
    logits[0] -= 6
    options = {"from_logits": True, "multi_label": True, "max_detections": None, "class_agnostic": class_agnostic}
    found = backend(fastdet.postprocess, boxes, logits, iou_threshold=0.3, **options)
    assert_identical(found, reference.postprocess(boxes, logits, iou_threshold=0.3, **options))
