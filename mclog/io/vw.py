"""Vowpal Wabbit's contextual-bandit logs, as JSON or as text. Each event is an episode of one step."""

import math
import re
from collections.abc import Iterator
from typing import Any

from mclog.io.files import File, named_format
from mclog.io.lines import read_lines
from mclog.io.records import HEAD_BYTES, Columns, LineError, RecordTable, has_key, parse_json
from mclog.io.tables import Table
from mclog.wording import shown

_KEEP_EVENTS = (
    "To keep only the events that took place, run: "
    """grep '"_label_cost"' LOG | grep -Ev '"_skipLearn": ?true' > events.json"""
)
# Events carry no usable number, so each file counts its own from a multiple of this.
_EVENTS_A_FILE = 10**12
_LABEL_KEY = rb'(?i:"(_label_(cost|probability|action|ca)|_outcomes)"\s*:|"_label"\s*:\s*\{)'
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_PDROP = re.compile(rf'"pdrop"\s*:\s*({_NUMBER})'.encode())
_TEXT_LABEL = r"[^\s:|]+:[-+.\deE]+:(0?\.\d+|[01]\.?0*|[.\d]+[eE]-\d+)(?=[\s|])"


def recognises(files: list[File]) -> bool:
    return has_key(files[0], _LABEL_KEY) or _is_text(files[0])


def tables(files: list[File]) -> list[Table]:
    is_weighted = _pdrop_varies(files)
    return [
        _JsonEvents(file, number, is_weighted) if _is_json(file) else _TextEvents(file, number)
        for number, file in enumerate(files)
    ]


def _head(file: File) -> str:
    return file.head(HEAD_BYTES).decode("utf-8-sig", "replace").lstrip()


def _is_json(file: File) -> bool:
    return _head(file)[:1] in "{["


def _is_text(file: File) -> bool:
    """It starts with no header, and some line has a label action:cost:probability before its features."""
    head = "" if named_format(file.name) else _head(file)
    starts = re.match(rf"(\S+ +)?\||(ccb |slates )?shared\b|[^|\n]*{_TEXT_LABEL}", head)
    return bool(starts and re.search(rf"^([^|\n]* )?{_TEXT_LABEL}[^|\n]*\|", head, re.M))


class _Events(RecordTable):
    """A subclass says in `event` what one record holds."""

    same_columns = False

    def __init__(self, file: File, number: int) -> None:
        self._first_episode = number * _EVENTS_A_FILE
        super().__init__(file)

    def event(self, text: bytes) -> dict[str, Any]:
        raise NotImplementedError

    @property
    def _with_features(self) -> bool:
        return not self.kinds or any(name.startswith("c.") for name in self.kinds)

    def decisions(self, text: bytes, index: int) -> Columns:
        row = {"episode": self._first_episode + index, "step": 0} | self.event(text)
        return {name: [value] for name, value in row.items() if value is not None}


def _outcome(action: object, cost: float, probability: float) -> dict[str, Any]:
    return {"action": action, "reward": 0.0 - cost, "behavior_prob": probability, "terminated": True}


class _TextEvents(_Events):
    """`cb` has a line for each event. `cb_adf` has one for each action, and an empty one between events."""

    form = "Vowpal Wabbit's text"

    def __init__(self, file: File, number: int) -> None:
        head = [_label_words(line) for line in _head(file).splitlines() if "|" in line]
        self._is_adf = any(not labels for labels, _ in head)
        self._has_states = not self._is_adf or any("shared" in others for _, others in head)
        # In cb, a line may list the actions that were open to it. One that does not had all of them.
        every, is_listed = set[int | str](), False
        for _, line in () if self._is_adf else read_lines(file):
            labels, others = _label_words(line.decode())
            every.update(_action(word.partition(":")[0]) for word in labels + others)
            is_listed |= bool(others)
        self._every_action = sorted(every, key=str) if is_listed else None
        super().__init__(file, number)

    def records(self) -> Iterator[tuple[int, bytes]]:
        first, lines = 0, list[bytes]()
        for number, line in read_lines(self.file):
            if lines and (not self._is_adf or number > first + len(lines)):
                yield first, b"\n".join(lines)
                lines = []
            first = first if lines else number
            lines.append(line)
        if lines:
            yield first, b"\n".join(lines)

    def event(self, text: bytes) -> dict[str, Any]:
        lines = text.decode().split("\n")
        if lines[0].split()[0] in ("ccb", "slates", "ca"):
            raise LineError("starts a CCB, slates or continuous event, and mclog reads one action of a list.")
        words = list(map(_label_words, lines))
        is_shared = self._is_adf and words[0][1] == ["shared"]
        context = lines[0].partition("|")[2] if is_shared or not self._is_adf else ""
        candidates = words[1:] if is_shared else words
        labels = [(place, label) for place, (own, _) in enumerate(candidates, 1) for label in own]
        if len(labels) != 1 or any("shared" in others for _, others in candidates):
            raise LineError(
                f"starts an event with {len(labels)} labels action:cost:probability, or a misplaced "
                "shared line. In cb, every line needs one label. In cb_adf, one line of each event has it, "
                "and an empty line ends the event."
            )
        place, label = labels[0]
        try:
            name, cost, probability = label.split(":")
            row = _outcome(place if self._is_adf else _action(name), float(cost), float(probability))
        except ValueError:
            raise LineError(f"has the label {shown(label)}, which is not action:cost:probability.") from None
        if self._is_adf:
            row["available"] = list(range(1, len(candidates) + 1))
        else:
            others = list(map(_action, words[0][1]))
            row["available"] = sorted({row["action"], *others}, key=str) if others else self._every_action
        if self._has_states:
            row["state"] = " ".join(context.split())
            row |= _text_features(context) if self._with_features else {}
        return row


