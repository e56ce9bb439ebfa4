"""What the first pass of an evaluation reads, and what it sums."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from mclog.diagnostics.overlap import TargetProbs
from mclog.diagnostics.propensity_sums import PropensitySums
from mclog.estimators.base import Estimator
from mclog.estimators.bound import BettingBound
from mclog.estimators.importance_sampling import ReturnSums
from mclog.estimators.risk import ReturnDistributions
from mclog.estimators.segments import Segments, segment_columns
from mclog.estimators.settings import Settings, built_in, is_built_in
from mclog.estimators.value_tables import Visits
from mclog.log.episodes import Blank
from mclog.log.layout import Needs
from mclog.log.log import Log, View
from mclog.log.sample import Accumulators, Filter, OfReward, hardly_repeat
from mclog.policies.behavior import fits_behavior
from mclog.policies.binding import view_for
from mclog.policies.specs import TargetSpec

_LARGE_LOG = 1_000_000
_UNTABULAR = {
    "states": "the states hardly repeat (group them with --bins, or give --q-column and --v-column)",
    "actions": "the log has no discrete actions",
}


@dataclass(frozen=True)
class Extras:
    """What is wanted of the pass beside the policies' values."""

    tables: bool | None = False  # None: unless states or actions hardly repeat
    every_visit: bool = False
    by: str | Sequence[str] | None = None
    blanks: Mapping[Any, Blank] = field(default_factory=dict)
    needs: Needs = Needs()  # noqa: RUF009
    keep: Filter | None = None  # score only the episodes that it marks
    # Go on past faulty rows, and score the sound episodes.
    faults_allowed: bool = False
    # The sums of `whole_log_blanks`, if an earlier pass has filled them.
    whole_log: Accumulators | None = None


@dataclass(frozen=True)
class PassPlan:
    """`blanks` has each estimator's sums under `OfReward(reward, its name)`, and the others under a word."""

    view: View
    blanks: Mapping[Any, Blank]
    estimators: Sequence[Estimator]
    owners: Mapping[str, str]  # for each estimator that has sums, the name under which they are kept
    counts_model: bool  # whether some estimator counts a model
    untabular: str | None  # why none can be counted
    rare: str | None  # `states` or `actions`, if they hardly repeat


def plan_pass(log: Log, choices: Sequence[TargetSpec], settings: Settings, extras: Extras) -> PassPlan:
    count, estimators = len(choices), (settings.estimators if choices else ()) or [built_in("auto")]
    settings.refuse_clashes(log, count)
    columns = {each.name: set(getattr(each.accumulator(count), "columns", ())) for each in estimators}
    needs, blanks = extras.needs | _needs(log, columns), dict[Any, Blank]()
    if extras.by:
        by, segmenting = segment_columns(log, extras.by)
        needs, blanks["segments"] = needs | segmenting, partial(Segments, by, count)

    counting = [name for name, wanted in columns.items() if "pair" in wanted]
    tabular = extras.tables is not False or bool(counting)
    labels = Needs(states=tabular and log.has_states, actions=tabular and "action" in log.roles)
    view = view_for(log, choices, needs | labels)
    # In a large log, the mean weight alone shows a column's mass on unlogged actions.
    overlap = tabular or view.rows <= _LARGE_LOG or any(choice.needs.actions for choice in choices)
    rare = hardly_repeat(view) if tabular or (overlap and choices and "action" in log.roles) else None
    if rare == "states" and not extras.tables:  # they then need not be sound
        view = view_for(log, choices, needs)
    discrete = "action" in log.roles and not log.reading.get("density")
    untabular = _UNTABULAR.get(rare or "" if discrete else "actions")
    fitted = bool(choices) and fits_behavior(view)
    suited = partial(built_in, rare_states=rare == "states" and labels.actions, fitted_behavior=fitted)
    forms = [suited(each.name) if is_built_in(each) else each for each in estimators]
    if forms != list(estimators):
        # Of two with one name, the one that was asked for by that name stands.
        named = {each.name: each for each in forms} | {e.name: e for e in forms if e in estimators}
        return plan_pass(log, choices, replace(settings, estimators=tuple(named.values())), extras)

    skipped = None if extras.tables else rare
    pair_table = extras.tables is not False and labels.actions and not skipped
    if pair_table or (extras.tables is not False and labels.states and skipped != "states"):
        blanks["visits"] = partial(Visits, bool(choices), extras.every_visit, pairs=pair_table)
    if choices and overlap and (pair_table or not untabular):
        blanks["target_probs"] = partial(TargetProbs, count)
    if choices or needs.behavior:
        blanks["propensity"] = partial(PropensitySums, count)
    if settings.interval == "bound" and settings.return_range:
        blanks["bound"] = partial(BettingBound, count, *settings.return_range)
    if settings.quantiles or settings.cvar:
        blanks["risk"] = partial(ReturnDistributions, count, settings.quantiles, settings.cvar)

    # Estimators that have the same accumulator share its sums.
    kinds: dict[Any, str] = {ReturnSums: "weighted"}
    usable = [each for each in estimators if not (untabular and each.name in counting)]
    owners = {each.name: kinds.setdefault(each.accumulator, each.name) for each in usable}
    of_rewards = {
        OfReward(r, name): partial(kind, count) for r in log.reward_names for kind, name in kinds.items()
    }
    blanks = {**of_rewards, **blanks, **extras.blanks}
    return PassPlan(view, blanks, estimators, owners, bool(counting), untabular, rare)


def _needs(log: Log, columns: Mapping[str, set[str]]) -> Needs:
    """Of the estimators, given the `columns` of each. The headline's come first."""
    if "pair" in next(iter(columns.values())):
        log.roles.require("action")
    wanted = set().union(*columns.values())
    named = sorted(wanted - {"state", "action", "pair", "features"})
    numbers = tuple(log.roles.named(name, "the estimator") for name in named)
    states, actions, features = (name in wanted for name in ("state", "action", "features"))
    return Needs(states=states, actions=actions, features=features, numbers=numbers)
