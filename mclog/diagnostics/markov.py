"""The test of the Markov property, from each step's residual in the solved model.

A step's residual is δ = r + γ v(s′) − q(s, a). To first order, the model's error is the sum of the residuals,
each times its pair's `influence`: the target's occupancy of the pair over the log's visits to it. If the
state is Markov, nothing that came before a step predicts its residual.

With sample weights, each residual is scaled by its episode's weight over its pair's `worth`.
"""

from typing import NamedTuple, Self

import numpy as np

from mclog.compiled import Bools, Floats, Ints, kernel
from mclog.log.episodes import Episodes
from mclog.mdp.tabular import PolicyInModel
from mclog.stats.units import UnitSums

# What may predict a residual, as a message names it.
SIGNS = (
    "the probability of the logged action",
    "the previous action",
    "the last few actions",
    "the earlier actions",
    "the step's number",
    "whether the step is the last",
    "the step before",
)
# The last has a test of its own.
_SIGNS = len(SIGNS) - 1
# In a pair with fewer visits, the residuals are mostly fitted away.
TESTED_VISITS = 5
# In standard errors. With seven statistics, a Markov log fails about once in 2,500.
MARKOV_LIMIT = 4.0
# No statistic can be much above the root of the effective number of steps, so fewer than this show nothing.
TESTABLE_STEPS = 3 * MARKOV_LIMIT**2
_CELLS = 1 << 16


class MarkovTest(NamedTuple):
    """The highest statistic, in standard errors, and its sign. A pass means nothing unless `testable`."""

    statistic: float
    sign: str
    testable: bool
    squares: Floats  # Σδ² of each pair

    @property
    def failed(self) -> bool:
        return self.statistic > MARKOV_LIMIT

    @property
    def reason(self) -> str:
        errors = f"{self.statistic:.1f} standard errors"
        return f"what follows a state and action depends on {self.sign} ({errors})"


class ResidualTerms(NamedTuple):
    """δ = r − `reward` + `onward` Σₖ share[s, k] later[s′, k] − `expected`, over an episode's stages k."""

    state: Ints
    reward: Floats
    onward: Floats
    expected: Floats
    influence: Floats
    advantage: Floats  # the error from each choice of action, where the policy is itself counted
    tested: Floats  # the weight of the pair's residuals in the test
    policy: Floats
    frequency: Floats
    worth: Floats
    share: Floats
    later: Floats
    start: Floats  # the error from each first state
    limit: int  # 0 for none
    episodes: float
    length: float  # of a typical episode


def residual_terms(policy: PolicyInModel) -> ResidualTerms:
    model, (occupancy, by_stage, steps) = policy.model, policy.occupancy
    later = policy.chain.values(policy.reward, [step + 1 for step in steps]).T.copy()
    share = np.zeros_like(later)
    share[:, 0] = 1
    np.divide(by_stage.T, occupancy[:, None], out=share, where=occupancy[:, None] > 0)
    ahead = (share[model.state] * (model.moves @ later)).sum(axis=1)
    onward = model.gamma * model.visits / np.where(model.followed > 0, model.followed, 1)
    q = model.reward + model.gamma * ahead
    advantage = q - model.by_state(policy.filled * q)[model.state]
    worth = model.worth * np.ones(len(q))
    # A pair that the target avoids still counts in the logging policy's value, and may show a flaw.
    tested = np.maximum(policy.influence, worth / model.episodes)
    return ResidualTerms(
        state=model.state,
        reward=model.reward,
        onward=onward,
        expected=onward * ahead,
        influence=policy.influence,
        advantage=np.where(policy.kept, policy.influence * advantage, 0.0),
        tested=np.where(model.visits >= TESTED_VISITS, tested, 0.0),
        policy=policy.filled,
        frequency=model.frequencies,
        worth=worth,
        share=share,
        later=later,
        start=(policy.tables[0] - policy.value) / model.episodes,
        limit=model.limit or 0,
        episodes=float(model.episodes),
        length=float(model.visits @ worth / model.episodes),
    )


