"""The optimizer that users hold."""

import contextlib
import operator
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ranger_compiled import interrupts, options, private
from ranger_compiled.functional import leaf
from ranger_compiled.ir import Rule, spec
from ranger_compiled.optimizer import (
    allocate,
    checkpoint,
    clipping,
    flattening,
    peers,
    slow,
    traced,
)
from ranger_compiled.runtime import capture, engine, inputs, ledger, sharding
from ranger_compiled.runtime.live import Live

if TYPE_CHECKING:
    from ranger_compiled.explain.report import Report

_DEFAULT = options.defaults(spec.RANGER)
_GRAD = operator.attrgetter("grad")


class _States(defaultdict[Tensor, Any]):
    def __bool__(self) -> bool:
        """`torch.distributed.checkpoint` fills a falsy state by a dummy step, which would count."""
        return True


class Ranger(torch.optim.Optimizer):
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
        max_grad_norm: clip all the gradients together to this norm, without writing to them. A
            step on which their norm is not finite is skipped.
        state_dtype: `torch.bfloat16`, or its name, halves the state. It is rounded stochastically.
        seed: seeds that rounding.
        compile: None compiles if it can and warns if not, True raises if not, False is eager.
        capturable: keep the counts on the GPU, so that a CUDA graph can record the step.
        rule: the equations to run, such as an edit of `spec.RANGER`.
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
        max_grad_norm: float | None = None,
        state_dtype: torch.dtype | None = _DEFAULT["state_dtype"],
        seed: int = _DEFAULT["seed"],
        compile: bool | None = None,
        capturable: bool = False,
        rule: Rule = spec.RANGER,
        **rule_options: float | bool | Tensor,
    ) -> None:
        given = {name: value for name, value in locals().items() if name in _DEFAULT}
        if compile not in (None, True, False):
            raise ValueError(f"compile must be None, True or False, but is {compile!r}")
        if capturable not in (True, False):
            raise ValueError(f"capturable must be True or False, but is {capturable!r}")
        defaults = options.group_of(rule, options.parse(rule, given | rule_options))
        if max_grad_norm is not None:
            defaults[clipping.KEY] = options.max_grad_norm(max_grad_norm)
        self._start(rule, None if compile is None else bool(compile), bool(capturable))
        super().__init__(params, defaults | checkpoint.marks(rule))
        self.state = _States(dict)
        self._follow_clipping(clipping.threshold(self.param_groups))

    def _start(
        self,
        rule: Rule,
        compile: bool | None,
        capturable: bool,
        reaches: Any = None,
        clipped: engine.Clipped | None = None,
    ) -> None:
        self._rule = rule
        self._clipped = clipped or engine.Clipped(
            grad_norm=torch.tensor(torch.nan, dtype=torch.float64, device="cpu"),
            skipped_steps=torch.tensor(0, device="cpu"),
        )
        self._engine = engine.Engine(rule, compile, capturable, reaches, self._clipped)
        self._traced = traced.register(self)
        self._showing_slow_weights = False
        self._readers: list[options.Reader] = []  # one for each group
        self._placeholders: dict[Tensor, leaf.State] = {}
        self._shapes = flattening.Shapes()

    @property
    def state(self) -> defaultdict[Tensor, Any]:
        """Each parameter's count and buffers, as in any optimizer."""
        if torch.compiler.is_compiling():
            traced.declare(self._traced.handle, "read")
        return self.__dict__["state"]

    @state.setter
    def state(self, state: defaultdict[Tensor, Any]) -> None:
        self.__dict__["state"] = state

    @property
    def rule(self) -> Rule:
        """The equations that `step()` runs, after any clipping."""
        return self._rule

    @property
    def grad_norm(self) -> Tensor:
        """The gradients' norm before clipping, at the last step with `max_grad_norm`, or NaN."""
        return self._found()[0]

    @property
    def skipped_steps(self) -> Tensor:
        """How many steps `max_grad_norm` has skipped, since this optimizer was made."""
        return self._found()[1]

    def _found(self) -> tuple[Tensor, Tensor]:
        if torch.compiler.is_compiling():
            return self._clipped.grad_norm.clone(), self._clipped.skipped_steps.clone()
        return self._engine.found()

    def _ledger(self) -> ledger.Ledger:
        return self._engine.ledger(self.param_groups, self.state)

    def _rule_for(self, max_grad_norm: float | None) -> Rule:
        return self._rule.clipped if max_grad_norm else self._rule

    def _follow_clipping(self, max_grad_norm: float | None) -> None:
        """Change the engine's rule if clipping has been turned on or off."""
        if (rule := self._rule_for(max_grad_norm)) is not self._engine.rule:
            if max_grad_norm:
                clipping.refuse_inside_zero()
                self._shapes.check(rule, self.param_groups)
            self._engine.hand_back(self.param_groups, self.state)
            self._engine.change_rule(rule, self._ledger().entries)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {
            "state": _States(dict, self.state | self._engine.with_ints(self.state)),
            "rule": self.rule,
            "compile": self._engine.compile,
            "capturable": self._engine.capturable,
            "reaches": {key: ledger.on_host(x) for key, x in self._ledger().entries.items()},
            "clipped": engine.Clipped(self.grad_norm, self.skipped_steps),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "compile" in state:  # absent when `load_state_dict` calls this
            rule, compile = state.pop("rule", spec.RANGER), state.pop("compile")
            kept = state.pop("reaches", None), state.pop("clipped", None)
            self._start(rule, compile, state.pop("capturable", False), *kept)
        super().__setstate__({**state, "state": _States(dict, state["state"])})
        del self.defaults["differentiable"]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, whose options override the optimizer's. A bad one is not added."""
        if self.param_groups and isinstance(param_group, dict):
            in_force = self.param_groups[0].get(clipping.KEY)
            if in_force is not None or clipping.KEY in self.defaults:
                param_group.setdefault(clipping.KEY, in_force)
        super().add_param_group(param_group)
        rule, group = self.rule, self.param_groups.pop()
        given = {name: group[name] for name in options.defaults(rule)}
        group |= options.group_of(rule, options.parse(rule, given))
        settings = options.parse(rule, options.plain(rule, group))  # the values of tensors too
        if len(set(group["params"])) != len(group["params"]):
            raise ValueError("a parameter is in this group twice. List each one once.")
        if clipping.KEY in group:
            group[clipping.KEY] = options.max_grad_norm(group[clipping.KEY])
        rule = self._rule_for(clipping.threshold([*self.param_groups[:1], group]))
        for param in group["params"]:
            if param.requires_grad:
                inputs.check_param(rule, param, settings)
        self._shapes.record(len(self.param_groups), group)
        self.param_groups.append(group)

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if not torch.compiler.is_compiling():
            self._update(self.param_groups)
            return loss
        # Dynamo fixes the value of every float in the groups if it sees them as an attribute.
        # A subclass may have made them a property.
        groups = vars(self).get("param_groups") or self.param_groups
        if any(sharding.is_sharded(p) for x in groups for p in x["params"]):
            self._update(groups)
        else:
            traced.step(groups, self._traced, self._clipped)
        return loss

    _step_with_hooks = torch.optim.Optimizer.profile_hook_step(_step)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Take one step. If a `closure` is given, call it first and return its result."""
        # torch's wrapper costs as much as a small model's step, so it is used only when needed.
        if private.may_be_watched(self):
            return self._step_with_hooks(*args, **kwargs)
        return self._step(*args, **kwargs)

    step.hooked = True  # type: ignore[attr-defined]
    # A scheduler's own wrapper would break the graph. In return, `_update` sets `_opt_called`.
    step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients, or zero them. Unlike torch's, this is no graph break."""
        if torch.compiler.is_compiling():
            traced.zero_grad(vars(self).get("param_groups") or self.param_groups, set_to_none)
        else:
            super().zero_grad(set_to_none)

    @torch.compiler.disable
    def _update(
        self,
        groups: list[dict[str, Any]],
        from_graph: traced.Tensors | None = None,
    ) -> None:
        """Step with the options in `groups`, and with a graph's own tensors if it has any."""
        self._opt_called = True
        self._refuse_in_slow_weights("step")
        if self._placeholders:
            self._drop_placeholders()
        if not self._engine.capturable:
            capture.refuse(capture.NOT_CAPTURABLE)
        elif capture.is_capturing():
            self._refuse_host_tensors()
        if len(self._readers) != len(groups):
            self._readers = [options.Reader(self.rule) for _ in groups]
        everyone, owners, settings, max_grad_norm = [], [], [], None
        for i, group in enumerate(groups):
            if "step_counter" in group:
                peers.refuse_unconverted(group)
            if max_grad_norm is None and group.get(clipping.KEY) is not None:
                max_grad_norm = clipping.threshold(groups)
                clipping.refuse_inside_backward()
            everyone += group["params"]
            owners += [i] * len(group["params"])
            settings.append(self._readers[i].read(group))
        if max_grad_norm or self._engine.rule is not self._rule:
            self._follow_clipping(max_grad_norm)

        if from_graph is None:
            grads = list(map(_GRAD, everyone))
            positions = [i for i, grad in enumerate(grads) if grad is not None]
        else:
            positions, params, grads = from_graph
        keys = everyone
        if len(positions) < len(everyone):
            keys, owners = [everyone[i] for i in positions], [owners[i] for i in positions]
            grads = [x for x in grads if x is not None]
        if from_graph is None:
            params = keys
        else:
            traced.check_ties(params, keys)
        if not keys:
            return

        # A tensor's hash is slow, and the state is usually in the parameters' order already.
        held = self.__dict__["state"]
        in_order = len(held) == len(keys) and all(map(operator.is_, held, keys))
        states: list[Any] = list(held.values() if in_order else map(held.get, keys))
        new = {}
        if not all(states):
            capture.refuse(capture.NOT_WARM)
            self._shapes.check(self._engine.rule, groups)
            lacking = [i for i, state in enumerate(states) if not state]
            state_dtypes = [settings[owners[i]].state_dtype for i in lacking]
            made = allocate.states(self.rule, [keys[i] for i in lacking], state_dtypes)
            for i, state in zip(lacking, made, strict=True):
                states[i] = new[keys[i]] = state
        try:
            held.update(new)
            live = Live(positions, params, grads, states, owners, settings, groups, held)
            self._engine.step(live, max_grad_norm)
        except BaseException:
            for key in [key for key, state in new.items() if not state["step"]]:
                held.pop(key, None)
            raise
        if not in_order and len(keys) == len(everyone) == len(held):
            with interrupts.held():
                held.update({key: held.pop(key) for key in keys})

    def _refuse_host_tensors(self) -> None:
        if any(options.has_host_tensor(self.rule, group) for group in self.param_groups):
            capture.refuse(capture.OPTION_ON_HOST)

    def _drop_placeholders(self) -> None:
        """Forget the state that `state_dict` made up, since the parameters may have changed."""
        for param, state in self._placeholders.items():
            if self.state.get(param) is state and not state.get("step"):
                del self.state[param]
        self._placeholders.clear()

    def state_dict(self) -> dict[str, Any]:
        """Return a checkpoint, which `torch.load(..., weights_only=True)` can read back."""
        if self._showing_slow_weights:
            warnings.warn(
                "Inside slow_weights() the model holds the slow weights, so a checkpoint of it "
                "will not resume the same run. Save training checkpoints outside the block.",
                stacklevel=2,
            )
        self._drop_placeholders()
        reaches = self._ledger()
        # A distributed checkpoint is loaded into these buffers.
        if not any(state for key, state in self.state.items() if isinstance(key, Tensor)):
            for group in self.param_groups:
                params = list(filter(checkpoint.is_trainable, group["params"]))
                made = allocate.states(self.rule, params, [group["state_dtype"]] * len(params))
                self._placeholders |= zip(params, made, strict=True)
            self.state.update(self._placeholders)

        def complete(_: Any, packed: dict[str, Any]) -> dict[str, Any]:
            return checkpoint.write(self.rule, packed, self.param_groups, reaches)

        with self.register_state_dict_post_hook(complete, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of ours or of another Ranger. If it does not fit, nothing changes."""
        self._refuse_in_slow_weights("load_state_dict")
        # The base class would cast the state to the parameters' dtypes, so it gets only the
        # groups. Working through hooks keeps the user's own hooks on either side of the load.
        loaded: checkpoint.Loaded
        old_groups = self.param_groups

        def before(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            nonlocal loaded
            loaded = checkpoint.read(self.rule, saved, self.param_groups)
            pairs = zip(loaded.groups, self.param_groups, strict=True)
            rule = self._rule_for(clipping.threshold(loaded.groups))
            self._shapes.check(rule, [{**x, "params": y["params"]} for x, y in pairs])
            return {"state": {}, "param_groups": loaded.groups}

        def after(_: Any) -> None:
            self.state.update(loaded.states)
            self._engine.load(loaded.reaches)
            self._placeholders.clear()
            checkpoint.keep_tensors(self.rule, old_groups, self.param_groups)

        with (
            self.register_load_state_dict_pre_hook(before),
            self.register_load_state_dict_post_hook(after, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def _refuse_in_slow_weights(self, method: str) -> None:
        if self._showing_slow_weights:
            raise RuntimeError(
                f"{method}() cannot run inside slow_weights(), whose end would undo it"
            )

    @contextlib.contextmanager
    def slow_weights(self) -> Iterator[None]:
        """Put the slow weights into the model for the length of a `with` block."""
        slow.check_rule(self.rule)
        slow.check_reachable(self.state)
        was_showing, self._showing_slow_weights = self._showing_slow_weights, True
        try:
            with slow.shown(slow.stepped(self.param_groups, self.state, self._ledger())):
                yield
        finally:
            self._showing_slow_weights = was_showing

    def reset_slow_weights(self) -> None:
        """Set the slow weights to the weights, so that the next sync keeps even a small change."""
        self._refuse_in_slow_weights("reset_slow_weights")
        slow.check_rule(self.rule)
        slow.reset(slow.stepped(self.param_groups, self.state, self._ledger()))

    def explain(self) -> "Report":
        """Report what `step()` runs: formulas, graphs and kernels. It changes nothing."""
        from ranger_compiled.explain.report import Report

        rule = self._rule_for(clipping.threshold(self.param_groups))
        return Report(rule, self.param_groups, self.state, self._engine.compile)
