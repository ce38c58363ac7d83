"""PyTorch's private interface, apart from its ONNX exporter's. `tests/test_internals.py` holds each assumption."""

import copyreg
import pkgutil
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from types import FrameType
from typing import Any
from unittest.mock import patch

import sympy  # type: ignore[import-untyped]
import torch
import torch.utils.checkpoint
from torch import Tensor, _guards, _meta_registrations, fx, nn
from torch._export import utils as export_utils
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.export import _patches
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv, statically_known_true
from torch.utils._pytree import SUPPORTED_NODES, tree_leaves, tree_map_only, tree_unflatten
from torch.utils._sympy.printers import PythonPrinter

from fxq._support.result_shapes import RESULT_SHAPES, end_padding
from fxq._support.threads import silenced

__all__ = [
    "GuardOnDataDependentSymNode",
    "OpOverload",
    "statically_known_true",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
]

_module_call, _module_getattr = nn.Module._wrapped_call_impl, nn.Module.__getattr__

NormWithStatistics = nn.modules.batchnorm._NormBase
fft_of_complex = torch.ops.aten._fft_c2c
no_torch_function = torch._C._disabled_torch_function_impl
int_mm, int8_weight_mm = torch._int_mm, torch._weight_int8pack_mm
pack_int4_on_cpu, int4_mm_on_cpu = torch._convert_weight_to_int4pack_for_cpu, torch._weight_int4pack_mm_for_cpu
pack_int4_on_cuda, int4_mm_on_cuda = torch._convert_weight_to_int4pack, torch._weight_int4pack_mm
copy_each = torch._foreach_copy_
fake_quantize_with_mask = torch._fake_quantize_per_tensor_affine_cachemask_tensor_qparams
pack_padded, pad_packed = torch._pack_padded_sequence, torch._pad_packed_sequence


def _pickled_by_name(operator: Any) -> tuple[Any, ...]:
    name = operator if isinstance(operator, OpOverload) else f"higher_order.{operator.name()}"
    return pkgutil.resolve_name, (f"torch:ops.{name}",)


# Graphs and the models made of them hold operators, which PyTorch cannot pickle.
for _kind in (OpOverload, type(torch.ops.higher_order.cond), type(torch.ops.higher_order.while_loop)):
    copyreg.pickle(_kind, _pickled_by_name)


def onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """It has no derivative."""
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise(input, weight.contiguous(), bias, "none", [], "")


def schema_of(operator: OpOverload) -> torch.FunctionSchema:
    return operator._schema


def operator_name(target: object) -> str:
    """Without its namespace and overload; empty for what is not an operator."""
    return getattr(target, "_opname", "")


def may_return_view(target: object) -> bool:
    return isinstance(target, OpOverload) and any(result.alias_info for result in target._schema.returns)


def as_overload(operator: object) -> OpOverload | None:
    """What `torch.library.custom_op` returned, or a name in `torch.ops`, as the operator that graphs call."""
    found = getattr(operator, "_opoverload", operator)
    found = getattr(found, "default", None) if isinstance(found, OpOverloadPacket) else found
    return found if isinstance(found, OpOverload) else None


def aten_overloads(name: str) -> list[OpOverload]:
    packet = getattr(torch.ops.aten, name, None)
    return [getattr(packet, key) for key in packet.overloads()] if isinstance(packet, OpOverloadPacket) else []


def aten_names() -> set[str]:
    return {full[6:].partition(".")[0] for full in torch._C._dispatch_get_all_op_names() if full[:6] == "aten::"}


def has_kernel(operator: OpOverload) -> bool:
    """TorchScript's builtins have none."""
    return torch._C._dispatch_has_kernel(operator.name())


def is_erased(node: fx.Node) -> bool:
    return node._erased


