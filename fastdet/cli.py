"""The `fastdet` command."""

import argparse
import contextlib
import json
import logging
import os
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

# The extra that brings each module.
_EXTRAS = dict.fromkeys(
    (
        "cv2",
        "docstring_parser",
        "filelock",
        "hotcoco",
        "joblib",
        "lxml",
        "matplotlib",
        "msgspec",
        "PIL",
        "rich",
        "safetensors",
        "tensorboard",
        "timm",
        "torchvision",
        "yaml",
    ),
    "train",
)
_EXTRAS |= dict.fromkeys(("onnx", "onnxruntime", "onnxscript"), "export")

_UNSTORED_OPTIONS = "device", "devices", "workers", "cache"  # with --compile, what a resumed run must be told again
_PREDICTING_KEEPS = 32 << 20  # bytes in a freed block; as far as glibc would go by itself


def main(arguments: Sequence[str] | None = None) -> int:
    logging.basicConfig(format="%(name)s: %(message)s")
    try:
        return _run(sys.argv[1:] if arguments is None else arguments)
    except ModuleNotFoundError as error:
        if not (extra := _EXTRAS.get(str(error.name).partition(".")[0])):
            raise
        problem = f'{error.name} is missing; in fastdet\'s checkout, run: pip install ".[{extra}]"'
    except (ValueError, OSError, FloatingPointError) as error:
        problem = str(error)
    except KeyboardInterrupt:
        return 130
    sys.stderr.write(f"fastdet: error: {problem}\n")  # in one piece, since several ranks may write at once
    return 1


def _run(arguments: Sequence[str]) -> int:
    from fastdet import engine
    from fastdet.engine.options import Options

    commands: dict[str, tuple[Callable[..., Any], Callable[[dict[str, Any]], int]]] = {
        "train": (engine.train, _train),
        "check": (engine.check, _check),
        "assign": (engine.assign, _assign),
        "predict": (engine.predictions, _predict),
        "eval": (engine.evaluate, _evaluate),
        "export": (engine.export, _export),
    }
    parser = argparse.ArgumentParser(prog="fastdet", description="Train, run, score and export object detectors.")
    subcommands, options = parser.add_subparsers(dest="command", required=True), {}
    for name, (function, _) in commands.items():
        shared = engine.Recipe if name == "train" else engine.Predictor.__init__
        options[name] = Options(function, shared, with_json=name in ("eval", "check"))
        summary = options[name].summary
        options[name].add_to(subcommands.add_parser(name, help=summary, description=summary))
    parsed = parser.parse_args(arguments)
    _, run = commands[parsed.command]
    chosen = options[parsed.command].chosen(parsed, subcommands.choices[parsed.command])
    if parsed.command == "train":
        engine.keep_freed_memory()
    elif parsed.command in ("predict", "eval"):
        engine.keep_freed_memory(_PREDICTING_KEEPS)
    with _with_out(parsed.command, chosen) as chosen:
        return run(chosen)


@contextlib.contextmanager
def _with_out(command: str, options: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Give a new folder to a command that needs one."""
    from fastdet.engine.claims import new_run

    if "out" in options or command in ("check", "export"):
        yield options
    elif command == "train" and (options.get("resume") or "WORLD_SIZE" in os.environ):
        raise ValueError("give the run's folder as --out")  # each rank would make its own
    else:
        with new_run(command) as out:
            yield options | {"out": str(out)}


def _train(options: dict[str, Any]) -> int:
    from fastdet.engine import train
    from fastdet.engine.files import NO_ROOM

    try:
        run = train(**options)
    except KeyboardInterrupt:
        if advice := _how_to_resume(options):
            print(f"\nfastdet: interrupted{advice}", file=sys.stderr)
        raise
    except OSError as error:
        if error.errno not in NO_ROOM and "go on with --resume" not in str(error):
            raise
        raise OSError(f"{error}{_how_to_resume(options)}") from error
    if os.environ.get("RANK", "0") == "0":
        print(f"Saved {run.last}, and {run.best}" + ("" if run.best_ap is None else f" with AP {run.best_ap:.3f}"))
    return 0


def _how_to_resume(options: dict[str, Any]) -> str:
    """Give the end of a message, whose last line can be pasted into a shell; or nothing if no run has begun."""
    from fastdet.engine.run_folder import RunFolder

    folder = RunFolder(Path(options["out"]).expanduser().absolute())
    if not folder.has_run() or os.environ.get("RANK", "0") != "0":
        return ""
    arguments = ["train", "--resume", "--out", str(folder.path)]
    for name in _UNSTORED_OPTIONS:
        arguments += [f"--{name}", str(options[name])] if name in options else []
    arguments += ["--compile"] if options.get("compile") else []
    if "WORLD_SIZE" in os.environ:
        return f". To go on, give torchrun its options as before, and then:\n  -m fastdet {shlex.join(arguments)}"
    program = [sys.executable, "-m", "fastdet"] if Path(sys.argv[0]).name == "__main__.py" else ["fastdet"]
    return f". To go on:\n  {shlex.join(program + arguments)}"


def _check(options: dict[str, Any]) -> int:
    from fastdet.engine import check
    from fastdet.engine.tables import print_report

    report = check(options["data"], options.get("format"))
    if options.get("json"):
        print(json.dumps(report.as_json()))
    else:
        print_report(report)
    return int(any(problem.is_error for problem in report.problems))


def _assign(options: dict[str, Any]) -> int:
    from fastdet.engine import assign
    from fastdet.engine.tables import print_assignment

    print_assignment(assign(**options))
    print(f"Saved in {options['out']}")
    return 0


def _predict(options: dict[str, Any]) -> int:
    from fastdet.engine import predictions

    found = read = unreadable = 0
    for prediction in predictions(**options):
        found += len(prediction)
        read += not prediction.error
        unreadable += bool(prediction.error)
    print(
        f"{found} detections in {read} images, saved in {options['out']}"
        + (f"; {unreadable} files were unreadable" if unreadable else "")
    )
    return 0 if read else 1


def _evaluate(options: dict[str, Any]) -> int:
    from fastdet.engine import evaluate
    from fastdet.engine.tables import print_evaluation

    as_json = options.pop("json", False)
    evaluation = evaluate(**options)
    if as_json:
        print(json.dumps(evaluation.as_json()))
    else:
        print_evaluation(evaluation)
    print(f"Saved in {options['out']}", file=sys.stderr)
    return 0


def _export(options: dict[str, Any]) -> int:
    from fastdet.engine import export

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    print(f"Saved {export(**options)}")
    return 0
