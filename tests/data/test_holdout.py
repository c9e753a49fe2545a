"""An image's side depends on it alone, and no score counts an image that was trained on."""

import dataclasses
import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdet import engine, models
from fastdet.contract.split import BY_POSITION, SplitRecord
from fastdet.data import holdout
from fastdet.data.reading import read_data
from fastdet.engine.weights import METADATA_KEY, description_json, parse_description
from tests.data import shapes


def write(folder, numbers, name="{}.png"):
    """An image's pixels and its box tell its number."""
    for number in numbers:
        rows = [(number % 2, 1 + number % 30, 1 + number // 30, 70, 60)]
        shapes.picture(path := folder / name.format(number), rows)
        path.with_suffix(".xml").write_text(shapes.voc_text(rows))
    return folder


def numbers_of(dataset):
    return {round(x - 1 + 30 * (y - 1)) for x, y in dataset.objects.boxes[:, :2]}


def divide(folder, start=None):
    return holdout.divided(*read_data(folder).training_splits(), start)


@pytest.mark.parametrize("name", ["{}.png", "other_{}.png", "{}/image.png"])
def test_an_image_keeps_its_side_whatever_its_name_and_company(tmp_path, name):
    held_out = numbers_of(divide(write(tmp_path / "first", range(100))).validation)
    assert 10 <= len(held_out) <= 30
    later = divide(write(tmp_path / "second", range(1, 120), name))
    assert numbers_of(later.validation) & set(range(100)) == held_out - {0}


@pytest.mark.parametrize("suffix", ["png", "jpg", "bmp", "tif"])
def test_copies_stay_together_and_other_images_do_not(tmp_path, suffix):
    write(write(tmp_path, range(30), f"{{}}.{suffix}"), range(30), f"copy_of_{{}}.{suffix}")
    sides = divide(tmp_path)
    assert (numbers_of(sides.training) & numbers_of(sides.validation), sides.flattering) == (set(), 0)
    assert len(set(holdout.image_keys(read_data(tmp_path).splits["all"]))) == 30


def test_the_keys_that_weights_store_never_change(tmp_path):
    dataset = read_data(write(tmp_path, range(2))).splits["all"]
    paths = [tmp_path / "a.JPG", tmp_path / "b.bmp"]
    for path in paths:
        path.write_bytes(bytes(range(251)) * 9)
    keys = holdout.image_keys(dataclasses.replace(dataset, paths=list(map(str, paths))))
    assert keys.tolist() == [223576797978737, 253766130705279]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 9), st.booleans(), st.booleans()), min_size=2, max_size=9))
