"""Keep each cohort's reach from step to step.

A reach is filed under a count and a group, and so it follows state that is moved to a new tensor.
Leaves that come to one count by different paths share the widest of their reaches.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ranger_compiled.functional import leaf, overwritten, precision
from ranger_compiled.ir import Rule, reach
from ranger_compiled.kernels.uploads import uploaded
from ranger_compiled.runtime import inputs, sharding
from ranger_compiled.runtime.cohorts import Cohorts, Key
from ranger_compiled.runtime.live import Live

Entry = Any  # the fields of a `Reach`: a tuple, or a tensor while an option is on a device
Members = list[tuple[Tensor, leaf.State]]

_START = tuple(reach.Reach())
_LIMITS = len(reach.LIMITS)
_NO_LIMITS = (0.0,) * _LIMITS


def members(groups: list[dict[str, Any]], states: Mapping[Any, Any]) -> dict[Key, Members]:
    """Sort the parameters that have been stepped into cohorts, whether they are live or not."""
    result = defaultdict(list)
    for index, group in enumerate(groups):
        for param in group["params"]:
            if (state := states.get(param)) and (count := int(state.get("step", 0))):
                result[count, index].append((param, state))
    return result


def on_host(entry: Entry) -> Entry:
    return tuple(entry.tolist()) if isinstance(entry, Tensor) else entry


def _wider(a: Entry, b: Entry) -> Entry:
    if isinstance(a, Tensor) or isinstance(b, Tensor):
        device = a.device if isinstance(a, Tensor) else b.device
        return torch.maximum(_on_device(a, device), _on_device(b, device))
    return a if a == b else tuple(map(max, a, b))


def _on_device(entry: Entry, device: torch.device) -> Tensor:
    return entry.to(device) if isinstance(entry, Tensor) else uploaded(entry, torch.float64, device)


@torch.no_grad()
def _measured(cohort: Members, beta2: Any) -> Entry:
    """Return a reach for state whose past is unknown, taking the weights as they now are."""
    if not all(param.is_cpu and not sharding.is_sharded(param) for param, _ in cohort):
        # Measuring would wait for a device, or differ between ranks. So one sync goes untested.
        ratio = (1 - (0.999 if isinstance(beta2, Tensor) else float(beta2))) ** -0.5
        return tuple(reach.Reach(fixed=reach.UNBOUNDED, ratio=ratio))
    distance = ratio = 0.0
    for param, state in cohort:
        if param.numel() and inputs.has_slow_weights(param, state):
            held = {**state, "param": param}
            slots = [x for x in (*overwritten.SLOTS, "exp_avg") if x in held]
            tensors = {slot: leaf.as_real(held[slot]).cpu() for slot in slots}
            theta = overwritten.weights(tensors)
            distance = max(distance, _largest(theta - tensors["slow_buffer"]))
            ratio = max(
                ratio, _largest(tensors["exp_avg"] / tensors["exp_avg_sq"].to(theta).sqrt())
            )
    return tuple(reach.Reach(fixed=distance, ratio=ratio, stray=distance))


def _largest(x: Tensor) -> float:
    return min(x.abs().nan_to_num_(0, 0).max().item(), reach.UNBOUNDED)


class Ledger:
    """`entries` is all that outlives a step. It stays empty for a rule that has no reach."""

    def __init__(self, rule: Rule, entries: Mapping[Key, Entry] | None = None) -> None:
        self.is_on = not reach.obstacle(rule)
        self.entries: dict[Key, Entry] = dict(entries or {}) if self.is_on else {}
        self._sizes: list[int] | None = None  # of the groups, at the last survey
        if self.is_on:
            coefficients, self._advance = reach.bound(rule)
            places = list(map(rule.program.coefficients.index, coefficients))
            self._read, self._sync = operator.itemgetter(*places), places[0]
            self._remembered = functools.lru_cache(1024)(self._advance.on_floats)

    def find(self, key: Key) -> Entry | None:
        """Return the reach of a cohort. State that has changed its group has that of its count."""
        if key in self.entries:
            return self.entries[key]
        found = [x for (count, _), x in self.entries.items() if count == key[0]]
        return functools.reduce(_wider, found) if found else None

    def _survey(self, live: Live) -> None:
        """Give every cohort an entry, the idle ones too, and drop the entries of no cohort."""
        sizes, entries = [len(group["params"]) for group in live.param_groups], {}
        if self._sizes is not None and sizes[: len(self._sizes)] != self._sizes:
            # Parameters may have changed groups. Under no group, `find` goes by the count alone.
            self.entries = {(x, -1 - i): y for i, ((x, _), y) in enumerate(self.entries.items())}
        for key, cohort in members(live.param_groups, live.all_states).items():
            if (entry := self.find(key)) is None:
                entry = _measured(cohort, live.param_groups[key[1]]["betas"][1])
            entries[key] = entry
        self.entries, self._sizes = entries, sizes

    def follow(self, live: Live, is_new: bool) -> None:
        """Notice a change of groups. `is_new` says that other leaves are live than last time."""
        if self._sizes is None or (
            is_new and self._sizes != [len(group["params"]) for group in live.param_groups]
        ):
            self._survey(live)

    def advance(self, cohorts: Cohorts, live: Live) -> None:
        """Add the limits to each cohort's coefficients, and file its reach under its next count."""
        if isinstance(cohorts.coefficients, Tensor):
            afters = self._advance_on_device(cohorts, live)
        else:
            rows, afters = cohorts.coefficients, {}
            advance = self._advance.on_floats if len(rows) == 1 else self._remembered
            for i, key in enumerate(cohorts.keys):
                if type(before := self.entries.get(key)) is not tuple:
                    before = on_host(self.before(key, live))
                count, group = key
                rounding = precision.ROUNDING[live.options[group].state_dtype]
                after = advance(*before, rounding, *self._read(rows[i]))
                afters[count + 1, group] = after
                rows[i] += before[:_LIMITS] if rows[i][self._sync] else _NO_LIMITS

        if len(live.states) == len(live.all_states):
            self.entries = afters
            return
        if len(self.entries) > 2 * len(live.all_states) + 64:
            self._survey(live)
        for key, after in afters.items():
            self.file(key, after)

    def file(self, key: Key, entry: Entry) -> None:
        """Add a reach. Idle leaves may be waiting under the same key."""
        if self.is_on and (known := self.entries.setdefault(key, entry)) is not entry:
            self.entries[key] = _wider(known, entry)

    def before(self, key: Key, live: Live) -> Entry:
        """Return the reach of a cohort that is about to step."""
        if not key[0] or not self.is_on:
            return _START
        if key not in self.entries:
            self._survey(live)
        return self.entries[key]

    @torch.no_grad()
    def _advance_on_device(self, cohorts: Cohorts, live: Live) -> dict[Key, Entry]:
        keys, rows = cohorts.keys, cohorts.coefficients
        before = torch.stack([_on_device(self.before(key, live), rows.device) for key in keys])
        rounding = rows.new_full((), max(precision.ROUNDING[x.state_dtype] for x in live.options))
        after = self._advance.on_tensors(*before.unbind(1), rounding, *self._read(rows.unbind(1)))
        limits = torch.where(rows[:, self._sync, None] != 0, before[:, :_LIMITS], 0)
        cohorts.coefficients = torch.cat([rows, limits], dim=1)
        entries = torch.stack(after, dim=1).nan_to_num(reach.UNBOUNDED)
        return {(x + 1, group): y for (x, group), y in zip(keys, entries.unbind(), strict=True)}
