"""`riffle8 inspect`."""

from dataclasses import asdict

from riffle8.checkpoints.source import Source
from riffle8.checkpoints.summary import summarize
from riffle8.cli.console import (
    JsonOption,
    ModelArgument,
    RevisionOption,
    SubfolderOption,
    megabytes,
    print_json,
    printable,
)


def inspect(
    model: ModelArgument,
    revision: RevisionOption = None,
    subfolder: SubfolderOption = "",
    as_json: JsonOption = False,
) -> None:
    """Describe a checkpoint's format, schemes and sizes, without loading it."""
    summary = summarize(Source.of(model, revision=revision, subfolder=subfolder))
    if as_json:
        print_json({"model": model, **asdict(summary)})
        return
    files = f"{summary.files} file{'s' * (summary.files != 1)}"
    print(f"architecture  {printable(summary.architecture)}")
    print(f"format        {summary.format or 'not quantized'}")
    print(f"size          {summary.parameters:,} parameters, ", end="")
    print(f"{megabytes(summary.tensor_bytes)} in {files}")
    for scheme in summary.schemes:
        print(
            f"{scheme.codes:<13} {scheme.parameters:,} parameters in {len(scheme.layers)} layers; "
            f"scales {scheme.weight_scales}; inputs {scheme.inputs}"
        )
    for dtype, count in summary.unquantized_parameters.items():
        print(f"{dtype:<13} {count:,} parameters")
    if summary.kv_cache_scales:
        print(f"KV cache      {summary.kv_cache_scales} scales, unused: the cache stays in 16 bits")
