"""Turning a function and the option groups that it takes into a command."""

import inspect
from collections.abc import Callable
from dataclasses import Field, dataclass, fields
from typing import TYPE_CHECKING, Annotated, Any

import typer

import birchdb
from birchdb.cli import terminal
from birchdb.errors import InvalidValueError
from birchdb.options import Options, parse_option

if TYPE_CHECKING:
    from birchdb.api.database import Database

Command = Callable[..., None]
_NEGATABLE = ("header",)


@dataclass(frozen=True)
class Call:
    """What every command is given."""

    db: "Database"
    options: dict[str, Any]  # Those of its groups that were typed.
    as_json: bool

    def answer(self, value: Any, show: Callable[[Any], None]) -> None:
        if self.as_json:
            terminal.print_json(value)
        else:
            show(value)


def _parameter(
    name: str, kind: Any, declaration: Any, default: Any = inspect.Parameter.empty
) -> inspect.Parameter:
    annotation = Annotated[kind, declaration]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


def _from_field(option: Field[Any], panel: str) -> inspect.Parameter:
    flag = "--" + option.name.replace("_", "-")
    flags = ["-k", flag] if option.name == "k" else [flag]
    if option.name in _NEGATABLE:
        flags = [f"{flag}/--no-{option.name}"]
    metavar = option.metadata["metavar"]
    declaration = typer.Option(
        *flags,
        metavar=metavar or None,
        help=option.metadata["help"],
        rich_help_panel=panel,
        show_default=False,
    )
    return _parameter(option.name, (str if metavar else bool) | None, declaration, None)


def _common() -> list[inspect.Parameter]:
    def option(name: str, kind: type, default: Any, help: str, **more: Any) -> inspect.Parameter:
        flag = "--" + name.replace("_", "-")
        return _parameter(
            name, kind, typer.Option(flag, help=help, rich_help_panel="General", **more), default
        )

    return [
        option("json", bool, False, "Print the result as JSON."),
        option("quiet", bool, False, "Show no progress or notes."),
        option(
            "lock_timeout", float, 60, "How long to wait for another writer.", metavar="SECONDS"
        ),
        option("cache_mb", float, 256, "The page cache's size.", metavar="MB"),
    ]


def verb(app: typer.Typer, *groups: type[Options]) -> Callable[[Command], Command]:
    """Register a command whose first parameter is a Call. DATABASE comes before its own."""
    declared = {option.name: (option, group) for group in groups for option in fields(group)}

    def register(function: Command) -> Command:
        def command(
            database: str,
            json: bool,
            quiet: bool,
            lock_timeout: float,
            cache_mb: float,
            **values: Any,
        ) -> None:
            typed = {name: value for name in declared if (value := values.pop(name)) is not None}
            try:
                options = {name: parse_option(declared[name][0], typed[name]) for name in typed}
            except InvalidValueError as error:
                raise typer.BadParameter(str(error)) from None
            with (
                terminal.messages(quiet=quiet),
                birchdb.connect(database, cache_mb=cache_mb, lock_timeout=lock_timeout) as db,
            ):
                function(Call(db, options, json), **values)

        own = list(inspect.signature(function).parameters.values())[1:]
        address = typer.Argument(metavar="DATABASE", help="A SQLite path, or a postgresql:// URL.")
        parameters = [
            _parameter("database", str, address),
            *(parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in own),
            *(_from_field(option, group.title) for option, group in declared.values()),
            *_common(),
        ]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        app.command(function.__name__, help=function.__doc__)(command)
        return function

    return register
