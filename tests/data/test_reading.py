import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fastdet import engine
from fastdet.data.account import Account
from fastdet.data.batches import Sources
from fastdet.data.formats import yolo_rows
from fastdet.data.reading import read_data, read_for_training, read_split
from tests.data import shapes

each_format = pytest.mark.parametrize("write", shapes.FORMATS)


def rows_in(dataset, image=0):
    rows = Sources(dataset, (640, 640), cache=False)[image].rows[:, :5]
    return [(dataset.class_names[int(label)], *np.round(box, 3).tolist()) for *box, label in rows]


@each_format
def test_every_format_gives_the_same_boxes_clipped_and_with_their_splits(tmp_path, write):
    write(tmp_path, [[(1, -10, 5, 10, 20), (0, 7, 7, 7, 30), (0, 70, 1, 90, 9)], []], "train")
    write(tmp_path, [shapes.rows_of(0)], "valid")
    train, validation, is_held_out = read_for_training(tmp_path)
    assert (rows_in(train), rows_in(train, 1), is_held_out) == (
        [("dog", 0, 5, 10, 20), ("cat", 70, 1, 80, 9)],
        [],
        False,
    )
    for dataset in validation, read_split(tmp_path):
        assert dataset.objects.area.tolist() == pytest.approx([1024, 256])

    report = engine.check(tmp_path)
    assert (report.images, report.boxes, report.classes) == (3, 4, {"cat": 2, "dog": 2})
    ((file, line, message, is_error),) = report.problems
    assert (file.name, line) == {"coco": ("labels.json", None), "yolo": ("0.txt", 2), "voc": ("0.xml", 3)}[
        write.__name__
    ]
    assert ("has no area" in message, is_error) == (True, False)


@each_format
def test_without_a_validation_split_a_fifth_is_held_out(tmp_path, write):
    write(tmp_path, list(map(shapes.rows_of, range(10))))
    train, validation, is_held_out = read_for_training(tmp_path)
    assert (len(train.image_ids) + len(validation.image_ids), is_held_out) == (10, True)
    assert not set(train.file_names) & set(validation.file_names)
    assert read_for_training(tmp_path)[1].file_names == validation.file_names
    for dataset in train, validation:
        assert [rows_in(dataset, image)[0][1] for image in range(2)] == [
            4 + 3 * int(id_) for id_ in dataset.image_ids[:2]
        ]


@each_format
def test_check_names_each_bad_image(tmp_path, write):
    write(tmp_path, list(map(shapes.rows_of, range(4))))
    cut, empty, missing, _ = sorted(tmp_path.rglob("*.png"))
    cut.write_bytes(cut.read_bytes()[:90])
    empty.write_bytes(b"")
    missing.unlink()
    problems = sorted(str(problem).rpartition("/")[2] for problem in engine.check(tmp_path).problems)
    assert (problems[0][:22], problems[1], problems[2][-10:]) == (
        "0.png: it is truncated",
        "1.png: it is empty",
        "is missing",
    )


@pytest.mark.parametrize(
    ("folder", "images", "boxes", "classes", "errors"),
    [
        ("exports/roboflow_coco", 10, 60, 3, 0),
        ("exports/roboflow_yolo", 10, 60, 3, 0),
        ("exports/roboflow_yolo/data.yaml", 10, 60, 3, 0),
        ("exports/roboflow_voc", 11, 180, 12, 0),
        ("exports/label_studio_coco", 250, 405, 5, 250),
        ("exports/label_studio_yolo", 0, 0, 0, 12),
        ("bccd", 364, 4886, 3, 0),
        ("coco_photos", 27, 148, 80, 0),
    ],
)
def test_real_data(real_data, folder, images, boxes, classes, errors):
    report = engine.check(real_data(folder))
    assert (report.images, report.boxes, len(report.classes)) == (images, boxes, classes)
    assert [problem.message[-10:] for problem in report.problems if problem.is_error] == ["is missing"] * errors


def test_roboflows_two_exports_agree_and_polygons_are_kept(real_data):
    coco, yolo = (read_split(real_data(f"exports/roboflow_{name}"), "test") for name in ("coco", "yolo"))
    assert [row[0] for row in rows_in(coco)] == [row[0] for row in rows_in(yolo)]
    np.testing.assert_allclose(coco.objects.boxes / coco.sizes[0, 0], yolo.objects.boxes / yolo.sizes[0, 0], atol=0.005)
    index = next(index for index, mask in enumerate(yolo.masks) if mask)
    np.testing.assert_allclose(np.reshape(yolo.masks[index], (-1, 2)).min(0), yolo.objects.boxes[index, :2])
    assert all("counts" in mask for mask in read_data(real_data("nuclei")).splits["val"].masks)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_yolo_description_with_any_line_ending(tmp_path, ending):
    shapes.yolo(tmp_path, [shapes.rows_of(0)], "one")
    (tmp_path / "data.yaml").write_bytes(
        ending.join(["\ufefftrain: D:\\set\\images\\one", "names: [no, 1.50]"]).encode()
    )
    assert read_data(tmp_path).splits["train"].class_names == ["no", "1.50"]


