"""Data sets as tools export them and people arrange them: each is read rightly, or the cause is named."""

import base64
import json
import re
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest

from fastdet import engine
from fastdet.data import frames
from fastdet.data.batches import Sources
from fastdet.data.reading import read_data
from tests.data.folders import (
    BOX,
    CAT,
    IMAGE,
    ROW,
    build,
    coco_json,
    cvat_image,
    cvat_xml,
    each,
    labelme_json,
    labelme_shape,
    objects_of,
    picture,
    under,
    voc_xml,
    yolo_files,
)

NAMES = {"classes.txt": "cat\n"}
TWO_SPLITS = yolo_files("ab", "train") | yolo_files("c", "val")
DESCRIPTION = "train: images/train\nval: images/val\nnames: [cat]\n"
VOC = {"Annotations/*.xml": voc_xml("*.jpg"), "JPEGImages/*.jpg": IMAGE}
SQUARE = [10, 20, 50, 20, 50, 60, 10, 60]
AB_C = {"train": "a b", "val": "c"}


def lists(**splits):
    return {f"ImageSets/Main/{name}.txt": "\n".join(entries) for name, entries in splits.items()}


def images(folder, stems, suffix=".png"):
    return under(folder, each(stems, {f"*{suffix}": IMAGE}))


def cases(table):
    return pytest.mark.parametrize("case", table.values(), ids=table)


def said(report):
    """All that a report says beside its counts."""
    content = report.as_json()
    return json.dumps([content["problems"], content["left_out"]], ensure_ascii=False)


def only_objects(path, format=None):
    data = read_data(path, format)
    assert not [problem for problem in data.account.problems if problem.is_error]
    ((objects,),) = (objects_of(dataset).values() for dataset in data.splits.values())
    return objects


def refusal(path, format=None):
    with pytest.raises(ValueError) as error:  # noqa: PT011
        read_data(path, format).for_training()
    return str(error.value)


