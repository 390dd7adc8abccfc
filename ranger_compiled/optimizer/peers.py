"""Read the checkpoints that other Rangers write."""

from typing import Any

from ranger_compiled import options

_COMMON = {"lr", "betas", "alpha", "k", "eps", "weight_decay", "step_counter"}
_UNSUPPORTED = ("adanorm", "adam_debias")
_THEIRS = {"step", "step_counter", "foreach", "N_sma_threshhold", "adanorm_r", *_UNSUPPORTED}
_INERT = {"state_dtype", "seed"}  # ours alone, so not worth a warning


def convert(checkpoint: dict[str, Any], groups: list[dict[str, Any]]) -> tuple[dict[str, Any], str]:
    """Return the checkpoint in our terms, and a notice of the options taken from `groups`."""
    new_groups, states, taken = [], {}, []
    for saved, group in zip(checkpoint["param_groups"], groups, strict=True):
        if missing := _COMMON - saved.keys():
            raise ValueError(
                "this checkpoint is not from ranger_compiled, pytorch_optimizer.Ranger or "
                f"pytorch_ranger.Ranger: its groups lack {', '.join(sorted(missing))}"
            )
        if used := [name for name in _UNSUPPORTED if saved.get(name)]:
            raise ValueError(
                f"the checkpoint was trained with {' and '.join(used)}, which Ranger here lacks"
            )
        new = {name: value for name, value in saved.items() if name not in _THEIRS}
        if "N_sma_threshhold" in saved:  # pytorch-ranger, where these three are not options
            new |= {"degenerated_to_sgd": True, "weight_decouple": True, "fixed_decay": False}
            new["n_sma_threshold"] = saved["N_sma_threshhold"]
        lacking = {name: group[name] for name in options.DEFAULTS if name not in new}
        taken += [f"{name}={value!r}" for name, value in lacking.items() if name not in _INERT]
        new_groups.append(new | lacking)
        for key in saved["params"]:
            if state := checkpoint["state"].get(key):
                # pytorch_optimizer counts steps for the whole group.
                states[key] = {"step": saved["step"], **state} if "step" in saved else state
    notice = (
        "This checkpoint is from another Ranger, and lacks some options. They were kept as they are"
    )
    notice += f" in this optimizer: {', '.join(dict.fromkeys(taken))}."
    return {"state": states, "param_groups": new_groups}, notice
