"""A step of each real job on one device: pimm beside a hand-written loop, with the peak of the device's memory.

pimm logs every step. The loop logs nothing, and has pimm's model, optimizer and batches. On CUDA both use bfloat16.
"""

import argparse
import itertools
import time
from functools import partial

import torch

from benchmarks import fine_tuning, segmentation_job, video_job
from benchmarks.harness import compare, note_result, quiet_folder, report
from benchmarks.slices import logging_hooks
from pimm.config import make_config
from pimm.engines.train import build_trainer

WARM_STEPS = 3


def segmentation(folder, args):
    segmentation_job.write_rooms(folder, 4 * args.voxels)
    return segmentation_job.job(folder, args.voxels) | dict(num_worker=args.workers)


def chat(folder, args):
    return fine_tuning.pimm_settings(folder, "full", args.tokens)


def video(folder, args):
    video_job.write_job(folder, args.width)
    return video_job.pimm_settings(folder, args.side) | dict(num_worker=args.workers)


JOBS = {"ptv3": segmentation, "chat": chat, "video": video}


class Stopwatch:
    """Times the steps after the warm-up, and waits for the device only at their start and their end."""

    def __init__(self, steps, device):
        self.last_step = WARM_STEPS + steps
        self.backend = torch.get_device_module(device)
        self.steps_done = 0
        self.readings = []

    def end_step(self, *_):
        self.steps_done += 1
        if self.steps_done in (WARM_STEPS, self.last_step):
            self.backend.synchronize()
            self.readings.append(time.perf_counter())


def by_hand(trainer, stopwatch):
    model = trainer.module.train()
    for step in itertools.islice(trainer.feed.steps(0, 0), stopwatch.last_step):
        trainer.optimizer.zero_grad()
        with trainer.autocast():
            loss = model(trainer.to_device(step.micro_batches[0].data))["loss"]
        loss.backward()
        if trainer.cfg.clip_grad:
            torch.nn.utils.clip_grad_norm_(model.parameters(), trainer.cfg.clip_grad)
        trainer.optimizer.step()
        trainer.scheduler.step()
        stopwatch.end_step()
    trainer.close()


def in_pimm(trainer, stopwatch):
    trainer.train()


def timed(train, settings, args, peaks):
    stopwatch = Stopwatch(args.steps, args.device)
    changes = dict(device=args.device, max_iter=stopwatch.last_step, save_checkpoints=False)
    if args.device == "cuda":
        changes |= dict(enable_amp=True, amp_dtype="bfloat16")
        torch.cuda.reset_peak_memory_stats()
    with quiet_folder() as folder:
        changes |= dict(save_path=f"{folder}/run", hooks=logging_hooks(stopwatch.end_step, 0))
        train(build_trainer(make_config(settings | changes)), stopwatch)
    if args.device == "cuda":
        peaks[train.__name__] = torch.cuda.max_memory_allocated() / 1e9
    start, end = stopwatch.readings
    return (end - start) / args.steps


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--voxels", type=int, default=100_000, help="in a step of ptv3")
    parser.add_argument("--tokens", type=int, default=4096, help="in a step of chat")
    parser.add_argument("--side", type=int, default=256, help="of a clip, in pixels")
    parser.add_argument("--width", type=int, default=1024, help="of the video transformer")
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args(argv)
    peaks = {}
    with quiet_folder() as folder:
        settings = JOBS[args.job](folder, args)
        rivals = {"hand-written loop": by_hand, "pimm": in_pimm}
        timers = {name: partial(timed, train, settings, args, peaks) for name, train in rivals.items()}
        seconds = compare(timers, args.rounds, warmup=0)
    report(f"A step of {args.job}", seconds, "pimm at most 1.02x")
    if peaks:
        note_result(f"Peak memory of {args.job}", f"{peaks['in_pimm']:.1f} GB, and {peaks['by_hand']:.1f} GB by hand")


if __name__ == "__main__":
    main()
