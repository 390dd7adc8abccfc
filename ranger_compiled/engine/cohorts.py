"""Find the coefficients of each cohort of parameters."""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ranger_compiled.engine.calls import upload
from ranger_compiled.functional import leaf
from ranger_compiled.ir import lower
from ranger_compiled.options import Options

# Leaves that have fallen behind take steps that others took lately.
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
    # There are two leaves or more, so each `itemgetter` gives a tuple.
    if len(alike := {x: i for i, x in enumerate(options)}) < len(options):
        groups = [*operator.itemgetter(*groups)([*map(alike.get, options)])]
    keys = groups if one_count else counts if one_group else zip(counts, groups, strict=True)
    numbers: dict[Any, int] = defaultdict(itertools.count().__next__)
    cohorts = [*operator.itemgetter(*keys)(numbers)]
    if one_count:
        table = [leaf.coefficients(counts[0] + 1, options[group]) for group in numbers]
    elif one_group:
        table = [_recent_coefficients(count + 1, options[groups[0]]) for count in numbers]
    else:
        table = [_recent_coefficients(count + 1, options[group]) for count, group in numbers]
    usual = [*map(_USUAL.__eq__, map(_conditions, table))]
    return (
        cohorts,
        table,
        all(usual) or all(map(usual.__getitem__, itertools.compress(cohorts, live))),
    )


def few_syncing(cohorts: list[int], rows: Any) -> list[int] | None:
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
    runs = [(group, len(list(members))) for group, members in itertools.groupby(groups)]
    parts = zip(runs, t.split([length for _, length in runs]), strict=True)
    rows = [leaf.tensor_coefficients(part, options[group]) for (group, _), part in parts]
    return list(range(len(counts))), torch.cat(rows)
