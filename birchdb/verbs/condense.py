"""`condense`: making a tree's summary smaller, or renewing its scale."""

from birchdb.errors import InvalidValueError
from birchdb.handle.open_tree import OpenTree
from birchdb.progress import track
from birchdb.results import Condensed
from birchdb.summaries.kinds import summary_of


def condense(tree: OpenTree, max_entries: int | None, rescale: bool) -> Condensed:
    with tree.changing() as writer:
        summary, before = summary_of(writer), writer.size().n_entries
        settings = writer.record.settings
        if rescale and not (settings and settings.scale == "standard"):
            raise InvalidValueError(f"tree {writer.record.name!r} has scale=none, so none to renew")
        with track("Condensing"):
            threshold = summary.condense(max_entries, rescale)
        if writer.record.shape.tracks_rows:  # Or the next ingest would undo it.
            writer.amend(source=writer.record.source | {"condensed_to": writer.size().n_entries})
        return Condensed(before, writer.size().n_entries, threshold)
