"""`mclog.check`: all that can be said against a log, from the pass that estimates on it."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Unpack

import numpy as np

from mclog.api.keywords import CheckKeywords, Covering, Logs
from mclog.api.public import only, public
from mclog.diagnostics.overlap import coverage
from mclog.diagnostics.profile import Lengths, Profile
from mclog.diagnostics.propensity import PropensityTest, test_propensities
from mclog.diagnostics.propensity_sums import PropensitySums
from mclog.errors import MclogError, UsageError
from mclog.estimators.answers import estimate_result, lacks_weight
from mclog.estimators.evaluate import Evaluation, behavior_column, evaluate
from mclog.estimators.pass_plan import Extras
from mclog.estimators.settings import Settings
from mclog.log.episodes import Blank
from mclog.log.intake import Intake
from mclog.log.layout import Needs
from mclog.log.log import Log, open_log
from mclog.log.sample import Accumulators
from mclog.options import Reading
from mclog.policies.binding import bound, view_for
from mclog.policies.specs import TargetSpec, choose_target
from mclog.results.check import Check, Endings, EpisodeLengths, Finding, HeavyEpisode, TargetCheck
from mclog.results.values import Note, finite
from mclog.stats.moments import effective_size, mean_weight

# Notes of an estimate that a check says in its own way, or that concern only intervals.
_LEFT_OUT = (
    *("unlogged_actions", "tables_skipped", "unknown_interval", "open_interval", "try_model"),
    *("impossible_probabilities", "in_sample"),
)


@public
def check(log: Logs, **options: Unpack[CheckKeywords]) -> Check:
    """List every problem of a log, and say how well it covers a target.

    Returns
    -------
    Check
        `trusted` is False if there are `problems`. `lengths`, `endings`, `probabilities` and `targets`
        describe the log.

    Raises
    ------
    MclogError
        Only if the log or the target cannot be opened.

    Examples
    --------
    >>> mclog.check("data/blackjack.parquet").trusted
    True
    """
    settings = Settings.checked(**only(options, Covering), in_sample=True)
    with open_log(log, only(options, Reading), options["scheduler"]) as opened:
        return checked(opened, choose_target(opened, options["target"]), settings)


def _logs_probabilities(log: Log) -> bool:
    return bool(behavior_column(log)) and not log.reading.get("estimate_behavior")


def check_needs(log: Log) -> Needs:
    """What a check reads even with no target: the actions and the logged probabilities."""
    return Needs(actions="action" in log.roles, behavior=_logs_probabilities(log))


def checked(log: Log, choices: Sequence[TargetSpec], settings: Settings) -> Check:
    """Whatever would make `estimate` refuse the log is a problem here, and not an error."""
    needs = check_needs(log)
    blanks: dict[str, Blank] = {"lengths": Lengths, "profile": partial(Profile, len(choices), False)}
    try:
        evaluation = evaluate(
            log, choices, settings, Extras(None, blanks=blanks, needs=needs, faults_allowed=True)
        )
        return findings(evaluation, estimate_result(evaluation, None).notes)
    except UsageError:
        raise
    except MclogError as error:
        refusal = Finding("refused", str(error))
    # Nothing could be scored, but the rows can still be examined.
    try:
        view = view_for(log, choices, needs | Needs(states=log.has_states))
        tested = {"propensity": partial(PropensitySums, 0)} if needs.behavior else {}
        intake = bound(view, [], 1.0, 0, weighed=needs.behavior).examine({"lengths": Lengths, **tested})
    except MclogError:
        return Check(False, None, None, [refusal], [], None, None, None, [], {}, log.name)
    test, faults = None, intake.problems.listed()
    if tested and intake.summary["lengths"].episodes:
        with suppress(MclogError):  # which is the refusal in hand
            test = test_propensities(intake.summary["propensity"], behavior_column(log), [])
    is_fault = bool(faults) and refusal.message.startswith(faults[0].message)
    return _result(log, intake, test, [] if is_fault else [refusal], [], [])


def findings(evaluation: Evaluation, notes: Sequence[Note]) -> Check:
    """Merges the unfinished episodes into the pass's sums, so it must be the last to use those."""
    targets = [_target(evaluation, number) for number in evaluation.log.targets]
    test = next((test for test in evaluation.tests if test.problems), (*evaluation.tests, None)[0])
    notes = [note for note in notes if note.code not in _LEFT_OUT]
    return _result(evaluation.log.sample.view.log, evaluation.intake, test, [], notes, targets)