def writes_to(tensor: Tensor) -> int:
    """A count that grows with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


def is_container(cls: type) -> bool:
    """Whether PyTorch knows how to take its instances apart."""
    return cls in SUPPORTED_NODES


def without_storage(cls: type[Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    return Tensor._make_wrapper_subclass(cls, tuple(shape), dtype=dtype, device=device)


def function_modes() -> list[Any]:
    """The active ones, innermost last."""
    return torch.overrides._get_current_function_mode_stack()


def callers() -> Iterator[tuple[str, int | None]]:
    """Files and lines from the caller outward. While `torch.compile` traces, those of the code that it reads."""
    # In PyTorch 2.11, `is_compiling` is false in a function that the compiler calls rather than reads.
    if _guards.CompileContext.try_get() and _guards.TracingContext.try_get() and not torch.compiler.is_exporting():
        return ((frame.filename, frame.lineno) for frame in reversed(_guards.TracingContext.extract_stack()))
    return ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe(1)))


def is_traced(tensors: Sequence[object]) -> bool:
    """Unlike `torch.compiler.is_compiling`, this is false while only another thread traces."""
    return torch.compiler.is_dynamo_compiling() or any(isinstance(tensor, FakeTensor) for tensor in tensors)


def is_called_by_export() -> bool:
    """`torch.compiler.is_exporting` holds only for a part of what `torch.export.export` does."""
    return any(file == torch.export.__file__ for file, _ in callers())


def recomputation(frame: FrameType) -> tuple[object, str] | None:
    """If `frame` is running a checkpointed function: the object and attribute that hold what the backward pass runs."""
    if frame.f_code.co_filename != torch.utils.checkpoint.__file__:
        return None
    if (steps := frame.f_locals.get("gen")) is not None:
        return (checkpoint, "recompute_fn") if (checkpoint := steps.gi_frame.f_locals.get("new_frame")) else None
    return (frame.f_locals["ctx"], "run_function") if frame.f_code.co_name == "forward" else None


def is_in_backward() -> bool:
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1


def may_be_recomputed() -> bool:
    """Whether this may be the forward pass of activation checkpointing, of either kind."""
    return not torch.is_grad_enabled() or torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def hooks_of(module: nn.Module) -> list[Any]:
    kinds = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    return [hook for hooks in kinds for hook in hooks.values()]


def remove_hooks(module: nn.Module, is_unwanted: Callable[[Any], bool]) -> None:
    """Among those around its `forward`, and around reading and loading its state."""
    of_state = module._state_dict_pre_hooks, module._load_state_dict_pre_hooks, module._load_state_dict_post_hooks
    for hooks in (module._forward_pre_hooks, module._forward_hooks, *of_state):
        for key in [key for key, hook in hooks.items() if is_unwanted(hook)]:
            del hooks[key]


def registries_of(module: nn.Module, *, with_hooks: bool) -> dict[str, dict[Any, Any]]:
    """Copies of the attributes that list its submodules, and the hooks around its `forward`."""
    names = ("_modules", "_forward_pre_hooks", "_forward_hooks") if with_hooks else ("_modules",)
    return {name: dict(vars(module)[name]) for name in names}


def unshard(module: nn.Module) -> None:
    """Take from a copy of a module the class, the state and the hooks that FSDP2 gave it."""
    remove_hooks(module, lambda hook: getattr(hook, "__module__", "").startswith("torch.distributed.fsdp."))
    if hasattr(type(module), "reshard"):
        for name in [name for name in vars(module) if name.startswith("__composable_api")]:
            del vars(module)[name]
        module.__class__ = type(module).__bases__[-1]


def uncompiled(model: nn.Module) -> nn.Module | None:
    """The module inside one that `torch.compile` returned."""
    return dict(model.named_children()).get("_orig_mod")


def run_uncompiled(module: nn.Module) -> None:
    """Undo `module.compile()`, or make what `torch.compile` returned call the module inside it."""
    vars(module).pop("_compiled_call_impl", None)
    if (inner := uncompiled(module)) is not None:
        vars(module)["forward"] = inner


def redirecting_calls(model: nn.Module, copy: nn.Module) -> AbstractContextManager[object]:
    """In this thread, code that reaches one of `model`'s modules, as through a global variable, gets its copy.

    A tracer replaces these two methods for the whole process. Other threads get the plain ones back.
    """
    copies = {id(old): new for old, new in zip(model.modules(), copy.modules(), strict=False)}
    thread = threading.get_ident()

    def redirected(present: Any, plain: Any) -> Any:
        def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return plain(module, *args, **kwargs)
            return present(copies.get(id(module), module), *args, **kwargs)

        return method

    call, get = redirected(nn.Module.__call__, _module_call), redirected(nn.Module.__getattr__, _module_getattr)
    return patch.multiple(nn.Module, __call__=call, __getattr__=get)


@cache
def _fake_mode() -> FakeTensorMode:
    return FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True, allow_non_fake_inputs=True)


@contextmanager
def fake_tensors() -> Iterator[None]:
    """Tensors made inside have types but no values, and an operator that fails on them logs nothing."""
    with silenced(), _fake_mode():
        yield


def require(condition: Any, problem: str) -> None:
    """Raise unless `condition` holds. Tracing learns from one on dynamic sizes, even on those that depend on data."""
    torch._check(condition, lambda: problem)


def unknown_number(dtype: torch.dtype = torch.int64) -> Any:
    """One that depends on data, for use among `fake_tensors`."""
    kind = {torch.bool: "bool", torch.float64: "float"}.get(dtype, "int")
    return getattr(_fake_mode().shape_env, f"create_unbacked_sym{kind}")()


def example_of(number: Any) -> Any:
    """The value that a symbolic number had in the example, or None. Unlike `int`, this does not pin it."""
    return number if isinstance(number, int | float) else number.node.hint


def expression_of(size: int | torch.SymInt) -> Any:
    """The SymPy expression of a dynamic size, or None for a fixed one."""
    return size.node.expr if isinstance(size, torch.SymInt) and size.node.expr.free_symbols else None


def as_python(expression: Any) -> str:
    return PythonPrinter().doprint(expression)


def size_guards(example: Tensor) -> list[Any]:
    """What tracing assumed of sizes, from one of a program's symbolic inputs."""
    shapes = example.fake_mode.shape_env  # type: ignore[attr-defined]
    return [shapes.replace(guard.expr) for guard in shapes.guards]


