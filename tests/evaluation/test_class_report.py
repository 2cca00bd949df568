import csv

import torch

from pimm.evaluation.class_report import ClassReport


def test_an_ignored_class_has_no_part_in_the_means():
    report = ClassReport(dict(num_classes=3, ignore_index=0))
    report.add(torch.tensor([1, 1, 2, 0]), torch.tensor([0, 1, 2, 2]), 3, "A cloud")
    assert report.metrics() == dict(mIoU=0.75, mAcc=0.75, allAcc=2 / 3)
    assert [row[0] for row in report.rows()] == [1, 2]


def test_a_class_that_does_not_occur_does_not_lower_the_means():
    report = ClassReport(dict(names=["a", "=b", "absent", "invented"]))
    report.add(torch.tensor([0, 0, 1, 3]), torch.tensor([0, 0, 1, 1]), 4, "the test")
    assert report.metrics() == dict(mIoU=0.5, mAcc=0.75, allAcc=0.75)
    assert report.csv().splitlines()[2:4] == ["1,'=b,0.5,0.5,2", "2,absent,,,0"]
    assert report.confusion[1].tolist() == [0, 1, 0, 1]


def test_the_table_gives_each_class_s_codes_in_the_files():
    report = ClassReport(dict(names=["ground", "plants"]))
    report.add(torch.tensor([0, 1]), torch.tensor([0, 1]), 2, "scan")
    table = csv.DictReader(report.csv({1: -1, 2: 0, 3: 1, 5: 1}).splitlines())
    assert [row["codes"] for row in table] == ["2", "3 5"]