def test_voc_with_names_that_folders_and_years_share(tmp_path):
    for year, lists in ("VOC2007", {"train": "a/0", "val": "b/0"}), ("VOC2012", {"trainval": "b/0"}):
        for image, part in enumerate("ab"):
            shapes.voc(tmp_path / year / "Annotations", [shapes.rows_of(image)], part)
            shapes.picture(tmp_path / year / "JPEGImages" / part / "0.png", [])
            (tmp_path / year / "Annotations" / part / "0.png").unlink()
        (tmp_path / year / "ImageSets" / "Main").mkdir(parents=True)
        for split, entry in lists.items():
            (tmp_path / year / "ImageSets" / "Main" / f"{split}.txt").write_text(entry)
    splits, problems = (data := read_data(tmp_path)).splits, data.account.problems
    assert splits["train"].file_names == [
        f"{tmp_path}/VOC2007/JPEGImages/a/0.png",
        f"{tmp_path}/VOC2012/JPEGImages/b/0.png",
    ]
    assert [rows_in(splits["train"], 0)[0][1], rows_in(splits["val"])[0][1]] == [4, 7]
    assert [
        "VOC2012/JPEGImages/a/0.png: it is left out: in no split's list" in str(problem) for problem in problems
    ] == [True]


@pytest.mark.parametrize(
    ("given", "has_data_file"), [("", True), ("obj.data", True), ("", False), ("pets.names", False)]
)
def test_darknets_layout(tmp_path, given, has_data_file):
    shapes.yolo(tmp_path, list(map(shapes.rows_of, range(3))))
    (tmp_path / "classes.txt").rename(tmp_path / "pets.names")
    (tmp_path / "train.txt").write_text("data/images/0.png\n")
    (tmp_path / "valid.txt").write_text("data/images/1.png\ndata/images/2.png")
    if has_data_file:
        (tmp_path / "obj.data").write_text(
            "classes = 2\ntrain = data/train.txt\nvalid = data/valid.txt\nnames = data/pets.names\n"
        )
    train, validation, _ = read_for_training(tmp_path / given)
    assert (train.image_ids, validation.image_ids, train.class_names) == (["0"], ["1", "2"], shapes.NAMES)
    with pytest.raises(ValueError, match="give its folder"):
        read_for_training(tmp_path / "train.txt")


def test_the_labels_of_a_photo_of_a_train_are_no_list(tmp_path):
    shapes.picture(tmp_path / "train.png", [])
    (tmp_path / "train.txt").write_text("0 0.5 0.5 0.5 0.5")
    assert rows_in(read_split(tmp_path)) == [("0", 20, 16, 60, 48)]


def test_images_that_would_teach_nothing_are_pointed_out(tmp_path, capsys):
    for split in "train", "batch1":
        shapes.yolo(tmp_path, [shapes.rows_of(0)], split)
    (tmp_path / "classes.txt").rename(tmp_path / "labels" / "train" / "classes.txt")
    assert read_for_training(tmp_path)[0].class_names == shapes.NAMES
    assert "Left out: the split batch1 (1 image, 2 objects)" in capsys.readouterr().err
    shapes.picture(tmp_path / "images" / "val" / "0.png", [])
    assert [problem.file.name for problem in read_data(tmp_path).account.problems] == ["val"]
    with pytest.raises(ValueError, match=r"validation split .* has no objects"):
        read_for_training(tmp_path)


def test_voc_with_fractions_odd_flags_and_lists(tmp_path):
    shapes.voc(tmp_path / "Annotations", [[], [], []])
    part = "<difficult>Unspecified</difficult><part><name>head</name><bndbox><xmin>1</xmin></bndbox></part>"
    (tmp_path / "Annotations" / "1.xml").write_text(shapes.voc_text([(1, 3.5, "4,25", 30, 40)], extra=part))
    (lists := tmp_path / "ImageSets" / "Main").mkdir(parents=True)
    (lists / "trainval.txt").write_text("0\r\n1\r\n2\r\n\r\n")
    (lists / "val.txt").write_text("1")
    assert rows_in(read_split(tmp_path)) == [("dog", 3.5, 4.25, 30, 40)]
    assert read_data(tmp_path).splits["train"].image_ids == ["0", "2"]


