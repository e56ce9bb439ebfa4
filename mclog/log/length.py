"""The limit on an episode's length. An episode is held in memory whole, so it is enforced before any pass."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from mclog.errors import MclogError
from mclog.log.ids import stable_keys
from mclog.log.layout import Layout
from mclog.log.passes import Piece, Task, ids_of, tasks_of
from mclog.log.workers import Workers
from mclog.wording import shown

MOST_STEPS = 50_000_000
_SUSPECTS_A_TASK = 4


def refuse_long_episodes(layout: Layout, pieces: Sequence[Piece], workers: Workers) -> None:
    """A sample of each task's ids names suspects, and only those are counted: a sound log has none."""
    if layout.file_starts[-1] <= MOST_STEPS or layout.reading.get("bandit"):
        return
    tasks, estimates, counts = tasks_of(pieces), Counter[tuple[int, str]](), Counter[str]()
    workers.each(partial(_commonest, layout), tasks, estimates.update, "Surveying")

    def count(found: dict[str, int]) -> None:
        counts.update(found)
        name, rows = counts.most_common(1)[0]
        if rows > MOST_STEPS:
            raise MclogError(
                f"{layout.roles.log}: episode {name} has more steps than the limit of {MOST_STEPS:,}. "
                "If its rows are of several episodes, name their id with --episode COL, or use --bandit."
            )

    if suspects := [suspect for suspect, rows in estimates.items() if rows > MOST_STEPS / 2]:
        workers.each(partial(_rows_of, layout, suspects), tasks, count, "Surveying")


def _commonest(layout: Layout, task: Task) -> dict[tuple[int, str], int]:
    """The commonest ids of a task's first frame, as (key, name), with their likely rows in the whole task."""
    ids = next(ids_of(layout, task))
    scale = sum(piece.part.rows for piece in task) / len(ids)
    top = ids.value_counts(sort=True, name="rows").head(_SUSPECTS_A_TASK)
    found = zip(stable_keys(top["episode"]).tolist(), top["episode"].to_list(), top["rows"], strict=True)
    return {(key, shown(name)): round(rows * scale) for key, name, rows in found}


def _rows_of(layout: Layout, suspects: list[tuple[int, str]], task: Task) -> dict[str, int]:
    rows = Counter[str]()
    for keys in map(stable_keys, ids_of(layout, task)):
        rows.update({name: int((keys == key).sum()) for key, name in suspects})
    return dict(rows)
