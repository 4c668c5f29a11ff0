"""The pages in Chromium, on a phone and on a desktop."""

import math
import re
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from folders import attempt, logged, snapshot, timed, unended, write_markup_run, write_run
from pages import report
from playwright.sync_api import expect, sync_playwright
from studies import made_up

from abreast._utils import cores
from abreast.rundir.folder import RunFolder
from abreast.scale import results
from abreast.scale.page import page as scaling_page

CHROMIUM = shutil.which("chromium")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs chromium")]
SCREENS = {
    "phone": {"viewport": {"width": 390, "height": 844}, "has_touch": True, "is_mobile": True},
    "desktop": {"viewport": {"width": 1280, "height": 800}},
}


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright, closing(playwright.chromium.launch(executable_path=CHROMIUM)) as opened:
        yield opened


@pytest.fixture(params=SCREENS)
def screen(request):
    return request.param


@pytest.fixture
def page(browser, screen):
    """No test may leave an error in the console, or a page that is wider than the screen."""
    with closing(browser.new_context(**SCREENS[screen], color_scheme="light")) as context:
        opened, errors = context.new_page(), []
        opened.set_default_timeout(20_000)
        opened.on("pageerror", errors.append)
        opened.on("console", lambda message: errors.append(message.text))
        yield opened
        assert errors == []
        assert opened.evaluate("document.documentElement.scrollWidth") <= SCREENS[screen]["viewport"]["width"]


def show(page, *folders):
    report(*folders)
    page.goto(Path("report.html").absolute().as_uri())


def rich_run(name, lr):
    history = [
        logged(step, loss=9 / step, accuracy=lr, text="line\n" * (step // 100)) for step in range(100, 1100, 100)
    ]
    layers = [snapshot(step, []) for step in (500, 1000)]
    for row in layers:
        row["gradient"] = {f"{name}.layer{size}": [0, size, 2 * size] for size in range(1, 81)}
    config = {"lr": lr, "a_long_name_of_a_setting": f"/a/long/path/to/the/data/of/{name}"}
    return write_run(name, history=history, layers=layers, config=config, attempts=[attempt(to_step=1000)])


@pytest.fixture
def compared(page):
    show(page, rich_run("first", 0.1), rich_run("second", 0.2))
    return page


def press(page, screen, locator, **where):
    locator.tap(**where) if screen == "phone" else locator.click(**where)


def drag(page, screen, locator, start, end):
    """From one share of its width to another."""
    locator.evaluate("node => node.scrollIntoView({block: 'center'})")
    box = locator.bounding_box()
    points = [
        (box["x"] + box["width"] * (start + (end - start) * n / 4), box["y"] + box["height"] / 2) for n in range(5)
    ]
    if screen == "desktop":
        page.mouse.move(*points[0])
        page.mouse.down()
        page.mouse.move(*points[-1], steps=4)
        return page.mouse.up()
    session = page.context.new_cdp_session(page)
    for kind, (x, y) in zip(["touchStart", *["touchMove"] * 4], points, strict=True):
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y}]})
    return session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def test_a_table_that_is_cut_off_says_so_and_keeps_its_row_names(compared, screen):
    box = compared.locator("#overview .scrolls")
    expect(compared.locator("#overview .cue")).to_be_visible(visible=screen == "phone")
    name = box.locator("tbody th").first
    before = name.bounding_box()["x"]
    box.evaluate("node => node.scrollLeft = 9999")
    expect(compared.locator("#overview .cue")).to_be_hidden()
    assert name.bounding_box()["x"] == pytest.approx(before, abs=1)


def test_the_top_bar_shows_every_link_whole(compared):
    for link in compared.locator("nav a").all():
        expect(link).to_be_in_viewport(ratio=1)


def test_a_chart_zooms_by_dragging_by_its_button_and_by_keys(compared, screen):
    chart = compared.locator("#curves .chart").first
    plot, reset = chart.locator(".plot"), chart.locator(".unzoom")
    whole = plot.text_content()
    for zoom in (
        lambda: drag(compared, screen, plot, 0.4, 0.8),
        lambda: press(compared, screen, chart.locator(".zoom")),
        lambda: plot.press("+"),
    ):
        zoom()
        expect(plot).not_to_have_text(whole)
        expect(reset).to_be_visible()
        plot.press("0")
        expect(plot).to_have_text(whole)
    for key in ["+", "+", "Shift+ArrowLeft"]:
        plot.press(key)
    expect(compared.locator("#read-out > b")).to_have_text("step 100")


def test_a_zoom_between_two_points_shows_the_line_between_them(page, screen):
    show(page, write_run("a", history=[logged(step, loss=1 / step) for step in (1, 500, 1000)]))
    chart = page.locator("#curves .chart").first
    drag(page, screen, chart.locator(".plot"), 0.65, 0.8)
    expect(chart.locator(".unzoom")).to_be_visible()
    expect(chart).not_to_contain_text("Nothing to show")
    expect(chart.locator("polyline")).to_have_count(1)


def test_the_heat_map_gives_a_value_when_it_is_pressed(compared, screen):
    strip = compared.locator(".heat i").nth(2)
    strip.evaluate("node => node.scrollIntoView({block: 'center'})")
    compared.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    press(compared, screen, strip, position={"x": 3, "y": 9})
    expect(compared.locator("#read-out")).to_have_text("first.layer3step 5003")
    expect(compared.locator("#read-out")).to_be_visible()


