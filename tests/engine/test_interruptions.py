"""Training that is interrupted, killed, started twice or short of shared memory."""

import contextlib
import multiprocessing
import os
import shlex
import signal
import subprocess
import sys
import time

import pytest
import torch

from fastdet import engine
from fastdet.cli import main
from fastdet.data.batches import Sources
from fastdet.data.loading import load_batches
from fastdet.data.reading import read_split
from fastdet.engine.claims import claimed_folder
from fastdet.engine.learner import Learner
from tests.engine.steps import recipe_for
from tests.engine.test_training import QUICK, command
from tests.inputs import assert_identical

pytestmark = pytest.mark.usefixtures("fetched")


def interrupt():
    raise KeyboardInterrupt


def kill_a_worker():
    multiprocessing.active_children()[0].kill()
    time.sleep(30)  # torch's signal handler ends this


@pytest.mark.parametrize(
    ("mishap", "status", "said"), [(interrupt, 130, "interrupted"), (kill_a_worker, 1, "worker was killed")]
)
def test_a_stopped_run_prints_the_command_that_resumes_it(tmp_path, data, monkeypatch, capfd, mishap, status, said):
    out, step = tmp_path / "it's $HOME; a run", Learner.step
    monkeypatch.setattr(sys, "argv", ["fastdet"])
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "step", lambda *given: mishap() if given[-1] == 3 else step(*given))
        assert main(command(data, out, "--epochs", "2", "--workers", "2")[2:]) == status
    *_, message, advice = (printed := capfd.readouterr().err).splitlines()
    assert said in message
    assert "Traceback" not in printed
    assert not multiprocessing.active_children()
    assert advice.strip() == f"fastdet train --resume --out {shlex.quote(str(out))} --device cpu --workers 2"
    assert main(shlex.split(advice)[1:]) == 0
    assert "epoch 2/2" in capfd.readouterr().err


def test_a_running_command_holds_its_folder_and_its_orphans_do_not(tmp_path, data):
    arguments = [sys.executable, *command(data, out := tmp_path / "run", "--epochs", "1000", "--workers", "1")]
    with subprocess.Popen(arguments, start_new_session=True) as process:
        try:
            while not (out / "batch_1_1.jpg").exists():
                assert process.poll() is None
                time.sleep(0.01)
            os.killpg(process.pid, signal.SIGSTOP)  # so that the worker cannot notice, and end
            for options in {"resume": True}, {"data": data}:
                with pytest.raises(FileExistsError, match="is in use by another fastdet command"):
                    engine.train(out=out, **options)
            process.kill()
            process.wait()
            with claimed_folder(out):
                os.killpg(process.pid, 0)  # which raises unless the worker lives
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_without_shared_memory_the_batches_are_the_same(data, monkeypatch, caplog):
    def refuse(_):
        raise RuntimeError(
            "unable to allocate shared memory(shm) for file </torch_of_a_test>: No space left on device (28)"
        )

    sources = Sources(read_split(data, "train"), (64, 64), cache=False, masks=True)
    requests = list(recipe_for("yolox-nano", 4, batch=2, size=64).requests(0, 4, 0, 1))
    expected = list(load_batches(sources, 114, requests, 0))
    monkeypatch.setattr(torch.UntypedStorage, "share_memory_", refuse)
    found = list(load_batches(sources, 114, requests, 2))
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert_identical(found[0].images.stride(), expected[0].images.stride())
    assert caplog.text.count("--shm-size") == 1


@pytest.mark.parametrize("fails", [False, True])
def test_the_callers_settings_stay_as_they_were(tmp_path, data, monkeypatch, fails):
    step, tuning = Learner.step, []

    def noting_step(*arguments):
        tuning.append((torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic))
        return interrupt() if fails else step(*arguments)

    monkeypatch.setattr(Learner, "step", noting_step)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr("fastdet.data.memory._largest_kept", 0)
    with contextlib.suppress(KeyboardInterrupt):
        engine.Predictor(engine.train(data, out=tmp_path, **QUICK | {"epochs": 1}).last)
    assert set(tuning) == {(True, True)}
    assert (torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic) == (False, True)
    assert sys.modules["fastdet.data.memory"]._largest_kept == 0
