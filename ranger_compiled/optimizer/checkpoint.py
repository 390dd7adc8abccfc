"""The checkpoint format: tensors and plain values, the same for every device and mode."""

import copy
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ranger_compiled import options
from ranger_compiled.functional import leaf
from ranger_compiled.ir import Rule, extras, ranger21, reach, spec
from ranger_compiled.optimizer import allocate, clipping
from ranger_compiled.runtime import inputs, ledger
from ranger_compiled.runtime.cohorts import Key

FORMAT_VERSION = 2
Group = dict[str, Any]


class Loaded(NamedTuple):
    groups: list[Group]
    states: dict[Any, Any]  # by parameter, with the user's own entries beside them
    reaches: dict[Key, ledger.Entry]


def marks(rule: Rule) -> Group:
    """Return what each group records beside its options. Distributed checkpoints keep no more."""
    if rule.buffers == spec.RANGER.buffers:
        return {"format_version": FORMAT_VERSION}
    return {"format_version": FORMAT_VERSION, "rule_buffers": rule.buffers}


def is_trainable(param: Tensor) -> bool:
    return param.requires_grad and inputs.is_built(param)


def write(
    rule: Rule, packed: dict[str, Any], groups: list[Group], reaches: ledger.Ledger
) -> dict[str, Any]:
    """Complete what `Optimizer.state_dict` has packed.

    A distributed checkpoint must have the same keys as the optimizer that it is loaded into. So
    each trainable parameter gets an entry, at step 0 if need be, and the reaches get no key of
    their own: they follow the version, in a tuple.
    """
    states, others = {}, dict(packed["state"])
    for index, (saved, group) in enumerate(zip(packed["param_groups"], groups, strict=True)):
        saved |= options.plain(rule, group)
        counts = set()
        for key, param in zip(saved["params"], group["params"], strict=True):
            if state := others.pop(key, None):
                states[key] = {**state, "step": int(state["step"])}
                counts.add(states[key]["step"])
            elif is_trainable(param):
                states[key] = {"step": 0, **leaf.buffers(rule, param, group["state_dtype"])}
        found = [(count, reaches.find((count, index))) for count in sorted(counts)]
        rows = [(count, *map(float, ledger.on_host(x))) for count, x in found if x is not None]
        saved["format_version"] = (FORMAT_VERSION, *rows) if rows else FORMAT_VERSION
    return {**packed, "state": states | others}


def check_outline(checkpoint: dict[str, Any], groups: list[Group]) -> None:
    """Raise unless it is a checkpoint of an optimizer whose groups have these sizes."""
    if not {"state", "param_groups"} <= checkpoint.keys():
        raise ValueError(
            f"a checkpoint needs 'state' and 'param_groups', but has {list(checkpoint)[:5]}"
        )
    found, wanted = (
        [len(group["params"]) for group in x] for x in (checkpoint["param_groups"], groups)
    )
    if found != wanted:
        raise ValueError(
            f"the checkpoint's groups have {found} parameters, but the optimizer's have {wanted}"
        )
    keys = {key for group in checkpoint["param_groups"] for key in group["params"]}
    own = [x for key, x in checkpoint["state"].items() if key in keys]
    others = {key: x for key, x in checkpoint["state"].items() if key not in keys}
    if strays := {key for key, x in others.items() if isinstance(x, dict) and "exp_avg" in x}:
        raise ValueError(
            f"the checkpoint has state for parameters that are in none of its groups: {strays}"
        )
    if own and not any(own):
        raise ValueError(
            "every state in the checkpoint is empty. "
            "To load a flattened one, call get_optimizer_state_dict first."
        )


def parts_used(off: dict[str, Any], checkpoint: dict[str, Any]) -> frozenset[str]:
    """Return the parts that a group has on, or that were once on and have left a buffer."""
    owners = {extras.ADANORM_BUFFER: "adanorm", "slow_buffer": "lookahead_blending_alpha"}
    states = [x for x in checkpoint["state"].values() if isinstance(x, dict)]
    left = {part for name, part in owners.items() if any(name in x for x in states)}
    return extras.turned_on(off, checkpoint["param_groups"]) | (left & off.keys())