def _result(
    log: Log,
    intake: Intake[Accumulators],
    test: PropensityTest | None,
    refusals: list[Finding],
    notes: list[Note],
    targets: list[TargetCheck],
) -> Check:
    problems = [Finding(p.code, p.message, p.count, p.file, p.first) for p in intake.problems.listed()]
    problems += [*refusals, *(test.problems if test else ())]
    lengths = endings = None
    if (seen := (intake.with_undecided() if intake.undecided else intake.summary)["lengths"]).episodes:
        counts = [getattr(seen, flag) if flag in log.roles else None for flag in ("terminated", "truncated")]
        lengths, endings = _lengths(seen), Endings(counts[0], counts[1], intake.census.unfinished)
    return Check(
        trusted=not problems,
        episodes=intake.census.episodes,
        steps=intake.census.steps,
        problems=problems,
        notes=list(dict.fromkeys([*notes, *(test.notes if test else ()), *_untested(log)])),
        lengths=lengths,
        endings=endings,
        probabilities=test.summary if test else None,
        targets=targets,
        columns=intake.layout.columns_used(),
        log=log.name,
    )


def _untested(log: Log) -> list[Note]:
    if log.reading.get("density"):
        return [Note("untested_densities", "Densities cannot be tested against the actions that they chose.")]
    if _logs_probabilities(log) or log.reading.get("estimate_behavior"):
        return []
    message = (
        "No column of probabilities was found, so only the logging policy can be evaluated. "
        "Name one with --behavior-prob, or count them with --estimate-behavior."
    )
    return [Note("no_probabilities", message)]


def _lengths(seen: Lengths) -> EpisodeLengths:
    bins = seen.histogram.bins()
    median, p99 = (int(bins.quantile(share)) for share in (0.5, 0.99))
    return EpisodeLengths(int(bins.low[0]), median, seen.steps / seen.episodes, p99, int(bins.high[-1]), bins)


@np.errstate(over="ignore")
def _target(evaluation: Evaluation, number: int) -> TargetCheck:
    log, weights = evaluation.log, evaluation.sums["profile"].weights[number]
    cells, episodes = log.moments[number], log.extremes.episodes
    bins, heaviest, curve, top = weights.histogram.bins(), [], [], None
    if total := bins.mass.sum():
        counts, held = np.cumsum(bins.size[::-1]), np.cumsum(bins.mass[::-1]) / total
        counts, held = np.append(0, counts), np.append(0, held)
        top = float(np.interp(np.ceil(episodes / 100), counts, held))
        steps = np.unique(np.geomspace(1, episodes, 120).round())
        curve = list(zip((steps / episodes).tolist(), np.interp(steps, counts, held).tolist(), strict=True))
        for logarithm, _, episode, total_return, length in weights.heaviest:
            share = float(np.exp2(logarithm - weights.histogram.scale) / total)
            weight = finite(np.exp2(logarithm)) or None
            heaviest.append(HeavyEpisode(episode, weight, min(share, 1.0), total_return, length))
    size, mean = float(effective_size(cells)[0]), finite(mean_weight(cells)[0])
    zero = float(1 - bins.size.sum() / episodes)
    codes, covered = log.sample.codes, None
    probs = log.target_probs.by_pair(number, codes) if log.target_probs else None
    if probs is not None and "visits" in evaluation.sums:
        visits = evaluation.sums["visits"]
        visited = (
            visits.states.cells["visits"][: codes.state_count],
            visits.pairs.cells["visits"][: len(probs)],
        )
        covered = coverage(log.sample.targets[number], probs, codes, *visited)
        covered = replace(covered, missing_weight=lacks_weight(log, number))
    return TargetCheck(evaluation.choices[number].name, size, mean, zero, top, heaviest, covered, curve)
