"""The scheduled upkeep of one tree. Each step decides under its own lock, so runs may overlap."""

from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta

import numpy as np

from birchdb import clock
from birchdb.errors import InvalidValueError
from birchdb.jobs.check import check
from birchdb.jobs.labellers import NearestPrototype, load_labeller
from birchdb.jobs.labelling import LocalRows, label_and_publish
from birchdb.jobs.open_tree import Access, OpenTree, half_lives_due
from birchdb.jobs.publish import erase_unseen_labels, publish
from birchdb.jobs.run import ask_of, draft_run
from birchdb.options import ClusterOptions, Policy
from birchdb.results import Maintained
from birchdb.store import job_log, page_reads, schema
from birchdb.store.catalog import TreeRecord
from birchdb.store.connection import Duty

DEFAULT_POLICY = {"half_life": 0.0, "recluster_change": 0.05, "keep_runs": 100, "keep_jobs": 300}
_THIN_PAGES = 0.2  # Pages filled less than this on average are worth a rebuild.
_DRIFT = 2.0  # A column's deviation is reported once it is off its scale by this factor.
_LONGEST_JOB = timedelta(days=1)


def require_ageable(record: TreeRecord, policy: Policy) -> None:
    layout = record.layout
    if policy.half_life and (layout is None or layout.tracks_rows or not layout.is_numeric):
        raise InvalidValueError(
            f"a half-life is for numeric trees that have rows and no key, unlike {record.name!r}"
        )


@dataclass
class Upkeep:
    tree: OpenTree
    given: Policy
    report: Maintained

    def perform(self) -> None:
        record, report = self.tree.refresh(), self.report
        require_ageable(record, self.given)
        # Damage is only reported: upkeep on top of it could spread it.
        report.faults = check(self.tree)
        if report.faults or record.layout is None:
            return
        self._store_policy()
        if record.layout.is_numeric:
            self._tend_summary()
        elif record.layout.tracks_rows:
            self._refill_sample()
        with self.tree.exclusive(Duty.PUBLISH):
            self._measure_drift()
            self._recluster()
            self._prune()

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
            if "half_life" in given:
                with writer.summary(ageing_step=0):  # The time so far passed at the old rate.
                    writer.amend(aged_at=clock.now().timestamp())
            writer.amend(policy={**writer.record.policy, **given})

    def _tend_summary(self) -> None:
        with self.tree.reading() as access:
            head, settings = page_reads.read_head(access.tx, access.tree_id), access.record.settings
            due = half_lives_due(access.record, clock.now().timestamp())
        assert settings
        is_thin = (
            head.n_nodes > 10 and head.n_entries < _THIN_PAGES * head.n_nodes * settings.leaf_size
        )
        age = due > 0 and self._does(f"age the weights by {due:.3g} half-lives")
        retry = head.n_set_aside and self._does(f"retry {head.n_set_aside:,} set-aside entries")
        compact = is_thin and self._does(f"compact {head.n_nodes:,} thin pages")
        if age or retry or compact:
            with self.tree.writing() as writer, writer.summary(ageing_step=0) as engine:
                if retry:
                    engine.retry_outliers()
                if compact:
                    engine.condense()

    def _refill_sample(self) -> None:
        """Deleted rows thin a sample out, and a keyed tree has the rows to draw it again."""
        from birchdb.store.rows import NO_ENTRY

        with self.tree.reading() as access:
            assert access.record.settings
            wanted = min(access.record.settings.max_entries or 0, access.rows.count())
            is_thin = 2 * access.size().n_entries < wanted
        if is_thin and self._does("draw the sample again"):
            with self.tree.writing() as writer, writer.summary() as sample:
                sample.clear()
                for rows in writer.rows.stamped_after(0):
                    held = rows[rows.entry_ids != NO_ENTRY]
                    sample.admit(held.entry_ids, held.values, held.weights)

    def _measure_drift(self) -> None:
        with self.tree.reading() as access:
            record = access.record
            if record.run_id and record.shape.is_numeric and access.size().n_entries:
                self.report.scale_drift = _scale_drift(access)
                self.report.fit_drift = _fit_drift(access)

    def _recluster(self) -> None:
        tree = self.tree
        with tree.reading() as access:
            size, layout = access.size(), access.record.shape
            if access.record.run_id is None:
                return
            run = access.published_run()
            if (
                run.tree_version == size.version
                or size.n_entries < run.k
                or "clusterer" in run.options
            ):
                return
            moved = access.runs.share_moved_since(run.run_id, categorical=not layout.is_numeric)
            moved = max(moved, abs(size.n - run.n) / run.n * (not run.options.get("passes")))
            relabel = layout.tracks_rows and bool(access.labels.generations())
        if moved < self._policy["recluster_change"] or not self._does(
            f"recluster, as {moved:.0%} of the weight has changed"
        ):
            return
        asked = ask_of(tree, ClusterOptions(), passes=None if relabel else 0)
        draft = draft_run(tree, asked)
        if relabel:
            with ExitStack() as cleanup:
                rows, relabel = LocalRows(tree, cleanup), tree.record.source.get("relabel")
                label_and_publish(tree, rows, draft, relabel, asked.options.get("passes", 0))
        else:
            publish(tree, draft, None)

    def _prune(self) -> None:
        policy = self._policy
        with self.tree.reading() as access:
            oldest = (access.record.run_id or 0) - int(policy["keep_runs"]) + 1
            old_runs = access.runs.count_before(oldest)
            unseen = len(access.labels.generations(visible=False))
        if unseen and self._does(f"erase {unseen} abandoned generation(s) of labels"):
            erase_unseen_labels(self.tree)
        if old_runs:
            self._does(f"prune {old_runs} old run(s)")
        if self.report.dry_run:
            return
        with self.tree.writing() as writer:
            writer.runs.delete_before(oldest, schema.HISTORY_TABLES)
            abandoned = clock.now() - _LONGEST_JOB
            job_log.prune_jobs(writer.tx, writer.tree_id, int(policy["keep_jobs"]), abandoned)
            if writer.record.shape.tracks_rows:
                writer.rows.settle_forwards()
            writer.runs.delete_spent_forwards()


