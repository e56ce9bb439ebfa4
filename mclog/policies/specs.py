"""What the user means by a target: first what it needs of the log, then the policy itself."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from inspect import ismethod
from numbers import Real
from os import PathLike
from os.path import exists
from pathlib import PurePath
from typing import Any, Self

import polars as pl

from mclog.errors import MclogError, UsageError
from mclog.io.labels import canonical
from mclog.io.values import in_type
from mclog.log.batch import Batch
from mclog.log.bins import recorded_edges
from mclog.log.codes import Codes
from mclog.log.layout import EXTRA, Chance, Needs, state_name
from mclog.log.log import Log, View
from mclog.log.roles import matching
from mclog.options import Reading, option
from mclog.policies.functions import Classifier, FunctionTarget, feature_names
from mclog.policies.holdout import LearnedFrom, read_learned_from
from mclog.policies.kernel import kernel_target
from mclog.policies.rules import RuleList, RulesTarget
from mclog.policies.table import PolicyFile, load_policy
from mclog.policies.targets import ActionColumnTarget, AvailableTarget, ColumnTarget, Policy, UniformTarget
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


def choose_target(log: Log, given: object) -> list[TargetSpec]:
    """The target of a command that takes at most one. With none given, it is the log's own, if it has one."""
    if given is not None:
        _take_state_from_models(log, [given])
        return [_target(log, given)]
    role = next((role for role in _COLUMN_ROLES if role in log.roles), None)
    if role and log.roles.twins.get(role):
        log.roles.named(role, option(role))
    return [_column(log, role, log.roles[role])] if role else []


def inputs(log: Log, targets: Sequence[TargetSpec]) -> list[str]:
    """The files that an output must not replace."""
    return [*log.paths, *(path for target in targets for path in target.paths)]


def _target(log: Log, given: object) -> TargetSpec:
    if any(log.reading.get(role) and role in log.roles for role in _COLUMN_ROLES):
        raise UsageError(
            "give the target once: with --target, --target-prob, --target-logp or --target-action."
        )
    word = given if isinstance(given, str) and not exists(given) else ""
    if isinstance(given, str) and given.strip().casefold() == "uniform":
        spec = _uniform(log)
    elif word and matching(word, log.roles.present):
        column = log.roles.named(word, "--target")
        roles = [role for role in _COLUMN_ROLES if column in log.roles.columns.get(role, ())]
        return _column(log, roles[0] if roles else "target_prob", column)
    elif always := _ALWAYS.fullmatch(word):
        spec = _always(log, word.strip(), always[1].strip())
    elif callable(given) or _is_model(given):
        spec = _function(log, given if callable(given) else Classifier(given))
    else:
        spec = choose_table(log, load_policy(given))
    if log.reading.get("density"):
        raise MclogError(
            f"{spec.name} gives probabilities of actions, which cannot be set against densities. "
            "Name a column of the target's density with --target-prob, or of its action with --target-action."
        )
    return spec


def named_columns(reading: Reading) -> list[tuple[str, str]]:
    """Take the targets' roles and columns out of the reading options, for a command that accepts several."""
    options: Any = reading
    named = [(role, str(name)) for role in _COLUMN_ROLES for name in _several(options.pop(role, None))]
    options.update({role: name for role, name in named if name.casefold() == "none"})
    return [(role, name) for role, name in named if name.casefold() != "none"]


