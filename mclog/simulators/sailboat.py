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
TIME_LIMIT = 50
TACKING_COST = 2.0
# Clockwise, with the move east and north.
HEADINGS = {
    "N": (0, 1),
    "NE": (1, 1),
    "E": (1, 0),
    "SE": (1, -1),
    "S": (0, -1),
    "SW": (-1, -1),
    "W": (-1, 0),
    "NW": (-1, 1),
}
# Where the wind comes from now, and where it may come from next.
SHIFTS = {
    "NW": {"NW": 0.7, "N": 0.3},
    "N": {"NW": 0.2, "N": 0.6, "NE": 0.2},
    "NE": {"N": 0.3, "NE": 0.7},
}


def _outcomes(x: int, y: int, wind: str, tack: str, heading: str) -> Iterator[dict[str, Any]]:
    state = {"x": x, "y": y, "wind": wind, "tack": tack}
    compass = list(HEADINGS)
    # Eighths of a turn, clockwise from the wind: 0 is the no-go zone, and 4 is a run on either tack.
    angle = (compass.index(heading) - compass.index(wind)) % 8
    new_tack = tack if angle in (0, 4) else "port" if angle < 4 else "starboard"
    east, north = HEADINGS[heading]
    if angle != 0 and 0 <= x + east < SIZE and 0 <= y + north < SIZE:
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
