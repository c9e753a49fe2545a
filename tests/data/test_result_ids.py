import json
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdet.data.coco_results import read_results
from fastdet.data.reading import read_split
from fastdet.data.result_ids import COCO_IDS
from tests.data.coco_files import write
from tests.inputs import SEEDS

NUMBERINGS = {"from 0": list(range(80)), "from 1": list(range(1, 81)), "COCO": COCO_IDS}


def box(place):
    return [20 * place, 0, 10, 10]


def dataset_of(folder, class_ids, labels, files=None):
    """An object in each image, each in a place of its own. `files` gives the images' ids and names."""
    files = files or {image: f"{image}.png" for image in range(len(labels))}
    content = {
        "images": [{"id": id_, "file_name": name, "width": 9000, "height": 10} for id_, name in files.items()],
        "categories": [{"id": id_, "name": f"class {id_}"} for id_ in class_ids],
        "annotations": [
            {"image_id": id_, "category_id": class_ids[label], "bbox": box(place)}
            for place, (id_, label) in enumerate(zip(files, labels, strict=True))
        ],
    }
    return read_split(write(folder / "val.json", content), None)


def read(folder, dataset, changes):
    found = [{"image_id": n, "category_id": 0, "bbox": box(n), "score": 0.9} | own for n, own in enumerate(changes)]
    found = [{key: value for key, value in item.items() if value is not None} for item in found]
    return read_results(write(folder / "found.json", found), dataset)


def categories(*ids):
    return [{"category_id": id_} for id_ in ids]


def test_cocos_ids(real_data):
    content = json.loads(Path(real_data("coco_eval/instances_val2014_100.json")).read_bytes())
    assert [category["id"] for category in content["categories"]] == COCO_IDS


@settings(max_examples=30)
@given(SEEDS, st.sampled_from(list(NUMBERINGS)), st.sampled_from(list(NUMBERINGS)))
def test_any_usual_numbering_of_a_fallible_detector_is_found(tmp_path, caplog, seed, ours, theirs):
    random = np.random.default_rng(seed)
    labels = np.where(random.random(200) < 0.5, 0, random.integers(80, size=200))  # half are people
    predicted = np.where(random.random(200) < 0.8, labels, random.integers(80, size=200))
    dataset = dataset_of(tmp_path, NUMBERINGS[ours], labels)
    caplog.clear()
    found = read(tmp_path, dataset, categories(*(NUMBERINGS[theirs][label] for label in predicted)))
    assert found.label.tolist() == predicted.tolist()
    assert len(caplog.records) == (ours != theirs)


@pytest.mark.parametrize(
    ("class_ids", "labels", "written", "expected", "said"),
    [
        ([0, 1, 2], [0, 1], [1, 2], [0, 1], "counted from 1"),
        ([0, 1, 2], [0, 1], ["1", 2.0], [0, 1], "counted from 1"),
        ([0], [0], [1], [0], "counted from 1"),
        ([0, 1, 2], [1, 2], [0, 1], [1, 2], "ids less 1"),  # Roboflow's category 0 is no class
        ([2, 5], [0, 1], [3, 6], [0, 1], "ids plus 1"),
        ([0, 1, 2], [0], [1], [1], "only 0 with the right class"),  # one mistake proves nothing
        ([0, 1, 2], [0, 1, 2], [1, 2, 0], [1, 2, 0], "only 0 with the right class"),  # from 1, there is no 0
        ([0, 1, 2], [0, 1, 1], [1, 2, 1], [1, 2, 1], ""),
    ],
)
def test_few_objects(tmp_path, caplog, class_ids, labels, written, expected, said):
    assert read(tmp_path, dataset_of(tmp_path, class_ids, labels), categories(*written)).label.tolist() == expected
    assert said in caplog.text
    assert len(caplog.records) == bool(said)


def test_numberings_that_fit_equally_are_refused(tmp_path):
    dataset = dataset_of(tmp_path, NUMBERINGS["from 0"], [0, 1, 12])
    with pytest.raises(ValueError, match="both counted from 1 and COCO's ids"):
        read(tmp_path, dataset, [*categories(1, 2), {"category_id": 13, "bbox": box(9)}])


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("image_id", [139, 2]),
        ("image_id", ["000000000139", "2"]),
        ("image_id", ["000000000139.jpg", "2.jpg"]),
        ("file_name", ["000000000139.jpg", r"C:\data\2.jpg"]),
    ],
)
@pytest.mark.parametrize("ids", [(7, 8), (2, 139)], ids=["other ids", "each other's ids"])
def test_images_named_by_their_files(tmp_path, caplog, key, values, ids):
    dataset = dataset_of(tmp_path, [0], [0, 0], dict(zip(ids, ["val/000000000139.jpg", "val/2.jpg"], strict=True)))
    found = read(tmp_path, dataset, [{"image_id": None, key: value} for value in values])
    assert [Path(dataset.file_names[image]).name for image in found.image] == ["000000000139.jpg", "2.jpg"]
    assert [f"their {key} names" in message for message in caplog.messages] == [True]


def test_ids_that_fit_stand_in_silence(tmp_path, caplog):
    dataset = dataset_of(tmp_path, [0], [0, 0], {0: "1.png", 1: "0.png"})
    for changes in [{}, {}], [{"file_name": "1.png"}, {"file_name": "0.png"}]:
        assert [dataset.image_ids[image] for image in read(tmp_path, dataset, changes).image] == [0, 1]
    assert not caplog.text


def test_a_name_that_two_images_share_is_refused(tmp_path):
    dataset = dataset_of(tmp_path, [0], [0] * 3, {0: "a.png", 1: "day/b.png", 2: "night/b.png"})
    with pytest.raises(ValueError, match=r"image_id 'b' .* several have that name"):
        read(tmp_path, dataset, [{"image_id": "a"}, {"image_id": "b"}])


def test_boxes_that_miss_everything_are_pointed_out(tmp_path, caplog):
    read(tmp_path, dataset_of(tmp_path, [0], [0]), [{"bbox": [0, 0, 0.1, 1]}])
    assert "[x, y, width, height] in pixels" in caplog.text


@pytest.mark.parametrize("key", ["image_id", "category_id", "bbox", "score", "segmentation"])
def test_nesting_of_any_depth_is_refused(tmp_path, key):
    dataset, limit = dataset_of(tmp_path, [0], [0]), sys.getrecursionlimit()
    item = json.dumps([{"image_id": 0, "category_id": 0, "score": 1, key: "deep"}])
    for depth in (*range(limit - 100, limit), 100_000):  # near the limit it can be parsed, but not printed
        (tmp_path / "found.json").write_text(item.replace('"deep"', "[" * depth + "]" * depth))
        with pytest.raises(ValueError, match=r"found\.json"):
            read_results(tmp_path / "found.json", dataset)
