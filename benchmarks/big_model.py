"""A rank's peak memory while a Llama is built and loaded on four ranks, as a share of the model's size.

The peak is the kernel's high-water mark of resident memory, less what the process held after a tiny model of the same
kind had been through the same path. Export runs in one process and maps files, so there only anonymous memory counts.
"""

import argparse
import multiprocessing
import os
import tempfile
import threading
from pathlib import Path

import torch

from benchmarks.harness import quiet_folder
from pimm.cli import main as pimm
from pimm.config import make_config
from pimm.engines.train import Trainer
from pimm.utils import comm

RANKS = 4
PRELOADED = ["torch.distributed.fsdp", "pimm.engines.train", "peft", "transformers.models.llama.modeling_llama"]


class Tokens:
    def __len__(self):
        return RANKS

    def __getitem__(self, index):
        return {"input_ids": torch.arange(8) + index}


def llama(width, layers):
    sizes = dict(hidden_size=width, intermediate_size=3 * width, num_attention_heads=8, num_hidden_layers=layers)
    return dict(model_type="llama", vocab_size=2048, **sizes)


def config(folder, case, init):
    """`folder` holds a pretrained model, and the run that the case "new weights" leaves."""
    folder = Path(folder)
    model = dict(type="HuggingFaceCausalLM", pretrained=str(folder / "pretrained"))
    if case == "new weights":
        model = dict(type="HuggingFaceCausalLM", config=llama(*torch.load(folder / "sizes.pt")))
    run = dict(model=model, data=dict(train=dict(type="benchmarks.big_model.Tokens"), collate="TokenCollator"))
    run |= dict(optimizer=dict(type="SGD", lr=0.1), epoch=1, batch_size=RANKS, num_worker=0, device="cpu", seed=0)
    if case == "weight=":
        run["weight"] = str(folder / "run")
    elif case == "resumed" or (case == "pretrained" and init):
        run |= dict(save_path=str(folder / "run"), resume=case == "resumed")
    return make_config(run | dict(parallel=dict(strategy="fsdp2", init=init)))


def status(field):
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


def rank_main(rank, store, folders, case, init, peaks):
    torch.set_num_threads(1)
    os.environ["RANK"] = str(rank)
    with quiet_folder():
        torch.distributed.init_process_group("gloo", f"file://{store}/store", rank=rank, world_size=RANKS)
        for folder in folders:
            Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
            before = status("VmRSS")
            trainer = Trainer(config(folder, case, init))
            peak = status("VmHWM") - before
            trainer.train() if case == "pretrained" and init else trainer.close()
        peaks.put(peak)
        comm.synchronize()
    os._exit(0)


def export_main(folders, peaks):
    with quiet_folder():
        for folder in folders:
            seen, done = [status("RssAnon")], threading.Event()

            def watch(seen=seen, done=done):
                while not done.wait(0.002):
                    seen.append(status("RssAnon"))

            threading.Thread(target=watch, daemon=True).start()
            if pimm(["export", f"{folder}/run", f"{folder}/exported"]):
                os._exit(1)
            done.set()
    peaks.put(max(seen) - seen[0])


def peak_of(target, arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    peaks = context.SimpleQueue()
    processes = [context.Process(target=target, args=(*given, peaks)) for given in arguments]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise RuntimeError("A process failed.")
    return max(peaks.get() for _ in processes)


def main(argv=None):
    import transformers

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=16)
    args = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as tiny, tempfile.TemporaryDirectory() as full, quiet_folder() as store:
        for folder, sizes in ((tiny, (128, 1)), (full, (args.width, args.layers))):
            model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**llama(*sizes)))
            model.save_pretrained(f"{folder}/pretrained")
            torch.save(sizes, f"{folder}/sizes.pt")
        whole, shares = sum(parameter.nbytes for parameter in model.parameters()), {}
        del model
        for case, init in [
            ("new weights", None),
            *((case, "meta") for case in ("new weights", "pretrained", "resumed", "weight=")),
        ]:
            rendezvous = tempfile.mkdtemp(dir=store)
            ranks = [(rank, rendezvous, [tiny, full], case, init) for rank in range(RANKS)]
            shares[f"{case}, init={init}"] = peak_of(rank_main, ranks) / whole
        shares["pimm export"] = peak_of(export_main, [([tiny, full],)]) / whole
    print(f"\nPeak memory of a rank, over the model's {whole / 1e6:.0f} MB  [target: under 0.40 with init=meta]")
    for name, share in shares.items():
        print(f"  {name:<36}{share:>7.2f}")


if __name__ == "__main__":
    main()
