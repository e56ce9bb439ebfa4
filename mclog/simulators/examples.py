"""The built-in problems: blackjack, a loop and a sailboat."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

import polars as pl

from mclog.simulators.problem import FiniteProblem, from_transitions

CARDS = {card: (4 if card == 10 else 1) / 13 for card in range(1, 11)}
FIRST_DECISION = 12
DEALER_STICKS = 17

# The sum, and whether an ace in it counts as 11.
Hand = tuple[int, bool]


def _add(hand: Hand, card: int) -> Hand:
    total, usable = hand
    lowest = total - 10 * usable + card
    return (lowest + 10, True) if (usable or card == 1) and lowest <= 11 else (lowest, False)


@cache
def _draw_until(hand: Hand, enough: int) -> dict[Hand, float]:
    """The distribution of the first hand that sums to `enough` or more."""
    if hand[0] >= enough:
        return {hand: 1.0}
    hands: dict[Hand, float] = defaultdict(float)
    for card, chance in CARDS.items():
        for final, prob in _draw_until(_add(hand, card), enough).items():
            hands[final] += chance * prob
    return hands


def _blackjack_outcomes(hand: Hand, dealer_card: int) -> dict[tuple[str, Hand | None, float], float]:
    """The probability of each action's next hand, which is None when the game is over, and reward."""
    outcomes: dict[tuple[str, Hand | None, float], float] = defaultdict(float)
    for card, chance in CARDS.items():
        after = _add(hand, card)
        outcomes[("hit", after, 0.0) if after[0] <= 21 else ("hit", None, -1.0)] += chance
    for (dealer, _), chance in _draw_until(_add((0, False), dealer_card), DEALER_STICKS).items():
        reward = 1.0 if dealer > 21 or dealer < hand[0] else 0.0 if dealer == hand[0] else -1.0
        outcomes["stick", None, reward] += chance
    return outcomes


def blackjack() -> FiniteProblem:
    """With an infinite deck, as in Sutton and Barto's Example 5.1."""

    def state(hand: Hand, dealer_card: int) -> dict[str, int]:
        return {"player_sum": hand[0], "dealer_card": dealer_card, "usable_ace": hand[1]}

    dealt = _draw_until((0, False), FIRST_DECISION)
    rows = [
        {
            "state": state(hand, card),
            "action": action,
            "next_state": after and state(after, card),
            "prob": prob,
            "reward": reward,
            "start_prob": dealt.get(hand, 0.0) * CARDS[card],
        }
        for hand, card in product(product(range(FIRST_DECISION, 22), (False, True)), CARDS)
        for (action, after, reward), prob in _blackjack_outcomes(hand, card).items()
    ]
    return from_transitions("blackjack", pl.DataFrame(rows))


SIZE = 5
START = {"x": 2, "y": 0, "wind": "N", "tack": "port"}
MARK = (2, 4)
TIME_LIMIT = 20
TACKING_COST = 2.0
# Clockwise, an eighth of a turn apart, with the move east and north.
HEADINGS = {"W": (-1, 0), "NW": (-1, 1), "N": (0, 1), "NE": (1, 1), "E": (1, 0)}
# Where the wind comes from now, and where it may come from next.
SHIFTS = {
    "NW": {"NW": 0.7, "N": 0.3},
    "N": {"NW": 0.2, "N": 0.6, "NE": 0.2},
    "NE": {"N": 0.3, "NE": 0.7},
}


def _sailing_outcomes(x: int, y: int, wind: str, tack: str, heading: str) -> Iterator[dict[str, Any]]:
    state = {"x": x, "y": y, "wind": wind, "tack": tack}
    compass = list(HEADINGS)
    # Clockwise from the wind: 0 is the no-go zone, where the boat makes no way.
    angle = compass.index(heading) - compass.index(wind)
    new_tack = tack if angle == 0 else "port" if angle > 0 else "starboard"
    east, north = HEADINGS[heading]
    if angle != 0 and 0 <= x + east < SIZE and y + north < SIZE:
        x, y = x + east, y + north
    for new_wind, prob in SHIFTS[wind].items():
        yield {
            "state": state,
            "action": heading,
            "next_state": {"x": x, "y": y, "wind": new_wind, "tack": new_tack},
            "prob": prob,
            "reward": -1.0 - TACKING_COST * (new_tack != tack),
            "terminated": (x, y) == MARK,
            "start_prob": float(state == START),
        }


def sailboat() -> FiniteProblem:
    """A boat that beats to a mark upwind, on a small grid."""
    cells = [cell for cell in product(range(SIZE), repeat=2) if cell != MARK]
    rows = [
        row
        for (x, y), wind, tack, heading in product(cells, SHIFTS, ("port", "starboard"), HEADINGS)
        for row in _sailing_outcomes(x, y, wind, tack, heading)
    ]
    return replace(from_transitions("sailboat", pl.DataFrame(rows)), time_limit=TIME_LIMIT, placeable=False)


def loop() -> FiniteProblem:
    """Sutton and Barto's Example 5.5, where ordinary importance sampling has infinite variance."""
    rows = [(0, "back", 0, 0.9, 0.0), (0, "back", None, 0.1, 1.0), (0, "end", None, 1.0, 0.0)]
    names = ["state", "action", "next_state", "prob", "reward"]
    return from_transitions("loop", pl.DataFrame(rows, names, orient="row"))


BUILT_IN = {make.__name__: cache(make) for make in (blackjack, loop, sailboat)}