def as_settled(expression: Any, example: Tensor) -> str:
    """As Python, in the symbols that tracing ended with. It is not simplified: `a == b` may become `a == a`."""
    shapes = example.fake_mode.shape_env  # type: ignore[attr-defined]
    settled = {str(symbol): shapes.replace(symbol) for symbol in expression.free_symbols}
    texts = {name: str(new) if new.is_Atom else f"({as_python(new)})" for name, new in settled.items()}
    return re.sub(r"\w+", lambda word: texts.get(word[0], word[0]), as_python(expression))


def as_condition(test: torch.SymBool, outcome: bool) -> Any:
    """The SymPy expression that holds where `test` has this outcome."""
    return test.node.expr if outcome else sympy.Not(test.node.expr)


def outcome_with_rows(test: torch.SymBool, rows: int) -> bool | None:
    """That of a test of sizes that depend on data, if each is `rows`. None if it tests other numbers too."""
    shapes: Any = test.node.shape_env
    symbols = test.node.expr.free_symbols
    if all(shapes.is_unbacked_symint(symbol) and shapes.var_to_range[symbol].lower >= 0 for symbol in symbols):
        return bool(test.node.expr.xreplace(dict.fromkeys(symbols, sympy.Integer(rows))))
    return None


def traced_node(tensor: Tensor) -> fx.Node | None:
    """What the running trace has recorded for a tensor."""
    slot = (mode := get_proxy_mode()) and get_proxy_slot(tensor, mode.tracer, None)
    return slot.proxy.node if slot else None


def equates_sizes(condition: Any) -> bool:
    """Whether it says that one size equals a number, or an expression of others."""
    return any(
        isinstance(part, sympy.Eq) and (part.lhs.is_Symbol or part.rhs.is_Symbol)
        for part in sympy.And.make_args(condition)
    )


