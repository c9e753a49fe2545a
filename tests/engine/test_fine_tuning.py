import numpy as np
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

from fastdet import cli, engine, models
from fastdet.data.reading import read_split
from fastdet.engine.novelty import novelty_of
from fastdet.engine.recipe import choose_recipe
from fastdet.engine.scoring import ClassScore
from fastdet.engine.weights import load, save
from tests.data import shapes

QUICK = {"size": 64, "batch": 2, "device": "cpu", "precision": "float32"}


def recipe_of(novelty=1.0, **given):
    defaults = {"size": 416, "precision": "float32"}
    return choose_recipe(given, defaults, images=200, val_images=20, is_fine_tuning=True, ranks=1, novelty=novelty)


@pytest.fixture
def data(tmp_path):
    shapes.yolo(tmp_path / "my data", list(map(shapes.rows_of, range(2))), "train")
    shapes.yolo(tmp_path / "my data", [shapes.rows_of(5)], "val")
    return tmp_path / "my data"


@pytest.fixture
def start(tmp_path):
    save(models.build("yolox-nano", class_names=["Dog", "yeti"]), path := tmp_path / "start.safetensors")
    return path


def score_as(monkeypatch, module, aps):
    aps = iter(aps)

    def validate(detector, dataset, rank):
        ap = next(aps)
        return {"AP": ap}, [ClassScore(name, 1, 1, ap, ap, np.zeros(101)) for name in dataset.class_names]

    monkeypatch.setattr(f"fastdet.engine.{module}.validate", validate)


@pytest.mark.parametrize(
    ("is_known", "ap50", "amount"),
    [([True, True], 0.5, 0), ([True, True], 0.05, 1), ([True, True], 0.225, 0.5), ([False, True], 0.9, 0.5)],
)
def test_novelty_comes_from_new_classes_and_strange_images(data, is_known, ap50, amount):
    training = read_split(data, "train")  # one cat and three dogs
    scores = [ClassScore(name, 2, 2, ap50, ap50, np.zeros(101)) for name in training.class_names]
    assert novelty_of(training, is_known, scores).amount == pytest.approx(amount)


def test_less_to_learn_is_gentler_and_shorter():
    gentle, full = recipe_of(0.0), recipe_of()
    assert (full.lr, full.epochs, full.fixed_statistics) == (1e-3, 100, False)
    assert (gentle.lr, gentle.epochs, gentle.fixed_statistics) == (pytest.approx(1e-5), 30, True)
    assert recipe_of(0.0, lr=0.5, epochs=7, fixed_statistics=False).lr == 0.5


def test_given_epochs_are_not_shortened_unasked():
    flat = [{"AP": 0.5}] * 60
    assert (recipe := recipe_of(epochs=100)).after(flat) is recipe
    assert recipe_of(epochs=100, patience=10).after(flat).epochs == 11 + 15
    assert recipe_of().after(flat).epochs == 26 + 15
    assert recipe_of().after([{"AP": 0.0}] * 60).epochs == 100  # it has not begun to learn


@given(st.lists(st.floats(0, 1), min_size=100, max_size=100), st.integers(1, 30))
def test_a_schedule_is_shortened_once_and_keeps_its_final_phase(aps, patience):
    recipe, history = recipe_of(patience=patience), [{"AP": ap} for ap in aps]
    schedules = [recipe.after(history[:epochs]) for epochs in range(101)]
    final = schedules[-1]
    assert set(schedules) <= {recipe, final}
    assert final.final_epochs == recipe.final_epochs
    if final != recipe:
        begin = schedules.index(final)
        assert (final.is_final(begin), final.is_final(begin - 1)) == (True, False)
        assert final.learning_rate(begin + 0.1) == pytest.approx(recipe.lr * recipe.final_lr)


def test_the_starting_weights_stay_the_best_until_an_epoch_reaches_them(
    data, start, tmp_path, monkeypatch, capsys, caplog
):
    score_as(monkeypatch, "training", [0.6, 0.4])
    score_as(monkeypatch, "epochs", [0.3])
    run = engine.train(data, weights=start, out=tmp_path / "run", epochs=1, fixed_statistics=True, **QUICK)
    assert run.best_ap == engine.train(out=tmp_path / "run", resume=True).best_ap == 0.4
    before, best, last = (load(path).state_dict() for path in (start, run.best, run.last))
    name, statistic = "head.levels.0.reg.weight", next(name for name in reversed(before) if "running_mean" in name)
    assert torch.equal(best[name], before[name])
    assert not torch.equal(last[name], before[name])
    assert torch.equal(last[statistic], before[statistic])
    said = capsys.readouterr().err
    for line in f"yolox-nano, from {start}", "Device: cpu", "Size: 64 high", "predictors: dog. New: cat", "AP: 0.400":
        assert line in said
    assert "no epoch reached the starting weights' AP" in caplog.text


def test_a_run_that_has_stopped_improving_finishes_and_stays_finished(data, start, tmp_path, monkeypatch):
    score_as(monkeypatch, "training", [0.0, 0.0])
    score_as(monkeypatch, "epochs", [0.3, 0.3, 0.35])
    options = {"epochs": 9, "patience": 1, "final_epochs": 1, "eval_every": 1, **QUICK}
    run = engine.train(data, weights=start, out=tmp_path / "run", **options)
    assert ([row["epoch"] for row in run.history], run.best_ap) == ([1, 2, 3], 0.35)
    config = yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())
    assert run.history[-1]["lr"] == pytest.approx(config["lr"] * config["final_lr"])
    assert engine.train(out=tmp_path / "run", resume=True).history == run.history


def test_a_small_run_from_random_weights_says_so_first_and_last(data, tmp_path, caplog):
    engine.train(data, model="yolox-nano", out=tmp_path / "run", epochs=1, **QUICK)
    command = f"fastdet train '{data}' --model yolox-nano --weights coco"
    assert [command in message for message in caplog.messages] == [True, True]


def test_the_command_line_can_undo_both_defaults(tmp_path, monkeypatch):
    (config := tmp_path / "config.yaml").write_text("format_version: 2\ndata: x\nepochs: 100\npatience: 25")
    seen = []
    monkeypatch.setattr(cli, "_train", lambda options: seen.append(options) or 0)
    for more in ["--epochs", "200", "--fixed-statistics", "false"], []:
        cli.main(["train", "--config", str(config), "--out", "run", *more])
    assert seen == [
        {"data": "x", "out": "run", "epochs": 200, "fixed_statistics": False},
        {"data": "x", "out": "run", "epochs": 100, "patience": 25},
    ]
