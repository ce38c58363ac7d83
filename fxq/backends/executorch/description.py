"""What fxq notes in a file, since the runtime does not tell it."""

from dataclasses import dataclass

METHOD = "fxq_description"  # which returns it, as JSON


@dataclass(frozen=True)
class Description:
    """Sizes go by the names of the graph's dynamic axes, and operators are counted by type.

    Attributes:
        sizes: of the axes that are fixed.
        bounds: of the others.
        integer: the operators that run on integers.
        floating: the convolutions and matrix products that the delegate runs in float.
        portable: the operators outside the delegate.
    """

    sizes: dict[str, int]
    bounds: dict[str, int]
    integer: dict[str, int]
    floating: dict[str, int]
    portable: dict[str, int]
