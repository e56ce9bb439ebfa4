"""Options that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar, get_args

import click

from mclog.estimators import ESTIMATORS, INTERVALS
from mclog.options import Help, Reading, choices

F = TypeVar("F", bound=Callable[..., Any])


def together(*decorators: Callable[[F], F]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


class ReadingOption(click.Option):
    """Listed under a heading of its own in a command's help."""


class LogCommand(click.Command):
    """A command that takes logs, and so every reading option."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.params.insert(
            0, click.Argument(["log"], nargs=-1, required=True, type=click.Path(readable=False))
        )
        target = next((param for param in self.params if param.name == "target"), None)
        for name, (kind, about) in command_line_options().items():
            described = _described(name, kind, about)
            if target and name.startswith("target_"):
                described |= {"multiple": True, "callback": target.callback}
            self.params.append(ReadingOption([f"--{name.replace('_', '-')}"], **described))

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, reading in (("Options", False), ("Reading the log", True)):
            options = [p for p in self.get_params(ctx) if isinstance(p, ReadingOption) == reading]
            with formatter.section(title):
                formatter.write_dl([record for p in options if (record := p.get_help_record(ctx))])


def command_line_options() -> dict[str, tuple[object, Help]]:
    """The reading options that have a help text. The others take Python objects."""
    parts = {name: get_args(annotation) for name, annotation in Reading.__annotations__.items()}
    return {name: (some[0], some[-1]) for name, some in parts.items() if some and isinstance(some[-1], Help)}


def _described(name: str, kind: object, about: Help) -> dict[str, Any]:
    if kind is bool:
        return {"help": about.text, "is_flag": True}
    if choices(name):
        return {"help": about.text, "type": click.Choice(choices(name))}
    if kind == float | None:
        return {"help": about.text, "metavar": about.metavar, "type": float}
    return {"help": about.text, "metavar": about.metavar, "multiple": about.repeatable}


def _only_one(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> str | None:
    """click would keep the last without a word."""
    if len(given) > 1:
        raise click.BadParameter("this command takes one target. `mclog compare` takes several.")
    return given[0] if given else None


def target_option(text: str, *, multiple: bool = False) -> Callable[[F], F]:
    """With `multiple`, --target-prob and --target-logp may be repeated too."""
    kinds = "a policy table, a column of probabilities, uniform or always:ACTION"
    return click.option(
        "--target",
        metavar="POLICY",
        multiple=True,
        callback=None if multiple else _only_one,
        type=click.Path(readable=False),
        help=f"{text}: {kinds}.",
    )


gamma_option = click.option(
    "--gamma", type=float, default=1.0, metavar="G", help="The discount.  [default: 1]"
)
scheduler_option = click.option("--scheduler", metavar="tcp://HOST:PORT", help="Run on this Dask cluster.")
missing_states_option = click.option(
    "--missing-states",
    type=click.Choice(["error", "behavior"]),
    help="Refuse a logged state that a policy lacks, or keep the logging policy there.  [default: error]",
)
in_sample_option = click.option(
    "--in-sample", is_flag=True, help="Score a learned policy on the episodes that it was learned from, too."
)
scoring_options: Callable[[Any], Any] = together(
    gamma_option,
    click.option("--level", type=float, default=0.95, metavar="P", help="Of the intervals.  [default: 0.95]"),
    click.option(
        "--return-range", type=float, nargs=2, metavar="LOW HIGH", help="Bounds on any episode's return."
    ),
    missing_states_option,
)


estimator_option = click.option(
    "--estimator",
    metavar="NAME",
    multiple=True,
    help=f"{', '.join(ESTIMATORS)} or all. The first given is the headline.  "
    f"[default: {next(iter(ESTIMATORS))}]",
)
interval_option = click.option(
    "--interval",
    type=click.Choice(INTERVALS),
    help="bound holds at any sample size, and needs --return-range. bootstrap is often too narrow.",
)
seed_option = click.option(
    "--seed", type=int, metavar="S", help="Of the bootstrap and of cross-fitting.  [default: 0]"
)
by_option = click.option(
    "--by",
    metavar="COL",
    multiple=True,
    help="Also give the values within each segment; several columns as a,b.",
)
gate_options: Callable[[Any], Any] = together(
    *(
        click.option(
            f"--require-{side}",
            metavar="[REWARD=]X",
            multiple=True,
            help=f"Exit with 3 unless the difference's interval lies {side} X, a number or a percentage.",
        )
        for side in ("above", "below")
    ),
    click.option("--detect", metavar="X", help="Say how many episodes would show a true difference of X."),
)


def estimator_options(*, several_targets: bool = False) -> Callable[[Any], Any]:
    each = " Once for each target." if several_targets else ""
    return together(
        estimator_option,
        click.option(
            "--q-column",
            metavar="COL",
            multiple=several_targets,
            help=f"Your model's q(s, a), for doubly robust.{each}",
        ),
        click.option(
            "--v-column",
            metavar="COL",
            multiple=several_targets,
            help=f"The target's mean of that q in the state.{each}",
        ),
        interval_option,
        click.option(
            "--quantiles", metavar="P,...", multiple=True, help="Also give these quantiles of the return."
        ),
        click.option(
            "--cvar",
            metavar="P,...",
            multiple=True,
            help="Also give the mean of this lowest share of returns.",
        ),
        seed_option,
    )
