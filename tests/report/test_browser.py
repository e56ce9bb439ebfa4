"""The page in a real browser."""

import shutil

import numpy as np
import polars as pl
import pytest
from report.browser import chromium_tab

import mclog

HOSTILE = "</script><b>"


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with chromium_tab(program, tmp_path_factory.mktemp("profile")) as tab:
        yield tab


def test_the_browser_reports_requests_and_errors(tab, tmp_path):
    (page := tmp_path / "page.html").write_text('<img src="absent.png"><script>throw 1</script>')
    requests, console = tab.open(page, 800)
    assert requests == [(tmp_path / "absent.png").as_uri()]
    assert console


def test_a_page_loads_alone_and_fits_any_screen(tab, tmp_path):
    page = tmp_path / "page.html"
    result = mclog.report("data/blackjack.parquet", target=["data/stick_at_20.csv", "uniform"], output=page)
    for width in (1200, 360):
        assert tab.open(page, width) == ([], [])
        assert tab.value("document.body.innerText").startswith(result.verdict)
        assert tab.value("document.documentElement.scrollWidth") <= width
        sizes = tab.value("[...document.querySelectorAll('svg')].map(s => s.getBoundingClientRect().width)")
        assert len(sizes) == 13 and min(sizes) > 300
    ids = tab.value("[...document.querySelectorAll('[id]')].map(e => e.id)")
    assert len(set(ids)) == len(ids) > 0


@pytest.mark.parametrize("state", [HOSTILE, [HOSTILE, "side"]])
def test_a_logs_text_stays_text(tab, tmp_path, state):
    rng = np.random.default_rng(0)
    names = [HOSTILE, "\"']+x+['", "__proto__", "a\x1b[31m\\"]
    log = pl.DataFrame({name: rng.choice(names, 60) for name in (HOSTILE, "side", "action")})
    log = log.with_columns(
        episode=pl.format(HOSTILE + "{}", pl.int_range(60)), reward=rng.normal(size=60), behavior_prob=0.25
    )
    log = log.with_columns(pl.lit(0.25).alias(f"<b>{HOSTILE}"))
    page = tmp_path / "<b>.html"
    result = mclog.report(log, state=state, target=f"<b>{HOSTILE}", output=page)
    assert tab.open(page, 800) == ([], [])
    assert tab.value("document.querySelectorAll('b, script').length") == 0
    drawn = tab.value("[...document.querySelectorAll('svg text')].map(e => e.textContent)")
    assert {*names[:3], "a\\x1b[31m\\"} <= set(drawn)
    assert result.influential[0]["episode"][0] in tab.value("document.body.innerText")
    assert HOSTILE not in result._repr_html_() + result.plot().to_html()
