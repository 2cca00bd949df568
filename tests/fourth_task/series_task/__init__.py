"""A whole task in one file, as someone else's package would be: it forecasts the next number of a series."""

import json

import torch

from pimm import DATASETS, MODELS, PREDICTORS
from pimm.diagnostics.inspect.views import VIEWS
from pimm.evaluation.predictor import Predictor


@DATASETS.register_module()
class Ramps(torch.utils.data.Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        series = torch.rand(()) + torch.rand(()) * torch.arange(4) / 4
        return {"past": series[:3], "next": series[3:]}


@MODELS.register_module()
class Forecaster(torch.nn.Module):
    def __init__(self, window: int = 3):
        super().__init__()
        self.linear = torch.nn.Linear(window, 1)

    def forward(self, batch):
        return {"loss": torch.nn.functional.mse_loss(self.linear(batch["past"]), batch["next"])}


@VIEWS.register_module()
def view_series(view, sample):
    if "past" in sample.fields:
        view.sizes.append(f"a series of {len(sample.fields['past'])}")


@PREDICTORS.register_module()
class SeriesPredictor(Predictor):
    def __init__(self, trained):
        self.model = trained.build_model()

    @classmethod
    def serves(cls, trained):
        return trained.cfg.model["type"] == "Forecaster"

    def __call__(self, past):
        return self.model.linear(torch.tensor(past)).item()

    def predict_files(self, inputs, output, args):
        for source in inputs:
            with output.writing(source.name, source) as path:
                path.write_text(json.dumps(self(json.loads(source.read_text()))))
        return 0
