"""A rule's hyperparameters as users give them, and what values they may take."""

import math
import operator
from collections.abc import Callable, Mapping
from itertools import compress, count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ranger_compiled.ir import Rule, extras, ranger21, spec

_STORAGE = {"state_dtype": None, "seed": 0}  # every rule has these beside its own
_STEPS = "num_warm_up_iterations", "num_warm_down_iterations"
_NEVER_TENSORS = (
    "k",
    "n_sma_threshold",
    "lookahead_merge_time",
    "num_iterations",
    *_STEPS,
    *_STORAGE,
)
_FOR_NONE = {**extras.DEFAULTS, "agc_clipping_value": math.inf}
_FOR_NONE |= dict.fromkeys(_STEPS, ranger21.AUTOMATIC)
_RHO_INF = spec.RANGER.program.scalars(spec.rho_inf, inputs=[spec.beta2])


class Options(NamedTuple):
    """One group's checked hyperparameters."""

    of_rule: tuple[Any, ...]  # in the order of `rule.options`, then any `run_count`
    state_dtype: torch.dtype | None
    seed: int
    static: tuple[Any, ...]  # the flags, then `state_dtype`: what a leaf's layout depends on
    device: torch.device | None  # where the options that are tensors live

    def at(self, run_count: Any) -> "Options":
        """Fill in the run's count, for a rule that reads it."""
        return self._replace(of_rule=(*self.of_rule[:-1], run_count))

    @property
    def flags(self) -> tuple[bool, ...]:
        return self.static[:-1]


class _Range(NamedTuple):
    convert: Callable[[Any], Any]
    holds: Callable[[Any], bool]
    wanted: str


_NUMBER = _Range(float, lambda x: -math.inf <= x <= math.inf, "a number")
_NON_NEGATIVE = _Range(float, lambda x: 0 <= x < math.inf, "a finite number, 0 or more")
_BETA = _Range(float, lambda x: 0 <= x < 1, "a number in [0, 1)")
_FLAG = _Range(bool, lambda x: x in (0, 1), "True or False")
_POSITIVE = _Range(float, lambda x: x > 0 and x is not True, "None or a number above 0")
# torch's linear schedules end a little below 0, so only `parse` refuses a negative `lr`.
_RANGES = {
    "lr": _Range(float, lambda x: -math.inf < x < math.inf, "a finite number"),
    "eps": _NON_NEGATIVE,
    "weight_decay": _NON_NEGATIVE,
    "beta1": _BETA,
    "beta2": _BETA,
    "alpha": _Range(float, lambda x: 0 <= x <= 1, "a number in [0, 1]"),
    "k": _Range(int, lambda x: 1 <= x < 2**53 and x % 1 == 0, "a whole number, 1 or more"),
    "seed": _Range(int, lambda x: 0 <= x < 2**63 and x % 1 == 0, "a whole number in [0, 2**63)"),
    "max_grad_norm": _POSITIVE,
    "adanorm_r": _Range(float, lambda x: 0 <= x <= 1, "a number in [0, 1]"),
    "n_sma_threshold": _Range(float, lambda x: 4 <= x < math.inf, "4 or more, where r_t is real"),
}
_COUNT = _Range(int, lambda x: -1 <= x < 2**53 and x % 1 == 0, "None or a whole number, 0 or more")
_RANGER21_RANGES = _RANGES | {
    "num_iterations": _RANGES["k"],
    "lookahead_merge_time": _RANGES["k"],
    "lookahead_blending_alpha": _RANGES["alpha"],
    "beta0": _BETA,
    "beta_softplus": _Range(float, lambda x: 0 < x < math.inf, "a finite number above 0"),
    "agc_clipping_value": _Range(float, lambda x: x >= 0, "None or a number, 0 or more"),
    **dict.fromkeys(["agc_eps", "warm_down_min_lr", "norm_loss_factor"], _NON_NEGATIVE),
    **dict.fromkeys(_STEPS, _COUNT),
}


def check_rule(rule: Any, option: str = "lr", base: str = "spec.RANGER") -> None:
    """Raise unless `rule` is a Rule with that option, as an edit of `base` is."""
    if not isinstance(rule, Rule):
        raise TypeError(f"rule must be a Rule, such as {base}.edit(...), but is {rule!r}")
    if option not in rule.program.options:
        raise TypeError(f"this optimizer needs an edit of {base}, but its rule has no {option}")


def lookahead(group: Mapping[str, Any]) -> tuple[int, Any]:
    """Return a group's k and α, under either optimizer's names."""
    if "n_sma_threshold" in group:
        return group["k"], group["alpha"]
    return group["lookahead_merge_time"], group["lookahead_blending_alpha"]


def names(rule: Rule) -> tuple[str, ...]:
    """Return the options' names, with `betas` split in two, as the spec has it."""
    return (*rule.program.options, *_STORAGE)


def real_names(rule: Rule) -> list[str]:
    """Return the options that may be tensors."""
    return [x for x in rule.program.options if x not in rule.flags and x not in _NEVER_TENSORS]


def as_group(named: Mapping[str, Any]) -> dict[str, Any]:
    """Return options as `param_groups` holds them."""
    group = {name: value for name, value in named.items() if name not in ("beta1", "beta2")}
    group["betas"] = named["beta1"], named["beta2"]
    return group


def _pair(betas: Any) -> tuple[Any, Any]:
    try:
        beta1, beta2 = betas
    except (TypeError, ValueError):
        raise ValueError(f"betas must be two numbers, but is {betas!r}") from None
    return beta1, beta2


