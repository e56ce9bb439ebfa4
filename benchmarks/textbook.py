"""Redraw the figures of docs/textbook.md, and print its numbers, through mclog's public calls alone.

python benchmarks/textbook.py [surfaces] [control] [sampling] [loop] [sailboat]
"""

import sys
from io import BytesIO
from pathlib import Path

import altair as alt
import numpy as np
import polars as pl
from PIL import Image

import mclog

ROOT = Path(__file__).parents[1]
STICK = ROOT / "data/stick_at_20.csv"
STATE = ["player_sum", "dealer_card", "usable_ace"]
START = {"player_sum": 13, "dealer_card": 2, "usable_ace": True}
BLUE, ORANGE, GREY = "#2166ac", "#e08214", "#777777"
POWERS = [10**power for power in range(8)]

CARD = alt.X("dealer_card:O", title="dealer shows").axis(
    labelAngle=0, labelExpr="datum.value == 1 ? 'A' : datum.value"
)
SUM = alt.Y("player_sum:O", title="player's sum", sort="descending")
ACE = pl.when("usable_ace").then(pl.lit("usable ace")).otherwise(pl.lit("no usable ace")).alias("ace")
EPISODES = alt.X("episodes:Q").scale(type="log", nice=False).axis(format="~s", grid=False, values=POWERS)


def panels(chart: alt.Chart | alt.LayerChart, frames: dict[str, pl.DataFrame]) -> alt.FacetChart:
    """One column for each frame, and one row with a usable ace and one without."""
    data = pl.concat([f.with_columns(ACE, panel=pl.lit(name)) for name, f in frames.items()], how="diagonal")
    return chart.properties(width=190, height=170).facet(
        column=alt.Column("panel:N", title=None, sort=list(frames)),
        row=alt.Row("ace:N", title=None, sort="descending"),
        data=data,
    )


def level(value: float, label: str, dy: int = 0) -> alt.LayerChart:
    """A horizontal line, named in the right margin."""
    base = alt.Chart(pl.DataFrame({"y": [value]})).encode(y="y:Q")
    text = base.mark_text(text=label, align="left", x="width", dx=6, dy=dy)
    return base.mark_rule(color="black", strokeDash=[4, 4]) + text


def save(chart: alt.TopLevelMixin, name: str) -> None:
    """With a palette, the file is a small part of its size."""
    picture = BytesIO()
    chart.save(picture, format="png", scale_factor=1.5)
    image = Image.open(picture).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE)
    image.save(ROOT / f"docs/figures/{name}.png", optimize=True)


def surfaces() -> alt.TopLevelMixin:
    exact = mclog.solve("blackjack", policy=STICK)
    print(f"v(13, 2, usable ace) {exact.states.filter(**START)['value'].item():.7f}, game {exact.value:.6f}")
    frames = {}
    for episodes in (10_000, 500_000):
        table = mclog.estimate(
            mclog.simulate("blackjack", episodes=episodes, policy=STICK, seed=1).log
        ).states
        both = table.join(exact.states, on=STATE)
        errors = both["value"] - both["value_right"]
        print(f"{episodes:,}: RMS error {(errors**2).mean() ** 0.5:.3f}, worst {errors.abs().max():.3f}")
        frames[f"{episodes:,} episodes"] = table.select(*STATE, "value")
    frames["exact"] = exact.states.select(*STATE, "value")
    color = alt.Color("value:Q").scale(scheme="redblue", domain=[-1, 1])
    return panels(alt.Chart().mark_rect().encode(CARD, SUM, color), frames)


def control() -> alt.TopLevelMixin:
    best = mclog.solve("blackjack")
    q = best.actions.with_columns(loss=pl.max("value").over(STATE) - pl.col("value"))
    options = {"episodes": 10_000_000, "learn": "exploring-starts", "seed": 1, "keep_log": False}
    learned = mclog.simulate("blackjack", **options).policy
    wrong = learned.join(q, on=[*STATE, "action"]).filter(pl.col("loss") > 0)
    print(f"optimal {best.value:.6f}, learned {mclog.solve('blackjack', policy=learned).value:.6f}")
    print("states that differ:", wrong.select(*STATE, "action", "loss").rows())
    color = alt.Color("action:N").scale(range=[ORANGE, BLUE])
    chart = alt.Chart().mark_rect(stroke="white", strokeWidth=0.5).encode(CARD, SUM, color)
    return panels(chart, {"Monte Carlo ES": learned, "optimal": best.policy})


