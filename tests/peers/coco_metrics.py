import contextlib
import io


def pycocotools_metrics(annotations, results, limit=100, kind="bbox"):
    """Give its evaluator, after a run on the two files."""
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(str(annotations))
        truth.dataset.setdefault("info", {})
        evaluator = COCOeval(truth, truth.loadRes(str(results)), kind)
        evaluator.params.maxDets = [1, 10, limit]
        evaluator.evaluate()
        evaluator.accumulate()
        evaluator.summarize()
    return evaluator
