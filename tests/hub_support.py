"""Real models, for the tests that can reach the Hugging Face Hub."""

import pytest

_WANTED = ["*.json", "*.txt", "*.model", "*.jinja", "model.safetensors"]


def snapshot(name, patterns=_WANTED):
    """The model's folder in the Hub's cache. The test is skipped if it cannot be had."""
    from huggingface_hub import errors, snapshot_download

    try:
        return snapshot_download(name, allow_patterns=patterns, ignore_patterns=["onnx/*.json"])
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError, OSError) as error:
        pytest.skip(f"needs the Hugging Face Hub: {error}")
