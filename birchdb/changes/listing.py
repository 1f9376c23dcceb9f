"""The files that a folder, a pattern or a list of paths stands for."""

import glob
import os
import re
from collections.abc import Iterator, Sequence

from birchdb.errors import SourceError

_DATA = r"csv|tsv|tab|txt|dat|data|arff|jsonl?|ndjson|parquet|pq|xls[xmb]?|ods|npy|zip"
# A rotated log has a number or a date after its suffix.
_DATA_FILE = re.compile(
    rf".*\.({_DATA})([.-][\d-]+)?(\.(gz|bz2|xz|zst))?", re.IGNORECASE | re.DOTALL
)
_NOTES = re.compile(r"(readme|licen[cs]e|manifest|metadata|schema)\b.*", re.IGNORECASE)


def is_many(path: str) -> bool:
    """A path that exists is never a pattern."""
    return os.path.isdir(path) or (not os.path.lexists(path) and glob.escape(path) != path)


def list_files(paths: Sequence[str]) -> list[str]:
    """Each once. Those of one folder or pattern are in the order of their names."""
    files: list[str] = []
    for path in paths:
        if is_many(path):
            matches = [path] if os.path.isdir(path) else glob.glob(path, recursive=True)
            found = (
                each
                for match in matches
                for each in (_in_folder(match) if os.path.isdir(match) else [match])
            )
            files += sorted(filter(_has_bytes, found), key=_natural)
        elif os.path.exists(path):
            files.append(path)
        else:
            raise SourceError(f"there is no file {path}")
    if not files:
        what = "has no data files" if os.path.isdir(paths[0]) else "matches no files"
        raise SourceError(f"{paths[0]} {what}")
    return list(dict.fromkeys(files))


def _in_folder(folder: str) -> list[str]:
    """Writers keep files of their own beside the parts, such as _SUCCESS and manifest.json."""
    files = list(_walk(folder))
    parquet = [path for path in files if path.lower().endswith((".parquet", ".pq"))]
    return (
        parquet
        if parquet and len(parquet) == sum(not p.lower().endswith((".json", ".txt")) for p in files)
        else files
    )


def _walk(folder: str) -> Iterator[str]:
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        raise SourceError(f"cannot read {folder}: {error.strerror}") from error
    for entry in entries:
        if entry.name.startswith((".", "_", "~$")):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from _walk(entry.path)
        elif (
            _DATA_FILE.fullmatch(entry.name)
            and not _NOTES.fullmatch(entry.name)
            and entry.is_file()
        ):
            yield entry.path


def _has_bytes(path: str) -> bool:
    """A writer may have only just made it, or have taken it away again."""
    try:
        return os.stat(path).st_size > 0
    except OSError:
        return False


def _natural(path: str) -> str:
    """So that month=10 follows month=9."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), path).replace(os.sep, "\0")
