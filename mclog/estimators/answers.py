"""From an evaluation to the results of `estimate` and `compare`, with their notes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mclog.diagnostics import notes as stock
from mclog.estimators.base import BEHAVIOR, ScoredLog
from mclog.estimators.evaluate import Evaluation
from mclog.estimators.gate import outcomes, passed, sensitivity
from mclog.estimators.weighted_tables import weighted_tables
from mclog.log.codes import similar_labels
from mclog.results.comparison import LOGGING_POLICY, Candidate, Comparison
from mclog.results.estimate import Estimate
from mclog.results.values import Note, RewardValues, TargetValue, finite
from mclog.stats.moments import effective_size, mean_weight, ordinary, weighted
from mclog.stats.return_bounds import INFINITE_TAIL
from mclog.wording import counted

# An interval is wide at so many times the logging policy's, and states repeat at so many rows a pair.
WIDE, REPEATS = 4, 5


def estimate_result(evaluation: Evaluation, tables_wanted: bool | None) -> Estimate:
    """Of the first target."""
    log, sums = evaluation.log, evaluation.sums
    notes = list(_target_notes(evaluation, {0: "the target"})) if log.targets else []
    tables, by_default = None, []
    if "visits" in sums:
        tables = weighted_tables(sums["visits"], log)
        if (own := evaluation.headline.tables(tables)) is None:
            by_default.append("the tables")
        from_model = own and not evaluation.headline.uses_weights
        if log.extremes.longest_truncated and log.extremes.longest > 1 and not from_model:
            notes.append(stock.truncated_tables(log.sample.gamma))
        tables = (own or tables).without_intervals() if log.units or log.in_doubt(0) else own or tables
    if evaluation.plan.rare and tables_wanted is None:
        notes.append(stock.TABLES_SKIPPED[evaluation.plan.rare])
    if "segments" in sums and log.targets and evaluation.estimator != evaluation.default:
        by_default.append("the segments")
    if by_default:
        notes.append(Note("weighted_tables", f"The default estimator gives {' and '.join(by_default)}."))
    if (kind := evaluation.settings.interval) in ("bound", "bootstrap") and (tables or "segments" in sums):
        message = f"--interval {kind} is for the policies' values, and not for the tables or the segments."
        notes.append(Note("table_intervals", message))
    states, actions = tables.labelled() if tables else (None, None)
    return Estimate(
        **_shared_fields(evaluation, notes, log.level),
        target=_target(evaluation, 0, log.level) if log.targets else None,
        states=states,
        actions=actions,
    )


def comparison_result(evaluation: Evaluation) -> Comparison:
    """The targets ranked beside the logging policy, with a winner only where the log shows one.

    Bonferroni's rule over k targets covers both claims: the k differences from the logging policy, and a
    winner, which to be false must beat the policy that is truly best in one of that policy's k pairs.
    """
    names = {BEHAVIOR: LOGGING_POLICY, **dict(enumerate(choice.name for choice in evaluation.choices))}
    level = 1 - (1 - evaluation.log.level) / (len(names) - 1)
    ranked = sorted(
        names, key=lambda policy: -v if math.isfinite(v := evaluation.point(policy)) else math.inf
    )
    shortfalls = {policy: evaluation.estimate(policy, level, ranked[0]) for policy in ranked[1:]}
    targets = [
        Candidate(
            **vars(_target(evaluation, policy, level)),
            name=names[policy],
            rank=rank if math.isfinite(evaluation.point(policy)) else None,
            shortfall=shortfalls.get(policy),
        )
        for rank, policy in enumerate(ranked, 1)
        if policy != BEHAVIOR
    ]
    notes = list(_target_notes(evaluation, {p: names[p] for p in ranked if p != BEHAVIOR}))
    return Comparison(
        **_shared_fields(evaluation, notes, level, list(names.values())[1:]),
        targets=targets,
        behavior_rank=ranked.index(BEHAVIOR) + 1,
        paired_level=level,
        winner=names[ranked[0]] if all(gap.sign == "worse" for gap in shortfalls.values()) else None,
    )


def _target(evaluation: Evaluation, target: int, paired_level: float) -> TargetValue:
    cells, difference = evaluation.log.moments[target], evaluation.estimate(target, paired_level, BEHAVIOR)
    always = {
        "ordinary": ordinary(cells)[0],
        "weighted": weighted(cells)[0],
        "per_decision": evaluation.returns.per_decision[target] / evaluation.log.paired.mass[0],
    }
    asked = {name: fit.value(target) if fit else math.nan for name, fit in evaluation.fits.items()}
    return TargetValue(
        **vars(evaluation.value(target)),
        estimator=evaluation.estimator,
        verdict=difference.sign,
        difference=difference,
        ess=float(effective_size(cells)[0]),
        mean_weight=finite(mean_weight(cells)[0]),
        estimates={name: finite(value) for name, value in (always | asked).items()},
        **sensitivity(evaluation.log, target, difference, paired_level, evaluation.settings.detect),
    )


def _shared_fields(
    evaluation: Evaluation, notes: Sequence[Note], paired_level: float, compared: Sequence[str] = ()
) -> dict[str, Any]:
    """Those of `Evaluated`, with these notes after the ones that hold for the whole log.

    `compared` names the targets of a comparison.
    """
    rewards = {
        each.reward: _of_reward(each, paired_level, compared) for each in (evaluation, *evaluation.others)
    }
    log, settings, view = evaluation.log, evaluation.settings, evaluation.log.sample.view
    judged = list(outcomes(settings.requirements, rewards, [choice.name for choice in evaluation.choices]))
    segments = evaluation.sums.get("segments")
    return {
        "episodes": log.extremes.episodes,
        "steps": log.extremes.steps,
        "gamma": settings.gamma,
        "level": settings.level,
        "behavior": evaluation.value(BEHAVIOR),
        "interval": settings.interval,
        "notes": [
            *_log_notes(evaluation),
            *notes,
            *_reward_notes(evaluation),
            *_model_suggestion(evaluation),
        ],
        "unfinished": evaluation.intake.census.unfinished,
        "columns": view.layout.columns_used(),
        "log": view.log.name,
        "rewards": rewards if evaluation.others else None,
        "requirements": judged,
        "passed": passed(judged),
        "segments": segments.table(log, compared) if segments else None,
    }


def _of_reward(evaluation: Evaluation, paired_level: float, compared: Sequence[str]) -> RewardValues:
    targets = {name: _target(evaluation, number, paired_level) for number, name in enumerate(compared)}
    alone = _target(evaluation, 0, paired_level) if evaluation.log.targets and not compared else None
    return RewardValues(evaluation.value(BEHAVIOR), alone, targets or None)


def _reward_notes(evaluation: Evaluation) -> Iterator[Note]:
    """What holds for a further reward alone."""
    for other in evaluation.others:
        notes = [note for note in other.fit_notes if note not in evaluation.fit_notes]
        notes += _return_notes(other)
        yield from (Note(note.code, f"{other.reward}: {note.message}") for note in notes)


def _log_notes(evaluation: Evaluation) -> Iterator[Note]:
    log, settings, sums = evaluation.log, evaluation.settings, evaluation.sums
    census, reading = evaluation.intake.census, log.sample.view.log.reading
    if names := ", ".join(evaluation.choices[target].name for target in evaluation.learned_here):
        if log.held_out:
            share = f"{log.extremes.episodes:,} of {census.episodes:,}"
            message = f"Only the held-out episodes, {share}, are scored: the others may have taught {names}."
            yield Note("held_out", message)
        else:
            yield Note(
                "in_sample", f"The score of {names} is flattered: it counts episodes that were learned from."
            )
    if census.unfinished:
        fate = "counted as they stand" if reading.get("unfinished") == "keep" else "left out"
        yield Note(
            "unfinished_episodes",
            f"Unfinished episodes are {fate}: {census.unfinished:,} of {census.episodes:,}.",
        )
    if log.extremes.truncated == log.extremes.episodes and log.extremes.longest > 1:
        yield stock.ALL_TRUNCATED
    if evaluation.intake.layout.roles.closing_flag and census.closing_rows:
        rows = counted(census.closing_rows, "row")
        yield Note("closing_rows", f"Rows that close an episode hold no decision, and are left out: {rows}.")
    if similar := similar_labels(log.sample.codes):
        yield Note("similar_labels", similar)
    for policy in (log.sample.behavior, *log.sample.targets):
        if policy and (note := policy.note()):
            yield Note(*note)
    if log.sample.behavior and reading.get("estimate_behavior") and not log.sample.behavior.note():
        yield stock.ESTIMATED_BEHAVIOR
    yield from evaluation.returns.notes(log)
    for problem in evaluation.problems if log.targets else ():
        yield Note("impossible_probabilities", f"{problem.message} So there is no interval and no verdict.")
    if log.targets:
        yield from evaluation.tests[-1].notes
    yield from evaluation.fit_notes
    if not log.targets and [each.name for each in settings.estimators] not in ([], ["auto"], ["weighted"]):
        yield stock.NO_TARGET
    if log.targets and settings.interval == "bootstrap":
        yield stock.BOOTSTRAP
    if "risk" in sums:
        yield from sums["risk"].notes(log)
    if log.units:
        has_tables = "visits" in sums and log.sample.view.log.has_states
        yield from stock.unit_notes(log.sample.view.log.roles["unit"], log.units, tables=has_tables)
    yield from _return_notes(evaluation)
    if "segments" in sums:
        yield from sums["segments"].notes()


def _return_notes(evaluation: Evaluation) -> Iterator[Note]:
    """Why even the logging policy's interval is open or unknown."""
    log = evaluation.log
    shapes = zip(("lower", "upper"), log.bounds.shapes, strict=True)
    heavy = [side for side, shape in shapes if shape >= INFINITE_TAIL]
    if evaluation.value(BEHAVIOR).width is None and log.units != 1:
        yield from map(stock.heavy_tail, heavy) if heavy else [stock.unknown_interval(log.extremes.episodes)]