def choose_targets(log: Log, given: object, columns: Sequence[tuple[str, str]]) -> list[TargetSpec]:
    """A list or a dict of targets, and `columns`, under names that differ. With neither, the log's own."""
    names, targets = [], _several(given)
    if isinstance(given, Mapping) and _names_policies(log, given):
        names, targets = list(given), list(given.values())
    _take_state_from_models(log, targets)
    found = [spec for target in targets for spec in choose_target(log, target)]
    if names:
        found = [replace(spec, name=name) for spec, name in zip(found, names, strict=True)]
    found += [_column(log, role, log.roles.named(name, option(role))) for role, name in columns]
    if not found:
        return choose_target(log, None)
    if len(found) > MOST_TARGETS:
        raise UsageError(f"{len(found):,} targets are more than the limit of {MOST_TARGETS}.")
    # Frames, dicts and lambdas have no name of their own, and the logging policy has taken one.
    names = ["logging policy", *(spec.name for spec in found)]
    return [
        replace(spec, name=f"target {place}") if names.count(spec.name) > 1 else spec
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

    return [replace(spec, name=short(paths[spec.name])) if spec.name in paths else spec for spec in specs]


def _several(given: object) -> list[object]:
    return [] if given is None else list(given) if isinstance(given, list | tuple) else [given]


def _is_model(given: object) -> bool:
    return hasattr(type(given), "predict") or hasattr(type(given), "predict_proba")


def _take_state_from_models(log: Log, targets: Sequence[object]) -> None:
    """If the log has no state, it is the columns that the models were fitted on, unless one has a role."""
    models = [target for target in targets if callable(target) or _is_model(target)]
    names = list(dict.fromkeys(name for model in models for name in feature_names(model)))
    taken = {column for columns in log.roles.columns.values() for column in columns}
    if names and not log.has_states and set(names) <= set(log.roles.present) - taken:
        log.roles.columns["state"] = names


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


def _column(log: Log, role: str, name: str) -> TargetSpec:
    if role != "target_action":
        chance = Chance(name, role == "target_logp")
        target = ColumnTarget(name, EXTRA + name, chance.logarithm)
        return TargetSpec(name, Needs(targets=(chance,)), lambda view: target)
    needs = Needs(actions=True, labels=(name,))
    if log.reading.get("density"):
        return TargetSpec(name, needs, lambda view: kernel_target(view, name, EXTRA + name))
    if name in log.roles.columns.get(role, ()):
        return TargetSpec(name, Needs(target_action=True), lambda view: ActionColumnTarget(name, role))
    return TargetSpec(name, needs, lambda view: ActionColumnTarget(name, EXTRA + name))


class _Actions:
    def __init__(self) -> None:
        self.codes = Codes()

    def add(self, batch: Batch) -> None:
        self.codes.encode(batch.frame["action"].to_frame())

    def merge(self, other: Self) -> None:
        self.codes.absorb(other.codes)


def _logged_actions(view: View) -> pl.Series:
    return view.reduce(_Actions).with_undecided().codes.labels()["action"].sort()


def _uniform(log: Log) -> TargetSpec:
    name = "uniform"
    if "available" in log.roles:
        return TargetSpec(name, Needs(actions=True, available=True), lambda view: AvailableTarget(name))
    return TargetSpec(name, Needs(actions=True), lambda view: UniformTarget(name, _logged_actions(view)))


def _always(log: Log, name: str, written: str) -> TargetSpec:
    def bind(view: View) -> Policy:
        action = canonical(in_type(pl.Series("action", [written]), view.action_type))
        # The first rows mostly have it, which spares a pass.
        early = next(view.frames())["action"].cast(view.action_type)
        if not (early == action).any() and not ((logged := _logged_actions(view)) == action).any():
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
    if ismethod(function):  # as many models have a `predict`
        name = f"{type(function.__self__).__name__}.{name}"

    def bind(view: View) -> Policy:
        declared = {state_name(column): dtype for column, dtype in log.source.categories.items()}
        texts = [column for column, dtype in view.feature_schema.items() if dtype == pl.String]
        categories = {column: declared[column] for column in texts if column in declared}
        return FunctionTarget(name, function, view.action_type, categories, bool(view.layout.bins))

    return TargetSpec(name, Needs(features=True, actions=True), bind)


def choose_table(log: Log, policy: PolicyFile) -> TargetSpec:
    name = policy.name
    if "bins" in policy.recorded:
        log.use_bins(recorded_edges(policy.recorded["bins"], name), name)
    learned_from = read_learned_from(policy.recorded.get("learned_from"), name)
    if "rule" in policy.table.columns and log.has_states:
        view = log.view(Needs(features=True, actions=True))
        if rules := RuleList.of(policy, view.feature_schema):
            table = rules.numbered.typed(pl.Schema({"rule": pl.Int64}), view.action_type, log.roles["action"])
            target = RulesTarget(name, rules, table)
            return TargetSpec(name, view.layout.needs, lambda view: target, policy.paths, learned_from)

    def bind(view: View) -> Policy:
        states = view.state_schema if log.has_states else pl.Schema()
        return policy.typed(states, view.action_type, log.roles["action"])

    return TargetSpec(name, Needs(states=log.has_states, actions=True), bind, policy.paths, learned_from)
