"""Masks on their way from the labels to a batch, and from a model to run lengths."""

import json

import cv2
import numpy as np
import pycocotools.mask
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from fastdet import engine
from fastdet.data.batches import Request, Sources, make_batch
from fastdet.data.found_mask import Mask
from fastdet.data.masks import as_rle
from fastdet.data.reading import read_data
from fastdet.losses.masks import Masks, checked_masks, mask_targets
from fastdet.losses.pyramid import Truth
from fastdet.losses.sampling import Rois
from tests.data import shapes
from tests.data.test_augmentation import KINDS, PLAIN
from tests.inputs import SEEDS

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # pycocotools'


def batch_of(folder, size, augmentation=PLAIN, seed=0, stuff=False):
    (dataset,) = read_data(folder).splits.values()
    sources = Sources(dataset, size, cache=False, masks=True, stuff=stuff)
    return make_batch(sources.__getitem__, sources.count, 0, Request((seed,), range(1), [0], size, augmentation))


def whole_masks(batch):
    size = batch.images.shape[:1:-1]
    pairs = zip(batch.masks.patches[0].numpy(), batch.masks.frames[0].tolist(), strict=True)
    return np.array([Mask(*pair, *size).array() for pair in pairs], bool).reshape(-1, *size[::-1])


@pytest.fixture(scope="module", params=shapes.MASK_FORMS)
def triangles(request, tmp_path_factory):
    return shapes.triangles(tmp_path_factory.mktemp("triangles"), 3, request.param)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=12)
