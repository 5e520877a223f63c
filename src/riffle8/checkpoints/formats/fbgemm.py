"""The `fbgemm_fp8` format: a scale for each weight row, and a bounded one for each token."""

from riffle8.checkpoints.formats.description import Description, Fields, uniform
from riffle8.convert.scheme import Scheme
from riffle8.ops.arguments import positive_number
from riffle8.ops.input_rule import InputRule

_DEFAULT_BOUND = 1200.0  # transformers' own


def describe(fields: Fields) -> Description:
    bound = fields.get("activation_scale_ub", _DEFAULT_BOUND)
    limit = None if bound is None else positive_number("activation_scale_ub", bound)
    return uniform("fbgemm_fp8", Scheme("fp8", "row", InputRule(amax_limit=limit)))
