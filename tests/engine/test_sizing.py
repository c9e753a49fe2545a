"""How a run fits itself to its machine: parts, workers, GPUs, and the operators of a step."""

import collections

import pytest
import torch
import yaml
from torch.utils._python_dispatch import TorchDispatchMode

from fastdet import cli, engine, models
from fastdet.engine import ranks, sizing
from fastdet.engine.epochs import Loop
from fastdet.engine.learner import Learner, Loss, autocast
from fastdet.engine.sizing import GIB
from tests.engine.steps import batch_of, recipe_for
from tests.inputs import assert_identical

CPU = torch.device("cpu")


def test_saved_bytes_follow_the_pixels_the_precision_and_frozen_stages():
    def saved(size=64, images=2, **options):
        learner = Learner(models.build("yolox-nano", 3), recipe_for("yolox-nano", **options), CPU)
        before = {name: tensor.clone() for name, tensor in learner.state().items()}
        count = sizing.saved_bytes(learner, batch_of(2, size, images))
        assert_identical(learner.state(), before)
        return count

    small, large = saved(), saved(128)
    assert (large / small, saved(images=4) / small) == pytest.approx((4, 2), rel=0.05)
    assert saved(128, precision="bfloat16") / large == pytest.approx(0.55, abs=0.05)
    assert saved(freeze=3) < 0.7 * small


@pytest.fixture
def parts_chosen(tmp_path, data, monkeypatch):
    """For a default batch of 8, of which an image saves 1 GiB at the largest size, 96 pixels."""

    def chosen(free_gib, **options):
        monkeypatch.setattr(sizing, "free_memory", lambda _: free_gib * GIB)
        options = {"model": "yolox-nano", "size": 64, "multi_scale": [1, 1.5], "device": "cpu"} | options
        engine.train(data, out=tmp_path, **options)
        return yaml.safe_load((tmp_path / "config.yaml").read_text())["accumulate"]

    monkeypatch.setattr(sizing, "saved_bytes", lambda _, batch: batch.images.numel() / (3 * 96**2) * GIB)
    monkeypatch.setattr(Loop, "run", lambda _, history: history.append({"AP": 0}))
    return chosen


@pytest.mark.parametrize(("free_gib", "parts"), [(80, 1), (12, 2), (6, 4), (3, 8), (0.5, 8)])
def test_parts_are_as_few_as_fit(parts_chosen, free_gib, parts):
    assert parts_chosen(free_gib) == parts


@pytest.mark.parametrize(("options", "parts"), [({"batch": 8}, 1), ({"accumulate": 2}, 2)])
def test_a_given_batch_or_accumulate_stands(parts_chosen, options, parts):
    assert parts_chosen(3, **options) == parts


def test_a_resumed_run_keeps_its_parts_on_another_gpu(parts_chosen):
    assert (parts_chosen(6), parts_chosen(80, resume=True)) == (4, 4)


def test_a_run_that_runs_out_of_memory_goes_on_in_more_parts(tmp_path, data, monkeypatch):
    step = Learner.step

    def step_on_a_gpu_that_fills(learner, parts, rate, updates):
        if (tmp_path / "state.safetensors").exists() and len(parts) == 1:
            raise torch.OutOfMemoryError
        return step(learner, parts, rate, updates)

    monkeypatch.setattr(Learner, "step", step_on_a_gpu_that_fills)
    with pytest.raises(torch.OutOfMemoryError, match="--resume with a higher --accumulate than 1"):
        engine.train(data, model="yolox-nano", out=tmp_path, size=64, batch=4, epochs=2, device="cpu")
    assert len(engine.train(out=tmp_path, resume=True, accumulate=2, device="cpu").history) == 2
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["accumulate"] == 2


@pytest.mark.parametrize(
    ("cores", "hosts", "accumulate", "workers"),
    [
        (32, "a", 4, 31),
        (1, "a", 4, 1),
        (64, "aaaa", 1, 15),
        (64, "aabb", 1, 31),
        (256, "a", 1, 34),  # each holds two parts of 64 images of 800 pixels, and 8 GiB is the limit
    ],
)
def test_workers_go_by_cores_and_memory(monkeypatch, cores, hosts, accumulate, workers):
    monkeypatch.setattr("joblib.cpu_count", lambda: cores)
    monkeypatch.setattr("platform.node", lambda: "a")
    monkeypatch.setattr(ranks.Rank, "gather", lambda *_: list(hosts))
    recipe = recipe_for("yolox-s", ranks=len(hosts), accumulate=accumulate)
    assert sizing.default_workers(recipe, ranks.Rank(0, len(hosts), torch.device("cuda"))) == workers
    assert sizing.default_workers(recipe, ranks.Rank(0, 1, CPU)) == 0


