"""How `epcache.json` describes a model that has a graph for each size. docs/guides/buckets.md has the steps."""

from epcache_client.protocol.spec import OpenModel


class Value(OpenModel):
    """An input or an output of the source, as ONNX Runtime describes it."""

    name: str
    type: str
    shape: list[int | str | None]


class PaddedInput(OpenModel):
    shape: list[int | str | None] | None
    """A number is the only size that the graph takes. A name among the graph's `sizes` is padded up to that size."""
    pad: int | float | None
    """What is appended along those axes; null if it has none."""


class OutputSlice(OpenModel):
    """Keep the first `(n + shift) // divide * multiply + add` places of `axis`, where `n` is the real size of `dim`."""

    axis: int
    dim: str
    shift: int
    divide: int
    multiply: int
    add: int


class Bucket(OpenModel):
    model: str
    """Its path, which is also among the bundle's `models`."""
    sizes: dict[str, int]
    least: dict[str, int]
    """It takes each dimension from this size up to its own."""
    inputs: dict[str, PaddedInput]
    outputs: dict[str, list[OutputSlice]]
    """Only those that are sliced."""


class BucketedModel(OpenModel):
    inputs: list[Value]
    outputs: list[Value]
    fix: dict[str, int | float]
    """The inputs that are constants in the graphs. The source still has to be given them."""
    graphs: list[Bucket]
    """The smallest first. The first that takes an input runs it, and the source does if none takes it."""
