"""Ranger's hyperparameters: their defaults, and what values they may take."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ranger_compiled.ir import lower


class Options(NamedTuple):
    """One group's hyperparameters. `betas` is split in two, as the spec has it."""

    lr: float | Tensor = 1e-3
    alpha: float | Tensor = 0.5
    k: int = 6
    n_sma_threshold: float = 5
    degenerated_to_sgd: bool = False
    weight_decay: float | Tensor = 0.0
    weight_decouple: bool = True
    fixed_decay: bool = False
    use_gc: bool = True
    gc_conv_only: bool = False
    eps: float | Tensor = 1e-5
    maximize: bool = False
    state_dtype: torch.dtype | None = None
    seed: int = 0
    beta1: float | Tensor = 0.95
    beta2: float | Tensor = 0.999
    device: torch.device | None = None  # where the options that are tensors live

    def group(self) -> dict[str, Any]:
        """Return the options as `param_groups` holds them."""
        *values, beta1, beta2, _ = self
        return {**dict(zip(_NAMES, values, strict=True)), "betas": (beta1, beta2)}


_NAMES = Options._fields[:-3]
_DEFAULT = Options()
DEFAULTS = _DEFAULT.group()

# The options that may be tensors, and that schedulers change.
REAL = ("lr", "beta1", "beta2", "alpha", "weight_decay", "eps")

_NON_NEGATIVE = (float, lambda x: 0 <= x < math.inf, "a finite number, 0 or more")
_BETA = (float, lambda x: 0 <= x < 1, "a number in [0, 1)")
_FLAG = (bool, lambda x: x in (0, 1), "True or False")
_RULES: dict[str, tuple[Callable[[Any], Any], Callable[[Any], bool], str]] = {
    # torch's linear schedules end a little below 0, so only `parse` refuses a negative rate.
    "lr": (float, lambda x: -math.inf < x < math.inf, "a finite number"),
    "eps": _NON_NEGATIVE,
    "weight_decay": _NON_NEGATIVE,
    "beta1": _BETA,
    "beta2": _BETA,
    "alpha": (float, lambda x: 0 <= x <= 1, "a number in [0, 1]"),
    "k": (int, lambda x: 1 <= x < 2**53 and x % 1 == 0, "a whole number, 1 or more"),
    "seed": (int, lambda x: 0 <= x < 2**63 and x % 1 == 0, "a whole number in [0, 2**63)"),
    "n_sma_threshold": (float, lambda x: 4 <= x < math.inf, "4 or more, where r_t is real"),
}

_get = operator.itemgetter(*_NAMES)
for_schedule = operator.attrgetter(*lower.OPTIONS)  # the lowered schedule's arguments


def _checked(name: str, value: Any) -> Any:
    if name == "state_dtype":
        if value in (None, torch.bfloat16):
            return value
        raise ValueError(f"state_dtype must be None or torch.bfloat16, but is {value!r}")
    convert, holds, wanted = _RULES.get(name, _FLAG)
    if isinstance(value, Tensor) and name in REAL and value.numel() == 1:
        return value  # reading it would stall a device or break a trace
    try:
        number = float(value) if isinstance(value, str) else value  # YAML reads 1e-3 as text
        if holds(number):
            return convert(number)
    except (TypeError, ValueError, RuntimeError):
        pass
    label = {"beta1": "betas[0]", "beta2": "betas[1]"}.get(name, name)
    raise ValueError(f"{label} must be {wanted}, but is {value!r}")


def _values(group: Mapping[str, Any], named: Iterable[Any]) -> tuple[Any, ...]:
    try:
        beta1, beta2 = group["betas"]
    except (TypeError, ValueError):
        raise ValueError(f"betas must be two numbers, but is {group['betas']!r}") from None
    return (*named, beta1, beta2)


def _replaced(options: Options, changes: Iterable[tuple[int, Any]]) -> Options:
    """Return `options`, which hold no tensor, with a checked value at each place in `changes`."""
    fields: list[Any] = [*options]
    for place, value in changes:
        fields[place] = value = _checked(Options._fields[place], value)
        if fields[-1] is None and isinstance(value, Tensor):
            fields[-1] = value.device
    options = Options(*fields)
    if not options.degenerated_to_sgd and not isinstance(options.beta2, Tensor):
        rho_inf = lower.rho_inf(options.beta2)
        if rho_inf <= options.n_sma_threshold:
            raise ValueError(
                f"betas[1]={options.beta2} gives rho_inf={rho_inf:.4g}, which never passes "
                f"n_sma_threshold={options.n_sma_threshold:g}, so no step would be taken. "
                "Raise betas[1], or set degenerated_to_sgd=True."
            )
    return options


def parse(given: Mapping[str, Any]) -> Options:
    """Check keyword arguments and fill in the defaults. Tensors stay tensors."""
    for name in given:
        if name not in DEFAULTS:
            raise TypeError(f"Ranger has no option {name!r}. It has: {', '.join(DEFAULTS)}")
    group = {**DEFAULTS, **given}
    options = _replaced(_DEFAULT, enumerate(_values(group, [group[name] for name in _NAMES])))
    if not isinstance(options.lr, Tensor) and options.lr < 0:
        raise ValueError(f"lr must be 0 or more, but is {options.lr}")
    return options


def plain(group: Mapping[str, Any]) -> dict[str, Any]:
    """Return a group's options as Python values, unchecked. It waits for any that a GPU holds."""

    def value(x: Any) -> Any:
        if isinstance(x, tuple | list):
            return tuple(map(value, x))
        return x.item() if hasattr(x, "item") else x

    return {name: value(group[name]) for name in DEFAULTS}


def read(group: Mapping[str, Any], last: Options = _DEFAULT) -> Options:
    """Check a parameter group as it stands now. Tensors on the CPU become numbers.

    What it shares with `last`, any earlier result, is not checked again.
    """
    values = _values(group, _get(group))
    if all(map(operator.is_, values, last)):
        return last
    last = last if last.device is None else _DEFAULT
    changes = compress(enumerate(values), map(operator.is_not, values, last))
    return _replaced(last, [(i, x.item() if _is_readable(x) else x) for i, x in changes])


def _is_readable(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_cpu and x.numel() == 1
