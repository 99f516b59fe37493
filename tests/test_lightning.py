"""A real Trainer saves through the plugin, and resumes."""

import argparse
from pathlib import Path

import lightning
import pytest
import safetensors
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from support import assert_same

from loadstone.lightning import CheckpointIO

pytestmark = pytest.mark.filterwarnings("ignore")


class Regression(lightning.LightningModule):
    def __init__(self, options, root):
        super().__init__()
        self.save_hyperparameters()
        self.layers = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))

    def training_step(self, batch, number):
        loss = self.layers(batch).sub(batch[:, :1]).square().mean()
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.options.lr)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])]


def fit(folder, epochs, seed, plugins, resume=None):
    torch.manual_seed(seed)
    model = Regression(argparse.Namespace(lr=0.1), Path("data"))
    saver = ModelCheckpoint(folder, monitor="loss", save_top_k=1, save_last=True)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        plugins=plugins,
        callbacks=[saver, EarlyStopping("loss", patience=9)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    data = torch.utils.data.DataLoader(torch.linspace(0, 9, 36).sin().reshape(12, 3), batch_size=4)
    trainer.fit(model, data, ckpt_path=resume)
    return model.state_dict(), saver


@pytest.mark.parametrize("first", [[CheckpointIO()], []], ids=["ours", "pickled"])
def test_a_trainer_resumes_exactly(tmp_path, first):
    expected, reference = fit(tmp_path / "whole", 4, 0, [])
    fit(tmp_path / "run", 2, 0, first)
    resumed, saver = fit(tmp_path / "run", 4, 1, [CheckpointIO()], tmp_path / "run" / "last.ckpt")
    for name in expected:
        assert_same(resumed[name], expected[name])
    assert saver.best_model_score == reference.best_model_score
    files = sorted((tmp_path / "run").iterdir())
    assert [file.name for file in files] == [Path(reference.best_model_path).name, "last.ckpt"]
    with safetensors.safe_open(files[1], "pt") as last:
        assert_same(last.get_tensor("state_dict.layers.0.weight"), expected["layers.0.weight"])
