import json
import random

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdet import engine, models
from fastdet.data.masks import as_rle
from fastdet.data.reading import read_for_training, read_split
from tests.data import shapes
from tests.data.coco_files import labels, write
from tests.inputs import SEEDS
from tests.peers.coco_metrics import pycocotools_metrics


def assert_equals_pycocotools(evaluation, annotations, results):
    ours = [-1 if value is None else value for value in evaluation.metrics.values()]
    assert ours == pytest.approx(pycocotools_metrics(annotations, results).stats.tolist(), abs=1e-12)


def test_nano_scores_as_in_yoloxs_own_code_and_its_results_file_alike(tmp_path, real_data, nano_weights):
    evaluation = engine.evaluate(real_data("coco_photos"), nano_weights, out=tmp_path)
    assert (evaluation.metrics["AP"], evaluation.metrics["AP50"]) == pytest.approx((0.292, 0.424), abs=0.002)
    assert_equals_pycocotools(
        evaluation, real_data("coco_photos/annotations/instances_val.json"), tmp_path / "results.json"
    )
    assert json.loads((tmp_path / "metrics.json").read_text()) == evaluation.as_json()
    assert all(cv2.imread(str(tmp_path / name)).std() > 10 for name in ("precision_recall.png", "confusion.png"))


def test_the_coco_apis_own_example(real_data):
    files = [real_data(f"coco_eval/instances_val2014_{name}.json") for name in ("100", "fakebbox100_results")]
    assert_equals_pycocotools(engine.evaluate(files[0], results=files[1]), *files)
    precision = pycocotools_metrics(*files, limit=12).eval["precision"][..., 0, 2]
    limited = engine.evaluate(files[0], results=files[1], max_detections=12)
    assert (limited.metrics["AP"], "AR12" in limited.metrics) == (pytest.approx(precision[precision > -1].mean()), True)


@settings(max_examples=25)
@given(SEEDS, st.sampled_from([1, 8, 150]))
def test_crowds_ties_and_sizes_score_as_in_pycocotools(tmp_path, seed, count):
    pick = random.Random(seed).choice

    def item():
        box = [pick([0, 8]), pick([0, 8]), pick([32, 40, 96]), pick([32, 96])]
        return {"image_id": pick([1, 2]), "category_id": pick([3, 3, 7]), "bbox": box}

    truth = [
        item() | {"id": id_ + 1, "iscrowd": pick([0, 0, 0, 1]), "area": pick([500, 1024, 9216, 10000])}
        for id_ in range(6)
    ]
    files = (
        write(tmp_path / "a.json", labels(annotations=truth)),
        write(tmp_path / "b.json", [item() | {"score": pick([0.3, 0.6, 0.9])} for _ in range(count)]),
    )
    assert_equals_pycocotools(engine.evaluate(files[0], results=files[1]), *files)


def score(tmp_path, detections, content=None, **options):
    return engine.evaluate(
        write(tmp_path / "a.json", content or labels()), results=write(tmp_path / "b.json", detections), **options
    )


def test_an_annotation_id_of_0_and_no_info(tmp_path):
    assert score(tmp_path, [item | {"score": 1} for item in labels()["annotations"]]).metrics["AP"] == pytest.approx(1)


@pytest.mark.parametrize(("annotations", "ap"), [(labels()["annotations"], 0), ([], None)])
def test_no_detections(tmp_path, annotations, ap):
    evaluation = score(tmp_path, [], labels(annotations=annotations), out=tmp_path / "out")
    assert (evaluation.metrics["AP"], evaluation.metrics["APl"], evaluation.best_threshold) == (ap, None, None)


def test_the_best_threshold_and_the_confusion_there(tmp_path):
    dog, cat = labels()["annotations"]
    detections = [
        dog | {"score": 0.9},
        cat | {"score": 0.8, "category_id": 7},
        dog | {"score": 0.2},
        cat | {"score": 0.2},
    ]
    content = labels(categories=[{"id": 7, "name": r"$\bad{$"}, {"id": 3, "name": "cat"}])
    evaluation = score(tmp_path, [*detections, dog | {"score": 0.2}], content, out=tmp_path / "out")
    assert evaluation.best_threshold == pytest.approx((0.9, 2 / 3, 1, 0.5))
    assert evaluation.confusion().tolist() == [[0, 0, 1], [0, 1, 0], [0, 0, 0]]


def test_results_for_other_data_are_pointed_out(tmp_path, caplog):
    dog = labels()["annotations"][0] | {"score": 1}
    with pytest.raises(ValueError, match="its image_id 5 is not among the images"):
        score(tmp_path, [dog | {"image_id": 5}])
    score(tmp_path, [dog | {"category_id": 0}])
    assert "has no such category, such as 0" in caplog.text