# The format, the files, and the stems of each split's images. Every image holds one cat.
LAYOUTS = {
    "ultralytics' coco, with json for val alone": (
        "yolo",
        yolo_files("ab", "train2017")
        | yolo_files("cde", "val2017")
        | {"annotations/instances_val2017.json": coco_json(["c.png", "d.png", "e.png"])}
        | {"train2017.txt": "./images/train2017/a.png\n./images/train2017/b.png\n"}
        | {"val2017.txt": "".join(f"./images/val2017/{stem}.png\n" for stem in "cde")}
        | NAMES,
        {"train": "a b", "val": "c d e"},
    ),
    "images five folders down": (
        "yolo",
        yolo_files(["a", "1/2/3/4/b"], "train") | yolo_files(["1/2/3/4/c"], "val") | {"d.yaml": DESCRIPTION},
        AB_C,
    ),
    "a folder of images called runs": (
        "yolo",
        yolo_files(["runs/a", "walks/b"]) | {"data.yaml": "train: images\nnames: [cat]"},
        {"train": "a b"},
    ),
    "cvat's ultralytics export, with a subset of its own": (
        "yolo",
        yolo_files("a", "train")
        | yolo_files("b", "night")
        | {"train.txt": "data/images/train/a.png", "night.txt": "data/images/night/b.png"}
        | {"data.yaml": "train: train.txt\nnight: night.txt\nnames:\n  0: cat\npath: .\n"},
        {"train": "a", "night": "b"},
    ),
    "cvat's ultralytics export, with capitals": (
        "yolo",
        yolo_files("ab", "Train")
        | yolo_files("c", "Validation")
        | {"Train.txt": "data/images/Train/a.png\ndata/images/Train/b.png"}
        | {"Validation.txt": "data/images/Validation/c.png"}
        | {"data.yaml": "Train: Train.txt\nValidation: Validation.txt\nnames:\n  0: cat\npath: .\n"},
        AB_C,
    ),
    "cvat's darknet export": (
        "yolo",
        each(["obj_train_data/a", "obj_train_data/b", "obj_valid_data/c"], {"*.png": IMAGE, "*.txt": ROW})
        | {"train.txt": "data/obj_train_data/a.png\ndata/obj_train_data/b.png"}
        | {"valid.txt": "data/obj_valid_data/c.png", "obj.names": "cat\n"}
        | {"obj.data": "classes = 1\ntrain = data/train.txt\nvalid = data/valid.txt\nnames = data/obj.names\n"},
        AB_C,
    ),
    "a description that lists images": (
        "yolo",
        yolo_files("a", "train") | {"data.yaml": "path: .\ntrain:\n  - images/train/a.png\nnames: [cat]"},
        {"train": "a"},
    ),
    "a description that joins folders": (
        "yolo",
        yolo_files("a", "train2007")
        | yolo_files("b", "val2007")
        | yolo_files("c", "test2007")
        | {"VOC.yaml": "train: [images/train2007, images/val2007]\nval: [images/test2007]\ntest:\nnames: [cat]"},
        AB_C,
    ),
    "a description from another machine": (
        "yolo",
        TWO_SPLITS | {"data.yaml": f"path: /content/drive/pets\n{DESCRIPTION}download: https://example.com/a.zip"},
        AB_C,
    ),
    "a path under ultralytics' datasets folder": (
        "yolo",
        under("datasets/pets", TWO_SPLITS) | {"pets.yaml": f"path: pets\n{DESCRIPTION}"},
        AB_C,
    ),
    "images with annotations in text": (
        "yolo",
        {"Images/a.png": IMAGE, "Annotations/a.txt": ROW, "obj.names": "cat"},
        {"all": "a"},
    ),
    "darknet's jpegimages with labels": (
        "yolo",
        each("ab", {"JPEGImages/*.jpg": IMAGE, "labels/*.txt": ROW}) | {"pets.names": "cat"},
        {"all": "a b"},
    ),
    "a side file of gdal": ("yolo", yolo_files("a") | NAMES | {"images/a.png.aux.xml": "<PAMDataset/>"}, {"all": "a"}),
    "a class folder called test_tube": (
        "yolo",
        yolo_files(["test_tube/a", "beaker/b", "train_station/c"]) | NAMES,
        {"all": "a b c"},
    ),
    "a class folder called test_tube in a split": (
        "yolo",
        yolo_files(["test_tube/a", "beaker/b"], "train") | yolo_files(["test_tube/c"], "val") | NAMES,
        AB_C,
    ),
    "a folder beside the usual splits": ("yolo", TWO_SPLITS | yolo_files("d", "night") | NAMES, AB_C | {"night": "d"}),
    "a class called train, and a list of that name": (
        "yolo",
        yolo_files("abc")
        | {"classes.txt": "cat\ntrain", "train.txt": "images/a.png\nimages/b.png", "val.txt": "images/c.png"},
        AB_C,
    ),
    "a class called train, and a split's folder of that name": (
        "yolo",
        yolo_files("a", "train") | yolo_files("b", "night") | {"classes.txt": "cat\ntrain"},
        {"train": "a", "night": "b"},
    ),
    "a class called train, among other classes' folders": (
        "yolo",
        yolo_files(["train/a", "cat/b"]) | {"classes.txt": "cat\ntrain"},
        {"all": "a b"},
    ),
    "a list with a title": (
        "yolo",
        yolo_files("abc") | NAMES | {"train.txt": "path\nimages/a.png\nimages/b.png", "val.txt": "images/c.png"},
        AB_C,
    ),
    "a description that names its licence": (
        "yolo",
        TWO_SPLITS | {"data.yaml": f"{DESCRIPTION}license: LICENSE.txt", "LICENSE.txt": "Free for all.\nAsk first.\n"},
        AB_C,
    ),
    "previews among yolo's images": ("yolo", yolo_files("ab") | images("images/drawn", "ab") | NAMES, {"all": "a b"}),
    "a description of the splits alone": (
        "yolo",
        yolo_files("ab", "day") | yolo_files("c", "night") | NAMES | {"d.yaml": "train: images/day\nval: images/night"},
        AB_C,
    ),
    "a trainer's settings": ("yolo", TWO_SPLITS | NAMES | {"config.yaml": "train: true\nval: true"}, AB_C),
    "yolo with voc's lists": ("yolo", yolo_files("abc") | NAMES | lists(train="ab", val="c"), AB_C),
    "yolo with lists of bare names": ("yolo", yolo_files("abc") | NAMES | {"train.txt": "a\nb", "val.txt": "c"}, AB_C),
    "lists of images that lie elsewhere": (
        "yolo",
        under("../store", yolo_files("abc"))
        | {"train.txt": "../store/images/a.png\n../store/images/b.png", "val.txt": "../store/images/c.png"}
        | NAMES,
        AB_C,
    ),
    "an older list beside the one in use": (
        "voc",
        each("abcd", VOC) | lists(train="ab", val="c", train_old="d", README=["Made in May."]),
        AB_C | {"train_old": "d"},
    ),
    "visdrone as ultralytics converts it": (
        "yolo",
        under("VisDrone2019-DET-train", yolo_files("ab") | each("ab", {"annotations/*.txt": "10,20,40,40,1,4,0,0"}))
        | under("VisDrone2019-DET-val", yolo_files("c") | {"annotations/c.txt": "10,20,40,40,1,4,0,0"})
        | NAMES,
        AB_C,
    ),
    "yolo beside a trainer's own descriptions": (
        "yolo",
        TWO_SPLITS | NAMES | {"yolov5/data/coco.yaml": "train: train2017.txt\nnames: [person]"},
        AB_C,
    ),
    "roboflow's yolo": (
        "yolo",
        under("train", yolo_files(["a_jpg.rf.01", "b_jpg.rf.02"]))
        | under("valid", yolo_files(["c_jpg.rf.03"]))
        | {"README.roboflow.txt": "pets - v1\n==========\n", "README.dataset.txt": "# pets\n"}
        | {
            "data.yaml": "train: ../train/images\nval: ../valid/images\nnc: 1\nnames: ['cat']\n"
            "roboflow:\n  workspace: home\n  version: 1\n"
        },
        {"train": "a_jpg.rf.01 b_jpg.rf.02", "val": "c_jpg.rf.03"},
    ),
    "roboflow's darknet": (
        "yolo",
        each(["train/a", "train/b", "valid/c"], {"*.jpg": IMAGE, "*.txt": ROW})
        | each(["train", "valid"], {"*/_darknet.labels": "cat"}),
        AB_C,
    ),
    "label studio's yolo": (
        "yolo",
        yolo_files("ab") | NAMES | {"notes.json": {"categories": [{"id": 0, "name": "cat"}], "info": {"year": 2024}}},
        {"all": "a b"},
    ),
    "labelimg's yolo": ("yolo", each("ab", {"*.jpg": IMAGE, "*.txt": ROW}) | NAMES, {"all": "a b"}),
    "fiftyone's yolov4": (
        "yolo",
        each("ab", {"data/*.jpg": IMAGE, "data/*.txt": ROW})
        | {"obj.names": "cat", "images.txt": "data/a.jpg\ndata/b.jpg"},
        {"all": "a b"},
    ),
    "yolo beside what ultralytics' training left": (
        "yolo",
        TWO_SPLITS
        | {"data.yaml": DESCRIPTION, "labels/train.cache": b"\x93NUMPY"}
        | under("runs/detect/train", {"args.yaml": "task: detect\nval: true\n", "train_batch0.jpg": IMAGE})
        | under("runs/detect/predict", {"c.jpg": IMAGE, "labels/c.txt": "0 .5 .5 .1 .1 .9"}),
        AB_C,
    ),
    "yolo unzipped from a mac": (
        "yolo",
        under("pets", TWO_SPLITS | NAMES | {"images/train/._a.png": b"\0\5\26\7", ".DS_Store": b"\0"})
        | each(["images/train/._a.png", "labels/train/._a.txt"], {"__MACOSX/pets/*": b"\0\5\26\7"}),
        AB_C,
    ),
    "the folder above vocdevkit": (
        "voc",
        under(
            "VOCdevkit/VOC2007",
            each("abcd", VOC)
            | lists(train="ab", val="c", trainval="abc", test="d")
            | lists(train_train=["a -1", "b  1"], train_val=["c -1"], train_test=["d  1"])
            | {"ImageSets/Segmentation/train.txt": "c", "ImageSets/Layout/val.txt": "a  1"}
            | {"SegmentationClass/c.png": IMAGE, "SegmentationObject/c.png": IMAGE},
        ),
        AB_C | {"test": "d"},
    ),
    "vott's voc": (
        "voc",
        each("abc", VOC)
        | lists(cat_train=["a.jpg 1", "b.jpg -1"], cat_val=["c.jpg 1"])
        | {"pascal_label_map.pbtxt": "item {\n id: 1\n name: 'cat'\n}"},
        AB_C,
    ),
    "cvat's voc": (
        "voc",
        each(["a", "day/b"], VOC)
        | lists(default=["a", "day/b"])
        | {"labelmap.txt": "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncat:250,50,83::\n"},
        {"all": "a b"},
    ),
    "cvat's voc, with a subset of its own": (
        "voc",
        each("abc", VOC) | lists(Train="ab", night="c"),
        {"train": "a b", "night": "c"},
    ),
    "a voc image with segmentation in its name": (
        "voc",
        each(["a", "road_segmentation_01"], VOC),
        {"all": "a road_segmentation_01"},
    ),
    "voc in a chinese encoding": (
        "voc",
        {"a.png": IMAGE, "a.xml": f'<?xml version="1.0" encoding="GB2312"?>{voc_xml("图片.png")}'.encode("gb2312")},
        {"all": "a"},
    ),
    "voc in utf-16": ("voc", {"a.png": IMAGE, "a.xml": voc_xml("a.png").encode("utf-16")}, {"all": "a"}),
    "fiftyone's voc": ("voc", each("ab", {"data/*.jpg": IMAGE, "labels/*.xml": voc_xml("*.jpg")}), {"all": "a b"}),
    "voc whose files were renamed": (
        "voc",
        each("ab", VOC | {"Annotations/*.xml": voc_xml("a.jpg")}),
        {"all": "a b"},
    ),
    "voc in a project of an editor": (
        "voc",
        each("a", VOC) | {".idea/workspace.xml": "<project/>", "pom.xml": "<project/>", "package.json": {"name": "a"}},
        {"all": "a"},
    ),
    "fiftyone's coco": (
        "coco",
        each(["train", "validation"], {"*/data/a.png": IMAGE, "*/labels.json": coco_json(["a.png"])}),
        {"train": "a", "val": "a"},
    ),
    "coco itself": (
        "coco",
        images("train2017", "ab")
        | images("val2017", "c")
        | images("test2017", "d")
        | {"annotations/instances_train2017.json": coco_json(["a.png", "b.png"])}
        | {"annotations/instances_val2017.json": coco_json(["c.png"])}
        | {"annotations/person_keypoints_val2017.json": coco_json(["c.png"], keypoints=[20, 30, 2])}
        | {"annotations/captions_val2017.json": coco_json(["c.png"]) | {"annotations": [{"caption": "A cat."}]}},
        AB_C,
    ),
    "cvat's coco, with a subset of its own": (
        "coco",
        each(["Train", "night"], {"images/*/a.png": IMAGE, "annotations/instances_*.json": coco_json(["a.png"])}),
        {"train": "a", "night": "a"},
    ),
    "roboflow's coco": (
        "coco",
        each(["train", "valid", "test"], {"*/a.jpg": IMAGE, "*/_annotations.coco.json": coco_json(["a.jpg"])}),
        {"train": "a", "val": "a", "test": "a"},
    ),
    "label studio's coco": (
        "coco",
        images("images", "ab") | {"result.json": coco_json(["images\\a.png", "../../media/upload/3/b.png"])},
        {"all": "a b"},
    ),
    "labelme's coco, beside pictures of the answers": (
        "coco",
        images("JPEGImages", "a")
        | images("Visualization", "a")
        | {"annotations.json": coco_json(["JPEGImages/a.png"])},
        {"all": "a"},
    ),
    "one coco file for the folders of all splits": (
        "coco",
        images("train", "ab") | images("val", "c") | {"x.json": coco_json(["train/a.png", "val/c.png", "train/b.png"])},
        AB_C,
    ),
    "one coco file, and lists": (
        "coco",
        images("images", "abc") | {"x.json": coco_json(["a.png", "b.png", "c.png"])} | lists(train="ab", val="c"),
        AB_C,
    ),
    "coco beside a model's results": (
        "coco",
        images("images", "a")
        | {"labels.json": coco_json(["a.png"])}
        | {"predictions.json": [{"image_id": 1, "category_id": 1, "bbox": BOX, "score": 0.5}]},
        {"all": "a"},
    ),
    "coco for a class called test_tube": (
        "coco",
        images("images", "a") | {"test_tube.json": coco_json(["a.png"], ["cat", "test tube"])},
        {"all": "a"},
    ),
    "labelme beside its images": (
        "labelme",
        each("ab", {"train/*.jpg": IMAGE, "train/*.json": labelme_json("*.jpg")})
        | {"val/c.jpg": IMAGE, "val/c.json": labelme_json("c.jpg"), "labels.txt": "__ignore__\n_background_\ncat\n"},
        AB_C,
    ),
    "labelme saved elsewhere, on windows": (
        "labelme",
        images("photos", "ab") | {f"json/{stem}.json": labelme_json(f"..\\photos\\{stem}.png") for stem in "ab"},
        {"all": "a b"},
    ),
    "cvat's xml of a task": (
        "cvat",
        images("images", ["a", "day/b"]) | {"annotations.xml": cvat_xml(map(cvat_image, ["a.png", "day/b.png"]))},
        {"all": "a b"},
    ),
    "cvat's xml of a project": (
        "cvat",
        each(["Train", "Validation", "night"], {"images/*/a.png": IMAGE})
        | {
            "annotations.xml": cvat_xml(
                [cvat_image("a.png", subset=name) for name in ("Train", "Validation", "night")], scope="project"
            )
        },
        {"train": "a", "val": "a", "night": "a"},
    ),
    "fiftyone's cvat": (
        "cvat",
        each(["train", "val"], {"*/data/a.png": IMAGE, "*/labels.xml": cvat_xml([cvat_image("a.png")])}),
        {"train": "a", "val": "a"},
    ),
    "links in a loop, and to nothing": (
        "yolo",
        TWO_SPLITS | NAMES | {"images/train/up": Path("../.."), "self": Path("self"), "gone": Path("nowhere")},
        AB_C,
    ),
    "images that are links": (
        "yolo",
        each("ab", {"../store/*.png": IMAGE, "labels/*.txt": ROW})
        | {"images/a.png": Path("../../store/a.png"), "images/b.png": Path("../../store/b.png")}
        | NAMES,
        {"all": "a b"},
    ),
    "a folder of images that is a link": (
        "yolo",
        each(["train/a", "train/b", "val/c"], {"../store/*.png": IMAGE, "labels/*.txt": ROW})
        | {"images": Path("../store")}
        | NAMES,
        AB_C,
    ),
    "a link that gives voc's images a second name": (
        "yolo",
        each("ab", {"JPEGImages/*.jpg": IMAGE, "labels/*.txt": ROW}) | {"images": Path("JPEGImages")} | NAMES,
        {"all": "a b"},
    ),
}


