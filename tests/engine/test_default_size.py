"""Small objects get a larger input of their images' shape, and ordinary data keeps the usual one."""

import json
import math

import cv2
import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdet import cli, engine
from fastdet.data.batches import Sources, make_batch
from fastdet.data.object_sizes import ObjectSizes
from fastdet.data.reading import read_data, read_split
from fastdet.engine.default_size import choose_size, part_at
from fastdet.engine.recipe import choose_recipe
from tests.data import shapes
from tests.data.coco_files import write


def objects_of(sizes, *frames):
    return ObjectSizes(np.tile(sizes, len(frames)).astype(float), np.repeat(frames, len(sizes), 0).astype(float))


@pytest.mark.parametrize(
    ("sizes", "frames", "usual", "side", "expected", "words"),
    [
        ([25, 60, 200], [(1920, 1080)], (416, 416), 416, (544, 928), "33% of the objects are under 8 px at the usual"),
        ([25, 60, 200], [(1080, 1920)], (416, 416), 416, (928, 544), "2.9 times the pixels"),
        ([25, 60, 200], [(1920, 1080), (1080, 1920)], (416, 416), 416, (832, 832), "4.0 times"),
        ([25, 60, 200], [(1920, 1080)], (640, 640), 640, (640, 640), "as usual, at which 0%"),
        ([25, 60, 200], [(1920, 1080)], (544, 928), 416, (544, 928), "as usual"),
        ([9], [(640, 480)], (416, 416), 416, (480, 640), "0% at this size"),
        ([3], [(256, 256)], (416, 416), 416, (416, 416), "little detail"),
        ([10], [(4000, 4000)], (416, 416), 416, (832, 832), "a larger --size"),
        ([10], [(4000, 4000)], (832, 832), 416, (832, 832), "a larger --size"),
        ([10], [(4000, 4000)], (1024, 1024), 1024, (1280, 1280), "a larger --size"),
    ],
)
def test_the_choice_and_its_reason(sizes, frames, usual, side, expected, words):
    chosen = choose_size(objects_of(sizes, *frames), usual, side)
    assert chosen.sides == expected
    assert words in chosen.reason


@settings(derandomize=True, deadline=None, max_examples=50)
@given(
    st.lists(st.floats(0.5, 100), min_size=1, max_size=5),
    st.lists(st.tuples(st.integers(1, 20_000), st.integers(1, 20_000)), min_size=1, max_size=3),
    st.sampled_from([416, 640, 1024]),
)
def test_a_chosen_size_is_within_the_bound_and_loses_no_more_objects(sizes, frames, side):
    objects = objects_of(sizes, *frames)
    sides = choose_size(objects, (side, side), side).sides
    assert math.prod(sides) <= min(2 * side, 1280) ** 2
    assert all(own % 32 == 0 and 32 <= own <= 8192 for own in sides)
    assert objects.share_under(8, sides) <= objects.share_under(8, (side, side))


def test_a_larger_size_takes_fewer_images_at_a_time():
    cases = ((544, 960), 16, 416), ((1280, 1280), 16, 640), ((1280, 1280), 2, 1024), ((320, 320), 16, 640)
    assert [part_at(*case) for case in cases] == [16, 4, 1, 16]


@pytest.mark.parametrize(("folder", "split"), [("bccd", "train"), ("nuclei", "train"), ("coco_photos", "val")])
def test_ordinary_data_keeps_the_usual_size(real_data, folder, split):
    objects = ObjectSizes.sampled(read_split(real_data(folder), split))
    for side in 416, 640, 1024:
        assert choose_size(objects, (side, side), side).sides == (side, side)


def test_coco_keeps_the_usual_size(real_data):
    (path,) = real_data("coco_boxes").glob("*.txt")
    boxes = np.array([box.split(",")[:4] for line in path.read_text().splitlines() for box in line.split()[1:]], float)
    objects = objects_of(np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1)), (640, 640))  # no image of COCO's is larger
    assert choose_size(objects, (416, 416), 416).sides == (416, 416)


