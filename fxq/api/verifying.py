"""Checking an exported file before it ships."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from fxq._support.files import PathLike
from fxq._support.precision import without_autocast
from fxq._support.threads import exclusively
from fxq.analysis.summary import describe_float_regions
from fxq.analysis.timing import beside_float, megabytes
from fxq.analysis.verification import Verification
from fxq.api.analyzing import graph_of, of_capture, surveyed
from fxq.api.exporting import artifact_of
from fxq.api.quantized import QuantizedModel
from fxq.capture.batches import Select
from fxq.execution.batches import Batch
from fxq.execution.sample import batches_from, pieces
from fxq.ir.graph import Graph
from fxq.ir.pruning import with_outputs

_MOST_SIZES, _SAMPLES_FOR_A_SIZE = 32, 4


@exclusively()
@without_autocast()
def verify(
    quantized: QuantizedModel,
    path: PathLike,
    batches: Iterable[Any],
    *,
    samples: int = 32,
    inputs: Select | None = None,
    outputs: Sequence[str] | None = None,
) -> Verification:
    """Run a file or a folder that `quantized` exported, beside the simulation and the float model.

    Args:
        batches: as for `quantize`. Of an iterator or a loader, the first 1,024 samples are read.
        samples: how many to compare on. The loudest and the quietest join them, and a few for each other size of
            input, up to 32 sizes.
        inputs: a function from a batch to the model's arguments.
        outputs: those that `export` was told to keep. An ONNX file names them itself.

    Returns:
        What was found. A wrong or slow file is a finding, not an error.

    Raises:
        FxqError: if the file cannot be read or run, or belongs to another model.
    """
    graph, backend = with_outputs(graph_of(quantized), outputs), quantized._backend
    artifact = artifact_of(backend, graph, path)
    if most := artifact.most_samples:
        bound_batches = surveyed(
            graph, itertools.islice(batches_from(graph, batches, inputs), most), min(samples, most), None
        )
    else:
        bound_batches = _batches_of_all_sizes(graph, batches, samples, inputs)
    comparison, session = artifact.compare(artifact.fitted(bound_batches)), artifact.session
    first_divergence, right_in = artifact.diagnose(comparison)
    (integer, floating), timing = session.kernels(), beside_float(artifact, comparison.batches[0])
    return Verification(
        runtime=session.title,
        sqnr=comparison.sqnr,
        simulated_sqnr=comparison.predicted,
        agreement=comparison.agreement,
        first_divergence=first_divergence,
        integer_kernels=dict(integer),
        float_kernels=dict(floating),
        latency_ms=timing.milliseconds,
        float_latency_ms=timing.float_milliseconds,
        megabytes=megabytes(artifact.payload),
        float_megabytes=timing.float_megabytes,
        output_errors=[*comparison.errors, *of_capture(quantized)],
        float_regions=describe_float_regions(graph, backend._plan_for(graph)),
        tokens_per_second=session.tokens_per_second,
        fallbacks=session.fallbacks(),
        right_in=right_in,
    )


def _batches_of_all_sizes(graph: Graph, batches: Iterable[Any], samples: int, inputs: Select | None) -> list[Batch]:
    """A survey of the batches, and a few samples of each size that it misses."""
    by_size: dict[object, Batch] = {}

    def few_of(batch: Batch) -> tuple[object, Batch]:
        few = next(pieces(graph, batch, _SAMPLES_FOR_A_SIZE))
        return tuple(tensor.shape for tensor in few.inputs), few

    def read() -> Iterator[Batch]:
        for batch in batches_from(graph, batches, inputs):
            size, few = few_of(batch)
            if size not in by_size and len(by_size) < _MOST_SIZES:
                by_size[size] = Batch.of(graph, [tensor.clone() for tensor in few.inputs])  # loaders reuse buffers
            yield batch

    survey = surveyed(graph, list(read()) if isinstance(batches, Sequence) else read(), samples, None)
    met = dict(map(few_of, survey))
    return [*survey, *(batch for size, batch in by_size.items() if size not in met)]
