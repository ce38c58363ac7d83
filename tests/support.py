"""Oracles and small models that many tests share."""

import importlib.metadata
import itertools
import math
from collections import Counter

import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import fxq


class NoChange(fxq.Pass):
    def apply(self, graph, samples):
        return False


UNREFINED = {"effort": "fast", "passes": [NoChange()]}  # "fast" alone would go on to mend a ruined model


def sqnr(reference, actual):
    """In dB, over all tensors of two results."""
    pairs = list(zip(tree_leaves(reference), tree_leaves(actual), strict=True))
    assert all(want.shape == got.shape for want, got in pairs)
    signal = sum(want.detach().double().square().sum() for want, _ in pairs)
    noise = sum((want.double() - got.double()).detach().square().sum() for want, got in pairs)
    return 10 * math.log10(signal / noise) if noise else math.inf


def session(path, *, optimize=True, optimized_path=None):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if optimized_path:
        options.optimized_model_filepath = str(optimized_path)
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def run(path, *inputs, optimize=True):
    """The file's outputs in ONNX Runtime."""
    opened = session(path, optimize=optimize)
    batch = {described.name: t.numpy() for described, t in zip(opened.get_inputs(), tree_leaves(inputs), strict=True)}
    return [torch.from_numpy(output) for output in opened.run(None, batch)]


def outputs(call, batches):
    """For each output, its value in every batch."""
    with torch.no_grad():
        return list(zip(*(tree_leaves(call(*(t.clone() for t in batch))) for batch in batches), strict=True))


def node_types(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)


def kernels(path):
    """What ONNX Runtime really runs."""
    session(path, optimized_path=path.with_name("optimized.onnx"))
    return node_types(path.with_name("optimized.onnx"))


def check_export(model, quantized, path, *inputs, least_db=20, nearer_db=6, optimize=True):
    """The file is valid, near the float model, and nearer still to the simulation."""
    quantized.export(path)
    onnx.checker.check_model(path, full_check=True)
    actual = run(path, *inputs, optimize=optimize)
    with torch.no_grad():
        to_float, to_simulation = sqnr(model(*inputs), actual), sqnr(quantized(*inputs), actual)
    assert to_float >= least_db
    assert to_simulation >= to_float + nearer_db, (to_simulation, to_float)


def export_float(model, example, path, dynamic_shapes=None, **options):
    graph = fxq.trace(model, example, dynamic_shapes=dynamic_shapes)
    fxq.normalize(graph)
    fxq.QuantizedModel(graph).export(path, **options)
    onnx.checker.check_model(path, full_check=True)


def types_of(graph):
    return [op.type for op in graph.operations.values()]


def noise(*shape, count=4):
    return [torch.randn(shape) for _ in range(count)]


class Lambda(nn.Module):
    """`function(self, x)`, with the given modules and parameters as attributes."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)
        self.eval()

    def forward(self, x):
        return self.function(self, x)


def uneven(norm):
    with torch.no_grad():
        for tensor in (norm.running_var, norm.weight):
            tensor.uniform_(0.5, 1.5)
        for tensor in (norm.running_mean, norm.bias):
            tensor.normal_(0, 0.3)
    return norm


class SmallResNet(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, width, 3, padding=1), uneven(nn.BatchNorm2d(width)), nn.ReLU())
        self.block = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            uneven(nn.BatchNorm2d(width)),
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=1),
        )
        self.pool, self.head = nn.AdaptiveAvgPool2d(1), nn.Linear(width, 10)
        self.eval()

    def forward(self, image):
        x = self.stem(image)
        return self.head(self.pool((x + self.block(x)).relu()).flatten(1))


def images(count=4, size=8):
    """Smooth, so that neighbouring pixels are correlated as in photographs."""
    return [nn.functional.interpolate(x, size, mode="bilinear") for x in noise(8, 3, 3, 3, count=count)]


def skip_on(package, version, lack):
    """For the oldest versions that fxq allows."""
    if importlib.metadata.version(package) == version:
        pytest.skip(f"{package} {version} {lack}")


def mlp(*widths):
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1]).eval()


def small_bert(head="BertModel", **settings):
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.BertConfig(
        vocab_size=100, max_position_embeddings=40, initializer_range=0.2, **sizes | settings
    )
    return getattr(transformers, head)(config).eval()


def tokens(length, size=4):
    mask = (torch.arange(length) < torch.randint(2, length + 1, (size, 1))).long()
    return {"input_ids": torch.randint(1, 100, (size, length)) * mask, "attention_mask": mask}


def tiny_decoder(family, **settings):
    import transformers

    sizes = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 128}
    sizes |= {"vocab_size": 100, "max_position_embeddings": 128, "initializer_range": 0.08}
    sizes |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    is_older = family in ("bloom", "falcon", "gpt2", "gpt_neox", "opt")
    sizes |= {} if is_older else {"num_key_value_heads": 2, "head_dim": 16}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes | settings))
    with torch.no_grad():
        for vector in (own for own in model.parameters() if own.dim() == 1):  # or a forgotten one would go unseen
            vector.add_(0.2 * torch.randn_like(vector))
    return model.eval()
