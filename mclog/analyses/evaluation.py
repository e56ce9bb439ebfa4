"""Scoring policies on a log: the steps that `estimate`, `compare`, `improve` and `report` share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from mclog.analyses.inquiry import Collectors as Collectors
from mclog.analyses.inquiry import Findings, Inquiry
from mclog.analyses.notes import behavior_notes, model_suggestion
from mclog.analyses.request import Request
from mclog.analyses.scores import Scores
from mclog.analyses.tally import Plan, Tally
from mclog.analyses.values import BEHAVIOR, Values
from mclog.compiled import Bools
from mclog.errors import MclogError, UsageError
from mclog.log.batch import Batch
from mclog.log.intake import Intake
from mclog.log.layout import Needs
from mclog.log.log import Log
from mclog.options import check_choice, check_number
from mclog.policies.choice import Choice, choose_behavior
from mclog.policies.fingerprint import Fingerprint
from mclog.policies.provenance import Split
from mclog.policies.targets import TableTarget, Target
from mclog.results.page import figure
from mclog.results.values import Note
from mclog.wording import counted, shown


@dataclass(frozen=True)
class Settings:
    """The options that every evaluation takes."""

    gamma: float = 1.0
    level: float = 0.95
    return_range: tuple[float, float] | None = None
    missing_states: str = "error"
    in_sample: bool = False
    request: Request = field(default_factory=Request)

    def __post_init__(self) -> None:
        check_number("gamma", self.gamma, 0, 1)
        check_number("level", self.level, 0, 1, strict=True)
        check_choice("missing_states", self.missing_states, ("error", "behavior"))
        object.__setattr__(self, "gamma", float(self.gamma))
        if self.request.interval == "bound" and not (
            self.return_range is not None and np.isfinite(self.return_range).all()
        ):
            raise UsageError("--interval bound needs finite bounds on any return: --return-range LOW HIGH.")
        if self.return_range is not None:
            if np.shape(self.return_range) != (2,) or not self.return_range[0] < self.return_range[1]:
                raise UsageError(
                    f"--return-range takes LOW HIGH, with LOW below HIGH, not {self.return_range}."
                )
            object.__setattr__(self, "return_range", tuple(map(float, self.return_range)))


class Evaluation:
    """Targets bound to a view of a log. `run` makes a pass, and may be called again."""

    def __init__(self, log: Log, choices: Sequence[Choice], settings: Settings, needs: Needs) -> None:
        self.log, self.choices, self.settings = log, choices, settings
        behavior = choose_behavior(log) if choices or needs.behavior else None
        self.inquiry = Inquiry(log, [c.name for c in choices], settings.request, settings.return_range)
        needs = replace(needs, behavior=False) | self.inquiry.needs
        for choice in (*choices, *([behavior] if behavior else [])):
            needs |= choice.needs
        self.view = log.view(needs)
        self.behavior = behavior.bind(self.view) if behavior else None
        self.targets = [choice.bind(self.view) for choice in choices]
        self.splits: list[Split] = []
        self.learned_here: list[str] = []
        if learned := [(choice.name, choice.provenance) for choice in choices if choice.provenance]:
            take = partial(Fingerprint, frozenset(provenance.keyed_by for _, provenance in learned))
            fingerprint = choices[0].fingerprint or self.view.reduce(take).summary
            for name, provenance in learned:
                if provenance.shares_episodes(fingerprint):
                    self.learned_here.append(name)
                if not settings.in_sample and (split := provenance.unseen(fingerprint, name, log.name)):
                    self.splits.append(split)

    def plan(self, collectors: Collectors) -> Plan:
        filters = [split.held_out for split in dict.fromkeys(self.splits)]
        return Plan(self.settings.gamma, collectors, self.targets, self.behavior, filters)

    def tally(self, make: Callable[[], Plan]) -> Intake[Tally]:
        """A pass, after which every policy table is known to cover the logged states."""
        intake = self.view.reduce(partial(Tally, make()))
        if (codes := intake.summary.codes).pairs.count and any(
            isinstance(t, TableTarget) for t in self.targets
        ):
            pairs = codes.pair_labels()
            respelled = [_respelled(target, pairs) for target in self.targets]
            if any(new is not old for new, old in zip(respelled, self.targets, strict=True)):
                self.targets = respelled
                return self.tally(make)
            for target in self.targets:
                if isinstance(target, TableTarget) and self.settings.missing_states == "error":
                    _refuse_missing_states(target, pairs, self.log.name)
        return intake

    def run(self, collectors: Collectors, *, all_pairs: bool = False, by: str | None = None) -> "Scored":
        """A pass that scores every target. Its tally has `values` beside the collectors given."""
        values = partial(Values, len(self.targets), all_pairs, by)
        intake = self.tally(lambda: self.plan({"values": values, **self.inquiry.collectors(), **collectors}))
        scores = self.scores(intake.summary["values"])
        scored = Scored(self, intake, scores)
        if scores.values.reach.episodes and self.settings.request != Request():
            findings = Findings(self.inquiry, intake.summary, scores, self._again)
            scored = Scored(self, intake, findings.chosen(), findings)
        if intake.undecided is not None and intake.undecided["values"].reach.episodes:
            self._refuse_weighty_unfinished(scored, scores, intake.undecided["values"])
        if not scored.scores.values.reach.episodes:
            if self.splits and intake.census.unfinished < intake.census.episodes:
                raise MclogError(
                    f"{self.log.name}: none of its {counted(intake.census.episodes, 'episode')} is held out "
                    "from learning. Hold out more with `mclog improve --holdout`, or score the policy on "
                    "another log."
                )
            raise MclogError(
                f"{self.log.name}: no episode is finished. To count them, use --unfinished keep."
            )
        return scored

    def _again(self, collectors: Collectors) -> Tally:
        """Another pass over the episodes that were scored, and over no others."""
        plan = self.plan(collectors)
        if self.log.reading.get("unfinished") is None:
            plan = replace(plan, filters=[*plan.filters, _finished])
        return self.view.reduce(partial(Tally, plan)).summary

    def scores(self, values: Values) -> Scores:
        given, cell = self.settings.return_range, values.overall[BEHAVIOR][0]
        if given is not None and values.reach.episodes:
            slack = 1e-6 * max(abs(cell["low"]), abs(cell["high"]))  # float32 rewards do not add up exactly
            if cell["low"] < given[0] - slack or cell["high"] > given[1] + slack:
                raise MclogError(
                    f"{self.log.name}: returns run from {cell['low']:g} to {cell['high']:g}, beyond "
                    f"--return-range {given[0]:g} {given[1]:g}. Give a range that holds every return."
                )
        return Scores(values, values.reach.limits(self.settings.gamma, given), self.settings.level)

    def _refuse_weighty_unfinished(self, scored: "Scored", dropped: Scores, unfinished: Values) -> None:
        """Leaving them out is harmless only if no value moves by a tenth of its interval's width."""
        everything = Values(len(self.targets))
        for values in (dropped.values, unfinished):
            everything.overall.merge(values.overall, np.zeros(1, np.int64))
        kept, census = replace(dropped, values=everything), scored.intake.census
        for policy in range(BEHAVIOR, len(self.targets)):
            without, within = dropped.value(policy), kept.value(policy).value
            # An open interval is no licence: the logging policy's width stands in for it.
            width = without.width or dropped.value(BEHAVIOR).width or 0.0
            if self.settings.request.interval == "default" and scored.findings:
                width = min(width, scored.scores.value(policy).width or width)
            if without.value != within and (
                without.value is None or within is None or abs(within - without.value) >= width / 10
            ):
                name = "the logging policy" if policy == BEHAVIOR else self.targets[policy].name
                raise MclogError(
                    f"{self.log.name}: {census.unfinished:,} of {counted(census.episodes, 'episode')} "
                    f"{'is' if census.unfinished == 1 else 'are'} unfinished: {census.endless:,} with no "
                    f"end flag, {census.unfinished - census.endless:,} more with no first step. The value of "
                    f"{name} is {figure(without.value)} without them and {figure(within)} with them, and "
                    "either is biased. Choose with --unfinished drop or --unfinished keep."
                )


