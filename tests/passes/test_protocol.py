import pytest
import torch
from torch import nn

import fxq
from tests.support import SmallResNet, images, mlp, noise, sqnr

NARROW = fxq.Scheme(fxq.Format(8, symmetric=True), fxq.Format(4), edge_bits=4)


class Percentiles(fxq.Pass):
    """Clips each activation where 99% of it lies."""

    def observers(self, graph):
        nodes = [op for op in graph.operations.values() if op.quantizer and not op.inputs[0].is_constant]
        self.seen = {node: [] for node in nodes}
        return {node.inputs[0]: lambda x, batch, own=own: own.append(batch.rows(x)) for node, own in self.seen.items()}

    def apply(self, graph, samples):
        for node, seen in self.seen.items():
            node.quantizer.set_range(*torch.cat(seen).quantile(torch.tensor([0.005, 0.995])))


class Ruin(fxq.Pass):
    def apply(self, graph, samples):
        graph.operations["head_linear"]["weight"].quantizer.scale.mul_(50)


def test_a_users_pass_observes_and_is_kept_if_it_helps():
    model, [unseen, *seen] = mlp(16, 16), noise(256, 16, count=9)
    plain, clipped = (
        fxq.quantize(model, seen, scheme=NARROW, effort="fast", passes=own) for own in ([], [Percentiles()])
    )
    assert "Refined by Percentiles." in clipped.summary()
    assert sqnr(model(unseen), clipped(unseen)) > sqnr(model(unseen), plain(unseen)) + 1


def test_a_pass_that_hurts_leaves_no_trace_even_if_it_writes_in_place():
    model, batches = SmallResNet(), images(8)
    plain, tried = (fxq.quantize(model, batches, passes=own) for own in ([], [Ruin()]))
    assert tried(batches[0]).equal(plain(batches[0])) and "did not lower the error: Ruin" in tried.summary()


def test_built_in_passes_go_by_name_and_stages_take_a_passs_samples():
    class Staged(fxq.Pass):
        def apply(self, graph, samples):
            return fxq.stages.round_with_feedback(graph, samples)

    model, batches = SmallResNet(), images(8)
    named, staged = (
        fxq.quantize(model, batches, scheme="w4a8", effort="fast", passes=[own]) for own in ("gptq", Staged())
    )
    assert "Refined by gptq." in named.summary() and named(batches[0]).equal(staged(batches[0]))


@pytest.mark.parametrize("passes", ["gptq", ["gtpq"], [Ruin], [print]])
def test_what_is_not_a_list_of_passes_is_refused(passes):
    with pytest.raises(fxq.FxqError, match="pass"):
        fxq.quantize(nn.Linear(4, 4), noise(8, 4), passes=passes)


@pytest.mark.filterwarnings("ignore::fxq.AccuracyWarning")
def test_fast_goes_on_with_a_ruined_model_unless_the_user_chose_the_passes():
    model, [unseen, *seen], sizes = mlp(8, 16, 8), noise(32, 8, count=9), torch.logspace(-2, 2, 16)
    model[0].weight.data *= sizes[:, None]
    model[0].bias.data *= sizes
    model[2].weight.data /= sizes
    mended, chosen = (fxq.quantize(model, seen, effort="fast", passes=passes) for passes in ([], ["mse"]))
    assert sqnr(model(unseen), mended(unseen)) > 25 > 15 > sqnr(model(unseen), chosen(unseen))
    assert "so 'balanced' was used" in mended.summary()