def may_steer_a_trace(guard: Any) -> bool:
    """Whether it has the form that taking a size for a number leaves, as a loop or a split does, or that of a limit."""
    if isinstance(guard, sympy.Eq):
        # A view with a size of -1 asks whether the others divide the whole, and fails if not.
        is_of_view = type(guard.lhs).__name__ == "Mod" and not guard.lhs.args[1].is_number
        return not is_of_view and (guard.lhs.is_number or guard.rhs.is_number)
    is_limit = isinstance(guard, sympy.Rel) and not isinstance(guard, sympy.Ne)
    return is_limit and not (guard.lts.is_number and guard.lts <= 2)


@contextmanager
def deciding_tests(decide: Callable[[torch.SymBool | Tensor, FrameType], bool | None]) -> Iterator[None]:
    """`decide` gets what a trace tests for truth, with the frame that does. None leaves the outcome to the tracer."""

    def deciding(cls: Any) -> AbstractContextManager[object]:
        original = cls.__bool__

        def decided(test: Any) -> bool:
            frame = sys._getframe(1)
            if frame.f_code is torch.SymInt.__bool__.__code__:
                frame = sys._getframe(2)
            return original(test) if (outcome := decide(test, frame)) is None else outcome

        return patch.object(cls, "__bool__", decided)

    with deciding(torch.SymBool), deciding(FakeTensor):
        yield


def may_be_negative(size: int | torch.SymInt) -> bool:
    """Whether it is, either in the example or where each dynamic axis has size 1."""
    if (expression := expression_of(size)) is None:
        return example_of(size) < 0
    smallest = expression.subs(dict.fromkeys(expression.free_symbols, 1))
    return bool(smallest.is_negative) or (example_of(size) or 0) < 0


def nodes_at_fault(error: BaseException) -> list[fx.Node]:
    """The nodes that PyTorch's passes were working on when `error` arose, outermost first."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    held = (frame.f_locals.get(name) for frame in frames for name in ("n", "node"))
    found = [node for node in held if isinstance(node, fx.Node)]
    return found + nodes_at_fault(error.__cause__) if error.__cause__ else found


def _counting_windows_without_branch() -> AbstractContextManager[object]:
    """With `ceil_mode`, PyTorch asks whether the last window starts in the padding, and keeps the example's answer.

    PyTorch 2.11 also asks of every pool whether its stride divides the length.
    """
    original = _meta_registrations.pooling_output_shape_pad_lr

    def count(length: int, taps: int, before: int, after: int, stride: int, gap: int, ceil_mode: bool) -> int:
        span = (taps - 1) * gap + 1
        if ceil_mode and before == after and stride + before > span:
            after, ceil_mode = end_padding(span, stride, before), False
        return original(length, taps, before, after, stride, gap, ceil_mode)

    return patch.multiple(_meta_registrations, pooling_output_shape_pad_lr=count, div_rtn=lambda x, y: x // y)


@contextmanager
def keeping_axes_dynamic() -> Iterator[None]:
    """Otherwise `torch.export` fixes an axis whose example has size 1, and the length that a recurrent layer reads.

    The operators in `RESULT_SHAPES` compute nothing in a trace, so it must keep them whole or replace them.
    """

    def forget_decompositions() -> None:
        for operator in RESULT_SHAPES:
            operator._dispatch_cache.clear()

    with ExitStack() as stack:
        stack.callback(forget_decompositions)
        stack.enter_context(shape_config.patch(backed_size_oblivious=True))  # type: ignore[attr-defined]
        stack.enter_context(_counting_windows_without_branch())
        for operator, shapes in RESULT_SHAPES.items():
            stack.enter_context(_patches._register_rnn_while_loop_decomposition(operator, shapes))
        forget_decompositions()
        yield


def listing_operators_once() -> AbstractContextManager[object]:
    """Each table of decompositions would look up every composite operator anew, for each namespace."""
    return patch.object(export_utils, "_materialize_cpp_cia_ops", cache(export_utils._materialize_cpp_cia_ops))
