"""Each verb's result in a few lines for people."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from birchdb.cli.terminal import print_table, say
from birchdb.cli.topics import Topics, print_topics, unpublished
from birchdb.figures import caption, cluster_cells, format_figure, shortened, telling_columns
from birchdb.results import Condensed, Ingested, Labelled, Maintained, Merged, Rebuilt, Run

_MOST_NAMES = 20
_MOST_CLUSTERS = 30
_MOST_COLUMNS = 6
_MOST_MOVES = 5
_STARTS = ("born", "split", "returned")
_REMEDIES = dict.fromkeys(("text", "true or false"), "; --mixed takes categories")


def _names(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(name[:60] for name in names[:_MOST_NAMES]) + more


def ingested(report: Ingested) -> None:
    key = f"; key: {_names(report.keys)}" if report.keys else ""
    say(f"Source:  {report.source} ({report.mode}{', watched' * report.watched}{key})")
    compared = [name for name in report.columns if name not in report.profiled]
    say(f"Columns: {_names(compared)} (scale: {report.scale})")
    profiled = [name for name in report.profiled if name != report.time]
    roles = {"Places: ": report.places, "Profile:": profiled}
    say(*(f"{role} {_names(names)}" for role, names in roles.items() if names))
    if report.time and report.newest:
        say(f"Time:    {_names([report.time])}, up to {report.newest:%Y-%m-%d %H:%M} UTC")
    by_reason = defaultdict(list)
    for name, reason in report.skipped_columns.items():
        by_reason[reason + _REMEDIES.get(reason, "")].append(name)
    say(*(f"Skipped: {_names(names)} ({reason})" for reason, names in by_reason.items()))
    if report.missing:
        say(
            "Missing: "
            + _names([f"{name[:40]} {count:,}" for name, count in report.missing.items()])
        )
    counts = {
        "added": report.added,
        "updated": report.updated,
        "deleted": report.deleted,
        "skipped": report.skipped,
        "absent and kept": report.absent,
        "too late": report.late,
        "aged out": report.aged_out,
    }
    changes = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    if not (report.added or report.updated or report.deleted):
        changes = f"nothing new{'; ' * bool(changes)}{changes}"
    say(f"Rows:    {changes}{' (dry run; nothing written)' * report.dry_run}")


def labelled(report: Labelled) -> None:
    if not report.labelled + report.skipped:
        say("Labels:  no new rows; --relabel all renews the others")
        return
    say(
        f"Labels:  {report.labelled:,} rows, {report.outliers:,} of them outliers; "
        f"{report.skipped:,} skipped"
    )


def run(result: Run, topics: Topics | None = None) -> None:
    if result.ingested:
        ingested(result.ingested)
    _run_lines(vars(result), " (unchanged)" * (not result.is_new))
    if result.labelled:
        labelled(result.labelled)
    if result.moved is not None:
        _moves(result, result.moved)
    if result.is_new:
        _clusters(vars(result), topics)


def _moves(trial: Run, moved: float) -> None:
    def rows(weight: float) -> str:
        return format_figure(round(weight) if weight >= 1 else weight)

    if not moved:
        say("Moves:   no row would change cluster")
        return
    largest = trial.moves[:_MOST_MOVES]
    ways = [
        f"{rows(way['n'])} from {way['from_cluster']} to {way['to_cluster']}" for way in largest
    ]
    say(
        f"Moves:   about {rows(moved)} rows ({moved / trial.n:.1%}) would change cluster: "
        + ", ".join(ways + ["..."] * (len(trial.moves) > len(ways)))
    )


def rebuilt(report: Rebuilt, topics: Topics) -> None:
    ingested(report.ingested)
    say(f"Rebuilt: {format_figure(report.n)} rows in {report.n_entries:,} entries")
    if report.run:
        run(report.run, topics)


def _run_lines(run: dict[str, Any], note: str) -> None:
    title = f"Run {run['run_id']}:"
    if run["dry_run"]:
        title, note = "Trial:", " (dry run; nothing written)"
    elif run["restores"]:
        note = f", restored from run {run['restores']}{note}"
    size = f"{format_figure(run['n'])} row{'s' * (run['n'] != 1)}"
    if abs(run["n"] - round(run["n"])) > 1e-6:  # Its rows are aged, or weighted.
        size = f"total weight {format_figure(run['n'])}"
    say(f"{title}   {run['k']:,} cluster{'s' * (run['k'] != 1)} of {size} by {run['method']}{note}")
    if run["logged"]:
        say(f"Logs:    {_names(run['logged'])} (compared by their logarithms)")
    if run["finding"]:
        say(f"Found:   {run['finding']}")
    measures = ("squared_error", "weighted_diameter", "silhouette")
    quality = [
        f"{name.replace('_', ' ')} {format_figure(run[name])}"
        for name in measures
        if run[name] is not None
    ]
    if quality and run["structure"] != "topics":
        say(f"Quality: {', '.join(quality)}")
    events = [_event(link) for link in run["lineage"] if link["event"] != "continued"]
    if run["structure"] == "topics":  # They are many, and the new ones have their own list.
        links = [link for link in run["lineage"] if link["event"] != "continued"]
        changed = {
            (e["event"], e["to_cluster" if e["event"] in _STARTS else "from_cluster"])
            for e in links
        }
        counts = Counter(event for event, _ in changed)
        events = [f"{count:,} {event}" for event, count in sorted(counts.items())]
    if events and run["run_id"] > 1 and run["is_new"]:
        say(f"Changes: {_names(events)}")


def _event(link: dict[str, Any]) -> str:
    old, new = link["from_cluster"], link["to_cluster"]
    if old is None or new is None:
        return f"#{new if old is None else old} {link['event']}"
    return f"#{new} split from #{old}" if link["event"] == "split" else f"#{old} merged into #{new}"


def _clusters(run: dict[str, Any], topics: Topics | None) -> None:
    if run["has_topics"]:
        print_topics(run, topics() if topics else unpublished(run))
        return
    largest = sorted(run["clusters"], key=lambda cluster: -cluster["n"])[:_MOST_CLUSTERS]
    shown = telling_columns(run, _MOST_COLUMNS)
    names = [shortened(run["columns"][column], 20) for column in shown]
    # The figures leave outliers out, which must show once they are many, as hdbscan's noise is.
    has_many = sum(each["n_outliers"] for each in run["clusters"]) > run["n"] / 20
    sizes = ["n", "n_outliers"] if has_many else ["n"]
    rows = [
        [
            str(each["cluster_id"]),
            *(format_figure(each[size]) for size in sizes),
            *cluster_cells(run, each, shown),
        ]
        for each in largest
    ]
    say("")
    print_table(["cluster", *sizes, *names], rows)
    left_out = {
        "smaller clusters": run["k"] - len(rows),
        "more columns": len(run["columns"]) - len(names),
    }
    if rest := [f"{count:,} {what}" for what, count in left_out.items() if count]:
        say(f"(SQL has {' and '.join(rest)})")
    width = max(len(row[0]) for row in rows)
    say("", *(f"#{each['cluster_id']:<{width}} {caption(each)}" for each in largest))


def tree(info: dict[str, Any], topics: Topics) -> None:
    settings = {name: value for name, value in info["settings"].items() if name != "n_features"}
    say(f"Tree:    {info['name']} in {info['database']}")
    size = f"{format_figure(info['n'])} rows in {info['n_entries']:,} entries"
    if "height" in info:
        size += f", {info['n_nodes']:,} pages, height {info['height']}"
        size += f", threshold {info['threshold']:.4g}"
    else:
        settings = {"max_entries": settings.get("max_entries")}
    lines = {
        "Size:": f"{size}; {info['n_labels']:,} labels",
        "Columns:": _names(info["columns"]),
        "Model:": info.get("model"),
        "Key:": _names(info["keys"]),
        "Source:": info["source"],
        "Watched:": info["watched"],
        "Options:": ", ".join(
            f"{name}={value}" for name, value in settings.items() if value is not False
        ),
        "Policy:": ", ".join(f"{name}={value:g}" for name, value in info["policy"].items()),
        "SQL:": _names(info["relations"]),
    }
    say(*(f"{title:9}{text}" for title, text in lines.items() if text))
    for job in info["jobs"][:1]:
        note = f": {job['message']}" if job["message"] else ""
        say(
            f"Job:     {job['verb']} at {job['started_at']:%Y-%m-%d %H:%M} UTC, "
            f"{job['status']}{note}"
        )
    if last := info["run"]:
        asked = ", ".join(
            f"{name}={value}" for name, value in last["options"].items() if name != "method"
        )
        _run_lines(last, f" ({asked})")
        _clusters(last, topics)


def trees(infos: list[dict[str, Any]]) -> None:
    rows = [
        [
            info["name"],
            format_figure(info["n"]),
            f"{info['n_entries']:,}",
            str((info["run"] or {}).get("k", "")),
        ]
        for info in infos
    ]
    print_table(["tree", "rows", "entries", "clusters"], rows)


def condensed(report: Condensed) -> None:
    say(
        f"Condensed {report.entries_before:,} entries to {report.entries_after:,}; "
        f"the threshold is {report.threshold:.4g}"
    )


def linkage(merges: list[list[float]]) -> None:
    say(
        "left,right,height,size",
        *(f"{a:.0f},{b:.0f},{height!r},{size:.0f}" for a, b, height, size in merges),
    )


def merged(report: Merged) -> None:
    if report.merged:
        say(f"Merged {_names(report.merged)}: {format_figure(report.added)} rows added")
    if report.already_merged:
        say(f"Already merged: {_names(report.already_merged)}")


def maintained(reports: list[Maintained]) -> None:
    for report in reports:
        done = "; ".join(report.actions) or ("not maintained" if report.faults else "nothing to do")
        say(f"{report.tree}: {'would ' * (report.dry_run and bool(report.actions))}{done}")
        if report.fit_drift is not None:
            say(f"  fit: {report.fit_drift:.2f} times the last run's squared error a row")
        if report.scale_drift:
            drifts = [
                f"{name[:30]} {'is no longer constant' if ratio is None else f'x{ratio:.3g}'}"
                for name, ratio in report.scale_drift.items()
            ]
            say(f"  scale: {_names(drifts)}; `birchdb condense --rescale` renews it")
        say(*(f"  fault: {fault}" for fault in report.faults))


def faults(by_tree: dict[str, list[str]]) -> None:
    for name, found in by_tree.items():
        say(*(f"{name}: {fault}" for fault in found or ["ok"]))
