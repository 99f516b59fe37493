"""ls, convert and verify."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import run_cli

import loadstone

TINY = Path(__file__).parent.parent / "examples" / "tiny.ckpt"


def test_ls_folds_repeated_layers_unless_told_not_to():
    folded = run_cli("ls", TINY).stdout
    assert "{0..5}" in folded
    assert folded.count("[16, 8]") == 1
    assert "state_dict.embed.weight = state_dict.head.weight" in folded
    assert "39 tensors (1 tied), 2,352 values, 9.7 kB" in folded
    assert "'tiny-stories'" in folded
    assert run_cli("ls", "--all", TINY).stdout.count("[16, 8]") == 6


def test_ls_does_not_fold_a_layer_that_differs(tmp_path):
    layers = {f"h.{n}.w": np.zeros(3 if n == 2 else 2) for n in range(12)}
    loadstone.save(layers, tmp_path)
    listing = run_cli("ls", tmp_path).stdout
    assert "{0..1,3..11}.w" in listing
    assert "[3]" in listing


def test_ls_json():
    listing = json.loads(run_cli("ls", "--json", TINY).stdout)
    assert listing["format"] == "torch-zip"
    assert listing["tensors"]["class_counts"] == {"dtype": "int64", "shape": [64]}
    assert listing["extras"]["epoch"] == 3


def test_text_from_a_file_stays_text(tmp_path):
    name = "\x1b[2J[red]a\nb\u202e"
    torch.save({name: torch.ones(1), "note": "\x1b]0;title\x07"}, tmp_path / "m.pt")
    shown = [
        run_cli("ls", tmp_path / "m.pt").stdout,
        run_cli("convert", tmp_path / "m.pt", tmp_path / "out", "--dry-run").stdout,
        run_cli("ls", tmp_path / "m.pt", "--select", "x").stderr,
    ]
    for text in shown:
        assert "\\x1b[2J[red]a\\nb\\u202e" in text
        assert text.replace("\n", "").isprintable()


def test_convert_with_every_flag(tmp_path):
    result = run_cli(
        *("convert", TINY, tmp_path / "out", "--select", "state_dict", "--include", "*.weight"),
        *("--exclude", "*norm*", "--rename", r"layers\.(?=\d)=h", "--dtype", "fp16"),
        *("--max-shard-size", "2 KiB", "--tied", "copy", "--json"),
    )
    report = json.loads(result.stdout)
    checkpoint = loadstone.open(tmp_path / "out")
    assert set(checkpoint) == set(report["written"]) > {"h0.up.weight", "head.weight"}
    assert len(report["files"]) == 4
    assert checkpoint["head.weight"].dtype == np.float16


def test_convert_replaces_a_target_only_with_force(tmp_path):
    assert "Wrote 38 tensors" in run_cli("convert", TINY, tmp_path).stdout
    before = (tmp_path / "model.safetensors").read_bytes()
    for flags in ((), ("--max-shard-size", "3kB")):
        result = run_cli("convert", TINY, tmp_path, "--dtype", "bf16", *flags)
        assert (result.exit_code, "--force" in result.stderr) == (2, True)
    assert (tmp_path / "model.safetensors").read_bytes() == before
    assert run_cli("convert", TINY, tmp_path, "--dtype", "bf16", "--force").exit_code == 0
    assert (tmp_path / "model.safetensors").read_bytes() != before


def test_verify_tells_damage_from_an_error(tmp_path):
    assert "Checksums hold for 39 tensors" in run_cli("verify", TINY).stdout
    data = bytearray(TINY.read_bytes())
    data[data.index(np.arange(64).tobytes())] ^= 1
    (tmp_path / "bad.ckpt").write_bytes(data)
    result = run_cli("verify", tmp_path / "bad.ckpt")
    assert (result.exit_code, "'class_counts'" in result.stderr) == (1, True)
    assert run_cli("verify", tmp_path / "none.ckpt").exit_code == 2


def test_a_limit_can_be_set_by_flag():
    result = run_cli("ls", TINY, "--limit", "names=10")
    assert (result.exit_code, "names=10" in result.stderr) == (2, True)


def test_progress_shows_only_on_a_terminal(tmp_path):
    command = [sys.executable, "-m", "loadstone", "convert", "--force", TINY, tmp_path]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=terminal, env=environment, check=True)
    assert b"9.7/9.7 kB" in os.read(screen, 1 << 16)
    os.close(screen)
    os.close(terminal)


def test_output_that_nobody_takes(tmp_path):
    def run(*arguments, **streams):
        command = [sys.executable, "-m", "loadstone", *arguments]
        buffered = os.environ | {"PYTHONUNBUFFERED": ""}
        result = subprocess.run(command, stderr=subprocess.PIPE, env=buffered, text=True, **streams)
        return result.returncode, result.stderr

    reader, writer = os.pipe()
    os.close(reader)
    assert run("diff", TINY, TINY, stdout=writer) == (141, "")
    os.close(writer)
    with open(TINY) as read_only:
        status, message = run("ls", TINY, stdout=read_only)
    assert (status, message.count("\n"), "standard output" in message) == (2, 1, True)
    assert run("ls", TINY, preexec_fn=lambda: os.close(1)) == (0, "")
    assert run("ls", tmp_path / "none", preexec_fn=lambda: os.close(2)) == (2, "")


def test_convert_without_force_spares_a_stray_shard(tmp_path):
    loadstone.save({"a": np.ones(1), "b": np.zeros(1)}, tmp_path / "in.pt")
    (tmp_path / "m-00002-of-00002.pt").write_text("mine")
    result = run_cli("convert", tmp_path / "in.pt", tmp_path / "m.pt", "--max-shard-size", "8")
    assert (result.exit_code, (tmp_path / "m-00002-of-00002.pt").read_text()) == (2, "mine")


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("m", ["plain,match", "plain,merge"]),
        ("convert mod", ["file,mod"]),
        ("convert a b --lo", ["plain,--lora"]),
        ("convert a b --quantize q4", ["plain,Q4_0", "plain,Q4_K_M"]),
        ("merge a b --method dare_t", ["plain,dare_ties"]),
    ],
)
def test_shell_completion(typed, offered):
    asking = {"_LOADSTONE_COMPLETE": "bash_complete", "COMP_WORDS": f"loadstone {typed}"}
    environment = os.environ | asking | {"COMP_CWORD": str(len(typed.split()))}
    command = [sys.executable, "-m", "loadstone"]
    assert sorted(subprocess.check_output(command, env=environment, text=True).split()) == offered