def sampling() -> alt.TopLevelMixin:
    runs, most = 100, 10_000
    truth = mclog.solve("blackjack", policy=STICK, start=START).value
    log = mclog.simulate("blackjack", episodes=runs * most, start=START, target=STICK, seed=1).log
    # With its run as the state, an episode's first visit is its start: one table holds every run's estimate.
    log = log.with_columns(state=pl.col("episode") // most)
    rows = []
    for n in np.unique(np.geomspace(1, most, 17).round().astype(int)).tolist():
        table = mclog.estimate(log.filter(pl.col("episode") % most < n)).states
        # A weighted estimate with no weight yet is null. Leaving those runs out would compare unlike sets.
        errors = {name: ((table[name].fill_null(0) - truth) ** 2).mean() for name in ("ordinary", "weighted")}
        errors["10.156 / n"] = 10.156 / n
        rows += [{"episodes": n, "estimator": name, "error": error} for name, error in errors.items()]
        if np.log10(n).is_integer():
            print(f"n = {n:,}:", ", ".join(f"{name} {error:.3g}" for name, error in errors.items()))
    color = alt.Color("estimator:N", title=None).scale(domain=list(errors), range=[ORANGE, BLUE, GREY])
    dashes = alt.condition(alt.datum.estimator == "10.156 / n", alt.value([4, 4]), alt.value([1, 0]))
    error = alt.Y("error:Q", title="mean squared error").scale(type="log", nice=False)
    error = error.axis(grid=False, values=[0.001, 0.01, 0.1, 1, 10])
    chart = alt.Chart(pl.DataFrame(rows), width=520, height=260).mark_line()
    return chart.encode(EPISODES, error, color, strokeDash=dashes)


def loop() -> alt.TopLevelMixin:
    runs, pieces, size = 10, 10, 1_000_000
    curves, weighted = [], []
    for run in range(runs):
        blocks = []
        for piece in range(pieces):
            log = mclog.simulate("loop", episodes=size, target={0: "back"}, seed=run * pieces + piece).log
            # Blocks of episodes, each 3% further on, stand in as states: their means add up to a curve.
            block = ((pl.col("episode") + piece * size + 1).log() / 0.03).cast(pl.Int64)
            table = mclog.estimate(log.with_columns(state=block)).states
            blocks.append(table.select("visits", "ordinary"))
            weighted += table["weighted"].drop_nulls().to_list()
        seen = pl.col("visits").cum_sum()
        value = (pl.col("ordinary") * pl.col("visits")).cum_sum() / seen
        curves.append(pl.concat(blocks).select(run=run, episodes=seen, value=value))
    table = pl.concat(curves)
    late = table.filter(pl.col("episodes") >= size).group_by("run", maintain_order=True)
    late = late.agg(first=pl.first("value"), last=pl.last("value"), jump=pl.col("value").diff().max())
    for name in ("first", "last", "jump"):
        print(f"from a million episodes on, {name}: {late[name].min():.3f} to {late[name].max():.3f}")
    print(f"weighted: {min(weighted)} to {max(weighted)}")
    value = alt.Y("value:Q", title="ordinary estimate").scale(domain=[0, 3])
    lines = alt.Chart(table, width=560, height=260).mark_line(clip=True, strokeWidth=1)
    return lines.encode(EPISODES, value, alt.Color("run:N", legend=None)) + level(
        float(np.mean(weighted)), "weighted, every run"
    )


def sailboat() -> alt.TopLevelMixin:
    best = mclog.solve("sailboat", epsilon=0.1).value
    print(f"best ε-soft {best:.3f}, uniform {mclog.solve('sailboat', policy='uniform').value:.3f}")
    rows = []
    for episodes in (100, 300, 1000, 3000, 10_000, 30_000, 100_000, 300_000, 1_000_000):
        for seed in range(1, 6):
            options = {"episodes": episodes, "learn": "epsilon-greedy", "seed": seed, "keep_log": False}
            value = mclog.solve("sailboat", policy=mclog.simulate("sailboat", **options).policy).value
            rows.append({"episodes": episodes, "seed": seed, "value": value})
        gaps = [row["value"] / best - 1 for row in rows[-5:]]
        print(f"{episodes:,} episodes: {min(gaps):.1%} to {max(gaps):.1%} short")
    value = alt.Y("value:Q", title="exact value of the learned policy").scale(zero=False)
    lines = alt.Chart(pl.DataFrame(rows), width=560, height=320).mark_line(strokeWidth=1.2)
    marks = level(best, "best ε-soft policy", -3) + level(1.05 * best, "5% short", 3)
    return lines.encode(EPISODES, value, alt.Color("seed:N", legend=None)) + marks


FIGURES = {draw.__name__: draw for draw in (surfaces, control, sampling, loop, sailboat)}

if __name__ == "__main__":
    if not FIGURES.keys() >= set(sys.argv[1:]):
        sys.exit(__doc__)
    for name in sys.argv[1:] or FIGURES:
        print(f"\n{name}")
        save(FIGURES[name](), name)
