"""A simulator fitted to logged steps: what follows an action, in a state that the log may not hold.

Regressions give the mean of the next state and of the reward, and the chance of an end. What they leave
unexplained is borrowed from a logged step nearby, with the same action:

    S′ = f(S, A) + S′ⱼ − f(Sⱼ, A),    R = r(S, A) + Rⱼ − r(Sⱼ, A).

So noise keeps its shape, and a wall or a jump that a regression smooths over is put back. Where states repeat
exactly, the regressions cancel and this is the counted model.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from mclog.compiled import Bools, Floats, Ints
from mclog.features.encoding import Encoder
from mclog.features.learners import Learner, groups_of_rows, weights_of_rows
from mclog.log.episodes import Episodes
from mclog.stats.steps import step_numbers

# The number of random Fourier features (Rahimi and Recht, 2007), and the ridge penalties that are tried.
# Lighter ones fit the log better, but throw a state that is slightly off the logged ones further off.
WAVES, PENALTIES = 300, 10.0 ** np.arange(1, 7)
# With equal sample weights, the nearest step lends half the time, the next a quarter, and so on to this many.
NEIGHBOURS, MOST_NEIGHBOURS = 6, 64
# Past so many dimensions a search tries every row, so it is given no more than so many.
TREE_DIMENSIONS, MOST_TRIED = 8, 10_000
# What became of a logged step. One at the time limit does not show whether its episode would have gone on.
GOES_ON, ENDS, AT_LIMIT = 0, 1, 2


def ridge(inputs: Floats, outputs: Floats, weights: Floats) -> Floats:
    """Coefficients for each column of `outputs`. Generalised cross-validation picks each one's penalty."""
    inputs, outputs = (each * np.sqrt(weights)[:, None] for each in (inputs, outputs))
    sizes, axes = np.linalg.eigh(inputs.T @ inputs)
    along, inverse = axes.T @ (inputs.T @ outputs), 1 / (sizes.clip(0) + PENALTIES[:, None])
    squares = (outputs**2).sum(axis=0) - (inverse * (2 - sizes * inverse)) @ along**2
    # Each degree of freedom counts 1.4 times, which stops a few rows from being fitted exactly.
    freedom = np.maximum(len(inputs) - 1.4 * inverse @ sizes, 1e-9)
    return axes @ (along * inverse[(squares / freedom[:, None] ** 2).argmin(axis=0)].T)


def pick(probs: Floats, chance: Floats) -> Ints:
    """For each row, a column drawn in proportion to `probs`, by a uniform number."""
    totals = probs.cumsum(axis=1)
    return (totals[:, :-1] <= chance[:, None] * totals[:, -1:]).sum(axis=1)


class Step(NamedTuple):
    """`rows` are logged rows like the next `states`, and have whatever the matrix does not hold."""

    states: Floats
    rows: Ints
    reward: Floats
    ended: Bools
    strayed: Bools  # the next state would lie beyond all logged ones, and is held at their edge


