"""An option's value depends on its type alone, on the command line and in a config."""

import dataclasses
import shlex

import pytest
import yaml

from fastdet import cli
from fastdet.engine.recipe import choose_recipe
from fastdet.engine.run_folder import RunFolder


@pytest.fixture
def chosen(tmp_path, monkeypatch):
    """Give the options that a command would run with."""
    monkeypatch.chdir(tmp_path)
    for name in "_train", "_predict", "_evaluate":
        monkeypatch.setattr(cli, name, lambda options: options)

    def run(line, config=None):
        if config is not None:
            (tmp_path / "a.yaml").write_text(config, "utf-8")
            line += f" --config {tmp_path / 'a.yaml'}"
        return cli.main(shlex.split(line))

    return run


@pytest.mark.parametrize(
    ("command", "name", "typed", "written", "expected"),
    [
        (
            "eval a",
            "names",
            "no on 010 null 'a, b'",
            "[no, on, 010, 'null', 'a, b']",
            ["no", "on", "010", "null", "a, b"],
        ),
        ("eval a", "classes", "1.10", "1.10", ["1.10"]),
        ("eval a", "split", "010", "010", "010"),
        ("eval a", "device", "0", "0", "0"),
        ("eval a", "json", "", "Yes", True),
        ("train", "out", "2024_01", "2024_01", "2024_01"),
        ("train", "out", "2024-01-02", "2024-01-02", "2024-01-02"),
        ("train", "model", "no", "no", "no"),
        ("train", "lr", "1e-3", "1e-3", 0.001),
        ("train", "warmup", "1", "1", 1.0),
        ("train", "seed", "010", "010", 10),
        ("train", "workers", "0", "0", 0),
        ("train", "cache", "no", "no", False),
        ("train", "ssd", "true", "TRUE", True),
        ("train", "size", "640", "'640'", 640),
        ("train", "size", "[288,416]", "[288, 416]", (288, 416)),
        ("train", "scale", ".5,2", "(0.5, 2)", (0.5, 2.0)),
        ("train", "devices", "2", "2", 2),
        ("train", "devices", "[2]", "[2]", [2]),
        ("train", "devices", "2,3", "2,3", [2, 3]),
    ],
)
def test_a_value_goes_by_its_options_type(chosen, command, name, typed, written, expected):
    for options in chosen(f"{command} --{name} {typed}"), chosen(command, f"{name}: {written}"):
        assert repr(options[name]) == repr(expected)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ("score: 0,5", "score: '0,5' is not a number"),
        ("batch: 1.000", "is not a whole number"),
        ("agnostic: maybe", "is not true or false"),
        ("size: [1, 2, 3]", "is not a whole number, or a pair"),
        ("out: [a]", "is not text"),
        ("names: [null]", "in quotes"),
        ("max-detections: 1\nMax_Detections: 2", "max_detections twice"),
        ("- a", "must hold options"),
        pytest.param("size: " + "[" * 100_000, "nested more than", id="deep"),
    ],
)
def test_a_refused_config_names_the_cause(chosen, capsys, config, cause):
    assert chosen("eval a", config) == 1
    assert cause in capsys.readouterr().err


def test_a_deeply_nested_argument_is_refused_briefly(chosen, capsys):
    with pytest.raises(SystemExit, match="2"):
        chosen(f"eval a --size {'[' * 20_000}1,2{']' * 20_000}")
    assert len(capsys.readouterr().err) < 2000


def test_the_config_may_give_what_is_required(chosen, capsys):
    assert chosen("predict --weights b", "source: 007\nweights: a\nout:") == {
        "source": ["007"],
        "weights": "b",
        "out": "runs/predict",
    }
    with pytest.raises(SystemExit, match="2"):
        chosen("predict")
    assert "required: source, --weights" in capsys.readouterr().err


def test_a_runs_config_comes_back_as_it_was_written(tmp_path, chosen):
    given = {"lr": 1e-5, "size": (64, 96), "precision": "float32"}
    recipe = choose_recipe(given, {}, images=10, val_images=2, is_fine_tuning=False, ranks=1)
    config = {"data": "/猫/caf\udce9", "model": "null", **dataclasses.asdict(recipe)}
    (folder := RunFolder(tmp_path / "run")).begin(config)
    assert folder.read_config() | {"format_version": 2} == yaml.safe_load(folder.config.read_bytes())
    assert chosen(f"train --config {folder.config}").items() >= config.items()
