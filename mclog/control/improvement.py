"""Learn on part of a log, and score on the rest."""

import json
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from mclog.analyses.estimation import Wishes, estimation
from mclog.analyses.evaluation import Evaluation, Settings
from mclog.control.lesson import Lesson
from mclog.control.methods import METHODS
from mclog.control.policy import changes_frame, policy_frame
from mclog.errors import MclogError
from mclog.log.layout import Needs
from mclog.log.log import Log
from mclog.policies.choice import Choice, choose_table
from mclog.policies.fingerprint import Fingerprint
from mclog.policies.provenance import Provenance, Split
from mclog.policies.table import load_policy
from mclog.results.improvement import Improvement
from mclog.results.values import Note


@dataclass(frozen=True)
class Course:
    """How to learn."""

    method: str
    split: Split
    epsilon: float
    min_visits: int


def improvement(
    log: Log, start: list[Choice], settings: Settings, course: Course, output: str | None
) -> Improvement:
    method, split = METHODS[course.method], course.split
    if log.reading.get("density"):
        raise MclogError(f"{log.name}: a policy table cannot be learned for continuous actions (--density).")
    if split.holdout and not (log.reading.get("estimate_behavior") or method.needs_behavior or start):
        way_out = ", count it from the log with --estimate-behavior, or learn without scoring: --holdout 0"
        log.roles.require("behavior_prob", "behavior_logp", way_out=way_out)
    needs = Needs(states=log.has_states, actions=True, behavior=method.needs_behavior)
    evaluation = Evaluation(log, start, replace(settings, in_sample=True), needs)
    lesson = Lesson(evaluation, split, method.collectors, course.min_visits, course.epsilon)
    fingerprint = lesson.fingerprint
    signs = fingerprint.sketches[lesson.keyed_by].signs()
    provenance = Provenance(split, fingerprint.log, fingerprint.ids, lesson.keyed_by, signs)
    if evaluation.learned_here:
        _refuse_leak(start[0], split, fingerprint, log.name)
    learned = method.learn(lesson)
    policy = policy_frame(lesson, learned).with_columns(learned_from=pl.lit(str(provenance)))
    if edges := evaluation.view.layout.bins:
        policy = policy.with_columns(bins=pl.lit(json.dumps(edges)))
    holdout, notes = None, list(learned.notes)
    if not log.has_states and lesson.census.steps > lesson.census.episodes:
        message = "No state column was found, so the policy acts alike at every step. Name one with --state."
        notes.append(Note("no_state", message))
    if split.holdout:
        written = replace(load_policy(policy), name=output or "the learned policy")
        choice = replace(choose_table(log, written), fingerprint=fingerprint)
        holdout, _ = estimation(log, [choice], settings, Wishes(), {})
        if course.method not in ("model", "safe") and any(note.code == "try_model" for note in holdout.notes):
            message = (
                "On long episodes whose states repeat, `--method model` often learns a far better policy."
            )
            notes.append(Note("try_model", message))
    elif lesson.census.unfinished and log.reading.get("unfinished") != "keep":
        notes.append(
            Note("unfinished_episodes", f"Unfinished episodes are left out: {lesson.census.unfinished:,}.")
        )
    return Improvement(
        method=course.method,
        episodes=lesson.census.episodes,
        learning_episodes=lesson.episodes,
        gamma=settings.gamma,
        epsilon=course.epsilon,
        iterations=learned.iterations,
        states=lesson.codes.state_count,
        kept_states=int((np.bincount(lesson.codes.state_of_pair, learned.probs) == 0).sum()),
        output=output,
        learned_from=str(provenance),
        holdout=holdout,
        notes=notes,
        columns=holdout.columns if holdout else evaluation.view.layout.columns_used(),
        log=log.name,
        policy=policy,
        changes=changes_frame(lesson, learned),
    )


def _refuse_leak(start: Choice, new: Split, fingerprint: Fingerprint, log: str) -> None:
    """What a starting policy has learned from is not held out, whatever the new split says."""
    old = start.provenance
    if old is None or not new.holdout:
        return
    if old.renumbered(fingerprint) or old.split.seed != new.seed or old.split.holdout < new.holdout:
        same = not old.renumbered(fingerprint) and old.split.holdout
        way_out = (
            f"--holdout {old.split.holdout:g} --seed {old.split.seed}, as it was" if same else "--holdout 0"
        )
        raise MclogError(
            f"{start.name} was learned from episodes of {log} that would now be held out, which would "
            f"flatter the score. Use {way_out}."
        )
