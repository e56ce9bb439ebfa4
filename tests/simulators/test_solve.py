from itertools import product

import numpy as np
import polars as pl
import pytest

import mclog

NAMES = ["state", "action", "next_state", "prob", "reward"]


def table(*rows):
    return pl.DataFrame(rows, NAMES, orient="row", strict=False)


def random_problem(seed, states=4, actions=2):
    """A table, and the same as dense arrays whose last next state is the end."""
    rng = np.random.default_rng(seed)
    prob = rng.dirichlet(np.full(states + 1, 0.7), (states, actions))
    reward = rng.normal(size=prob.shape)
    rows = [
        (s, a, n if n < states else None, prob[s, a, n], reward[s, a, n])
        for s, a, n in np.ndindex(prob.shape)
    ]
    return table(*rows), prob[:, :, :-1], (prob * reward).sum(2)


def swept(moves, reward, policy, gamma, steps):
    v = np.zeros(len(reward))
    for _ in range(steps):
        q = reward + gamma * moves @ v
        v = (policy * q).sum(1)
    return v, q


def as_dict(policy):
    return {state: dict(enumerate(row)) for state, row in enumerate(policy.tolist())}


@pytest.mark.parametrize(
    ("gamma", "max_steps"), [(1, None), (0.9, None), (0, None), (1, 1), (0.9, 3), (1, 10**12)]
)
def test_values_match_plain_sweeps(gamma, max_steps):
    frame, moves, reward = random_problem(1)
    policy = np.random.default_rng(2).dirichlet([1, 1], 4)
    shuffled = frame.sample(fraction=1, shuffle=True, seed=3)
    result = mclog.solve(shuffled, policy=as_dict(policy), gamma=gamma, max_steps=max_steps, start=2)
    v, q = swept(moves, reward, policy, gamma, min(max_steps or 2000, 2000))
    assert result.value == pytest.approx(v[2], abs=1e-12)
    assert result.states["value"].to_list() == pytest.approx(v, abs=1e-12)
    assert result.actions["value"].to_list() == pytest.approx(q.ravel(), abs=1e-12)
    assert result.states["greedy_action"].to_list() == q.argmax(1).tolist()


@pytest.mark.parametrize(("seed", "gamma", "epsilon"), [(1, 1, 0), (2, 0.8, 0), (3, 1, 0.3), (4, 0.95, 0.6)])
def test_best_policy_matches_trying_them_all(seed, gamma, epsilon):
    frame, moves, reward = random_problem(seed)
    policies = [(1 - epsilon) * np.eye(2)[list(choice)] + epsilon / 2 for choice in product((0, 1), repeat=4)]
    best = np.max([swept(moves, reward, policy, gamma, 500)[0] for policy in policies], axis=0)
    result = mclog.solve(frame, gamma=gamma, epsilon=epsilon)
    assert result.states["value"].to_list() == pytest.approx(best, abs=1e-9)


def test_a_time_limit_gives_a_table_its_own_value_and_bounds_the_rest():
    # Watching the clock: earn 1 twice, then leave with 2.5. A table stays for 3, or leaves at once.
    frame = table(("A", "stay", "A", 1.0, 1.0), ("A", "leave", None, 1.0, 2.5))
    result = mclog.solve(frame, max_steps=3)
    assert (result.value, result.upper_bound) == (3.0, 4.5)
    assert mclog.solve(frame, policy=result.policy, max_steps=3).value == 3.0
    assert "could earn 4.5" in result.text()


def test_endless_episodes_that_pay_nothing_have_a_value():
    frame = table(("A", "go", "B", 1.0, 5.0), ("B", "wait", "B", 1.0, 0.0), ("B", "quit", None, 1.0, -1.0))
    assert mclog.solve(frame, policy={"A": "go", "B": "wait"}).value == 5
    assert mclog.solve(frame).value == 5


def test_waiting_for_ever_does_not_tie_with_winning():
    frame = table(("A", "a_wait", "A", 1.0, 0.0), ("A", "win", None, 1.0, 1.0))
    assert mclog.solve(frame).policy["action"].to_list() == ["win"]


def test_a_costly_trap_is_avoided_and_has_no_value():
    frame = table(
        ("A", "fall", "pit", 1.0, 9.0), ("A", "walk", None, 1.0, 1.0), ("pit", "sit", "pit", 1.0, -1.0)
    )
    result = mclog.solve(frame)
    assert result.states["value"].to_list() == [1.0, None]
    with pytest.raises(mclog.MclogError, match=r"state pit.*never end.*--gamma"):
        mclog.solve(frame, policy="uniform")
    assert mclog.solve(frame, policy={"A": "fall", "pit": "sit"}, gamma=0.5).value == pytest.approx(8)


