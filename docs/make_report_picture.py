"""Draw docs/report.png: the page of a real fine-tune's diff, as chromium shows it."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

MODELS = ["hf://google-bert/bert-base-cased", "hf://dslim/bert-base-NER"]

with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
    report = Path(folder, "report.html")
    command = [sys.executable, "-m", "loadstone", "diff", *MODELS, "--html", report]
    subprocess.run(command, check=False)  # a difference gives status 1
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
    page = browser.new_page(viewport={"width": 1100, "height": 700})
    page.goto(report.as_uri())
    page.get_by_role("button", name="Relative L2").click()
    page.screenshot(path=Path(__file__).with_name("report.png"))
