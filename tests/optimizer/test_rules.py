"""An edited rule has all that Ranger has."""

import copy
import io
import pickle

import pytest
import sympy
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from ranger_compiled import Ranger, functional
from ranger_compiled.ir import Model, Param, Row, spec
from ranger_compiled.kernels import cache
from tests import rules
from tests.training import assert_same, gradients, joined, parameters, params_of, snapshot, train

BF16 = torch.bfloat16
each_rule = pytest.mark.parametrize("rule", rules.ALL.values(), ids=rules.ALL)
with_buffers = pytest.mark.parametrize(
    "rule", [rules.AMSGRAD, rules.TOTALS], ids=["each", "single"]
)


def pure_run(params, rule, steps, step=functional.step, absent=lambda t, i: False, **options):
    params = [x.detach() for x in params]
    state = functional.init(params, rule=rule)
    for t in range(steps):
        grads = [None if absent(t, i) else x for i, x in enumerate(gradients(params, t))]
        params, state = step(params, grads, state, rule=rule, **options)
    return [
        {x: y.cpu() for x, y in {"param": p, **s}.items()}
        for p, s in zip(params, state, strict=True)
    ]


def test_the_running_maximum_is_that_of_a_plain_loop(device, compile):
    (param,) = parameters([(7,)], device, torch.float64)
    optimizer = Ranger([param], rule=rules.AMSGRAD, gamma=0.9, betas=(0, 0.8), compile=compile)
    v = largest = torch.zeros_like(param)
    for t in range(20):
        train(optimizer, 1, start=t)
        v = 0.8 * v + 0.2 * param.grad**2
        largest = torch.maximum(0.9 * largest, v)
    assert (largest > v).any()
    torch.testing.assert_close(optimizer.state[param]["max_exp_avg_sq"], largest)


def test_a_cautious_mask_stops_the_elements_that_disagree(device, compile):
    param = torch.zeros(2, device=device)
    optimizer = Ranger([param], rule=rules.CAUTIOUS, degenerated_to_sgd=True, compile=compile)
    for grad in [1.0, 1.0], [1.0, -0.1]:
        before, param.grad = param.clone(), torch.tensor(grad, device=device)
        optimizer.step()
    assert (param != before).tolist() == [True, False]


@each_rule
def test_it_agrees_with_the_pure_step_on_odd_layouts_and_missing_gradients(device, compile, rule):
    def absent(t, i):
        return t > 0 and (t + i) % 4 == 0

    shapes = [(5, 37), (2100,), (), (70, 3), (4, 5), (3, 4, 6), (2, 3), (3, 2), (2, 2, 2)]
    params = [x.detach() for x in parameters(shapes, device)]
    params[4] = torch.stack([params[4]] * 2, -1)[..., 0]
    if rule in (rules.ROWS, rules.TOTALS):  # each layout takes seconds to compile
        params[3] = params[3].t().contiguous().t()
        params[5] = params[5].transpose(0, 1).contiguous().transpose(0, 1)
    wanted = pure_run(params, rule, 13, absent=absent, lr=0.1)
    optimizer = Ranger(params, lr=0.1, rule=rule, compile=compile)
    for t in range(13):
        for i, grad in enumerate(gradients(params, t)):
            params[i].grad = None if absent(t, i) else grad
        optimizer.step()
    assert_same(optimizer, wanted, tolerance=2e-5)


@each_rule
def test_an_eager_leaf_that_is_not_packed_takes_the_same_steps(device, rule):
    optimizer = train(Ranger(parameters([(3, 4)], device), lr=0.1, rule=rule, compile=False), 13)
    wanted = pure_run(parameters([(3, 4)], device), rule, 13, lr=0.1)
    assert_same(optimizer, wanted, tolerance=1e-5)


@pytest.mark.parametrize("limit", [1e300, float("inf")])
def test_an_option_may_be_too_large_for_the_weights_dtype(device, compile, limit):
    rule = spec.RANGER.edit(
        {spec.g_t: sympy.Min(spec.g - spec.g_bar, rules.gamma)}, options={"gamma": 1.0}
    )
    ours = Ranger(parameters([(3, 4)], device), rule=rule, gamma=limit, compile=compile)
    plain = Ranger(parameters([(3, 4)], device), compile=False)
    assert_same(train(ours, 7), train(plain, 7), tolerance=1e-6)


