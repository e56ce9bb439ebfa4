"""A command that mirrors the library's function of the same name: an option for each keyword."""

from collections.abc import Mapping, Sequence
from typing import Any

import click

import mclog
from mclog.cli.terminal import progress_bar, say, show
from mclog.options import Option, Reading, declared, option
from mclog.wording import printable

_SHORT = {"output": ["-o"], "episodes": ["-n"]}
# Any other option is handed on as text.
_TYPES: dict[object, Any] = {float: float, float | None: float, int: int, int | None: int}
_TYPES[tuple[float, float] | None] = float, float
_JSON = click.Option(["--json", "as_json"], is_flag=True, help="Print the result as JSON, unrounded.")
_PATH = click.Path(readable=False)  # which a shell completes


class Mirror(click.Command):
    """`fixed` holds keywords that the command always passes."""

    def __init__(
        self,
        name: str,
        text: str,
        examples: Sequence[str],
        keywords: type,
        required: str | None = None,
        fixed: Mapping[str, object] | None = None,
    ) -> None:
        lines = "".join(f"\n  mclog {name} {example}" for example in examples)
        super().__init__(name, help=f"{text}\n\n\b\nExample:{lines}")
        self.fixed, options = fixed or {}, declared(keywords)
        if "episode" in options:
            self.params.append(click.Argument(["log"], nargs=-1, required=True, type=_PATH))
        else:
            self.params.append(click.Argument(["env"]))
        several_targets = "target" in options and options["target"].help.repeatable
        for each in options.values():
            if each.help.metavar:
                repeatable = each.help.repeatable or (several_targets and each.name.startswith("target_"))
                self.params.append(_click_option(each, repeatable, each.name == required))
        self.params.append(_JSON)

    def invoke(self, ctx: click.Context) -> None:
        """Call the function with the options that were given, and print its result."""
        given = {
            name: value
            for name, value in ctx.params.items()
            if ctx.get_parameter_source(name) is not click.core.ParameterSource.DEFAULT
        }
        as_json = given.pop("as_json", False)
        try:
            with progress_bar():
                result = getattr(mclog, str(self.name))(**given, **self.fixed)
        except mclog.UsageError as error:
            raise click.UsageError(printable(str(error)), ctx) from None
        except mclog.MclogError as error:
            say(f"Error: {printable(str(error))}", error=True)
            ctx.exit(1)
        show(result, as_json)
        if self.name == "check" and not result.trusted:
            ctx.exit(1)
        if getattr(result, "passed", None) is False:  # a requirement is not met
            ctx.exit(3)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [param for param in self.get_params(ctx) if isinstance(param, click.Option)]
        for title, reading in (("Options", False), ("Reading the log", True)):
            section = [p for p in options if (p.name in Reading.__annotations__) == reading]
            if records := [record for p in section if (record := p.get_help_record(ctx))]:
                with formatter.section(title):
                    formatter.write_dl(records)


def _click_option(declaration: Option, repeatable: bool, required: bool) -> click.Option:
    name, kind, about = declaration
    flags = [*_SHORT.get(name, ()), option(name)]
    if kind is bool:
        return click.Option(flags, is_flag=True, help=about.text)
    if kind == bool | None:
        return click.Option([f"{option(name)}/{option('no_' + name)}"], default=None, help=about.text)
    text = about.text if about.default is None else f"{about.text}  [default: {about.default}]"
    text += "  [repeatable]" * repeatable
    if declaration.choices:
        return click.Option(flags, type=click.Choice(declaration.choices), help=text)
    once = name.startswith("target") and not repeatable
    return click.Option(
        flags,
        type=_PATH if about.metavar in ("FILE", "POLICY") else _TYPES.get(kind, str),
        metavar=about.metavar,
        required=required,
        multiple=repeatable or once,
        callback=_only_one if once else None,
        help=text,
    )


def _only_one(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> str | None:
    """click would keep the last without a word."""
    if len(given) > 1:
        raise click.BadParameter("this command takes one target. `mclog compare` takes several.")
    return given[0] if given else None
