"""The same training in each trainer: SGD over ready batches, with loss and rate sent to TensorBoard `every` steps.

Each imports its library itself, so that start-up can be measured too. The peers run without progress bars and, unlike
pimm, without checkpoints.
"""

import torch

from benchmarks.workload import RATE, settings


class Ready(torch.utils.data.DataLoader):
    """For the trainers that want a `DataLoader`: one that costs no more than the list does."""

    def __iter__(self):
        return iter(self.dataset)


def _device(batches):
    return batches[0]["x"].device.type


def _sgd(model):
    return torch.optim.SGD(model.parameters(), RATE, fused=next(model.parameters()).is_cuda or None)


def bare(model, batches, every=None, folder=None):
    optimizer = _sgd(model)
    for batch in batches:
        optimizer.zero_grad()
        model(batch)["loss"].backward()
        optimizer.step()


def summary_writer(model, batches, every, folder):
    from torch.utils.tensorboard import SummaryWriter

    optimizer = _sgd(model)
    with SummaryWriter(folder) as writer:
        for step, batch in enumerate(batches, 1):
            optimizer.zero_grad()
            loss = model(batch)["loss"]
            loss.backward()
            optimizer.step()
            if step % every == 0:
                writer.add_scalar("loss", loss.item(), step)
                writer.add_scalar("lr", RATE, step)


def pimm(model, batches, every, folder):
    from pimm.config import default_hooks, make_config
    from pimm.engines.train import Trainer

    class OnList(Trainer):
        def build_model(self):
            return model

        def build_train_loader(self):
            return batches

    hooks = [
        hook | ({"log_frequency": every} if hook["type"] == "InformationWriter" else {}) for hook in default_hooks()
    ]
    OnList(make_config(settings(folder, hooks=hooks, device=_device(batches)))).train()


def ignite(model, batches, every, folder):
    from ignite.engine import Engine, Events
    from ignite.handlers.tensorboard_logger import TensorboardLogger

    optimizer = _sgd(model)

    def step(engine, batch):
        optimizer.zero_grad()
        loss = model(batch)["loss"]
        loss.backward()
        optimizer.step()
        return loss.detach()

    engine, event = Engine(step), Events.ITERATION_COMPLETED(every=every)
    with TensorboardLogger(folder) as logger:
        logger.attach_output_handler(engine, event, tag="train", output_transform=lambda loss: {"loss": loss})
        logger.attach_opt_params_handler(engine, event, optimizer=optimizer)
        engine.run(batches)


def mmengine(model, batches, every, folder):
    from mmengine.model import BaseModel
    from mmengine.runner import Runner

    class Model(BaseModel):
        def __init__(self):
            super().__init__()
            self.inner = model

        def forward(self, x, y, mode):
            return self.inner({"x": x, "y": y})

    name = folder.rpartition("/")[2]
    runner = Runner(
        Model(),
        folder,
        Ready(batches),
        train_cfg=dict(by_epoch=True, max_epochs=1),
        optim_wrapper=dict(optimizer=dict(type="SGD", lr=RATE)),
        default_hooks=dict(logger=dict(type="LoggerHook", interval=every), checkpoint=None, sampler_seed=None),
        visualizer=dict(type="Visualizer", name=name, vis_backends=[dict(type="TensorboardVisBackend")]),
        experiment_name=name,
    )
    runner.train()
    runner.visualizer.close()


def hugging_face(model, batches, every, folder):
    import os

    from transformers import Trainer, TrainingArguments

    class OnList(Trainer):
        def get_train_dataloader(self):
            return batches

        def compute_loss(self, model, inputs, **_):
            return model(inputs)["loss"]

    os.environ["TENSORBOARD_LOGGING_DIR"] = folder
    arguments = TrainingArguments(
        folder,
        max_steps=len(batches),
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=every,
        report_to="tensorboard",
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=_device(batches) == "cpu",
    )
    OnList(model, arguments, train_dataset=batches).train()


def lightning(model, batches, every, folder):
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.callbacks import LearningRateMonitor
    from lightning.pytorch.loggers import TensorBoardLogger

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.inner = model

        def training_step(self, batch, index):
            loss = self.inner(batch)["loss"]
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return _sgd(model)

    trainer = Trainer(
        accelerator=_device(batches),
        devices=1,
        max_epochs=1,
        logger=TensorBoardLogger(folder),
        log_every_n_steps=every,
        callbacks=[LearningRateMonitor("step")],
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(), Ready(batches))


LOOPS = {
    "bare loop": bare,
    "pimm": pimm,
    "bare loop with SummaryWriter": summary_writer,
    "Ignite": ignite,
    "mmengine": mmengine,
    "Hugging Face Trainer": hugging_face,
    "Lightning": lightning,
}
