"""The pages as a browser shows them."""

import re
import shutil
from dataclasses import replace
from functools import cache

import pytest

from firstfault.model.plots import Curve, Onset, Plot
from firstfault.model.report import Job, TimelineEntry
from firstfault.render.html import render_fragment, render_page
from firstfault.render.html.triage import render_page as render_triage
from tests.needs import need, need_module
from tests.render import samples

pytestmark = pytest.mark.slow

PAGES = (*samples.DIAGNOSES, "large", "triage")
OFFLINE = ["--disable-quic", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"]
OPEN_ALL = "document.querySelectorAll('details').forEach(each => each.open = true)"
# The lowest contrast, as WCAG defines it, of any text on the nearest solid background.
WORST_CONTRAST = """() => {
  const numbers = colour => colour.match(/[\\d.]+/g).map(Number);
  const light = colour => numbers(colour).slice(0, 3).map(value => value / 255)
    .map(value => value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4)
    .reduce((sum, value, at) => sum + value * [0.2126, 0.7152, 0.0722][at], 0.05);
  const behind = element => {
    const colour = getComputedStyle(element).backgroundColor;
    return numbers(colour).length == 3 ? colour : behind(element.parentElement);
  };
  return Math.min(...[...document.querySelectorAll('.firstfault :not(style)')]
    .filter(element => [...element.childNodes].some(node => node.data?.trim()))
    .map(element => light(getComputedStyle(element).color) / light(behind(element)))
    .map(ratio => Math.max(ratio, 1 / ratio)));
}"""


@cache
def page_of(name):
    if name == "triage":
        return render_triage(samples.TRIAGE)
    return render_page(samples.DIAGNOSES.get(name) or samples.stalled(16384, 9001))


@pytest.fixture(scope="module")
def browser():
    need_module("playwright")
    path = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    need(path, "Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE)


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page()


@pytest.fixture
def show(tab, tmp_path):
    def load(html, scheme="light", width=1100):
        file, asked = tmp_path / "report.html", []
        file.write_text(html, encoding="utf-8")
        tab.emulate_media(color_scheme=scheme)
        tab.set_viewport_size({"width": width, "height": 800})
        tab.on("request", note := lambda request: asked.append(request.url))
        tab.goto(file.as_uri())
        tab.remove_listener("request", note)
        assert asked == [file.as_uri()]
        return tab

    return load


@pytest.mark.parametrize("name", PAGES)
def test_it_reads_in_light_and_dark_and_on_a_phone(show, name):
    page = show(page_of(name), width=375)
    assert page.locator("h1").bounding_box()["y"] < 150
    page.evaluate(OPEN_ALL)
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate(WORST_CONTRAST) >= 4.5
        backgrounds.add(page.locator(".firstfault").evaluate("e => getComputedStyle(e).background"))
    assert len(backgrounds) == 2


def test_the_plots_labels_keep_their_size_and_stay_on_a_phones_screen(show):
    curves = tuple(Curve(rank, ((0, 0.5), (50, 0.75), (100, 0.75))) for rank in range(4))
    plots = [Plot("step", curves, (0, 1, 2, 3), 4, 100, Onset(at, 123456)) for at in (0, 35, 99)]
    for scheme in ("light", "dark"):
        page = show(render_page(samples.CUT_SHORT, plots), scheme, width=375)
        boxes = [each.bounding_box() for each in page.locator(".ff-plot text").all()]
        assert boxes and page.evaluate(WORST_CONTRAST) >= 4.5
        assert all(0 <= box["x"] <= 375 - box["width"] and box["height"] > 11 for box in boxes)


@pytest.mark.parametrize("name", PAGES)
def test_every_link_leads_to_one_place_in_the_page(name):
    for target in re.findall(r'href="([^"]*)"', page_of(name)):
        assert page_of(name).count(f' id="{target.removeprefix("#")}"') == 1


def test_the_keyboard_leads_from_a_rank_to_its_line_in_context(show):
    page = show(page_of("failed"))
    stops = []
    while len(stops) < 10 and (not stops or "rank 0" not in stops[-1]):
        page.keyboard.press("Tab")
        stops.append(page.evaluate("document.activeElement.title"))
    assert stops[-1] == "rank 0, victim: saw a peer hang up"
    page.keyboard.press("Enter")
    line = page.locator(".ff-card:target mark")
    assert not line.is_visible()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    assert line.is_visible()
    assert line.inner_text() == samples.HANG_UP.text


@pytest.mark.parametrize(
    ("row", "evidence"), [(1, samples.PIN_1), (2, samples.BLAME.evidence)], ids=["because", "note"]
)
def test_one_click_leads_from_the_reasoning_to_its_line_in_context(show, row, evidence):
    claim = show(page_of("failed")).locator("section:has(h2:text('Reasoning')) dd").nth(row)
    assert evidence.before[0] not in claim.inner_text()
    claim.locator("summary").first.click()
    assert claim.locator("mark").first.inner_text() == evidence.text
    assert evidence.before[0] in claim.inner_text()


def test_each_link_of_the_chain_names_its_rule_and_opens_both_of_its_lines(show):
    cards = show(page_of("failed")).locator(".ff-chain > li").all()
    for card, link in zip(cards, samples.CHAIN, strict=True):
        assert f"{link.statement} {link.rule} {link.strength}" in card.inner_text()
        for summary in card.locator("summary").all():
            summary.click()
        assert card.locator("mark").all_inner_texts() == [link.cause.text, link.effect.text]


def signs(diagnosis, *more):
    page = render_page(replace(diagnosis, timeline=(*diagnosis.timeline, *more)))
    return re.findall(r"ff-sign ff-(\w+)", page.partition('<ol class="ff-timeline">')[2])


def test_only_the_first_fault_bears_its_sign_on_the_timeline():
    again = samples.FAILED.timeline[0]._replace(what="died of SIGTERM")
    assert signs(samples.FAILED, again) == ["origin", "victim", "none", "none"]


def test_the_teardown_of_a_rank_that_hung_is_not_the_first_fault():
    hung = samples.stalled()
    stopped = TimelineEntry("got SIGTERM", hung.cause.ranks, None, samples.HANG_UP)
    assert signs(replace(hung, timeline=hung.timeline[1:]), stopped) == ["victim", "none"]


def test_the_first_faults_rank_is_shown_when_two_large_hosts_share_the_job():
    ranks = tuple(range(144))
    job = Job(144, {"gpu-0000": ranks[:72], "gpu-0001": ranks[72:]}, ranks)
    assert "× 5</a>" in render_page(replace(samples.stalled(144), job=job))


def test_the_map_tells_parts_apart_without_colour(show):
    cells = show(page_of("unknown")).locator(".ff-rank").all_inner_texts()
    assert cells == ["• 0", "• 1", "• 2", "? 3", "~ 4", "~ 5", "6", "7"]


@pytest.mark.parametrize("hosts_known", [True, False])
def test_one_rank_among_16384_is_seen_at_once(show, hosts_known):
    diagnosis = samples.stalled(16384, 9001)
    if not hosts_known:
        diagnosis = replace(diagnosis, cause=replace(diagnosis.cause, hosts=()), job=Job(16384))
    html = render_page(diagnosis)
    assert len(html) < 300_000
    page = show(html)
    assert page.locator(".ff-rank.ff-origin").all_inner_texts() == ["× 9001"]
    assert page.locator(".ff-overview i").count() == 2048
    assert page.locator(".ff-overview").bounding_box()["height"] < 400
    marked, usual = (
        page.locator(f".ff-overview .ff-{part}").first.bounding_box()
        for part in ("origin", "victim")
    )
    assert marked["width"] > 1.5 * usual["width"]


@pytest.mark.parametrize(
    "text",
    [
        "</title></style><script>window.ran = 1</script>",
        '"><img src=x onerror="window.ran = 1">',
        "' autofocus onfocus='window.ran = 1' <!-- &lt;",
    ],
)
def test_log_text_stays_text(show, text):
    shape = """[...document.querySelectorAll('*')]
        .map(e => [e.tagName, ...e.getAttributeNames().filter(name => name != 'class')])"""
    for render, sample in ((render_page, samples.hostile), (render_triage, samples.hostile_triage)):
        harmless = show(render(sample("z"))).evaluate(shape)
        page = show(render(sample(text)))
        assert page.evaluate(shape) == harmless
        assert page.locator("mark").first.text_content() == text


def test_in_a_notebook_it_follows_the_theme_and_leaves_the_rest_alone(show):
    style = "e => JSON.stringify(['color', 'font', 'margin'].map(key => getComputedStyle(e)[key]))"
    notebook = (
        '<!doctype html><meta charset="utf-8"><body data-jp-theme-light="false"><h1>Mine</h1>'
    )
    before = show(notebook).locator("h1").evaluate(style)
    page = show(notebook + render_fragment(samples.FAILED) + render_fragment(samples.stalled()))
    assert page.locator("h1").first.evaluate(style) == before
    assert (
        page.locator(".firstfault").first.evaluate("e => getComputedStyle(e).colorScheme") == "dark"
    )
    ids = page.evaluate("[...document.querySelectorAll('[id]')].map(each => each.id)")
    assert len(set(ids)) == len(ids) == 4