def test_both_sides_of_a_tiny_set_have_objects_and_no_trained_image_is_held_out(images):
    tenths, has_objects, is_trained = map(np.array, zip(*images, strict=True))
    keys = tenths.astype(np.uint64) * np.uint64(2**48 // 10)
    earlier = SplitRecord(holdout._encoded(keys[is_trained]), "", ())
    is_held = np.isin(np.arange(len(keys)), holdout._by_key(keys, has_objects, earlier))
    if len(set(keys[has_objects])) < 2:
        assert is_held.all()
        return
    assert has_objects[is_held].any()
    assert has_objects[~is_held].any()
    assert not set(keys[is_held]) & set(keys[~is_held])
    if set(keys[has_objects]) - set(keys[is_trained]):
        assert not set(keys[is_held]) & set(keys[is_trained])


def test_past_the_cap_fine_tuning_still_holds_out_nothing_that_was_trained_on(tmp_path, monkeypatch):
    monkeypatch.setattr(holdout, "MOST_HELD_OUT", 4)
    first = divide(write(tmp_path / "first", range(60)))
    assert len(first.validation.paths) == 4
    second = divide(write(tmp_path / "second", set(range(90)) - numbers_of(first.validation)), first.record)
    assert not numbers_of(second.validation) & set(range(60))


def test_fine_tuning_on_merged_splits_keeps_their_sides_and_the_record_grows(tmp_path):
    write(write(tmp_path / "split", range(20), "train/{}.png"), range(20, 30), "val/{}.png")
    merged = divide(write(tmp_path / "merged", range(10, 30)), divide(tmp_path / "split").record)
    assert (numbers_of(merged.validation), merged.flattering) == (set(range(20, 30)), 0)
    assert holdout.was_trained_on(read_data(tmp_path / "split").splits["train"], merged.record).all()
    assert divide(tmp_path / "split/train", merged.record).flattering


def test_a_large_set_with_a_validation_split_opens_no_image(tmp_path, monkeypatch):
    write(write(tmp_path, range(5), "train/{}.png"), [5], "val/{}.png")
    monkeypatch.setattr(holdout, "MOST_RECORDED", 4)
    monkeypatch.delattr(holdout, "image_keys")
    assert divide(tmp_path).record == SplitRecord("", "", ())


def test_weights_of_version_1_keep_their_split(tmp_path):
    data = read_data(write(tmp_path, range(10, 30)))
    held_out = {14, 29, 16, 12}  # as 0.1.0 gives them
    assert numbers_of(data.for_scoring(None, BY_POSITION, has_weights=True)) == held_out
    assert numbers_of(divide(tmp_path, BY_POSITION).validation) == held_out
    for names, count in (data.splits["all"].class_names, 4), (["dog"], 20):
        detector = models.build("yolox-nano", class_names=names)
        detector.description = dataclasses.replace(detector.description, split=BY_POSITION)
        assert engine.evaluate(tmp_path, detector, size=32).images == count


@pytest.mark.parametrize("name", ["{}.png", "train/{}.png", "val/{}.png"])
def test_what_was_trained_on_is_not_scored(tmp_path, name):
    sides = divide(write(tmp_path / "then", range(30), name))
    now = read_data(write(tmp_path / "now", range(3, 40), name))
    untrained = set(range(3, 40)) - numbers_of(sides.training)
    for split, expected in (None, untrained), ("val", untrained), ("held-out", untrained), ("all", set(range(3, 40))):
        assert numbers_of(now.for_scoring(split, sides.record, has_weights=True)) == expected
    strangers = read_data(write(tmp_path / "other", range(50, 60), name))
    assert len(strangers.for_scoring(None, sides.record, has_weights=True).paths) == 10
    with pytest.raises(ValueError, match=r"trained on every image .* --split all"):
        read_data(write(tmp_path / "seen", numbers_of(sides.training), name)).for_scoring(None, sides.record)


def test_a_validation_split_of_the_users_own_is_scored_whole_with_a_warning(tmp_path, caplog):
    record = divide(write(write(tmp_path, range(4), "train/{}.png"), range(3, 6), "val/{}.png")).record
    assert len(read_data(tmp_path).for_scoring(None, record, has_weights=True).paths) == 3
    assert "trained on 1 images of the split val" in caplog.text


def test_a_damaged_record_is_refused():
    fields = json.loads(description_json(models.build("yolox-nano").description))
    fields["split"] = {"trained": "abc", "held_out": "", "places": []}
    with pytest.raises(ValueError, match="damaged"):
        parse_description({METADATA_KEY: json.dumps(fields)})


def test_a_run_hands_its_split_to_its_weights_and_resumes_with_a_replaced_image(tmp_path, monkeypatch):
    monkeypatch.setattr("fastdet.engine.plots.plot_history", lambda _, path: path.touch())  # it is slow
    sides = divide(data := write(tmp_path / "data", range(10)))
    run = engine.train(data, out=tmp_path / "run", model="yolox-nano", size=64, epochs=1, device="cpu")
    cv2.imwrite(sides.validation.paths[0], np.zeros((shapes.HEIGHT, shapes.WIDTH, 3), np.uint8))
    engine.train(data, out=tmp_path / "run", resume=True, device="cpu")

    exported = engine.export(run.last, out=tmp_path / "export.safetensors")
    moved = shutil.move(data, tmp_path / "moved")
    for path in Path(moved).glob(f"{Path(sides.training.paths[0]).stem}.*"):
        path.unlink()
    assert engine.evaluate(write(Path(moved), [10, 11]), exported).images == len(sides.validation.paths) + 2
