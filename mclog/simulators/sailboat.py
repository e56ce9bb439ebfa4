"""A boat that beats to a mark upwind, on a small grid."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import polars as pl

from mclog.simulators.problem import Problem
from mclog.simulators.transitions import from_transitions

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


def _outcomes(x: int, y: int, wind: str, tack: str, heading: str) -> Iterator[dict[str, Any]]:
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


def sailboat() -> Problem:
    cells = [cell for cell in product(range(SIZE), repeat=2) if cell != MARK]
    rows = [
        row
        for (x, y), wind, tack, heading in product(cells, SHIFTS, ("port", "starboard"), HEADINGS)
        for row in _outcomes(x, y, wind, tack, heading)
    ]
    return replace(from_transitions("sailboat", pl.DataFrame(rows)), time_limit=TIME_LIMIT, placeable=False)
