"""All that can be said against a log, from the pass that estimates on it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mclog.analyses.coverage import coverage
from mclog.analyses.estimation import Wishes, estimation
from mclog.analyses.evaluation import Collectors, Scored, Settings
from mclog.analyses.profile import Lengths, Profile, Weights
from mclog.analyses.tally import Collector, Tally
from mclog.diagnostics.draws import Draws
from mclog.diagnostics.propensity import ProbabilityTest
from mclog.errors import MclogError, UsageError
from mclog.log.intake import Intake
from mclog.log.layout import Needs
from mclog.log.log import Log
from mclog.policies.choice import Choice
from mclog.results.check import Check, Endings, EpisodeLengths, Finding, HeavyEpisode, TargetCheck
from mclog.results.values import Note, finite
from mclog.stats.moments import effective_size, mean_weight

# Notes of an estimate that a check says in its own way, or that concern only intervals.
_LEFT_OUT = ("unlogged_actions", "tables_skipped", "unknown_interval", "open_interval", "try_model")


def _logs_probabilities(log: Log) -> bool:
    logged = "behavior_prob" in log.roles or "behavior_logp" in log.roles
    return logged and not log.reading.get("estimate_behavior")


def check_needs(log: Log) -> Needs:
    """Every column that has a role."""
    return Needs(states=log.has_states, actions="action" in log.roles, behavior=_logs_probabilities(log))


def check_collectors(log: Log, targets: int, *, curves: bool = False) -> Collectors:
    collectors: dict[str, Callable[[], Collector]] = {
        "lengths": Lengths,
        "profile": partial(Profile, targets, curves),
    }
    if _logs_probabilities(log) and not log.reading.get("density"):
        collectors["draws"] = partial(Draws, targets)
    return collectors


class _Examined(Log):
    """A log whose scoring pass goes on past faulty episodes. `intake` is that of the latest pass."""

    def __init__(self, log: Log) -> None:
        super().__init__(log.source, log.reading, log.workers)
        self.intake: Intake[Any] | None = None

    def admit(self, intake: Intake[Any]) -> None:
        self.intake = intake
        if intake.problems.found and not (
            isinstance(intake.summary, Tally) and intake.summary["lengths"].episodes
        ):
            raise _NothingToScore


class _NothingToScore(Exception):
    """Faults left no sound episode, or spoiled a pass that a policy is built from."""


def checking(log: Log, choose: Callable[[Log], list[Choice]], settings: Settings) -> Check:
    """Whatever would make `estimate` refuse the log is a problem here, and not an error."""
    log = _Examined(log)
    # Every episode is examined, so it does not matter which ones a target was learned from.
    choices = [replace(choice, provenance=None) for choice in choose(log)]
    scored, notes, refusals = None, [], []
    try:
        wishes, collectors = Wishes(needs=check_needs(log)), check_collectors(log, len(choices))
        estimate, scored = estimation(log, choices, settings, wishes, collectors)
        notes = estimate.notes
    except UsageError:
        raise
    except MclogError as refusal:
        refusals.append(Finding("refused", str(refusal)))
    except _NothingToScore:
        pass
    if log.intake is None:
        return Check(False, None, None, refusals, [], None, None, None, [], {}, log.name)
    return findings(log, log.intake, scored, [choice.name for choice in choices], notes, refusals)


def findings(
    log: Log,
    intake: Intake[Any],
    scored: Scored | None,
    names: list[str],
    notes: list[Note],
    refusals: list[Finding],
) -> Check:
    """Merges the unfinished episodes into the pass's summary, so it must be the last to use that."""
    problems = [Finding(p.code, p.message, p.count, p.file, p.first) for p in intake.problems.listed()]
    problems += refusals
    notes = [note for note in notes if note.code not in _LEFT_OUT]
    targets = [_target(scored, number, name) for number, name in enumerate(names)] if scored else []
    lengths = endings = probabilities = None
    if isinstance(tally := intake.summary, Tally):
        if intake.undecided is not None:
            intake.with_undecided()
        if (seen := tally["lengths"]).episodes:
            lengths, flags = _lengths(seen), ("terminated", "truncated")
            counts = [getattr(seen, flag) if flag in log.roles else None for flag in flags]
            endings = Endings(counts[0], counts[1], intake.census.unfinished)
        if seen.episodes and "draws" in tally.collectors:
            column = log.roles["behavior_prob" if "behavior_prob" in log.roles else "behavior_logp"]
            test = ProbabilityTest(tally["draws"], tally.codes, column, names)
            faults = test.problems()
            probabilities = test.summary(faults)
            problems += faults
            notes += [] if faults else test.notes()
    impossible = [note for note in notes if note.code == "impossible_probabilities"]
    if probabilities is None or probabilities.plausible:
        problems += [Finding(n.code, n.message.replace(": see `mclog check`", "")) for n in impossible]
    notes = [note for note in notes if note not in impossible] + _untested(log)
    return Check(
        trusted=not problems,
        episodes=intake.census.episodes,
        steps=intake.census.steps,
        problems=problems,
        notes=notes,
        lengths=lengths,
        endings=endings,
        probabilities=probabilities,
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
def _target(scored: Scored, number: int, name: str) -> TargetCheck:
    weights: Weights = scored.tally["profile"].weights[number]
    cells, episodes = scored.scores.values.overall[number], scored.scores.values.reach.episodes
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
    return TargetCheck(name, size, mean, zero, top, heaviest, coverage(scored, number), curve)