def read(
    given_rule: Rule, rule: Rule, checkpoint: dict[str, Any], groups: list[Group], notice: str
) -> Loaded:
    """Return the groups, and a private copy of the state. Raise if it does not fit `groups`.

    `rule` is `given_rule` with the parts that the checkpoint uses. `notice` is a warning to give.
    """
    keys = {key for group in checkpoint["param_groups"] for key in group["params"]}
    others = {key: x for key, x in checkpoint["state"].items() if key not in keys}
    new_groups, params, states, state_dtypes = [], [], [], []
    reaches: dict[Key, ledger.Entry] = {}
    loaded = copy.deepcopy(others)
    for index, (saved, group) in enumerate(zip(checkpoint["param_groups"], groups, strict=True)):
        reaches |= {(count, index): entry for count, entry in _reaches(saved).items()}
        saved = options.defaults(rule) | _checked_group(given_rule, saved, group)
        settings = options.Reader(rule).read(saved)
        if settings.state_dtype != group["state_dtype"]:
            notice = f"The checkpoint's state_dtype={settings.state_dtype} replaces "
            notice += f"{group['state_dtype']}. If torch.distributed.checkpoint read it, the state "
            notice += "may have been rounded: load again, with the same state_dtype."
        new_groups.append({**saved, **options.group_of(rule, settings), **marks(given_rule)})
        for key, param in zip(saved["params"], group["params"], strict=True):
            if (state := checkpoint["state"].get(key)) and _is_put_away(param):
                loaded[param] = copy.deepcopy(state)  # for when it is brought back
            elif state:
                label = f"parameter {key} of the checkpoint"
                inputs.check_state(rule, state, param, label)
                if count := inputs.count(state["step"], label):
                    params.append(param)
                    states.append({**state, "step": count})
                    state_dtypes.append(settings.state_dtype)

    copies = allocate.states(rule, params, state_dtypes, torch.empty_like)
    _fill(copies, states, params)
    if notice:
        warnings.warn(notice, stacklevel=2)
    return Loaded(new_groups, dict(zip(params, copies, strict=True)) | loaded, reaches)


@torch.no_grad()
def keep_tensors(rule: Rule, old_groups: list[Group], groups: list[Group]) -> None:
    """Put loaded options into the tensors that held them, which schedulers and graphs refer to."""
    filled: dict[Tensor, float] = {}

    def kept(old: Any, new: Any) -> Any:
        if not isinstance(old, Tensor) or isinstance(new, Tensor):
            return new
        agrees = filled.setdefault(old, new) == new
        return (old if agrees else old.clone()).fill_(new)

    for old, group in zip(old_groups, groups, strict=True):
        group["betas"] = tuple(map(kept, old["betas"], group["betas"]))
        for name in group.keys() & options.real_names(rule):
            group[name] = kept(old.get(name), group[name])


def _is_put_away(param: Tensor) -> bool:
    """Say whether `param` was frozen, and then quantised, emptied or freed."""
    return not param.requires_grad and not (param.numel() and inputs.is_whole(param))


def _reaches(saved: Group) -> dict[int, ledger.Entry]:
    """Check a group's version, and return its reaches by count. Version 1 has none."""
    mark = saved.get("format_version", FORMAT_VERSION)
    version, *rows = mark if isinstance(mark, tuple | list) and mark else (mark,)
    if version not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"the checkpoint has format version {version!r}, but this release reads up to version "
            f"{FORMAT_VERSION}. Upgrade ranger-compiled."
        )
    for row in rows:
        is_whole = isinstance(row, tuple | list) and len(row) == 1 + len(reach.FIELDS)
        if not is_whole or not all(isinstance(x, int | float) and x >= 0 for x in row):
            raise ValueError(f"the format_version of a group in the checkpoint is damaged: {row!r}")
    return {count: tuple(map(float, fields)) for count, *fields in rows}


def _checked_group(rule: Rule, saved: Group, group: Group) -> Group:
    """Return `saved`, completed from `group`. One of `extras` that it lacks was off."""
    if differing := {*saved.get("rule_buffers", spec.RANGER.buffers)} ^ {*rule.buffers}:
        raise ValueError(
            f"the checkpoint is from another rule: only one of the two has the buffer "
            f"{', '.join(sorted(differing))}. Build the optimizer with the rule of the saved run."
        )
    base = ranger21.RANGER21 if ranger21.is_ranger21(rule) else spec.RANGER
    if missing := options.defaults(base).keys() - saved.keys():
        raise ValueError(f"a group in the checkpoint lacks {', '.join(sorted(missing))}")
    kept = {x: group[x] for x in (*options.defaults(rule), "adanorm_r", clipping.KEY) if x in group}
    return kept | {x: off for x, off in extras.open_to(rule).items() if x in group} | saved


@torch.inference_mode(False)  # the state has to outlive that mode
@torch.no_grad()
def _fill(copies: list[leaf.State], states: list[leaf.State], params: list[Tensor]) -> None:
    """Copy `states` into new ones. An entry of the user's own is copied if it is like a buffer."""
    for new, state, param in zip(copies, states, params, strict=True):
        if "residual" in new and "residual" not in state:
            new["residual"].zero_()
        for name, x in state.items():
            if name != "step" and name in new:
                new[name].copy_(x)
            elif name != "residual":
                is_like = isinstance(x, Tensor) and x.shape == param.shape
                new[name] = torch.empty_like(param, dtype=x.dtype).copy_(x) if is_like else x
