"""What the user means by a target: first what it needs of the log, then the policy itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from os.path import exists

import polars as pl

from mclog.errors import MclogError, UsageError
from mclog.log.bins import recorded_edges
from mclog.log.layout import EXTRA, Chance, Needs
from mclog.log.log import Log, View
from mclog.log.roles import matching
from mclog.options import Reading, option
from mclog.policies.counted import counted_policy, logged_actions
from mclog.policies.functions import FunctionTarget
from mclog.policies.holdout import LearnedFrom, read_learned_from
from mclog.policies.table import PolicyFile, load_policy
from mclog.policies.targets import ColumnTarget, Policy, TableTarget, UniformTarget

# Every pair of them is summed.
MOST_TARGETS = 200
_COLUMN_ROLES = ("target_prob", "target_logp")


@dataclass(frozen=True)
class TargetSpec:
    name: str
    needs: Needs
    bind: Callable[[View], Policy]
    paths: list[str] = field(default_factory=list)
    learned_from: LearnedFrom | None = None


def choose_target(log: Log, given: object) -> TargetSpec | None:
    """`given` is `uniform`, a policy table, the name of a column, a function, or None for `target_prob`."""
    if given is None:
        role = next((role for role in _COLUMN_ROLES if role in log.roles), None)
        if role and log.roles.twins.get(role):
            log.roles.named(role, option(role))
        return _column(log.roles[role], role == "target_logp") if role else None
    if any(log.reading.get(role) for role in _COLUMN_ROLES):
        raise UsageError("give the target once: with --target, --target-prob or --target-logp.")
    if isinstance(given, str) and given.strip().casefold() == "uniform":
        _refuse_densities(log, given)
        return TargetSpec(
            "uniform", Needs(actions=True), lambda view: UniformTarget("uniform", logged_actions(view))
        )
    if isinstance(given, str) and not exists(given) and matching(given, log.roles.present):
        column = log.roles.named(given, "--target")
        return _column(column, column in log.roles.columns.get("target_logp", ()))
    if callable(given):
        if not log.has_states:
            log.roles.require("state")
        name = getattr(given, "__name__", "<lambda>").replace("<lambda>", "the target function")
        _refuse_densities(log, name)
        needs = Needs(states=True, actions=True)
        return TargetSpec(name, needs, lambda view: FunctionTarget(name, given, view.action_type))
    return choose_table(log, load_policy(given))


def named_columns(reading: Reading) -> list[Chance]:
    """Take the targets' columns out of the reading options, for a command that accepts several."""
    given = {"target_prob": reading.pop("target_prob", None), "target_logp": reading.pop("target_logp", None)}
    return [
        Chance(str(name), role == "target_logp") for role, names in given.items() for name in _several(names)
    ]


def choose_targets(log: Log, given: object, columns: Sequence[Chance]) -> list[TargetSpec]:
    """A list of targets and `columns`, under names that differ. With neither, the log's own, if any."""
    found = [choose_target(log, target) for target in _several(given)]
    found += [_column(log.roles.named(name, "a target"), logarithm) for name, logarithm in columns]
    choices = [choice for choice in found or [choose_target(log, None)] if choice]
    if len(choices) > MOST_TARGETS:
        raise UsageError(f"{len(choices):,} targets are more than the limit of {MOST_TARGETS}.")
    names = [choice.name for choice in choices]
    # Frames, dicts and lambdas have no name of their own.
    return [
        replace(choice, name=f"target {place}") if names.count(choice.name) > 1 else choice
        for place, choice in enumerate(choices, 1)
    ]


def _several(given: object) -> list[object]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def _refuse_densities(log: Log, name: str) -> None:
    if log.reading.get("density"):
        raise MclogError(
            f"{name} gives probabilities of actions, which cannot be set against densities. "
            "Log the target's density, and name it with --target-prob or --target-logp."
        )


def _column(name: str, logarithm: bool) -> TargetSpec:
    target = ColumnTarget(name, EXTRA + name, logarithm)
    return TargetSpec(name, Needs(targets=(Chance(name, logarithm),)), lambda view: target)


def choose_table(log: Log, policy: PolicyFile) -> TargetSpec:
    _refuse_densities(log, policy.name)
    if "bins" in policy.recorded:
        log.use_bins(recorded_edges(policy.recorded["bins"], policy.name), policy.name)

    def bind(view: View) -> Policy:
        states = view.state_schema if log.has_states else pl.Schema()
        return TableTarget(policy.name, policy.typed(states, view.action_type, log.roles["action"]))

    learned_from = read_learned_from(policy.recorded.get("learned_from"), policy.name)
    return TargetSpec(
        policy.name, Needs(states=log.has_states, actions=True), bind, policy.paths, learned_from
    )


def choose_behavior(log: Log) -> TargetSpec:
    """The logging policy: its logged probabilities, or if the user asks, its logged frequencies."""
    if log.reading.get("estimate_behavior"):
        return TargetSpec("counted", Needs(states=log.has_states, actions=True), _counted)
    role = "behavior_prob" if "behavior_prob" in log.roles else "behavior_logp"
    return TargetSpec(
        role, Needs(behavior=True), lambda view: ColumnTarget(role, role, role == "behavior_logp")
    )


def _counted(view: View) -> Policy:
    table, states = counted_policy(view)
    if view.rows >= 100 and states > view.rows / 2:
        raise MclogError(
            f"{view.log.name}: --estimate-behavior counts actions by state, but the states hardly repeat "
            f"({states:,} in {view.rows:,} rows). Group them with --bins, or name fewer columns with --state."
        )
    return TableTarget(table.name, table)
