"""What tells a log from others after it is reordered, converted, cut or added to.

Policy files record these hashes, so they may change only with the version of that format.
"""

from typing import Self

import numpy as np

from mclog.compiled import Floats, Ints, kernel
from mclog.log.batch import Batch
from mclog.log.codes import Codes
from mclog.log.ids import mixed, stable_keys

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
    """Sums of hashes of the finished episodes' actions and rewards: `log` without their ids, `ids` with them.

    A sum ignores the order of episodes, and rewards count as float32, so both survive a change of format.
    The sketches key an episode by its id, and by the episodes before it.
    """

    def __init__(self, keyed_by: frozenset[str]) -> None:
        self.log = self.ids = 0
        self.sketches = {key: Sketch() for key in keyed_by}
        self._actions = Codes()

    def add(self, batch: Batch) -> None:
        codes = self._actions.encode(batch.written_actions.to_frame())
        actions = mixed(stable_keys(self._actions.labels()["action"]))
        with np.errstate(over="ignore"):
            rewards = (batch.reward.astype(np.float32) + np.float32(0)).view(np.int32).astype(np.int64)
        finished = ~batch.unfinished if batch.unfinished.any() else slice(None)
        hashes, choices = (
            mixed(h[finished]) for h in _episode_hashes(codes, actions, rewards, batch.offsets)
        )
        keys = batch.identities[finished]
        self._plus(int(hashes.sum()), int(mixed(hashes + keys).sum()))
        for key, sketch in self.sketches.items():
            sketch.add(keys if key == "id" else _surroundings(choices), choices)

    def merge(self, other: Self) -> None:
        self._plus(other.log, other.ids)
        for key, sketch in self.sketches.items():
            sketch.sums += other.sketches[key].sums

    def _plus(self, log: int, ids: int) -> None:
        self.log, self.ids = (self.log + log) % _WORD, (self.ids + ids) % _WORD