@given(SEEDS, st.sampled_from([(96, 96), (70, 150), (400, 400)]))
def test_masks_stay_on_their_objects(triangles, kind, seed, size):
    batch = batch_of(triangles, size, KINDS[kind], seed)
    masks, labels, cells = whole_masks(batch), batch.labels[0].numpy(), batch.masks.semantic[0].numpy()
    blur = np.ones((2 * (max(size) // 40 + 1) + 1,) * 2, np.uint8)  # a source pixel either way
    for label in 0, 1:
        painted, covered = batch.images[0, 2 * label].numpy() > 70, masks[labels == label].any(0)
        for inner, outer in (painted, covered), (covered, painted):
            assert outer[cv2.erode(inner.astype(np.uint8), blur, borderValue=0) > 0].all()
        assert (batch.images[0, 2 * label, ::8, ::8].numpy()[cells == label] > 20).all()
        assert (cells[cv2.erode(covered.astype(np.uint8), blur, borderValue=0)[::8, ::8] > 0] < 2).all()


def test_patches_give_the_targets_of_whole_masks(real_data):
    dataset = read_data(real_data("nuclei/annotations/instances_crowded.json")).splits.popitem()[1]
    width, height = dataset.sizes[0].astype(int).tolist()
    sources = Sources(dataset, (height, width), cache=False, masks=True)
    batch = make_batch(sources.__getitem__, 1, 0, Request((0,), range(1), [0], (height, width), PLAIN))
    assert batch.masks.patches.shape == (1, batch.boxes.shape[1], 128, 128)  # never objects x image area
    rows = np.flatnonzero(dataset.objects.image == 0)[:40]
    whole = np.stack([pycocotools.mask.decode(dataset.masks[row]) for row in rows])
    np.testing.assert_array_equal(whole_masks(batch)[:40], whole)

    truth = Truth(torch.zeros(1, 41, 4), torch.zeros(1, 41))
    rois = Rois.of(
        (batch.boxes[:, :40] + torch.randn(1, 40, 4)).clamp(min=0).minimum(torch.tensor([width, height] * 2))
    )
    cut, full = (
        mask_targets(checked_masks(masks, truth, (height, width)), rois, torch.arange(40), 28)[0]
        for masks in (Masks(batch.masks.patches[:, :40], batch.masks.frames[:, :40]), Masks(torch.tensor(whole)[None]))
    )
    assert (cut != full).sum() <= 1e-3 * full.sum()


def test_stuff_maps_follow_their_images_and_keep_their_palettes_numbers(tmp_path):
    folder, classes = shapes.triangles(tmp_path, 1, "polygons"), np.full((shapes.HEIGHT, shapes.WIDTH), 255, np.uint8)
    classes[:, :24], classes[32:, 24:] = 182, 0
    (path := folder / "stuffthingmaps" / "train" / "0.png").parent.mkdir(parents=True)
    assert read_data(folder).splits["train"].stuff_maps == []  # the folder may be another data set's
    (image := Image.fromarray(classes)).putpalette(bytes(reversed(range(256))) * 3)
    image.save(path)
    cells = batch_of(folder, (80, 80), PLAIN._replace(flip=1), stuff=True).masks.semantic[0]
    expected = np.pad(classes[:, ::-1], ((0, 16), (0, 0)), constant_values=255)[::8, ::8]
    np.testing.assert_array_equal(cells, np.where(expected == 255, -1, expected.astype(int)))
    Image.fromarray(classes // 255 * 200).save(path)
    with pytest.raises(ValueError, match=r"0\.png must have one channel, of classes under 183"):
        batch_of(folder, (64, 80), stuff=True)


@given(SEEDS, st.integers(1, 40), st.integers(1, 40), st.sampled_from([0.0, 0.5, 2.0]))
def test_run_lengths_are_pycocotools(seed, width, height, bias):
    random = np.random.default_rng(seed)
    low = random.uniform(-10, 30, 2)
    mask = Mask(
        (random.random((28, 28)) + bias).astype(np.float32), (*low, *(low + random.uniform(0, 60, 2))), width, height
    )
    expected = pycocotools.mask.encode(np.asfortranarray(mask.array(), np.uint8))
    assert mask.rle() == {"size": [height, width], "counts": expected["counts"].decode()}


JSON = st.recursive(
    st.none() | st.integers(-5, 2**70) | st.floats() | st.text("0123d~é", max_size=4),
    lambda inner: st.lists(inner, max_size=8) | st.dictionaries(st.sampled_from(["size", "counts"]), inner),
)


@given(JSON)
def test_any_json_is_a_mask_or_is_refused(value):
    try:
        rle = as_rle(value, (5, 4))
    except ValueError as error:
        assert "neither polygons nor COCO's run lengths" in str(error)  # noqa: PT017
    else:
        assert pycocotools.mask.area(rle) <= 20


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ({"size": [80, 64], "counts": [5120]}, "its size is"),
        ({"counts": [9]}, "add up to 9"),
        ([[1, 2, 3, 4, 5, 6, 7]], "in pairs"),
        ([[60, 44, 16, 16]] * 2, "three points"),
    ],
)
def test_a_damaged_mask_is_named_by_check_and_by_training(tmp_path, mask, message):
    content = json.loads((path := shapes.triangles(tmp_path, 1, "polygons") / "train" / "labels.json").read_text())
    content["annotations"][1]["segmentation"] = mask
    path.write_text(json.dumps(content))
    (problem,) = engine.check(tmp_path).problems
    assert ("0.png" in problem.message, message in problem.message) == (True, True)
    with pytest.raises(ValueError, match=rf"the object at .60, 44, 16, 16. in 0\.png is unusable.*{message}"):
        engine.train(tmp_path, model="mask-rcnn", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_stuff_maps_are_no_images_and_none_may_be_missing(tmp_path):
    (maps := shapes.triangles(tmp_path, 2, "yolo") / "stuffthingmaps" / "train").mkdir(parents=True)
    Image.new("L", (shapes.WIDTH, shapes.HEIGHT)).save(maps / "0.png")
    dataset = read_data(tmp_path).splits["train"]
    assert len(dataset.image_ids) == 2
    with pytest.raises(FileNotFoundError, match=r"1 of the 2 images .* needs .*stuffthingmaps/train/1\.png"):
        Sources(dataset, (64, 64), cache=False, masks=True, stuff=True)


@pytest.mark.parametrize("mask", [[[1, 1, 4.5, 1, 1, 3]], {"size": [4, 5], "counts": [3, 9, 8]}])
def test_numbers_may_be_text(mask):
    assert as_rle(json.loads(json.dumps(mask), parse_int=str, parse_float=str), (5, 4)) == as_rle(mask, (5, 4))


@pytest.mark.parametrize("mask", [None, [], [[]], {}, "", [[60, 44, 16, 16]]])
def test_an_object_without_a_mask_teaches_neither_a_mask_nor_the_background(tmp_path, mask):
    content = json.loads((path := shapes.triangles(tmp_path, 1, "polygons") / "train" / "labels.json").read_text())
    content["annotations"][1]["segmentation"] = mask
    path.write_text(json.dumps(content))
    masks = batch_of(tmp_path, (64, 80)).masks
    assert masks.frames[0].isnan().all(1).tolist() == [False, True]
    assert (masks.semantic[0] == -1).nonzero().tolist() == [[6, 8], [6, 9], [7, 8], [7, 9]]
