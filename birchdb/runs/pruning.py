"""Clearing away old runs, jobs and forwards, and labels that are abandoned or have faded."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Self

from birchdb import clock
from birchdb.handle.open_tree import Access, OpenTree
from birchdb.runs.publish import erase_unseen_labels
from birchdb.store import job_log
from birchdb.store.labels import Generation

_FADED = 10  # Half-lives, after which a row has a thousandth of its weight and loses its label.
_LONGEST_JOB = timedelta(days=1)


@dataclass(frozen=True)
class Pruning:
    oldest_run: int  # To keep.
    keep_jobs: int
    faded: list[Generation]
    actions: list[str]

    @classmethod
    def plan(cls, access: Access, policy: dict[str, float], unmade_runs: int) -> Self:
        oldest = (access.record.run_id or 0) + unmade_runs - int(policy["keep_runs"]) + 1
        faded = _faded_labels(access, policy["half_life"])
        counts = {
            "erase {} abandoned generation(s) of labels": len(
                access.labels.generations(visible=False)
            ),
            "erase {} generation(s) of labels whose rows have faded": len(faded),
            "prune {} old run(s)": access.runs.count_before(oldest),
        }
        actions = [action.format(count) for action, count in counts.items() if count]
        return cls(oldest, int(policy["keep_jobs"]), faded, actions)

    def carry_out(self, tree: OpenTree) -> None:
        erase_unseen_labels(tree)
        with tree.writing() as writer:
            for generation in self.faded:
                writer.labels.erase(generation)
            if self.faded:
                writer.labels.recount(writer.record.run_id)
            writer.runs.prune_before(self.oldest_run)
            abandoned = clock.now() - _LONGEST_JOB
            job_log.prune_jobs(writer.tx, writer.tree_id, self.keep_jobs, abandoned)
            if writer.record.shape.tracks_rows:
                writer.rows.settle_forwards()
            writer.runs.delete_spent_forwards()


def _faded_labels(access: Access, half_life: float) -> list[Generation]:
    """Those by a run that was replaced long ago, but for the newest, which marks the source."""
    if not half_life:
        return []
    last_old_run = access.runs.last_before(clock.now().timestamp() - _FADED * half_life)
    generations = access.labels.generations()
    return [each for each in generations[:-1] if (each.run_id or 0) < last_old_run]
