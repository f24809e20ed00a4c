"""Imported by a launcher, this does once what libraries would otherwise do at their first use in every step."""

import numpy.ma  # noqa: F401, for `np.median` and `np.unique`
import onnx

onnx.defs.has("Identity")  # builds the table of all operators
