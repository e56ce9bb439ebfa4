"""Which episodes a policy was learned from, so that it is never scored on them unawares.

A policy file's `learned_from` column reads `mclog/1 holdout=0.3 seed=0 log=<hex> ids=<hex> by_id=<hex>`, or
for a log with no ids `by_order=<hex>`. Where whole units are held out it reads `mclog/2`, its `ids` are the
units', and it ends in `by_unit=<hex>`. The splits and the hashes may change only with a new version.
"""

import re
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple, Self

import numpy as np

from mclog.compiled import Bools, Floats, Ints, kernel
from mclog.errors import MclogError, UsageError
from mclog.log.batch import Batch
from mclog.log.codes import Codes, Recoding
from mclog.log.episodes import Episodes
from mclog.log.ids import mixed, stable_keys
from mclog.wording import shown

_FORMAT = re.compile(
    r"mclog/(1|2) holdout=([\d.e-]+) seed=(\d{1,19}) log=([0-9a-f]{16}) ids=([0-9a-f]{16}) "
    r"by_(id|order)=([0-9a-f]{128})(?: by_unit=([0-9a-f]{128}))?"
)
BUCKETS = 512
# Unrelated logs agree by so many standard errors a few times in a million.
_AGREEMENT = 4.5
_WORD = 1 << 64


@kernel
def _episode_hashes(codes: Ints, actions: Ints, rewards: Ints, offsets: Ints) -> tuple[Ints, Ints]:
    """For each episode, a hash of its actions and rewards, and one of its actions alone."""
    hashes, choices = np.empty(len(offsets) - 1, np.int64), np.empty(len(offsets) - 1, np.int64)
    for episode in range(len(hashes)):
        bits = chosen = np.int64(1)
        for t in range(offsets[episode], offsets[episode + 1]):
            bits = (bits + actions[codes[t]] + rewards[t]) * np.int64(-0x61C8864680B583EB)
            bits ^= (bits >> 32) & 0xFFFFFFFF
            chosen = (chosen + actions[codes[t]]) * np.int64(-0x61C8864680B583EB)
        hashes[episode], choices[episode] = bits, chosen
    return hashes, choices


@kernel
def _surroundings(hashes: Ints) -> Ints:
    """For each episode, a hash of the 64 before it."""
    keys, key = np.empty(len(hashes), np.int64), np.int64(0)
    for episode in range(len(hashes)):
        keys[episode] = key
        key = key * 2 + hashes[episode]
    return keys


class Sketch:
    """A random projection of which key goes with which actions (a count sketch).

    A key picks a bucket and a sign, and adds to it a number that the actions decide, less the mean of those
    numbers. Two logs' sketches are correlated as far as they share episodes. Fresh draws under the same keys
    are not, however alike the policies.
    """

    def __init__(self) -> None:
        self.sums = np.zeros((2, 2 * BUCKETS), np.int64)

    def add(self, keys: Ints, choices: Ints) -> None:
        places = mixed(keys) & (2 * BUCKETS - 1)
        self.sums[0] += np.bincount(places, minlength=2 * BUCKETS)
        self.sums[1] += np.bincount(places, choices >> 48, 2 * BUCKETS).astype(np.int64)

    def _projection(self) -> Floats:
        counts, totals = self.sums[:, :BUCKETS] - self.sums[:, BUCKETS:]
        return totals - counts * (self.sums[1].sum() / max(self.sums[0].sum(), 1))

    def signs(self) -> bytes:
        return np.packbits(self._projection() > 0).tobytes()

    def agrees(self, signs: bytes) -> bool:
        """Whether another sketch's signs fit this one better than chance would."""
        own, others = self._projection(), np.unpackbits(np.frombuffer(signs, np.uint8)) * 2.0 - 1
        return bool(own @ others > _AGREEMENT * np.sqrt(own @ own))


class Fingerprint:
    """Sums of hashes of the finished episodes' actions and rewards: alone, with ids, and with units.

    A sum ignores the order of episodes, and rewards count as float32, so both survive a change of format.
    The sketches key an episode by its id or by the episodes before it, and by those together with its unit.
    """

    def __init__(self, keyed_by: frozenset[str]) -> None:
        self.log = self.ids = self.units = 0
        self.has_units = False
        self.sketches = {key: Sketch() for key in keyed_by}
        self.unit_sketches = {key: Sketch() for key in keyed_by}
        self._actions = Codes()

    def update(self, episodes: Episodes) -> None:
        self.add(episodes.batch)

    def add(self, batch: Batch) -> None:
        codes = self._actions.encode(batch.written_actions.to_frame())
        actions = mixed(stable_keys(self._actions.labels()["action"]))
        with np.errstate(over="ignore"):
            rewards = (batch.reward.astype(np.float32) + np.float32(0)).view(np.int32).astype(np.int64)
        finished = ~batch.unfinished if batch.unfinished.any() else slice(None)
        hashes, choices = (
            mixed(h[finished]) for h in _episode_hashes(codes, actions, rewards, batch.offsets)
        )
        ids, units = batch.identities[finished], None if batch.units is None else mixed(batch.units[finished])
        self.has_units = units is not None
        with_units = 0 if units is None else int(mixed(hashes + units).sum())
        self._plus(int(hashes.sum()), int(mixed(hashes + ids).sum()), with_units)
        for key, sketch in self.sketches.items():
            sketch.add(keys := ids if key == "id" else _surroundings(choices), choices)
            if units is not None:
                self.unit_sketches[key].add(keys + units, choices)

    def merge(self, other: Self, recoding: Recoding | None = None) -> None:
        self._plus(other.log, other.ids, other.units)
        self.has_units |= other.has_units
        for key in self.sketches:
            self.sketches[key].sums += other.sketches[key].sums
            self.unit_sketches[key].sums += other.unit_sketches[key].sums

    def _plus(self, log: int, ids: int, units: int) -> None:
        self.log, self.ids = (self.log + log) % _WORD, (self.ids + ids) % _WORD
        self.units = (self.units + units) % _WORD


