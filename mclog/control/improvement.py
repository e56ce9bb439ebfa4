"""Learn a policy on part of a log, and score it on the rest."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import polars as pl

from mclog.control import cautious, monte_carlo, planning, tree
from mclog.control.policy import LearnedPolicy
from mclog.control.training_set import ImproveOptions, LearningSums, TrainingSet
from mclog.errors import MclogError
from mclog.estimators.answers import estimate_result
from mclog.estimators.evaluate import behavior_column, evaluate, whole_log_blanks
from mclog.estimators.pass_plan import Extras
from mclog.estimators.settings import Settings, built_in
from mclog.log.episodes import Blank
from mclog.log.intake import Intake
from mclog.log.layout import Needs
from mclog.log.log import Log
from mclog.log.sample import Accumulators, OfReward, Sample, hardly_repeat
from mclog.policies.binding import bound, first_pass, learned_here, view_for
from mclog.policies.holdout import Fingerprint, Holdout, LearnedFrom
from mclog.policies.specs import TargetSpec, choose_table
from mclog.policies.table import load_policy
from mclog.results.estimate import Estimate
from mclog.results.improvement import Improvement
from mclog.results.values import Note
from mclog.wording import counted


class Method(NamedTuple):
    """Rules have no `learn` and no `sums`: they need no table of states, and draw episodes of their own."""

    learn: Callable[[TrainingSet], LearnedPolicy] | None = None
    sums: Callable[[Sample], dict[str, Blank]] | None = None  # of the learning episodes, in the first pass
    takes_target: bool = False
    needs_behavior: bool = False
    keeps_behavior: bool = False  # it starts from the logged probabilities, if the log has them
    min_visits: int = 1  # the default


METHODS = {
    "auto": Method(cautious.auto, cautious.cautious_sums, keeps_behavior=True),
    "cautious": Method(cautious.cautious, cautious.cautious_sums, keeps_behavior=True),
    "gradual": Method(cautious.gradual, cautious.gradual_sums, needs_behavior=True, keeps_behavior=True),
    "rules": Method(needs_behavior=True),
    "greedy": Method(monte_carlo.greedy, monte_carlo.visit_sums, takes_target=True),
    "iterate": Method(monte_carlo.iterate, monte_carlo.visit_sums, takes_target=True, needs_behavior=True),
    "control": Method(monte_carlo.control, monte_carlo.visit_sums, needs_behavior=True),
    "model": Method(planning.model, planning.model_sums),
    "safe": Method(
        planning.safe, planning.model_sums, needs_behavior=True, keeps_behavior=True, min_visits=20
    ),
}


def improvement(
    log: Log, start: list[TargetSpec], settings: Settings, options: ImproveOptions, output: str | None
) -> Improvement:
    """`start` holds the target that the method starts from, if there is one."""
    split = options.split._replace(by_unit="unit" in log.roles)
    keyed_by = "id" if "episode" in log.roles else "order"
    method, sample = _method_and_sample(log, start, settings, options)
    options = replace(options, method=method, split=split)
    sample, intake = _first_pass(sample, start, settings, options, keyed_by)
    census, fingerprint, layout = intake.census, intake.summary["fingerprint"], sample.view.layout
    if learned_here(start, fingerprint):
        _refuse_leak(start[0], split, fingerprint, log.name)
    if learn := METHODS[method].learn:
        training = TrainingSet.of(sample, intake.summary, options)
        table = learn(training).tables(training, settings.level)
        del training  # whose arrays would otherwise stay while the policy is scored
    else:
        table = tree.learn_rules(sample, options, settings.level)
    learned_from = LearnedFrom.of(split, fingerprint, keyed_by)
    policy = table.policy.with_columns(learned_from=pl.lit(str(learned_from)))
    if layout.bins and method != "rules":
        policy = policy.with_columns(bins=pl.lit(json.dumps(layout.bins)))
    holdout, notes = None, table.notes
    if not log.has_states and census.steps > census.episodes:
        message = "No state column was found, so the policy acts alike at every step. Name one with --state."
        notes.append(Note("no_state", message))
    if split.holdout:
        choice = choose_table(log, replace(load_policy(policy), name=output or "the learned policy"))
        extras = Extras(tables=False if method == "rules" else None, whole_log=intake.summary)
        holdout = _score(log, choice, settings, extras, method != "rules" and census.steps > census.episodes)
        long = any(note.code in ("try_model", "scored_by_model") for note in holdout.notes)
        if long and method in ("greedy", "iterate", "control"):
            message = "On long episodes whose states repeat, `--method auto` often learns far more."
            notes.append(Note("try_model", message))
    elif census.unfinished and log.reading.get("unfinished") != "keep":
        notes.append(Note("unfinished_episodes", f"Unfinished episodes are left out: {census.unfinished:,}."))
    states = table.policy.drop("action", "prob").unique()
    return Improvement(
        method=table.method,
        episodes=census.episodes,
        learning_episodes=intake.summary["learning"].episodes,
        gamma=settings.gamma,
        epsilon=options.epsilon,
        iterations=table.iterations,
        states=states.height,
        kept_states=int(states["keep_behavior"].sum()),
        output=output,
        learned_from=str(learned_from),
        holdout=holdout,
        notes=notes,
        columns=holdout.columns if holdout else layout.columns_used(),
        log=log.name,
        policy=policy,
        changes=table.changes,
    )


def _score(log: Log, policy: TargetSpec, settings: Settings, extras: Extras, has_moves: bool) -> Estimate:
    """Unless an estimator was asked for, a counted model stands in where weights are no use."""
    model, asked = built_in("model"), any(estimator.name != "auto" for estimator in settings.estimators)
    if has_moves and not asked:  # it may well be needed, and costs less than another pass
        counts = {OfReward(name, model.name): partial(model.accumulator, 1) for name in log.reward_names}
        extras = replace(extras, blanks=counts)
    score = estimate_result(first := evaluate(log, [policy], settings, extras), extras.tables)
    assert score.target is not None
    spoiled = score.target.value is None or any(note.code == "try_model" for note in score.notes)
    if asked or not spoiled or score.target.verdict != "inconclusive" or first.plan.rare == "states":
        return score
    by_model = evaluate(log, [policy], replace(settings, estimators=(model,)), extras, first)
    if by_model.estimator != "model":
        return replace(score, notes=[note for note in score.notes if note.code != "try_model"])
    message = (
        "Importance sampling says too little of this policy, so the model counted from the held-out episodes "
        "scores it."
    )
    score = estimate_result(by_model, extras.tables)
    return replace(score, notes=[Note("scored_by_model", message), *score.notes])


def _method_and_sample(
    log: Log, start: list[TargetSpec], settings: Settings, options: ImproveOptions
) -> tuple[str, Sample]:
    """The method, which is `rules` where `auto` finds that states hardly repeat, and what it reads."""
    name, method, holdout = options.method, METHODS[options.method], options.split.holdout
    if log.reading.get("density"):
        raise MclogError(f"{log.name}: a policy table cannot be learned for continuous actions (--density).")
    if holdout and not (log.reading.get("estimate_behavior") or method.needs_behavior or start):
        way_out = ", count it from the log with --estimate-behavior, or learn without scoring: --holdout 0"
        log.roles.require("behavior_prob", "behavior_logp", way_out=way_out)
    has_behavior = log.reading.get("estimate_behavior") or behavior_column(log)
    weighed = bool(holdout or method.needs_behavior or (method.keeps_behavior and has_behavior) or start)
    needs = Needs(actions=True, behavior=weighed, available="available" in log.roles)
    view = view_for(log, start, needs | Needs(states=log.has_states))
    if name != "rules" and hardly_repeat(view) == "states":
        if name != "auto":
            raise MclogError(
                f"{log.name}: the states hardly repeat, so {name} can learn no table. Group them with "
                "--bins, name fewer columns with --state, or learn rules on them with --method rules."
            )
        name = "rules"
    if name == "rules":
        log.roles.require("state")
        view, weighed = view_for(log, [], needs | Needs(features=True, behavior=True)), True
    return name, bound(view, start, settings.gamma, settings.seed, weighed=weighed)


def _first_pass(
    sample: Sample, start: list[TargetSpec], settings: Settings, options: ImproveOptions, keyed_by: str
) -> tuple[Sample, Intake[Accumulators]]:
    """Gives the sample of the learning episodes."""
    log, method, split = sample.view.log, METHODS[options.method], options.split
    keys = frozenset([keyed_by, *(choice.learned_from.keyed_by for choice in start if choice.learned_from)])
    blanks = whole_log_blanks(keys, weighed=bool(split.holdout))
    if method.sums is None:
        blanks["learning"] = partial(LearningSums, split, {})
    else:
        if method.keeps_behavior and sample.behavior:  # whose probabilities are then tabulated as a target's
            sample = replace(sample, targets=[sample.behavior])
        blanks |= TrainingSet.blanks(sample, split, method.sums(sample))
    sample, intake = first_pass(sample, blanks, settings.missing_states)
    sums = intake.summary
    if intake.undecided is not None or not (sums["learning"].episodes or sample.codes.pairs.count):
        # This refuses to leave out unfinished episodes that matter.
        evaluate(log, start, replace(settings, in_sample=True, requirements=(), detect=None), Extras())
    if not sums["learning"].episodes:
        raise MclogError(
            f"{log.name}: of its {counted(intake.census.episodes, 'episode')}, none is left to learn from. "
            "Hold out fewer with --holdout."
        )
    return replace(sample, targets=()).finished().where(split.learning), intake


def _refuse_leak(start: TargetSpec, new: Holdout, fingerprint: Fingerprint, log: str) -> None:
    """What a starting policy has learned from is not held out, whatever the new split says."""
    old = start.learned_from
    if old is None or not new.holdout:
        return
    moved = old.renumbered(fingerprint) or old.split.by_unit != new.by_unit
    if moved or old.split.seed != new.seed or old.split.holdout < new.holdout:
        same = not moved and old.split.holdout
        way_out = (
            f"--holdout {old.split.holdout:g} --seed {old.split.seed}, as it was" if same else "--holdout 0"
        )
        raise MclogError(
            f"{start.name} was learned from episodes of {log} that would now be held out, which would "
            f"flatter the score. Use {way_out}."
        )
