"""Read the checkpoints that other Rangers write."""

from typing import Any

from ranger_compiled import options
from ranger_compiled.ir import spec

_COMMON = {"lr", "betas", "alpha", "k", "eps", "weight_decay", "step_counter"}
_UNSUPPORTED = ("adanorm", "adam_debias")
# Their bookkeeping, and options that they would have ignored in a group.
_THEIRS = {"step", "step_counter", "foreach", "N_sma_threshhold", "adanorm_r", *_UNSUPPORTED}
_THEIRS |= options.defaults(spec.RANGER).keys() - _COMMON - {"weight_decouple", "fixed_decay"}
_FOREIGN = (
    "this checkpoint is not from ranger_compiled, pytorch_optimizer.Ranger or pytorch_ranger.Ranger"
)
_INERT = {"state_dtype", "seed"}  # ours alone, so not worth a warning


def refuse_unconverted(group: dict[str, Any]) -> None:
    """Raise if another Ranger's checkpoint was written straight into `group`, as ZeRO does."""
    if "N_sma_threshhold" in group or "foreach" in group:
        raise ValueError(
            "another Ranger's checkpoint was loaded without Ranger.load_state_dict. Load it into a "
            "plain Ranger of the whole model, and give that one's state_dict() to a new optimizer."
        )


def convert(checkpoint: dict[str, Any], groups: list[dict[str, Any]]) -> tuple[dict[str, Any], str]:
    """Return the checkpoint in our terms, and a notice of the options taken from `groups`."""
    new_groups, states, taken = [], {}, []
    for saved, group in zip(checkpoint["param_groups"], groups, strict=True):
        missing = _COMMON - saved.keys()
        if "weight_decouple" not in saved and "N_sma_threshhold" not in saved:
            missing.add("weight_decouple or N_sma_threshhold")
        if missing:
            raise ValueError(f"{_FOREIGN}: its groups lack {', '.join(sorted(missing))}")
        if used := [name for name in _UNSUPPORTED if saved.get(name)]:
            raise ValueError(
                f"the checkpoint was trained with {' and '.join(used)}, which Ranger here lacks"
            )
        new = {name: value for name, value in saved.items() if name not in _THEIRS}
        if "weight_decouple" not in saved:  # pytorch-ranger, where these three are not options
            new |= {"degenerated_to_sgd": True, "weight_decouple": True, "fixed_decay": False}
            new["n_sma_threshold"] = saved["N_sma_threshhold"]
        lacking = {name: group[name] for name in options.defaults(spec.RANGER) if name not in new}
        taken += [f"{name}={value!r}" for name, value in lacking.items() if name not in _INERT]
        new_groups.append(new | lacking)
        for key in saved["params"]:
            if state := checkpoint["state"].get(key):
                if strange := state.keys() - {"step", *spec.STORED}:
                    raise ValueError(f"{_FOREIGN}: its state has {', '.join(sorted(strange))}")
                # pytorch_optimizer counts steps for the whole group.
                states[key] = {"step": saved["step"], **state} if "step" in saved else state
    notice = (
        "This checkpoint is from another Ranger, and lacks some options. They were kept as they are"
    )
    notice += f" in this optimizer: {', '.join(dict.fromkeys(taken))}."
    ignored = {
        (x["alpha"], x["N_sma_threshhold"])
        for x in checkpoint["param_groups"]
        if "weight_decouple" not in x
    }
    if len(ignored) > 1:
        notice += " Its groups differ in alpha or the threshold: pytorch-ranger ignored that, "
        notice += "but here each group uses its own."
    return {"state": states, "param_groups": new_groups}, notice