@cases(LAYOUTS)
def test_a_layout_gives_its_images_in_their_splits(tmp_path, case):
    format, files, expected = case
    folder = build(tmp_path / "data", files)
    data = read_data(folder)
    found = {name: objects_of(dataset) for name, dataset in data.splits.items()}
    assert {name: " ".join(sorted(Path(path).stem for path in split)) for name, split in found.items()} == expected
    assert all(objects == CAT for split in found.values() for objects in split.values())
    report = engine.check(folder)
    assert (data.format, report.format) == (format, format)
    assert [problem for problem in report.problems if problem.is_error] == []


def test_labelmes_voc_export_is_not_read_with_the_answers_drawn_in(tmp_path):
    files = each("ab", VOC | {"AnnotationsVisualization/*.jpg": IMAGE}) | {"class_names.txt": "_background_\ncat"}
    (dataset,) = read_data(build(tmp_path, files)).splits.values()
    assert objects_of(dataset) == {f"{tmp_path}/JPEGImages/{stem}.jpg": CAT for stem in "ab"}
    report = engine.check(tmp_path)
    assert (report.problems, "AnnotationsVisualization" in said(report)) == ([], True)


def test_names_that_differ_only_in_case_keep_their_own_labels(tmp_path):
    files = {"aB.jpg": IMAGE, "Ab.jpg": IMAGE, "aB.txt": ROW, "Ab.txt": "0 .5 .5 1 1"}
    (dataset,) = read_data(build(tmp_path, files | NAMES)).splits.values()
    assert objects_of(dataset) == {f"{tmp_path}/aB.jpg": CAT, f"{tmp_path}/Ab.jpg": [("cat", 0, 0, 100, 80)]}


