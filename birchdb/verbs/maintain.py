"""The scheduled upkeep. Each step is safe to repeat, so jobs may overlap."""

from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from datetime import timedelta

from birchdb import clock
from birchdb.errors import InvalidValueError
from birchdb.handle.job import Job
from birchdb.handle.open_tree import Access, OpenTree, half_lives_due
from birchdb.labels.renew import LocalRows, label_and_publish
from birchdb.options import ClusterOptions, Policy
from birchdb.results import Maintained
from birchdb.runs.publish import erase_unseen_labels, publish
from birchdb.store import job_log, samples
from birchdb.store.db import housekeeping
from birchdb.store.db.connection import Duty, Store
from birchdb.store.labels import Generation
from birchdb.store.pages import page_reads
from birchdb.verbs.check import for_each_tree, verify
from birchdb.verbs.forget import has_thin_pages
from birchdb.verbs.run import ask_of, draft_run

DEFAULT_POLICY = {"half_life": 0.0, "recluster_change": 0.05, "keep_runs": 100, "keep_jobs": 300}
_FADED = 10  # Half-lives, after which a row has a thousandth of its weight and loses its label.
_NEGLIGIBLE = 1e-9  # Of the mean entry's weight.
_LONGEST_JOB = timedelta(days=1)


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
        Upkeep(tree, policy, report).perform()
        job.message = "; ".join(report.faults[:3] or report.actions) or None
        job.has_failed = not report.ok
    return report


def recluster(tree: OpenTree) -> None:
    """As the last run did, and with its labels where the rows are stored. Needs Duty.PUBLISH."""
    with tree.reading() as access:
        can_label = _can_label(access)
    asked = ask_of(tree, ClusterOptions(), passes=None if can_label else 0)
    draft = draft_run(tree, asked)
    if not can_label:
        publish(tree, draft, None)
        return
    with ExitStack() as cleanup:
        rows = LocalRows(tree, cleanup)
        label_and_publish(tree, rows, draft, None, asked.options.get("passes", 0))


def _can_label(access: Access) -> bool:
    return access.record.shape.tracks_rows and bool(access.labels.generations())


