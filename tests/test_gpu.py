"""What only a GPU can show. `make test-gpu` runs this."""

import pytest
import torch
from support import assert_same

import loadstone

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
BUSY = 200_000_000  # cycles for which a kernel holds up its stream


@pytest.fixture
def state():
    """More than all the pinned buffers hold, so that each is used again."""
    large = {f"large{n}": torch.randn(5000, 4000) for n in range(4)}
    return {**large, "small": torch.randn(3).bfloat16(), "empty": torch.ones(0)}


@pytest.mark.parametrize("name", ["m.pt", "m.safetensors"])
def test_load(tmp_path, state, name):
    loadstone.save(state, tmp_path / name)
    torch.cuda._sleep(BUSY)
    for key, tensor in loadstone.load(tmp_path / name, "torch", device="cuda").items():
        assert tensor.is_cuda
        assert_same(tensor.cpu(), state[key])


def test_restore_on_a_side_stream(state):
    live = {key: torch.zeros_like(tensor, device="cuda") for key, tensor in state.items()}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(BUSY)
        loadstone.restore(live, state)
    for key, tensor in live.items():
        assert_same(tensor.cpu(), state[key])


@pytest.mark.parametrize("side", [False, True], ids=["default stream", "side stream"])
def test_a_snapshot_comes_after_queued_work_and_before_later_work(tmp_path, side):
    checkpointer = loadstone.Checkpointer(tmp_path, keep=None)
    with torch.cuda.stream(torch.cuda.Stream() if side else torch.cuda.current_stream()):
        weight = torch.zeros(4000, 5000, device="cuda")
        for step in (1, 2):
            torch.cuda._sleep(BUSY)
            weight.fill_(step)
            checkpointer.save(step, {"w": weight, "t": weight.T[::2]})
            weight.fill_(-1)
        torch.cuda._sleep(BUSY)
        loadstone.save({"w": weight.fill_(3)}, tmp_path / "plain.safetensors")
    checkpointer.wait()
    for value, name in enumerate(["step-00000001", "step-00000002", "plain"], 1):
        for values in loadstone.load(tmp_path / f"{name}.safetensors").values():
            assert (values == value).all()
