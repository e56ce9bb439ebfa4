"""The roles that a log's columns can play, and which column plays which."""

import math
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from mclog.errors import MclogError, UsageError
from mclog.io.selection import folded
from mclog.io.sheets import header_hint
from mclog.io.source import Kind
from mclog.options import Reading, check_number, option
from mclog.wording import listed

# How far float32 rounding can push a probability past 1.
ROUNDING = 1e-6
_SMALLEST, _LARGEST = math.ulp(0), sys.float_info.max


class Allowed(NamedTuple):
    """The values that a column of numbers may hold, ends included, and how a message says so."""

    low: float
    high: float
    words: str


FINITE = Allowed(-_LARGEST, _LARGEST, "finite")
POSITIVE = Allowed(_SMALLEST, _LARGEST, "finite and above 0")


class Role(NamedTuple):
    kind: Kind
    # The column names that are recognised. The role's own name wins over the others.
    names: str = ""
    # The field of `Needs` that has it read. With none, every analysis reads it.
    read_for: str | None = None
    allowed: Allowed | None = None
    allowed_as_density: Allowed | None = None
    several: bool = False  # it may take several columns
    per_episode: bool = False  # all rows of an episode hold one value
    optional: bool = False  # a column may bear its name by chance, so messages offer `none`
    fills: str | None = None  # the role that it is another way to give


# A column with two roles is read as the kind of the earlier one.
ROLES = {
    "reward": Role("number", "reward rewards next.reward", allowed=FINITE, several=True),
    "cost": Role("number", fills="reward"),
    "behavior_prob": Role(
        "number",
        "behavior_prob behaviour_prob action_prob action_probability propensity propensity_score pscore "
        "all_action_probabilities",
        "behavior",
        Allowed(_SMALLEST, 1 + ROUNDING, "in (0, 1]"),
        POSITIVE,
    ),
    "behavior_logp": Role(
        "number",
        "behavior_logp action_logp log_prob infos/action_log_probs",
        "behavior",
        Allowed(-_LARGEST, ROUNDING, "finite and at most 0"),
        FINITE,
    ),
    "treatment_prob": Role("number", fills="behavior_prob"),
    "target_prob": Role(
        "number",
        "target_prob",
        "targets",
        Allowed(0, 1 + ROUNDING, "in [0, 1]"),
        Allowed(0, _LARGEST, "finite and at least 0"),
    ),
    "target_logp": Role(
        "number",
        "target_logp",
        "targets",
        Allowed(-math.inf, ROUNDING, "at most 0"),
        Allowed(-math.inf, _LARGEST, "below infinity"),
    ),
    "sample_weight": Role(
        "number", "sample_weight sampling_weight", allowed=POSITIVE, per_episode=True, optional=True
    ),
    "terminated": Role("flag", "terminated terminateds terminations terminals is_terminal next.terminated"),
    "truncated": Role("flag", "truncated truncateds truncations timeouts TimeLimit.truncated next.truncated"),
    "step": Role("time", "step t timestep"),
    "time": Role("time", "timestamp sequence_number"),
    "episode": Role("id", "episode episode_id eps_id mdp_id episode_index trajectory_id", several=True),
    "state": Role("label", "state obs observation observations observation.state", "states", several=True),
    "action": Role("label", "action actions"),
    "target_action": Role("label", "target_action", "target_action", optional=True),
    "available": Role("label", "available", "available", optional=True),
    "unit": Role(
        "id",
        "unit user user_id customer_id visitor_id account_id patient_id subject_id",
        per_episode=True,
        optional=True,
    ),
}
NAMES = {name: role.names.split() for name, role in ROLES.items()}
FLAGS = ("terminated", "truncated")
# Flags that mark an end of either kind. One takes whichever of the two roles has no column of its own.
EITHER_END = ("done", "dones", "next.done", "episode_terminals", "is_last")
# Naming one of a group sets the others aside.
_RIVALS = (
    ("step", "time"),
    ("reward", "cost"),
    ("behavior_prob", "behavior_logp", "treatment_prob"),
    ("target_prob", "target_logp", "target_action"),
)
_NO_USE_WITH = {"bandit": ("episode", "step", "time", *FLAGS), "estimate_behavior": _RIVALS[2]}
# Names of flags that mark where episodes end or start, with `_` between their words. Ids mostly settle that,
# so a log that has them is checked only against the plainest names.
_LIMIT = "timed?_?(outs?|up|limit)|max_(episode_)?steps"
_PLAINLY_ABOUT_ENDS = re.compile(
    rf"((is|not?|next|infos?|env|episode|hit)_)*(dones?|termin(al|at)[a-z]*|trunc[a-z]*|{_LIMIT})(_[a-z]+)?|"
    r"(is_)?(episode|game)_(end|over|start)[a-z]*|new_episode|is_last"
)
_ABOUT_ENDS = re.compile(
    rf"(.*_)?(dones?|termin(al|at)[a-z]*|trunc[a-z]*|{_LIMIT}|limit|episodes?|horizon|cut_?off|time_exceeded|"
    r"out_of_time|game_over)(_.*)?|(is_)?(end(ed)?|eoe|expired|finished|final|first|last|start|stop|reset|masks?|"
    r"absorbing)(_step)?"
)
_NOT_TRUE_AT_ENDS = re.compile(r"(.*_)?(no[nt]?|first|starts?|new|reset|masks?)(_.*)?")
_NEXT_STATE = re.compile(r"(next|new)(s|state|obs|observation)s?|(s|state|obs|observation)(p|2|prime|next|')")