def _scale_drift(access: Access) -> dict[str, float | None]:
    """Each drifted column's deviation over its frozen one; None if it was constant and is not."""
    layout, settings = access.record.shape, access.record.settings
    if not settings or settings.scale == "none":
        return {}
    metric = page_reads.read_head(access.tx, access.tree_id).metric
    total = page_reads.read_total(access.tx, access.tree_id, layout.width)
    drift: dict[str, float | None] = {}
    deviations = np.sqrt(total.variance[0]).tolist()
    for name, weight, mean, deviation in zip(
        layout.feature_names, metric, total.mean[0], deviations, strict=True
    ):
        if weight and not 1 / _DRIFT <= deviation * weight**0.5 <= _DRIFT:
            drift[name] = deviation * weight**0.5
        elif not weight and deviation > 1e-12 * abs(mean):
            drift[name] = None
    return drift


def _fit_drift(access: Access) -> float | None:
    """Today's squared error a row around the published centres, over the run's own."""
    run = access.published_run()
    model = load_labeller(access, run)
    assert isinstance(model, NearestPrototype)
    clusters = access.runs.rows(schema.clusters, run.run_id)
    ids = np.array([row["cluster_id"] for row in clusters])
    centers = np.array([row["center"] for row in clusters])
    # Outliers are left out of a run's error, so those that it knew are left out here.
    known_outliers = access.runs.outlier_entries(run.run_id)
    error = weight = 0.0
    for entry_ids, chunk in page_reads.leaf_chunks(access.tx, access.tree_id, len(run.origin)):
        chunk = chunk[~np.isin(entry_ids, known_outliers)]
        gaps = chunk.mean - centers[np.searchsorted(ids, model.label(chunk.mean).cluster_ids)]
        error += float(((chunk.ssd + chunk.n[:, None] * gaps**2) * model.factors**2).sum())
        weight += float(chunk.n.sum())
    then = sum(row["n"] - row["n_outliers"] for row in clusters)
    return error / weight / (run.squared_error / then) if run.squared_error and weight else None