@pytest.mark.parametrize("make", shapes.FORMATS)
def test_every_format_gives_sizes_in_pixels(tmp_path, capsys, make):
    make(tmp_path, [[(0, 0, 0, 1, 1), (1, 8, 8, 12, 17)], [(0, 8, 8, 28, 28)], []], "train")
    objects = ObjectSizes.sampled(read_data(tmp_path).splits["train"])
    assert sorted(objects.sizes) == pytest.approx([1, 6, 20])
    assert objects.frames.tolist() == [[shapes.WIDTH, shapes.HEIGHT]] * 3

    assert cli.main(["check", str(tmp_path), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["object_sizes"] == {
        "train": {"percentiles": {"10": 2, "50": 6, "90": 17.2}, "under_8_px": {"416": 0.3333, "640": 0, "1024": 0}}
    }
    cli.main(["check", str(tmp_path)])
    assert "train 2 6 17 33% 0% 0%" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("size", [(64, 160), (160, 64)])
def test_multi_scale_keeps_the_shape_and_the_boxes_with_and_without_the_cache(tmp_path, size):
    shapes.yolo(tmp_path, [[(0, 8, 16, 48, 40)]] * 2)
    given = {"size": size, "batch": 2, "multi_scale": (0.6, 1.4), "mosaic": 0, "hsv": 0, "precision": "float32"}
    recipe = choose_recipe(given, {}, images=2, val_images=1, is_fine_tuning=False, ranks=1)
    requests = [request for epoch in range(0, 300, 10) for request in recipe.requests(epoch, 2, 0, 1)]
    assert len({request.size for request in requests}) == 5
    cached, read = (Sources(read_data(tmp_path).splits["all"], size, cache=cache) for cache in (True, False))
    for request in requests:
        assert request.size[0] / request.size[1] == pytest.approx(size[0] / size[1], rel=0.02)
        batch, uncached = (make_batch(own.__getitem__, 2, 0, request) for own in (cached, read))
        assert batch.images.equal(uncached.images)
        rows, columns = (batch.images[0, 0] > 127).nonzero().T.tolist()
        painted = [min(columns), min(rows), max(columns) + 1, max(rows) + 1]
        assert batch.boxes[0, 0].tolist() == pytest.approx(painted, abs=1.5)


@pytest.fixture(scope="module")
def frames(real_data, tmp_path_factory):
    """Photos, each 320 pixels long, in frames of 1920 by 1080."""
    photos, folder = read_split(real_data("coco_photos")), tmp_path_factory.mktemp("frames")
    canvases, annotations = np.full((4, 1080, 1920, 3), 114, np.uint8), []
    for image, path in enumerate(photos.paths):
        scale, (place, frame) = 320 / photos.sizes[image].max(), divmod(image, len(canvases))
        left, top = 100 + 450 * (place % 4), 120 + 500 * (place // 4)
        pixels = cv2.resize(cv2.imread(path), None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        canvases[frame, top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
        own = (photos.objects.image == image) & ~photos.objects.is_crowd
        for box, label in zip(photos.objects.boxes[own], photos.objects.label[own].tolist(), strict=True):
            box = (box * scale + (left, top, 0, 0)).tolist()
            annotations.append({"id": len(annotations), "image_id": frame, "category_id": label, "bbox": box})
    for frame, canvas in enumerate(canvases):
        cv2.imwrite(str(folder / f"{frame}.jpg"), canvas)
    images = [{"id": frame, "file_name": f"{frame}.jpg", "width": 1920, "height": 1080} for frame in range(4)]
    categories = [{"id": label, "name": name} for label, name in enumerate(photos.class_names)]
    write(folder / "labels.json", {"images": images, "annotations": annotations, "categories": categories})
    return folder


def test_small_photos_in_large_frames_score_better_at_the_chosen_size(frames, nano):
    chosen = choose_size(ObjectSizes.sampled(read_split(frames)), (416, 416), 416)
    assert chosen.sides == (608, 1056)
    usual, larger = (engine.evaluate(frames, nano, size=size).metrics["AP"] for size in (416, chosen.sides))
    assert larger > usual + 0.1  # 0.156 against 0.008


def test_a_run_takes_the_chosen_size_through_to_its_weights(frames, nano_weights, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("fastdet.engine.plots.plot_history", lambda _, path: path.touch())  # it is slow
    options = {"weights": nano_weights, "epochs": 1, "batch": 1, "freeze": 5, "lr": 1e-6, "device": "cpu"}
    run = engine.train(frames, out=tmp_path / "run", **options)
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["size"] == [608, 1056]
    assert "Size: 608 high, 1056 wide, since" in capsys.readouterr().err
    assert run.history[-1]["AP"] > 0.02
    assert engine.evaluate(frames, run.last).metrics["AP"] == pytest.approx(run.history[-1]["AP"], abs=1e-3)

    run = engine.train(frames, out=tmp_path / "given", size=64, **options)
    assert engine.load(run.last).description.preprocessing.size == (64, 64)
