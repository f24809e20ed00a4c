"""A launcher imports this first. It does once what libraries would do in every step, and puts off what none needs."""

import importlib
import sys
from types import ModuleType
from typing import Any

import numpy.ma  # noqa: F401, for `np.median` and `np.unique`
import onnx


def _import_at_first_use(name: str) -> None:
    """Leave a placeholder for the module. With `importlib`'s LazyLoader, an `import` statement would load it."""

    def real_attribute(attribute: str) -> Any:
        if sys.modules.get(name) is placeholder:
            del sys.modules[name]
        return getattr(importlib.import_module(name), attribute)

    placeholder = ModuleType(name)
    vars(placeholder)["__getattr__"] = real_attribute
    sys.modules.setdefault(name, placeholder)


onnx.defs.has("Identity")  # builds the table of all operators
# These are nearly all of onnx-ir's import, and serve only arithmetic on dimensions, which no pass does.
_import_at_first_use("sympy")
_import_at_first_use("onnx_ir._symbolic_shapes")
