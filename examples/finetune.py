"""Fine-tune distilgpt2 in a compiled loop, on the Python reference that ships with Python."""

import argparse
from pydoc_data.topics import topics

import torch
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer

from ranger_compiled import Ranger

MODEL = "distilbert/distilgpt2"


def load_batches(size=2, length=64):
    """Return shuffled token ids, shaped (batches, size, length)."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    text = "\n".join(dict.fromkeys(topics.values()))
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"]).unfold(0, length, length)
    order = torch.randperm(len(tokens), generator=torch.Generator().manual_seed(0))
    return tokens[order[: len(order) // size * size]].view(-1, size, length)


def load_model(dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, use_cache=False)


def loss_of(model, batch):
    logits = model(batch).logits[:, :-1].float()
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


@torch.no_grad()
def evaluate(model, batches):
    return sum(loss_of(model, batch).item() for batch in batches) / len(batches)


def training_step(model, optimizer):
    """Return a function that trains on one batch. Forward, backward and update are one graph."""

    @torch.compile(fullgraph=True)
    def step(batch):
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return torch._dynamo.config.patch(trace_autograd_ops=True)(step)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=120)
    steps = parser.parse_args().steps

    model, batches = load_model(), load_batches()
    held_out, batches = batches[:8], batches[8:]
    optimizer = Ranger(model.parameters(), lr=1e-3, max_grad_norm=1.0, compile=True)
    step = training_step(model, optimizer)
    print(f"Held-out loss before: {evaluate(model, held_out):.3f}")
    for i in (progress := trange(steps)):
        loss = step(batches[i % len(batches)])
        progress.set_postfix(loss=f"{loss:.3f}", grad_norm=f"{optimizer.grad_norm:.2f}")
    print(f"Held-out loss after: {evaluate(model, held_out):.3f}")


if __name__ == "__main__":
    main()
