"""What the user means by a target: first what it needs of the log, then the policy itself."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from os import PathLike
from os.path import exists
from pathlib import PurePath
from typing import Any

import polars as pl

from mclog.errors import MclogError, UsageError
from mclog.io.labels import canonical
from mclog.io.values import in_type
from mclog.log.bins import recorded_edges
from mclog.log.layout import EXTRA, Chance, Needs, state_name
from mclog.log.log import Log, View
from mclog.log.roles import matching
from mclog.options import Reading, option
from mclog.policies.counted import counted_policy, logged_actions
from mclog.policies.fitted import fits_behavior, fitted_behavior
from mclog.policies.functions import Classifier, FunctionTarget
from mclog.policies.holdout import LearnedFrom, read_learned_from
from mclog.policies.kernel import kernel_target
from mclog.policies.rules import RuleList, RulesTarget
from mclog.policies.table import PolicyFile, load_policy
from mclog.policies.targets import (
    ActionColumnTarget,
    AvailableTarget,
    ColumnTarget,
    Policy,
    TableTarget,
    UniformTarget,
)
from mclog.wording import listed, shown

# Every pair of them is summed.
MOST_TARGETS = 200
# A chart has room for a name of so many letters.
LONGEST_NAME = 28
_COLUMN_ROLES = ("target_prob", "target_logp", "target_action")
_ALWAYS = re.compile(r"(?is)\s*always\s*:(.*)")
_POLICY_WORD = re.compile(r"(?is)\s*(uniform|always\s*:.*|.*\.([ct]sv|parquet|jsonl?|xlsx))\s*")


@dataclass(frozen=True)
class TargetSpec:
    """A policy before the log is read. `bind` makes it, from a view that has the columns in `needs`."""

    name: str
    needs: Needs
    bind: Callable[[View], Policy]
    paths: list[str] = field(default_factory=list)
    learned_from: LearnedFrom | None = None

    def named(self, name: str) -> "TargetSpec":
        return replace(self, name=name, bind=lambda view: replace(self.bind(view), name=name))


def choose_target(log: Log, given: object) -> TargetSpec | None:
    """`given` is anything that `estimate` takes as its target, or None for the log's own column."""
    if given is None:
        role = next((role for role in _COLUMN_ROLES if role in log.roles), None)
        if role and log.roles.twins.get(role):
            log.roles.named(role, option(role))
        return _column(log, role, log.roles[role]) if role else None
    if any(log.reading.get(role) and role in log.roles for role in _COLUMN_ROLES):
        raise UsageError(
            "give the target once: with --target, --target-prob, --target-logp or --target-action."
        )
    if isinstance(given, str) and given.strip().casefold() == "uniform":
        return _uniform(log)
    if isinstance(given, str) and not exists(given):
        if matching(given, log.roles.present):
            column = log.roles.named(given, "--target")
            roles = [role for role in _COLUMN_ROLES if column in log.roles.columns.get(role, ())]
            return _column(log, roles[0] if roles else "target_prob", column)
        if always := _ALWAYS.fullmatch(given):
            return _always(log, given.strip(), always[1].strip())
    if callable(given) or _is_model(given):
        return _function(log, given if callable(given) else Classifier(given))
    return choose_table(log, load_policy(given))


def named_columns(reading: Reading) -> list[tuple[str, str]]:
    """Take the targets' roles and columns out of the reading options, for a command that accepts several."""
    options: Any = reading
    named = [(role, str(name)) for role in _COLUMN_ROLES for name in _several(options.pop(role, None))]
    options.update({role: name for role, name in named if name.casefold() == "none"})
    return [(role, name) for role, name in named if name.casefold() != "none"]


def choose_targets(log: Log, given: object, columns: Sequence[tuple[str, str]]) -> list[TargetSpec]:
    """A list or a dict of targets, and `columns`, under names that differ. With neither, the log's own."""
    if isinstance(given, Mapping) and _names_policies(log, given):
        found = [spec.named(name) for name, policy in given.items() if (spec := choose_target(log, policy))]
    else:
        found = [spec for target in _several(given) if (spec := choose_target(log, target))]
    found += [_column(log, role, log.roles.named(name, option(role))) for role, name in columns]
    if not found and (own := choose_target(log, None)):
        return [own]
    if len(found) > MOST_TARGETS:
        raise UsageError(f"{len(found):,} targets are more than the limit of {MOST_TARGETS}.")
    # Frames, dicts and lambdas have no name of their own, and the logging policy has taken one.
    names = ["logging policy", *(spec.name for spec in found)]
    return [
        spec.named(f"target {place}") if names.count(spec.name) > 1 else spec
        for place, spec in enumerate(found, 1)
    ]


def with_short_names(specs: list[TargetSpec]) -> list[TargetSpec]:
    """If a path is too long for a chart, name each file by as little of its path as tells it apart."""
    paths = {s.name: PurePath(s.name).parts for s in specs if s.paths and s.paths[0].startswith(s.name)}
    if max(map(len, paths), default=0) <= LONGEST_NAME:
        return specs
    others = [PurePath(spec.name).parts for spec in specs]

    def short(parts: tuple[str, ...]) -> str:
        ends = (parts[-n:] for n in range(1, len(parts) + 1))
        end = next((end for end in ends if sum(other[-len(end) :] == end for other in others) == 1), parts)
        return str(PurePath(*end))

    return [spec.named(short(paths[spec.name])) if spec.name in paths else spec for spec in specs]


def _several(given: object) -> list[object]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def _is_model(given: object) -> bool:
    return hasattr(type(given), "predict") or hasattr(type(given), "predict_proba")


