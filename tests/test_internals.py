"""What `fxq._support.internals` assumes of PyTorch, and that no other module assumes anything."""

import re
import traceback
from pathlib import Path

import pytest
import torch
from torch import fx, nn
from torch.export import Dim
from torch.utils.checkpoint import checkpoint

import fxq
from fxq._support import internals
from fxq._support.deferred import Deferred
from fxq.onnx.exporter_patches import exporting_quickly
from tests.support import Lambda

aten = torch.ops.aten
SOURCES = sorted(Path(fxq.__file__).parent.rglob("*.py"))


def users_of(pattern):
    return {file for file in SOURCES if re.search(pattern, file.read_text(encoding="utf-8"))}


def exported(module, *inputs):
    dynamic = [dict.fromkeys(range(x.dim()), Dim.AUTO) for x in inputs]
    program = torch.export.export(module, inputs, dynamic_shapes=dynamic, strict=False)
    return program.graph.find_nodes(op="placeholder")[-1].meta["val"]


def test_two_modules_reach_into_pytorch():
    private = r"torch(\.\w+)*\._[a-zA-Z]|from torch[\w.]* import _|fx\.experimental"
    private += r"|\._(schema|opname|erased|version)\b(?! import)"
    assert {file.name for file in users_of(private)} == {"internals.py", "exporter_patches.py"}


def test_only_the_ir_reaches_its_nodes():
    assert {file.parent.name for file in users_of(r"\._node\b")} == {"ir"}


def test_operators_tell_their_names_and_aliasing():
    assert [p.name for p in internals.schema_of(aten.relu.default).arguments] == ["self"]
    assert internals.operator_name(aten.add.Tensor) == "add" and internals.operator_name(len) == ""
    assert internals.may_return_view(aten.t.default) and not internals.may_return_view(aten.relu.default)


def test_operators_are_found_by_name():
    assert aten.add.Tensor in internals.aten_overloads("add") and not internals.aten_overloads("nothing")
    assert {"conv2d", "relu_"} <= internals.aten_names()
    assert internals.has_kernel(aten.add.Tensor) and not internals.has_kernel(aten.add.int)


def test_a_custom_operator_gives_its_overload():
    operator = torch.library.custom_op("internals::same", torch.clone, mutates_args=(), schema="(Tensor x) -> Tensor")
    assert internals.as_overload(operator) is internals.as_overload(torch.ops.internals.same) is not None
    assert internals.as_overload(len) is None


def test_a_node_knows_that_it_was_erased():
    node = (graph := fx.Graph()).placeholder("x")
    assert not internals.is_erased(node)
    graph.erase_node(node)
    assert internals.is_erased(node)


def test_writes_are_counted_through_views():
    before = internals.writes_to(tensor := torch.ones(2))
    tensor[0].zero_()
    assert internals.writes_to(tensor) > before


def test_containers_are_taken_apart():
    assert internals.is_container(dict) and not internals.is_container(nn.Module)
    assert internals.tree_leaves(internals.tree_map_only(int, str, {"a": [1, 2.0]})) == ["1", 2.0]


def test_wrappers_and_norms_are_known():
    assert internals.uncompiled(torch.compile(model := nn.ReLU(), backend="eager")) is model
    assert all(issubclass(cls, internals.NormWithStatistics) for cls in (nn.SyncBatchNorm, nn.InstanceNorm1d))


def test_fake_tensors_take_no_memory_and_may_have_unknown_sizes():
    with internals.fake_tensors():
        assert torch.empty(1 << 50).shape == (1 << 50,)
        size = torch.empty(internals.unknown_number()).shape[0]
        with pytest.raises(internals.GuardOnDataDependentSymNode):
            bool(size > 3)
    assert internals.example_of(size) is None


def test_sizes_have_examples_expressions_and_guards():
    class Long(nn.Module):
        def forward(self, x):
            return x + 1 if x.shape[0] % 3 == 0 else x

    example = exported(Long(), torch.ones(6))
    symbol = str(internals.expression_of(example.shape[0]))
    assert internals.example_of(example.shape[0]) == 6 and internals.expression_of(6) is None
    guards = [internals.as_python(guard) for guard in internals.size_guards(example)]
    assert [all(eval(guard, {symbol: size}) for guard in guards) for size in (9, 10)] == [True, False]


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_a_single_sample_and_a_recurrent_length_stay_dynamic(layer):
    with internals.keeping_axes_dynamic():
        batch, length, _ = exported(layer(3, 3, batch_first=True), torch.ones(1, 5, 3)).shape
    assert internals.expression_of(batch) is not None and internals.expression_of(length) is not None


def test_a_failed_requirement_raises_and_a_sure_one_is_known():
    with pytest.raises(RuntimeError, match="too short"):
        internals.require(False, "too short")
    size = exported(nn.ReLU(), torch.ones(6)).shape[0]
    assert internals.statically_known_true(size >= 0) and not internals.statically_known_true(size == 6)
    assert internals.may_be_negative(size - 2) and not internals.may_be_negative(size - 1)


