"""Code that asks how many rows it has selected. A row is a box, a score and a class."""

import pytest
import torch
from torchvision.ops import batched_nms, nms

import fxq
from tests.support import Lambda, export_float, run


def rows(least_score=0.0, most_score=1.0):
    corners, scores = 20 * torch.rand(12, 2), torch.empty(12, 1).uniform_(least_score, most_score)
    return torch.cat([corners, corners + 10, scores, torch.randint(2, (12, 1))], 1)


def returns_early(m, x):
    x = x[x[:, 4] > 0.5]
    if len(x) == 0:
        return torch.empty(0)
    return x[batched_nms(x[:, :4], x[:, 4], x[:, 5], 0.3)]


def limits_its_candidates(m, x):
    x = x[x[:, 4] > 0.5]
    if x.shape[0] > 8:
        x = x[x[:, 4].argsort(descending=True)[:8]]
    return x[nms(x[:, :4], x[:, 4], 0.3)]


def skips_absent_classes(m, x):
    kept = [x[:0]]
    for label in range(2):
        if (chosen := (x[:, 5] == label) & (x[:, 4] > 0.5)).any():
            kept.append(x[chosen][nms(x[chosen, :4], x[chosen, 4], 0.3)])
    return torch.cat(kept)


def falls_back_on_the_best(m, x):
    kept = x[x[:, 4] > 0.1]
    return kept if kept.numel() else x[x[:, 4].topk(1).indices]


def treats_few_otherwise(m, x):
    kept = x[x[:, 4] > 0.1]
    return kept if kept.size(0) > 2 else -kept


def gives_none(m, x):
    return x[x[:, 4] > 0.1] if (x[:, 4] > 0.1).sum() > 0 else None


def suppresses_in_a_loop(m, x):
    kept, x = [], x[x[:, 4] > 0.5]
    while x.numel() > 0:
        kept.append(x[:1])
        x = x[(x[:, 0] - x[:1, 0]).abs() > 5]
    return torch.cat(kept)


@pytest.mark.parametrize("forward", [returns_early, limits_its_candidates, skips_absent_classes])
@pytest.mark.sampled(3)
def test_a_shortcut_that_changes_nothing_is_no_branch(forward, path):
    export_float(model := Lambda(forward), rows(), path)
    for x in (rows(), rows(least_score=0.6), rows(most_score=0.4)):
        torch.testing.assert_close(run(path, x)[0].flatten(), model(x).flatten())


@pytest.mark.parametrize("forward", [falls_back_on_the_best, treats_few_otherwise, gives_none, suppresses_in_a_loop])
def test_one_that_changes_the_result_is_refused(forward):
    with pytest.raises(fxq.FxqError, match=r"depends on the values.*test_shortcuts\.py"):
        fxq.trace(Lambda(forward), rows(least_score=0.2))
    assert "len" not in globals()