@pytest.mark.parametrize("way", ["back", "reload"])
def test_menus_slider_and_theme_keep_their_state_and_agree_with_what_is_shown(compared, way):
    compared.select_option("[name=run]", "second")
    compared.select_option("[name=statistic]", "Largest magnitude")
    compared.locator(".samples input").fill("2")
    compared.click("#theme")
    if way == "back":
        compared.goto("about:blank")
        compared.go_back()
    else:
        compared.reload()
    expect(compared.locator("[name=run]")).to_have_value("second")
    expect(compared.locator(".heat .layer").first).to_have_text("second.layer12")
    expect(compared.locator(".samples input")).to_have_value("2")
    expect(compared.locator(".samples figcaption:visible")).to_have_text(["step 300"] * 2)
    expect(compared.locator("html")).to_have_css("color-scheme", "dark")


def test_largest_first_shows_the_largest(compared):
    heat = compared.locator(".heat")
    heat.evaluate("node => node.scrollTop = 600")
    compared.select_option("[name=order]", "-1")
    assert heat.evaluate("node => node.scrollTop") == 0
    expect(heat.locator(".name").first).to_have_text("first.layer80")


def test_a_hidden_run_is_hidden_in_the_layers_and_the_differences(compared, screen):
    press(compared, screen, compared.locator(".legend button").first)
    expect(compared.locator(".heat .name").first).to_have_text("second.layer1")
    assert "first" not in compared.locator(".differences").inner_text()
    press(compared, screen, compared.locator(".legend button").last)
    expect(compared.locator(".heat .name")).to_have_count(0)
    press(compared, screen, compared.locator(".legend button").first)
    assert "of/first" in compared.locator(".differences").inner_text()


def test_the_slider_stays_where_it_is(compared):
    slider, boxes = compared.locator(".samples input"), []
    compared.evaluate("scrollTo(0, 1e6)")
    slider.scroll_into_view_if_needed()
    for value in "905":
        slider.fill(value)
        boxes.append(slider.bounding_box())
    assert boxes == boxes[:1] * 3


def test_a_kill_between_checkpoints_and_the_two_times(page):
    attempts = [unended(state="interrupted"), attempt(from_step=4)]
    show(page, write_run("a", attempts=attempts, timing=[timed(7), timed(10, attempt=1)]))
    rows = page.locator("#attempts tbody tr")
    expect(rows.first).to_contain_text("killed")
    expect(rows.locator("td:nth-child(7)")).to_have_text(["≥ 3", "0"])
    expect(page.locator("#curves .flag").first).to_be_visible()
    expect(page.locator(".tiles")).to_contain_text("Training time")
    expect(page.locator("#attempts")).to_contain_text("lasts longer than its training time")


def test_running_failed_and_damaged_runs(page):
    running = write_run("live", state="running", attempts=[unended()])
    failed = write_run("bad", state="failed", attempts=[attempt(state="failed", error="ValueError: " + "long " * 99)])
    damaged = write_run("torn")
    (damaged / "run.json").write_text("{")
    (damaged / "history.jsonl").write_text('oops\n{"step": 1, "values": {"loss": 1}}\n')
    with closing(RunFolder(running)):
        show(page, running, failed, damaged)
    expect(page.locator("#overview .state")).to_have_text(["running", "failed", "unreadable"])
    expect(page.locator(".alert")).to_contain_text(["ValueError", "run.json is damaged", "Skipped 1 damaged line"])
    expect(page.locator("#curves .chart").nth(1).locator("polyline")).to_have_count(3)


def test_odd_values_are_drawn_and_markup_stays_text(page):
    odd = [logged(step, none=math.nan, zero=0, vast=(-1) ** step * 1.7e308, tiny=5e-324 * step) for step in range(3)]
    show(page, write_markup_run(), write_run("odd", history=odd, layers=[snapshot(1, "w", [0, math.nan, 0])]))
    expect(page.locator("img")).to_have_count(0)
    for plot in page.locator("#curves .plot").all():
        expect(plot.locator("polyline").first).to_be_attached()
        plot.press("+")
    plot = page.locator(".chart", has=page.get_by_text("none", exact=True)).locator(".plot")
    plot.press("ArrowLeft")
    expect(plot.locator(".gap")).to_have_attribute("d", re.compile("M"))
    assert "not finite" in page.locator("#read-out").text_content()


def test_a_truly_slow_rank_is_named_in_the_report(page):
    even = [timed(10, ranks=[[0.1, 1.0, 0.1, 0.002], [0.1, 1.002, 0.1, 0]])]
    show(page, write_run("slow"), write_run("even", timing=even))
    expect(page.locator("#ranks .slowest")).to_have_text(["rank 1"])
    expect(page.locator("#ranks .verdict")).to_contain_text(["Rank 1 is slowest", "Even"])


@pytest.mark.parametrize(("loads", "blamed"), [([500, 501], []), ([500, 900], ["rank 1"])])
def test_the_scaling_page(page, monkeypatch, loads, blamed):
    monkeypatch.setattr(cores, "count", lambda: 2)
    study = made_up([[sum(loads)], loads], sums=4.7 * sum(loads) / 1e3 - max(loads) / 1e3, gradient_bytes=1540)
    study.steps = 4
    Path("scale.html").write_bytes(scaling_page(results.document(study, [])))
    page.goto(Path("scale.html").absolute().as_uri())
    expect(page.locator("#verdict")).to_contain_text("2 workers are 4.7 times slower than 1.")
    expect(page.locator("#verdict")).to_contain_text("1.54 KB of gradients")
    expect(page.locator("#measured")).to_contain_text("Each point is one trial of")
    expect(page.locator(".slowest")).to_have_text(blamed)
    expect(page.locator("#ranks tbody td:nth-child(7)")).to_have_text(["none", "1" if blamed else "none"])
    expect(page.locator(".plot").first.locator("text[text-anchor=middle]")).to_have_text(["1", "2", "workers"])
