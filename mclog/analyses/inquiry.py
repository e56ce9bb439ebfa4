"""Answering a Request: what it adds to the first pass, the second pass that it may need, and the headline."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from mclog.analyses.decisions import ColumnControls, Controls, Decided, Decisions
from mclog.analyses.experience import Experience, TargetChances
from mclog.analyses.guarantee import Guarantee, Stakes
from mclog.analyses.request import DOUBLY_ROBUST, PER_DECISION, Request
from mclog.analyses.resampling import Bootstrap, Groups
from mclog.analyses.risk import ReturnBins
from mclog.analyses.scores import ChosenScores, Judge, Scores
from mclog.analyses.tally import Collector, Tally
from mclog.analyses.values import BEHAVIOR
from mclog.analyses.visits import DISTINCT_SHARE, ENOUGH_ROWS
from mclog.errors import UsageError
from mclog.log.layout import Needs
from mclog.log.log import Log
from mclog.policies.targets import Target
from mclog.results.values import Note
from mclog.stats.moments import effective_size
from mclog.wording import listed

if TYPE_CHECKING:
    from mclog.analyses.modelled import Counted, Modelled

Collectors = Mapping[str, Callable[[], Collector]]
# A tail with fewer effective episodes than this is mostly chance.
FEW_IN_TAIL = 10
_HARDLY_REPEAT = "the states hardly repeat (group them with --bins, or give --q-column and --v-column)"


class Inquiry:
    """What a request asks of a log and of the targets that have these names."""

    def __init__(
        self, log: Log, names: Sequence[str], request: Request, return_range: tuple[float, float] | None
    ) -> None:
        self.request, self.return_range, self.count = request, return_range, len(names)
        self.names = ["the target"] if len(names) == 1 else names
        if request.q_columns and len(request.q_columns) != len(names):
            raise UsageError(f"give --q-column and --v-column once for each target: {len(names)} here.")
        self.columns = [
            (log.roles.named(q, "--q-column"), log.roles.named(v, "--v-column"))
            for q, v in zip(request.q_columns, request.v_columns, strict=True)
        ]
        if names and request.headline in request.counted:
            log.roles.require("action")
        self.obstacle = None
        if log.reading.get("density") or "action" not in log.roles:
            self.obstacle = "the log has no discrete actions"
        elif not request.states_repeat:
            self.obstacle = _HARDLY_REPEAT
        self.counts = bool(names and request.counted and not self.obstacle)
        numbers = tuple(name for pair in self.columns for name in pair)
        self.needs = Needs(states=self.counts and log.has_states, actions=self.counts, numbers=numbers)

    def collectors(self) -> Collectors:
        request, count = self.request, self.count
        wanted: dict[str, Callable[[], Collector]] = {}
        if self.counts:
            wanted |= {"experience": Experience, "chances": partial(TargetChances, count)}
            if request.cross_fits:
                wanted |= {f"fold {fold}": partial(Experience, fold, request.seed) for fold in range(2)}
        if count and (request.headline == "per_decision" or request.wants("weighted_per_decision")):
            wanted["decisions"] = partial(Decisions, count, None)
        if self.columns:
            wanted["corrections"] = partial(Decisions, count, ColumnControls(self.columns))
        if request.interval == "bound" and self.return_range:
            wanted["stakes"] = partial(Stakes, count, *self.return_range)
        if request.quantiles or request.cvar:
            wanted["returns"] = partial(ReturnBins, count)
        return wanted


class Findings:
    """The requested estimates, from the first pass's tally. `again` makes another pass."""

    def __init__(
        self, inquiry: Inquiry, tally: Tally, scores: Scores, again: Callable[[Collectors], Tally]
    ) -> None:
        self.inquiry, self.tally, self.scores, self.again = inquiry, tally, scores, again
        self.request, self.targets = inquiry.request, range(inquiry.count)
        self.notes: list[Note] = []
        self.estimates: dict[str, list[float]] = {}
        # Only an estimator that has a judge can be the headline.
        self.judges: dict[str, Judge] = dict.fromkeys(("weighted", "ordinary", "per_decision"), scores)
        self.controls: Controls | None = ColumnControls(inquiry.columns) if inquiry.columns else None
        self.modelled: Modelled | None = None
        collected = dict(tally.collectors)
        if self.targets and self.request.counted and (model := self._count(tally.plan.targets)):
            collected |= self._solve(model)
        for key, names in (("decisions", PER_DECISION), ("corrections", DOUBLY_ROBUST)):
            if key in collected:
                self._decide(Decided(collected[key], scores, tally.plan.gamma), *names)
        self.headline = self.request.headline if self.request.headline in self.judges else "weighted"

    def _count(self, targets: Sequence[Target]) -> "Counted | None":
        from mclog.analyses.modelled import Counted, Unfit

        obstacle, steps = self.inquiry.obstacle, self.scores.values.reach.steps
        if steps >= ENOUGH_ROWS and self.tally.codes.state_count >= DISTINCT_SHARE * steps:
            obstacle = _HARDLY_REPEAT
        try:
            if not obstacle:
                return Counted(self.tally, targets, self.scores)
        except Unfit as unfit:
            obstacle = unfit.args[0]
        message = f"No model can be counted for {listed(self.request.counted)}: {obstacle}."
        self._fail(Note("no_model", message), *self.request.counted)
        return None

    def _fail(self, note: Note, *estimators: str) -> None:
        instead = " The headline is weighted instead." if self.request.headline in estimators else ""
        self.notes.append(Note(note.code, note.message + instead))

    def _solve(self, model: "Counted") -> dict[str, Collector]:
        from mclog.analyses.modelled import Modelled

        wanted: dict[str, Callable[[], Collector]] = {}
        if self.request.wants("model"):
            wanted["errors"] = model.errors()
        if self.request.cross_fits:
            self.controls = model.controls(self.request.seed)
            wanted["corrections"] = partial(Decisions, self.inquiry.count, self.controls)
        tally = self.again(wanted)
        if self.request.wants("model"):
            self.modelled = modelled = Modelled(model, tally["errors"])
            self.estimates["model"] = [modelled.point(target) for target in self.targets]
            failures = [modelled.failure(*named) for named in enumerate(self.inquiry.names)]
            for failure in filter(None, failures):
                self._fail(failure, "model")
            if (limit := model.model.limit) and not self.scores.values.reach.time_limit:
                message = f"Episodes pile up at {limit:,} steps, which the model takes for a time limit."
                self.notes.append(Note("time_limit", message))
            if not any(failures):
                self.notes += [
                    note for named in enumerate(self.inquiry.names) for note in modelled.notes(*named)
                ]
                # Probabilities that cannot be true may be the target's, which the model takes on trust.
                if any(map(self.scores.impossible, self.targets)):
                    message = "The model rests on the target's probabilities, which may be the wrong ones."
                    self._fail(Note("model_untrusted", message), "model")
                else:
                    self.judges["model"] = modelled
        return tally.collectors

    def _decide(self, decided: Decided, plain: str, normalised: str) -> None:
        self.judges |= {plain: decided, normalised: decided}
        self.estimates[plain] = [decided.plain(target) for target in self.targets]
        self.estimates[normalised] = [decided.normalised(target) for target in self.targets]
        for target, (q, v) in enumerate(self.inquiry.columns):
            if decided.mismatched(target):
                message = (
                    f"{v} is not the mean of {q} over the actions of {self.inquiry.names[target]}, as far as "
                    "the log shows them, so the doubly robust values may be biased."
                )
                self._fail(Note("inconsistent_model", message), plain, normalised)
                self.judges = {name: judge for name, judge in self.judges.items() if judge is not decided}

    def chosen(self) -> ChosenScores:
        request, scores = self.request, self.scores
        estimates = [
            scores.estimates(target)
            | {
                name: self.estimates[name][target] if name in self.estimates else np.nan
                for name in request.estimators
                if name not in ("weighted", "ordinary", "per_decision")
            }
            for target in self.targets
        ]
        bins, policies = self.tally.collectors.get("returns"), range(BEHAVIOR, self.inquiry.count)
        risks = {policy: bins.risk(policy, request) for policy in policies} if bins else {}
        base = scores.values, scores.limits, scores.level
        return ChosenScores(*base, self.headline, risks, judge=self._judge(), points=estimates)

    def _judge(self) -> Judge:
        request = self.request
        if request.interval == "bound":
            return Guarantee(self.tally["stakes"])
        if request.interval == "bootstrap":
            controls = self.controls if self.headline in DOUBLY_ROBUST else None
            size = self.inquiry.count, controls, self.scores.values.reach.longest
            tally = self.again({"groups": partial(Groups, self.headline, *size, request.seed)})
            return Bootstrap(tally["groups"], self.tally.plan.gamma)
        return self.judges[self.headline]

    def all_notes(self) -> Iterator[Note]:
        request = self.request
        yield from self.notes
        if not self.targets and request.estimators != ("weighted",):
            yield Note(
                "no_target", "With no target, --estimator has nothing to estimate. Give one with --target."
            )
        if request.interval == "bootstrap" and self.targets:
            yield Note(
                "bootstrap",
                "A bootstrap cannot see weights that the log lacks, so its intervals are often too narrow.",
            )
        tail = min([*request.cvar, *request.quantiles, *(1 - p for p in request.quantiles)], default=None)
        for policy, name in (
            [(BEHAVIOR, "the logging policy"), *enumerate(self.inquiry.names)] if tail else ()
        ):
            if (
                tail
                and 0 < (size := tail * effective_size(self.scores.values.overall[policy])[0]) < FEW_IN_TAIL
            ):
                yield Note(
                    "thin_tail",
                    f"For {name}, a tail of {100 * tail:.3g}% rests on only {size:.2g} effective episodes.",
                )
