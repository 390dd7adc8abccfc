"""Find the coefficients of each cohort of parameters."""

import functools
import operator
from collections.abc import Sequence
from itertools import compress, groupby, starmap
from typing import Any

import torch
from torch import Tensor

from ranger_compiled.engine.calls import upload
from ranger_compiled.functional import leaf
from ranger_compiled.ir import lower
from ranger_compiled.options import Options

_recent_coefficients = functools.lru_cache(maxsize=1024)(leaf.coefficients)
_conditions = operator.itemgetter(*lower.USUAL)
_USUAL = _conditions(lower.USUAL)
_needs_slow_weights = operator.itemgetter(lower.NEEDED_WHEN["slow_buffer"])


def of(
    counts: list[int], groups: list[int], options: Sequence[Options], live: list[bool]
) -> tuple[list[int], Any, bool]:
    """Return each leaf's cohort, and each cohort's coefficients for the step after `counts`.

    The last result says whether every `live` leaf is known to take a usual step.
    """
    for one in options:
        if one.device is not None:
            return *on_device(counts, groups, options, one.device), False
    return on_host(counts, groups, options, live)


def on_host(
    counts: list[int], groups: list[int], options: Sequence[Options], live: list[bool]
) -> tuple[list[int], list[Any], bool]:
    one_count, one_group = counts.count(counts[0]) == len(counts), groups[0] == groups[-1]
    if one_count and one_group:
        row = leaf.coefficients(counts[0] + 1, options[groups[0]])
        return [0] * len(counts), [row], _conditions(row) == _USUAL
    rows: dict[tuple[int, Options], int] = {}

    def place(count: int, group: int) -> int:
        return rows.setdefault((count + 1, options[group]), len(rows))

    keys: list[Any]
    if one_count:
        keys, index = groups, {x: place(counts[0], x) for x in set(groups)}
    elif one_group:
        keys, index = counts, {x: place(x, groups[0]) for x in set(counts)}
    else:
        keys = [*zip(counts, groups, strict=True)]
        index = {x: place(*x) for x in set(keys)}
    # Leaves that have fallen behind take steps that others took lately.
    coefficients = leaf.coefficients if one_count else _recent_coefficients
    table = [*starmap(coefficients, rows)]
    cohorts, usual = [*operator.itemgetter(*keys)(index)], [_conditions(x) == _USUAL for x in table]
    return cohorts, table, all(usual) or all(map(usual.__getitem__, compress(cohorts, live)))


def few_due(cohorts: list[int], rows: Any) -> list[int] | None:
    """Return the leaves that need their slow weights, unless so many may that it is no saving."""
    if isinstance(rows, Tensor) or all(needs := [*map(_needs_slow_weights, rows)]):
        return None
    due = [i for i, cohort in enumerate(cohorts) if needs[cohort]]
    return due if 4 * len(due) <= len(cohorts) else None


@torch.no_grad()
def on_device(
    counts: list[int],
    groups: list[int],
    options: Sequence[Options],
    device: torch.device,
) -> tuple[list[int], Tensor]:
    """Where an option is on a device, each leaf is its own cohort."""
    t = upload(torch.tensor(counts, device="cpu"), device) + 1
    runs = [(group, len(list(members))) for group, members in groupby(groups)]
    parts = zip(runs, t.split([length for _, length in runs]), strict=True)
    rows = [leaf.tensor_coefficients(part, options[group]) for (group, _), part in parts]
    return list(range(len(counts))), torch.cat(rows)
