"""RLlib's JSON batches: each line holds parallel lists, cut off wherever the sampler's fragment ended."""

from typing import Any

from mclog.errors import MclogError
from mclog.io.files import File
from mclog.io.records import Columns, LineError, RecordTable, has_key, parse_json
from mclog.io.tables import Table
from mclog.wording import listed, shown

_NAMES = {
    "eps_id": "episode",
    "t": "step",
    "obs": "state",
    "actions": "action",
    "rewards": "reward",
    "action_prob": "behavior_prob",
    "action_logp": "behavior_logp",
    "terminateds": "terminated",
    "truncateds": "truncated",
}
_ONE_AGENT = "mclog evaluates one agent's decisions: write each agent's steps to a log of its own."


def recognises(files: list[File]) -> bool:
    return has_key(files[0], rb'"type"\s*:\s*"(Sample|MultiAgent)Batch"|"eps_id"\s*:\s*\[')


def tables(files: list[File]) -> list[Table]:
    return [_Batches(file) for file in files]


def refuse_unreadable(columns: list[str], name: str) -> None:
    """Raise if these are the columns of a table that only RLlib can read."""
    if columns == ["item"]:
        raise MclogError(
            f"{name} has one column, item, as when RLlib writes each episode as a serialised object. "
            "Record it again with config.offline_data(output_write_episodes=False), which writes columns."
        )


class _Batches(RecordTable):
    form = "RLlib's JSON batches"
    _policy: str | None = None
    _agent: object = None

    def decisions(self, text: bytes, index: int) -> Columns:
        batch = self._only_policy(parse_json(text))
        if not isinstance(batch, dict) or not isinstance(batch.get("rewards"), list):
            raise LineError("is not an RLlib batch: it has no list of rewards.")
        steps = len(batch["rewards"])
        # Compressed columns are text that holds a pickle. Loading one could run code, so they are left out.
        lists = {key: rows for key, value in batch.items() if (rows := _rows(value)) is not None}
        if "actions" not in lists:
            raise LineError("has no list of actions. If they are compressed, see output_compress_columns.")
        for key in (*_NAMES, "dones"):
            if key in lists and len(lists[key]) != steps:
                raise LineError(f"has {steps:,} rewards but {len(lists[key]):,} of {key}. Remove that line.")
        self._only_agent(lists.get("agent_index", []))
        lists.pop("infos", None)
        # Before Gymnasium, one flag stood for both kinds of end.
        if (dones := lists.pop("dones", None)) is not None and "terminateds" not in lists:
            lists["terminateds"] = dones
            lists.setdefault("truncateds", [False] * steps)
        named = {name: lists.pop(key) for key, name in _NAMES.items() if key in lists}
        return named | {key: rows for key, rows in lists.items() if len(rows) == steps and key not in named}

    def _only_policy(self, record: Any) -> Any:
        policies = record.get("policy_batches") if isinstance(record, dict) else None
        if not isinstance(policies, dict) or not policies:
            return record
        self._policy = self._policy or next(iter(policies))
        if list(policies) != [self._policy]:
            raise LineError(
                f"brings the policies to {listed(sorted({self._policy, *policies}))}. {_ONE_AGENT}"
            )
        return policies[self._policy]

    def _only_agent(self, agents: list[Any]) -> None:
        if agents and self._agent is None:
            self._agent = agents[0]
        if agents.count(self._agent) < len(agents):
            other = next(agent for agent in agents if agent != self._agent)
            raise LineError(f"has agent_index {shown(other)} after {shown(self._agent)}. {_ONE_AGENT}")


def _rows(value: Any) -> list[Any] | None:
    """A column as one value a step. A Dict space comes as a dict of columns."""
    if isinstance(value, dict):
        fields = [rows for rows in map(_rows, value.values()) if rows is not None]
        if len(fields) == len(value) and len({len(rows) for rows in fields}) == 1:
            return [dict(zip(value, row, strict=True)) for row in zip(*fields, strict=True)]
    return value if isinstance(value, list) else None