@pytest.mark.parametrize(("size", "box"), [((64, 32), (0, 0, 16, 16)), ((32, 64), (16, 0, 32, 16))])
def test_boxes_stay_on_their_objects_in_a_turned_jpeg(tmp_path, size, box):
    stored, exif = np.zeros((32, 64, 3), np.uint8), Image.Exif()
    stored[:16, :16], exif[0x0112] = 255, 6
    Image.fromarray(stored).save(tmp_path / "a.jpg", exif=exif)
    (tmp_path / "a.xml").write_text(shapes.voc_text([(0, *box)], size))
    pixels, ((left, top, right, bottom, *_),), _ = Sources(read_split(tmp_path), (64, 64), cache=True)[0]
    assert pixels[int(top) : int(bottom), int(left) : int(right)].mean() > 240


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff1 0.5 0.25 0.5 0.25\r\n\r\n",
        "1,0.5,0.25,0.5,0.25",
        "1, 0.5, 0.25, 0.5, 0.25",
        "1;0,5;0,25;0,5;0,25",
        "class x y w h\n1.0\t.5\t2.5e-1\t0.5\t0.25 0.9 # sure",
        "1 0.25 0.125 0.75 0.125 0.5 0.375",
    ],
)
def test_yolo_rows_as_people_save_them(tmp_path, text):
    shapes.yolo(tmp_path, [[]])
    (tmp_path / "labels" / "0.txt").write_text(text, "utf-8")
    assert rows_in(read_split(tmp_path)) == [("dog", 20, 8, 60, 24)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("2 0.5 0.5 0.1 0.1", "the class must be a whole number from 0 to 1"),
        ("1 40 30 10 10", "coordinates must be shares"),
        ("1 0.5 0.5 nan 0.1", "coordinates must be shares"),
        ("1 0.5 0.5 0.1", "a row must be a class with"),
        ("dog 0.5 0.5 0.1 0.1", "'dog' is not a number"),
        ("cat .5 .5", "'cat' is not a number"),
    ],
)
def test_a_bad_yolo_row_is_named_by_its_line(tmp_path, row, message):
    shapes.yolo(tmp_path, [[]])
    (tmp_path / "labels" / "0.txt").write_text(f"\n{row}")
    with pytest.raises(ValueError, match=f"0.txt:2: {message}"):
        read_for_training(tmp_path)


def test_yolo_faults_come_in_order_and_spare_the_rows_between_them(tmp_path):
    shapes.yolo(tmp_path, [[], [], []])
    (tmp_path / "labels" / "0.txt").write_text("0 .5 .5 9 .5\n1 .5 .5 .5 .5\n0 x 1 1 1\n7\n0 0 0 1 0 .5 .25")
    (tmp_path / "labels" / "1.txt").write_bytes(b"\xff")
    (tmp_path / "labels" / "2.txt").write_text("1 0 0 1\n1 .25 .25 .5 .5 .9")
    (dataset,), problems = (data := read_data(tmp_path)).splits.values(), data.account.problems
    assert [(problem.file.stem, problem.line) for problem in problems] == [
        ("1", None),
        ("0", 1),
        ("0", 3),
        ("0", 4),
        ("2", 1),
    ]
    assert (dataset.objects.image.tolist(), dataset.masks) == ([0, 0, 2], [None, [[0, 0, 1, 0, 0.5, 0.25]], None])
    assert dataset.objects.boxes.tolist() == [[0.25, 0.25, 0.5, 0.5], [0, 0, 1, 0.25], [0, 0, 0.5, 0.5]]


@pytest.mark.parametrize(
    ("write", "name"), [(shapes.yolo, "labels/0.txt"), (shapes.yolo, "data.yaml"), (shapes.voc, "0.xml")]
)
@given(data=st.data())
def test_a_mangled_file_is_read_or_refused_by_name(tmp_path_factory, write, name, data):
    write(folder := tmp_path_factory.mktemp("data"), [shapes.rows_of(0)])
    (path := folder / name).exists() or path.write_text("names: {0: cat, 1: no}\ntrain: [images]\nval: ../images\n")
    content = path.read_bytes()
    start = data.draw(st.integers(0, len(content)))
    insert = data.draw(
        st.binary(max_size=3) | st.sampled_from([b"inf", b"-", b"\n", b"1e999", b"<a/>", b"[", b": ", b","])
    )
    path.write_bytes(content[:start] + insert + content[start + data.draw(st.integers(0, 9)) :])
    try:
        outcome = all(np.isfinite(dataset.objects.boxes).all() for dataset in read_data(folder).splits.values())
    except ValueError as error:
        outcome = str(folder) in str(error)
    assert outcome


@given(st.lists(st.lists(st.sampled_from(["1", "-.5", "2e-1", " ", "\t", "\n", "\r\n"]), max_size=12), max_size=4))
def test_plain_rows_parsed_at_once_equal_those_parsed_by_line(tmp_path_factory, pieces):
    folder, files = tmp_path_factory.mktemp("rows"), [""]
    for number, own in enumerate(pieces):
        (path := folder / f"{number}.txt").write_bytes(" ".join(own).encode())
        files.append(str(path))
    owners = range(len(files))
    expected = yolo_rows._parsed_by_line(files, owners, [], Account())
    assert [part.tolist() for part in yolo_rows._parsed_at_once(files, owners)] == [part.tolist() for part in expected]