@dataclass
class Upkeep:
    tree: OpenTree
    given: Policy
    report: Maintained

    def perform(self) -> None:
        record, report = self.tree.refresh(), self.report
        layout = record.layout
        if self.given.half_life and (not layout or layout.tracks_rows or not layout.is_numeric):
            raise InvalidValueError(
                f"a half-life is for numeric trees with rows and no key, unlike {record.name!r}"
            )
        # Damage is only reported: upkeep on top of it could spread it.
        report.faults = verify(self.tree)
        if report.faults:
            return
        self._store_policy()
        if layout is None:
            return
        (self._tend_pages if layout.is_numeric else self._tend_sample)()
        with nullcontext() if report.dry_run else self.tree.exclusive(Duty.PUBLISH):
            self._measure_drift()
            is_reclustered = self._recluster()
            self._prune(unmade_runs=is_reclustered and report.dry_run)

    @property
    def _policy(self) -> dict[str, float]:
        return {**DEFAULT_POLICY, **self.tree.record.policy, **self.given.given()}

    def _does(self, action: str) -> bool:
        """Note an action, and tell whether to carry it out."""
        self.report.actions.append(action)
        return not self.report.dry_run

    def _store_policy(self) -> None:
        given = self.given.given()
        if given.items() <= self.tree.record.policy.items() or not self._does("store the policy"):
            return
        with self.tree.writing() as writer:
            if given.get("half_life") or ("half_life" in given and writer.record.aged_at):
                with writer.summary(ageing_step=0):  # The time so far passed at the old rate.
                    writer.amend(aged_at=clock.now().timestamp())
            writer.amend(policy={**writer.record.policy, **given})

    def _tend_pages(self) -> None:
        with self.tree.reading() as access:
            head = page_reads.read_head(access.tx, access.tree_id)
            is_thin = access.record.settings and has_thin_pages(head, access.record.settings)
            due = half_lives_due(access.record, clock.now().timestamp())
        age = due > 0 and self._does(f"age the weights by {due:.3g} half-lives")
        retry = head.n_set_aside and self._does(f"retry {head.n_set_aside:,} set-aside entries")
        compact = is_thin and self._does(f"compact {head.n_nodes:,} thin pages")
        if age or retry or compact:
            with self.tree.writing() as writer, writer.summary(ageing_step=0) as engine:
                if age:  # Faded entries would fill the budget, and raise the threshold for ever.
                    engine.drop_lighter_than(_NEGLIGIBLE * engine.n / max(engine.n_entries, 1))
                if retry:
                    engine.retry_outliers()
                if compact and engine.n_entries:
                    engine.condense(engine.n_entries)

    def _tend_sample(self) -> None:
        record = self.tree.refresh()
        is_due = record.shape.tracks_rows and samples.is_thin(record.sample)
        if is_due and self._does("draw the sample again"):
            from birchdb.runs.sample import draw_sample_again

            with self.tree.writing() as writer:
                draw_sample_again(writer)

    def _measure_drift(self) -> None:
        with self.tree.reading() as access:
            record = access.record
            if record.run_id and record.shape.is_numeric and access.size().n_entries:
                from birchdb.runs.drift import fit_drift, scale_drift

                self.report.scale_drift = scale_drift(access)
                self.report.fit_drift = fit_drift(access)

    def _recluster(self) -> bool:
        with self.tree.reading() as access:
            moved = _share_changed(access, with_ageing_due=self.report.dry_run)
        if not moved or moved < self._policy["recluster_change"]:
            return False
        if self._does(f"recluster, as {moved:.0%} of the weight has changed"):
            try:
                recluster(self.tree)
            except InvalidValueError as error:
                self.report.faults.append(f"cannot recluster: {error}")
        return True

    def _prune(self, unmade_runs: int) -> None:
        policy = self._policy
        with self.tree.reading() as access:
            oldest = (access.record.run_id or 0) + unmade_runs - int(policy["keep_runs"]) + 1
            old_runs = access.runs.count_before(oldest)
            unseen = len(access.labels.generations(visible=False))
            faded = _faded_labels(access, policy["half_life"])
        if unseen and self._does(f"erase {unseen} abandoned generation(s) of labels"):
            erase_unseen_labels(self.tree)
        if faded:
            self._does(f"erase {len(faded)} generation(s) of labels whose rows have faded")
        if old_runs:
            self._does(f"prune {old_runs} old run(s)")
        if self.report.dry_run:
            return
        with self.tree.writing() as writer:
            for generation in faded:
                writer.labels.erase(generation)
            if faded:
                writer.labels.recount(writer.record.run_id)
            writer.runs.prune_before(oldest)
            abandoned = clock.now() - _LONGEST_JOB
            job_log.prune_jobs(writer.tx, writer.tree_id, int(policy["keep_jobs"]), abandoned)
            if writer.record.shape.tracks_rows:
                writer.rows.settle_forwards()
            writer.runs.delete_spent_forwards()


def _share_changed(access: Access, *, with_ageing_due: bool) -> float:
    """Since the last run, or 0 where `maintain` could not make that run again."""
    record, size = access.record, access.size()
    if record.run_id is None:
        return 0
    run = access.published_run()
    if "clusterer" in run.options or (run.options.get("passes") and not _can_label(access)):
        return 0
    due = max(half_lives_due(record, clock.now().timestamp()), 0) * with_ageing_due
    if size.n_entries < run.k or (run.tree_version == size.version and not due):
        return 0
    is_categorical = not record.shape.is_numeric
    moved, then = access.runs.weight_moved_since(run.run_id, categorical=is_categorical)
    # A sample's weight stays the same as its tree grows, and a run's own may be its labels'.
    before = run.n if is_categorical else then
    return float(max(moved / then, abs(size.n * 0.5**due - before) / before)) if then else 1.0


def _faded_labels(access: Access, half_life: float) -> list[Generation]:
    """Those by a run that was replaced long ago, but for the newest, which marks the source."""
    if not half_life:
        return []
    last_old_run = access.runs.last_before(clock.now().timestamp() - _FADED * half_life)
    generations = access.labels.generations()
    return [each for each in generations[:-1] if (each.run_id or 0) < last_old_run]