def test_the_private_transforms_and_packings_are_the_public_ones():
    x, lengths = torch.randn(3, 2, 4), torch.tensor([3, 2])
    torch.testing.assert_close(internals.fft_of_complex(x.cfloat(), [2], 0, True), torch.fft.fft(x))
    packed = internals.pack_padded(x, lengths, False)
    assert packed[0].equal(nn.utils.rnn.pack_padded_sequence(x, lengths).data)
    assert internals.pad_packed(*packed, False, 0.0, 3)[1].equal(lengths)


def test_a_ceil_mode_pool_keeps_no_guard_on_its_last_window():
    with internals.keeping_axes_dynamic():
        example = exported(nn.AvgPool2d(2, 3, 1, ceil_mode=True), torch.ones(2, 2, 9, 9))
    guards, symbols = internals.size_guards(example), [internals.expression_of(size) for size in example.shape]
    assert all(guard.subs(dict.fromkeys(filter(None, symbols), size)) for guard in guards for size in range(7, 13))


def test_a_tensor_without_storage_sends_its_operators_to_its_class():
    lazy = Deferred.of(lambda: torch.arange(6.0).view(2, 3), (2, 3), torch.float32, torch.device("cpu"))
    assert type(lazy.sum()) is torch.Tensor and lazy.sum() == 15 and type(lazy.detach()) is Deferred


def test_the_active_modes_are_listed_innermost_last():
    with torch.overrides.BaseTorchFunctionMode() as outer, torch.overrides.BaseTorchFunctionMode() as inner:
        assert internals.function_modes()[-2:] == [outer, inner]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_shows_what_it_will_run_again(reentrant):
    found, passes = [], []

    def function(values):
        passes.append(internals.is_in_backward())
        frames = (frame for frame, _ in traceback.walk_stack(None))
        found.extend(getattr(*own) for own in map(internals.recomputation, frames) if own and not passes[-1])
        return values.sin()

    checkpoint(function, torch.ones(2, requires_grad=True), use_reentrant=reentrant).sum().backward()
    assert passes == [False, True] and len(found) == 1 and callable(found[0])


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_function_knows_that_it_may_run_again(reentrant):
    def function(values):
        answers.append(internals.may_be_recomputed())
        return values.sin()

    answers = []
    function(checkpoint(function, torch.ones(2, requires_grad=True), use_reentrant=reentrant))
    assert answers == [True, False]


def test_the_fused_quantizer_rounds_ties_to_even_and_tells_what_it_clipped():
    grid = torch.ones(1), torch.tensor([1], dtype=torch.int32), torch.ones(1, dtype=torch.int64)
    steps, is_inside = internals.fake_quantize_with_mask(torch.tensor([-1.5, 0.5, 1.5, 2.5, 2.6]), *grid, 0, 3)
    assert steps.tolist() == [-1, 0, 2, 2, 2] and is_inside.tolist() == [False, True, True, True, False]


def test_a_module_shows_its_hooks():
    module = nn.ReLU()
    module.register_forward_pre_hook(print)
    module.register_full_backward_hook(repr)
    assert internals.hooks_of(module) == [print, repr]


def test_tests_of_sizes_and_of_values_reach_a_hook_that_is_then_gone():
    class Branching(nn.Module):
        def forward(self, x):
            return x + 1 if x.shape[0] % 3 and x.sum() > 0 else x

    seen, before = [], (torch.SymBool.__bool__, nn.Module.__call__)

    def decide(test, frame):
        return (seen.append(isinstance(test, torch.Tensor)) or True) if frame.f_code.co_name == "forward" else None

    with internals.deciding_tests(decide), internals.redirecting_calls(nn.ReLU(), nn.ReLU()):
        example = exported(Branching(), torch.ones(6))
    assert seen == [False, True] and not internals.size_guards(example)
    assert (torch.SymBool.__bool__, nn.Module.__call__) == before


def test_the_patches_to_the_exporter_change_no_file():
    def mixing(_, x):
        counts = x.argsort()
        return ((x + counts).softmax(-1) * 2).reshape(-1), (counts / 2).mT @ x, x.where(counts > 1, 0)

    def written():
        program = torch.onnx.export(Lambda(mixing), (x,), dynamic_shapes=[{0: Dim.AUTO}], optimize=False)
        values = [(node.op_type, node.outputs[0].type, str(node.outputs[0].shape)) for node in program.model.graph]
        return values, [result.tolist() for result in program(x)]

    x = torch.randn(3, 4)
    with exporting_quickly():
        patched = written()
    assert patched == written() and "Cast" in {type for type, *_ in patched[0]}


def test_listing_operators_once_loses_no_decomposition():
    with internals.listing_operators_once():
        found = torch.export.default_decompositions().materialize()
    assert found.keys() == torch.export.default_decompositions().materialize().keys()
