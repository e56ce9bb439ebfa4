"""One target's value and tables."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import polars as pl

from mclog.analyses.evaluation import Collectors, Evaluation, Scored, Settings
from mclog.analyses.notes import coverage_notes, weight_notes
from mclog.analyses.tables import Tables, nullable
from mclog.analyses.visits import HardlyRepeats, TableSpec, Visits
from mclog.log.layout import Needs
from mclog.log.log import Log
from mclog.policies.choice import Choice
from mclog.results.estimate import Estimate
from mclog.results.values import Note

_SKIPPED = {
    "states": "The states hardly repeat, so the tables are skipped. "
    "Group states with --bins, or insist with --tables.",
    "actions": "The actions hardly repeat, so their table is skipped. Insist with --tables.",
}


@dataclass(frozen=True)
class Wishes:
    """What is wanted beside the value."""

    tables: bool | None = None  # None: unless their labels hardly repeat
    every: bool = False
    by: str | None = None
    needs: Needs = Needs()  # noqa: RUF009


def estimation(
    log: Log, choices: list[Choice], settings: Settings, wishes: Wishes, collectors: Collectors
) -> tuple[Estimate, Scored]:
    """Score the targets, and answer for the first. Other collectors may ride along on the same pass."""
    spec: TableSpec | None = TableSpec(
        wishes.every, bool(choices), "action" in log.roles, wishes.tables is True
    )
    if wishes.tables is False or not (log.has_states or "action" in log.roles):
        spec = None
    by = None if wishes.by is None else log.roles.named(wishes.by, "--by")
    notes: list[Note] = []
    while True:
        needs = wishes.needs | Needs(
            states=spec is not None and log.has_states,
            actions=bool(spec and spec.actions),
            labels=(by,) if by else (),
        )
        tables = {"visits": partial(Visits, spec)} if spec else {}
        try:
            scored = Evaluation(log, choices, settings, needs).run({**tables, **collectors}, by=by)
            if spec:
                visits = scored.tally["visits"]
                visits.refuse_rare_labels(scored.tally.codes, visits.steps)
            return answer(scored, notes), scored
        except HardlyRepeats as rare:
            notes = [Note("tables_skipped", _SKIPPED[rare.args[0]])]
            if rare.args[0] == "states":
                settings = replace(settings, request=replace(settings.request, states_repeat=False))
            spec = (
                replace(spec, actions=False)
                if spec and log.has_states and rare.args[0] == "actions"
                else None
            )


def answer(scored: Scored, notes: list[Note]) -> Estimate:
    scores, codes, visits = scored.scores, scored.tally.codes, scored.tally.collectors.get("visits")
    target = scores.target(0) if scored.evaluation.targets else None
    if target:
        notes = [*weight_notes(scores, 0), *(coverage_notes(visits, codes) if visits else ()), *notes]
    tables = Tables(visits, codes, scores.limits, scores.level) if visits else None
    if target and target.estimator != "weighted":
        notes = [*notes, *_retabulate(scored, tables)]
    return Estimate(
        **scored.fields(notes),
        target=target,
        states=tables.states() if tables else None,
        actions=tables.actions() if tables else None,
        segments=scores.segments(),
    )


def _retabulate(scored: Scored, tables: Tables | None) -> Iterator[Note]:
    """Put the headline estimator's values in the tables, where it has any by state."""
    estimator, findings = scored.scores.estimator, scored.findings
    left = ["the segments"] if scored.scores.values.by else []
    if tables and estimator == "model" and findings and findings.modelled:
        states, pairs = (
            [
                nullable(*column)
                for column in zip(("value", "ci_low", "ci_high"), (values, *ends), strict=True)
            ]
            for values, ends in findings.modelled.tables()
        )
        tables.state_rows = tables.state_rows.with_columns(states)
        tables.pair_rows = None if tables.pair_rows is None else tables.pair_rows.with_columns(pairs)
    elif tables and estimator == "ordinary":
        value = pl.col("ordinary")
        stretched = {
            "ci_low": pl.when(value < pl.col("ci_low")).then(value).otherwise("ci_low"),
            "ci_high": pl.when(value > pl.col("ci_high")).then(value).otherwise("ci_high"),
        }
        tables.state_rows = tables.state_rows.with_columns(value=value, **stretched)
        if tables.pair_rows is not None:
            tables.pair_rows = tables.pair_rows.with_columns(value=value, **stretched)
    elif tables:
        left.insert(0, "the tables")
    if left:
        yield Note("weighted_tables", f"Weighted importance sampling gives {' and '.join(left)}.")
