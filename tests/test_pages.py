"""The pages that --html writes, in a real browser."""

import shutil

import numpy as np
import pytest
from support import run_cli

import loadstone

MARKUP = '</script><img src=x onerror="document.title=1">&amp;{{7*7}}'


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if not program:
        pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def view(browser, tmp_path):
    """Runs a command, and opens its page. That must neither fail nor fetch."""
    page, faults = browser.new_page(), []
    target = tmp_path / "page.html"
    page.on("pageerror", faults.append)
    page.on("console", lambda message: faults.append(message.text))
    page.on("request", lambda r: r.url == target.as_uri() or faults.append(r.url))

    def open_page(*command, width=1200):
        assert run_cli(*command, "--html", target).exit_code in (0, 1)
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(target.as_uri())
        return page

    yield open_page
    page.close()
    assert not faults


@pytest.fixture
def run(tmp_path):
    rng = np.random.default_rng(0)
    names = [f"layers.{n}.{kind}.weight" for n in range(4) for kind in ("attn", "mlp", MARKUP)]
    state = {name: rng.normal(size=(6, 6)).astype("f4") for name in names}
    for step in (1, 2, 3):
        loadstone.save(state, tmp_path / "run" / f"step-{step}.safetensors")
        state["layers.2.mlp.weight"] *= 2
        state["layers.1.attn.weight"] *= 1.1 if step == 1 else np.nan
    return tmp_path / "run"


def commands(run):
    first, second = run / "step-1.safetensors", run / "step-2.safetensors"
    return {"diff": (first, second), "stats": (run / "step-3.safetensors",), "history": (run,)}


def names_shown(page):
    return page.locator("#rows td:first-child").all_text_contents()


@pytest.mark.parametrize("width", [360, 1400])
@pytest.mark.parametrize("command", ["diff", "stats", "history"])
def test_a_page_fits_its_window_and_keeps_names_as_text(view, run, command, width):
    page = view(command, *commands(run)[command], width=width)
    assert f"layers.0.{MARKUP}.weight" in names_shown(page)
    assert page.locator("img").count() == 0 and page.title().startswith(command)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator("#curves polyline").count() == (2 if command == "history" else 0)
    assert page.locator("#spread rect").count()
    painted = "(c) => c.getContext('2d').getImageData(0, 0, c.width, c.height).data.some(Boolean)"
    assert page.locator("#map").evaluate(painted)


def test_sorting_filtering_and_pointing(view, run):
    page = view("diff", *commands(run)["diff"])
    page.get_by_role("button", name="Relative L2").click()
    assert names_shown(page)[:2] == ["layers.2.mlp.weight", "layers.1.attn.weight"]
    page.fill("#filter", "MLP frozen")
    assert sorted(names_shown(page)) == [f"layers.{n}.mlp.weight" for n in (0, 1, 3)]
    box = page.locator("#map").bounding_box()
    line = page.locator("#kinds li").all_text_contents().index("mlp.weight")
    place = {"x": box["width"] * 2.5 / 4, "y": box["height"] * (line + 0.5) / 3}
    page.locator("#map").click(position=place)
    assert names_shown(page) == ["layers.2.mlp.weight"]


def test_a_large_model_is_drawn_a_screen_at_a_time(view, tmp_path):
    names = (f"layers.{n // 250}.experts.{n % 250}.w" for n in range(20_000))
    state = {name: np.arange(4, dtype="f4") * n for n, name in enumerate(names)}
    loadstone.save(state, tmp_path / "moe.safetensors")
    page = view("stats", tmp_path / "moe.safetensors")
    assert page.text_content("#count") == "20,000 of 20,000"
    assert page.locator("*").count() < 10_000
    page.get_by_role("button", name="Norm").click()
    assert names_shown(page)[0] == "layers.79.experts.249.w"
    page.click("#more")
    assert len(names_shown(page)) == 200


def test_a_page_never_replaces_a_checkpoint(run):
    first, second = commands(run)["diff"]
    before = second.read_bytes()
    assert run_cli("stats", first, "--html", second).exit_code == 2
    assert second.read_bytes() == before