def _label_words(line: str) -> tuple[list[str], list[str]]:
    """Of the words before a line's features: the labels, and the others. A tag is neither."""
    before = line.partition("|")[0]
    words = before.split()
    is_tag = words and (words[-1].startswith("'") or ("|" in line and not before[-1].isspace()))
    if is_tag and not re.fullmatch(rf"shared |{_TEXT_LABEL} ", words[-1] + " "):
        words.pop()
    return [word for word in words if ":" in word], [word for word in words if ":" not in word]


def _action(word: str) -> int | str:
    return int(word) if word.isdecimal() else word


def _text_features(context: str) -> dict[str, Any]:
    """`|User city=Oslo age:30` gives c.User.city and c.User.age."""
    features: dict[str, Any] = {}
    for section in context.split("|"):
        namespace, _, words = section.replace("\t", " ").partition(" ")
        for name, sign, value in re.findall(r"([^\s:=]+)([:=])(\S+)", words):
            path = ".".join(filter(None, ("c", namespace.partition(":")[0], name)))
            features[path] = float(value) if sign == ":" and re.fullmatch(_NUMBER, value) else value
    return features


def _pdrop_varies(files: list[File]) -> bool:
    """Dropping every event with one probability leaves a fair sample, which needs no weights."""
    lines = (line for file in files if _is_json(file) for _, line in read_lines(file))
    pdrops = (float(found[1]) if (found := _PDROP.search(line)) else 0.0 for line in lines)
    first = next(pdrops, 0.0)
    return any(not math.isclose(1 - pdrop, 1 - first, rel_tol=1e-5) for pdrop in pdrops)


class _JsonEvents(_Events):
    form = "Vowpal Wabbit's JSON"

    def __init__(self, file: File, number: int, is_weighted: bool) -> None:
        self._is_weighted = is_weighted
        super().__init__(file, number)

    def event(self, text: bytes) -> dict[str, Any]:
        event = _labelled_event(parse_json(text))
        action = event.get("_label_action", _number(event, "_labelindex", 0) + 1)
        if type(action) is not int or action < 1 or event.get("_labelindex", action - 1) != action - 1:
            raise LineError(
                f"has _label_Action {shown(action)} and _labelIndex {shown(event.get('_labelindex'))}. "
                "They must name one action, the first counting from 1 and the second from 0."
            )
        if not 0 <= (pdrop := _number(event, "pdrop", 0.0)) < 1:
            raise LineError(f"has pdrop {shown(pdrop)}, which must be in [0, 1). Remove that line.")
        row = _outcome(action, self._cost(event), _probability(event, action, pdrop))
        row["sample_weight"] = 1 / (1 - pdrop) if self._is_weighted else None
        # dsjson keeps the features under c, and the plain JSON format beside the label.
        own = {key: value for key, value in event.items() if key == "_multi" or not key.startswith("_")}
        context = event["c"] if isinstance(event.get("c"), dict) else own if "_multi" in event else {}
        candidates = context["_multi"] if isinstance(context.get("_multi"), list) else []
        ids = list(map(_candidate_id, candidates))
        row |= {"event_id": event.get("EventId"), "action_id": ids[action - 1] if ids[action - 1 :] else None}
        if self.kinds.get("action_id") == "label" != self.kinds.get("action"):  # --action action_id
            row["available"] = list(dict.fromkeys(ids))
            # An item that is a candidate twice is chosen from either place.
            places = [
                place for place, own in enumerate(ids, 1) if own == row["action_id"] and place != action
            ]
            row["behavior_prob"] += sum(_listed_probability(event, place) or 0.0 for place in places)
        else:
            row["available"] = list(range(1, len(ids) + 1)) or event.get("a")
        return row | (_json_features(context, "c") if self._with_features else {})

    def _cost(self, event: dict[str, Any]) -> float:
        """In apprentice mode, the label's cost only says whether the model copied the application."""
        cost = _number(event, "_label_cost")
        observed = _number(event, "_original_label_cost", cost)
        if "behavior_prob" in self.kinds and not math.isclose(cost, observed, rel_tol=1e-5):
            raise LineError(
                f"has _label_cost {shown(cost)} but _original_label_cost {shown(observed)}, as in apprentice "
                "mode. The logged action was then not the one carried out, so the log shows the value of the "
                "application's own choices and of no target. Use `mclog estimate` with no --target."
            )
        return observed