def test_a_description_may_count_its_classes_without_naming_them(tmp_path):
    build(tmp_path, TWO_SPLITS | {"data.yaml": "train: images/train\nval: images/val\nnc: 2"})
    for path in tmp_path, tmp_path / "data.yaml":
        train, validation, _ = read_data(path).for_training()
        assert (len(train.paths), len(validation.paths), train.class_names) == (2, 1, ["0", "1"])


def test_an_empty_validation_folder_is_replaced_by_held_out_images(tmp_path):
    build(tmp_path, yolo_files("abcde", "train") | {"images/val/.gitkeep": "", "data.yaml": DESCRIPTION})
    for path in (tmp_path / "images/train").iterdir():
        path.write_bytes(path.read_bytes() + path.name.encode())  # copies are never divided
    train, validation, is_held_out = read_data(tmp_path).for_training()
    assert (len(train.paths) + len(validation.paths), is_held_out) == (5, True)
    found = [{"image_id": image, "category_id": 0, "bbox": BOX, "score": 1} for image in validation.image_ids]
    build(tmp_path, {"found.json": found})
    assert engine.evaluate(tmp_path, results=tmp_path / "found.json").metrics["AP"] == pytest.approx(1)


def test_an_empty_training_folder_is_not_replaced_by_the_validation_split(tmp_path):
    build(tmp_path, yolo_files("abcde", "val") | {"images/train/.gitkeep": "", "data.yaml": DESCRIPTION})
    assert "training split" in refusal(tmp_path)


