"""Opens a file, a DataFrame or a Dataset as a `Table`."""

import codecs
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import webencodings

from tlloc.core.errors import InputError, format_name_list, format_option
from tlloc.stimuli.readers import records, sheets, workbooks
from tlloc.stimuli.readers.columns import Columns
from tlloc.stimuli.readers.sheets import HeaderTest
from tlloc.stimuli.readers.table import Table, check_size

_DELIMITED_SUFFIXES = (".csv", ".tsv", ".txt", ".tab")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (*_DELIMITED_SUFFIXES, *_JSON_SUFFIXES, ".xlsx", ".parquet")


@dataclass(frozen=True)
class TableOpener:
    """Opens sources with the options of `read_pairs`."""

    columns: Columns
    sheet: str | None = None
    encoding: str = "utf-8"

    def open_table(self, source: Any) -> Table:
        tables = self.open_tables(source)
        if len(tables) > 1:
            raise InputError(
                f"{source} has the sheets {format_name_list(tables)}. Choose one with {format_option('sheet')}, or "
                "open them all with tlloc.load_benchmark."
            )
        return next(iter(tables.values()))

    def open_tables(self, source: Any) -> dict[str, Table]:
        """Return the tables by sheet. Any source but a workbook has just one."""
        if not isinstance(source, str | PathLike):
            return {"": self._convert_object(source)}
        return read_file_tables(
            Path(source).expanduser(),
            self.columns.matches_header,
            header=self.columns.header,
            sheet=self.sheet,
            encoding=self.encoding,
            one_column=self.columns.may_have_one_column,
        )

    def _convert_object(self, source: Any) -> Table:
        class_names = get_class_names(source)
        if "DataFrame" in class_names and hasattr(source, "iloc"):
            return records.convert_frame_to_table(source)
        if "Dataset" in class_names and hasattr(source, "features"):
            return records.convert_dataset_to_table(source)
        hint = " Pick a split, as in dataset['train']." if "DatasetDict" in class_names else ""
        raise InputError(
            f"Expected a file, a pandas DataFrame or a datasets.Dataset, not {type(source).__name__}.{hint}"
        )


def get_class_names(value: object) -> set[str]:
    """Return the names of the class and its bases, to recognize a library's objects without importing it."""
    return {cls.__name__ for cls in type(value).__mro__}


def read_file_tables(
    path: Path,
    is_header: HeaderTest,
    *,
    header: bool | None = None,
    sheet: str | None = None,
    encoding: str = "utf-8",
    one_column: bool | None = False,
) -> dict[str, Table]:
    """Return a workbook's tables by sheet, or another file's only table under the key ""."""
    suffix = _validate_path(path).suffix.lower()
    if suffix == ".xlsx":
        return workbooks.read_workbook_tables(path, sheet, is_header, header)
    if suffix == ".parquet":
        return {"": records.read_parquet_table(path)}
    text = read_text(path, encoding)
    if suffix in _JSON_SUFFIXES:
        return {"": records.read_json_table(text, str(path))}
    return {"": sheets.read_delimited_table(text, str(path), is_header, header, one_column=one_column)}


def _validate_path(path: Path) -> Path:
    if path.is_dir():
        raise InputError(f"{path} is a directory. Name a file in it, or open it with tlloc.load_benchmark.")
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}. Check the name and the working directory.")
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"Cannot tell the format of {path}. Save or name it as one of: {format_name_list(SUFFIXES)}.")
    return path


def read_text(path: Path, encoding: str = "utf-8") -> str:
    """Decode the file at `path`. A byte-order mark overrides `encoding`."""
    check_size(str(path), path.stat().st_size)
    data = path.read_bytes()
    check_size(str(path), n_rows=data.count(b"\n"))
    try:
        return str(webencodings.decode(data, webencodings.Encoding(encoding, codecs.lookup(encoding)), "strict")[0])
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: this is not {error.encoding.upper()} text. Save the file as UTF-8, "
            f"or name its encoding, as in {format_option('encoding', 'cp1252')}."
        ) from None
    except LookupError:
        raise InputError(f"Unknown encoding {encoding!r}. Use a name such as 'utf-8' or 'cp1252'.") from None
