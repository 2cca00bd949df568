"""The three sinks hold the same values. Each is read back with its own library."""

import io
import json
import logging
import math
import os
import pty
import shutil
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pimm import HookBase
from pimm.cli import main
from pimm.writers import dispatch
from pimm.writers.jsonl import JsonlSink
from pimm.writers.tensorboard import TensorBoardSink
from tests.support import CONFIG, hooks, rows, run_ranks, scalars, train, train_until


class Varied(HookBase):
    def after_step(self):
        step = self.trainer.global_step
        self.trainer.log({'odd "tag" 100% é': np.float32(step), "int": step, "tensor": torch.tensor([step / 2])})

    def after_epoch(self):
        self.trainer.writer.add_scalar("by_epoch", 0.5, self.trainer.epoch + 1)


def wandb_records(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    records = []
    for path in sorted(folder.glob("wandb/*run-2*/*.wandb")):
        data, at, payload = path.read_bytes(), 7, b""
        while at + 7 <= len(data):  # LevelDB's log format: blocks of 32 KiB, holding parts of records.
            if (room := 2**15 - at % 2**15) < 7:
                at += room
                continue
            size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
            payload, at = payload + data[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4):
                records.append(Record.FromString(payload))
                payload = b""
    return records


def wandb_rows(folder):
    items = (record.history.item for record in wandb_records(folder) if record.HasField("history"))
    found = [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row} for row in items]
    return [{key: value for key, value in row.items() if not key.startswith("_")} for row in found]


def test_all_sinks_agree_across_a_resume(tmp_path):
    changes = dict(hooks=hooks(dict(type=Varied)), enable_wandb=True, wandb_run_name="mine")
    train_until(4, tmp_path, **changes)
    train(tmp_path, resume=True, **changes)
    logged, board = rows(tmp_path), scalars(tmp_path)
    assert [row["step"] for row in logged] == [1, 2, 3, 4, 5, 6]
    assert board.pop("by_epoch") == [(1, 0.5), (2, 0.5)] and logged[2]["by_epoch"] == 0.5
    assert set(board) == set(logged[-1]) - {"step", "by_epoch"}
    for tag, points in board.items():
        assert points == [(row["step"], np.float32(row[tag])) for row in logged if tag in row]
    assert list({row["step"]: row for row in wandb_rows(tmp_path)}.values()) == logged
    runs = [record.run for record in wandb_records(tmp_path) if record.HasField("run")]
    assert {(run.run_id, run.display_name) for run in runs} == {(runs[0].run_id, "mine")} and len(runs) >= 2
    metrics = [record.metric for record in wandb_records(tmp_path) if record.HasField("metric")]
    assert any(metric.glob_name == "*" and metric.step_metric == "step" for metric in metrics)


class Pictures(HookBase):
    def after_train(self):
        from matplotlib.figure import Figure

        writer, figure = self.trainer.writer, Figure((1, 1))
        writer.add_image("image", torch.rand(3, 4, 5), 7)
        writer.add_images("images", np.zeros((2, 4, 4, 1), np.uint8), 7, dataformats="NHWC")
        writer.add_figure("figure", figure, 7)
        writer.add_video("video", torch.rand(1, 3, 3, 8, 8), 7)
        writer.add_histogram("histogram", torch.arange(9.0), 7)
        writer.add_text("text", "<b>hello</b>", 7)
        writer.add_scalars("pair", {"a": 1, "b": float("nan")}, 7)
        self.trainer.log({"huge": 1e300, "endless": math.inf})


