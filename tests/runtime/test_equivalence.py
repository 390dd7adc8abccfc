"""Compiled, eager and functional steps agree, in the weights and in all the state."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ranger_compiled import Ranger, functional
from tests.training import assert_same, gradients, joined, parameters, snapshot

SMALL = st.lists(st.integers(0, 9), max_size=4).map(tuple)
LARGE = st.sampled_from(
    [(300, 1031), (67, 9), (5003,), (2, 70001), (64, 128), (33, 16, 3, 3), (3, 2048)]
)
LAYOUTS = {
    "contiguous": lambda x: x.clone(),
    "reversed": lambda x: torch.empty_permuted(
        x.shape, [*range(x.ndim)][::-1], dtype=x.dtype, device=x.device
    ).copy_(x),
    "channels_last": lambda x: (
        x.clone(memory_format=torch.channels_last) if x.ndim == 4 else x.clone()
    ),
    "middle": lambda x: (
        x.transpose(0, 1).contiguous().transpose(0, 1).clone() if x.ndim > 1 else x.clone()
    ),
    "strided": lambda x: torch.stack([x, x], -1)[..., 0],
    "unaligned": lambda x: x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x),
}
LAYOUT = st.sampled_from(list(LAYOUTS))
OPTIONS = st.fixed_dictionaries(
    {
        "lr": st.sampled_from([0.3, 0.0]),
        "betas": st.sampled_from([(0.95, 0.999), (0.0, 0.9)]),
        "alpha": st.sampled_from([0.4, 1.0]),
        "k": st.integers(1, 4),
        "weight_decay": st.sampled_from([0.1, 0.0]),
        "eps": st.just(0.01),
        "use_gc": st.sampled_from([True, True, False]),
        "gc_conv_only": st.sampled_from([False, False, True]),
        **dict.fromkeys(
            ["degenerated_to_sgd", "weight_decouple", "fixed_decay", "maximize"], st.booleans()
        ),
    }
)
# dtype: the layouts to draw from. Each kind of kernel takes seconds to compile.
DTYPES = {
    torch.float32: list(LAYOUTS),
    torch.complex64: ["contiguous", "reversed", "strided"],
    torch.bfloat16: ["contiguous", "reversed", "unaligned"],
    torch.float64: ["contiguous", "channels_last"],
    torch.float16: ["contiguous", "strided"],
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(max_examples=30)
@given(data=st.data(), options=OPTIONS)
def test_all_three_agree(device, dtype, data, options):
    leaf = st.tuples(SMALL | LARGE, st.sampled_from(DTYPES[dtype]), LAYOUT, st.integers(0, 2**20))
    shapes, layouts, grad_layouts, gaps = zip(
        *data.draw(st.lists(leaf, min_size=1, max_size=5)), strict=True
    )
    pure = [x.detach() for x in parameters(shapes, device, dtype)]
    state = functional.init(pure)
    models = [[LAYOUTS[name](x) for name, x in zip(layouts, pure, strict=True)] for _ in range(2)]
    strides = [x.stride() for x in models[0]]
    optimizers = (
        Ranger(models[0], compile=True, **options),
        Ranger(models[1], compile=False, **options),
    )
    for t in range(10):
        absent = [t and gap >> 2 * t & 3 == 3 for gap in gaps]
        grads = [None if skip else x for skip, x in zip(absent, gradients(pure, t), strict=True)]
        pure, state = functional.step(pure, grads, state, **options)
        for model, optimizer in zip(models, optimizers, strict=True):
            for param, grad, name in zip(model, grads, grad_layouts, strict=True):
                param.grad = None if grad is None else LAYOUTS[name](grad)
            optimizer.step()
            torch.testing.assert_close([param.grad for param in model], grads, rtol=0, atol=0)
    wanted = [
        {name: x.cpu() for name, x in {"param": p, **s}.items()}
        for p, s in zip(pure, state, strict=True)
    ]
    joined(wanted)
    for model, optimizer in zip(models, optimizers, strict=True):
        assert_same(
            joined(snapshot(optimizer)), wanted, tolerance=1e-12 if dtype == torch.float64 else 3e-5
        )
        assert [x.stride() for x in model] == strides