def test_a_rule_far_from_ranger_keeps_only_the_state_and_the_checks_that_it_needs(compile):
    direction = sympy.sign(spec.beta1 * spec.m + (1 - spec.beta1) * spec.g)
    lion = spec.RANGER.edit(
        {
            spec.theta_t: spec.theta - spec.lr * direction,
            spec.m_t: spec.beta2 * spec.m + (1 - spec.beta2) * spec.g,
            spec.v_t: spec.v,
            spec.phi_t: spec.phi,
        }
    )
    param = torch.zeros(2, 2)
    param.grad = torch.tensor([[1.0, -2.0], [0.0, 4.0]])
    optimizer = Ranger([param], lr=0.5, betas=(0.9, 0.5), rule=lion, compile=compile)
    optimizer.step()
    assert param.tolist() == [[-0.5, 0.5], [0, -0.5]]
    assert [optimizer.state[param][name].numel() for name in lion.buffers] == [4, 1, 1]
    with pytest.raises(RuntimeError, match="no slow weights"):
        optimizer.reset_slow_weights()
    with pytest.raises(RuntimeError, match="no slow weights"), optimizer.slow_weights():
        pass


def test_reductions_cover_tensors_of_many_blocks_and_dtypes_in_any_group(device, compile):
    rule = spec.RANGER.edit(
        {spec.g_t: Row.max(spec.g) + Param.mean(spec.g) + Model.sum(spec.g**2) / 1e6}
    )
    shapes = [(600, 1000), (600_001,), (2, 70_000), (0, 3), (9,)]
    params = parameters(shapes, device) + parameters([(3, 4)], device, torch.float64)
    groups = [{"params": params[:2]}, {"params": params[2:], "lr": 0.1}]
    optimizer = train(Ranger(groups, rule=rule, betas=(0, 0.9), compile=compile), 1)
    total = sum(x.grad.double().square().sum() for x in params) / 1e6
    for param in params:
        wanted = param.grad.amax(-1, keepdim=True) + param.grad.double().mean() + total
        got = optimizer.state[param]["exp_avg"]
        torch.testing.assert_close(got, wanted.to(got.dtype).expand_as(got))


def test_complex_rows_keep_their_parts_apart_and_totals_cover_both(device, compile):
    rule = spec.RANGER.edit({spec.g_t: Row.max(spec.g) + Param.mean(spec.g**2)})
    (param,) = parameters([(3, 4)], device, torch.complex64)
    optimizer = train(Ranger([param], rule=rule, betas=(0, 0.9), compile=compile), 1)
    parts = torch.view_as_real(param.grad)
    wanted = (parts.amax(1, keepdim=True) + parts.square().mean()).expand(3, 4, 2)
    torch.testing.assert_close(torch.view_as_real(optimizer.state[param]["exp_avg"]), wanted)


@with_buffers
def test_16_bit_weights_follow_the_pure_step(device, compile, rule):
    optimizer = train(Ranger(parameters(device=device, dtype=BF16), rule=rule, compile=compile), 13)
    wanted = pure_run(parameters(device=device, dtype=BF16), rule, 13)
    assert_same(joined(snapshot(optimizer)), joined(wanted), tolerance=1e-5)


def test_state_dtype_narrows_new_buffers_of_elements_only():
    for rule, name, dtype in (
        (rules.AMSGRAD, "max_exp_avg_sq", BF16),
        (rules.TOTALS, "norm", torch.float32),
    ):
        optimizer = train(Ranger(parameters(), rule=rule, state_dtype=BF16, compile=False), 2)
        assert {state[name].dtype for state in optimizer.state.values()} == {dtype}


def test_a_new_option_works_per_group_and_changes_without_a_compile(device, compile):
    def make(params, **options):
        return Ranger(params, lr=0.1, rule=rules.AMSGRAD, compile=compile, **options)

    first, second = (parameters(device=device) for _ in range(2))
    both = train(make([{"params": first, "gamma": 0.1}, {"params": second}], gamma=0.7), 1)
    apart = [train(make(parameters(device=device), gamma=x), 1) for x in (0.1, 0.7)]
    kernels = dict(cache._kernels)
    for t in range(1, 13):
        both.param_groups[1]["gamma"] = apart[1].param_groups[0]["gamma"] = 1.5 + 0.01 * t
        for optimizer in (both, *apart):
            train(optimizer, 1, start=t)
    assert_same(both, snapshot(apart[0]) + snapshot(apart[1]))
    assert not torch.equal(first[0], second[0])
    assert cache._kernels == kernels


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"gama": 0.5}, TypeError, "no option 'gama'.*gamma"),
        ({"gamma": "high"}, ValueError, "gamma must be a number"),
        ({"gamma": float("nan")}, ValueError, "gamma must be a number"),
        ({"rule": "amsgrad"}, TypeError, "rule must be a Rule"),
    ],
)
def test_a_bad_option_or_rule_is_named(options, error, message):
    with pytest.raises(error, match=message):
        Ranger(parameters(), **{"rule": rules.AMSGRAD, **options})