@pytest.fixture
def four_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)


@pytest.mark.parametrize(
    ("device", "devices", "chosen"),
    [
        ("cuda", 2, [0, 1]),
        ("cuda:0", "2", [0, 1]),
        ("cuda:2", 1, [2]),
        ("cuda", [3], [3]),
        ("cuda:2", (2, 3), [2, 3]),
        ("cuda", "3, 1", [3, 1]),
        ("cuda", "[2]", [2]),
        ("cpu", 2, [None, None]),
    ],
)
def test_devices_are_counted_or_listed(four_gpus, device, devices, chosen):
    assert [own.index for own in ranks.choose_devices(torch.device(device), devices)] == chosen


@pytest.mark.parametrize(
    ("device", "devices", "message"),
    [
        ("cuda:2", 2, "as in --devices 2,3"),
        ("cuda:1", [2, 3], "give only the list"),
        ("cpu", [0, 1], "give a number of processes"),
        ("cuda", 5, "there are 4"),
        ("cuda", [4], "there are 4"),
        *(("cuda", bad, "at least 1, or a list of different GPUs") for bad in (0, [], [1, 1], [-1], "a,b", "")),
    ],
)
def test_devices_that_cannot_be_meant_are_refused(four_gpus, device, devices, message):
    with pytest.raises(ValueError, match=message):
        ranks.choose_devices(torch.device(device), devices)


def test_under_torchrun_each_rank_takes_its_place_in_the_list(four_gpus, monkeypatch):
    for name, value in {"WORLD_SIZE": 4, "RANK": 3, "LOCAL_WORLD_SIZE": 2, "LOCAL_RANK": 1}.items():
        monkeypatch.setenv(name, str(value))
    entered = []
    monkeypatch.setattr(torch.cuda.device, "__enter__", lambda own: entered.append(own.idx))
    monkeypatch.setattr(torch.cuda.device, "__exit__", lambda *_: None)
    for name in "init_process_group", "destroy_process_group":
        monkeypatch.setattr(torch.distributed, name, lambda *_, **__: None)
    for device, devices, index in ("cuda", 1, 1), ("cuda:1", 1, 1), ("cuda", "2,3", 3):
        with ranks.joined(ranks.choose_devices(torch.device(device), devices)) as rank:
            assert (rank, entered.pop()) == ((3, 4, torch.device("cuda", index)), index)
    for device, devices, message in ("cuda:2", 1, "--devices 2,3"), ("cuda", [1, 2, 3], "one GPU for each process"):
        with pytest.raises(ValueError, match=message):
            ranks.choose_devices(torch.device(device), devices)


@pytest.mark.parametrize("text", ["2,3", "[2,3]"])
def test_the_command_takes_a_list_of_gpus(tmp_path, capsys, text):
    assert cli.main(["train", "data", "--out", str(tmp_path), "--device", "cpu", "--devices", text, "--compile"]) == 1
    assert "devices lists the GPUs [2, 3]" in capsys.readouterr().err


class Operators(TorchDispatchMode):
    """Counts all but views and allocations, which launch nothing."""

    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view and "empty" not in operator.__name__ and operator.namespace != "profiler":
            self.counts[operator.__name__] += 1
        return operator(*args, **kwargs or {})


def test_the_operators_of_a_yolox_s_step():
    learner, part = Learner(models.build("yolox-s"), recipe_for("yolox-s", precision="bfloat16"), CPU), batch_of(2, 32)
    with Operators() as model:
        with autocast(CPU, "bfloat16"):
            losses = Loss(learner.detector)(part)
        torch.stack(list(losses.values())).sum().backward()
    learner.optimizer.zero_grad()
    added = []
    for parts in 1, 4:
        with Operators() as step:
            learner.step([part] * parts, 1e-4, 1)
        added.append(step.counts.total() - parts * model.counts.total())
    assert model.counts.total() <= 822
    assert added == [5, 18]