class FittedDynamics:
    """States are rows of `encoder.matrix`. `taken` numbers the logged actions. Episodes come shuffled."""

    def __init__(self, episodes: Episodes, taken: Ints, limit: int | None, learner: Learner) -> None:
        batch, random = episodes.batch, np.random.default_rng(learner.seed)
        self.encoder, self.taken, self.limit = Encoder(batch.features), taken, limit
        self.states, self.steps = self.encoder.matrix(batch.features), step_numbers(episodes.offsets)
        self.weights, groups = weights_of_rows(episodes), groups_of_rows(episodes)
        self.fate = np.full(batch.steps, GOES_ON)
        self.fate[batch.lasts] = np.where(
            batch.flagged("truncated") | (batch.lengths == limit), AT_LIMIT, ENDS
        )

        self._text = np.isin(np.arange(len(self.encoder.names)), list(self.encoder.categories))
        known = np.ma.masked_invalid(self.states)
        self._range = known.min(axis=0).data, known.max(axis=0).data
        self._usual, self._slack = known.mean(axis=0).filled(0), known.std(axis=0).filled(0) / 10
        self._whole = ~(self.states % 1 > 0).any(axis=0)
        self._fixed = _same(self.states[:-1], self.states[1:])[self.fate[:-1] == GOES_ON].all(axis=0)
        plain = self.encoder.plain(self.states)
        self._waves = random.normal(size=(plain.shape[1], WAVES)) / np.sqrt(max(plain.shape[1], 1))
        self._phases = random.uniform(0, 2 * np.pi, WAVES)
        self._places, self._pools = _untied(plain, random.random(len(plain))), dict[Any, Any]()

        self._moves = list(self._fitted_moves(self._basis(plain)))
        self._ahead = self._expected(self.states, plain, taken)
        inputs, ended = self._inputs(self.states, self._ahead, taken, self.steps), self.fate == ENDS
        # The same columns as those of `_inputs`, and then whether the step ends its episode.
        numbers = pl.from_numpy(np.column_stack([inputs[:, self.states.shape[1] :], ended]))
        names = pl.DataFrame({"state": batch.features.to_struct(), "more": numbers.to_struct()})
        seen, whole = self.fate != AT_LIMIT, np.column_stack([inputs, ended])
        self._reward = learner.fit(Encoder(names), whole, episodes.reward, self.weights, groups)
        self._surprise = episodes.reward - self._reward.predict(whole)
        shorter = names.with_columns(more=numbers[:, :-1].to_struct())
        self._ending = Learner(None, learner.seed, 2).fit(
            Encoder(shorter), inputs[seen], ended[seen].astype(int), self.weights[seen], groups[seen]
        )
        self._risk = self._ending.predict(inputs)[:, 1]

    def step(self, states: Floats, actions: Ints, step: int, chance: Floats) -> Step:
        """`chance` has three rows of uniform numbers, with a column for each state."""
        plain = self.encoder.plain(states)
        ahead, places = self._expected(states, plain, actions), _untied(plain, chance[0])
        inputs = self._inputs(states, ahead, actions, np.full(len(states), step))
        if step + 1 == self.limit and (self.fate == AT_LIMIT).any():
            lenders = self._near(places, actions, (AT_LIMIT,), chance[1])
        else:
            lenders = self._near(places, actions, (GOES_ON, ENDS), chance[1])
            # Draw the luck that would have given the lender its fate, and see what that gives at this risk.
            risk, fate = self._risk[lenders], self.fate[lenders]
            luck = np.where(fate == ENDS, chance[2] * risk, risk + chance[2] * (1 - risk))
            own = np.where(luck < self._ending.predict(inputs)[:, 1], ENDS, GOES_ON)
            for kind in np.unique(own[own != fate]):
                other = (own != fate) & (own == kind)
                lenders[other] = self._near(places[other], actions[other], (kind,), chance[1, other])
        fate = self.fate[lenders]
        reward = self._reward.predict(np.column_stack([inputs, fate == ENDS])) + self._surprise[lenders]
        rows = lenders + (fate == GOES_ON)
        before, after = self.states[lenders], self.states[rows]
        moved = ahead + after - self._ahead[lenders]
        moved = np.where(self._text, after, np.where(self._whole, moved.round(), moved))
        # What never changes is kept exactly, and so is text that the lender kept, or a number that it lacked.
        kept = self._fixed | (_same(before, after) & (self._text | np.isnan(before)))
        moved, (low, high) = np.where(kept, states, moved), self._range
        # An edge of the logged range that the lender met too is a wall, and no sign of straying.
        beyond = ((moved < low - self._slack) & (after > low)) | (
            (moved > high + self._slack) & (after < high)
        )
        strayed = beyond.any(axis=1) & (fate == GOES_ON)
        return Step(moved.clip(low, high), rows, reward, fate != GOES_ON, strayed)

    def _basis(self, plain: Floats) -> Floats:
        """The linear terms are scaled up, so that the penalty falls mainly on the waves."""
        waves = np.cos((plain @ self._waves + self._phases).astype(np.float32))
        return np.column_stack([np.ones(len(plain)), 3 * plain, waves])

    def _fitted_moves(self, basis: Floats) -> Iterator[Floats]:
        """For each action, coefficients of the state's change. They shrink toward those of all actions."""
        rows = np.flatnonzero(self.fate == GOES_ON)
        change = np.nan_to_num(self.states[rows + 1] - self.states[rows]) * ~self._text
        basis, weights = basis[rows], self.weights[rows]
        shared = ridge(basis, change, weights)
        rest = change - basis @ shared
        for action in range(self.taken.max() + 1):
            own = self.taken[rows] == action
            yield shared + ridge(basis[own], rest[own], weights[own])

    def _expected(self, states: Floats, plain: Floats, actions: Ints) -> Floats:
        """f(S, A)."""
        ahead, basis = np.where(np.isnan(states), self._usual, states), self._basis(plain)
        for action in np.unique(actions):
            ahead[actions == action] += basis[actions == action] @ self._moves[action]
        return ahead

    def _inputs(self, states: Floats, ahead: Floats, actions: Ints, steps: Ints) -> Floats:
        """What the reward and the end are predicted from."""
        indicators = actions[:, None] == np.arange(len(self._moves))
        return np.column_stack([states, ahead[:, ~self._text], indicators, steps])

    def _near(self, places: Floats, actions: Ints, fates: tuple[int, ...], chance: Floats) -> Ints:
        """For each place, a logged row nearby with one of these fates, and if any has it, the same action.

        Rows are offered in order of distance, and each is accepted in proportion to its sample weight.
        """
        lenders = np.empty(len(places), int)
        for action in np.unique(actions):
            if (action, fates) not in self._pools:
                self._pools[action, fates] = self._pool(action, fates)
            (rows, accepted, search), own = self._pools[action, fates], actions == action
            nearest = search.kneighbors(places[own], return_distance=False)
            offered = np.cumprod(1 - accepted[nearest], axis=1) / (1 - accepted[nearest])
            chosen = pick(offered * accepted[nearest], chance[own])
            lenders[own] = rows[nearest[np.arange(len(nearest)), chosen]]
        return lenders

    def _pool(self, action: int, fates: tuple[int, ...]) -> tuple[Ints, Floats, Any]:
        from sklearn.neighbors import NearestNeighbors

        fated = np.isin(self.fate, fates)
        rows = np.flatnonzero(same if (same := fated & (self.taken == action)).any() else fated)
        brute = self._places.shape[1] > TREE_DIMENSIONS
        rows = rows[:MOST_TRIED] if brute else rows
        relative = self.weights[rows] / self.weights[rows].max()
        count = min(round(NEIGHBOURS / relative.mean()), MOST_NEIGHBOURS, len(rows))
        search = NearestNeighbors(n_neighbors=count, algorithm="brute" if brute else "auto")
        return rows, relative / 2, search.fit(self._places[rows])


def _same(first: Floats, second: Floats) -> Bools:
    return (first == second) | (np.isnan(first) & np.isnan(second))


def _untied(plain: Floats, chance: Floats) -> Floats:
    """A little noise in a column of its own lets any of many equal states be the nearest."""
    return np.column_stack([plain, chance / 100])
