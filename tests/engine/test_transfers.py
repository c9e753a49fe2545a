"""The order of uploads, work and downloads, on a stand-in for a GPU."""

import functools
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdet import engine, models
from fastdet.contract.postprocess import Detections
from fastdet.data.sources import File, Frame
from fastdet.engine.runners import Runner
from fastdet.engine.transfers import CudaTransfers
from fastdet.models.detector import Description, MaskedDetections
from tests.engine import stand_in_gpu
from tests.engine.stand_in_gpu import StandInGpu

CPU, SECOND_GPU = torch.device("cpu"), torch.device("cuda", 1)
DESCRIPTION = Description("yolox-nano", {}, ("a", "b", "c"), models.Preprocessing((32, 32)), 0.01, 0.65)
both_orders = pytest.mark.parametrize("uploads_race", [False, True])


def network(images):
    """Up to three detections with masks, all of which follow from the pixels."""
    pixels = images[:, 0, 0, :3].float()  # [B, 3]
    boxes = (pixels / 32)[..., None] + torch.tensor([2, 2, 12, 12])
    labels, masks = pixels.long() % 3, images[:, :, :28, :28] / 255
    return [boxes, pixels / 255, labels, labels, labels[:, 0] + 1, masks]


def predictor_on(device, monkeypatch, run, **options):
    def detect(images, **_):
        *fields, masks = run(images)
        return MaskedDetections.of(Detections(*fields), masks)

    runner = Runner(DESCRIPTION, detect, None, {}, device)
    monkeypatch.setattr("fastdet.engine.predictor.open_runner", lambda *_: runner)
    return engine.Predictor("unused", device="cpu", **options)


def frame(number):
    """Frames 4 to 7 are unreadable, which fills a whole batch."""
    if 4 <= number < 8:
        return Frame(File(Path(str(number)), ""), None, error="unreadable")
    return Frame(File(Path(str(number)), ""), np.random.default_rng(number).integers(256, size=(48, 48, 3), dtype="u1"))


def detect(predictor, numbers):
    return (found for _, found in predictor.detect(functools.partial(frame, number) for number in numbers))


def plain(found):
    masks = [mask.array().tobytes() for mask in found.masks or ()]
    return found.path, found.error, found.boxes.tolist(), found.scores.tolist(), found.labels.tolist(), masks


def on_stand_in(monkeypatch, uploads_race=False, **options):
    gpu = StandInGpu(monkeypatch, uploads_race=uploads_race)
    return gpu, predictor_on(SECOND_GPU, monkeypatch, functools.partial(gpu.kernel, "network", network), **options)


def matches_the_cpu(monkeypatch, uploads_race, **options):
    expected = list(map(plain, detect(predictor_on(CPU, monkeypatch, network, **options), range(17))))
    assert sum(len(found[2]) for found in expected) >= 13
    gpu, predictor = on_stand_in(monkeypatch, uploads_race, **options)
    with gpu:
        found = list(detect(predictor, range(17)))  # all are kept while later batches reuse the buffers
    return list(map(plain, found)) == expected


@both_orders
@pytest.mark.parametrize("options", [{"batch": 1}, {"batch": 2}, {"batch": 3, "tile": 32}, {"batch": 32}])
def test_the_results_are_the_cpus_and_in_order(monkeypatch, uploads_race, options):
    assert matches_the_cpu(monkeypatch, uploads_race, **options)


@pytest.mark.parametrize(
    ("owner", "name", "fault", "uploads_race"),
    [
        (stand_in_gpu.Stream, "wait_stream", lambda *_: None, False),
        (stand_in_gpu.Event, "synchronize", lambda *_: None, False),
        (StandInGpu, "record_stream", lambda *_: None, True),
        (CudaTransfers, "host_buffer", functools.cache(CudaTransfers.host_buffer), False),
    ],
)
def test_a_missing_wait_or_an_early_reuse_shows(monkeypatch, owner, name, fault, uploads_race):
    monkeypatch.setattr(owner, name, fault)
    monkeypatch.setattr(stand_in_gpu, "POISON", 0)  # so that it gives wrong results, not labels out of range
    assert not matches_the_cpu(monkeypatch, uploads_race, batch=2)


def test_the_next_batch_is_launched_before_the_last_is_awaited(monkeypatch):
    gpu, predictor = on_stand_in(monkeypatch, batch=1)
    launch = ["upload", "network", "pack", "download"]
    with gpu:
        stream = detect(predictor, range(3))
        next(stream)
        assert gpu.log == [*launch, *launch, "wait"]
        assert gpu.index == 0  # the caller's device, between results
        assert torch.is_grad_enabled()
        list(stream)
        assert gpu.log == [*launch, *launch, "wait", *launch, "wait", "wait"]
        gpu.log.clear()
        predictor(frame(0).pixels)
        assert gpu.log == [*launch, "wait"]


def test_the_cpu_runs_no_batch_ahead(monkeypatch):
    batches = []
    predictor = predictor_on(CPU, monkeypatch, lambda images: batches.append(images) or network(images), batch=1)
    next(detect(predictor, range(3)))
    assert len(batches) == 1


@both_orders
def test_memory_does_not_grow_with_the_stream_or_the_results_kept(monkeypatch, uploads_race):
    gpu, predictor = on_stand_in(monkeypatch, uploads_race, batch=2)
    with gpu:
        stream = detect(predictor, range(8, 10**9))
        kept = [next(stream) for _ in range(10)]
        blocks = len(gpu.blocks)
        kept += [next(stream) for _ in range(30)]
    assert len(gpu.blocks) == blocks


@both_orders
def test_streams_of_one_predictor_may_interleave_or_be_abandoned(monkeypatch, uploads_race):
    expected = list(map(plain, detect(predictor_on(CPU, monkeypatch, network), range(8, 20))))
    gpu, predictor = on_stand_in(monkeypatch, uploads_race, batch=2)
    with gpu:
        next(detect(predictor, range(30, 40)))
        pairs = list(zip(detect(predictor, range(8, 14)), detect(predictor, range(14, 20)), strict=True))
    assert [plain(pair[side]) for side in range(2) for pair in pairs] == expected


@settings(max_examples=30)
@given(
    st.lists(
        st.tuples(
            st.sampled_from([torch.uint8, torch.float16, torch.float32, torch.int64]),
            st.lists(st.integers(0, 3), max_size=3),
        ),
        min_size=1,
        max_size=5,
    )
)
def test_any_results_survive_the_packing(layouts):
    expected = [torch.randint(100, shape).to(dtype) for dtype, shape in layouts]
    with pytest.MonkeyPatch.context() as monkeypatch, StandInGpu(monkeypatch, uploads_race=False) as gpu:
        transfers = CudaTransfers(SECOND_GPU)
        work = functools.partial(gpu.kernel, "network", lambda _: expected)
        found = transfers.launch(work, transfers.host_buffer(1))()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
