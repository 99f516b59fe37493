import mmap
import os
import re

import pytest

from loadstone._engine import reshaped, schedule, stored
from loadstone._engine import sweep as engine


@pytest.fixture
def tiny_pieces(monkeypatch):
    """Make the engine cut even small tensors into many pieces."""
    monkeypatch.setattr(engine, "PIECE", 96)
    monkeypatch.setattr(engine, "_SMALL", 16)
    monkeypatch.setattr(stored, "_SCRATCH", 48)
    monkeypatch.setattr(reshaped, "PIECE", 64)
    monkeypatch.setattr(schedule, "PIECE", 256)
    monkeypatch.setattr("loadstone._storage.file._STEP", 40)
    monkeypatch.setattr("loadstone._storage.base.Root.gap", 8)
    monkeypatch.setattr("loadstone._storage.base.Root.run", 16)


@pytest.fixture(params=["whole", "in pieces"])
def any_pieces(request):
    if request.param == "in pieces":
        request.getfixturevalue("tiny_pieces")


def pytest_addoption(parser):
    parser.addoption(
        "--portable", action="store_true", help="take away the calls that only Linux has"
    )
    parser.addoption(
        "--complete", action="store_true", help="fail a test that lacks clang, chromium or the Hub"
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--complete"):
        if re.search(r"needs (clang|chromium|the Hugging Face Hub)", str(report.longrepr)):
            report.outcome, report.longrepr = "failed", report.longrepr[-1]
    return report


@pytest.fixture(autouse=True)
def _portable(request, monkeypatch):
    if request.config.getoption("--portable"):
        for name in ("preadv", "pwrite", "posix_fadvise", "O_DIRECT", "link"):
            monkeypatch.delattr(os, name, raising=False)
        for name in ("sched_getaffinity", "sched_setaffinity", "posix_fallocate"):
            monkeypatch.delattr(os, name, raising=False)
        monkeypatch.delattr(mmap, "MADV_HUGEPAGE", raising=False)
