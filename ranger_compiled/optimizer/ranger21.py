"""Ranger21's signature, which is that of `pytorch_optimizer.Ranger21`."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ranger_compiled import options
from ranger_compiled.ir import Rule, extras, ranger21
from ranger_compiled.optimizer.base import RuleOptimizer

_DEFAULT = options.defaults(ranger21.RANGER21)
_LENGTHS = ranger21.RANGER21.program.scalars(ranger21.warm_up, ranger21.warm_down)


class Ranger21(RuleOptimizer):
    """Ranger21 (arXiv 2106.13731), in fused kernels. A part that is off in all groups is left out.

    Args:
        params: parameters, named parameters, or dicts that define groups.
        num_iterations: the steps in the whole run, for the schedule.
        lr: the peak learning rate, a number or a one-element tensor.
        beta0: how much of the older momentum is taken from the newer.
        betas: the decay rates of the moments.
        use_softplus: smooth the root of the second moment.
        beta_softplus: the sharpness of that.
        disable_lr_scheduler: use `lr` as it is, with no warm-up or warm-down.
        num_warm_up_iterations: None gives 2 / (1 − β₂), or 22% of a run that is short.
        num_warm_down_iterations: None gives the last 28% of the run.
        warm_down_min_lr: the rate at the end.
        agc_clipping_value: the longest that a gradient's row may be, as a part of the weights' row.
            None turns this clipping off.
        agc_eps: the least length that it takes a row of weights to have.
        centralize_gradients: subtract from each row of a gradient its mean.
        normalize_gradients: divide each gradient by its standard deviation.
        lookahead_merge_time: the number of steps from one sync to the next.
        lookahead_blending_alpha: how far the slow weights move at a sync. 1 turns Lookahead off.
        weight_decay: the strength of decay, which is divided by the root of the model's mean v.
        weight_decouple: shrink the weights, instead of adding to the gradient.
        fixed_decay: do not scale decoupled decay by the rate.
        norm_loss_factor: how strongly each row of weights is drawn to length 1.
        eps: added to the root of the second moment.
        maximize: ascend instead of descending.
        rule: an edit of `ranger21.RANGER21`, which then runs with all its parts.

    The other keywords are `Ranger`'s.
    """

    def __init__(
        self,
        params: ParamsT,
        num_iterations: int,
        lr: float | Tensor = _DEFAULT["lr"],
        beta0: float = _DEFAULT["beta0"],
        betas: tuple[float, float] | list[float] = _DEFAULT["betas"],
        use_softplus: bool = _DEFAULT["use_softplus"],
        beta_softplus: float = _DEFAULT["beta_softplus"],
        disable_lr_scheduler: bool = _DEFAULT["disable_lr_scheduler"],
        num_warm_up_iterations: int | None = None,
        num_warm_down_iterations: int | None = None,
        warm_down_min_lr: float = _DEFAULT["warm_down_min_lr"],
        agc_clipping_value: float | None = _DEFAULT["agc_clipping_value"],
        agc_eps: float = _DEFAULT["agc_eps"],
        centralize_gradients: bool = _DEFAULT["centralize_gradients"],
        normalize_gradients: bool = _DEFAULT["normalize_gradients"],
        lookahead_merge_time: int = _DEFAULT["lookahead_merge_time"],
        lookahead_blending_alpha: float = _DEFAULT["lookahead_blending_alpha"],
        weight_decay: float = _DEFAULT["weight_decay"],
        weight_decouple: bool = _DEFAULT["weight_decouple"],
        fixed_decay: bool = _DEFAULT["fixed_decay"],
        norm_loss_factor: float = _DEFAULT["norm_loss_factor"],
        eps: float = _DEFAULT["eps"],
        maximize: bool = _DEFAULT["maximize"],
        *,
        foreach: bool | None = None,
        fused: bool | None = None,
        adam_debias: bool = _DEFAULT["adam_debias"],
        max_grad_norm: float | None = None,
        state_dtype: torch.dtype | None = _DEFAULT["state_dtype"],
        seed: int = _DEFAULT["seed"],
        compile: bool | None = None,
        capturable: bool = False,
        rule: Rule = ranger21.RANGER21,
        **rule_options: float | bool | Tensor,
    ) -> None:
        given = {name: value for name, value in locals().items() if name in _DEFAULT}
        options.check_rule(rule, "lookahead_merge_time", "ranger21.RANGER21")
        for name in ranger21.left_out(rule):
            if extras.is_on(given[name], off := ranger21.PARTS[name][0]):
                raise ValueError(
                    f"the rule leaves out the part that {name} controls. Edit ranger21.RANGER21, "
                    f"which has every part, or pass {name}={off}."
                )
        super().__init__(params, given | rule_options, rule, max_grad_norm, compile, capturable)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, whose options override the optimizer's. A bad one is not added."""
        super().add_param_group(param_group)
        # The lengths are fixed now, so that the group's own β₂, or a scheduler's, cannot move them.
        group, base = self.param_groups[-1], ranger21.RANGER21
        plain = options.plain(base, group | {"betas": self.defaults["betas"]})
        up, down = map(round, _LENGTHS(1, *options.parse(base, plain).of_rule))
        group |= {"num_warm_up_iterations": up, "num_warm_down_iterations": down}

    def _parts_of(self, rule: Rule) -> dict[str, Any]:
        return {x: off for x, (off, _) in ranger21.PARTS.items() if rule == ranger21.RANGER21}

    def _assembled(self, rule: Rule, parts: frozenset[str]) -> Rule:
        return ranger21.with_only(parts) if rule == ranger21.RANGER21 else rule
