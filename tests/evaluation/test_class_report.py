import torch

from pimm.evaluation.class_report import ClassReport


def test_an_ignored_class_has_no_part_in_the_means():
    report = ClassReport(dict(num_classes=3, ignore_index=0))
    report.add(torch.tensor([1, 1, 2, 0]), torch.tensor([0, 1, 2, 2]), 3, "A cloud")
    assert report.figures() == dict(mIoU=0.75, mAcc=0.75, allAcc=2 / 3)
    assert [row[0] for row in report.rows()] == [1, 2]
