"""Train a small conv net on scikit-learn's handwritten digits, through Ranger's fused kernels."""

import logging
import time

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from tqdm import tqdm

from ranger_compiled import Ranger


def load_data():
    """Return training images, test images, training labels and test labels."""
    images, labels = load_digits(return_X_y=True)
    images = images.astype("float32").reshape(-1, 1, 8, 8) / 16
    parts = train_test_split(images, labels, test_size=0.25, random_state=0, stratify=labels)
    return [torch.tensor(part) for part in parts]


def network():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()

    return nn.Sequential(
        *block(1, 16), *block(16, 32), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(512, 10)
    )


def train(model, optimizer, data, epochs, quiet=False):
    """Return the test accuracy, and the seconds that each `optimizer.step()` took."""
    images, test_images, labels, test_labels = data
    batches = [batch for _ in range(epochs) for batch in torch.randperm(len(images)).split(32)]
    seconds = []
    for batch in (progress := tqdm(batches, unit="step", disable=quiet)):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
        loss.backward()
        start = time.perf_counter()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
        progress.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    with torch.no_grad():
        right = model.eval()(test_images).argmax(1) == test_labels
    return right.float().mean().item(), seconds


def main():
    logging.basicConfig(format="%(message)s")
    logging.getLogger("ranger_compiled").setLevel(logging.INFO)
    torch.manual_seed(0)
    model = network()
    optimizer = Ranger(model.named_parameters(), lr=1e-2, compile=True)
    print(optimizer.explain(), end="\n\n", flush=True)  # this compiles the kernels
    accuracy, seconds = train(model, optimizer, load_data(), epochs=20)
    print(f"Test accuracy: {accuracy:.1%}")
    print(f"Optimizer time: {sum(seconds):.3f} s for {len(seconds)} steps")


if __name__ == "__main__":
    main()
