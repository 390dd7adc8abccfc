"""Draw the sections that have a chart."""

from matplotlib.figure import Figure


def _speed(figure, rows):
    rows = [row for row in rows if "ms" in row][::-1]
    names = [row["workload"] for row in rows]
    panels = {
        "x faster than peer": "Speed-up over the fastest other Ranger\n(higher is better)",
        "time / AdamW": "Time against fused AdamW\n(lower is better)",
    }
    for axes, (key, title) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        axes.bar_label(axes.barh(names, [row[key] for row in rows]), fmt="%.2f", padding=2)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=title, xmargin=0.15)


def _lines(x, y):
    def draw(figure, rows):
        axes = figure.subplots()
        for name in rows[0]:
            if name not in (x, "largest std"):
                axes.plot([row[x] for row in rows], [row[name] for row in rows], "o-", label=name)
        axes.set(xlabel=x, ylabel=y)
        axes.legend()

    return draw


CHARTS = {
    "step": _speed,
    "quality": _lines("lr", "test accuracy (%), mean of 5 seeds"),
    "precision": _lines("step", "held-out loss"),
}


def draw(section, rows, path):
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    CHARTS[section](figure, rows)
    figure.savefig(path, dpi=90)
