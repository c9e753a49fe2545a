"""For torchrun: `DATA WEIGHTS OUT` trains, and leaves in OUT what each rank detected and was told."""

import json
import os
import sys
from pathlib import Path

from fastdet import engine
from fastdet.engine import validation

SCORE = 0.04  # above all that the weights give a blank image


def main(data, weights, out):
    detect_all, score, notes = validation.detect_all, validation.score, {"scorings": 0}

    def detect_and_count(dataset, detector, images, limit, options):
        found = detect_all(dataset, detector, images, limit, options | {"score": SCORE})
        notes.update(images=len(images), detections=len(found.scores))
        return found

    def score_and_count(*arguments):
        notes["scorings"] += 1
        return score(*arguments)

    validation.detect_all, validation.score = detect_and_count, score_and_count
    run = engine.train(data, weights=weights, out=Path(out, "run"), epochs=1, batch=2, lr=1e-6, freeze=5, device="cpu")
    Path(out, f"{os.environ['RANK']}.json").write_text(json.dumps(notes | run.history[-1]))


if __name__ == "__main__":
    main(*sys.argv[1:])
