"""The options of a build. Each is defined here, once: requests, rules, files, queries and flags all derive from these.

A field of `BuildSpec` changes the result, and so is in the cache key. A field of `DeliveryOptions` does not.
"""

import contextlib
import enum
import math
import unicodedata
from collections.abc import Mapping
from decimal import Decimal
from pathlib import PurePosixPath
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from epcache_base.paths import is_portable
from epcache_base.problems import Problem, invalid, listing
from epcache_client.vendors import ANY_CPU

DEFAULT_TARGET = ANY_CPU
DEFAULT_TOOLCHAIN = "default"
DEFAULT_MODEL_NAME = "model_ctx.onnx"
IN_A_REPLY = "reply"
"""The context in which a client validates what a server has sent."""
_MAX_NAME_BYTES = 240
_DEFAULT_MAX_ERROR = 0.05
_Choice = TypeVar("_Choice")
_Model = TypeVar("_Model", bound=BaseModel)
Patterns = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=256)]],
    Field(max_length=64),
    BeforeValidator(lambda patterns: [patterns] if isinstance(patterns, str) else patterns),
]


def model_name(name: str) -> str:
    """Return `name` as the file name of a model. Raises ValueError if it cannot be one."""
    blank = not name.strip(". ")
    name = name if name.lower().endswith(".onnx") else f"{name}.onnx"
    control = any(unicodedata.category(character) in ("Cc", "Cs") for character in name)
    if control or "/" in name or "\\" in name or blank or len(name.encode()) > _MAX_NAME_BYTES:
        raise ValueError(f"give a file name of at most {_MAX_NAME_BYTES} bytes, with no folder or control character")
    return name


def default_name(source: str) -> str:
    """Return the name of the result for a source model at this path."""
    try:
        name = model_name(f"{PurePosixPath(source).stem}_ctx.onnx")
    except ValueError:
        return DEFAULT_MODEL_NAME
    return name if is_portable(name) else DEFAULT_MODEL_NAME


def _number(value: object) -> int | float:
    """Return a number in its one form, so that equal ones give equal keys: an int wherever 64 bits hold it exactly."""
    if isinstance(value, str):
        value = {"true": "1", "false": "0"}.get(value.strip().lower(), value)
    if isinstance(value, str | int | float):
        with contextlib.suppress(ArithmeticError, ValueError):
            exact = Decimal(value)
            if -(2**63) <= exact < 2**64 and exact == exact.to_integral_value():
                return int(exact)
            if math.isfinite(rounded := float(exact)):
                # Text with more digits than a float has may round to a whole number.
                return int(rounded) if rounded.is_integer() and -(2**63) < rounded < 2**64 else rounded
    raise ValueError(f"{value!r:.40} is not a finite number, true or false")


def _range(value: object) -> list[int | float]:
    ends = value.split(":") if isinstance(value, str) else value
    if not (isinstance(ends, list | tuple) and len(ends) == 2):
        raise ValueError("give the lowest and the highest value, as LOW:HIGH or as a list of two")
    low, high = map(_number, ends)
    if low > high:
        raise ValueError(f"its lowest value, {low}, is above its highest, {high}")
    return [low, high]


def _buckets(table: dict[str, list[int]]) -> dict[str, list[int]]:
    for name, sizes in table.items():
        if not sizes or 0 in sizes:
            raise ValueError(f"give {name!r} one size or more, each at least 1, as in {name}=32,64,128")
    return {name: sorted(set(table[name])) for name in sorted(table)}


def _or_later_value(value: object, handler: ValidatorFunctionWrapHandler, info: ValidationInfo) -> object:
    return value if info.context == IN_A_REPLY and isinstance(value, str) else handler(value)


Open = Annotated[_Choice, WrapValidator(_or_later_value)]
"""One of a few words. In a reply, a client takes any, since a later server may have more."""
Number = Annotated[int | float, BeforeValidator(_number, json_schema_input_type=bool | int | float)]
Range = Annotated[list[int | float], Field(min_length=2, max_length=2), BeforeValidator(_range)]
ModelName = Annotated[str, AfterValidator(model_name)]
Size = Annotated[int, Field(ge=0, lt=2**31)]
Bytes = Annotated[ByteSize, Field(gt=0, lt=2**63)]
Tolerance = Annotated[float, Field(ge=0, le=1e6, allow_inf_nan=False)]
CpuNames = Annotated[
    list[Annotated[str, Field(min_length=1)]],
    Field(max_length=1000),
    BeforeValidator(lambda names: [names] if isinstance(names, str) else names),
    AfterValidator(lambda names: sorted(set(names))),
]
Precision = Literal["f32", "bf16", "f16"]
Verify = Literal["load", "outputs"]
Scheme = Literal["w8a16", "w8a8"]
MaxError = Annotated[float, Field(gt=0, le=1, allow_inf_nan=False)]


