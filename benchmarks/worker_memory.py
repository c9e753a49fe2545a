"""`DATA START_METHOD` prints the bytes of the labels, and each loader worker's private bytes after many samples.

A process of its own, so that what the workers inherit is only the data set.
"""

import itertools
import json
import multiprocessing
import re
import sys
from pathlib import Path

from fastdet.data.batches import Sources
from fastdet.data.loading import load_batches
from fastdet.data.reading import read_for_training
from fastdet.engine.recipe import choose_recipe

SAMPLES, WORKERS, BATCH, SIZE = 8000, 2, 16, 64


class CopiedSources(Sources):
    """The usual fault, to show that the measure sees it: reading a Python object writes to its page."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.objects = [self.rows[start:end].tolist() for start, end in itertools.pairwise(self.row_starts.tolist())]

    def __getitem__(self, index):
        sum(map(sum, self.objects[index]))
        return super().__getitem__(index)


def private_bytes(process):
    text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
    return 1024 * int(re.search(r"Private_Dirty: +(\d+)", text)[1])


def main(data, start_method, kind=Sources):
    multiprocessing.set_start_method(start_method)
    training, validation, _ = read_for_training(data)
    sources = kind(training, (SIZE, SIZE), cache=False)
    del training  # as a run does; it keeps the validation split
    given, defaults = {"batch": BATCH, "epochs": 300, "mixup": 1}, {"size": SIZE, "precision": "float32"}
    recipe = choose_recipe(
        given, defaults, images=sources.count, val_images=len(validation.image_ids), is_fine_tuning=False, ranks=1
    )
    requests = (request for epoch in range(200) for request in recipe.requests(epoch, sources.count, 0, 1))
    batches = load_batches(sources, 114, requests, WORKERS)
    samples = sum(len(batch.images) for batch in itertools.islice(batches, SAMPLES // BATCH))
    assert samples == SAMPLES
    workers = list(map(private_bytes, multiprocessing.active_children()))
    print(json.dumps({"labels": sources.rows.nbytes + sources.paths.joined.nbytes, "workers": workers}))


if __name__ == "__main__":
    main(*sys.argv[1:3], *[CopiedSources] * ("--copied" in sys.argv))