def test_images_taken_for_backgrounds_are_counted(tmp_path):
    build(tmp_path, yolo_files("a") | images("images", "bc") | NAMES)
    assert "2 images without a label file" in read_data(tmp_path).summary("all")


def test_a_swapped_size_outside_the_sample_does_not_move_its_boxes(tmp_path, monkeypatch):
    monkeypatch.setattr(frames, "SAMPLE", 1)
    build(tmp_path, each("ab", VOC) | {"Annotations/b.xml": voc_xml(size=(80, 100))})
    sources = Sources(read_data(tmp_path).splits["all"], (640, 640), cache=False)
    assert sources[1].rows[:, :4].tolist() == [[10, 20, 50, 60]]


def one_row(row, description="names: [cat]"):
    return yolo_files("a", "train", row) | {"data.yaml": f"train: images/train\n{description}"}


def one_annotation(**changes):
    return {"a.png": IMAGE, "instances_default.json": coco_json(["a.png"], **changes)}


def one_labelme(*shapes, **changes):
    return {"a.png": IMAGE, "a.json": labelme_json("a.png", shapes, **changes)}


def one_cvat(shapes):
    return {"images/a.png": IMAGE, "annotations.xml": cvat_xml([cvat_image("a.png", shapes)])}


def png_text(pixels):
    return base64.b64encode(cv2.imencode(".png", pixels)[1]).decode()


# The files of one image, and the box of its cat.
SHAPES = {
    "a saved prediction": (one_row("0 0.3 0.5 0.4 0.5 0.91"), BOX),
    "a saved track": (one_row("0 0.3 0.5 0.4 0.5 17"), BOX),
    "a saved track with a score": (one_row("0 0.3 0.5 0.4 0.5 0.91 17"), BOX),
    "keypoints": (one_row("0 0.3 0.5 0.4 0.5 0.2 0.4 2 0.4 0.6 2", "names: [cat]\nkpt_shape: [2, 3]"), BOX),
    "keypoints without kpt_shape": (one_row("0 0.3 0.5 0.4 0.5 0.2 0.4 2 0.4 0.6 2"), BOX),
    "keypoints without visibility": (one_row("0 .3 .5 .4 .5 .2 .4 .4 .6", "names: [cat]\nkpt_shape: [2, 2]"), BOX),
    "an oriented box": (one_row("0 0.3 0.25 0.5 0.5 0.3 0.75 0.1 0.5"), BOX),
    "a polygon": (one_row("0 0.1 0.25 0.5 0.25 0.5 0.75 0.3 0.6 0.1 0.75"), BOX),
    "a polygon along the image's edge": (one_row("0 .2 .25 .4 .5 1 .5 1 1 0 1"), (0, 20, 100, 60)),
    "a polygon with a score": (one_row("0 0.1 0.25 0.5 0.25 0.5 0.75 0.1 0.75 0.91"), BOX),
    "a polygon with a track": (one_row("0 0.1 0.25 0.5 0.25 0.5 0.75 0.1 0.75 17"), BOX),
    "a polygon with a score and the first track": (one_row("0 .1 .1 .2 .1 .2 .2 .1 .2 .91 1"), (10, 8, 10, 8)),
    "names numbered from 2": (one_row("2 0.3 0.5 0.4 0.5", "names:\n  2: cat\n  3: dog"), BOX),
    "coco's polygon with an empty box": (one_annotation(bbox=[], area=0, segmentation=[SQUARE]), BOX),
    "coco's run lengths with an empty box": (
        one_annotation(bbox=[], segmentation={"size": [80, 100], "counts": [820, *[40, 40] * 39, 40, 4020]}),
        BOX,
    ),
    "coco's box turned by cvat": (
        one_annotation(bbox=[20, 35, 60, 10], segmentation=[], attributes={"occluded": False, "rotation": 90.0}),
        (45, 10, 10, 60),
    ),
    "voc's box turned by cvat": (
        {
            "a.png": IMAGE,
            "a.xml": voc_xml(
                objects=[("cat", 20, 35, 60, 10)],
                extra="<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>",
            ),
        },
        (45, 10, 10, 60),
    ),
    "voc with its width and height swapped": (
        {"a.png": IMAGE, "a.xml": voc_xml(objects=[("cat", 60, 20, 38, 40)], size=(80, 100))},
        (60, 20, 38, 40),
    ),
    "labelme's rectangle drawn backwards": (one_labelme(labelme_shape("rectangle", [[50, 60], [10, 20]])), BOX),
    "a rectangle of four corners": (
        one_labelme(labelme_shape("rectangle", [[10, 20], [50, 20], [50, 60], [10, 60]])),
        BOX,
    ),
    "labelme's polygon": (one_labelme(labelme_shape("polygon", [[10, 20], [50, 30], [20, 60]])), BOX),
    "labelme's polygon from before shapes had types": (
        one_labelme({"label": "cat", "line_color": None, "points": [[10, 20], [50, 30], [20, 60]]}),
        BOX,
    ),
    "labelme's circle": (one_labelme(labelme_shape("circle", [[30, 40], [42, 56]])), BOX),
    "labelme's mask": (
        one_labelme(labelme_shape("mask", [[10, 20], [49, 59]], mask=png_text(np.ones((40, 40), np.uint8)))),
        BOX,
    ),
    "labelme's object in two parts": (
        one_labelme(
            labelme_shape("polygon", [[10, 20], [20, 20], [20, 30]], group_id=0),
            labelme_shape("polygon", [[40, 50], [50, 50], [50, 60]], group_id=0),
        ),
        BOX,
    ),
    "cvat's turned box": (
        one_cvat('<box label="cat" xtl="20" ytl="35" xbr="80" ybr="45" rotation="90.00"/>'),
        (45, 10, 10, 60),
    ),
    "cvat's polygon": (one_cvat('<polygon label="cat" points="10.00,20.00;50.00,30.00;20.00,60.00"/>'), BOX),
    "cvat's turned ellipse": (
        one_cvat('<ellipse label="cat" cx="50" cy="40" rx="30" ry="5" rotation="90.00"/>'),
        (45, 10, 10, 60),
    ),
    "cvat's mask": (one_cvat('<mask label="cat" rle="0, 1600" left="10" top="20" width="40" height="40"/>'), BOX),
}


