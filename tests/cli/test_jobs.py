"""`pimm submit` and `pimm sweep`, here and on a real Slurm."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from pimm.checkpoint.weights import read_weights
from pimm.cli import main
from pimm.config.imports import in_snapshot
from pimm.jobs.grid import expand_grid
from pimm.jobs.slurm import minutes_of
from pimm.jobs.snapshot import take_snapshot
from pimm.jobs.task import SlurmTask
from pimm.utils.errors import ConfigError
from tests.cli.test_processes import HOOK, SETTINGS
from tests.slurm import needs_slurm, output_of, running_slurm, wait_until
from tests.support import CONFIG, ROOT, Points, assert_same, train

pytest.importorskip("submitit")
SWEEP = ["sweep", "--config-file", "c.py", "--options", "save_path=my sweep", "seed=1"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch, isolated):
    (tmp_path / "my prøject").mkdir()
    monkeypatch.chdir(tmp_path / "my prøject")
    monkeypatch.delitem(sys.modules, "gate_hook", raising=False)
    Path("c.py").write_text(CONFIG)
    Path("gate_hook.py").write_text(HOOK)
    Path("gated.py").write_text(f"_base_ = 'c.py'\nfrom tests.support import Points\n{SETTINGS}num_worker = 0")


def straight(**changes):
    return train("straight", seed=0, epoch=8, data=dict(train=dict(type=Points, augment=True)), **changes)


def start_when_requeued(job):
    wait_until(lambda: "PENDING" in output_of("squeue", "--noheader", "--format=%T", f"--jobs={job}"))
    time.sleep(2)  # slurmd refuses to launch a job within the second in which it ended that job.
    output_of("scontrol", "update", f"JobId={job}", "StartTime=now")  # Slurm would hold it for two minutes.


def job_output():
    return "".join(path.read_text() for path in Path("exp/jobs").glob("*/*_log.out"))


def test_a_dry_run_prints_the_script_and_writes_nothing(capsys, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("WANDB_API_KEY", "")
    flags = "--num-gpus 2 --num-machines 2 --time 1-02 --partition big --sbatch mem=64G exclusive --dry-run"
    options = ["device=auto", "num_worker=6", "wandb_key=very-secret", "wandb_run_name=$(a)\nb"]
    assert main(["submit", "--config-file", "c.py", *flags.split(), "--options", *options]) == 0
    script = capsys.readouterr().out
    expected = "nodes=2 gpus-per-node=2 cpus-per-task=5 time=1560 partition=big mem=64G exclusive signal=USR1@120"
    assert all(f"#SBATCH --{option}\n" in script for option in expected.split()), script
    assert "resume=auto" in script and "very-secret" not in script and not Path("exp").exists()
    assert [line.split()[0] for line in script.splitlines() if line[:1] not in "#"] == ["export", "export", "srun"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--options optimizer.type=SDG", "Did you mean 'SGD'"),
        ("--num-gpus 3", "batch_size=4 is the total over 3 ranks"),
        ("--options overwrite=True", "afresh at each requeue"),
        ("--options save_path=new resume=True", "new holds no checkpoint"),
        ("--options save_path=old", "already holds a run"),
        ("--time soon", "must read like"),
        ("--time 2", "leaves no time to train"),
        ("--max-requeues -1", "must be at least 0"),
        ("--sbatch ntasks=4", "Use --num-gpus"),
    ],
)
def test_mistakes_are_found_before_the_queue(flags, message, capsys):
    Path("old").mkdir()
    Path("old/run.json").write_text("{}")
    assert main(["submit", "--config-file", "c.py", "--dry-run", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_snapshot_copies_a_clone_s_configs_links_data_and_leaves_installed_packages(tmp_path):
    Path("data").mkdir()
    (installed := tmp_path / "module/site-packages").mkdir(parents=True)
    sys.path.append(str(installed))
    take_snapshot(job_dir := Path("job").absolute(), [os.getcwd()])
    config = in_snapshot(ROOT / "configs/digits/point_cls.py", job_dir / "code")
    assert config.is_file() and config.resolve() == config
    assert in_snapshot(Path("data"), job_dir / "code").resolve() == Path("data").absolute()
    assert not in_snapshot(installed, job_dir / "code").exists()


def test_a_job_that_is_cancelled_while_it_saves_does_not_requeue(capfd):
    script = "trap '' USR1; trap 'exit 138' TERM; kill -USR1 $PPID; sleep 0.2; kill $PPID; while :; do sleep 0.1; done"
    with pytest.raises(SystemExit, match="138"):
        SlurmTask(["sh", "-c", script])()
    assert "larger --save-seconds" in capfd.readouterr().err


def test_times_are_read_as_slurm_reads_them():
    assert list(map(minutes_of, ["90", "5:01", "4:00:00", "2-1", "0-1:30", "1-0:0:1"])) == [90, 6, 240, 2940, 90, 1441]


def test_a_run_s_name_does_not_depend_on_how_the_grid_is_typed():
    names = [point.name for point in expand_grid(["seed=0,1", "optimizer.lr=1e-3"])]
    assert names == ["optimizer.lr=0.001,seed=0", "optimizer.lr=0.001,seed=1"]
    assert names == [point.name for point in expand_grid(["optimizer.lr=0.001", "seed=0, 1"])]
    odd = expand_grid(["x=[1,2],'../a b','../a/b'"])
    assert odd[0].options == ["x=[1,2]"] and len({point.name for point in odd}) == 3
    assert not any("/" in point.name for point in odd)
    for words in (["x=1,1"], ["x"], ["x=1", "x=2"], ["save_path=a,b"]):
        with pytest.raises(ConfigError):
            expand_grid(words)


def test_a_sweep_checks_every_config_before_it_starts_any(capsys):
    assert main([*SWEEP, "--grid", "optimizer.type=SGD,SDG", "epoch=1,2"]) == 2
    assert "2 of 4 runs would fail" in capsys.readouterr().err and not Path("my sweep").exists()
    assert main([*SWEEP, "--grid", "epoch=1,2", "--time", "30"]) == 2
    assert "only with --slurm" in capsys.readouterr().err


@pytest.mark.slow
def test_a_sweep_goes_on_where_it_was_and_ends_with_a_table_and_a_report(capfd):
    words = ["sweep", "--config-file", "gated.py", "--grid", "optimizer.lr=0.1,1e30,0.05"]
    first = subprocess.Popen([sys.executable, "-m", "pimm", *words], env=os.environ | {"PYTHONPATH": str(ROOT)})
    wait_until(Path("pid0").exists)
    first.send_signal(signal.SIGTERM)
    wait_until(Path("signalled0").exists)
    Path("open").touch()
    assert first.wait(100) == 143 and len(list(Path("my run").glob("*/run.json"))) == 1
    assert main(words) == 1
    output = capfd.readouterr().out
    assert "Resuming from" in output and re.search(r"0\.1 +finished +24 .*\n1e30 +failed .*\n0\.05 +finished", output)
    assert_same(read_weights("my run/optimizer.lr=0.1"), straight())
    assert "optimizer.lr=0.05" in Path("my run/report.html").read_text()
    assert main([*words[:-1], "optimizer.lr=0.05,0.1"]) == 0 and "Run 1 of" not in capfd.readouterr().out
    assert main([*words, "--options", "batch_size=2"]) == 2 and "with another batch_size" in capfd.readouterr().err
    assert main([*words, "--options", "epoch=7"]) == 2 and "only be made longer" in capfd.readouterr().err


@needs_slurm
def test_a_job_runs_the_submitted_code_saves_requeues_and_resumes(capsys, monkeypatch):
    with running_slurm():
        monkeypatch.setenv("SLURM_JOB_ID", "999")  # As in a shell of `srun --pty`, whose settings would fail the job.
        monkeypatch.setenv("SLURM_MEM_PER_CPU", "1000000")
        assert main(["submit", "--config-file", "gated.py", "--sbatch", "hold"]) == 0
        job = re.search(r"Submitted job (\d+)", capsys.readouterr().out)[1]
        Path("gate_hook.py").write_text("raise SystemExit('edited since')")
        Path("gated.py").write_text("half an edit (")
        Path("c.py").unlink()
        output_of("scontrol", "release", job)
        wait_until(lambda: Path("pid0").exists() or not output_of("squeue", "--noheader"))
        output_of("scancel", "--signal=USR1", job)
        wait_until(lambda: Path("signalled0").exists() or not output_of("squeue", "--noheader"))
        Path("open").touch()
        assert Path("signalled0").exists(), job_output()
        start_when_requeued(job)
        output_of("scontrol", "release", job)
        wait_until(lambda: not output_of("squeue", "--noheader"))
        assert output_of("squeue", "--noheader", "--states=all", "--format=%T") == "COMPLETED\n", job_output()
    assert "Stopped by SIGUSR1 after step 4" in job_output()
    assert_same(read_weights("my run"), straight())


@pytest.mark.slow
@needs_slurm
def test_two_ranks_save_at_a_real_time_limit_into_object_storage(capsys, bucket):
    flags = ["--num-gpus", "2", "--time", "3", "--save-seconds", "70", "--options", f"save_path={bucket}/run"]
    with running_slurm():
        assert main(["submit", "--config-file", "gated.py", *flags, "num_worker=2"]) == 0
        job = re.search(r"Submitted job (\d+)", capsys.readouterr().out)[1]
        wait_until(lambda: Path("signalled0").exists() or not output_of("squeue", "--noheader"))
        Path("open").touch()
        assert Path("signalled0").exists(), job_output()
        start_when_requeued(job)
        shutil.rmtree(os.environ["PIMM_CACHE"])
        wait_until(lambda: not output_of("squeue", "--noheader"))
    assert job_output().count("cpu on 2 ranks") == 2 and "Stopped by SIGUSR1" in job_output(), job_output()
    assert_same(read_weights(f"{bucket}/run"), straight(), tolerance=1e-5)
    written = [path for path in Path("exp/jobs").glob("*/*") if path.is_file()]
    assert not [path for path in written if os.environ["AWS_SECRET_ACCESS_KEY"].encode() in path.read_bytes()]


@pytest.mark.slow
@needs_slurm
def test_a_sweep_as_an_array_sends_no_run_twice(capsys):
    words = [*SWEEP, "--grid", "optimizer.lr=0.1,0.2", "--slurm"]
    with running_slurm():
        assert main([*words, "--num-gpus", "1", "--options", "device=auto"]) == 2
        assert "add --options device=cpu" in capsys.readouterr().err
        assert main([*words, "--no-wait", "--max-parallel", "1"]) == 0
        assert main(words) == 0
    output = capsys.readouterr().out
    assert output.count("Submitted 2 runs") == 1 and len(re.findall(r"finished +6 ", output)) == 2
    assert [run["job"][-2:] for run in json.loads(Path("my sweep/sweep.json").read_text())["runs"].values()] == [
        "_0",
        "_1",
    ]
    assert_same(read_weights("my sweep/optimizer.lr=0.1"), train("straight"))
