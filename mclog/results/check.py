"""What `check` returns."""

from dataclasses import dataclass, field
from typing import Any

from mclog.results.page import NOT_IN_JSON, Block, Grid, Result, extent, figure, footing
from mclog.results.values import Note
from mclog.stats.histogram import Bins
from mclog.wording import counted, listed, shown

ROWS_SHOWN = 5


def percent(share: float) -> str:
    """Two digits or more, and never a round 0% or 100% for what is not."""
    if 0 < share < 1e-6 or 0.999 < share < 1 - 1e-9:
        return "<0.0001%" if share < 0.5 else "over 99.9%"
    return f"{100 * share:.{2 if share < 0.1 else 3}g}%"


@dataclass(frozen=True)
class Finding:
    """A reason not to trust the log. `count` is of rows, or for `always_certain` of states."""

    code: str
    message: str
    count: int | None = None
    file: str | None = None
    first: str | None = None


@dataclass(frozen=True)
class EpisodeLengths:
    shortest: int
    median: int
    mean: float
    p99: int
    longest: int
    bins: Bins = field(metadata=NOT_IN_JSON, compare=False)

    def sentence(self) -> str:
        if self.shortest == self.longest:
            return f"every episode has {counted(self.longest, 'step')}"
        middle = f"median {self.median:,}, mean {figure(self.mean, 1)}, 99th percentile {self.p99:,}"
        return f"{self.shortest:,} to {counted(self.longest, 'step')} ({middle})"


@dataclass(frozen=True)
class Endings:
    """Counts of episodes, or None where the log lacks that flag. `unfinished` lack their start or end."""

    terminated: int | None
    truncated: int | None
    unfinished: int

    def sentence(self) -> str:
        parts = [f"{count:,} {name}" for name, count in vars(self).items() if count is not None]
        return ", ".join(parts if len(parts) > 1 else ["no end flags", *parts])


@dataclass(frozen=True)
class Probabilities:
    """`certain` is the share of rows with a probability of 1."""

    plausible: bool
    smallest: float
    certain: float

    def sentence(self) -> str:
        verdict = "nothing contradicts them" if self.plausible else "contradicted by the actions"
        certain = f", and {percent(self.certain)} are 1" if self.certain else ""
        return f"{verdict}. The smallest is {self.smallest:.3g}{certain}"


@dataclass(frozen=True)
class Gap:
    """In `state`, the target gives `prob` to `action_count` actions never logged there, first `actions`."""

    state: dict[str, Any]
    actions: list[Any]
    action_count: int
    episodes: int  # that visit the state
    prob: float


@dataclass(frozen=True)
class ThinPair:
    """In `state`, the target gives `prob` to an action that has only the share `logged` of the log."""

    state: dict[str, Any]
    action: Any
    prob: float
    logged: float


def _by_state(states: list[dict[str, Any]], grid: Grid) -> Grid:
    """The grid behind a column of states, unless the log has none."""
    if not states[0]:
        return grid
    rows = [[listed(state.values(), 8), *row] for state, row in zip(states, grid.rows, strict=True)]
    return Grid([listed(states[0], 8), *grid.header], rows, "<" + grid.align)


@dataclass(frozen=True)
class Coverage:
    """`unlogged_share` is of the target's choices in the logged states. The lists hold the worst cases."""

    states: int
    lacking_states: int
    unlogged_share: float
    gaps: list[Gap]
    thin: list[ThinPair]
    # Whether the mean weight is too far below 1 for the log to hold all that the target does.
    missing_weight: bool = field(default=False, metadata=NOT_IN_JSON)

    @property
    def wanting(self) -> bool:
        """Whether there is anything to log more of."""
        return bool(self.gaps or self.thin or self.missing_weight)

    def blocks(self, name: str, most: int) -> list[Block]:
        if not self.gaps:
            return self._thin_blocks(name, most)
        rows = []
        for gap in self.gaps[:most]:
            more = gap.action_count - len(gap.actions)
            actions = listed(gap.actions) + (f" and {more:,} more" if more else "")
            rows.append([actions or "one logged nowhere", percent(gap.prob), f"{gap.episodes:,}"])
        sentence = (
            f"In {self.lacking_states:,} of {counted(self.states, 'state')}, {name} takes actions that were "
            f"never logged there: {percent(self.unlogged_share)} of its choices. Log these first:"
        )
        grid = Grid(["never logged", "its chance", "episodes"], rows, "<>>")
        return [sentence, _by_state([gap.state for gap in self.gaps[:most]], grid)]

    def _thin_blocks(self, name: str, most: int) -> list[Block]:
        sentence = f"Every action that {name} takes in a logged state was logged there."
        if self.missing_weight:
            sentence = (
                f"Part of the weight of {name} is missing, so the log lacks some of what it would do. That "
                "happens when a rule forces some decisions and the state hides it, or when episodes are long."
            )
        if not (thin := self.thin[:most]):
            return [sentence]
        rows = [[shown(pair.action), percent(pair.prob), percent(pair.logged)] for pair in thin]
        grid = Grid(["action", "its chance", "share of the log"], rows, "<>>")
        return [f"{sentence} More of these would help most:", _by_state([p.state for p in thin], grid)]