@kernel
def _residuals(
    terms: ResidualTerms, pairs: Ints, reward: Floats, offsets: Ints, weights: Floats
) -> tuple[Floats, Floats]:
    """Each step's δ, and each episode's part of the value's error."""
    state, share, later = terms.state, terms.share, terms.later
    residuals, errors = np.empty(len(pairs)), np.empty(len(offsets) - 1)
    for episode in range(len(errors)):
        first, last = offsets[episode], offsets[episode + 1] - 1
        error = terms.start[state[pairs[first]]]
        for t in range(first, last + 1):
            pair = pairs[t]
            delta = reward[t] - terms.reward[pair]
            if t - first + 1 != terms.limit:
                ahead = 0.0
                for stage in range(share.shape[1] if t < last else 0):
                    ahead += share[state[pair], stage] * later[state[pairs[t + 1]], stage]
                delta += terms.onward[pair] * ahead - terms.expected[pair]
            error += (terms.influence[pair] * delta + terms.advantage[pair]) / terms.worth[pair]
            residuals[t] = delta * weights[episode] / terms.worth[pair]
        errors[episode] = error * weights[episode]
    return residuals, errors


@kernel
def _add_signs(
    sums: Floats,
    squares: Floats,
    terms: ResidualTerms,
    pairs: Ints,
    residuals: Floats,
    logged: Floats,
    offsets: Ints,
) -> Floats:
    """Gives each episode's sums of products. Signs are bounded, so that no step decides the test alone."""
    own = np.zeros((_SIGNS, len(offsets) - 1))
    for episode in range(len(offsets) - 1):
        previous, recent, earlier = 0.0, 0.0, 1.0
        for t in range(offsets[episode], offsets[episode + 1]):
            pair, step, b = pairs[t], t - offsets[episode], max(logged[t], 1e-100)
            unusual = (terms.frequency[pair] - b) / (terms.frequency[pair] + b)
            so_far, late = (earlier - 1) / (earlier + 1), (step - terms.length) / (step + terms.length)
            signs = unusual, previous, recent, so_far, late, 1.0 * (step + 1 == terms.limit)
            sums[pair, 0] += residuals[t] * residuals[t]
            sums[pair, -1] += 1
            for sign in range(_SIGNS):
                product = signs[sign] * residuals[t] * terms.tested[pair]
                own[sign, episode] += product
                squares[sign] += product * product
                sums[pair, 1 + sign] += signs[sign]
                sums[pair, 1 + _SIGNS + sign] += signs[sign] * signs[sign]
            ratio = terms.policy[pair] / b
            previous = (ratio - 1) / (ratio + 1)
            recent, earlier = 0.8 * recent + previous, min(earlier * ratio, 1e100)
    return own


class Residuals:
    """Mergeable sums of one target's residuals.

    Sample weights and units tie the steps of an episode or a unit together. Where the test must allow for
    that, it is `grouped`, and keeps sums by groups of units.
    """

    def __init__(self, terms: ResidualTerms, *, grouped: bool) -> None:
        # Where outcomes are certain, residuals are rounding, which may follow any pattern.
        self.rounding = 1e-9 * np.maximum(np.abs(terms.later).max(), np.abs(terms.reward).max())
        pairs = len(terms.state)
        self.histories = Histories(pairs, terms.limit, self.rounding)
        # By pair: Σδ², the sum of each sign and of its square, and the number of rows.
        self.sums = np.zeros((pairs, 2 + 2 * _SIGNS))
        # Of sign × δ × `tested`.
        self.products, self.squared_products = np.zeros(_SIGNS), np.zeros(_SIGNS)
        self.by_group = UnitSums(_SIGNS) if grouped else None
        self.low = self.high = 0.0

    def add(
        self, terms: ResidualTerms, episodes: Episodes, pairs: Ints, logged: Floats, weights: Floats
    ) -> Floats:
        """`logged` is b(Aₜ|Sₜ). Gives each episode's part of the error. The parts sum to 0."""
        offsets = episodes.offsets
        residuals, errors = _residuals(terms, pairs, episodes.reward, offsets, weights)
        products = _add_signs(self.sums, self.squared_products, terms, pairs, residuals, logged, offsets)
        self.products += products.sum(axis=1)
        if self.by_group:
            self.by_group.add(episodes.groups(self.by_group.groups), products)
        self.histories.add(pairs, residuals, offsets)
        self.low, self.high = min(self.low, residuals.min()), max(self.high, residuals.max())
        return errors

    def merge(self, other: Self) -> None:
        self.histories.merge(other.histories)
        self.sums += other.sums
        self.products += other.products
        self.squared_products += other.squared_products
        if self.by_group and other.by_group:
            self.by_group.merge(other.by_group)
        self.low, self.high = min(self.low, other.low), max(self.high, other.high)

    @np.errstate(all="ignore")
    def markov_test(self, terms: ResidualTerms, visits: Floats) -> MarkovTest:
        """For each sign, its covariance with the weighted residuals within pairs, in standard errors."""
        deltas, totals, squares, rows = np.split(self.sums, [1, 1 + _SIGNS, 1 + 2 * _SIGNS], axis=1)
        rows = np.maximum(rows, 1)  # these episodes may lack a pair that others in the log have
        variances = terms.tested**2 * (deltas / np.maximum(rows - 1, 1) + self.rounding**2)[:, 0]
        shuffled, expected = (
            variances @ np.maximum(squares - totals**2 / rows, 1e-9 * squares),
            variances @ squares,
        )
        # Where a few large residuals meet large signs, the sum has a Poisson tail and not a normal one.
        # Bennett's function of the excess in its squares converts the one to the other.
        excess = np.fmax(self.squared_products / expected - 1, 1e-4)
        shrinkage = 2 * ((1 + excess) * np.log1p(excess) - excess) / excess**2
        design_effect = np.ones(_SIGNS)
        if self.by_group:
            design_effect = np.fmax((self.by_group.sums[0] ** 2).sum(axis=0) / expected, 1)
        directed = np.abs(self.products) * np.sqrt(np.minimum(shrinkage, 1 / design_effect) / shuffled)
        undirected = self.histories.statistic(terms.tested > 0, design_effect.max())
        statistics = np.nan_to_num(np.append(directed, undirected))
        steps = (visits @ terms.influence) ** 2 / (visits @ terms.influence**2) / design_effect.max()
        sign = SIGNS[statistics.argmax()]
        return MarkovTest(float(statistics.max()), sign, bool(steps >= TESTABLE_STEPS), deltas[:, 0])


