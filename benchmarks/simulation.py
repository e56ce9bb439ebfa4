"""Time mclog's blackjack against Python loops: the work alone, and the whole process, by clock and CPU.

python benchmarks/simulation.py [--episodes 10000000] [--rival-episodes 300000]

A rival's time grows with its episodes, so its loop is timed on --rival-episodes of them, and scaled up.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

COLUMNS = ["episode", "step", "player_sum", "dealer_card", "usable_ace", "action", "reward", "behavior_prob"]
COLUMNS += ["terminated", "truncated"]


def gymnasium_loop(episodes: int) -> Iterator[list[tuple]]:
    """Random play, an episode's rows at a time."""
    import gymnasium

    env = gymnasium.make("Blackjack-v1")
    env.reset(seed=1)
    for episode in range(episodes):
        (state, _), rows, terminated = env.reset(), [], False
        while not terminated:
            action = int(random.random() < 0.5)
            after, reward, terminated, truncated, _ = env.step(action)
            rows.append((episode, len(rows), *state, action, reward, 0.5, terminated, truncated))
            state = after
        yield rows


def hit(total: int, usable: bool) -> tuple[int, bool]:
    card = min(random.randint(1, 13), 10)
    lowest = total - 10 * usable + card
    return (lowest + 10, True) if (usable or card == 1) and lowest <= 11 else (lowest, False)


def stick(total: int, dealer_card: int) -> float:
    dealer, usable = (11, True) if dealer_card == 1 else (dealer_card, False)
    while dealer < 17:
        dealer, usable = hit(dealer, usable)
    return 1.0 if dealer > 21 or dealer < total else 0.0 if dealer == total else -1.0


def python_es(episodes: int) -> Iterator[list[tuple]]:
    """Monte Carlo ES with dicts and the random module. No pair comes twice in a game of blackjack."""
    states = [(total, card, ace) for total in range(12, 22) for card in range(1, 11) for ace in (False, True)]
    q, visits, policy = defaultdict(float), defaultdict(int), dict.fromkeys(states, "stick")
    for episode in range(episodes):
        state, action, rows, ended = random.choice(states), random.choice(("hit", "stick")), [], False
        pairs = []
        while not ended:
            total, card, usable = state
            if action == "stick":
                reward, ended = stick(total, card), True
            else:
                total, usable = hit(total, usable)
                reward, ended = (-1.0, True) if total > 21 else (0.0, False)
            pairs.append((state, action))
            rows.append((episode, len(rows), *state, action, reward, 1.0 if rows else 0.5, ended, False))
            if not ended:
                state = (total, card, usable)
                action = policy[state]
        for state, action in pairs:
            visits[state, action] += 1
            q[state, action] += (reward - q[state, action]) / visits[state, action]
            policy[state] = "hit" if q[state, "hit"] > q[state, "stick"] else "stick"
        yield rows


def write(episodes: Iterable[list[tuple]], path: str) -> None:
    from itertools import chain, islice

    import pyarrow as pa
    import pyarrow.parquet as pq

    rows, writer = chain.from_iterable(episodes), None
    while batch := list(islice(rows, 250_000)):
        table = pa.table(dict(zip(COLUMNS, zip(*batch, strict=True), strict=True)))
        writer = writer or pq.ParquetWriter(path, table.schema)
        writer.write_table(table)
    writer.close()


def run_rival(name: str, episodes: int, path: str) -> None:
    played = {"gymnasium_loop": gymnasium_loop, "python_es": python_es}[name](episodes)
    if path:
        write(played, path)
    else:
        for _ in played:
            pass


def seconds(work: Callable[[], object]) -> list[float]:
    """Elapsed time and CPU time, that of every thread and child process included. Medians of three runs."""
    runs = []
    for _ in range(3):
        clock, cpu = time.perf_counter(), sum(os.times()[:4])
        work()
        runs.append((time.perf_counter() - clock, sum(os.times()[:4]) - cpu))
    return [median(times) for times in zip(*runs, strict=True)]


def process(*arguments: object) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True, stdout=subprocess.DEVNULL)


def call(episodes: int, options: dict[str, object]) -> None:
    import mclog

    mclog.simulate("blackjack", episodes=episodes, seed=1, keep_log=False, **options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=10_000_000)
    parser.add_argument("--rival-episodes", type=int, default=300_000)
    parser.add_argument("--rival", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rival:
        return run_rival(options.rival[0], options.episodes, options.rival[1])

    fewer = min(options.rival_episodes, options.episodes)
    with tempfile.TemporaryDirectory() as folder:
        log, policy = Path(folder, "log.parquet"), Path(folder, "policy.csv")
        learn = {"learn": "exploring-starts", "policy_out": policy}
        call(200_000, learn | {"output": log})  # loads the libraries, and fills numba's cache
        print(f"{options.episodes:,} episodes; rivals timed on {fewer:,}; medians of three runs\n")
        print("| job | timed | mclog | rival | ratio | mclog CPU | rival CPU | ratio |")
        print("|---|---|" + "--:|" * 6)
        for job, ours, rival in (
            ("random play, written, against Gymnasium", {"output": log}, ["gymnasium_loop", log]),
            ("Monte Carlo ES, against plain Python", learn, ["python_es", ""]),
            ("the same, both written", learn | {"output": log}, ["python_es", log]),
        ):
            flags = [f"--{name.replace('_', '-')}={value}" for name, value in ours.items()]
            command = ["-m", "mclog", "simulate", "blackjack", "--seed=1", "-n", options.episodes, *flags]
            start_up, total = (
                seconds(partial(process, __file__, "--episodes", n, "--rival", *rival)) for n in (1, fewer)
            )
            work = [(t - s) * options.episodes / fewer for t, s in zip(total, start_up, strict=True)]
            whole = [s + w for s, w in zip(start_up, work, strict=True)]
            for timed, mine, theirs in (
                ("work alone", seconds(partial(call, options.episodes, ours)), work),
                ("whole process", seconds(partial(process, *command)), whole),
            ):
                cells = (f"{m:.2f} s | {t:.1f} s | {t / m:.1f}×" for m, t in zip(mine, theirs, strict=True))
                print(f"| {job} | {timed} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
