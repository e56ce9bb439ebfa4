"""Which episodes a policy was learned from, so that it is never scored on them unawares.

A policy file's `learned_from` column reads `mclog/1 holdout=0.3 seed=0 log=<hex> ids=<hex>`. The hashes
and the split below are part of that format: they may change only with its version.
"""

import re
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple, Self

import numpy as np

from mclog.compiled import Bools, Ints, kernel
from mclog.errors import MclogError, UsageError
from mclog.log.batch import Batch
from mclog.log.codes import Codes
from mclog.log.ids import mixed, stable_keys
from mclog.wording import shown

VERSION = 1
_FORMAT = re.compile(r"mclog/1 holdout=([\d.e-]+) seed=(\d{1,19}) log=([0-9a-f]{16}) ids=([0-9a-f]{16})")
_WORD = 1 << 64


class Split(NamedTuple):
    """Each episode is held out with probability `holdout`, as its id and the seed decide."""

    holdout: float
    seed: int

    @classmethod
    def checked(cls, holdout: float, seed: int) -> "Split":
        if not isinstance(seed, Integral) or not 0 <= seed < 1 << 63:
            raise UsageError(f"--seed must be a whole number from 0 to 2⁶³ − 1, not {seed!r}.")
        return cls(float(holdout), int(seed))

    def held_out(self, batch: Batch) -> Bools:
        draws = mixed(batch.keys + mixed(np.array([self.seed], np.int64))).view(np.uint64) >> np.uint64(11)
        return draws < self.holdout * 2.0**53

    def learning(self, batch: Batch) -> Bools:
        return ~self.held_out(batch)


@kernel
def _episode_hashes(codes: Ints, actions: Ints, rewards: Ints, offsets: Ints) -> Ints:
    hashes = np.empty(len(offsets) - 1, np.int64)
    for episode in range(len(hashes)):
        bits = np.int64(1)
        for t in range(offsets[episode], offsets[episode + 1]):
            bits = (bits + actions[codes[t]] + rewards[t]) * np.int64(-0x61C8864680B583EB)
            bits ^= (bits >> 32) & 0xFFFFFFFF
        hashes[episode] = bits
    return hashes


class Fingerprint:
    """Sums of hashes of the finished episodes' actions and rewards: `log` without their ids, `ids` with them.

    A sum ignores the order of episodes, and rewards count as float32, so both survive a change of format.
    """

    def __init__(self) -> None:
        self.log = self.ids = 0
        self._actions = Codes()

    def add(self, batch: Batch) -> None:
        codes = self._actions.encode(batch.frame["action"].to_frame())
        actions = mixed(stable_keys(self._actions.labels()["action"]))
        with np.errstate(over="ignore"):
            rewards = (batch.reward.astype(np.float32) + np.float32(0)).view(np.int32).astype(np.int64)
        finished = ~batch.unfinished
        hashes = mixed(_episode_hashes(codes, actions, rewards, batch.offsets))
        self._plus(int(hashes.sum(where=finished)), int(mixed(hashes + batch.keys).sum(where=finished)))

    def merge(self, other: Self) -> None:
        self._plus(other.log, other.ids)

    def _plus(self, log: int, ids: int) -> None:
        self.log, self.ids = (self.log + log) % _WORD, (self.ids + ids) % _WORD


@dataclass(frozen=True)
class Provenance:
    split: Split
    log: int
    ids: int

    def __str__(self) -> str:
        holdout, seed = self.split
        return (
            f"mclog/{VERSION} holdout={float(holdout)!r} seed={seed} log={self.log:016x} ids={self.ids:016x}"
        )

    def unseen(self, fingerprint: Fingerprint, policy: str, log: str) -> Split | None:
        """The split whose held-out episodes may score the policy, or None if this is another log."""
        if fingerprint.log != self.log:
            return None
        way_out = "Score it on another log, or use --in-sample for a value that flatters it."
        if not self.split.holdout:
            raise MclogError(f"{policy} was learned from every episode of {log}: none is held out. {way_out}")
        if fingerprint.ids != self.ids:
            raise MclogError(
                f"{policy} was learned from the episodes of {log} under other ids, or in another order where "
                f"they have none, so the held-out ones cannot be found. {way_out}"
            )
        return self.split


def read_provenance(text: str | None, policy: str) -> Provenance | None:
    """None for a policy that mclog did not learn."""
    if text is None or not text.strip().casefold().startswith("mclog/"):
        return None
    try:
        if (match := _FORMAT.fullmatch(text.strip().casefold())) and int(match[2]) < 1 << 63:
            return Provenance(Split(float(match[1]), int(match[2])), int(match[3], 16), int(match[4], 16))
    except ValueError:
        pass
    raise MclogError(
        f"{policy}: its learned_from column ({shown(text)}) is damaged or from a later release of mclog. "
        "Upgrade mclog, or learn the policy again."
    )