@kernel
def _add_by_history(
    cells: Floats, powers: Floats, pairs: Ints, residuals: Floats, offsets: Ints, limit: int, rounding: float
) -> None:
    mask = cells.shape[1] - 1
    for episode in range(len(offsets) - 1):
        history = np.int64(0)
        for t in range(offsets[episode], offsets[episode + 1]):
            # A step at the time limit has no successor, so its residual is of another kind.
            row = pairs[t] + (len(cells) // 2 if t - offsets[episode] + 1 == limit else 0)
            cell, square = history & mask, residuals[t] * residuals[t]
            cells[row, cell, 0] += 1
            cells[row, cell, 1] += residuals[t]
            powers[row, 0] += square
            powers[row, 1] += square * square
            history = 2 * pairs[t] + 1 + (residuals[t] > rounding)
            if history > mask:
                history = (history * np.int64(-0x61C8864680B583EB)) >> 40


class Histories:
    """A test that needs no target: does the previous step predict a step's residual?

    It is an analysis of variance within each pair, over groups of previous steps: the previous pair, and
    whether its own residual was positive. Those share a fixed number of cells, which costs power but no
    validity.
    """

    def __init__(self, pairs: int, limit: int, rounding: float) -> None:
        rows, self.limit, self.rounding = pairs * (2 if limit else 1), limit, rounding
        width = 1 << max(min(2 * pairs, _CELLS // pairs // 2).bit_length(), 2)
        self.cells, self.powers = np.zeros((rows, width, 2)), np.zeros((rows, 2))

    def add(self, pairs: Ints, residuals: Floats, offsets: Ints) -> None:
        _add_by_history(self.cells, self.powers, pairs, residuals, offsets, self.limit, self.rounding)

    def merge(self, other: Self) -> None:
        self.cells += other.cells
        self.powers += other.powers

    @np.errstate(all="ignore")
    def statistic(self, tested: Bools, design_effect: float) -> float:
        """The χ² of the cells' means, as a normal deviate by Wilson and Hilferty's cube root."""
        counts, sums = np.moveaxis(self.cells, 2, 0)
        squares, fourths = self.powers.T[:, :, None]
        visits = counts.sum(axis=1, keepdims=True)
        mean = sums.sum(axis=1, keepdims=True) / visits
        variance = (squares - visits * mean**2) / (visits - 1)
        # A cell's mean is near normal only if it is large beside the kurtosis: it expects even rare outcomes.
        used = (counts >= 3 * np.fmax(fourths / visits / variance**2, 1)) & (variance > self.rounding**2)
        used &= np.resize(tested, len(used))[:, None]
        if (freedom := (1 - counts / visits)[used].sum()) < 0.5:
            return 0.0
        # Visits within an episode are not quite exchangeable, which many cells would show: 2% is allowed.
        ratio = ((sums - counts * mean) ** 2 / (counts * variance))[used].sum() / (
            1.02 * design_effect * freedom
        )
        # A χ² has a variance of 2 a degree of freedom. The rest is for the kurtosis.
        spread = 2.6 / (9 * freedom)
        return float((np.cbrt(ratio) - 1 + spread) / np.sqrt(spread))
