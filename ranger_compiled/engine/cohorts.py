"""Advance the step counts, and find the coefficients of each cohort of parameters."""

from collections.abc import Sequence
from itertools import compress, groupby
from typing import Any

import torch
from torch import Tensor

from ranger_compiled.engine.calls import Uploader
from ranger_compiled.functional import leaf
from ranger_compiled.options import Options


def on_host(
    counts: list[int], groups: list[int], options: Sequence[Options]
) -> tuple[list[int], list[Any]]:
    """Return each leaf's cohort, and each cohort's coefficients for the step after `counts`."""
    if groups[0] == groups[-1] and counts.count(counts[0]) == len(counts):
        return [0] * len(counts), [leaf.coefficients(counts[0] + 1, options[groups[0]])]
    keys = list(zip(counts, groups, strict=True))
    rows: dict[tuple[int, Options], int] = {}
    index = {
        key: rows.setdefault((key[0], options[key[1]]), len(rows)) for key in dict.fromkeys(keys)
    }
    return list(map(index.__getitem__, keys)), [leaf.coefficients(t + 1, one) for t, one in rows]


@torch.no_grad()
def on_device(
    counts: list[Any],
    groups: list[int],
    options: Sequence[Options],
    device: torch.device,
    upload: Uploader,
) -> tuple[list[int], Tensor]:
    """The same, where the counts or an option are on a device. Each leaf is its own cohort."""
    if isinstance(counts[0], Tensor):
        t = torch.stack([count.to(device) for count in counts]) + 1
    else:
        t = upload(torch.tensor(counts, device="cpu"), device) + 1
    runs = [(group, len(list(members))) for group, members in groupby(groups)]
    parts = zip(runs, t.split([length for _, length in runs]), strict=True)
    rows = [leaf.tensor_coefficients(part, options[group]) for (group, _), part in parts]
    return list(range(len(counts))), torch.cat(rows)


def advance(states: list[leaf.State], counts: list[Any], live: list[bool]) -> None:
    if isinstance(counts[0], Tensor):
        torch._foreach_add_(list(compress(counts, live)), 1)
    else:
        for state in compress(states, live):
            state["step"] += 1
