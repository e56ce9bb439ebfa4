"""One target's value and tables."""

from dataclasses import dataclass, replace
from functools import partial

from mclog.analyses.evaluation import Collectors, Evaluation, Scored, Settings
from mclog.analyses.notes import coverage_notes, weight_notes
from mclog.analyses.retabulation import HeadlineTables
from mclog.analyses.tables import Tables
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
    tables = _tables(scored, visits) if visits else None
    if target and target.estimator != "weighted":
        left = ["the tables"] * (type(tables) is Tables) + ["the segments"] * bool(scores.values.by)
        if left:
            notes.append(Note("weighted_tables", f"Weighted importance sampling gives {' and '.join(left)}."))
    if (interval := scored.evaluation.settings.request.interval) != "default" and (
        tables or scores.values.by
    ):
        message = (
            f"--interval {interval} is for the policies' values, and not for the tables or the segments."
        )
        notes.append(Note("table_intervals", message))
    return Estimate(
        **scored.fields(notes),
        target=target,
        states=tables.states() if tables else None,
        actions=tables.actions() if tables else None,
        segments=scores.segments(),
    )


def _tables(scored: Scored, visits: Visits) -> Tables:
    """Of the headline estimator, if it has values by state."""
    scores, modelled = scored.scores, scored.findings and scored.findings.modelled
    arguments = visits, scored.tally.codes, scores.limits, scores.level
    if scores.estimator not in ("model", "ordinary") or not visits.spec.off_policy:
        return Tables(*arguments)
    tables = HeadlineTables(*arguments)
    if scores.estimator == "model" and modelled:
        tables.use_model(modelled.tables())
    else:
        tables.use_ordinary()
    return tables