def _labelled_event(record: Any) -> dict[str, Any]:
    """The event with its label's keys in lower case, as Vowpal Wabbit takes any. Other lines are refused."""
    if not isinstance(record, dict):
        raise LineError(f"is not an event, and may be a checkpoint. {_KEEP_EVENTS}")
    if isinstance(record.get("_label"), dict):
        record |= {f"_label_{key}": value for key, value in record["_label"].items()}
    event = {key.lower() if key.startswith("_label") else key: value for key, value in record.items()}
    if "_outcomes" in event:
        raise LineError("has _outcomes: it fills several slots (CCB or slates), and mclog reads one action.")
    if "_label_ca" in event:
        raise LineError(
            "has a continuous action (_label_ca). Make a table of its action, cost and pdf_value, "
            "and use --bandit --cost cost --behavior-prob pdf_value --density."
        )
    if event.get("_skipLearn"):
        raise LineError(f"has _skipLearn: its action was chosen but never carried out. {_KEEP_EVENTS}")
    if "_label_cost" not in event:
        what = "a reward that was joined to no event" if "RewardValue" in event else "not a labelled event"
        raise LineError(f"has no _label_cost: it is {what}. {_KEEP_EVENTS}")
    if "_label_action" not in event and "_labelindex" not in event:
        raise LineError("has neither _label_Action nor _labelIndex. Remove that line.")
    return event


def _number(event: dict[str, Any], key: str, default: float | None = None) -> float:
    value: Any = event.get(key, default)
    if type(value) not in (int, float) or abs(value) > 1e308:
        raise LineError(f"has {key} {shown(value)}, which is not a number. Correct or remove that line.")
    return value


def _probability(event: dict[str, Any], action: int, pdrop: float) -> float:
    """b(action). Some joiners multiply `_label_probability` by 1 − pdrop, which the list `p` shows."""
    label = float(_number(event, "_label_probability"))
    if (ranked := _listed_probability(event, action)) is None:
        return label
    if pdrop and abs(label - ranked * (1 - pdrop)) <= min(abs(label - ranked), 1e-3 * label):
        return ranked
    if not math.isclose(label, ranked, rel_tol=1e-2, abs_tol=1e-6):
        raise LineError(
            f"has _label_probability {shown(label)}, but its lists a and p give action {action} the "
            f"probability {shown(ranked)}. Correct the one that is wrong."
        )
    return label


def _listed_probability(event: dict[str, Any], action: int) -> float | None:
    ranking, probs = event.get("a"), event.get("p")
    if not (isinstance(ranking, list) and isinstance(probs, list) and action in ranking[: len(probs)]):
        return None
    return float(_number({"p": probs[ranking.index(action)]}, "p"))


def _candidate_id(candidate: Any) -> object:
    """A candidate's own name. Its place in the list may mean another item in the next event."""
    try:
        return candidate["_tag"] if "_tag" in candidate else candidate["i"]["id"]
    except (LookupError, TypeError):
        return None


def _json_features(value: Any, path: str) -> dict[str, Any]:
    """The shared context's features under dotted names. A namespace may be a list of objects."""
    if isinstance(value, dict):
        inner = [(item, f"{path}.{key}") for key, item in value.items() if key != "_multi"]
    elif isinstance(value, list) and all(isinstance(item, dict) for item in value):
        inner = [(item, path) for item in value]
    else:
        return {path: value}
    return {name: leaf for item, below in inner for name, leaf in _json_features(item, below).items()}
