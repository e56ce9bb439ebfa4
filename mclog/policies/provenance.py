"""Which episodes a policy was learned from, so that it is never scored on them unawares.

A policy file's `learned_from` column reads `mclog/1 holdout=0.3 seed=0 log=<hex> ids=<hex> by_id=<hex>`, or
for a log with no ids `by_order=<hex>`. The split below may change only with the version of that format.
"""

import re
from dataclasses import dataclass
from numbers import Integral
from typing import NamedTuple

import numpy as np

from mclog.compiled import Bools
from mclog.errors import MclogError, UsageError
from mclog.log.batch import Batch
from mclog.log.ids import mixed
from mclog.policies.fingerprint import Fingerprint
from mclog.wording import shown

VERSION = 1
_FORMAT = re.compile(
    r"mclog/1 holdout=([\d.e-]+) seed=(\d{1,19}) log=([0-9a-f]{16}) ids=([0-9a-f]{16}) "
    r"by_(id|order)=([0-9a-f]{128})"
)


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
        draws = mixed(batch.identities + mixed(np.array([self.seed], np.int64))).view(np.uint64)
        return draws >> np.uint64(11) < self.holdout * 2.0**53

    def learning(self, batch: Batch) -> Bools:
        return ~self.held_out(batch)


@dataclass(frozen=True)
class Provenance:
    split: Split
    log: int
    ids: int
    keyed_by: str
    signs: bytes

    def __str__(self) -> str:
        holdout, seed = self.split
        return (
            f"mclog/{VERSION} holdout={float(holdout)!r} seed={seed} log={self.log:016x} ids={self.ids:016x} "
            f"by_{self.keyed_by}={self.signs.hex()}"
        )

    def shares_episodes(self, fingerprint: Fingerprint) -> bool:
        return fingerprint.log == self.log or fingerprint.sketches[self.keyed_by].agrees(self.signs)

    def renumbered(self, fingerprint: Fingerprint) -> bool:
        """Whether shared episodes may have other ids, as positions do after any change."""
        return fingerprint.ids != self.ids and (fingerprint.log == self.log or self.keyed_by == "order")

    def unseen(self, fingerprint: Fingerprint, policy: str, log: str) -> Split | None:
        """The split whose held-out episodes may score the policy, or None if this is another log."""
        if not self.shares_episodes(fingerprint):
            return None
        way_out = "Score it on other episodes alone, or use --in-sample for a value that flatters it."
        if not self.split.holdout:
            raise MclogError(f"{policy} was learned from episodes of {log}, and none is held out. {way_out}")
        if self.renumbered(fingerprint):
            raise MclogError(
                f"{policy} was learned from episodes of {log} under other ids, or in other places where "
                f"they have none, so the held-out ones cannot be found. {way_out}"
            )
        return self.split


def read_provenance(text: str | None, policy: str) -> Provenance | None:
    """None for a policy that mclog did not learn."""
    if text is None or not text.strip().casefold().startswith("mclog/"):
        return None
    try:
        if (match := _FORMAT.fullmatch(text.strip().casefold())) and int(match[2]) < 1 << 63:
            split = Split(float(match[1]), int(match[2]))
            return Provenance(split, int(match[3], 16), int(match[4], 16), match[5], bytes.fromhex(match[6]))
    except ValueError:
        pass
    raise MclogError(
        f"{policy}: its learned_from column ({shown(text)}) is damaged or from a later release of mclog. "
        "Upgrade mclog, or learn the policy again."
    )
