"""What `generate`, `chat` and `serve` share: their options, and how an answer is shown."""

import unicodedata
from typing import Annotated

import typer

from riffle8.convert.scheme import SCHEMES

_DYNAMIC_SCHEMES = ", ".join(name for name, each in SCHEMES.items() if not each.static)

SchemeOption = Annotated[
    str | None, typer.Option(help=f"auto, {_DYNAMIC_SCHEMES}. By default the device's best.")
]
MaxNewTokensOption = Annotated[int, typer.Option(min=1, help="The longest answer.")]
TemperatureOption = Annotated[
    float | None, typer.Option(min=0, help="0 takes the likeliest token. By default the model's.")
]
TopPOption = Annotated[
    float | None, typer.Option(min=0, max=1, help="Sample among the likeliest that add up to this.")
]
TopKOption = Annotated[int | None, typer.Option(min=1, help="Sample among this many tokens.")]
MinPOption = Annotated[
    float | None,
    typer.Option(min=0, max=1, help="Leave out tokens under this share of the likeliest's chance."),
]
PenaltyOption = Annotated[float | None, typer.Option(help="Above 1 discourages repeated tokens.")]
SeedOption = Annotated[
    int | None, typer.Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")
]


def write_answer(text: str) -> None:
    """With the control characters that a terminal would act on spelled out."""
    shown = (ascii(each)[1:-1] if _is_control(each) else each for each in text)
    print("".join(shown), end="", flush=True)


def _is_control(character: str) -> bool:
    return unicodedata.category(character) == "Cc" and character not in "\n\t"
