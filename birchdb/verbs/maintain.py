"""`maintain`: the scheduled upkeep. Each step is safe to repeat, so jobs may overlap."""

from contextlib import nullcontext

from birchdb.changes.timed.policy import require_change, store_spans
from birchdb.changes.tracked import tracking
from birchdb.encoding.spans import spans_in
from birchdb.errors import InvalidValueError, NotFoundError, SourceError, StorageError
from birchdb.handle.each_tree import for_each_tree
from birchdb.handle.job import Job
from birchdb.handle.open_tree import Access, OpenTree
from birchdb.labels.renew import follow_updates, publish
from birchdb.options import (
    ClusterOptions,
    ColumnOptions,
    IngestOptions,
    Policy,
    ReadingOptions,
    WorkerOptions,
)
from birchdb.results import Maintained
from birchdb.runs.audit import faults_in
from birchdb.runs.clustering import draft_run
from birchdb.runs.drift import compile_model, fit_drift, share_changed
from birchdb.runs.pruning import Pruning
from birchdb.runs.request import ask
from birchdb.store.db import housekeeping
from birchdb.store.db.connection import Duty, Store
from birchdb.summaries.kinds import summary_of

DEFAULT_POLICY = {"half_life": 0.0, "recluster_change": 0.05, "keep_runs": 100, "keep_jobs": 300}


def maintain(tree: OpenTree, policy: Policy, dry_run: bool) -> Maintained:
    report = _logged_upkeep(tree, policy, dry_run)
    if not dry_run:
        housekeeping.tidy(tree.store)
    return report


def maintain_all(store: Store, cache_mb: float, policy: Policy, dry_run: bool) -> list[Maintained]:
    """A tree that fails says why in its faults."""
    outcomes = for_each_tree(store, cache_mb, lambda tree: _logged_upkeep(tree, policy, dry_run))
    reports = [
        Maintained(name, faults=[outcome], dry_run=dry_run) if isinstance(outcome, str) else outcome
        for name, outcome in outcomes
    ]
    if reports and not dry_run:
        housekeeping.tidy(store)
    return reports


def _logged_upkeep(tree: OpenTree, policy: Policy, dry_run: bool) -> Maintained:
    report = Maintained(tree.record.name, dry_run=dry_run)
    with Job(tree, "maintain", logged=not dry_run) as job:
        _upkeep(tree, job, policy.given(), report)
        job.message = "; ".join(report.faults[:3] or report.actions) or None
        job.has_failed = not report.ok
    return report


def _upkeep(tree: OpenTree, job: Job, given: dict[str, float], report: Maintained) -> None:
    max_delete = given.pop("max_delete", None)  # It overrides a guard, so it is not stored.
    with tree.reading() as access:
        require_change(access, spans_in(given))
        report.faults = faults_in(access)
    if report.faults:  # Damage is only reported: upkeep on top of it could spread it.
        return
    _store_policy(tree, given, report)
    if tree.record.layout is None:
        return
    _read_whole_table(tree, job, max_delete, report)
    _tend(tree, report)
    with nullcontext() if report.dry_run else tree.exclusive(Duty.PUBLISH):
        policy = DEFAULT_POLICY | tree.refresh().policy | given
        is_due = _follow_drift(tree, policy["recluster_change"], report)
        with tree.reading() as access:
            pruning = Pruning.plan(access, policy, unmade_runs=is_due and report.dry_run)
        report.actions += pruning.actions
        if not report.dry_run:
            pruning.carry_out(tree)


def _does(report: Maintained, *actions: str) -> bool:
    """Note the actions, and tell whether to carry them out."""
    report.actions += actions
    return bool(actions) and not report.dry_run


def _store_policy(tree: OpenTree, given: dict[str, float], report: Maintained) -> None:
    if given.items() <= tree.record.policy.items() or not _does(report, "store the policy"):
        return
    with tree.changing() as writer:
        store_spans(writer, spans_in(given))
        writer.amend(policy={**writer.record.policy, **given})
    if tree.record.layout and tree.record.layout.time:
        follow_updates(tree)


def _read_whole_table(
    tree: OpenTree, job: Job, max_delete: float | None, report: Maintained
) -> None:
    """A cursor shows neither deleted rows, nor changes that did not move it; a log is checked."""
    source = tree.record.source
    is_watched = tree.watched_source() == source.get("name", "")
    if not (tree.record.shape.tracks_rows and (source.get("cursor") or is_watched)):
        return
    options = IngestOptions(max_delete=max_delete)
    try:
        with tracking(tree, None, ReadingOptions(), WorkerOptions()) as rows:
            found = rows.ingest(job, ColumnOptions(), options, {}, report.dry_run)
    except (SourceError, StorageError, NotFoundError) as error:
        report.faults.append(str(error))
        return
    if (found.added or found.updated or found.deleted) and not report.dry_run:
        follow_updates(tree, restates=True)  # In cron it comes last, and may do so every night.
    if found.unlogged:
        missed = f"{found.unlogged:,} changes to {found.source} that its triggers missed"
        report.actions.append(f"make up for {missed}")
    steps = (
        ("take out", found.deleted, "that have left"),
        ("add", found.added, "from"),
        ("move", found.updated, "that have changed in"),
        ("keep", found.absent, "that are not in"),
    )
    report.actions += [
        f"{verb} {count:,} rows {which} {found.source}" for verb, count, which in steps if count
    ]


def _tend(tree: OpenTree, report: Maintained) -> None:
    with tree.reading() as access:
        chores = summary_of(access).chores()
    if _does(report, *chores):
        with tree.changing() as writer:
            summary_of(writer).tend()


def _follow_drift(tree: OpenTree, enough: float, report: Maintained) -> bool:
    """Measure the drift, and cluster again if enough has changed. Tells whether it has."""
    compile_model(tree)
    with tree.reading() as access:
        if not (access.record.run_id and access.size().n_entries):
            return False
        report.scale_drift, report.fit_drift = summary_of(access).scale_drift(), fit_drift(access)
        options = access.published_run().options
        if "clusterer" in options or (options.get("passes") and not _can_label(access)):
            return False  # That run cannot be made again from here.
        moved = share_changed(access, with_ageing_due=report.dry_run)
    if not moved or moved < enough:
        return False
    if _does(report, f"recluster, as {moved:.0%} of the weight has changed"):
        try:
            recluster(tree)
        except InvalidValueError as error:
            report.faults.append(f"cannot recluster: {error}")
    return True


def recluster(tree: OpenTree) -> None:
    """As the last run did, with its passes where the rows are stored. Needs Duty.PUBLISH."""
    with tree.reading() as access:
        can_label = _can_label(access)
    asked = ask(tree, ClusterOptions(), passes=None if can_label else 0)
    publish(tree, draft_run(tree, asked), passes=asked.options.get("passes", 0))


def _can_label(access: Access) -> bool:
    return access.record.shape.tracks_rows and access.labels.generations.exist()