@dataclass(frozen=True)
class HeavyEpisode:
    """`weight` is None beyond the range of a float. `share` is of all the weight."""

    episode: Any
    weight: float | None
    share: float
    episode_return: float
    steps: int


@dataclass(frozen=True)
class TargetCheck:
    """`zero_share` is of the episodes, and `top_percent_share` the weight that the heaviest 1% hold."""

    name: str
    ess: float
    mean_weight: float | None
    zero_share: float
    top_percent_share: float | None
    heaviest: list[HeavyEpisode]
    coverage: Coverage | None
    # Shares of the episodes, heaviest first, and of the weight that they hold.
    concentration: list[tuple[float, float]] = field(metadata=NOT_IN_JSON)

    def weight_sentence(self) -> str:
        if self.top_percent_share is None:
            return f"Every episode has weight 0 for {self.name}."
        zero = f", and {percent(self.zero_share)} have none" if self.zero_share else ""
        return (
            f"For {self.name} the log counts as {counted(round(self.ess), 'episode')}, and the mean weight "
            f"is {figure(self.mean_weight)}. The heaviest 1% of episodes hold "
            f"{percent(self.top_percent_share)} of the weight{zero}."
        )

    def heaviest_grid(self) -> Grid:
        rows = [
            [shown(e.episode), figure(e.weight), percent(e.share), f"{e.episode_return:.6g}", f"{e.steps:,}"]
            for e in self.heaviest[:ROWS_SHOWN]
        ]
        return Grid(["heaviest episode", "weight", "share", "return", "steps"], rows, "<>>>>")

    def coverage_blocks(self, most: int) -> list[Block]:
        if self.coverage is None:
            return [f"The actions that {self.name} wants cannot be listed by state."]
        return self.coverage.blocks(self.name, most)


@dataclass(frozen=True, repr=False, eq=False)
class Check(Result):
    """`trusted` holds when there are no `problems`. A part that could not be measured is None.

    `episodes` and `steps` count the whole log. The other figures leave out episodes with a faulty row.
    """

    trusted: bool
    episodes: int | None
    steps: int | None
    problems: list[Finding]
    notes: list[Note]
    lengths: EpisodeLengths | None
    endings: Endings | None
    probabilities: Probabilities | None
    targets: list[TargetCheck]
    columns: dict[str, str]
    log: str = field(metadata=NOT_IN_JSON)

    def conclusion(self) -> str:
        if self.trusted:
            return "No problem was found."
        return f"The log cannot be trusted: {counted(len(self.problems), 'problem')}."

    def facts(self) -> list[str]:
        parts = {"Lengths": self.lengths, "Endings": self.endings, "Probabilities": self.probabilities}
        return [f"{name}: {part.sentence()}." for name, part in parts.items() if part]

    def blocks(self) -> list[Block]:
        heading = self.log
        if self.episodes is not None and self.steps is not None:
            heading += f": {extent(self.episodes, self.steps)}"
        blocks: list[Block] = [heading, self.conclusion()]
        blocks += [f"{number}. {problem.message}" for number, problem in enumerate(self.problems, 1)]
        blocks.append("\n".join(self.facts()))
        for target in self.targets:
            blocks += [target.weight_sentence(), target.heaviest_grid() if target.top_percent_share else ""]
            blocks += target.coverage_blocks(ROWS_SHOWN)
        blocks.append(footing(self.notes, self.columns))
        return [block for block in blocks if block]
