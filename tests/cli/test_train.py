"""Exit statuses and messages of `pimm train`, without starting a process."""

import json
import re
from pathlib import Path

import pytest

from pimm.cli import main
from pimm.engines.defaults import default_argument_parser, default_config_parser, default_setup
from pimm.engines.train import TRAINERS
from tests.support import CONFIG, rows


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        (None, [], "'c.py' does not exist"),
        ("a = 1\nb = (", [], "c.py, line 2"),
        ("a = 1\n\nb = c", [], "c.py, line 3: NameError"),
        ("_base_ = 'c.py'", [], "_base_ forms a cycle"),
        ("_base_ = 'absent.py'", [], "'absent.py' does not exist"),
        ("", [], "no 'model'"),
        (CONFIG, ["optimizer.lrr=1"], "optimizer (SGD): unknown argument 'lrr'. Did you mean 'lr'?"),
        (CONFIG, ["optimizer.lr=-1"], "optimizer (SGD): Invalid learning rate"),
        (CONFIG, ["optimizer.lr=fast"], "optimizer (SGD)"),
        (CONFIG, ["optimizer.type=Adamw"], "Did you mean 'AdamW'?"),
        (CONFIG, ["epochs=3"], "Did you mean 'epoch'?"),
        (CONFIG, ["epoch=ten"], "epoch='ten' must be an integer"),
        (CONFIG, ["data.train.size=0"], "data.train (Points): the dataset is empty"),
        (CONFIG, ["model.droput=1"], "model (Net): unknown argument 'droput'"),
        (
            CONFIG,
            ["hooks.1.warmup_iters=1"],
            "hooks[1] (IterationTimer): unknown argument 'warmup_iters'. Did you mean",
        ),
        (CONFIG, ["hooks.CheckpointSaver.keep_last=0"], "hooks[3] (CheckpointSaver): keep_last=0"),
        (CONFIG, ["hooks.1.type=IterTimer"], "hooks[1]: unknown type 'IterTimer'"),
        (CONFIG, ["hooks=[dict(type=ClsEvaluator)]"], "no data.val"),
        (CONFIG, ["custom_imports.imports=absent"], "cannot import 'absent'"),
        (CONFIG, ["device=cuda:99"], "needs GPU 99"),
        (CONFIG, ["weight=absent.pth"], "'absent.pth' do not exist"),
        (CONFIG, ["save_path=c.py"], "is a file"),
        (CONFIG, ["--num-gpu", "2"], "Did you mean '--num-gpus'?"),
        (CONFIG, ["seed=1", "--num-machines", "2"], "needs --dist-url"),
    ],
)
def test_mistakes_exit_with_2_and_make_no_folder(tmp_path, capsys, text, options, words):
    if text is not None:
        Path("c.py").write_text(text)
    assert main(["train", "--config-file", "c.py", *(["--options", *options] if options else [])]) == 2
    message = capsys.readouterr().err
    assert words in message and "Traceback" not in message and len(message.splitlines()) <= 3
    assert {path.name for path in tmp_path.iterdir()} <= {"c.py"}


def test_a_failed_sample_is_a_short_message_with_the_user_s_own_frames(capsys):
    Path("c.py").write_text(CONFIG)
    assert main(["train", "c.py", "--options", "data.train.broken=[3]", "save_path=run"]) == 1
    message = capsys.readouterr().err
    assert "Sample 3 failed to load: OSError: unreadable file 3" in message
    assert re.findall(r'File ".*?(\w+\.py)"', message) == ["support.py"]
    assert "Traceback" in Path("run/train.log").read_text()


def test_an_error_in_the_user_s_code_keeps_its_traceback(capsys):
    Path("c.py").write_text(CONFIG + "class Broken(Net):\n    forward = lambda *_: 1 / 0\nmodel = dict(type=Broken)")
    assert main(["train", "c.py"]) == 1
    assert re.search("Traceback.*c.py.*ZeroDivisionError", capsys.readouterr().err, re.DOTALL)


def test_a_stray_setting_gets_a_hint(capsys):
    Path("c.py").write_text(CONFIG)
    assert main(["train", "c.py", "epoch=1"]) == 2
    assert "--options epoch=1" in capsys.readouterr().err


def test_a_run_and_its_folder(capsys):
    Path("c.py").write_text(CONFIG)
    words = ["train", "--config-file", "c.py", "--options", "save_path=my run", "--options", "epoch=3"]
    assert main(words) == 0 and len(rows("my run")) == 9
    output = capsys.readouterr().out
    assert "Plan: 9 steps in 3 rounds, SGD, learning rate 0.1" in output
    assert "model_last.pth (the last, live weights)" in output
    assert output.endswith("report 'my run'\n")
    record = json.loads(Path("my run/run.json").read_text())
    assert (record["format_version"], record["status"], record["step"], record["threads"]) == (3, "finished", 9, 1)
    assert main([*words, "resume=True"]) == 0 and "is finished" in capsys.readouterr().out


def test_a_script_in_pointcept_s_style():
    Path("c.py").write_text(CONFIG)
    args = default_argument_parser().parse_args(["--config-file", "c.py", "--options", "save_path=run"])
    cfg = default_setup(default_config_parser(args.config_file, args.options))
    TRAINERS.build(dict(type=cfg.train.type, cfg=cfg)).train()
    assert len(rows("run")) == 6 and cfg.batch_size_per_gpu == 4


def test_a_run_s_folder_alone_resumes_it_from_another_directory(monkeypatch):
    Path("c.py").write_text(CONFIG)
    assert main(["train", "c.py", "--options", "save_path=run"]) == 0
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert main(["train", "../run", "--options", "resume=True", "max_iter=8"]) == 0
    assert len(rows("../run")) == 8
    assert "Train: [3/3][2/2]" in Path("../run/train.log").read_text()