def _names_policies(log: Log, given: Mapping[Any, Any]) -> bool:
    """Whether a dict is `{name: policy}`, and not `{state: action}` or `{state: {action: prob}}`."""

    def may_be_policy(value: object) -> bool:
        if isinstance(value, str):
            return bool(_POLICY_WORD.fullmatch(value) or exists(value) or matching(value, log.roles.present))
        is_table = (
            isinstance(value, Mapping | PathLike) or hasattr(value, "columns") or hasattr(value, "to_frame")
        )
        return is_table or callable(value) or _is_model(value)

    def is_distribution(value: object) -> bool:
        if not isinstance(value, Mapping) or not all(isinstance(prob, Real) for prob in value.values()):
            return False
        return sum(value.values()) in (0, 1, 100) or any(prob % 1 for prob in value.values())

    named = bool(given) and all(isinstance(name, str) and may_be_policy(given[name]) for name in given)
    return named and not (log.has_states and any(map(is_distribution, given.values())))


def _refuse_densities(log: Log, name: str) -> None:
    if log.reading.get("density"):
        raise MclogError(
            f"{name} gives probabilities of actions, which cannot be set against densities. "
            "Name a column of the target's density with --target-prob, or of its action with --target-action."
        )


def _column(log: Log, role: str, name: str) -> TargetSpec:
    if role != "target_action":
        chance = Chance(name, role == "target_logp")
        target = ColumnTarget(name, EXTRA + name, chance.logarithm)
        return TargetSpec(name, Needs(targets=(chance,)), lambda view: target)
    if log.reading.get("density"):
        needs = Needs(actions=True, labels=(name,))
        return TargetSpec(
            name, needs, lambda view: kernel_target(view, name, EXTRA + name, choose_behavior(log).bind(view))
        )
    if name in log.roles.columns.get(role, ()):
        return TargetSpec(name, Needs(target_action=True), lambda view: ActionColumnTarget(name, role))
    needs = Needs(actions=True, labels=(name,))
    return TargetSpec(name, needs, lambda view: ActionColumnTarget(name, EXTRA + name))


def _uniform(log: Log) -> TargetSpec:
    _refuse_densities(log, name := "uniform")
    if "available" in log.roles:
        return TargetSpec(name, Needs(actions=True, available=True), lambda view: AvailableTarget(name))
    return TargetSpec(name, Needs(actions=True), lambda view: UniformTarget(name, logged_actions(view)))


def _always(log: Log, name: str, written: str) -> TargetSpec:
    _refuse_densities(log, name)

    def bind(view: View) -> Policy:
        action = canonical(in_type(pl.Series("action", [written]), view.action_type))
        # The first rows mostly have it, which spares a pass.
        early = next(view.frames())["action"].cast(view.action_type)
        if not (early == action).any() and not ((logged := logged_actions(view)) == action).any():
            raise MclogError(
                f"{log.name} never has the action '{shown(written)}', so it cannot score {shown(name)}. "
                f"Its actions are {listed(logged.to_list(), 10)}."
            )
        return UniformTarget(name, action)

    return TargetSpec(name, Needs(actions=True), bind)


def _function(log: Log, function: Callable[[pl.DataFrame], Any]) -> TargetSpec:
    if not log.has_states:
        log.roles.require("state")
    name = getattr(function, "__name__", "<lambda>").replace("<lambda>", "the target function")
    _refuse_densities(log, name)

    def bind(view: View) -> Policy:
        declared = {state_name(column): dtype for column, dtype in log.source.categories.items()}
        texts = [column for column, dtype in view.feature_schema.items() if dtype == pl.String]
        categories = {column: declared[column] for column in texts if column in declared}
        return FunctionTarget(name, function, view.action_type, categories, bool(view.layout.bins))

    return TargetSpec(name, Needs(features=True, actions=True), bind)


def choose_table(log: Log, policy: PolicyFile) -> TargetSpec:
    _refuse_densities(log, policy.name)
    if "bins" in policy.recorded:
        log.use_bins(recorded_edges(policy.recorded["bins"], policy.name), policy.name)

    def bind(view: View) -> Policy:
        states = view.state_schema if log.has_states else pl.Schema()
        return TableTarget(policy.name, policy.typed(states, view.action_type, log.roles["action"]))

    learned_from = read_learned_from(policy.recorded.get("learned_from"), policy.name)
    needs = Needs(states=log.has_states, actions=True)
    if "rule" in policy.table.columns and log.has_states:
        view = log.view(Needs(features=True, actions=True))
        if rules := RuleList.of(policy, view.feature_schema):
            target = RulesTarget.of(rules, view.action_type, log.roles["action"])
            return TargetSpec(policy.name, view.layout.needs, lambda view: target, policy.paths, learned_from)
    return TargetSpec(policy.name, needs, bind, policy.paths, learned_from)


def choose_behavior(log: Log, seed: int = 0) -> TargetSpec:
    """The logging policy: its logged probabilities, or if the user asks, counted or fitted ones."""

    def estimated(view: View) -> Policy:
        if log.reading.get("density"):
            raise UsageError("--estimate-behavior needs discrete actions. With --density, log the densities.")
        if "available" in log.roles and log.roles["available"] not in log.roles.columns.get("state", ()):
            raise MclogError(
                f"{log.name}: --estimate-behavior finds the actions' probabilities by state, but they also "
                f"depend on {log.roles['available']}. Add that column to --state, or use --available none."
            )
        return (
            fitted_behavior(view, seed)
            if fits_behavior(view)
            else TableTarget("counted", counted_policy(view))
        )

    if log.reading.get("estimate_behavior"):
        return TargetSpec("estimated", Needs(actions=True), estimated)
    role = "behavior_prob" if "behavior_prob" in log.roles else "behavior_logp"
    policy = ColumnTarget(role, role, role == "behavior_logp")
    return TargetSpec(role, Needs(behavior=True), lambda view: policy)
