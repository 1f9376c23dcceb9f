"""What a user may say about how a source is to be read."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass

from birchdb.errors import InvalidValueError

FORMATS = ("csv", "tsv", "jsonl", "parquet", "xlsx", "npy", "arff")

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


@dataclass(frozen=True)
class ReadOptions:
    """How to read a file. What is None is found out from the file."""

    format: str | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: bool | None = None
    skip_rows: int | None = None
    sheet: str | int | None = None
    baskets: bool = False
    na: Sequence[str] | None = None  # More spellings of a missing value.
    date_order: str | None = None
    # A text file's rows are those in this range of bytes. Its header is always at the top.
    start: int = 0
    stop: int | None = None

    def __post_init__(self) -> None:
        if self.format is not None and self.format not in FORMATS:
            raise InvalidValueError(
                f"unknown format {self.format!r}; choose from {', '.join(FORMATS)}"
            )
        if self.delimiter is not None:
            delimiter = _DELIMITER_NAMES.get(self.delimiter, self.delimiter)
            if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n\0':
                raise InvalidValueError(
                    f"the delimiter must be one ASCII character, 'tab' or 'space', "
                    f"not {delimiter!r}"
                )
            object.__setattr__(self, "delimiter", delimiter)
        if self.decimal not in (None, ".", ","):
            raise InvalidValueError(f"the decimal mark must be '.' or ',', not {self.decimal!r}")
        if self.date_order not in (None, "dmy", "mdy"):
            raise InvalidValueError(f"the date order must be dmy or mdy, not {self.date_order!r}")
        if self.skip_rows is not None and self.skip_rows < 0:
            raise InvalidValueError(f"cannot skip {self.skip_rows} rows")
        if self.encoding is not None:
            try:
                "".encode(codecs.lookup(self.encoding).name)
            except LookupError:
                raise InvalidValueError(f"unknown text encoding {self.encoding!r}") from None
