"""What `improve` returns."""

from dataclasses import dataclass, field
from typing import Any

import polars as pl

from mclog.results.estimate import Estimate
from mclog.results.page import NOT_IN_JSON, Block, Grid, Result, figure, footing, plain
from mclog.results.values import Note
from mclog.wording import counted, shown

CHANGES_SHOWN = 6


@dataclass(frozen=True, repr=False, eq=False)
class Improvement(Result):
    """`holdout` scores `policy` on the episodes that it was not learned from, if there are any."""

    method: str
    episodes: int
    learning_episodes: int
    gamma: float
    epsilon: float
    iterations: int
    states: int
    kept_states: int  # those that keep the logging policy
    output: str | None
    learned_from: str
    holdout: Estimate | None
    notes: list[Note]
    columns: dict[str, str]
    log: str = field(metadata=NOT_IN_JSON)
    policy: pl.DataFrame = field(metadata=NOT_IN_JSON)
    changes: pl.DataFrame = field(metadata=NOT_IN_JSON)

    @property
    def passed(self) -> bool | None:
        """Whether the held-out score meets every requirement, if there are any."""
        return self.holdout.passed if self.holdout else None

    def to_dict(self) -> dict[str, Any]:
        changes = plain(self.changes.head(CHANGES_SHOWN).to_dicts())
        holdout = self.holdout and self.holdout.to_dict()
        return super().to_dict() | {"holdout": holdout, "passed": self.passed, "changes": changes}

    def blocks(self) -> list[Block]:
        heading = (
            f"{self.log}: learned by {self.method} from {self.learning_episodes:,} of "
            f"{counted(self.episodes, 'episode')}, γ = {self.gamma:g}"
        )
        blocks: list[Block] = [heading, "No episode was held out, so no value is claimed."]
        notes = self.notes
        if self.holdout is not None:
            heading += f"\nScored on the {counted(self.holdout.episodes, 'episode')} held out:"
            blocks = [heading, *self.holdout.answer("learned policy", "learned policy")]
            notes = notes + [note for note in self.holdout.notes if note.code != "held_out"]
        size = counted(self.states, "rule" if self.method == "rules" else "state")
        if self.kept_states:
            size += f", with the logging policy kept in {self.kept_states:,} for lack of evidence"
        written = f"Wrote {self.output}: {size}." if self.output else f"The policy has {size}."
        target = self.holdout.target if self.holdout else None
        if target and target.verdict == "inconclusive" and self.kept_states < self.states:
            written += (
                " To see if it is better, log more, or try it on some episodes and estimate from those."
            )
        return [*blocks, *self._changes(), f"{written}\n{footing(notes, self.columns)}"]

    def _changes(self) -> list[Block]:
        if self.changes.is_empty():
            return []
        keys, width = self.changes.columns[:-3], 200 if self.method == "rules" else 40
        rows = [
            [*(shown(label, width) for label in labels), figure(margin, sign="+"), f"{share:.0%}", f"{n:,}"]
            for *labels, margin, share, n in self.changes.head(CHANGES_SHOWN).rows()
        ]
        title = "Where the change matters most (the margin is a cautious estimate of the gain per visit):"
        return [title, Grid([*keys, "margin", "logged share", "visits"], rows, "<" * len(keys) + ">>>")]
