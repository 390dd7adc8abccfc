"""A `torch.optim.Optimizer` that runs a rule. `Ranger` and `Ranger21` give it a signature."""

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
from ranger_compiled.ir import Rule, extras, spec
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

_GRAD = operator.attrgetter("grad")


class _States(defaultdict[Tensor, Any]):
    def __bool__(self) -> bool:
        """`torch.distributed.checkpoint` fills a falsy state by a dummy step, which would count."""
        return True


class RuleOptimizer(torch.optim.Optimizer):
    """The rule that runs has only those parts that some group has turned on, and any clipping."""

    def __init__(
        self,
        params: ParamsT,
        given: dict[str, Any],
        rule: Rule,
        max_grad_norm: float | None,
        compile: bool | None,
        capturable: bool,
    ) -> None:
        if compile not in (None, True, False):
            raise ValueError(f"compile must be None, True or False, but is {compile!r}")
        if capturable not in (True, False):
            raise ValueError(f"capturable must be True or False, but is {capturable!r}")
        parts = extras.turned_on(self._parts_of(rule), [given])
        self._start(rule, parts, None if compile is None else bool(compile), bool(capturable))
        _, used = extras.applied(self._rule, given)
        defaults = given | options.group_of(self._rule, options.parse(self._rule, used))
        if max_grad_norm is not None:
            defaults[clipping.KEY] = options.max_grad_norm(max_grad_norm)
        super().__init__(params, defaults | checkpoint.marks(rule))
        self.state = _States(dict)
        self._follow_clipping(clipping.threshold(self.param_groups))

    def _parts_of(self, rule: Rule) -> dict[str, Any]:
        """Return the options that decide what is in the rule, each with its value for "off"."""
        raise NotImplementedError

    def _assembled(self, rule: Rule, parts: frozenset[str]) -> Rule:
        raise NotImplementedError

    def _start(
        self,
        given_rule: Rule,
        parts: frozenset[str],
        compile: bool | None,
        capturable: bool,
        reaches: Any = None,
        clipped: engine.Clipped | None = None,
    ) -> None:
        self._given_rule, self._off = given_rule, self._parts_of(given_rule)
        self._traced = traced.register(self, given_rule)
        self._set_parts(parts)
        self._clipped = clipped or engine.Clipped(
            grad_norm=torch.tensor(torch.nan, dtype=torch.float64, device="cpu"),
            skipped_steps=torch.tensor(0, device="cpu"),
        )
        self._engine = engine.Engine(self._rule, compile, capturable, reaches, self._clipped)
        self._showing_slow_weights = False
        self._placeholders: dict[Tensor, leaf.State] = {}
        self._shapes = flattening.Shapes()

    def _set_parts(self, parts: frozenset[str]) -> None:
        self._parts, self._rule = parts, self._assembled(self._given_rule, parts)
        self._unused = [(name, off) for name, off in self._off.items() if name not in parts]
        self._traced = traced.named(self._traced.handle, self._rule)
        self._readers: list[options.Reader] = []  # one for each group

    def _follow_parts(self, groups: list[dict[str, Any]]) -> None:
        """Add the parts that `groups` have turned on, with their options and their buffers."""
        old, parts = self._rule, self._parts | extras.turned_on(self._off, groups)
        if parts == self._parts:
            return
        capture.refuse(capture.NOT_WARM)
        rule = self._assembled(self._given_rule, parts)
        for group in groups:
            options.Reader(rule).read(options.defaults(rule) | group)
        self._set_parts(parts)
        for group in self.defaults, *self.param_groups, *groups:
            group |= options.defaults(rule) | group
        for group in self.param_groups:
            allocate.add_buffers(old, rule, group, self.state)
        self._follow_clipping(clipping.threshold(groups))

    @property
    def state(self) -> defaultdict[Tensor, Any]:
        """Each parameter's count and buffers, as in any optimizer."""
        if torch.compiler.is_compiling():
            traced.declare(self._traced.handle, "read")
        return self._states

    @state.setter
    def state(self, state: defaultdict[Tensor, Any]) -> None:
        self._states = state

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
            "rule": self._given_rule,
            "parts": self._parts,
            "compile": self._engine.compile,
            "capturable": self._engine.capturable,
            "reaches": {key: ledger.on_host(x) for key, x in self._ledger().entries.items()},
            "clipped": engine.Clipped(self.grad_norm, self.skipped_steps),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "compile" in state:  # absent when `load_state_dict` calls this
            rule, compile = state.pop("rule", spec.RANGER), state.pop("compile")
            kept = state.pop("reaches", None), state.pop("clipped", None)
            self._start(
                rule,
                state.pop("parts", frozenset()),
                compile,
                state.pop("capturable", False),
                *kept,
            )
        self.state = _States(dict, state["state"])
        super().__setstate__({name: x for name, x in state.items() if name != "state"})
        del self.defaults["differentiable"]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a group, whose options override the optimizer's. A bad one is not added."""
        self._follow_parts(self.param_groups)
        if self.param_groups and isinstance(param_group, dict):
            in_force = self.param_groups[0].get(clipping.KEY)
            if in_force is not None or clipping.KEY in self.defaults:
                param_group.setdefault(clipping.KEY, in_force)
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        rule = self._assembled(self._given_rule, self._parts | extras.turned_on(self._off, [group]))
        given = {name: group[name] for name in options.defaults(rule) if name in group}
        group |= options.group_of(rule, options.parse(rule, given))
        settings = options.parse(rule, options.plain(rule, group))  # the values of tensors too
        if len(set(group["params"])) != len(group["params"]):
            raise ValueError("a parameter is in this group twice. List each one once.")
        if clipping.KEY in group:
            group[clipping.KEY] = options.max_grad_norm(group[clipping.KEY])
        if clipping.threshold([*self.param_groups[:1], group]):
            rule = rule.clipped
        for param in group["params"]:
            if param.requires_grad:
                inputs.check_param(rule, param, settings)
        self._shapes.record(len(self.param_groups), group)
        self.param_groups.append(group)
        self._follow_parts(self.param_groups)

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
        for group in groups:
            for name, off in self._unused:
                if name in group and extras.is_on(group[name], off):
                    self._follow_parts(groups)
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
        held = self._states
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
        self._follow_parts(self.param_groups)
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
        old_groups, parts = self.param_groups, self._parts

        def before(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
            nonlocal loaded, parts
            checkpoint.check_outline(saved, self.param_groups)
            saved, notice = peers.converted(self._rule, saved, self.param_groups)
            parts = checkpoint.parts_used(self._off, saved)
            rule = self._assembled(self._given_rule, parts)
            loaded = checkpoint.read(self._given_rule, rule, saved, self.param_groups, notice)
            pairs = zip(loaded.groups, self.param_groups, strict=True)
            rule = rule.clipped if clipping.threshold(loaded.groups) else rule
            self._shapes.check(rule, [{**x, "params": y["params"]} for x, y in pairs])
            return {"state": {}, "param_groups": loaded.groups}

        def after(_: Any) -> None:
            self.state.update(loaded.states)
            self._set_parts(parts)
            self._engine.load(self._rule_for(clipping.threshold(self.param_groups)), loaded.reaches)
            self.defaults |= options.defaults(self._rule) | self.defaults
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
        slow.check_rule(self._given_rule)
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
        slow.check_rule(self._given_rule)
        slow.reset(slow.stepped(self.param_groups, self.state, self._ledger()))

    def sync_lookahead(self) -> None:
        """Sync now, so that the weights and the slow weights are the same. The counts stay."""
        self._refuse_in_slow_weights("sync_lookahead")
        if slow.has_lookahead(self.rule):
            slow.check_reachable(self.state)
            slow.sync(slow.stepped(self.param_groups, self.state, self._ledger()))

    def explain(self) -> "Report":
        """Report what `step()` runs: formulas, graphs and kernels. It changes nothing."""
        from ranger_compiled.explain.report import Report

        self._follow_parts(self.param_groups)
        rule = self._rule_for(clipping.threshold(self.param_groups))
        return Report(rule, self.param_groups, self.state, self._engine.compile)