def _joined(name: str) -> str:
    """`Episode ID`, `episodeId` and `episode_id` are one name, but `obs_` is not `obs`."""
    return re.sub(r"(?<=[^\W_])[ _-](?=[^\W_])", "", folded(name))


def matching(name: str, columns: Sequence[str]) -> list[str]:
    """The columns of this name, whatever their letter case and spacing. A closer match stands alone."""
    for spelled in (str, folded, _joined):
        wanted = spelled(name)
        if found := [column for column in columns if spelled(column) == wanted]:
            return found
    return []


def _matching_any(names: Sequence[str], columns: Sequence[str]) -> list[str]:
    return [column for name in names for column in matching(name, columns)]


def _words(name: str) -> str:
    """`info/TimeLimit.truncated` as `info_time_limit_truncated`."""
    return "_".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name[:100])).lower()


def speaks_of_ends(name: str, has_ids: bool) -> bool:
    """Whether a flag of this name, such as `game_over`, would say where episodes end or start."""
    return bool((_PLAINLY_ABOUT_ENDS if has_ids else _ABOUT_ENDS).fullmatch(_words(name)))


def true_at_ends(name: str) -> bool:
    """Whether such a flag would be true on last rows, as `episode_start` and `not_done` would not."""
    return not _NOT_TRUE_AT_ENDS.fullmatch(_words(name))


@dataclass
class Roles:
    """The columns that play each role in one log."""

    log: str
    present: Sequence[str]
    columns: dict[str, list[str]] = field(default_factory=dict)
    # Further columns that could each play a role, and so must agree with the one that does.
    twins: dict[str, list[str]] = field(default_factory=dict)
    # Of a struct state, if --state names some of its fields.
    fields: list[str] = field(default_factory=list)
    # The option through which a role was given, if not its own: {"reward": "cost"}.
    given_as: dict[str, str] = field(default_factory=dict)
    # Numbers that were given in place of a column, under the names that stand for them in `columns`.
    constants: dict[str, float] = field(default_factory=dict)
    # The end flag whose rows hold a last state and no decision, as RLDS's `is_last` does.
    closing_flag: str | None = None
    # Columns with no role whose names speak of ends. If one is a flag, it must fit the episodes.
    unused_flags: list[str] = field(default_factory=list)

    def __contains__(self, role: str) -> bool:
        return role in self.columns

    def __getitem__(self, role: str) -> str:
        return self.columns[role][0]

    def named(self, name: str, by: str) -> str:
        """The column that an option names."""
        if not isinstance(name, str):
            raise UsageError(f"{by} takes a column's name, not {name!r}.")
        found = matching(name, self.present)
        if len(found) != 1:
            fault = "several columns are" if found else "no column is"
            raise MclogError(f"{self.log}: {fault} named {name} ({by}). {self._listing()}")
        return found[0]

    def require(self, *roles: str, way_out: str = "") -> None:
        """Refuse a log that has none of these roles."""
        if not any(role in self for role in roles):
            advice = "" if header_hint(self.present) else f" Name it with {option(roles[0])} COL{way_out}."
            raise MclogError(f"{self.log}: no {roles[0]} column. {self._listing()}{advice}")

    def _listing(self) -> str:
        return f"Columns: {listed(self.present, 60)}.{header_hint(self.present)}"

    def how_to_ignore_flags(self) -> str:
        ends = " ".join(option(role, self.columns.get(role, ["none"])[0]) for role in FLAGS)
        return f"If it has no bearing on episodes, say so with {ends}."

    def require_episodes(self) -> None:
        """Refuse a log that nothing parts into episodes. `--bandit` is advised only where it may be right."""
        way_out = ", or use --bandit if each row is an episode"
        if flag := next((n for n in self.unused_flags if speaks_of_ends(n, True) and true_at_ends(n)), None):
            way_out = f" or, if {flag} is true on each episode's last row, use {option('terminated', flag)}"
        elif following := [name for name in self.present if _NEXT_STATE.fullmatch(_joined(name))]:
            way_out = (
                f". The rows seem to be transitions to a next state ({following[0]}), with no episodes. "
                "Returns need whole episodes: log each row's episode, or an end flag for --terminated"
            )
        self.require("episode", *FLAGS, way_out=way_out)


