"""What the name of an environment stands for, and the options that any environment takes."""

import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import numpy as np
import polars as pl

from mclog.errors import MclogError, UsageError
from mclog.io.labels import canonical
from mclog.io.values import in_type, typed_out, without_missing
from mclog.simulators.examples import BUILT_IN
from mclog.simulators.gym import GymEnvironment, limited, make
from mclog.simulators.problem import FiniteProblem, StateActions, flat, read_problem
from mclog.wording import listed, shown


@contextmanager
def open_environment(
    env: object, max_steps: int | None
) -> Iterator[tuple[FiniteProblem | GymEnvironment, list[str]]]:
    """The environment, and the files that describe it. `max_steps` replaces a time limit of its own."""
    if isinstance(env, str) and env.startswith("gym:"):
        with closing(make(env.removeprefix("gym:"))) as made, limited(env, made, max_steps) as environment:
            yield environment, []
    elif hasattr(type(env), "reset") and hasattr(type(env), "step"):
        spec = getattr(env, "spec", None)
        name = f"gym:{spec.id}" if spec else type(getattr(env, "unwrapped", env)).__name__
        with limited(name, env, max_steps) as environment:
            yield environment, []
    else:
        if isinstance(env, str) and env.lower() in BUILT_IN:
            problem, paths = BUILT_IN[env.lower()](), list[str]()
        elif isinstance(env, str) and "." not in env and not os.path.exists(env):
            raise UsageError(
                f"there is no environment {shown(env)}. "
                f"Name one of {listed(BUILT_IN)}, gym:ID, or a file of transitions."
            )
        else:
            problem, paths = read_problem(env)
        yield replace(problem, time_limit=max_steps or problem.time_limit), paths


def started(problem: FiniteProblem, start: object, uniformly: bool = False) -> FiniteProblem:
    """The problem with its first state fixed, or else, if asked, drawn uniformly."""
    size = len(problem.start)
    if start is not None:
        return replace(problem, start=(np.arange(size) == _find(problem.choices, start)).astype(float))
    return replace(problem, start=np.full(size, 1 / size)) if uniformly else problem


def _find(choices: StateActions, start: object) -> int:
    """A state given as a value, a tuple, a dict of fields, or text such as `x=1,y=2` or `1,2`."""
    states = flat(choices.states)
    names = states.columns
    given: Any = start
    if isinstance(start, str) and (len(names) > 1 or start.startswith(f"{names[0]}=")):
        items = [item.partition("=") for item in (start.split(",") if len(names) > 1 else [start])]
        named = {name.strip(): value.strip() for name, sign, value in items if sign}
        given = named if len(named) == len(items) else tuple(name.strip() for name, _, _ in items)
    if isinstance(given, tuple | list) and len(given) == len(names) > 1:
        given = dict(zip(names, given, strict=True))
    fields = given if isinstance(given, Mapping) else {names[0]: given}
    matches = np.full(states.height, set(fields) == set(names))
    for column in states if matches.any() else ():
        text = canonical(pl.Series([typed_out(fields[column.name])], dtype=pl.String))
        value = in_type(text, column.dtype)
        is_unreadable = value.has_nulls() and not without_missing(text).has_nulls()
        matches &= column.eq_missing(value).to_numpy() & (not is_unreadable)
    if not matches.any():
        example = choices.describe(0).replace(", ", ",")
        raise MclogError(f"--start: there is no state {shown(start, 200)}. Write one like {example}.")
    return int(matches.argmax())


def check_options(missing_states: str, fractions: Mapping[str, Any], counts: Mapping[str, Any]) -> None:
    """`fractions` lie in [0, 1], and `counts` are whole and positive, by the option's name."""
    if missing_states not in ("error", "uniform"):
        raise UsageError(f"--missing-states must be error or uniform, not {shown(missing_states)}.")
    for name, value in fractions.items():
        if not (isinstance(value, Real) and 0 <= float(value) <= 1):
            raise UsageError(f"{name} must be in [0, 1], not {shown(value)}.")
    for name, value in counts.items():
        whole = isinstance(value, Integral) or (isinstance(value, float) and value.is_integer())
        if value is not None and not (whole and 1 <= value < 2**62):
            raise UsageError(f"{name} must be a whole number, 1 or more, not {shown(value)}.")
