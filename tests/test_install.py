"""Installed from a git URL, which builds the wheel, `pimm` runs the demo with no checkout in sight."""

import os
import shutil
import subprocess
import sys

from tests.support import ROOT, rows


def test_the_demo_runs_by_name_from_an_installed_copy(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for name in ("pimm", "configs"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "setup.py", "README.md"):
        shutil.copy(ROOT / name, source)
    for words in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All"]):
        subprocess.run(["git", *words], cwd=source, check=True, capture_output=True)
    pip = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-compile",
        "--target",
        site,
    ]
    subprocess.run([*pip, f"git+{source.as_uri()}"], check=True, capture_output=True)
    shutil.rmtree(source)
    assert {path.name for path in (ROOT / "pimm").rglob("*.*") if path.suffix != ".pyc"} <= {
        path.name for path in site.rglob("*.*")
    }
    assert {path.relative_to(ROOT) for path in (ROOT / "configs").rglob("*.*") if path.suffix != ".pyc"} == {
        path.relative_to(site / "pimm") for path in (site / "pimm/configs").rglob("*.*")
    }
    (tmp_path / "mine.py").write_text("import pimm\n_base_ = 'pimm::digits/point_cls.py'\nhome = pimm.__file__")
    environment = os.environ | {"PYTHONPATH": str(site)}
    for words in (["init", "project"], ["train", "--config-file", "mine.py", "--options", "save_path=run"]):
        result = subprocess.run([site / "bin/pimm", *words], env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
    assert str(site) in (tmp_path / "run/config.py").read_text() and (tmp_path / "project/my_model.py").exists()
    assert rows("run")[-1]["val/allAcc"] >= 0.95 and "report run" in result.stdout.splitlines()[-1]