def lacks_weight(log: ScoredLog, target: int) -> bool:
    """Whether its mean weight is below 1 by more than chance or rounding."""
    errors = log.paired.evidence(target).errors
    return bool(errors.deficit[0] > max(3.5 * errors.weight_variance[0] ** 0.5, 0.02))


def _target_notes(evaluation: Evaluation, names: Mapping[int, str]) -> Iterator[Note]:
    """Of these targets. Those with no value share one note."""
    log, weighs, groundless = evaluation.log, evaluation.headline.uses_weights, {}
    # The counted model may rightly find a policy to be better than any logged episode.
    by_counts = evaluation.plan.counts_model and not weighs
    for target, name in names.items():
        support, refuted = evaluation.support(target), target in log.refuted
        if evaluation.groundless(target) and support.size[0] and not refuted:
            groundless[name] = support
            continue
        probs = log.target_probs
        unlogged = list(probs.notes(target, log.sample.codes, name, log.held_out)) if probs else []
        if weighs:
            lacking = lacks_weight(log, target) and not unlogged
            yield from stock.weight_notes(support, name, lacking=lacking, refuted=refuted)
        logged, value = log.moments[BEHAVIOR][0], evaluation.point(target)
        if not by_counts and max(logged["low"] - value, value - logged["high"]) > 1e-9 * abs(value):
            yield stock.outside_range(name, value, logged["low"], logged["high"])
        is_open = evaluation.value(target).width is None and evaluation.value(BEHAVIOR).width is not None
        if is_open and not refuted and (support.size[0] or not weighs):
            yield stock.open_interval(name)
        yield from unlogged
    if groundless:
        yield stock.no_value(groundless)


def _model_suggestion(evaluation: Evaluation) -> Iterator[Note]:
    """Where weights have spoiled an interval, and states repeat enough to count a model."""
    log, codes, usual = evaluation.log, evaluation.log.sample.codes, evaluation.value(BEHAVIOR).width
    repeat = codes.states.count and 0 < REPEATS * codes.pairs.count <= log.extremes.steps
    asked = evaluation.plan.counts_model or evaluation.settings.interval in ("bound", "bootstrap")
    if repeat and usual and log.extremes.longest > 1 and not asked:
        widths = [evaluation.value(target).width for target in log.targets if target not in log.refuted]
        if any(width is None or width > WIDE * usual for width in widths):
            yield stock.TRY_MODEL