class Holdout(NamedTuple):
    """Each episode is held out with probability `holdout`, as the seed and its id or unit decide."""

    holdout: float
    seed: int
    by_unit: bool = False

    @classmethod
    def checked(cls, holdout: float, seed: int) -> "Holdout":
        if not isinstance(seed, Integral) or not 0 <= seed < 1 << 63:
            raise UsageError(f"--seed must be a whole number from 0 to 2⁶³ − 1, not {seed!r}.")
        return cls(float(holdout), int(seed))

    def held_out(self, batch: Batch) -> Bools:
        keys = batch.units if self.by_unit and batch.units is not None else batch.identities
        draws = mixed(keys + mixed(np.array([self.seed], np.int64))).view(np.uint64)
        return draws >> np.uint64(11) < self.holdout * 2.0**53

    def learning(self, batch: Batch) -> Bools:
        return ~self.held_out(batch)


@dataclass(frozen=True)
class LearnedFrom:
    """What a policy file records of the log that taught it. The signs are those of a `Sketch`."""

    split: Holdout
    log: int
    ids: int
    keyed_by: str
    signs: bytes
    unit_signs: bytes = b""

    @classmethod
    def of(cls, split: Holdout, fingerprint: Fingerprint, keyed_by: str) -> Self:
        signs = fingerprint.sketches[keyed_by].signs()
        if not split.by_unit:
            return cls(split, fingerprint.log, fingerprint.ids, keyed_by, signs)
        unit_signs = fingerprint.unit_sketches[keyed_by].signs()
        return cls(split, fingerprint.log, fingerprint.units, keyed_by, signs, unit_signs)

    def __str__(self) -> str:
        holdout, seed, by_unit = self.split
        return (
            f"mclog/{2 if by_unit else 1} holdout={float(holdout)!r} seed={seed} log={self.log:016x} "
            f"ids={self.ids:016x} by_{self.keyed_by}={self.signs.hex()}"
        ) + (f" by_unit={self.unit_signs.hex()}" if by_unit else "")

    def shares_episodes(self, fingerprint: Fingerprint) -> bool:
        return fingerprint.log == self.log or fingerprint.sketches[self.keyed_by].agrees(self.signs)

    def renumbered(self, fingerprint: Fingerprint) -> bool:
        """Whether shared episodes may have other ids, as positions do after any change, or other units."""
        if self.split.by_unit:
            same = fingerprint.unit_sketches[self.keyed_by].agrees(self.unit_signs)
            return not (fingerprint.has_units and (same or fingerprint.units == self.ids))
        return fingerprint.ids != self.ids and (fingerprint.log == self.log or self.keyed_by == "order")

    def unseen(self, fingerprint: Fingerprint, policy: str, log: str) -> Holdout | None:
        """The split whose held-out episodes may score the policy, or None if this is another log."""
        if not self.shares_episodes(fingerprint):
            return None
        way_out = "Score it on other episodes alone, or use --in-sample for a value that flatters it."
        if not self.split.holdout:
            raise MclogError(f"{policy} was learned from episodes of {log}, and none is held out. {way_out}")
        if self.renumbered(fingerprint) and self.split.by_unit:
            raise MclogError(
                f"{policy} was learned from episodes of {log} with whole units held out, and those units "
                f"cannot be found. Name the same column with --unit. Failing that: {way_out}"
            )
        if self.renumbered(fingerprint):
            raise MclogError(
                f"{policy} was learned from episodes of {log} under other ids, or in other places where "
                f"they have none, so the held-out ones cannot be found. {way_out}"
            )
        return self.split


def read_learned_from(text: str | None, policy: str) -> LearnedFrom | None:
    """None for a policy that mclog did not learn."""
    if text is None or not text.strip().casefold().startswith("mclog/"):
        return None
    try:
        if match := _FORMAT.fullmatch(text.strip().casefold()):
            version, holdout, seed, log, ids, keyed_by, *signs = match.groups("")
            if int(seed) < 1 << 63 and (by_unit := version == "2") == bool(signs[1]):
                split = Holdout(float(holdout), int(seed), by_unit)
                return LearnedFrom(split, int(log, 16), int(ids, 16), keyed_by, *map(bytes.fromhex, signs))
    except ValueError:
        pass
    raise MclogError(
        f"{policy}: its learned_from column ({shown(text)}) is damaged or from a later release of mclog. "
        "Upgrade mclog, or learn the policy again."
    )