@cases(SHAPES)
def test_a_shape_gives_its_box(tmp_path, case):
    files, box = case
    assert only_objects(build(tmp_path, files)) == [("cat", *box)]


@pytest.mark.parametrize(
    ("row", "format", "box"),
    [
        ("0 0.3 0.5 0.4 0.5 0.91 1", "yolo-box", BOX),
        ("0 0.3 0.5 0.4 0.5 0.91 1", "yolo-polygon", (30, 40, 61, 40)),
        ("0 0.3 0.5 0.4 0.5 0.2 0.4 0.4 0.6", "yolo-pose", BOX),
    ],
)
def test_rows_with_two_readings_are_never_misread_in_silence(tmp_path, row, format, box):
    build(tmp_path, one_row(row))
    assert only_objects(tmp_path, format) == [("cat", *box)]
    try:
        assert only_objects(tmp_path) == CAT
    except (ValueError, AssertionError):
        assert "--format" in refusal(tmp_path)


def test_one_row_does_not_decide_what_the_others_mean(tmp_path):
    """Alone, the first track could be a triangle."""
    build(tmp_path, one_row("0 0.3 0.5 0.4 0.5 0.91 1\n0 0.3 0.5 0.4 0.5 0.85 2"))
    assert only_objects(tmp_path) == CAT * 2


@pytest.mark.parametrize("corners", [4, 5, 8, 32])
@pytest.mark.parametrize("boxes", [0, 5])
def test_a_small_polygon_in_the_middle_is_no_box_with_keypoints(tmp_path, corners, boxes):
    """Its first four numbers make a box that holds all its other points."""
    angles = np.linspace(0, 2 * np.pi, corners, endpoint=False)
    points = 0.5 + 0.1 * np.column_stack([np.cos(angles), np.sin(angles)])
    build(tmp_path, one_row(ROW * boxes + " ".join(map(str, [0, *points.ravel()]))))
    assert only_objects(tmp_path)[-1][1:] == pytest.approx(
        [*points.min(0) * (100, 80), *np.ptp(points, 0) * (100, 80)], abs=1e-3
    )


def test_classes_named_by_numbers_or_by_yamls_words_stay_text(tmp_path):
    content = coco_json({"a.png": [(0, *BOX), (1, *BOX)]}, names=[0, 1])
    assert only_objects(build(tmp_path / "coco", {"a.png": IMAGE, "x.json": content})) == [("0", *BOX), ("1", *BOX)]
    data = read_data(build(tmp_path / "yolo", one_row(ROW, "names: [no, on, 010]")))
    assert data.splits["train"].class_names == ["no", "on", "010"]


def test_an_empty_class_list_leaves_the_classes_their_numbers(tmp_path):
    assert only_objects(build(tmp_path, yolo_files("a") | {"classes.txt": ""})) == [("0", *BOX)]


BRUSHED = {"iscrowd": 1, "segmentation": {"size": [80, 100], "counts": [820, *[40, 40] * 39, 40, 4020]}}

