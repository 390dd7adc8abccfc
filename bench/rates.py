"""How far short runs get at each rate, on two real models."""

from functools import partial

import torch

from bench.timing import ours
from examples import digits

STEPS = 100
OPTIMIZERS = {
    "AdamW": partial(torch.optim.AdamW, weight_decay=0),
    "Ranger": ours,
    "Ranger, β₂ = 0.95": partial(ours, betas=(0.9, 0.95)),
}


class _Adapted(torch.nn.Module):
    """A frozen layer of GPT-2, plus a product of rank 8 that starts at zero."""

    def __init__(self, layer):
        super().__init__()
        inputs, outputs = layer.weight.shape
        self.layer, self.down = layer, torch.nn.Linear(inputs, 8, bias=False)
        self.up = torch.nn.Linear(8, outputs, bias=False)
        torch.nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.layer(x) + 2 * self.up(self.down(x))


def _lora_loss(make, lr):
    from examples import finetune

    torch.manual_seed(0)
    model, batches = finetune.load_model().requires_grad_(False), finetune.load_batches(size=1)
    for block in model.transformer.h:
        block.attn.c_attn = _Adapted(block.attn.c_attn)
    optimizer = make([x for x in model.parameters() if x.requires_grad], lr=lr)
    for batch in batches[16 : 16 + STEPS]:
        finetune.loss_of(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return finetune.evaluate(model, batches[:16])


def lora_rates(device):
    """distilgpt2 with LoRA: held-out loss after 100 steps of 64 tokens, at a constant rate"""
    for lr in 2e-4, 1e-3, 5e-3, 2.5e-2:
        yield {"lr": f"{lr:g}", **{name: _lora_loss(x, lr) for name, x in OPTIMIZERS.items()}}


def digits_rates(device):
    """The demo's conv net: test accuracy in percent after 2 epochs, the mean of 3 seeds"""
    data = digits.load_data()

    def accuracy(make, lr, seed):
        torch.manual_seed(seed)
        model = digits.network()
        return 100 * digits.train(model, make(model.parameters(), lr=lr), data, 2, quiet=True)[0]

    for lr in 1e-3, 5e-3, 2.5e-2, 1e-1:
        means = {x: sum(accuracy(y, lr, i) for i in range(3)) / 3 for x, y in OPTIMIZERS.items()}
        yield {"lr": f"{lr:g}", **means}
