"""Which column plays which role."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from mclog.errors import MclogError, UsageError
from mclog.io.selection import folded
from mclog.options import Reading, option
from mclog.wording import listed

# The first name of each role is its default, which wins over the others.
NAMES = {
    "episode": ("episode", "episode_id", "eps_id", "mdp_id", "episode_index", "trajectory_id"),
    "step": ("step", "t", "timestep"),
    "time": ("", "timestamp", "sequence_number"),
    "state": ("state", "obs", "observation", "observations"),
    "action": ("action", "actions"),
    "reward": ("reward", "rewards"),
    "cost": ("",),
    "behavior_prob": (
        *("behavior_prob", "behaviour_prob", "action_prob", "action_probability"),
        *("propensity", "propensity_score", "pscore", "all_action_probabilities"),
    ),
    "behavior_logp": ("behavior_logp", "action_logp", "log_prob"),
    "target_prob": ("target_prob",),
    "target_logp": ("target_logp",),
    "terminated": ("terminated", "terminateds", "terminations", "done", "dones"),
    "truncated": ("truncated", "truncateds", "truncations"),
}
FLAGS = ("terminated", "truncated")
_SEVERAL = ("episode", "state")
# Naming one of a pair sets the other aside.
_RIVALS = (
    ("step", "time"),
    ("reward", "cost"),
    ("behavior_prob", "behavior_logp"),
    ("target_prob", "target_logp"),
)
_SEQUENTIAL = ("episode", "step", "time", *FLAGS)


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


@dataclass
class Roles:
    """The columns that each role has, and for a role with two candidates, the ones that must agree."""

    log: str
    present: Sequence[str]
    columns: dict[str, list[str]] = field(default_factory=dict)
    twins: dict[str, list[str]] = field(default_factory=dict)
    # Of a struct state, if --state names some of its fields.
    fields: list[str] = field(default_factory=list)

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
            raise MclogError(f"{self.log}: {fault} named {name} ({by}). Columns: {listed(self.present, 60)}.")
        return found[0]

    def require(self, *roles: str, way_out: str = "") -> None:
        """Refuse a log that has none of these roles."""
        if not any(role in self for role in roles):
            raise MclogError(
                f"{self.log}: no {roles[0]} column. Columns: {listed(self.present, 60)}. "
                f"Name it with {option(roles[0])} COL{way_out}."
            )


def find_roles(log: str, present: Sequence[str], reading: Reading) -> Roles:
    roles = Roles(log, present)
    for role in NAMES:
        if (given := reading.get(role)) is not None:
            names = _names(role, given, present)
            if role == "state" and not any(matching(name, present) for name in names):
                roles.fields = names
                continue
            roles.columns[role] = list(dict.fromkeys(roles.named(name, option(role)) for name in names))
    aside = _set_aside(roles, reading)
    # A state or an action may be given a column that also counts steps.
    taken = {column for role, columns in roles.columns.items() if role != "state" for column in columns}
    free = [column for column in present if column not in taken]
    for role, (default, *others) in NAMES.items():
        if role in roles or role in aside or (role == "time" and "step" in roles):
            continue
        found = (default and matching(default, free)) or [c for name in others for c in matching(name, free)]
        if found:
            roles.columns[role], roles.twins[role] = found[:1], found[1:]
    if roles.fields and "state" not in roles:
        roles.named(roles.fields[0], "--state")
    return roles


def _names(role: str, given: object, present: Sequence[str]) -> list[str]:
    if isinstance(given, str):
        return given.split(",") if role in _SEVERAL and not matching(given, present) else [given]
    if role in _SEVERAL and isinstance(given, Sequence) and given:
        return [str(name) for name in given]
    raise UsageError(f"{option(role)} takes a column's name, not {given!r}.")


def _set_aside(roles: Roles, reading: Reading) -> set[str]:
    aside: set[str] = set()
    for pair in _RIVALS:
        named = [role for role in pair if role in roles]
        if len(named) == 2 and pair[0] != "behavior_prob":
            raise UsageError(f"give {option(pair[0])} or {option(pair[1])}, not both.")
        aside.update(pair if named else ())
    for switch, unused in (("bandit", _SEQUENTIAL), ("estimate_behavior", _RIVALS[2])):
        if reading.get(switch):
            if clash := [role for role in unused if role in roles]:
                raise UsageError(f"{option(switch)} leaves no use for {option(clash[0])}.")
            aside.update(unused)
    return aside
