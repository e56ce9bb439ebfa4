"""One target's value and tables."""

from dataclasses import dataclass, replace
from functools import partial

from mclog.analyses.evaluation import Collectors, Evaluation, Scored, Settings
from mclog.analyses.notes import coverage_notes, weight_notes
from mclog.analyses.retabulation import HeadlineTables
from mclog.analyses.tables import Tables
from mclog.analyses.visits import HardlyRepeats, TableSpec, Visits
from mclog.log.layout import EXTRA, STATE, Needs
from mclog.log.log import Log
from mclog.log.roles import matching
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
    all_pairs: bool = False  # the differences between targets


def estimation(
    log: Log, choices: list[Choice], settings: Settings, wishes: Wishes, collectors: Collectors
) -> tuple[Estimate, Scored]:
    """Score the targets, and answer for the first. Other collectors may ride along on the same pass."""
    spec: TableSpec | None = TableSpec(
        wishes.every, bool(choices), "action" in log.roles, wishes.tables is True
    )
    if wishes.tables is False or not (log.has_states or "action" in log.roles):
        spec = None
    by, segmenting = (None, Needs()) if wishes.by is None else _segment_column(log, wishes.by)
    notes: list[Note] = []
    while True:
        tabling = Needs(states=spec is not None and log.has_states, actions=bool(spec and spec.actions))
        tables = {"visits": partial(Visits, spec)} if spec else {}
        try:
            evaluation = Evaluation(log, choices, settings, wishes.needs | segmenting | tabling)
            scored = evaluation.run({**tables, **collectors}, all_pairs=wishes.all_pairs, by=by)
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


def _segment_column(log: Log, by: str) -> tuple[str, Needs]:
    """The column of a batch that `--by` means: one of the log, or a field or the bins of the state."""
    roles = log.roles
    if log.has_states and isinstance(by, str) and (log.bins or not matching(by, roles.present)):
        fields = list(log.view(Needs(states=True)).state_schema)
        if found := matching(by, fields):
            return STATE + found[0], Needs(states=True)
    return EXTRA + (column := roles.named(by, "--by")), Needs(labels=(column,))


def answer(scored: Scored, notes: list[Note]) -> Estimate:
    scores, codes, visits = scored.scores, scored.tally.codes, scored.tally.collectors.get("visits")
    target = scores.target(0) if scored.evaluation.targets else None
    if target:
        gaps = coverage_notes(visits, codes, held_out=bool(scored.evaluation.splits)) if visits else ()
        notes = [*weight_notes(scores, 0), *gaps, *notes]
    tables = _tables(scored, visits) if visits else None
    if tables and target and scores.impossible(0):
        tables.withhold_intervals()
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