def test_classes_go_by_name_and_boxes_follow_the_declared_size(tmp_path, real_data, nano, caplog):
    path = real_data("coco_photos/images/000000397133.jpg")
    box = engine.predict(path, nano, classes=["person"])[0].boxes[0].mul(2).tolist()
    content = {
        "images": [{"id": "a", "file_name": str(path), "width": 1280, "height": 854}],
        "categories": [{"id": 0, "name": "person"}, {"id": 1, "name": "yeti"}, {"id": 2, "name": "Person"}],
        "annotations": [
            {"image_id": "a", "category_id": id_, "bbox": [*box[:2], box[2] - box[0], box[3] - box[1]]}
            for id_ in (1, 2)
        ],
    }
    evaluation = engine.evaluate(write(tmp_path / "a.json", content), nano)
    assert [own.ap for own in evaluation.classes] == [None, 0, pytest.approx(1)]
    assert "no class named yeti" in caplog.text
    assert "not of the size that their labels declare" in caplog.text
    content["categories"] = [{"id": id_, "name": str((id_ - 2) % 80)} for id_ in range(80)]  # digits, out of order
    assert engine.evaluate(write(tmp_path / "a.json", content), nano, names=list(map(str, range(80)))).classes[
        2
    ].ap == pytest.approx(1)
    with pytest.raises(ValueError, match="are none of those in"):
        engine.evaluate(real_data("nuclei"), nano)


def test_the_coco_apis_own_masks(real_data):
    files = [real_data(f"coco_eval/instances_val2014_{name}.json") for name in ("100", "fakesegm100_results")]
    metrics = engine.evaluate(files[0], results=files[1]).metrics
    assert metrics["mask_AP"] == pytest.approx(0.320, abs=5e-4)
    expected = pycocotools_metrics(*files, kind="segm").stats.tolist()
    assert [value for name, value in metrics.items() if "mask" in name] == pytest.approx(expected, abs=1e-12)


def test_a_detection_with_a_box_and_a_mask_has_its_masks_size(tmp_path):
    """pycocotools' `loadRes` takes the box's, so MMDetection removes the boxes first."""

    def item(polygon, box, score):
        mask = as_rle([polygon], (64, 48))
        return {"image_id": 1, "category_id": 7, "bbox": box, "segmentation": mask, "score": score}

    hit = item([0, 0, 9, 0, 9, 9, 0, 9], [0, 0, 9, 9], 0.5)
    sliver = item([20, 0, 24, 0, 64, 48, 60, 48], [20, 0, 44, 48], 0.9)  # a small mask in a medium box
    content = labels(annotations=[hit | {"id": 1, "area": 81, "iscrowd": 0}])
    ours = {name: value for name, value in score(tmp_path, [hit, sliver], content).metrics.items() if "mask" in name}
    masks = write(tmp_path / "c.json", [{key: own[key] for key in own.keys() - {"bbox"}} for own in (hit, sliver)])
    by_mask, by_box = (
        pycocotools_metrics(tmp_path / "a.json", file, kind="segm").stats for file in (masks, tmp_path / "b.json")
    )
    assert [-1 if value is None else value for value in ours.values()] == pytest.approx(by_mask.tolist())
    assert (ours["mask_APs"], by_box[3]) == pytest.approx((0.5, 1))
    assert np.delete(by_box, [3, 4, 5]) == pytest.approx(np.delete(by_mask, [3, 4, 5]))


@pytest.mark.parametrize("declares_sizes", [True, False])
def test_an_object_without_a_mask_is_neither_hit_nor_missed(tmp_path, caplog, declares_sizes):
    content = json.loads((shapes.triangles(tmp_path, 3, "compressed runs") / "train" / "labels.json").read_text())
    found = [item | {"score": 0.5} for item in content["annotations"]]
    content["annotations"][0]["segmentation"] = []
    content["images"] = [image | {"width": image["width"] * declares_sizes} for image in content["images"]]
    assert score(tmp_path, found, content).metrics["mask_AP"] == pytest.approx(1)
    assert "1 objects" in caplog.text
    assert score(tmp_path, found[:4], content).metrics["mask_AP"] < 0.5
    metrics = score(tmp_path, [item | {"segmentation": []} for item in found[:4]] + found[4:], content).metrics
    assert metrics["mask_AP"] < 0.5 < 0.99 < metrics["AP"]


def test_masks_that_the_labels_cannot_score_are_passed_over(tmp_path):
    content = labels()
    found = [item | {"score": 0.5, "segmentation": {"size": [3, 3], "counts": [9]}} for item in content["annotations"]]
    metrics = score(tmp_path, found, content).metrics
    assert (metrics["AP"], "mask_AP" in metrics) == (pytest.approx(1), False)


@pytest.mark.parametrize("make", shapes.FORMATS)
@pytest.mark.parametrize("split", ["", "train"])
def test_without_a_validation_split_val_is_what_training_holds_out(tmp_path, caplog, make, split):
    make(tmp_path, list(map(shapes.rows_of, range(10))), split)
    held_out = read_for_training(tmp_path)[1].file_names
    assert read_split(tmp_path, "val").file_names == held_out
    caplog.clear()
    detector = models.build("yolox-nano", class_names=shapes.NAMES)
    assert engine.evaluate(tmp_path, detector, size=32).images == 10
    assert "all of it is scored" in caplog.text
