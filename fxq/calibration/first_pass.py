"""The one pass over the user's batches, during which it may turn out that more axes are dynamic."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from fxq.calibration.calibrator import Calibrator
from fxq.calibration.feeds import Feed
from fxq.calibration.sample import Reservoir
from fxq.capture.axes import Axes
from fxq.capture.batches import no_batches
from fxq.errors import FxqError
from fxq.ir.graph import Graph
from fxq.ir.signature import ShapeMismatchError

Arguments = Mapping[str, Any]


def calibrate_while_capturing(
    build: Callable[[Arguments, Axes], Graph], calls: Iterator[Arguments], ranges: str
) -> tuple[Graph, list[Feed]]:
    """A calibrated graph, and a sample of the batches. `build` makes a placed graph with the given axes free."""
    if (first := next(calls, None)) is None:
        raise no_batches()
    varying: Axes = {}
    graph = build(first, varying)
    calibrator, reservoir = Calibrator(graph, ranges), Reservoir()

    def bound(arguments: Arguments) -> Feed:
        nonlocal graph
        try:
            return Feed.bound(graph, arguments)
        except ShapeMismatchError as mismatch:
            for name, axes in mismatch.differing.items():
                varying.setdefault(name, {}).update(dict.fromkeys(axes, ""))
            if not calibrator.move_to(graph := build(first, varying)):
                raise
        return Feed.bound(graph, arguments)

    for index, arguments in enumerate(itertools.chain([first], calls)):
        try:
            feed = bound(arguments)
            calibrator.observe(feed)
        except FxqError as error:
            raise FxqError(f"In batch {index} (counting from 0): {error}") from error
        reservoir.add(graph, feed)
    calibrator.finish()
    return graph, reservoir.feeds()
