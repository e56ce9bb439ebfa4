"""The ways of learning, by name."""

from collections.abc import Callable
from typing import NamedTuple

from mclog.analyses.evaluation import Collectors
from mclog.control import monte_carlo, planning
from mclog.control.lesson import Learned, Lesson


class Method(NamedTuple):
    learn: Callable[[Lesson], Learned]
    # They see the learning episodes during the first pass, and end up in `Lesson.collected`.
    collectors: Collectors
    takes_target: bool = False
    needs_behavior: bool = False
    min_visits: int = 1  # the default


METHODS = {
    "greedy": Method(monte_carlo.greedy, monte_carlo.ACTION_VALUES, takes_target=True),
    "iterate": Method(monte_carlo.iterate, monte_carlo.ACTION_VALUES, takes_target=True, needs_behavior=True),
    "control": Method(monte_carlo.control, {}, needs_behavior=True),
    "model": Method(planning.model, planning.EXPERIENCE),
    "safe": Method(planning.safe, planning.EXPERIENCE, needs_behavior=True, min_visits=20),
}
