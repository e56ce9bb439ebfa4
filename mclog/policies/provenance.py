"""Which episodes a policy was learned from, so that it is never scored on them unawares.

A policy file's `learned_from` column reads `mclog/1 holdout=0.3 seed=0 log=<hex> ids=<hex> marks=<hex>`.
The hashes and the split below are part of that format: they may change only with its version.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from mclog.compiled import Bools, Ints, kernel
from mclog.errors import MclogError, UsageError
from mclog.log.batch import Batch
from mclog.log.codes import Codes
from mclog.log.ids import mixed, stable_keys
from mclog.wording import shown

VERSION = 1
_FORMAT = re.compile(
    r"mclog/1 holdout=([\d.e-]+) seed=(\d{1,19}) log=([0-9a-f]{16}) ids=([0-9a-f]{16}) "
    r"marks=((?:[0-9a-f]{16}){0,8})"
)
MARKS = 8
# A mark is a hash of an episode's id, and in these lowest bits a hash of its content.
_CONTENT = 0xFFFF
_WORD = 1 << 64
Singles = NDArray[np.float32]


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
def _episode_hashes(
    codes: Ints, actions: Ints, rewards: Singles, reward_bits: NDArray[np.int32], offsets: Ints
) -> tuple[Ints, Singles]:
    """For each episode, a hash of its actions and rewards, and its size Σ(1 + |R|)."""
    hashes, sizes = np.empty(len(offsets) - 1, np.int64), np.empty(len(offsets) - 1, np.float32)
    for episode in range(len(hashes)):
        bits, size = np.int64(1), np.float64(0)
        for t in range(offsets[episode], offsets[episode + 1]):
            bits = (bits + actions[codes[t]] + np.int64(reward_bits[t])) * np.int64(-0x61C8864680B583EB)
            bits ^= (bits >> 32) & 0xFFFFFFFF
            size += 1 + np.float64(abs(rewards[t]))
        hashes[episode], sizes[episode] = bits, size
    return hashes, sizes


class Fingerprint:
    """Sums of hashes of the finished episodes' actions and rewards: `log` without their ids, `ids` with them.

    A sum ignores the order of episodes, and rewards count as float32, so both survive a change of format.

    `marks` stand for the longest and most rewarded episodes, which another log is least likely to repeat by
    chance. `met` gathers the marks of the episodes whose ids are those of `sought` marks.
    """

    def __init__(self, sought: Iterable[int] = ()) -> None:
        self.log = self.ids = 0
        self.met: set[int] = set()
        self._sought = np.array([mark | _CONTENT for mark in sought], np.uint64)
        self._ranked: list[tuple[int, int]] = []
        self._actions = Codes()

    @property
    def marks(self) -> tuple[int, ...]:
        return tuple(mark for _, mark in self._ranked)

    def add(self, batch: Batch) -> None:
        codes = self._actions.encode(batch.frame["action"].to_frame())
        actions = mixed(stable_keys(self._actions.labels()["action"]))
        with np.errstate(over="ignore"):
            rewards = batch.reward.astype(np.float32) + np.float32(0)
            hashes, sizes = _episode_hashes(codes, actions, rewards, rewards.view(np.int32), batch.offsets)
        finished = ~batch.unfinished if batch.unfinished.any() else slice(None)
        hashes, keys = mixed(hashes[finished]), batch.keys[finished]
        self._plus(int(hashes.sum()), int(mixed(hashes + keys).sum()))
        self._mark(mixed(keys).view(np.uint64), hashes, sizes[finished])

    def _mark(self, ids: NDArray[np.uint64], hashes: Ints, sizes: Singles) -> None:
        def marks(episodes: Ints) -> list[int]:
            return ((ids[episodes] | _CONTENT) ^ (hashes[episodes].view(np.uint64) & _CONTENT)).tolist()

        self.met.update(marks(np.flatnonzero(np.isin(ids | _CONTENT, self._sought))))
        ranks = sizes.view(np.uint32).astype(np.uint64) << 32 | ids >> 32
        best = np.flatnonzero(ranks >= (self._ranked[-1][0] if len(self._ranked) == MARKS else 0))
        best = best[np.argsort(ranks[best])[-MARKS:]]
        self._keep(zip(ranks[best].tolist(), marks(best), strict=True))

    def _keep(self, ranked: Iterable[tuple[int, int]]) -> None:
        self._ranked = sorted([*self._ranked, *ranked], reverse=True)[:MARKS]

    def merge(self, other: Self) -> None:
        self._plus(other.log, other.ids)
        self._keep(other._ranked)
        self.met |= other.met

    def _plus(self, log: int, ids: int) -> None:
        self.log, self.ids = (self.log + log) % _WORD, (self.ids + ids) % _WORD


@dataclass(frozen=True)
class Provenance:
    split: Split
    log: int
    ids: int
    marks: tuple[int, ...]

    def __str__(self) -> str:
        holdout, seed = self.split
        return (
            f"mclog/{VERSION} holdout={float(holdout)!r} seed={seed} log={self.log:016x} ids={self.ids:016x} "
            f"marks={''.join(f'{mark:016x}' for mark in self.marks)}"
        )

    def shares_episodes(self, fingerprint: Fingerprint) -> bool:
        """Whether a log is the same one, or has some marked episodes and no others under their ids."""
        ids = {mark | _CONTENT for mark in self.marks}
        met = {mark for mark in fingerprint.met if mark | _CONTENT in ids}
        return fingerprint.log == self.log or (bool(met) and met <= set(self.marks))

    def renumbered(self, fingerprint: Fingerprint) -> bool:
        return fingerprint.log == self.log and fingerprint.ids != self.ids

    def unseen(self, fingerprint: Fingerprint, policy: str, log: str) -> Split | None:
        """The split whose held-out episodes may score the policy, or None if this is another log."""
        if not self.shares_episodes(fingerprint):
            return None
        way_out = "Score it on another log, or use --in-sample for a value that flatters it."
        if not self.split.holdout:
            raise MclogError(f"{policy} was learned from episodes of {log}, and none is held out. {way_out}")
        if self.renumbered(fingerprint):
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
            log, ids, *marks = (int(word, 16) for word in re.findall(".{16}", "".join(match.groups()[2:])))
            return Provenance(Split(float(match[1]), int(match[2])), log, ids, tuple(marks))
    except ValueError:
        pass
    raise MclogError(
        f"{policy}: its learned_from column ({shown(text)}) is damaged or from a later release of mclog. "
        "Upgrade mclog, or learn the policy again."
    )