def test_media_and_values_that_are_not_finite(tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    import wandb

    wandb.teardown()
    try:
        train(tmp_path, hooks=hooks(dict(type=Pictures)), use_wandb=True)
    finally:
        wandb.teardown()
    assert "W&B has no login" in caplog.text and "failed" not in caplog.text
    events = EventAccumulator(str(tmp_path)).Reload()
    assert sorted(events.Tags()["images"]) == ["figure", "image", "images", "video"]
    assert (events.Images("image")[0].step, events.Images("image")[0].width) == (7, 5)
    assert events.Histograms("histogram")[0].histogram_value.sum == 36
    assert events.Tensors("text/text_summary")[0].tensor_proto.string_val == [b"<b>hello</b>"]
    last = rows(tmp_path)[-1]
    assert [last[tag] for tag in ("pair/a", "pair/b", "huge", "endless")] == [1, None, 1e300, None]
    kinds = {value for row in wandb_rows(tmp_path) for key, value in row.items() if key.endswith("._type")}
    assert kinds == {"image-file", "video-file", "histogram", "html-file"}


def test_the_key_is_written_nowhere(tmp_path, monkeypatch, capfd):
    key = "0123456789abcdef" * 2 + "fedcba98"
    (tmp_path / "c.py").write_text(CONFIG)
    words = ["train", "--config-file", "c.py", "--options", f"wandb_key={key}", "use_wandb=True", "save_path=run"]
    monkeypatch.setattr(sys, "argv", ["pimm", *words])
    monkeypatch.setenv("WANDB_API_KEY", "")
    assert main(words) == 0 and main([*words, "epoch=x"]) == 2 and main([*words[:3], f"wandb_key={key}"]) == 2
    assert wandb_rows(tmp_path / "run") and key not in "".join(capfd.readouterr())
    assert [
        path for path in (tmp_path / "run").rglob("*") if path.is_file() and key.encode() in path.read_bytes()
    ] == []


def test_a_failing_sink_is_reported_and_training_goes_on(tmp_path, monkeypatch):
    def full(self, rows):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(TensorBoardSink, "write_rows", full)
    assert train(tmp_path).global_step == len(rows(tmp_path)) == 6
    log = (tmp_path / "train.log").read_text()
    assert log.count("Writing to TensorBoard failed") == 1 and "TensorBoard is incomplete" in log


def test_rows_reach_the_disk_from_another_thread_while_training(tmp_path, monkeypatch):
    written, write = threading.Event(), JsonlSink.write_rows

    def noting(self, rows):
        write(self, rows)
        if threading.current_thread() is not threading.main_thread():
            written.set()

    class Waits(HookBase):
        def before_step(self):
            self.trainer.sync.sync_next_step()
            if self.trainer.global_step == 2:
                assert written.wait(30)
                self.seen = rows(tmp_path)

    monkeypatch.setattr(JsonlSink, "write_rows", noting)
    assert [row["step"] for row in train(tmp_path, hooks=hooks(dict(type=Waits))).hooks[-1].seen] == [1]


def test_a_pipe_gets_few_plain_lines_and_the_file_all(tmp_path, capsys):
    started = time.monotonic()
    train(tmp_path, max_iter=300, batch_size=1, hooks=hooks()[:2])
    shown = capsys.readouterr().out
    assert 1 <= shown.count("Train:") <= 2 + 3 * (time.monotonic() - started) and "\x1b" not in shown
    assert (tmp_path / "train.log").read_text().count("Train:") == 300


@pytest.mark.parametrize("change", [("disabled", True), ("level", logging.NOTSET)])
def test_a_run_speaks_after_the_program_has_configured_logging(tmp_path, change):
    train(tmp_path / "first")
    setattr(logging.getLogger("pimm"), *change)
    train(tmp_path / "second")
    assert "Time: " in (tmp_path / "second/train.log").read_text()


class Redraw(HookBase):
    def after_step(self):
        self.trainer.logger.info("[red]text[/red] \x1b[2J")
        self.trainer.metrics.logs.dispatcher.console.refresh()


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_terminal_gets_a_bar(tmp_path, monkeypatch):
    import rich

    reading, writing = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    monkeypatch.setattr(rich, "_console", None)
    monkeypatch.setattr(dispatch, "_INTERVAL", 1e3)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.FileIO(writing, "w"), "utf-8"))
    chunks = []
    thread = threading.Thread(target=lambda: chunks.extend(iter(lambda: read_or_end(reading), b"")))
    thread.start()
    try:
        train(tmp_path, hooks=[*hooks()[:2], dict(type=Redraw)])
    finally:
        sys.stdout.close()
        thread.join()
    shown = b"".join(chunks).decode()
    assert all(
        words in shown for words in ("Epoch 2/2", "5/6", "loss ", "steps/s", " left", "[red]text[/red] \\x1b[2J")
    )
    assert shown.count("Train:") == 1  # The last, which takes the bar's place.