# The files, and what the report must mention.
MENTIONED = {
    "both splits name one folder": (
        yolo_files("ab", "train") | {"data.yaml": "train: images/train\nval: images/train\nnames: [cat]"},
        "val.*train|train.*val",
    ),
    "a blank line among the classes": (
        yolo_files("a", rows="2 .5 .5 .2 .2") | {"classes.txt": "cat\n\ndog\nbird\n"},
        "blank|empty",
    ),
    "corners in place of centres": (one_row("0 .6 .7 .9 .9\n0 .7 .5 .95 .8\n0 .8 .1 .9 .3"), "centre"),
    "two rows on one line": (one_row(ROW * 5 + ROW.strip() + " " + ROW), "like the others"),
    "an image that coco lists twice": ({"a.png": IMAGE, "x.json": coco_json(["a.png", "./a.png"])}, "2 times"),
    "two orders of the classes": (one_row(ROW, "names: [cat, dog]") | {"classes.txt": "dog\ncat"}, "otherwise"),
    "cvat's brush masks": (one_annotation(**BRUSHED), "crowd"),
    "keypoints in rows": (SHAPES["keypoints"][0], "keypoint"),
    "keypoints in coco": (one_annotation(keypoints=[20, 30, 2], num_keypoints=1), "keypoint"),
    "the angles of oriented boxes": (SHAPES["an oriented box"][0] | one_row("0 .3 .2 .5 .45 .4 .575 .2 .325"), "angle"),
    "the angles of turned boxes": (SHAPES["cvat's turned box"][0], "angle"),
    "labelme's points": (one_labelme(labelme_shape("point", [[5, 5]])), "point"),
    "cvat's lines": (one_cvat('<polyline label="cat" points="1,2;30,40"/>'), "lines"),
    "cvat's tags": (one_cvat('<tag label="cat" source="manual"/>'), "tag"),
    "a label file without its image": (yolo_files("a") | NAMES | {"labels/lost.txt": ROW}, "lost"),
    "an image that coco does not list": (one_annotation() | {"unlisted.png": IMAGE}, "unlisted.png"),
    "an image without voc's file": (each("a", VOC) | {"JPEGImages/bare.jpg": IMAGE}, "bare.jpg"),
    "an image in no list": (each(["a", "spare"], VOC) | lists(train="a"), "spare"),
    "an image outside the described folders": (one_row(ROW) | yolo_files(["spare"]), "spare"),
    "a scan among the photos": (one_row(ROW) | {"images/train/b.dcm": b"DICM"}, r"b\.dcm"),
    "an image in a hidden folder": (one_row(ROW) | yolo_files(["train/.old/b"]), r"\.old"),
    "an image of a kind that cannot be read": (
        one_row(ROW) | {"images/train/b.heic": b"\0\0\0\x18ftypheic", "labels/train/b.txt": ROW},
        r"b\.(heic|txt)",
    ),
    "an annotation of an image that is not listed": (one_annotation(image_id=99), "99"),
}


@cases(MENTIONED)
def test_what_is_doubtful_or_unused_is_mentioned(tmp_path_factory, case):
    files, pattern = case
    folder = build(tmp_path_factory.mktemp("data"), files)
    try:
        text = said(engine.check(folder))
    except ValueError as error:
        text = str(error)
    assert re.search(pattern, text.replace(str(folder), ""))


@pytest.mark.parametrize("copy", [shutil.copy, lambda source, target: target.symlink_to(source)], ids=["copy", "link"])
def test_one_picture_in_two_splits_is_reported(tmp_path, copy):
    build(tmp_path, TWO_SPLITS | NAMES)
    assert engine.check(tmp_path).problems == []
    (tmp_path / "images/val/c.png").unlink()
    copy(tmp_path / "images/train/b.png", tmp_path / "images/val/c.png")
    (problem,) = engine.check(tmp_path).problems
    assert ("b.png" in str(problem), "c.png" in str(problem)) == (True, True)


@pytest.mark.parametrize(
    "labels",
    [
        each("abc", {"Annotations/*.xml": voc_xml("*.png")}),
        each("abc", {"labels/*.txt": ROW}),
        {"labels.json": coco_json(["a.png", "b.png", "c.png"])},
    ],
)
def test_a_mask_does_not_stand_in_for_a_missing_image(tmp_path, labels):
    build(tmp_path, labels | images("images", "ab") | images("masks", "abc"))
    (dataset,) = read_data(tmp_path).splits.values()
    assert list(filter(None, dataset.paths)) == [f"{tmp_path}/images/{stem}.png" for stem in "ab"]
    assert "missing" in said(engine.check(tmp_path))


def test_voc_has_a_class_called_train(tmp_path):
    files = each("abc", VOC | {"Annotations/*.xml": voc_xml(objects=[("train", *BOX)])})
    data = read_data(build(tmp_path, files | lists(train="ba", val="c", train_train=["a 1"], train_val=["c 1"])))
    assert {name: split.image_ids for name, split in data.splits.items()} == {"train": ["b", "a"], "val": ["c"]}


def test_a_half_turn_is_reported_as_an_assumption(tmp_path):
    picture(build(tmp_path, {"a.xml": voc_xml("a.jpg")}) / "a.jpg", orientation=3)
    (problem,) = engine.check(tmp_path).problems
    assert ("upright" in problem.message, problem.is_error) == (True, False)


