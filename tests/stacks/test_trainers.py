"""Hugging Face's Trainer and Lightning: clip, schedule, checkpoint and resume."""

import logging

import lightning
import pytest
import torch
import transformers

from ranger_compiled import Ranger
from tests.test_docs import blocks
from tests.training import ROOT

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
OPTIONS = {"lr": 0.5, "compile": True}


def assert_resumes_bit_equal(run, caplog):
    """`run(resume)` trains to step 16, and saves a checkpoint at step 8."""
    start, unbroken = run(False)
    caplog.set_level(logging.INFO, "ranger_compiled")
    caplog.clear()
    _, resumed = run(True)
    assert "Compiling" not in caplog.text
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    assert not torch.equal(unbroken[0], start)


@DTYPES
@pytest.mark.parametrize("how", ["optimizer_cls_and_kwargs", "optimizers"])
def test_hugging_face(tmp_path, caplog, dtype, how):
    tokens = torch.randint(50, (64, 8))
    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=32, n_layer=1, n_head=2)

    def run(resume):
        torch.manual_seed(int(resume))
        model = transformers.GPT2LMHeadModel(config).to(dtype)
        start = next(model.parameters()).clone()
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=16,
            save_steps=8,
            warmup_steps=2,
            max_grad_norm=0.1,
            weight_decay=0.1,
            use_cpu=True,
            report_to=[],
        )
        given = (
            (Ranger(model.parameters(), **OPTIONS), None)
            if how == "optimizers"
            else (Ranger, OPTIONS)
        )
        data = [{"input_ids": x, "labels": x} for x in tokens]
        trainer = transformers.Trainer(model, arguments, train_dataset=data, **{how: given})
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-8") if resume else None)
        assert {state["step"] for state in trainer.optimizer.state.values()} == {16}
        return start, list(model.parameters())

    assert_resumes_bit_equal(run, caplog)


def test_hugging_face_can_leave_clipping_to_ranger(tmp_path):
    data = [{"input_ids": x, "labels": x} for x in torch.randint(50, (64, 8))]
    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=32, n_layer=1, n_head=2)

    def run(theirs, ours):
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(config)
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=8, max_grad_norm=theirs, use_cpu=True, report_to=[]
        )
        given = Ranger, {**OPTIONS, "max_grad_norm": ours}
        transformers.Trainer(
            model, arguments, train_dataset=data, optimizer_cls_and_kwargs=given
        ).train()
        return torch.nn.utils.parameters_to_vector(model.parameters())

    torch.testing.assert_close(clipped := run(0, 0.01), run(0.01, None), rtol=0, atol=1e-5)
    assert (clipped - run(0, None)).abs().max() > 1e-3


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
def test_hugging_face_evaluates_the_slow_weights_that_it_saves(tmp_path, strategy):
    names, evaluated = {}, {}
    exec(blocks(ROOT / "docs/training-stacks.md", "python")[0][-1], names)
    data = [{"input_ids": x, "labels": x} for x in torch.randint(50, (64, 8))]
    config = transformers.GPT2Config(vocab_size=50, n_positions=8, n_embd=32, n_layer=1, n_head=2)

    class Watch(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, model, **_):
            weights = model.transformer.wpe.weight
            assert torch.equal(weights, trainer.optimizer.optimizer.state[weights]["slow_buffer"])
            evaluated[state.global_step] = weights.clone()

    every = {"eval_strategy": strategy, "save_strategy": strategy, "eval_steps": 8, "save_steps": 8}
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=16, load_best_model_at_end=True, use_cpu=True, report_to=[], **every
    )
    trainer = transformers.Trainer(
        transformers.GPT2LMHeadModel(config),
        arguments,
        train_dataset=data,
        eval_dataset=data,
        optimizer_cls_and_kwargs=(Ranger, OPTIONS),
        callbacks=[names["SyncLookahead"](), Watch()],
    )
    trainer.train()
    assert list(evaluated) == [8, 16]
    for step, weights in evaluated.items():
        saved = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / f"checkpoint-{step}")
        assert torch.equal(saved.transformer.wpe.weight, weights)


class Regression(lightning.LightningModule):
    def __init__(self, **options):
        super().__init__()
        self.options = options
        self.layer = torch.nn.Linear(37, 5)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        optimizer = Ranger(self.parameters(), **OPTIONS, **self.options)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=17)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


@DTYPES
def test_lightning(tmp_path, caplog, dtype):
    data = torch.utils.data.DataLoader(torch.randn(32, 37), batch_size=4)

    def run(resume):
        torch.manual_seed(int(resume))
        model = Regression().to(dtype)
        start = model.layer.weight.clone()
        trainer = lightning.Trainer(
            accelerator="cpu",
            precision="32-true" if dtype == torch.float32 else "bf16-true",
            max_epochs=2,
            gradient_clip_val=0.1,
            logger=False,
            callbacks=lightning.pytorch.callbacks.ModelCheckpoint(
                tmp_path, "{step}", save_top_k=-1
            ),
        )
        trainer.fit(model, data, ckpt_path=tmp_path / "step=8.ckpt" if resume else None)
        return start, list(model.parameters())

    assert_resumes_bit_equal(run, caplog)


def test_lightning_can_leave_clipping_to_ranger():
    data = torch.utils.data.DataLoader(torch.randn(32, 37), batch_size=4)

    def run(theirs, ours):
        torch.manual_seed(0)
        model = Regression(max_grad_norm=ours)
        quiet = {"logger": False, "enable_checkpointing": False, "accelerator": "cpu"}
        lightning.Trainer(max_epochs=2, gradient_clip_val=theirs, **quiet).fit(model, data)
        return model.layer.weight

    torch.testing.assert_close(clipped := run(None, 0.001), run(0.001, None))
    assert (clipped - run(None, None)).abs().max() > 1e-3