@dataclass(frozen=True)
class Scored:
    evaluation: Evaluation
    intake: Intake[Tally]
    scores: Scores
    findings: Findings | None = None  # None if nothing but the default was asked for

    @property
    def tally(self) -> Tally:
        return self.intake.summary

    def fields(self, notes: Sequence[Note]) -> dict[str, Any]:
        """Those of `Evaluated`, with these notes after the ones that hold for the whole log."""
        evaluation, reach = self.evaluation, self.scores.values.reach
        return {
            "episodes": reach.episodes,
            "steps": reach.steps,
            "gamma": evaluation.settings.gamma,
            "level": evaluation.settings.level,
            "behavior": self.scores.value(BEHAVIOR),
            "interval": evaluation.settings.request.interval,
            "notes": [
                *self._notes(),
                *(self.findings.all_notes() if self.findings else ()),
                *behavior_notes(self.scores),
                *notes,
                *self._suggestion(),
            ],
            "unfinished": self.intake.census.unfinished,
            "columns": evaluation.view.layout.columns_used(),
            "log": evaluation.log.name,
        }

    def _suggestion(self) -> Iterator[Note]:
        request = self.evaluation.settings.request
        if not request.counted and request.interval == "default":
            yield from model_suggestion(self.tally.codes, self.scores, range(len(self.evaluation.targets)))

    def _notes(self) -> Iterator[Note]:
        evaluation, reading, census = self.evaluation, self.evaluation.log.reading, self.intake.census
        if names := ", ".join(evaluation.learned_here):
            if evaluation.splits:
                share = f"{self.scores.values.reach.episodes:,} of {counted(census.episodes, 'episode')}"
                yield Note(
                    "held_out", f"Only the {share} held out are scored: the others may have taught {names}."
                )
            else:
                yield Note(
                    "in_sample",
                    f"The score of {names} is flattered: it counts episodes that were learned from.",
                )
        if census.unfinished:
            fate = "counted as they stand" if reading.get("unfinished") == "keep" else "left out"
            yield Note(
                "unfinished_episodes",
                f"Unfinished episodes are {fate}: {census.unfinished:,} of {census.episodes:,}.",
            )
        if evaluation.behavior and reading.get("estimate_behavior"):
            yield Note(
                "estimated_behavior",
                "The logging policy's probabilities were estimated, by counting actions in each state. "
                "If it acted on anything that the state lacks, the values are biased.",
            )


def _finished(batch: Batch) -> Bools:
    return ~batch.unfinished


def _respelled(target: Target, pairs: pl.DataFrame) -> Target:
    """A table's `Hit` means the log's `hit`, where only the whole log can show that to be unambiguous."""
    if not isinstance(target, TableTarget) or pl.String not in pairs.dtypes:
        return target
    table = target.table.spelled_like(pairs)
    return target if table.frame.equals(target.table.frame) else replace(target, table=table)


def _refuse_missing_states(target: TableTarget, pairs: pl.DataFrame, log: str) -> None:
    missing = np.isnan(target.table.lookup(pairs)[0])
    if missing.any():
        states = pairs.drop("action").filter(pl.Series(missing)).unique(maintain_order=True)
        raise MclogError(
            f"{target.name} lacks {counted(states.height, 'state')} that {log} visits (first: "
            f"{shown(states.row(0, named=True))}). Add them, or keep the logging policy there with "
            "--missing-states behavior."
        )
