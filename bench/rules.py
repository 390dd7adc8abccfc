"""The rules that the docs teach, against the time that their bytes need."""

import math
import re
from functools import partial
from pathlib import Path
from statistics import median

from bench.steps import bandwidth_probe
from bench.timing import CYCLE, checked, interleave, ours
from bench.workloads import SHAPES
from ranger_compiled.ir import Rule, spec

# Beyond Ranger's bytes for a float32 element: the trust ratio first reads θ, g, m and v.
_EXTRA_BYTES = {"ranger": 0, "adabelief": 0, "cautious": 0, "clipped": 0, "trusting": 16}


def documented_rules():
    page = (Path(__file__).parents[1] / "docs/rules.md").read_text("utf-8")
    names = {"ranger": spec.RANGER}
    for code in re.findall(r"^```python\n(.*?)^```$", page, re.MULTILINE | re.DOTALL):
        exec(code, names)
    return {name: rule for name, rule in names.items() if isinstance(rule, Rule)}


def rules(device, passes=3):
    """Edited rules: time against streaming the bytes that each must move"""
    (probe, probe_bytes), known = bandwidth_probe(device), documented_rules()
    workloads = "ResNet-50", "DistilBERT", "ViT-B"
    for name, extra in _EXTRA_BYTES.items():
        row = {"rule": name, "bytes an element": 28 + 8 / CYCLE + extra}
        for workload in workloads:
            run = checked(partial(ours, rule=known[name]), SHAPES[workload], device)
            results = [interleave({"ours": run.cycle, "probe": probe}, 1) for _ in range(passes)]
            floor = sum(map(math.prod, SHAPES[workload])) * row["bytes an element"] / probe_bytes
            row[workload] = median(ms["ours"] / ms["probe"] for ms in results) / floor
        yield row
