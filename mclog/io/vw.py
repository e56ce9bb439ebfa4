"""Vowpal Wabbit's dsjson: each line is one contextual-bandit event, and so one episode of one step."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from mclog.io.files import File
from mclog.io.records import Columns, LineError, RecordReader
from mclog.io.staging import Reader
from mclog.wording import shown

_KEEP_EVENTS = (
    "To keep only the events that took place, run: "
    """grep '"_label_cost"' LOG | grep -Ev '"_skipLearn": ?true' > events.json"""
)
# Events carry no usable number, so each file counts its own from a multiple of this.
_EVENTS_A_FILE = 10**12


@dataclass
class _Sampling:
    """The `pdrop` of a log's first event, which all its files share."""

    pdrop: float | None = None


def readers(files: list[File]) -> list[Reader]:
    sampling = _Sampling()
    return [_Events(file, position * _EVENTS_A_FILE, sampling) for position, file in enumerate(files)]


class _Events(RecordReader):
    form = "Vowpal Wabbit's dsjson"
    same_columns = False

    def __init__(self, file: File, first_episode: int, sampling: _Sampling) -> None:
        self._first_episode, self._sampling = first_episode, sampling
        self._episode, self._with_context = first_episode, True
        super().__init__(file)

    def frames(self, columns: Sequence[str]) -> Iterator[pl.DataFrame]:
        self._episode = self._first_episode
        self._with_context = any(name.startswith("c.") for name in columns)
        return super().frames(columns)

    def decisions(self, record: Any) -> Columns:
        _refuse_other_lines(record)
        action = record.get("_label_Action", _number(record, "_labelIndex", 0) + 1)
        if type(action) is not int or action < 1 or record.get("_labelIndex", action - 1) != action - 1:
            raise LineError(
                f"has _label_Action {shown(action)} and _labelIndex {shown(record.get('_labelIndex'))}. "
                "They must name one action, the first counting from 1 and the second from 0."
            )
        row = {
            "episode": self._episode,
            "step": 0,
            "action": action,
            "reward": 0.0 - _number(record, "_label_cost"),
            "behavior_prob": _probability(record, action, self._pdrop(record)),
            "terminated": True,
        }
        context = record["c"] if isinstance(record.get("c"), dict) else {}
        optional = {"event_id": record.get("EventId"), "action_id": _action_id(context, action)}
        row |= {name: value for name, value in optional.items() if value is not None}
        if self._with_context:
            row |= _features(context, "c")
        self._episode += 1
        return {name: [value] for name, value in row.items()}

    def _pdrop(self, event: dict[str, Any]) -> float:
        """Dropping every event with one probability leaves a fair sample, and changes no estimate."""
        pdrop = _number(event, "pdrop", 0.0)
        if not 0 <= pdrop < 1:
            raise LineError(f"has pdrop {shown(pdrop)}, which must be in [0, 1). Remove that line.")
        if self._sampling.pdrop is None:
            self._sampling.pdrop = pdrop
        if not math.isclose(1 - pdrop, 1 - self._sampling.pdrop, rel_tol=1e-5):
            raise LineError(
                f"has pdrop {shown(pdrop)}, but the log's first event has {shown(self._sampling.pdrop)}. "
                "Each event stands for 1/(1 − pdrop) events, and mclog counts all episodes alike. "
                "Evaluate the events of each pdrop separately, or thin them all to the largest."
            )
        return pdrop


def _refuse_other_lines(record: Any) -> None:
    if not isinstance(record, dict):
        raise LineError(f"is not an event, and may be a checkpoint. {_KEEP_EVENTS}")
    if "_outcomes" in record:
        raise LineError("has _outcomes: it fills several slots (CCB or slates), and mclog reads one action.")
    if "_label_ca" in record:
        raise LineError(
            "has a continuous action (_label_ca). Make a table of its action, cost and pdf_value, "
            "and use --bandit --cost cost --behavior-prob pdf_value --density."
        )
    if record.get("_skipLearn"):
        raise LineError(f"has _skipLearn: its action was chosen but never carried out. {_KEEP_EVENTS}")
    if "_label_cost" not in record:
        what = "a reward that was joined to no event" if "RewardValue" in record else "not a labelled event"
        raise LineError(f"has no _label_cost: it is {what}. {_KEEP_EVENTS}")
    if "_label_Action" not in record and "_labelIndex" not in record:
        raise LineError("has neither _label_Action nor _labelIndex. Remove that line.")


def _number(event: dict[str, Any], key: str, default: float | None = None) -> float:
    value: Any = event.get(key, default)
    if type(value) not in (int, float) or abs(value) > 1e308:
        raise LineError(f"has {key} {shown(value)}, which is not a number. Correct or remove that line.")
    return value


def _probability(event: dict[str, Any], action: int, pdrop: float) -> float:
    """b(action). Some joiners multiply `_label_probability` by 1 − pdrop, which the list `p` shows."""
    label = float(_number(event, "_label_probability"))
    ranking, probs = event.get("a"), event.get("p")
    if not (isinstance(ranking, list) and isinstance(probs, list) and action in ranking[: len(probs)]):
        return label
    ranked = float(_number({"p": probs[ranking.index(action)]}, "p"))
    if pdrop and abs(label - ranked * (1 - pdrop)) <= min(abs(label - ranked), 1e-3 * label):
        return ranked
    if not math.isclose(label, ranked, rel_tol=1e-2, abs_tol=1e-6):
        raise LineError(
            f"has _label_probability {shown(label)}, but its lists a and p give action {action} the "
            f"probability {shown(ranked)}. Correct the one that is wrong."
        )
    return label


def _action_id(context: dict[str, Any], action: int) -> object:
    """The chosen candidate's own name. Its place in the list may mean another item in the next event."""
    try:
        chosen = context["_multi"][action - 1]
        return chosen["_tag"] if "_tag" in chosen else chosen["i"]["id"]
    except (LookupError, TypeError):
        return None


def _features(value: Any, path: str) -> dict[str, Any]:
    """The shared context's features under dotted names. A namespace may be a list of objects."""
    if isinstance(value, dict):
        inner = [(item, f"{path}.{key}") for key, item in value.items() if key != "_multi"]
    elif isinstance(value, list) and all(isinstance(item, dict) for item in value):
        inner = [(item, path) for item in value]
    else:
        return {path: value}
    return {name: leaf for item, below in inner for name, leaf in _features(item, below).items()}
