"""What the compile asks of a vendor."""

import abc
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import onnx

from ep_context.compile.hosts.interface import Host
from ep_context.compile.hosts.interface import Runner as Runner
from ep_context.compile.hosts.interface import Values as Values
from ep_context.compile.messages import Prover, Recipe
from ep_context.graph import ContextNode


class RejectedError(Exception):
    """The vendor cannot take some node of a piece."""

    def __init__(self, reason: str, *, while_reading: bool = False, lacking: Collection[str] = ()) -> None:
        """Record the refusal: `while_reading` if it took no compile, and in `lacking` the operators that it names."""
        super().__init__(reason or "no reason given")
        self.while_reading = while_reading
        self.lacking = lacking


class WrongShapeError(RejectedError):
    """The vendor takes a piece, but gives an output another shape than the graph does."""


class CompiledPiece(NamedTuple):
    nodes: Sequence[ContextNode | onnx.NodeProto]
    """The context nodes, in order with any nodes that the vendor handed back for the CPU."""
    weights: Sequence[onnx.TensorProto]
    """Those of the nodes that were handed back."""
    types: Mapping[str, onnx.TypeProto]
    metadata: Mapping[str, str]
    opsets: Mapping[str, int] = {}
    seconds: float | None = None
    """How long the compiler took, if it ran on another machine."""


class Backend(abc.ABC):
    """Turns pieces of one model into context nodes. The pieces' large weights lie in `folder`."""

    needs_fused_norms = False
    """Whether it computes the plain operators of an RMS normalisation one by one, in float16."""
    needs_quantised_cuts = False
    """Whether a cut must not part a node from the DequantizeLinear and QuantizeLinear nodes around it."""
    updates_caches_in_place = False
    """Whether it has an attention of its own for a cache of a fixed size. Others get that in plain operators."""
    explains_each_node = False
    """Whether it gives a reason for each node that it hands back. Others are asked only if they take nothing."""

    def __init__(self, recipe: Recipe, folder: Path) -> None:
        self.recipe = recipe
        self.folder = folder

    @property
    def vendor(self) -> str:
        """The name that messages use."""
        return self.recipe["target"]["provider"].removesuffix("ExecutionProvider")

    @property
    def has_floats(self) -> bool:
        """Whether the device can compute in floats at all."""
        return True

    def provider_options(self) -> dict[str, str]:
        """Return the options that a result is compiled with, and should be opened with."""
        return {**self.recipe["target"]["options"], **self.recipe["options"]}

    def known_faults(self, model: onnx.ModelProto) -> dict[int, str]:
        """Return why a node must stay on the CPU whatever a proof finds, by the node's index."""
        return {}

    def checked_compatibility(self, reported: str) -> str:
        """Return a linked result's compatibility string. Raises `ModelError` if the vendor's is not for the target."""
        return reported

    def share_blob(self, folder: Path, *, closes_group: bool) -> None:
        """Compile into a group's next blob, in `folder`. The last piece of the model that closes it writes it."""
        raise NotImplementedError(f"{self.vendor} cannot share weights")

    @abc.abstractmethod
    def compile(self, piece: onnx.ModelProto, name: str, *, last: bool = False) -> CompiledPiece:
        """Compile `piece`, leave its blob on disk, and free its memory. Raises `RejectedError`.

        Providers find partitions by name across a whole process, so `name` differs between all pieces of all models.
        """

    def takes(self, piece: onnx.ModelProto) -> bool:
        """Return whether all of `piece` would be compiled."""
        # A backend of its own keeps the piece out of a group's blob.
        try:
            nodes = type(self)(self.recipe, self.folder).compile(piece, "offered").nodes
        except RejectedError:
            return False
        return all(isinstance(node, ContextNode) for node in nodes)

    def why_handed_back(self, piece: onnx.ModelProto) -> dict[str, str]:
        """Return the vendor's own reasons for not taking the nodes of `piece`, by their ids, where it gives any."""
        return {}

    def check(self, piece: onnx.ModelProto, like: RejectedError) -> None:
        """Raise `RejectedError` if `piece` fails as an earlier one did, with no more work than it takes to tell."""
        self.compile(piece, "rejected")

    @abc.abstractmethod
    def link(self, contexts: Sequence[ContextNode]) -> dict[Path, str]:
        """Give a model's context nodes their blobs as payloads, laid out as the provider looks for them.

        Returns the SHA-256 of each file that was hashed on the way.
        """

    def opener(self, prover: Prover | None, host: Host) -> Callable[[Path], Runner]:
        """Return what loads an artifact from its own files."""
        return functools.partial(host.open, options=self.provider_options())
