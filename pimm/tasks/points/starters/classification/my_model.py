"""A model takes one dict and returns one dict that holds `loss`, a mean. Its other scalars are logged."""

from torch import Tensor, nn

from pimm import MODELS


@MODELS.register_module()
class MyClassifier(nn.Module):
    """A small MLP on points of the plane."""

    def __init__(self, num_classes: int, width: int = 64) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(2, width), nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, num_classes)
        )

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        logits = self.layers(batch["point"])
        return {
            "loss": nn.functional.cross_entropy(logits, batch["category"]),
            "accuracy": (logits.argmax(dim=1) == batch["category"]).float().mean(),
            "cls_logits": logits,  # ClsEvaluator and ClsTester score these.
        }
