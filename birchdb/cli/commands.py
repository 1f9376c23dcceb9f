"""The verbs. Each calls the method of the same name, and prints its result."""

from typing import Annotated

import typer

import birchdb
from birchdb.cli import summaries, terminal
from birchdb.cli.declaring import Call, verb
from birchdb.options import (
    INGEST_OPTIONS,
    RUN_OPTIONS,
    ClusterOptions,
    CutOptions,
    LabelOptions,
    Policy,
    ReadingOptions,
    WorkerOptions,
)

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})

Name = Annotated[str, typer.Argument(metavar="TREE", help="The tree's name.")]
AnyName = Annotated[str | None, typer.Argument(metavar="[TREE]", help="One tree; by default, all.")]
Source = Annotated[
    str | None,
    typer.Argument(
        metavar="[SOURCE]", help="A file, or - for standard input; by default, the stored source."
    ),
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Say what would change, and write nothing.")
]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"birchdb {birchdb.__version__}")
        raise typer.Exit


@app.callback()
def birchdb_command(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Cluster tables and files that keep growing, and query the result in plain SQL."""


@verb(app, *RUN_OPTIONS)
def run(call: Call, tree: Name, source: Source = None) -> None:
    """Ingest, cluster and label. Later calls reuse the stored source and options."""
    call.answer(call.db.run(tree, source, **call.options), summaries.run)


@verb(app, *INGEST_OPTIONS)
def ingest(call: Call, tree: Name, source: Source = None, dry_run: DryRun = False) -> None:
    """Add a source's rows to the tree, each exactly once."""
    call.answer(call.db.ingest(tree, source, dry_run=dry_run, **call.options), summaries.ingested)


@verb(app)
def condense(
    call: Call,
    tree: Name,
    max_entries: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The most entries to keep.")
    ] = None,
    rescale: Annotated[
        bool, typer.Option("--rescale", help="Take the scale from today's data.")
    ] = False,
) -> None:
    """Rebuild the stored tree with fewer entries, or with a renewed scale."""
    call.answer(call.db.tree(tree).condense(max_entries, rescale=rescale), summaries.condensed)


@verb(app, ClusterOptions)
def cluster(call: Call, tree: Name) -> None:
    """Group the leaf entries, and publish the clusters as a new run."""
    call.answer(call.db.tree(tree).cluster(**call.options), summaries.run)


@verb(app, CutOptions)
def cut(
    call: Call,
    tree: Name,
) -> None:
    """Cut the last run's hierarchy at another k or distance."""
    call.answer(call.db.tree(tree).cut(**call.options), summaries.run)


@verb(app)
def linkage(call: Call, tree: Name) -> None:
    """Print the last run's merges as CSV, in SciPy's linkage format."""
    call.answer(call.db.tree(tree).linkage().tolist(), summaries.linkage)


@verb(app, ReadingOptions, WorkerOptions, LabelOptions)
def label(call: Call, tree: Name, source: Source = None) -> None:
    """Give a source's rows their clusters, in TREE_labels."""
    call.answer(call.db.tree(tree).label(source, **call.options), summaries.labelled)


@verb(app, ReadingOptions, WorkerOptions)
def predict(call: Call, tree: Name, source: Source = None) -> None:
    """Print a source's labels as CSV, or with --json as JSON Lines. Writes nothing."""
    from birchdb.cli.label_output import print_labels

    print_labels(call.db.tree(tree).predict_labels(source, **call.options), as_json=call.as_json)


@verb(app, ReadingOptions)
def forget(
    call: Call,
    tree: Name,
    source: Annotated[
        str | None, typer.Argument(metavar="[SOURCE]", help="The rows, or their keys.")
    ] = None,
    keys: Annotated[
        list[str] | None,
        typer.Option(
            "--keys", metavar="A,B", help="Keys to forget; for a composite key, use a file."
        ),
    ] = None,
) -> None:
    """Take rows out of the tree: exactly by key, or approximately by value."""
    listed = [key for typed in keys for key in typed.split(",")] if keys else None
    deleted = call.db.tree(tree).forget(source, keys=listed, **call.options)
    call.answer({"deleted": deleted}, lambda _: terminal.say(f"Forgot {deleted:,} rows"))


@verb(app)
def merge(
    call: Call,
    tree: Name,
    pairs: Annotated[
        list[str], typer.Argument(metavar="--from DATABASE TREE...", help="Each tree to add.")
    ],
    marks: Annotated[int, typer.Option("--from", count=True, hidden=True)] = 0,
) -> None:
    """Add other trees to this one. Into a new tree, it moves one whole."""
    if len(pairs) != 2 * marks:
        raise typer.BadParameter("name each tree to add as --from DATABASE TREE")
    call.answer(call.db.merge(tree, *zip(pairs[::2], pairs[1::2], strict=True)), summaries.merged)


@verb(app, Policy)
def maintain(call: Call, tree: AnyName = None, dry_run: DryRun = False) -> None:
    """Do the scheduled upkeep. Exits 1 if any tree has a fault."""
    if tree is None:
        reports = call.db.maintain(dry_run=dry_run, **call.options)
    else:
        reports = [call.db.tree(tree).maintain(dry_run=dry_run, **call.options)]
    call.answer(reports, summaries.maintained)
    if not all(report.ok for report in reports):
        raise typer.Exit(1)


@verb(app)
def check(
    call: Call,
    tree: AnyName = None,
    repair: Annotated[
        bool, typer.Option("--repair", help="Rebuild pages and links from the leaf entries.")
    ] = False,
) -> None:
    """Verify every invariant, and list every fault. Exits 1 if there is one."""
    faults = (
        call.db.check(repair=repair)
        if tree is None
        else {tree: call.db.tree(tree).check(repair=repair)}
    )
    call.answer(faults, summaries.faults)
    if any(faults.values()):
        raise typer.Exit(1)


@verb(app)
def info(call: Call, tree: AnyName = None) -> None:
    """Describe a tree, or list them all."""
    if tree is None:
        call.answer(call.db.info(), summaries.trees)
    else:
        call.answer(call.db.tree(tree).info(), summaries.tree)


@verb(app)
def report(
    call: Call,
    tree: Name,
    output: Annotated[
        str | None,
        typer.Option("-o", "--output", metavar="FILE", help="By default, standard output."),
    ] = None,
) -> None:
    """Write one self-contained HTML page on the clusters."""
    page = call.db.tree(tree).report(output)
    if output:
        call.answer({"report": output}, lambda _: terminal.say(f"Wrote {output}"))
    else:
        call.answer({"html": page}, lambda _: print(page))


@verb(app)
def drop(call: Call, tree: Name) -> None:
    """Remove a tree, with its views, labels and history."""
    call.db.drop(tree)
    call.answer({"dropped": tree}, lambda _: terminal.say(f"Dropped {tree}"))


@verb(app)
def upgrade(call: Call) -> None:
    """Migrate the schema to this release's format."""
    version = call.db.upgrade()
    call.answer({"format": version}, lambda _: terminal.say(f"The format is {version}, the newest"))
