"""Write docs/cli.md from the command line's own declarations."""

from pathlib import Path
from typing import Any

from birchdb.cli.commands import app

PAGE = Path(__file__).resolve().parents[1] / "docs" / "cli.md"
INTRODUCTION = """# Command line

<!-- Written by scripts/write_cli_reference.py. -->

`birchdb` and `python -m birchdb` are the same. DATABASE is a SQLite path or a `postgresql://` \
URL. Only `run`, `ingest` and `merge` create a database or a tree.

Results go to standard output, and progress and messages to standard error. The exit code is 0 on \
success, 1 on a failure that birchdb explains in one message, and 2 on wrong usage.
"""


def _table(options: list[Any]) -> list[str]:
    rows = ["| Option | Meaning |", "| --- | --- |"]
    for option in options:
        flags = ", ".join(option.opts + option.secondary_opts)
        rows.append(f"| `{flags} {option.metavar or ''}".rstrip() + f"` | {option.help} |")
    return [*rows, ""]


def reference() -> str:
    lines = [INTRODUCTION]
    groups: dict[str, dict[str, Any]] = {}
    for name, command in app.commands.items():
        arguments = [
            each.name.upper() if each.required else f"[{each.name.upper()}]"
            for each in command.params
            if each.param_type_name == "argument"
        ]
        options = [each for each in command.params if each.param_type_name == "option"]
        lines += [f"## {name}", "", f"`birchdb {name} {' '.join(arguments)}`", "", command.help, ""]
        titles = dict.fromkeys(each.title for each in options if each.title)
        if name == "cut":  # It takes only a part of its group.
            del titles["Clustering"]
        for option in options:
            if option.title in titles:
                groups.setdefault(option.title, {})[option.name] = option
        if own := [o for o in options if o.title not in titles]:
            lines += _table(own)
        links = ", ".join(f"[{title.lower()}](#{title.lower()}-options)" for title in titles)
        lines += [f"Shared options: {links}.", ""]
    for title, members in groups.items():
        lines += [f"## {title} options", "", *_table(list(members.values()))]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(reference())