class Metavar(NamedTuple):
    """How a command's help shows the value of an option."""

    text: str


class FlagName(NamedTuple):
    """The flag of a table that is not named by its singular. An option with an empty one has no flag."""

    text: str


class Effect(enum.Enum):
    """Marks a field of `BuildSpec`. One without a mark is given to the passes, and is in every key as it stands."""

    COMPILE = enum.auto()
    """No pass reads it, so builds that differ only in such fields share one preparation."""
    DIGEST = enum.auto()
    """The prepared model's digest shows all that it does, and takes its place in the artifact's key."""


class StrictModel(BaseModel):
    """Input, in which a misspelt field must not pass in silence."""

    model_config = ConfigDict(extra="forbid", str_max_length=4096, use_attribute_docstrings=True)


class OpenModel(BaseModel):
    """Output, to which later releases may add."""

    model_config = ConfigDict(use_attribute_docstrings=True)


def validated(kind: type[_Model], fields: Mapping[str, Any]) -> _Model:
    """Return `fields` as a `kind`. Raises `invalid_request`, which names each field that is wrong."""
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise invalid(error.errors()) from None


class OptionSet(StrictModel):
    """The base of every type that embeds options."""

    unsupported_options: ClassVar[dict[str, str]] = {}
    """Inherited options that make no sense in this type, each with what to say to whoever sets it."""

    def values_of(self, *kinds: type[BaseModel]) -> dict[str, Any]:
        """Return the fields that this shares with `kinds`, except those that have their default."""
        return self.model_dump(include={name for kind in kinds for name in kind.model_fields}, exclude_defaults=True)

    def _is_default(self, name: str) -> bool:
        return bool(getattr(self, name) == type(self).model_fields[name].default)

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        for name, advice in self.unsupported_options.items():
            if not self._is_default(name):
                raise ValueError(f"{name} cannot be set here: {advice}")
        return self


class BuildSpec(OptionSet):
    """All that changes the compiled result. The cache key is a hash of it."""

    target: Annotated[str, Effect.COMPILE] = DEFAULT_TARGET
    """A name from `epcache targets` or /v1/targets."""
    toolchain: Annotated[str, Effect.COMPILE] = DEFAULT_TOOLCHAIN
    """Which set of vendor packages compiles."""
    dims: Annotated[dict[str, Size], Metavar("NAME=N"), Effect.DIGEST] = {}
    """Fix the size of a dimension, by its name."""
    shapes: Annotated[dict[str, list[Size]], Metavar("INPUT=1x3x8"), Effect.DIGEST] = {}
    """Fix the whole shape of an input, by its name."""
    buckets: Annotated[dict[str, list[Size]], AfterValidator(_buckets), Metavar("NAME=32,64"), FlagName("buckets")] = {}
    """Compile a graph for each of these sizes of a dimension. The result is a bundle, and inputs are padded to fit."""
    ranges: Annotated[dict[str, Range], Metavar("INPUT=LOW:HIGH")] = {}
    """The lowest and the highest value that an input takes, by its name. The result is proven for those."""
    fix: Annotated[dict[str, Number], Metavar("INPUT=VALUE")] = {}
    """Make an input of one element a constant. The result does not have that input."""
    quantize: Open[Scheme] | None = None
    """Quantise a float model, to weights of 8 bits and activations of 16 or 8. It needs calibration data."""
    max_error: Annotated[MaxError | None, Metavar("ERROR")] = None
    """The relative error that quantising may cost an output. Values get more bits until it is met. Default: 0.05."""
    prompt_window: Annotated[Annotated[int, Field(ge=1, le=4096)] | None, Metavar("TOKENS")] = None
    """For a chat model's folder: how many tokens of a prompt are run at once. Default: 64."""
    context_length: Annotated[Annotated[int, Field(ge=4, lt=2**31)] | None, Metavar("TOKENS")] = None
    """For a chat model's folder: how many tokens a whole chat may have. By default the model's, up to 4096."""
    attention: Open[Literal["cpu", "npu"]] | None = None
    """For a chat model's folder: where attention runs. By default on the CPU, with a cache of any length."""
    decoder_graph: Annotated[Open[Literal["prompt", "step", "given"]] | None, FlagName("")] = None
    """Which graph of a chat model's pipeline this is. Its folder sets that."""
    precision: Annotated[Open[Precision] | None, Effect.COMPILE] = None
    """By default, the first that the target lists."""
    options: Annotated[
        dict[str, Annotated[str, Field(coerce_numbers_to_str=True)]], Metavar("NAME=VALUE"), Effect.COMPILE
    ] = {}
    """Set a provider option that the target allows."""
    cpu: Annotated[CpuNames, Metavar("NAME")] = []
    """Keep an operator type, or the node of that name, on the CPU."""
    memory_budget: Annotated[Bytes | None, Metavar("SIZE"), Effect.COMPILE] = None
    """Cut the graph so that the service and the job together keep within this heap: bytes, or a size such as 768MiB."""
    self_test_samples: Annotated[bool | None, Effect.COMPILE] = None
    """Make the self-test of the samples. Whoever gets the result can then read them."""

    @property
    def error_budget(self) -> float:
        return self.max_error or _DEFAULT_MAX_ERROR

    @classmethod
    def fields_with(cls, effect: Effect) -> list[str]:
        """Return the names of the fields that have this mark."""
        return [name for name, field in BuildSpec.model_fields.items() if effect in field.metadata]

    @classmethod
    def fields_for_passes(cls) -> list[str]:
        """Return the names of the fields that passes can read."""
        return [name for name, field in BuildSpec.model_fields.items() if Effect.COMPILE not in field.metadata]

    @model_validator(mode="after")
    def _fixed_within_range(self) -> Self:
        for name in self.fix.keys() & self.ranges.keys():
            low, high = self.ranges[name]
            if not low <= self.fix[name] <= high:
                raise ValueError(f"{name!r} is fixed at {self.fix[name]}, outside its range {low}:{high}; drop one")
        return self