def through_a_file(checkpoint):
    torch.save(checkpoint, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@with_buffers
@pytest.mark.parametrize("stop", [0, 8])
def test_a_checkpoint_and_a_copy_resume_bit_for_bit(device, compile, rule, stop):
    original = train(Ranger(parameters(device=device), rule=rule, gamma=0.3, compile=compile), stop)
    resumed = Ranger([x.detach().clone() for x in params_of(original)], rule=rule, compile=compile)
    resumed.load_state_dict(through_a_file(original.state_dict()))
    twins = resumed, copy.deepcopy(original), pickle.loads(pickle.dumps(original))
    train(original, 7, start=stop)
    for twin in twins:
        assert_same(train(twin, 7, start=stop), original)


@pytest.mark.parametrize(
    "pair", [(spec.RANGER, rules.AMSGRAD), (rules.AMSGRAD, spec.RANGER)], ids=["lacks", "extra"]
)
def test_the_state_of_another_rule_is_refused(pair):
    saver, loader = (train(Ranger(parameters(), rule=x, compile=False), 3) for x in pair)
    before = snapshot(loader)
    with pytest.raises(ValueError, match=r"another rule.*max_exp_avg_sq"):
        loader.load_state_dict(saver.state_dict())
    assert_same(loader, before)
    params = [x.detach() for x in parameters()]
    with pytest.raises(ValueError, match="max_exp_avg_sq"):
        functional.step(params, params, functional.init(params, rule=pair[0]), rule=pair[1])


def test_a_single_buffer_of_the_wrong_shape_is_refused(compile):
    optimizer = train(Ranger(parameters(), rule=rules.TOTALS, compile=compile), 3)
    optimizer.state[params_of(optimizer)[0]]["norm"] = torch.zeros(5, 37)
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=r"its norm is .*\(5, 37\)"):
        optimizer.step()
    assert_same(optimizer, before)


def test_an_option_that_the_checkpoint_lacks_keeps_its_value():
    rule = spec.RANGER.edit({spec.g_t: rules.gamma * spec.g}, options={"gamma": 1.0})
    optimizer = Ranger(parameters(), rule=rule, gamma=0.25)
    optimizer.load_state_dict(train(Ranger(parameters(), lr=0.5, compile=False), 3).state_dict())
    assert (optimizer.param_groups[0]["gamma"], optimizer.param_groups[0]["lr"]) == (0.25, 0.5)


@pytest.mark.cpp
@with_buffers
def test_a_compiled_loop_follows_a_changing_option(device, rule):
    def run(wrap):
        optimizer = Ranger(parameters(device=device), lr=0.1, rule=rule, compile=True)
        step = wrap(optimizer.step)
        for t in range(13):
            optimizer.param_groups[0]["gamma"] = 0.9 - 0.01 * t
            train(optimizer, 1, start=t, step=step)
        return optimizer

    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor")
    assert_same(run(torch.compile(fullgraph=True, backend=counter)), run(lambda f: f))
    assert counter.frame_count == (1 if torch.__version__ >= "2.13" else 2)


@pytest.mark.cpp
def test_the_pure_step_compiles_whole_and_maps_over_an_ensemble(device):
    params, rule = parameters([(5, 37), (7,)], device), rules.TOTALS
    torch.compiler.reset()
    wanted = pure_run(params, rule, 8, lr=0.1)
    step = torch.compile(functional.step, fullgraph=True)
    torch.testing.assert_close(pure_run(params, rule, 8, step, lr=0.1), wanted)

    def final(lr):
        return pure_run(params, rule, 8, lr=lr)[0]["param"]

    ensemble = torch.func.vmap(final, randomness="same")(torch.tensor([0.5, 0.1], device=device))
    torch.testing.assert_close(ensemble[1], wanted[0]["param"])


def test_pure_state_owns_its_memory():
    params, grads = [torch.ones(3)], [torch.ones(3)]
    state = functional.init(params, rule=rules.HISTORY)
    _, (new,) = functional.step(params, grads, state, rule=rules.HISTORY)
    params[0].zero_(), grads[0].zero_()
    assert new["last_weights"].tolist() == new["last_gradient"].tolist() == [1, 1, 1]