def test_unbounded_gain_is_refused():
    with pytest.raises(mclog.MclogError, match="best policy can reach state A"):
        mclog.solve(table(("A", "stay", "A", 1.0, 0.1), ("A", "leave", None, 1.0, 50.0)))


@pytest.mark.parametrize("max_steps", [None, 5])
def test_a_missing_state_matters_only_where_it_is_reached(max_steps):
    frame = table(("A", "on", "B", 1.0, 0.0), ("A", "off", None, 1.0, 1.0), ("B", "off", None, 1.0, 7.0))
    result = mclog.solve(frame, policy={"A": "off"}, max_steps=max_steps)
    assert result.states.rows() == [
        ("A", 1.0, "off", "only action tried"),
        ("B", None, "off", "only action tried"),
    ]
    with pytest.raises(mclog.MclogError, match=r"no row for state B.*--missing-states uniform"):
        mclog.solve(frame, policy={"A": "on"}, max_steps=max_steps)
    assert mclog.solve(frame, policy={"A": "on"}, max_steps=max_steps, missing_states="uniform").value == 7


@pytest.mark.parametrize("jumps", [False, True])
def test_many_states(jumps):
    size = 3000
    here = np.arange(size)
    after = np.random.default_rng(0).integers(size, size=(2, size)) if jumps else [here + 1, here + 1]
    frame = pl.concat(
        pl.DataFrame({"state": here, "next_state": each}).with_columns(action=0, prob=0.5, reward=1.0)
        for each in after
    ).with_columns(terminated=pl.col("next_state") == size)
    assert mclog.solve(frame, gamma=0.9 if jumps else 1).value == pytest.approx(
        10 if jumps else size, rel=1e-10
    )


def test_a_typed_file(tmp_path):
    path = tmp_path / "problem.csv"
    path.write_text(
        "State,Action,Next_State,Prob,Reward,Terminated,start_prob\n"
        "2,go,1,0.333,0,false,0.25\n2,go,end,0.333,3,true,\n2,go,end,0.333,6,true,\n1,go,end,1,3,true,0.75\n"
    )
    assert mclog.solve(path).value == pytest.approx(0.25 * 4 + 0.75 * 3)
    with pytest.raises(mclog.MclogError, match=r"problem\.csv"):
        mclog.solve(path, states_out=path)
    assert path.read_text().startswith("State")


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (table(("A", "go", None, 0.99, 0.0)), "state A, action go sum to 0.99"),
        (table(("A", "go", "b", 1.0, 0.0)), r"next_state must be a state.*row 1, value b"),
        (table((1, "go", 1.5, 1.0, 0.0)), r"next_state must be a state.*value 1.5"),
        (table(({"x": 1}, "go", {"x": 1.5}, 1.0, 0.0)), r"next_state must be a state.*value x=1.5"),
        (table(("A", "go", None, -1.0, 0.0)), r"prob must be in \[0, 1\]"),
        (table(("A", "go", None, float("nan"), 0.0)), r"prob must be in \[0, 1\]"),
        (table(("A", "go", None, 1.0, float("inf"))), "reward must be finite"),
        (table(("A", "go", None, 1.0, 0.0), (None, "go", None, 1.0, 0.0)), r"state must be filled in.*row 2"),
        (table(("A", "go", None, 1.0, 0.0)).drop("reward"), "needs reward, but its columns are state"),
        (table(("A", "go", None, 1.0, 0.0)).with_columns(start_prob=0.5), "start_prob values sum to 0.5"),
    ],
)
def test_bad_tables(frame, message):
    with pytest.raises(mclog.MclogError, match=message):
        mclog.solve(frame)


def test_an_action_that_a_state_lacks():
    with pytest.raises(mclog.MclogError, match=r"probability 0.5 to actions that do not exist.*back, end"):
        mclog.solve("loop", policy={0: {"back": 0.5, "left": 0.5}})


def test_labels_that_look_alike_are_one_state():
    problem = table(("café", "stay", None, 1.0, 1.0), ("cafe\u0301", "go", None, 1.0, 2.0))
    assert mclog.solve(problem).value == mclog.solve(problem, start="cafe\u0301").value == 2


def test_a_start_that_cannot_be_read_is_no_missing_value():
    states = [{"x": 1, "y": 1}, {"x": None, "y": 1}]
    problem = pl.DataFrame({"state": states, "action": "go", "next_state": None, "reward": [1, 2]})
    assert mclog.solve(problem, start="x=,y=1").value == 2
    with pytest.raises(mclog.MclogError, match="there is no state"):
        mclog.solve(problem, start="x=one,y=1")