class ProofOptions(OptionSet):
    """What a request demands of a result before it takes it."""

    verify: Open[Verify] = "outputs"
    """Prove that the result loads, or also that it computes what the source does."""
    require: Open[Verify] | None = None
    """Fail with `unproven` if less than this is proven."""
    require_device: bool = False
    """Have an agent's matching device run the proof, and fail with `unproven` if there is none."""
    tolerance: Annotated[Tolerance | None, Metavar("ERROR")] = None
    """The largest relative error of an output. By default, a multiple of what rounding should cost."""
    allow_cpu: bool = True
    """Whether the result may leave nodes on the CPU."""
    allow_unproven: bool | None = None
    """Whether a GPU or an NPU may get a result of which no output can be compared. By default, a name's does not."""

    @model_validator(mode="after")
    def _can_be_met(self) -> Self:
        if (self.verify, self.require) == ("load", "outputs"):
            raise ValueError("require=outputs cannot be met with verify=load, which compares nothing; drop one")
        return self


class DeliveryOptions(ProofOptions):
    """All that changes only how a result is taken and handed over. None of it is in the cache key."""

    name: ModelName | None = None
    """The name of the resulting .onnx. By default, MODEL_ctx.onnx."""
    embed: bool = False
    """Give one .onnx that holds the blob."""
    force: bool = False
    """Compile again, even if the result is cached."""


class Options(DeliveryOptions, BuildSpec):
    """Every option of one build."""


class MachineOptions(Options):
    """The options of a machine, which leaves to the server and to the model's version whatever it does not say."""

    target: str | None = None  # type: ignore[assignment]
    """By default, the best that fits the machine's devices."""
    toolchain: str | None = None  # type: ignore[assignment]
    """For a target with no machine, whose versions would decide."""
    verify: Open[Verify] | None = None  # type: ignore[assignment]
    """What to prove. By default, what the model's version says, or else the outputs."""
    require_device: bool | None = None  # type: ignore[assignment]
    """Whether an agent's device must have run the proof. By default, what the model's version says, or else not."""
    allow_cpu: bool | None = None  # type: ignore[assignment]
    """Whether the result may leave nodes on the CPU. By default, what the model's version says, or else it may."""


class BundleOptions(OptionSet):
    """Which files of a folder are compiled, carried over and left out."""

    include: Annotated[Patterns, Metavar("PATTERN")] = []
    """In a folder, compile only such models. The others are carried over as they are."""
    exclude: Annotated[Patterns, Metavar("PATTERN")] = []
    """In a folder, carry such models over as they are."""
    omit: Annotated[Patterns, Metavar("PATTERN")] = []
    """In a folder, leave such files out altogether, such as '*.safetensors'."""
    keep_failed: bool = False
    """In a folder, carry a model that cannot be compiled over as it is."""
    share_weights: bool | None = None
    """Compile several graphs into one blob, on the targets that can. By default, buckets and chat models do."""

    def refuse_for_one_model(self, model: str, *, has_buckets: bool = False) -> None:
        """Raise `invalid_request` if an option is set that means nothing for `model`, which is no folder."""
        if given := [name for name in self.values_of(BundleOptions) if not (has_buckets and name == "share_weights")]:
            raise Problem("invalid_request", f"{listing(given)} is for a folder, and {model} is one model. Drop that.")


class MachineBundleOptions(BundleOptions, MachineOptions):
    """The options of a machine that may ask for a folder."""