# The files, and the two things that the message must name.
AMBIGUOUS = {
    "two formats": (each("ab", {"*.png": IMAGE, "*.xml": voc_xml(), "*.txt": "0 .5 .5 .1 .1"}), "(?i)voc", "(?i)yolo"),
    "two images for one row": (yolo_files("ab") | {"images/a.jpg": IMAGE}, r"a\.jpg", r"a\.png"),
    "two folders for one xml": (
        each("ab", {"xml/*.xml": voc_xml("*.png"), "day/*.png": IMAGE, "night/*.png": IMAGE}),
        "day/a.png",
        "night/a.png",
    ),
    "two folders for one json": (
        each("ab", {"day/*.png": IMAGE, "night/*.png": IMAGE}) | {"labels.json": coco_json(["a.png", "b.png"])},
        "day/a.png",
        "night/a.png",
    ),
    "two descriptions": (
        TWO_SPLITS | {"one.yaml": DESCRIPTION, "two.yaml": "train: images/val\nval: images/train\nnames: [dog]"},
        "one.yaml",
        "two.yaml",
    ),
}


@cases(AMBIGUOUS)
def test_an_ambiguous_layout_is_refused_with_both_readings(tmp_path, case):
    files, *readings = case
    message = refusal(build(tmp_path, files))
    assert all(re.search(reading, message) for reading in readings), message


def test_the_format_option_settles_a_tie(tmp_path):
    build(tmp_path, {"a.png": IMAGE, "a.xml": voc_xml(), "a.txt": "0 .5 .5 1 1"} | NAMES)
    assert (only_objects(tmp_path, "voc"), only_objects(tmp_path, "yolo")) == (CAT, [("cat", 0, 0, 100, 80)])
    assert "a.txt" in said(engine.check(tmp_path, format="voc"))


STEMS = [f"{number:06}" for number in range(12)]
KITTI_ROW = "Car 0.00 0 -1.58 10.0 20.0 50.0 60.0 1.65 1.67 3.64 -0.65 1.71 46.70 -1.59\n"

# The labels of a dozen images, and what the message must say was seen.
UNKNOWN = {
    "kitti": (each(STEMS, {"labels/*.txt": KITTI_ROW}), "txt"),
    "dota": (each(STEMS, {"labelTxt/*.txt": "imagesource:GF\ngsd:0.1\n10 20 50 20 50 60 10 60 plane 0\n"}), "txt"),
    "visdrone": (each(STEMS, {"annotations/*.txt": "10,20,40,40,1,4,0,0\n"}), "txt"),
    "createml": (
        {"labels.json": [{"image": f"{stem}.png", "annotations": [{"label": "cat"}]} for stem in STEMS]},
        "json",
    ),
    "supervisely": (each(STEMS, {"ann/*.png.json": {"size": {"height": 80, "width": 100}, "objects": []}}), "json"),
    "csv": ({"_annotations.csv": "filename,class,xmin,ymin,xmax,ymax\n000000.png,cat,10,20,50,60\n"}, "csv"),
    "no labels": ({}, "12"),
}


@cases(UNKNOWN)
def test_an_unknown_format_gets_one_message(tmp_path_factory, case):
    labels, seen = case
    folder = build(tmp_path_factory.mktemp("data"), images("images", STEMS) | labels)
    message = refusal(folder).replace(str(folder), "")
    assert (seen in message.lower(), len(message.splitlines()) <= 3, "missing" in message) == (True, True, False)


def test_many_problems_of_one_kind_are_one_line_and_all_in_the_report(tmp_path):
    build(tmp_path, yolo_files(STEMS, rows=f"{ROW}7 .5 .5 .1 .1") | NAMES)
    message = refusal(tmp_path)
    assert (len(message.splitlines()) <= 3, "11 more" in message) == (True, True)
    assert [problem.line for problem in engine.check(tmp_path).problems] == [2] * 12


DEPTH = 100_000
ENTITIES = "".join(f'<!ENTITY e{level + 1} "{f"&e{level};" * 10}">' for level in range(10))
ALIASES = "".join(f"k{level + 1}: &k{level + 1} [{f'*k{level}, ' * 10}]\n" for level in range(10))
OVERGROWN = {
    "deep xml": ("a.xml", f"<annotation>{'<object>' * DEPTH}{'</object>' * DEPTH}</annotation>"),
    "xml entities": ("a.xml", f'<!DOCTYPE annotation [<!ENTITY e0 "cat">{ENTITIES}]><annotation>&e10;</annotation>'),
    "deep coco": ("a.json", f'{{"images": [], "categories": [], "annotations": {"[" * DEPTH}{"]" * DEPTH}}}'),
    "deep labelme": ("a.json", f'{{"imagePath": "a.png", "shapes": {"[" * DEPTH}{"]" * DEPTH}}}'),
    "deep yaml": ("data.yaml", f"train: .\nnames: {'[' * DEPTH}{']' * DEPTH}"),
    "yaml aliases": ("data.yaml", f"k0: &k0 [cat]\n{ALIASES}train: .\nnames: *k10"),
}


@cases(OVERGROWN)
def test_a_file_that_nests_or_expands_without_end_is_refused_by_name(tmp_path, case):
    name, content = case
    message = refusal(build(tmp_path, {"a.png": IMAGE, name: content}))
    assert (name in message, len(message) < 2000) == (True, True)
