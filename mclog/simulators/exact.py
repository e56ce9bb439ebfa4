"""Exact values and best policies of a finite problem, by dynamic programming."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order, connected_components
from scipy.sparse.linalg import bicgstab, spsolve

from mclog.compiled import Bools, Floats, Ints
from mclog.errors import MclogError
from mclog.simulators.problem import Choices, Problem

# Up to here a dense solve is the quickest.
DENSE_STATES = 1_500
# Policy iteration stands this in for γ = 1, so that it can compare policies that never end.
ALMOST_ONE = 1 - 1e-9
# A relative gain smaller than this is rounding.
NOISE = 1e-12
# The most backups spent on a time limit, where values have not settled by then.
LONGEST_HORIZON = 100_000


@dataclass(frozen=True)
class Values:
    """A policy with its v and q, which are NaN where they do not exist, and the value of an episode."""

    policy: Floats
    v: Floats
    q: Floats
    value: float


class Planner:
    """Bellman's equations for one problem and discount. Values have all of a time limit ahead."""

    def __init__(self, problem: Problem, gamma: float) -> None:
        self.problem, self.choices, self.gamma = problem, problem.choices, gamma
        self.size = len(problem.start)
        shape = (len(self.choices.pair_action), self.size + 1)
        # The last column is termination.
        self.moves = sparse.csr_array((problem.prob, problem.next_state, problem.first_outcome), shape)
        self.reward = np.add.reduceat(problem.prob * problem.reward, problem.first_outcome[:-1])

    def evaluate(self, policy: Floats) -> Values:
        """v = r + γ P v. It is NaN where the policy can reach a state it lacks, or a sum with no limit."""
        moves, reward = self._chain(policy)
        if self.problem.time_limit is None:
            later = self._for_ever(moves, reward)
        else:
            later = np.zeros(self.size)
            for step in range(self.problem.time_limit - 1):
                later, before = self._backup(moves, reward, later, self.gamma), later
                if self._settled(later, before, step):
                    break
        v = self._backup(moves, reward, later, self.gamma)
        return Values(policy, v, self._backup(self.moves, self.reward, later, self.gamma), self._at_start(v))

    def best(self, epsilon: float) -> tuple[Values, Ints, float]:
        """The best ε-soft policy, the pair it prefers in each state, and the most that any can earn.

        With a time limit the last may need a policy that watches the clock, which no table does. The table
        is then the best of those for no limit, for a random limit of that mean, and for the first step.
        """
        gamma, limit = min(self.gamma, ALMOST_ONE), self.problem.time_limit
        candidates = [self._policy_iteration(epsilon, gamma)]
        if limit is not None:
            first, bound = self._backward_induction(epsilon, limit)
            candidates += [self._policy_iteration(epsilon, gamma * (1 - 1 / limit)), first]
        values = [self.evaluate(self._soft(pairs, epsilon)) for pairs in candidates]
        chosen = int(np.argmax([each.value for each in values]))
        return values[chosen], candidates[chosen], values[chosen].value if limit is None else bound

    def obstacle(self, policy: Floats) -> int | None:
        """The nearest state to the start that leaves the policy's value undefined."""
        moves, reward = self._chain(policy)
        reached = _reached(moves[:, :-1], self.problem.start > 0)
        bad = np.isnan(reward)
        if not bad[reached].any():
            bad = _recurrent(moves) & (reward != 0)
        return int(reached[np.argmax(bad[reached])]) if bad[reached].any() else None

    def _chain(self, policy: Floats) -> tuple[sparse.csr_array, Floats]:
        """The policy's transition matrix, and its expected rewards, which are NaN in states that it lacks."""
        taken = np.flatnonzero(policy > 0)
        shape = (self.size, len(policy))
        acting = sparse.csr_array((policy[taken], (self.choices.pair_state[taken], taken)), shape)
        return acting @ self.moves, np.add.reduceat(policy * self.reward, self.choices.first_pair[:-1])

    def _for_ever(self, moves: sparse.csr_array, reward: Floats) -> Floats:
        if self.gamma == 0:
            return reward
        # Undiscounted, states revisited for ever are worth 0 if they pay nothing, and otherwise no number.
        endless = _recurrent(moves) if self.gamma == 1 else np.zeros(self.size, bool)
        undefined = _reached(moves[:, :-1].T, np.isnan(reward) | (endless & (reward != 0)))
        v = np.zeros(self.size)
        v[undefined] = np.nan
        rest = np.flatnonzero(~endless & ~np.isnan(v))
        v[rest] = _fixed_point(self.gamma * moves[rest][:, rest], reward[rest])
        return v

    def _policy_iteration(self, epsilon: float, gamma: float) -> Ints:
        def action_values(policy: Floats) -> Floats:
            moves, reward = self._chain(policy)
            v = np.nan_to_num(_fixed_point(gamma * moves[:, :-1], reward))
            return self._backup(self.moves, self.reward, v, gamma)

        pairs = greedy(self.choices, action_values(self.choices.uniform))
        seen = set()
        # Rounding can lead back to an earlier policy, as good as the last.
        while (key := hash(pairs.tobytes())) not in seen:
            seen.add(key)
            q = action_values(self._soft(pairs, epsilon))
            rivals = greedy(self.choices, q)
            pairs = np.where(q[rivals] > q[pairs] + NOISE * np.abs(q[pairs]), rivals, pairs)
        return pairs

    def _backward_induction(self, epsilon: float, limit: int) -> tuple[Ints, float]:
        """The first step's choices, and the value, of the best ε-soft policy that knows the time left."""
        firsts = self.choices.first_pair[:-1]
        v = np.zeros(self.size)
        for step in range(limit):
            q = self._backup(self.moves, self.reward, v, self.gamma)
            mean = np.add.reduceat(q * self.choices.uniform, firsts)
            v, before = (1 - epsilon) * np.maximum.reduceat(q, firsts) + epsilon * mean, v
            if self._settled(v, before, step):
                break
        return greedy(self.choices, q), self._at_start(v)

    def _settled(self, v: Floats, before: Floats, step: int) -> bool:
        if step >= LONGEST_HORIZON:
            raise MclogError(
                f"{self.problem.name}: values are still changing after {LONGEST_HORIZON:,} steps. "
                "Give a smaller --max-steps, or none and a --gamma below 1."
            )
        return step % 64 == 63 and np.array_equal(v, before, equal_nan=True)

    def _soft(self, pairs: Ints, epsilon: float) -> Floats:
        policy = np.zeros(len(self.reward))
        policy[pairs] = 1.0
        return self.choices.softened(policy, epsilon)

    def _at_start(self, v: Floats) -> float:
        starts = self.problem.start > 0
        return float(self.problem.start[starts] @ v[starts])

    @staticmethod
    def _backup(moves: sparse.csr_array, reward: Floats, v: Floats, gamma: float) -> Floats:
        return reward + gamma * (moves @ np.append(v, 0.0)) if gamma else reward


