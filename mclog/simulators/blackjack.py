"""Blackjack with an infinite deck, as in Sutton and Barto's Example 5.1."""

from collections import defaultdict
from functools import cache
from itertools import product

import polars as pl

from mclog.simulators.problem import Problem
from mclog.simulators.transitions import from_transitions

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


def _outcomes(hand: Hand, dealer_card: int) -> dict[tuple[str, Hand | None, float], float]:
    """The probability of each action's next hand, which is None when the game is over, and reward."""
    outcomes: dict[tuple[str, Hand | None, float], float] = defaultdict(float)
    for card, chance in CARDS.items():
        after = _add(hand, card)
        outcomes[("hit", after, 0.0) if after[0] <= 21 else ("hit", None, -1.0)] += chance
    for (dealer, _), chance in _draw_until(_add((0, False), dealer_card), DEALER_STICKS).items():
        reward = 1.0 if dealer > 21 or dealer < hand[0] else 0.0 if dealer == hand[0] else -1.0
        outcomes["stick", None, reward] += chance
    return outcomes


def blackjack() -> Problem:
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
        for (action, after, reward), prob in _outcomes(hand, card).items()
    ]
    return from_transitions("blackjack", pl.DataFrame(rows))
