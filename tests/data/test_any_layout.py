"""One generated data set, in every format and under any layout, gives the same objects."""

import dataclasses
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdet import engine
from fastdet.data.reading import read_data
from tests.data import folders
from tests.data.folders import IMAGE, build, objects_of, under

CLASSES = ["cat", "test_tube", "traffic light", "猫", "no", "010"]
SPELLINGS = {
    "train": ["train", "training", "train2017"],
    "val": ["val", "valid", "validation", "val2017"],
    "test": ["test", "testing"],
    "night": ["night"],
}
FOLDERS = ["runs", "test_tube", "2024.05", "site a", "größe", "cam[1]"]
STEMS = ["a", "frame.01", "road_segmentation", "IMG 7", "train_3", "图"]
STRAYS = {
    "README.txt": "Photos of 2024.\nAsk before sharing.\n",
    "LICENSE": "CC0",
    "notes.json": {"info": {"year": 2024}},
    "camera.xml": "<calibration><focal>3.5</focal></calibration>",
    "environment.yaml": "name: pets\ndependencies: [python]\n",
    "Thumbs.db": b"\xd0\xcf\x11\xe0",
    "._a.png": b"\0\5\26\7",
    "counts.csv": "class,count\ncat,3\n",
}

letter_cases = st.sampled_from([str.lower, str.lower, str.capitalize, str.upper])
nestings = st.lists(st.sampled_from(FOLDERS), max_size=3).map(lambda parts: "".join(f"{part}/" for part in parts))
boxes = st.tuples(st.integers(0, 50), st.integers(0, 40), st.integers(2, 50), st.integers(2, 40))


@dataclasses.dataclass
class Plan:
    names: list
    splits: dict  # name: (how it is spelled, {image file within the split: its objects})
    outer: str  # the folders between DATA and the data set
    arrangement: str
    image_folder: str
    label_folder: str
    label_case: object  # of the label files' suffixes
    strays: list

    def folder(self, kind, split):
        parts = {"kind first": (kind, split), "split first": (split, kind), "together": (split,)}
        return Path(*parts[self.arrangement])

    def image(self, split, file):
        return self.folder(self.image_folder, split) / file

    def label(self, split, file, suffix):
        return (self.folder(self.label_folder, split) / file).with_suffix(self.label_case(suffix))

    def images(self):
        return [(split, *item) for split, images in self.splits.values() for item in images.items()]

    def whole_split_file(self, split, suffix):
        if self.arrangement == "kind first":
            return Path(self.label_folder, f"instances_{split or 'default'}{self.label_case(suffix)}")
        return Path(split, f"annotations{self.label_case(suffix)}")


@st.composite
def plans(draw):
    names = draw(st.lists(st.sampled_from(CLASSES), min_size=1, max_size=3, unique=True))
    objects = st.builds(lambda name, box: (name, *box), st.sampled_from(names), boxes)
    stems = st.builds(str.__add__, nestings, st.sampled_from(STEMS))
    suffixes = st.sampled_from([".png", ".jpg", ".JPG", ".jpeg"])
    splits = {}
    for name in draw(st.sampled_from([["all"], ["train"], ["train", "val"], ["train", "night"], list(SPELLINGS)])):
        spelled = "" if name == "all" else draw(st.sampled_from(SPELLINGS[name]))
        spelled = spelled if name == "night" else draw(letter_cases)(spelled)
        images = {
            stem + draw(suffixes): draw(st.lists(objects, min_size=place == 0, max_size=2))
            for place, stem in enumerate(draw(st.lists(stems, min_size=1, max_size=3, unique=True)))
        }
        splits[name] = spelled, images
    return Plan(
        names,
        splits,
        outer=draw(nestings),
        arrangement=draw(st.sampled_from(["kind first", "split first", "together"])),
        image_folder=draw(letter_cases)(draw(st.sampled_from(["images", "JPEGImages", "data", "img"]))),
        label_folder=draw(letter_cases)(draw(st.sampled_from(["labels", "annotations"]))),
        label_case=draw(st.sampled_from([str.lower, str.lower, str.upper])),
        strays=draw(st.lists(st.tuples(st.sampled_from(list(STRAYS)), st.integers(0, 99)), max_size=3)),
    )


