"""`rebuild`: the tree made again from its rows, with other options, as one switch."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from birchdb.changes.again import is_counted, tracking_again
from birchdb.changes.tracked import Tracked
from birchdb.encoding.spans import require_spans
from birchdb.encoding.tree_options import kind_of
from birchdb.errors import InvalidValueError, SourceError
from birchdb.handle.job import Job
from birchdb.handle.open_tree import OpenTree
from birchdb.labels.renew import publish
from birchdb.options import RUN_OPTIONS, ClusterOptions, ReadingOptions, split_options
from birchdb.rebuilds.filling import from_sources, from_stored_rows, keep_mixed, plan_on_stored_rows
from birchdb.rebuilds.heirs import with_old_ids
from birchdb.rebuilds.origins import Origin, Origins
from birchdb.rebuilds.proof import Proof, new_key
from birchdb.rebuilds.switch import Clocks, set_forward, switch
from birchdb.rebuilds.wish import Wish
from birchdb.results import Ingested, Labelled, Rebuilt
from birchdb.runs.clustering import draft_run
from birchdb.runs.draft import Draft
from birchdb.runs.names import warn_of_lost_names
from birchdb.runs.publish import latest
from birchdb.runs.request import Asked, ask
from birchdb.sources.columns import listing
from birchdb.store.db.connection import Duty
from birchdb.store.marks import KEYED_ROWS
from birchdb.store.watches import stop_watching

_log = logging.getLogger("birchdb")


def rebuild(tree: OpenTree, source: Any, options: dict[str, Any], sources_only: bool) -> Rebuilt:
    reading, workers, columns, ingesting, shaping, clustering, labelling = split_options(
        options, *RUN_OPTIONS
    )
    if ingesting.watch and not tree.watched_source():
        raise InvalidValueError("a rebuild starts no watch; pass --watch to the next run")
    keeps_watch, ingesting = ingesting.watch is not False, replace(ingesting, watch=None)
    with (
        Job(tree, "rebuild") as job,
        tree.exclusive(Duty.SYNC),
        tree.exclusive(Duty.PUBLISH),
        ExitStack() as scratch,
    ):
        with tree.reading() as access:
            clocks, labelled = Clocks.of(access), access.labels.generations.visible()
        wish = Wish(tree.record, columns, ingesting, shaping)
        with ExitStack() as snapshots:
            origins = Origins(tree, snapshots)
            is_given = source is not None or reading.table or reading.query is not None
            given = origins.given(source, reading, workers) if is_given else []
            new, ingested, read = _fill(origins, wish, given, reading, scratch, sources_only)
            window = {"window": new.record.policy.get("window", 0)}
            require_spans(tree.record.name, new.record.layout, wish.spans | window, new=True)
            keep_mixed(new, wish)
            set_forward(new, clocks)
            draft = labels = None
            if clocks.run_id or clustering.given():
                asked = _ask(tree, new, wish, clustering, labelling.passes)
                draft = _draft(tree, new, asked, read)
                if labelled or not clocks.run_id:
                    labels = _label(new, draft, read, asked.options.get("passes", 0))
                else:
                    publish(new, draft)
        _label_others(tree, new, {each.source for each in labelled}, read)
        with new.reading() as built, tree.writing() as writer:
            switch(writer, built, clocks, keeps_merges=not sources_only)
            if not (keeps_watch and writer.record.shape.tracks_rows):
                stop_watching(writer.tx, writer.tree_id)
            tree.discard_cache()
            job.count(writer, added=ingested.added, skipped=ingested.skipped)
            size = writer.size()
        if draft:
            warn_of_lost_names(tree, draft)
        run = replace(latest(tree), labelled=labels) if tree.record.run_id else None
        return Rebuilt(size.n, size.n_entries, ingested, run)


def _fill(
    origins: Origins,
    wish: Wish,
    given: list[Origin],
    reading: ReadingOptions,
    scratch: ExitStack,
    sources_only: bool,
) -> tuple[OpenTree, Ingested, list[Origin]]:
    """The new tree with its rows, and the sources that they came from."""
    tree = origins.tree
    reads_otherwise = reading.given().keys() - {"source_db"}
    if not (given or reads_otherwise or sources_only) and (plan := plan_on_stored_rows(tree, wish)):
        return *from_stored_rows(tree, wish, plan, scratch), []
    as_before = given or origins.known(ReadingOptions(source_db=reading.source_db))
    read = given or (origins.known(reading) if reads_otherwise else as_before)
    proof = Proof(tree, as_before, origins.gone)
    if not read:
        raise proof.no_sources()
    new, ingested = from_sources(tree, wish, read, scratch, is_checked=not sources_only)
    if not sources_only:
        is_alike = wish.keeps_layout and read is as_before and not wish.ingesting.given()
        proof.require(new, is_read_alike=is_alike)
    elif origins.gone:
        _log.warning(f"{listing(origins.gone, 3)} cannot be found, and was left out")
    if ingested.updated and (key := new_key(tree, new)):
        _log.warning(f"{ingested.updated:,} rows gave way to later ones with the same {key}")
    return new, ingested, read


def _ask(
    tree: OpenTree, new: OpenTree, wish: Wish, given: ClusterOptions, passes: int | None
) -> Asked:
    """Another kind of tree has other methods."""
    return ask(new if wish.changes_kind else tree, given, passes, kind=kind_of(wish.tree_options))


def _draft(tree: OpenTree, new: OpenTree, asked: Asked, read: Sequence[Origin]) -> Draft:
    if not tree.record.run_id:
        return draft_run(new, asked)
    with tree.reading() as access:
        k = asked.size(access.published_run())["k"]
    draft = draft_run(new, replace(asked, options=asked.options | ({"k": k} if k else {})))
    draft = replace(draft, record=replace(draft.record, options=asked.options))
    return with_old_ids(tree, new, draft, read)


def _label(new: OpenTree, draft: Draft | None, read: Sequence[Origin], passes: int) -> Labelled:
    sources = [(each.found, each.scheduler) for each in reversed(read)]
    reports = []
    for source in [()] if new.record.shape.tracks_rows else sources:
        with ExitStack() as cleanup:
            rows = Tracked(new, cleanup, *source)
            report = publish(new, draft, rows, None, passes)
        assert report
        reports.append(report)
        draft = None
    counts = ("labelled", "skipped", "outliers")
    totals: dict[str, Any] = {name: sum(getattr(each, name) for each in reports) for name in counts}
    return replace(reports[0], **totals)


def _label_others(tree: OpenTree, new: OpenTree, labelled: set[str], read: list[Origin]) -> None:
    """The sources that were labelled, and never ingested."""
    others = labelled - {KEYED_ROWS, *(file.name for each in read for file in each.files)}
    with tree.reading() as access:
        others = {name for name in others if not is_counted(access, name)}
    for name in sorted(others):
        with suppress(SourceError), tracking_again(tree, name) as rows:
            if rows:
                publish(new, None, Tracked(new, rows.cleanup, rows.found))
                others.remove(name)
    if others:
        _log.warning(f"{listing(sorted(others), 3)} cannot be labelled again, so has no labels")
