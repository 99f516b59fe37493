import loadstone


def test_every_public_name_exists():
    assert all(getattr(loadstone, name).__doc__ for name in loadstone.__all__)