def greedy(choices: Choices, q: Floats, tie: float = 0.0) -> Ints:
    """Each state's first pair within `tie` of its best; the number of pairs where all its q are NaN."""
    firsts = choices.first_pair[:-1]
    good = q >= np.fmax.reduceat(q, firsts)[choices.pair_state] - tie
    return np.minimum.reduceat(np.where(good, np.arange(len(q)), len(q)), firsts)


def _fixed_point(matrix: sparse.csr_array, constant: Floats) -> Floats:
    """The x for which x = constant + matrix x."""
    system = sparse.eye_array(len(constant)) - matrix
    if len(constant) <= DENSE_STATES:
        try:
            return np.linalg.solve(system.toarray(), constant)
        except np.linalg.LinAlgError:  # a chance of ending was lost in rounding
            return np.full(len(constant), np.nan)
    # Iteration is quick where states mix quickly, which is just where factors fill in.
    with np.errstate(all="ignore"):
        x, _ = bicgstab(
            system, constant, x0=np.cos(np.arange(len(constant))) * constant.std(), rtol=1e-14, maxiter=300
        )
        close = np.abs(system @ x - constant).max() <= NOISE * np.abs(constant).max()
    return x if close else spsolve(system.tocsc(), constant)


def _reached(edges: sparse.sparray, sources: Bools) -> Ints:
    """The sources and every state that edges lead to from them, nearest first."""
    size = len(sources)
    if not sources.any():
        return np.zeros(0, np.int64)
    graph = sparse.vstack([edges, sparse.csr_array(sources[None, :].astype(float))], format="csr")
    graph.resize(size + 1, size + 1)
    return breadth_first_order(graph, size, return_predecessors=False)[1:]


def _recurrent(moves: sparse.csr_array) -> Bools:
    """States that, once reached, are revisited for ever: those of a class that no move leaves."""
    _, classes = connected_components(moves[:, :-1], connection="strong")
    source, destination = moves.nonzero()
    leaves = classes[source] != np.append(classes, -1)[destination]
    return ~np.isin(classes, classes[source[leaves]])