def read_or_end(descriptor):
    try:
        return os.read(descriptor, 4096)
    except OSError:
        return b""


def test_tensorboard_s_reader_forgets_what_lies_beyond_a_resume_in_another_folder(tmp_path):
    train("first", hooks=hooks(every_n_steps=2, keep_last=9))
    shutil.copytree("first", "second")
    for path in Path("second").glob("events.*"):  # As after a copy that renames, so that nothing can be cut.
        path.rename(f"{path}.copy")
    train("second", resume=True, weight="second/model/step_2.pth")
    assert scalars("second") == scalars("first")


def test_an_offline_resume_is_marked_as_one(tmp_path):
    train_until(2, tmp_path, use_wandb=True)
    train(tmp_path, use_wandb=True, resume=True)
    assert [record.run for record in wandb_records(tmp_path) if record.HasField("run")][-1].resume


class FlakyWandb(BaseHTTPRequestHandler):
    """Answers what starting a run asks, until the server `is_down`."""

    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        bucket = dict(id="1", name="run", displayName="run", project=dict(id="1", name="pimm", entity=dict(name="me")))
        data = dict(upsertBucket=dict(bucket=bucket), viewer=dict(id="1", entity="me", username="me"), model=None)
        self.send_response(503 if self.server.is_down else 200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(dict(data=data)).encode())

    def log_message(self, *args):
        pass


@pytest.mark.parametrize("is_down", [True, False], ids=["from-the-start", "in-mid-run"])
def test_an_outage_of_wandb_neither_drops_it_nor_holds_up_the_exit(tmp_path, monkeypatch, caplog, is_down):
    import wandb

    class Outage(HookBase):
        def before_train(self):
            server.is_down = True

    server = ThreadingHTTPServer(("127.0.0.1", 0), FlakyWandb)
    server.is_down = is_down
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
    for name, value in dict(WANDB_MODE="online", WANDB_API_KEY="0" * 40, HOME=str(tmp_path)).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("pimm.writers.wandb._START_SECONDS", 2 if is_down else 30)
    monkeypatch.setattr("pimm.writers.wandb._FINISH_SECONDS", 1)
    wandb.teardown()
    try:
        train(tmp_path, use_wandb=True, hooks=hooks(dict(type=Outage)))
    finally:
        wandb.teardown()
        server.shutdown()
    assert ("recorded offline" in caplog.text) == is_down and "goes on without it" not in caplog.text
    assert [row["step"] for row in wandb_rows(tmp_path)] == [1, 2, 3, 4, 5, 6]


def reduced_in_tables_of_any_size():
    from pimm.utils import comm
    from pimm.writers.reduce import RowReducer

    draws = np.random.default_rng(comm.get_rank()).random((50, 2)).tolist()
    logged = [{"loss": tuple(pair)} for pair in draws]
    assert RowReducer().reduce(logged) == [RowReducer().reduce([row])[0] for row in logged]


def test_a_mean_over_ranks_does_not_depend_on_when_it_is_taken():
    run_ranks(3, reduced_in_tables_of_any_size)


def test_a_run_counts_as_finished_only_once_its_last_row_is_written(monkeypatch):
    from pimm.engines.run.folder import RunDir

    update, written = RunDir.update, []

    def noting(run_dir, entries):
        if entries.get("status") == "finished":
            written.extend(rows("run"))
        update(run_dir, entries)

    monkeypatch.setattr(RunDir, "update", noting)
    train("run")
    assert written == rows("run") and written[-1]["step"] == 6