def defaults(rule: Rule) -> dict[str, Any]:
    return as_group({**rule.program.options, **_STORAGE})


def group_of(rule: Rule, options: Options) -> dict[str, Any]:
    named = dict(zip(rule.program.options, options.of_rule, strict=False))
    return as_group(named | {"state_dtype": options.state_dtype, "seed": options.seed})


def meant(name: str, value: Any) -> Any:
    """Return the value that None stands for, in the options that may be None."""
    return _FOR_NONE.get(name) if value is None else value


def _checked(rule: Rule, name: str, value: Any) -> Any:
    if name == "state_dtype":
        if value is None:
            return None
        if str(value) in ("torch.bfloat16", "bfloat16"):  # a config file can hold only its name
            return torch.bfloat16
        raise ValueError(f"state_dtype must be None or torch.bfloat16, but is {value!r}")
    if isinstance(value, Tensor) and value.numel() == 1 and name in real_names(rule):
        return value  # reading it would stall a device or break a trace
    ranges = _RANGER21_RANGES if ranger21.is_ranger21(rule) else _RANGES
    allowed = _FLAG if name in rule.flags else ranges.get(name, _NUMBER)
    value = meant(name, value)
    try:
        number = float(value) if isinstance(value, str) else value  # YAML reads 1e-3 as text
        if allowed.holds(number):
            return allowed.convert(number)
    except (TypeError, ValueError, RuntimeError):
        pass
    label = {"beta1": "betas[0]", "beta2": "betas[1]"}.get(name, name)
    raise ValueError(f"{label} must be {allowed.wanted}, but is {value!r}")


def max_grad_norm(value: Any) -> float | None:
    return None if value is None else _checked(spec.RANGER, "max_grad_norm", value)


def _options(rule: Rule, named: dict[str, Any], device: torch.device | None) -> Options:
    """Gather values that were each checked, and check that they agree."""
    beta2, threshold = named["beta2"], named.get("n_sma_threshold")
    waits = "degenerated_to_sgd" in rule.program.conditions and not named["degenerated_to_sgd"]
    if waits and not isinstance(beta2, Tensor):
        (rho_inf,) = _RHO_INF.on_floats(beta2)
        if rho_inf <= threshold:
            raise ValueError(
                f"betas[1]={beta2} gives rho_inf={rho_inf:.4g}, which never passes "
                f"n_sma_threshold={threshold:g}, so no step would be taken. "
                "Raise betas[1], or set degenerated_to_sgd=True."
            )
    static = (*[named[flag] for flag in rule.flags], named["state_dtype"])
    *of_rule, state_dtype, seed = named.values()
    run_count = (0,) if rule.program.reads_run_count else ()
    return Options((*of_rule, *run_count), state_dtype, seed, static, device)


def parse(rule: Rule, given: Mapping[str, Any]) -> Options:
    """Check keyword arguments and fill in the defaults. Tensors stay tensors."""
    check_rule(rule)
    known = defaults(rule)
    for name in given:
        if name not in known:
            listed = ", ".join([*known, *extras.open_to(rule), "max_grad_norm"])
            raise TypeError(f"the optimizer has no option {name!r}. It has: {listed}")
    group = {**known, **given}
    group["beta1"], group["beta2"] = _pair(group["betas"])
    named = {name: _checked(rule, name, group[name]) for name in names(rule)}
    if not isinstance(named["lr"], Tensor) and named["lr"] < 0:
        raise ValueError(f"lr must be 0 or more, but is {named['lr']}")
    devices = [x.device for x in named.values() if isinstance(x, Tensor)]
    return _options(rule, named, devices[0] if devices else None)


def plain(rule: Rule, group: Mapping[str, Any]) -> dict[str, Any]:
    """Return a group's options as Python values, unchecked. It waits for any that a GPU holds."""

    def value(x: Any) -> Any:
        if isinstance(x, tuple | list):
            return tuple(map(value, x))
        return x.item() if hasattr(x, "item") else x

    return {name: value(group[name]) for name in defaults(rule)}


class Reader:
    """Checks a parameter group as it stands at each step. Tensors on the CPU become numbers."""

    def __init__(self, rule: Rule) -> None:
        self._rule, self._get = rule, operator.itemgetter(*defaults(rule))  # `betas` is last
        self._names = [*list(defaults(rule))[:-1], "beta1", "beta2"]
        self._named: dict[str, Any] = dict.fromkeys(names(rule))
        self._checked: list[Any] = [NotImplemented] * len(self._names)
        self._last: Options

    def read(self, group: Mapping[str, Any]) -> Options:
        """Check again only what has changed since the last call."""
        *values, betas = self._get(group)
        values += _pair(betas)
        if all(map(operator.is_, values, self._checked)):
            return self._last
        named, device = dict(self._named), None
        for i in compress(count(), map(operator.is_not, values, self._checked)):
            x = values[i].item() if _is_readable(values[i]) else values[i]
            values[i] = named[self._names[i]] = _checked(self._rule, self._names[i], x)
            if isinstance(x, Tensor):
                values[i], device = NotImplemented, x.device  # so that it is found again
        self._last = _options(self._rule, named, device)
        self._named, self._checked = named, values
        return self._last


def has_host_tensor(rule: Rule, group: Mapping[str, Any]) -> bool:
    return any(map(_is_readable, [*map(group.get, defaults(rule)), *group["betas"]]))


def _is_readable(x: Any) -> bool:
    """The schedule needs float64, which MPS lacks, so it is worked out on the host."""
    return isinstance(x, Tensor) and (x.is_cpu or x.is_mps) and x.numel() == 1