def coco(plan):
    return {
        plan.whole_split_file(split, ".json"): folders.coco_json(images, plan.names)
        for split, images in plan.splits.values()
    }


def cvat(plan):
    return {
        plan.whole_split_file(split, ".xml"): folders.cvat_xml(
            [folders.cvat_image(file, folders.cvat_boxes(objects)) for file, objects in images.items()], plan.names
        )
        for split, images in plan.splits.values()
    }


def yolo(plan):
    return {"classes.txt": "\n".join(plan.names)} | {
        plan.label(split, file, ".txt"): folders.yolo_rows(objects, plan.names)
        for split, file, objects in plan.images()
    }


def described_yolo(plan):
    places = {
        name: json.dumps(str(plan.folder(plan.image_folder, split)), ensure_ascii=False)
        for name, (split, _) in plan.splits.items()
        if split
    }
    description = "".join(f"{name}: {place}\n" for name, place in places.items())
    files = yolo(plan) | {"data.yaml": f"{description}names: [{', '.join(plan.names)}]\n"}
    del files["classes.txt"]
    return files


def voc(plan):
    return {
        plan.label(split, file, ".xml"): folders.voc_xml(Path(file).name, objects)
        for split, file, objects in plan.images()
    }


def labelme(plan):
    return {
        plan.label(split, file, ".json"): folders.labelme_json(Path(file).name, folders.labelme_rectangles(objects))
        for split, file, objects in plan.images()
    }


WRITERS = [coco, cvat, yolo, described_yolo, voc, labelme]


def write(folder, plan, *writers):
    files = {plan.image(split, file): IMAGE for split, file, _ in plan.images()}
    for writer in writers:
        files |= writer(plan)
    files = under(plan.outer, files)
    places = sorted({parent for file in files for parent in Path(file).parents})
    return build(folder, files | {places[place % len(places)] / name: STRAYS[name] for name, place in plan.strays})


def expected(folder, plan):
    return {
        name: {str(folder / plan.outer / plan.image(split, file)): objects for file, objects in images.items()}
        for name, (split, images) in plan.splits.items()
    }


def found(data):
    return {name: objects_of(dataset) for name, dataset in data.splits.items()}


@pytest.mark.parametrize("writer", WRITERS)
@settings(max_examples=30)
@given(plan=plans(), has_cover=st.booleans())
def test_every_layout_gives_the_same_objects_and_accounts_for_every_image(tmp_path_factory, writer, plan, has_cover):
    folder = write(tmp_path_factory.mktemp("data"), plan, writer)
    build(folder, {"docs/cover.png": IMAGE} if has_cover else {})
    data = read_data(folder)
    assert (data.format, found(data)) == (writer.__name__.removeprefix("described_"), expected(folder, plan))

    report = engine.check(folder)
    assert [problem for problem in report.problems if problem.is_error] == []
    assert (report.images, report.boxes) == (len(plan.images()), sum(len(item[2]) for item in plan.images()))
    left_out = [Path(file) for entry in report.as_json()["left_out"] for file in entry["files"]]
    unused = [file.name for file in left_out if file.suffix == ".png" and not file.name.startswith(".")]
    assert unused == ["cover.png"] * has_cover


@settings(max_examples=20)
@given(plan=plans(), writers=st.sampled_from([(yolo, voc), (coco, voc), (labelme, yolo), (cvat, coco)]))
def test_labels_in_two_formats_are_refused_by_both_names_until_one_is_chosen(tmp_path_factory, plan, writers):
    folder = write(tmp_path_factory.mktemp("data"), plan, *writers)
    with pytest.raises(ValueError, match="--format") as refusal:
        read_data(folder)
    for format in (writer.__name__ for writer in writers):
        assert format in str(refusal.value).lower()
        assert found(read_data(folder, format)) == expected(folder, plan)
