"""Policies planned in the model counted from the learning episodes."""

from dataclasses import replace
from functools import partial

import numpy as np

from mclog.analyses.evaluation import Collectors
from mclog.analyses.experience import Atlas, Experience, TargetChances
from mclog.analyses.tally import Tally
from mclog.compiled import Floats
from mclog.control.lesson import Learned, Lesson
from mclog.results.values import Note

EXPERIENCE: Collectors = {"experience": Experience}


def model(lesson: Lesson) -> Learned:
    """The best action of each state, among those with enough visits."""
    return _planned(lesson, None)


def safe(lesson: Lesson) -> Learned:
    """SPIBB: a pair with too few visits keeps the logging policy's probability."""
    return _planned(lesson, _logged_probabilities(lesson))


def _logged_probabilities(lesson: Lesson) -> Floats:
    """b(a|s) of each pair, and NaN throughout a state where it is not one policy's."""
    evaluation, make = lesson.evaluation, partial(TargetChances, 1)
    assert evaluation.behavior is not None
    plan = replace(evaluation.plan({"chances": make}), targets=[evaluation.behavior])
    tally, chances = evaluation.view.reduce(partial(Tally, plan)).summary, make()
    chances.merge(tally["chances"], lesson.codes.absorb(tally.codes))
    probabilities, varies, _ = chances.of(0, lesson.codes)
    return np.where(lesson.of_state(varies) > 0, np.nan, probabilities)


def _planned(lesson: Lesson, logged: Floats | None) -> Learned:
    from mclog.estimators.planning import best_plan, with_exits

    atlas, experience = Atlas.of(lesson.codes), lesson.collected["experience"]
    counted, places = experience.model(atlas, lesson.evaluation.settings.gamma), atlas.places
    free = (counted.visits >= lesson.min_visits) & (counted.followed > 0)
    changed = (counted.by_state(free) > 0)[counted.state]
    kept = np.zeros(len(free))
    if logged is not None:
        kept = np.where(np.isnan(logged[atlas.order]), counted.frequencies, logged[atlas.order]) * ~free
    # Planning starts from the logged frequencies. What the model has not seen, it cannot take.
    trusted = (
        np.where(free, counted.visits, 0)
        / np.maximum(counted.by_state(counted.visits * free), 1)[counted.state]
    )
    seen = kept * (counted.visits > 0)
    baseline = np.where(
        changed, seen + trusted * (1 - counted.by_state(seen))[counted.state], counted.frequencies
    )
    sizes, notes = (experience.reach.episodes, experience.reach.longest), []
    if (plan := best_plan(counted, baseline, free, *sizes)).endless:
        plan = best_plan(with_exits(counted), baseline, free, *sizes)
        message = (
            "The counted model has a loop whose exits the log has not shown, so each pair was given one. "
            "Log more, raise --min-visits, or discount with --gamma."
        )
        notes = [Note("model_endless", message)]
    visits = counted.visits.astype(np.int64)[places]
    best = lesson.greedy(np.where(free, plan.q, np.nan)[places], visits).probs
    kept = (kept * changed)[places]
    probs = kept + best * np.maximum(1 - lesson.of_state(kept), 0)
    return Learned(probs, np.where(visits > 0, plan.q[places], np.nan), visits, notes, plan.iterations)
