"""Running a command as the library call of the same name."""

from typing import Any

import click

import mclog
from mclog.cli.terminal import progress_bar, say, show
from mclog.results.page import Result
from mclog.wording import printable

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON, unrounded.")


def mirror(*arguments: Any, as_json: bool = False, **options: Any) -> Result:
    """Call the function that the current command is named after, with the options given, and print."""
    context = click.get_current_context()
    given = {
        name: value
        for name, value in options.items()
        if context.get_parameter_source(name) is not click.core.ParameterSource.DEFAULT
    }
    try:
        with progress_bar():
            result = getattr(mclog, str(context.command.name))(*arguments, **given)
    except mclog.UsageError as error:
        raise click.UsageError(printable(str(error))) from None
    except mclog.MclogError as error:
        say(f"Error: {printable(str(error))}", error=True)
        context.exit(1)
    show(result, as_json)
    if getattr(result, "passed", None) is False:  # a requirement is not met
        context.exit(3)
    return result
