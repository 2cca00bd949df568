import re

from tests.support import Net, train


def partly_frozen():
    model = Net()
    model.blocks[1].requires_grad_(False)
    return model


def test_it_counts_each_module(tmp_path):
    train(tmp_path / "run", model=dict(type=partly_frozen), hooks=[dict(type="ParameterCounter")], max_iter=1)
    log = (tmp_path / "run/train.log").read_text()
    assert "51 parameters, of which 30 train" in log
    assert re.search(r"blocks\.1 \(Sequential\) +21 +0 +41\.2%", log)
