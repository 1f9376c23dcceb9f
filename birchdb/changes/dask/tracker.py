"""Partitions, which workers summarise and label. They are taken in order, and each once."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

from birchdb.changes.change import Change
from birchdb.changes.dask.ledger import PartitionLedger
from birchdb.changes.dask.routing import Partitioned
from birchdb.changes.dask.tasks import Visit, summarise
from birchdb.changes.dask.workers import Workers
from birchdb.changes.inputs import Input
from birchdb.changes.load import Load
from birchdb.changes.tracker import OvertakenError, PositionOf, Span, Work
from birchdb.encoding.encoder import Encoder
from birchdb.errors import InvalidValueError, SourceError
from birchdb.handle.open_tree import OpenTree, Writer
from birchdb.store import marks
from birchdb.store.marks import Content, Ledger, Mark
from birchdb.summaries.kinds import head_of

_NOT_FOR_PARTITIONS = ("cursor", "lookback", "max_delete")


class PartitionTracker:
    def __init__(self, tree: OpenTree, cleanup: ExitStack, source: Partitioned) -> None:
        self._tree = tree
        self._workers = Workers(source, cleanup)

    def changes(self, load: Load) -> Iterator[Change]:
        self._plan(load)
        ledger, name, as_new = self._ledger(), load.input.name, load.options.as_new
        if name in ledger.paths and name != self._workers.partitions[0].path:
            raise SourceError(
                f"{name} has been read as one source; keep to that, without a scheduler"
            )
        work = partial(summarise, load.plan.settings, self._metric(), load.plan.layout)
        record = replace(self._tree.record, layout=load.plan.layout)
        task = ledger.task(record, load.encoder, work, filter(ledger.is_counted, ledger.contents))
        rows_met = 0
        for partition, visit in self._workers.visits("Summarising partitions", task):
            if not visit.content.n_rows:
                continue
            is_rewritten = partition.path in ledger.paths and not ledger.known_as(partition, visit)
            if is_rewritten and not as_new:
                raise SourceError(
                    f"{partition.name} was rewritten: it no longer begins with the rows already "
                    "counted. If all its rows are new, pass --as-new; else load a new tree"
                )
            mark, content = ledger.meet(partition, visit)
            rows_met += content.n_rows
            if mark.rows_done >= content.n_rows:
                continue
            visit = self._workers.visit_from(task, partition, visit, mark.rows_done)
            twin = ledger.openings.get(visit.opening or "")
            if twin and not (as_new or ledger.is_repeat(mark, content)):
                raise SourceError(
                    f"the new rows of {partition.name} begin as those of {twin} did, so counted "
                    "rows seem to have been changed or cut into other partitions. If they are "
                    "new, pass --as-new; else load a new tree"
                )
            _require_enough_values(load, visit, rows_met)
            opening = mark.opening if visit.start else visit.opening
            advanced = replace(mark, path=partition.path, rows_done=content.n_rows, opening=opening)
            yield Change(partial(_advance, mark, advanced, content), summarised=visit.results)
            ledger.note(advanced, content)
        if self._tree.record.layout:
            yield Change(nullcontext)

    def since(self, position_of: PositionOf, work: Work) -> Iterator[Span]:
        record, ledger = self._tree.record, self._ledger()
        done = (each for each in ledger.contents if position_of(each.source) == each.position)
        task = ledger.task(record, Encoder.stored(record, ""), work, done)
        met = set()
        for partition, visit in self._workers.visits("Reading partitions", task):
            content = ledger.meet(partition, visit)[1]
            last = position_of(content.source) or {}
            start = last.get("rows", 0)
            start *= visit.digests.get(start) == last.get("digest")
            if start < content.n_rows and content.source not in met:
                met.add(content.source)
                results = self._workers.visit_from(task, partition, visit, start).results
                yield Span(content.source, results, None, content.position, not start)

    def _plan(self, load: Load) -> None:
        options, source = load.options, self._workers.source
        if unused := options.given().keys() & _NOT_FOR_PARTITIONS:
            raise InvalidValueError(f"{min(unused)} does not apply to partitions")
        with load.opened(Input(load.input.name, self._workers.sample())):
            if options.missing == "mean" and not load.encoder.means:
                raise InvalidValueError(
                    "missing=mean needs the whole source; fill the partitions first"
                )
        load.to_remember = {"scheduler": source.scheduler} if source.is_files else {}

    def _ledger(self) -> PartitionLedger:
        if not self._tree.is_stored:
            return PartitionLedger(Ledger({}, []))
        with self._tree.reading() as access:
            return PartitionLedger(Ledger.read(access.tx, access.tree_id))

    def _metric(self) -> list[float] | None:
        """The tree's, once it is frozen."""
        if not self._tree.is_stored:
            return None
        with self._tree.reading() as access:
            head = head_of(access)
        return head.metric if head and head.scale_frozen else None


def _require_enough_values(load: Load, visit: Visit, rows_met: int) -> None:
    report, limit = load.report, load.options.missing_limit
    for name, count in visit.missing.items():
        report.missing[name] = report.missing.get(name, 0) + count
    skipped = report.skipped + visit.results[0].skipped
    if visit.missing and skipped > limit * rows_met:
        raise SourceError(
            f"{skipped:,} of the first {rows_met:,} rows of {report.source} miss a "
            f"value, more than --max-missing {limit:g}; exclude those columns, or raise it"
        )


@contextmanager
def _advance(mark: Mark, advanced: Mark, content: Content, writer: Writer) -> Iterator[None]:
    if marks.find_mark(writer.tx, writer.tree_id, mark.source).rows_done != mark.rows_done:
        raise OvertakenError
    yield
    marks.save_mark(writer.tx, writer.tree_id, advanced)
    marks.save_content(writer.tx, writer.tree_id, content)
