"""The options that several commands have."""

from typing import Annotated

from typer import Argument, Option

COLUMN = "COLUMN"

StimuliName = Annotated[
    str,
    Argument(
        metavar="FILE_OR_NAME", help="A file of pairs, a phenomenon, or BENCHMARK/PHENOMENON. See `tlloc benchmarks`."
    ),
]
ModelName = Annotated[str, Option(help="A hub name, a TransformerLens alias or a directory.")]
Device = Annotated[str | None, Option(help="By default CUDA, then MPS, then the CPU.")]
Dtype = Annotated[str, Option(help="float32, bfloat16, float16 or float64.")]
Revision = Annotated[str | None, Option(help="The model's branch, tag or commit.")]
Devices = Annotated[int, Option(min=1, help="Spread the model over this many GPUs.")]
GoodColumn = Annotated[str | None, Option(metavar=COLUMN, help="The column of good sentences.")]
BadColumn = Annotated[str | None, Option(metavar=COLUMN, help="The column of bad sentences.")]
AnswerColumns = Annotated[
    tuple[str, str] | None, Option(metavar="RIGHT WRONG", help="The columns of the right and the wrong answer.")
]
ExactAnswers = Annotated[bool, Option("--exact-answers", help="Put no space before an answer.")]
TokenIds = Annotated[bool | None, Option(help="Whether answers that are integers are token ids.")]
PrefixColumn = Annotated[str | None, Option(metavar=COLUMN, help="A column of text before both sides.")]
EndingColumn = Annotated[str | None, Option(metavar=COLUMN, help="A column of text after both sides.")]
Header = Annotated[bool | None, Option(help="Whether the first row is a header, for columns by position.")]
SheetName = Annotated[str | None, Option(help="The sheet of a workbook to read.")]
Encoding = Annotated[str | None, Option(help="The encoding of a text file that is not UTF-8.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


def parse_column(name: str | None) -> str | int | None:
    return int(name) if name and name.isdecimal() else name
