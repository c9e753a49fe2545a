import torch

import fastdet


def assert_unchanged(framework, run, *, served, tolerance=1e-5):
    """`run()` gives the same stock and patched. `served` ends the name of each function that fastdet then served."""
    torch.manual_seed(0)
    expected = run()
    with fastdet.patch(framework) as patch:
        torch.manual_seed(0)
        actual = run()
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance / 10)
    assert sorted(name.rpartition(".")[2] for name in patch.calls) == sorted(served)
    return actual
