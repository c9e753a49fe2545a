import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fastdet.data.coco_results import read_results
from fastdet.data.reading import read_split
from tests.data.coco_files import labels, write

OFFICIAL = [
    f"annotations/{kind}_{split}2017.json"
    for kind in ("instances", "captions", "person_keypoints")
    for split in ("val", "train")
]


@pytest.mark.parametrize(
    ("files", "split", "images"),
    [
        (["labels.json"], None, ""),
        (["result.JSON", "train.json"], "result", "images"),
        (OFFICIAL, None, "val2017"),
        (OFFICIAL[1:], "train", "images/train2017"),
        (["annotations/instances_val.json", "annotations/instances_trainval.json"], None, "images"),
        (["valid/_annotations.coco.json", "train/_annotations.coco.json"], "VAL", "valid"),
        (["annotations/instances_crowded.json", "annotations/instances_val.json"], "crowded", "images"),
    ],
)
def test_the_first_file_and_its_images_are_found(tmp_path, files, split, images):
    for name in files:
        write(tmp_path / name, labels())
    write(tmp_path / "val_results.json", [])
    for name in "1.png", "2.png":
        write(tmp_path / images / name, "")
    for data in tmp_path, tmp_path / files[0]:
        dataset = read_split(data, split if data.is_dir() else None)
        assert (dataset.source, dataset.image_paths()) == (
            tmp_path / files[0],
            [str(tmp_path / images / f"{i}.png") for i in (1, 2)],
        )


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["day.json", "night.json"], "has no split 'val'; give --split, one of day, night"),
        (
            ["instances_val2014.json", "instances_val2017.json"],
            "several annotation files for the split 'val', .*instances_val2014.json, .*instances_val2017.json",
        ),
        ([], "has no labels in COCO"),
    ],
)
def test_another_split_is_never_guessed(tmp_path, files, message):
    for name in files:
        write(tmp_path / name, labels())
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        read_split(tmp_path)


def test_a_shared_name_does_not_find_an_image(tmp_path):
    write(tmp_path / "0.png", "")
    images = [{"id": id_, "file_name": f"camera{id_}/0.png"} for id_ in (1, 2)]
    with pytest.raises(FileNotFoundError, match="2 of the 2 images"):
        read_split(write(tmp_path / "a.json", labels(images=images))).image_paths()


def test_real_exports(real_data):
    assert len(read_split(real_data("exports/roboflow_coco")).image_paths()) == 2
    with pytest.raises(FileNotFoundError, match=r"images of .*result.json are missing, such as"):
        read_split(real_data("exports/label_studio_coco")).image_paths()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("as_text", [(), ("id",), ("image_id", "category_id"), ("bbox",)])
def test_ids_and_numbers_may_be_text(tmp_path, encoding, as_text):
    content = labels()
    for record in (record for records in content.values() for record in records):
        for key in record.keys() & set(as_text):
            record[key] = list(map(str, record[key])) if key == "bbox" else str(record[key])
    dataset = read_split(write(tmp_path / "a.json", content, encoding))
    objects = dataset.objects
    assert [dataset.class_names[label] for label in objects.label] == ["dog", "cat"]
    assert [dataset.file_names[image] for image in objects.image] == ["1.png", "2.png"]
    assert (objects.boxes[0].tolist(), objects.area.tolist(), objects.is_crowd.any()) == (
        [1, 2, 30, 40],
        [1200, 100],
        False,
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"category_id": 4}, "its category_id 4 is not among the categories"),
        ({"image_id": 9}, "its image_id 9 is not among the images"),
        ({"bbox": [1, 2, 3]}, "not enough values"),
        ({"bbox": [1, 2, 3, float("nan")]}, "it has a number that is not finite"),
    ],
)
def test_a_bad_annotation_is_named(tmp_path, change, message):
    content = labels()
    content["annotations"][1] |= change
    with pytest.raises(ValueError, match=f"a.json: the annotation with id 1 is unusable: {message}"):
        read_split(write(tmp_path / "a.json", content))


@pytest.mark.parametrize("other", ["é", float("nan")])  # the fast parser leaves NaN to the standard one
def test_masks_are_kept_as_written_and_shown_in_errors(tmp_path, other):
    masks = [[[1, 2, 30.5, 2, 9, 40]], {"size": [48, 64], "counts": "a\\1"}, [], None, [[0, 0, 4, 0, 4, 4]]]
    content = labels(info=other)
    content["annotations"] = [
        content["annotations"][index // 4] | {"segmentation": mask} for index, mask in enumerate(masks)
    ]
    dataset = read_split(write(tmp_path / "a.json", content))
    assert (dataset.masks, dataset.subset(np.array([1])).masks) == ([*masks[:2], None, None, masks[4]], masks[4:])
    content["annotations"][0]["area"] = "large"
    with pytest.raises(ValueError, match=r'unusable: .* "segmentation": \[\[1, 2, 30.5'):
        read_split(write(tmp_path / "a.json", content))


@pytest.mark.parametrize("mask", [b"[[1, 2,]]", b'"\xff"', b"[" * 100_000], ids=["comma", "byte", "depth"])
def test_a_mask_that_is_not_json_is_refused_though_masks_are_parsed_later(tmp_path, mask):
    (path := tmp_path / "a.json").write_bytes(
        json.dumps(labels()).encode().replace(b'"bbox"', b'"segmentation": ' + mask + b', "bbox"')
    )
    with pytest.raises(ValueError, match=r"a\.json: it is not valid JSON"):
        read_split(path)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("1²a", max_size=4),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.sampled_from(["id", "bbox"]), inner),
    max_leaves=6,
)


@given(st.data())
def test_any_value_anywhere_is_read_or_refused_with_the_files_name(tmp_path, data):
    content = labels(results=[{"image_id": 1, "category_id": 3, "bbox": [0, 0, 1, 1], "score": 0.5}])
    holder, key = content, data.draw(st.sampled_from(list(content)))
    while isinstance(holder[key], dict | list) and data.draw(st.integers(0, 4)):
        holder = holder[key]
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
    holder[key] = data.draw(JSON)
    try:
        dataset = read_split(write(tmp_path / "a.json", content))
        outcome = all(
            np.isfinite(part.boxes).all()
            for part in (dataset.objects, read_results(write(tmp_path / "b.json", content["results"]), dataset))
        )
    except ValueError as error:
        outcome = str(error).startswith(str(tmp_path))
    assert outcome, json.dumps(content)


@pytest.mark.parametrize("declared", [(64, 32), (32, 64)])
def test_a_turned_jpeg_is_read_as_its_labels_saw_it(tmp_path, declared):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (64, 32)).save(tmp_path / "a.jpg", exif=exif)
    images = [{"id": 1, "file_name": "C:\\Users\\me\\a.jpg", "width": declared[0], "height": declared[1]}]
    dataset = read_split(write(tmp_path / "a.json", labels(images=images, annotations=[])))
    assert dataset.read_image(0, dataset.image_paths()[0]).shape[1::-1] == declared


def test_much_else_may_come_before_the_lists(tmp_path):
    assert read_split(write(tmp_path / "a.json", {"notes": "x" * 100_000} | labels())).class_names == ["cat", "dog"]
