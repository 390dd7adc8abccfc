"""Read the checkpoints that other Rangers write."""

from typing import Any

from ranger_compiled import options
from ranger_compiled.ir import Rule, extras, ranger21, spec

_COMMON = {"lr", "betas", "alpha", "k", "eps", "weight_decay", "step_counter"}
# Their bookkeeping, and options that they would have ignored in a group.
_THEIRS = {"step", "step_counter", "foreach", "N_sma_threshhold", "gc_loc"}
_THEIRS |= options.defaults(spec.RANGER).keys() - _COMMON - {"weight_decouple", "fixed_decay"}
_FOREIGN = (
    "this checkpoint is not from ranger_compiled, pytorch_optimizer.Ranger or pytorch_ranger.Ranger"
)
_INERT = {"state_dtype", "seed"}  # ours alone, so not worth a warning
_RANGER21_GROUP = {"lr", "betas", "weight_decay", "weight_decouple", "fixed_decay", "eps"}
_RANGER21_STATE = {
    "grad_ma": "exp_avg",
    "neg_grad_ma": "neg_exp_avg",
    "variance_ma": "exp_avg_sq",
    "max_variance_ma": "max_exp_avg_sq",
    "lookahead_params": "slow_buffer",
}
_RANGER2020 = (
    " It has weight decay, and may be from pytorch-ranger or from ranger2020, which cannot be told "
    "apart. ranger2020 scales decay by the step size, so to continue one of its runs, pass "
    "rule=spec.RANGER.edit({spec.decay: 1 - spec.step_size * spec.weight_decay})."
)
Checkpoint = dict[str, Any]
Groups = list[dict[str, Any]]


def refuse_unconverted(group: dict[str, Any]) -> None:
    """Raise if another Ranger's checkpoint was written straight into `group`, as ZeRO does."""
    if "N_sma_threshhold" in group or "foreach" in group:
        raise ValueError(
            "another Ranger's checkpoint was loaded without Ranger.load_state_dict. Load it into a "
            "plain Ranger of the whole model, and give that one's state_dict() to a new optimizer."
        )


def converted(rule: Rule, checkpoint: Checkpoint, groups: Groups) -> tuple[Checkpoint, str]:
    """Return the checkpoint in our terms, and a notice of any options taken from `groups`."""
    if all("format_version" in group for group in checkpoint["param_groups"]):
        return checkpoint, ""
    convert = _from_ranger21 if ranger21.is_ranger21(rule) else _from_ranger
    new, notice = convert(checkpoint, groups)
    return new | {"state": checkpoint["state"] | new["state"]}, notice


def _kept(taken: list[str]) -> str:
    return (
        "This checkpoint is from another Ranger, and lacks some options. They were kept as they are"
        f" in this optimizer: {', '.join(dict.fromkeys(taken))}."
    )


def _from_ranger21(checkpoint: Checkpoint, groups: Groups) -> tuple[Checkpoint, str]:
    foreign = "this checkpoint is not from Ranger21, of ranger_compiled or pytorch_optimizer"
    if "lookahead_step" not in checkpoint:
        raise ValueError(foreign)
    new_groups, states, taken = [], {}, []
    names = options.defaults(ranger21.RANGER21).keys() - _RANGER21_GROUP - {"adam_debias"}
    for saved, group in zip(checkpoint["param_groups"], groups, strict=True):
        lacking = {name: group[name] for name in sorted(names)}
        taken += [f"{name}={value!r}" for name, value in lacking.items() if name not in _INERT]
        new = {name: value for name, value in saved.items() if name not in ("step", "foreach")}
        new["rule_buffers"] = ranger21.RANGER21.buffers
        new_groups.append({"adam_debias": False} | new | lacking)
        for key in saved["params"]:
            if state := checkpoint["state"].get(key):
                if state.keys() != _RANGER21_STATE.keys():
                    raise ValueError(f"{foreign}: its state has {', '.join(sorted(state))}")
                states[key] = {_RANGER21_STATE[name]: x for name, x in state.items()}
                states[key]["step"] = saved["step"]
    return {"state": states, "param_groups": new_groups}, _kept(taken)


def _from_ranger(checkpoint: Checkpoint, groups: Groups) -> tuple[Checkpoint, str]:
    new_groups, states, taken = [], {}, []
    for saved, group in zip(checkpoint["param_groups"], groups, strict=True):
        missing = _COMMON - saved.keys()
        if "weight_decouple" not in saved and "N_sma_threshhold" not in saved:
            missing.add("weight_decouple or N_sma_threshhold")
        if missing:
            raise ValueError(f"{_FOREIGN}: its groups lack {', '.join(sorted(missing))}")
        new = {name: value for name, value in saved.items() if name not in _THEIRS}
        for name in "adam_debias", "adanorm", "adanorm_r":  # recorded only if they were given
            if name in new or name in group:
                new[name] = extras.DEFAULTS[name] if new.get(name) is None else new[name]
        if "gc_loc" in group:  # which no other Ranger records
            new["gc_loc"] = group["gc_loc"]
        if "weight_decouple" not in saved:  # pytorch-ranger, where these three are not options
            new |= {"degenerated_to_sgd": True, "weight_decouple": True, "fixed_decay": False}
            new["n_sma_threshold"] = saved["N_sma_threshhold"]
        lacking = {name: group[name] for name in options.defaults(spec.RANGER) if name not in new}
        taken += [f"{name}={value!r}" for name, value in lacking.items() if name not in _INERT]
        new_groups.append(new | lacking)
        for key in saved["params"]:
            if state := checkpoint["state"].get(key):
                if strange := state.keys() - {"step", *spec.STORED, extras.ADANORM_BUFFER}:
                    raise ValueError(f"{_FOREIGN}: its state has {', '.join(sorted(strange))}")
                if extras.ADANORM_BUFFER in state:
                    state = state | {extras.ADANORM_BUFFER: state[extras.ADANORM_BUFFER].squeeze()}
                # pytorch_optimizer counts steps for the whole group.
                states[key] = {"step": saved["step"], **state} if "step" in saved else state
    notice = _kept(taken)
    if any(x["weight_decay"] and "weight_decouple" not in x for x in checkpoint["param_groups"]):
        notice += _RANGER2020
    ignored = {
        (x["alpha"], x["N_sma_threshhold"])
        for x in checkpoint["param_groups"]
        if "weight_decouple" not in x
    }
    if len(ignored) > 1:
        notice += " Its groups differ in alpha or the threshold: pytorch-ranger ignored that, "
        notice += "but here each group uses its own."
    return {"state": states, "param_groups": new_groups}, notice
