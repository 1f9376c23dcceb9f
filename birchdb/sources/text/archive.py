"""A zip archive that holds one table as text."""

import zipfile
from pathlib import Path, PurePosixPath
from typing import IO

from birchdb.errors import SourceError
from birchdb.sources.columns import listing

_TABLES = (".csv", ".tsv", ".tab", ".data", ".dat", ".arff", ".jsonl", ".ndjson")
_NOT_TEXT = (".parquet", ".xlsx", ".xls", ".npy", ".zip", ".gz")
_IN_WORKBOOKS = {"[Content_Types].xml", "content.xml"}


def is_workbook(path: Path) -> bool:
    """Or else damaged, which the reader of workbooks then says."""
    try:
        with zipfile.ZipFile(path) as archive:
            return not _IN_WORKBOOKS.isdisjoint(archive.namelist())
    except zipfile.BadZipFile:
        return True


def open_member(file: IO[bytes], name: str) -> IO[bytes]:
    """The only file; or the only table, beside such files as a README."""
    archive = zipfile.ZipFile(file)
    paths = {
        each.filename: PurePosixPath(each.filename)
        for each in archive.infolist()
        if not each.is_dir()
    }
    shown = [member for member, path in paths.items() if not path.name.startswith(".")]
    chosen = [member for member in shown if paths[member].suffix.lower() in _TABLES] or shown
    if len(chosen) != 1 or paths[chosen[0]].suffix.lower() in _NOT_TEXT:
        raise SourceError(
            f"{name} is a zip archive of {listing(chosen) or 'nothing'}, not of one table as text; "
            "unpack it, and name the file or the folder"
        )
    try:
        return archive.open(chosen[0])
    except RuntimeError as error:  # It has a password, or an unknown compression.
        raise SourceError(f"cannot read {name}, so unpack it first: {error}") from None