def find_roles(log: str, present: Sequence[str], reading: Reading) -> Roles:
    """Give each role the columns that `reading` names, or else those with a recognised name."""
    roles = Roles(log, present)
    given = {role: value for role in ROLES if (value := reading.get(role)) is not None}
    for role, value in given.items():
        _assign(roles, role, value, reading)
    settled = {*given.keys() - {"state"}, *_set_aside(list(roles.columns), reading)}
    for role in list(roles.columns):
        if filled := ROLES[role].fills:
            roles.columns[filled], roles.given_as[filled] = roles.columns.pop(role), role
    _recognise(roles, [role for role in ROLES if role not in settled and role not in roles])
    if roles.fields and "state" not in roles:
        roles.named(roles.fields[0], "--state")
    if not settled.issuperset(FLAGS):
        used = {column for columns in roles.columns.values() for column in columns}
        roles.unused_flags = [n for n in present if n not in used and speaks_of_ends(n, "episode" in roles)]
    can_score = "behavior_prob" in roles or "behavior_logp" in roles or reading.get("estimate_behavior")
    if "target_action" not in given and not can_score:
        roles.columns.pop("target_action", None)
        roles.twins.pop("target_action", None)
    return roles


def _assign(roles: Roles, role: str, given: object, reading: Reading) -> None:
    """Follow one option: the names of columns, a number in place of a probability, or `none`."""
    several = ROLES[role].several
    texts = list(given) if several and isinstance(given, list | tuple) and given else [given]
    names = []
    for text in map(str, texts):
        names += text.split(",") if several and not matching(text, roles.present) else [text]
    if not any(matching(name, roles.present) for name in names):
        if role == "state":
            roles.fields = names
            return
        if folded(names[0]) == "none":
            return
        if role in ("behavior_prob", "treatment_prob") and (number := _number(names[0])) is not None:
            if not 0 < number <= (math.inf if reading.get("density") else 1):
                check_number(role, number, 0, 1, strict=True)
            roles.columns[role], roles.constants[names[0]] = names, number
            return
    if not isinstance(given, str) and not (several and isinstance(given, list | tuple)):
        raise UsageError(f"{option(role)} takes a column's name, not {given!r}.")
    roles.columns[role] = list(dict.fromkeys(roles.named(name, option(role)) for name in names))


def _number(text: str) -> float | None:
    """0.25 or 1/4."""
    try:
        return float(Fraction(text) if "/" in text else text)
    except (ValueError, ArithmeticError):
        return None


def _set_aside(named: list[str], reading: Reading) -> set[str]:
    """The roles for which no column is looked for, because the options leave them no use."""
    aside: set[str] = set()
    for rivals in _RIVALS:
        chosen = [role for role in rivals if role in named]
        # A probability and its logarithm may both be named. They must then agree.
        if len(chosen) > 1 and chosen != ["behavior_prob", "behavior_logp"]:
            raise UsageError(f"give {option(chosen[0])} or {option(chosen[-1])}, not both.")
        aside.update(rivals if chosen else ())
    for switch, unused in _NO_USE_WITH.items():
        if reading.get(switch):
            if clash := [role for role in unused if role in named]:
                raise UsageError(f"{option(switch)} leaves no use for {option(clash[0])}.")
            aside.update(unused)
    return aside


def _recognise(roles: Roles, open_roles: list[str]) -> None:
    # A column of the state may play a role too, and one of several in an id may be the unit.
    shared = ("state", "episode") if len(roles.columns.get("episode", ())) > 1 else ("state",)
    taken = {column for role, columns in roles.columns.items() if role not in shared for column in columns}
    free = [column for column in roles.present if column not in taken]
    either_end = _matching_any(EITHER_END, free)
    for role in open_roles:
        if role == "time" and "step" in roles:
            continue
        found = (role in NAMES[role] and matching(role, free)) or _matching_any(NAMES[role], free)
        if ROLES[role].optional and role != "unit":
            found = [column for column in found if column not in roles.columns.get("state", ())]
        if role in FLAGS and not found and either_end:
            found = [either_end.pop(0)]
        if found:
            roles.columns[role], roles.twins[role] = found[:1], found[1:]
            if (
                role in FLAGS
                and matching("is_last", found)
                and _matching_any(["is_first", "is_terminal"], free)
            ):
                roles.closing_flag = role
