from pathlib import Path

import loadstone


def test_every_public_name_exists():
    assert all(getattr(loadstone, name).__doc__ for name in loadstone.__all__)


def test_every_public_name_is_in_the_manual():
    page = Path(__file__).parents[1] / "docs" / "api.md"
    listed = {line.split(".")[1] for line in page.read_text().splitlines() if line[:3] == ":::"}
    assert listed == {*loadstone.__all__, "lightning"}
