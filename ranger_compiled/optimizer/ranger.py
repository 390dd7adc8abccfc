"""Ranger's signature."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ranger_compiled import options
from ranger_compiled.ir import Rule, extras, spec
from ranger_compiled.optimizer.base import RuleOptimizer, _States  # noqa: F401 (pickles name it)

_DEFAULT = options.defaults(spec.RANGER) | extras.DEFAULTS
_THEIR_THRESHOLD = "N_sma_threshhold"


class Ranger(RuleOptimizer):
    """RAdam with Lookahead and gradient centralization (GC), in fused kernels.

    With the defaults, the weights first move at step 6: until then the moments warm up.

    Args:
        params: parameters, named parameters, or dicts that define groups.
        lr: the learning rate, a number or a one-element tensor.
        betas: the decay rates of the two moments.
        alpha: how far the slow weights move towards the weights at a sync.
        k: the number of steps from one sync to the next.
        n_sma_threshold: the value of ρ_t from which steps are rectified.
        degenerated_to_sgd: take momentum SGD steps before that, instead of none.
        weight_decay: the strength of weight decay.
        weight_decouple: shrink the weights, instead of adding to the gradient.
        fixed_decay: do not scale decoupled decay by `lr`.
        use_gc: subtract from each row of a gradient its mean.
        gc_conv_only: do so only for parameters of four or more dimensions.
        eps: added to the root of the second moment.
        maximize: ascend instead of descending.
        adam_debias: do not correct the first moment's bias.
        adanorm: for the first moment, lengthen a gradient to the running mean of their lengths.
        adanorm_r: the decay rate of that mean.
        gc_loc: False centres the update instead of the gradient.
        max_grad_norm: clip all the gradients together to this norm, without writing to them. A
            step on which their norm is not finite is skipped.
        state_dtype: `torch.bfloat16`, or its name, halves the state. It is rounded stochastically.
        seed: seeds that rounding.
        compile: None compiles if it can and warns if not, True raises if not, False is eager.
        capturable: keep the counts on the GPU, so that a CUDA graph can record the step.
        rule: the equations to run, such as an edit of `spec.RANGER`.
        foreach, fused: accepted, so that other optimizers' calls run. They change nothing.
        **rule_options: values for the options that the rule has added.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = _DEFAULT["lr"],
        betas: tuple[float, float] | list[float] = _DEFAULT["betas"],
        alpha: float = _DEFAULT["alpha"],
        k: int = _DEFAULT["k"],
        n_sma_threshold: float = _DEFAULT["n_sma_threshold"],
        degenerated_to_sgd: bool = _DEFAULT["degenerated_to_sgd"],
        weight_decay: float = _DEFAULT["weight_decay"],
        weight_decouple: bool = _DEFAULT["weight_decouple"],
        fixed_decay: bool = _DEFAULT["fixed_decay"],
        use_gc: bool = _DEFAULT["use_gc"],
        gc_conv_only: bool = _DEFAULT["gc_conv_only"],
        eps: float = _DEFAULT["eps"],
        maximize: bool = _DEFAULT["maximize"],
        *,
        adam_debias: bool = _DEFAULT["adam_debias"],
        adanorm: bool = _DEFAULT["adanorm"],
        adanorm_r: float = _DEFAULT["adanorm_r"],
        gc_loc: bool = _DEFAULT["gc_loc"],
        max_grad_norm: float | None = None,
        state_dtype: torch.dtype | None = _DEFAULT["state_dtype"],
        seed: int = _DEFAULT["seed"],
        compile: bool | None = None,
        capturable: bool = False,
        rule: Rule = spec.RANGER,
        foreach: bool | None = None,
        fused: bool | None = None,
        **rule_options: float | bool | Tensor,
    ) -> None:
        given = {name: value for name, value in locals().items() if name in _DEFAULT}
        if isinstance(betas, Real):
            raise ValueError(
                f"betas must be two numbers, but is {betas!r}. The original Ranger takes (params, "
                "lr, alpha, k, ...) by position, but here betas comes third: use keywords."
            )
        if _THEIR_THRESHOLD in rule_options:
            if n_sma_threshold != _DEFAULT["n_sma_threshold"]:
                raise TypeError(f"give n_sma_threshold or {_THEIR_THRESHOLD}, but not both")
            given["n_sma_threshold"] = rule_options.pop(_THEIR_THRESHOLD)
        options.check_rule(rule, "n_sma_threshold", "spec.RANGER")
        # A distributed checkpoint must match in its keys, so these are absent unless they are used.
        for name, default in extras.DEFAULTS.items():
            if not extras.is_on(given[name], default):
                del given[name]
        super().__init__(params, given | rule_options, rule, max_grad_norm, compile, capturable)

    def _parts_of(self, rule: Rule) -> dict[str, Any]:
        return extras.open_to(rule)

    def _assembled(self, rule: Rule, parts: frozenset[str]) -> Rule:
        return extras.added(rule, parts)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, whose options override the optimizer's. A bad one is not added."""
        if isinstance(param_group, dict) and _THEIR_THRESHOLD in param_group:
            param_group.setdefault("n_sma_threshold", param_group.pop(_THEIR_THRESHOLD))
        super().add_param_group(param_group)
