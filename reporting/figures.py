"""Draw the report's figures, as PNG and PDF."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import metrics
from cohort.labels import TASKS, WINDOWS
from cohort.manifest import get_label_names, get_task_mask
from reporting.analysis import Analysis, Row
from reporting.layout import format_event, format_label, format_window
from reporting.study import Study, get_event
from utils.files import read_log
from utils.tables import group_values

CAPTIONS = {  # by file name
    "forest": "AUCs with their 95% confidence intervals. The dashed line is chance.",
    "event_counts": "Numbers of scans followed by each event within each window, among all scans of each task.",
    "roc": "ROC curves of the evaluated scans. The dashed line is chance.",
    "calibration": (
        "Observed event rate against predicted risk, with a pointwise 95% band, above a histogram of the risks. The "
        "dashed line is perfect calibration. A curve is a logistic regression on a spline, and needs 20 events."
    ),
    "decision_curve": (
        "Net benefit of acting on the scans whose risk is at or above each threshold: true positives per scan, minus "
        "false positives weighted by the threshold's odds. All curves use the same scans and the same prevalence."
    ),
    "risk_by_outcome": "Predicted risks without and with the event: median, quartiles, and 5th to 95th percentile.",
    "training": "Loss and validation AUC after each epoch. A sweep has a line for each fold.",
}
STYLE: Any = {
    "text.parse_math": False,  # a $ in a model's name is a dollar sign
    "pdf.fonttype": 42,  # journals reject Type 3 fonts
    "font.size": 8,
    "axes.titlesize": 9,
    "axes.titley": 1.0,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.fontsize": 7,
    "legend.edgecolor": "none",
    "lines.linewidth": 1.5,
    "legend.handlelength": 3,
}
REFERENCE_LINE: dict[str, Any] = {"color": "0.6", "linewidth": 1, "linestyle": "--"}
PANEL_INCHES = 3.2
CHARACTER_INCHES = 0.07
LOG_TITLES = {"loss": "Training loss", "val_loss": "Validation loss", "val_auc": "Validation AUC, mean over labels"}
DASHES = [(), (4, 2), (2, 1.2), (7, 2.5), (1, 1), (5, 1.5, 1, 1.5), (3, 3)]  # the gaps keep equal curves visible


def write_figures(analysis: Analysis, metric_rows: list[Row], labels: list[str], directory: Path) -> dict[str, str]:
    """Write each figure that has data, with a panel for each of `labels`. Return their captions by name."""
    study = analysis.study
    styles = {  # the leading space stops Matplotlib from omitting a name that starts with _ from the legend
        model: {"color": f"C{index}", "dashes": DASHES[index % len(DASHES)], "label": f" {model}"}
        for index, model in enumerate(study.scores)
    }
    rows = [row for label in labels for row in metric_rows if row["label"] == label and not np.isnan(row["auc"])]
    rows = [row | {"style": styles[row["model"]], "panel": format_label(row["label"])} for row in rows]
    curve_rows = [row for row in rows if row["label"] in labels[:4] and row["label"] != "mean"]
    risk_rows = [row for row in curve_rows if metrics.are_probabilities(row["sample"].scores)]
    risk_rows = [row | {"curve": metrics.compute_calibration_curve(row["sample"])} for row in risk_rows]

    with matplotlib.rc_context(STYLE):
        figures = {
            "forest": _draw_forest_plot(rows, list(study.scores)) if rows else None,
            "event_counts": _draw_panels(_plot_event_counts, _count_events(study)),
            "roc": _draw_panels(_plot_roc, curve_rows),
            "calibration": _draw_panels(_plot_calibration, [row for row in risk_rows if row["curve"].size]),
            "decision_curve": _draw_panels(_plot_decision_curve, _share_scans(analysis, risk_rows)),
            "risk_by_outcome": _draw_panels(_plot_risk_by_outcome, risk_rows),
            "training": _draw_panels(_plot_training_curves, _read_training_curves(study, styles)),
        }
        for name, figure in figures.items():
            if figure:
                dpi = 250 if name == "forest" else 150
                figure.savefig(directory / f"{name}.png", dpi=dpi, pil_kwargs={"compress_level": 3})
                figure.savefig(directory / f"{name}.pdf", metadata={"CreationDate": None})
    return {name: CAPTIONS[name] for name, figure in figures.items() if figure}


def _draw_forest_plot(rows: Sequence[Row], all_models: Sequence[str]) -> Figure:
    labels = list(dict.fromkeys(row["label"] for row in rows))
    models = [model for model in all_models if any(row["model"] == model for row in rows)]
    name_inches = 0.3 + CHARACTER_INCHES * max(map(len, models))
    width, height = name_inches + max(3, 1.4 * len(labels)), 0.75 + 0.27 * len(models)
    figure = Figure((width, height))
    figure.subplots_adjust(name_inches / width, 0.45 / height, 1 - 0.15 / width, 1 - 0.25 / height, wspace=0.2)
    panels = dict(zip(labels, figure.subplots(1, len(labels), sharey=True, squeeze=False).flat, strict=True))
    for row in rows:
        axes = panels[row["label"]]
        y = models.index(row["model"])
        axes.plot([row["low"], row["high"]], [y, y], color=row["style"]["color"])
        axes.plot(row["auc"], y, "o", color=row["style"]["color"], markersize=4.5, clip_on=False)
        axes.text(row["auc"], y - 0.2, f"{row['auc']:.2f}", horizontalalignment="center", fontsize=7)
    lowest = np.nanmin([0.45, *(row[name] for row in rows for name in ("auc", "low"))])
    for label, axes in panels.items():
        axes.axvline(0.5, zorder=0, **REFERENCE_LINE)
        axes.set_xticks([0, 0.25, 0.5, 0.75, 1], ["0", "0.25", "0.5", "0.75", "1"])
        axes.set_title(format_window(label))
        axes.set(xlim=(lowest - 0.02, 1), ylim=(len(models) - 0.6, -0.7), yticks=range(len(models)), yticklabels=models)
        axes.spines["left"].set_visible(False)
        axes.tick_params(left=False)
        axes.grid(axis="y", color="0.93")
    event = f" for the outcome '{format_event(get_event(labels[0]))}'" if get_event(labels[0]) else ""
    figure.supxlabel(f"AUC (95% CI){event}", x=(1 + name_inches / width) / 2, y=0.05 / height, fontsize=8)
    return figure


def _draw_panels(plot: Callable[[Axes, Sequence[Row]], None], data: Iterable[Row]) -> Figure | None:
    """Call `plot` on the rows of each `panel`, which is its title. Margins are fixed, since a layout engine is slow."""
    if not (panels := group_values((row["panel"], row) for row in data)):
        return None
    rows, columns = (2, 2) if len(panels) == 4 else (1, len(panels))
    figure = Figure((PANEL_INCHES * columns, PANEL_INCHES * rows))
    for axes, title in zip(figure.subplots(rows, columns, squeeze=False).flat, panels, strict=True):
        axes.locator_params(nbins=5)
        axes.set_title(title)
        plot(axes, panels[title])
    # One legend lies to the right of the panels, where it hides nothing.
    handles = {handle.get_label(): handle for axes in figure.axes for handle in axes.get_legend_handles_labels()[0]}
    width = figure.get_figwidth()
    scale = width / (width + 0.6 + CHARACTER_INCHES * max(len(str(label)) for label in handles))
    figure.set_figwidth(width / scale)
    figure.legend(handles=list(handles.values()), loc="upper left", bbox_to_anchor=(scale, 1 - 0.09 / rows))
    figure.subplots_adjust(scale * 0.18 / columns, 0.14 / rows, scale * (1 - 0.05 / columns), 1 - 0.09 / rows, 0.3, 0.3)
    return figure


def _plot_roc(axes: Axes, rows: Sequence[Row]) -> None:
    axes.plot([0, 1], [0, 1], **REFERENCE_LINE)
    for row in rows:
        axes.plot(*metrics.compute_roc_curve(row["sample"], are_sites="sites" in row), **row["style"])
    axes.set(xlabel="False positive rate", ylabel="True positive rate (sensitivity)")


def _plot_calibration(axes: Axes, rows: Sequence[Row]) -> None:
    limit = min(1.0, 1.15 * max(row["curve"][:2].max() for row in rows))
    for row in rows:
        risks, rates, low, high = row["curve"]
        axes.fill_between(risks, low, high, color=row["style"]["color"], alpha=0.5 / (2 + len(rows)), linewidth=0)
        axes.plot(risks, rates, **row["style"])
        counts, edges = np.histogram(row["sample"].scores, 30, (0, limit), weights=row["sample"].weights)
        heights = limit * (0.17 * counts / counts.max() - 0.2)  # the histogram lies below an event rate of 0
        axes.stairs(heights, edges, baseline=-0.2 * limit, fill=True, color=row["style"]["color"], alpha=0.3)
    axes.plot([0, limit], [0, limit], **REFERENCE_LINE)
    axes.axhline(0, color="0.8", linewidth=0.6)
    axes.set(xlabel="Predicted risk", ylabel="Observed event rate", xlim=(0, limit))
    axes.set(yticks=axes.get_xticks(), ylim=(-0.2 * limit, limit))


def _share_scans(analysis: Analysis, rows: Sequence[Row]) -> Iterator[Row]:
    """Restrict the samples of each label to the scans that all of them have, where those include both classes."""
    for row in rows:
        models = [other["model"] for other in rows if other["label"] == row["label"]]
        population = np.all([analysis.study.get_scored_mask(model) for model in models], 0)
        sample = analysis.estimate_auc(row["model"], row["label"], population, models)["sample"]
        if sample.y.any() and not sample.y.all():
            yield row | {"sample": sample}


def _plot_decision_curve(axes: Axes, rows: Sequence[Row]) -> None:
    """Plot the curves from one prevalence: the mean of the estimates that the models' censoring weights give."""
    prevalence = float(np.mean([np.average(row["sample"].y, weights=row["sample"].weights) for row in rows]))
    thresholds = np.linspace(0, np.clip(4 * prevalence, 0.2, 0.95), 100)
    for row in rows:
        axes.plot(thresholds, metrics.compute_net_benefit(row["sample"], thresholds, prevalence), **row["style"])
    axes.plot(thresholds, (prevalence - thresholds) / (1 - thresholds), label="treat all", **REFERENCE_LINE)
    axes.axhline(0, label="treat none", color="0.6", linewidth=1, linestyle=":")
    axes.set(xlabel="Risk threshold", ylabel="Net benefit", ylim=(-0.25 * prevalence, 1.1 * prevalence))


def _plot_risk_by_outcome(axes: Axes, rows: Sequence[Row]) -> None:
    for i, row in enumerate(rows):
        sample, style = row["sample"], row["style"]
        x = np.array([0, 1]) + 0.6 * ((i + 0.5) / len(rows) - 0.5)  # one horizontal offset for each model
        by_outcome = [
            np.percentile(sample.scores[mask], [5, 25, 50, 75, 95], weights=sample.weights[mask], method="inverted_cdf")
            for mask in (~sample.y, sample.y)
        ]
        p5, p25, median, p75, p95 = np.transpose(by_outcome)
        axes.vlines(x, p5, p95, style["color"], linewidth=1, label=style["label"])
        axes.vlines(x, p25, p75, style["color"], linewidth=min(14, 40 / len(rows)))
        axes.plot(x, median, "o", color="white", markeredgecolor=style["color"], markersize=4)
    axes.set(xticks=[0, 1], xticklabels=["No event", "Event"], xlim=(-0.5, 1.5), ylabel="Predicted risk")


def _count_events(study: Study) -> Iterator[Row]:
    """Yield the manifest's number of positive scans for each task and label. Equal tasks share a panel."""
    if (manifest := study.manifest) is None:
        return
    has_oxygen = any(label.startswith("oxygen_") for label in study.labels)
    tasks = defaultdict(list)  # by their number of scans and their counts
    for task in [task for task in TASKS if task in manifest and (task != "orp" or has_oxygen)] or ["Cohort"]:
        in_task = get_task_mask(manifest, task)
        flags = {name: manifest.read_flags(name, uncertain=np.nan) for name in get_label_names(manifest, task)}
        counts = tuple((label, int(np.nansum(y[in_task]))) for label, y in flags.items() if not np.isnan(y).all())
        tasks[in_task.sum(), counts].append(task.upper() if task in TASKS else task)
    for (total, counts), names in tasks.items():
        yield from (dict(panel=f"{', '.join(names)}: {total:,} scans", label=label, count=n) for label, n in counts)


def _plot_event_counts(axes: Axes, rows: Sequence[Row]) -> None:
    """Plot a panel of the paper's Figure 1."""
    counts = {row["label"]: row["count"] for row in rows}
    events = list(dict.fromkeys(map(get_event, counts)))
    windows = [window for window in WINDOWS if any(f"{event}_{window}" in counts for event in events)]
    width = 0.8 / len(events)
    for i, event in enumerate(events):
        heights = [counts.get(f"{event}_{window}", 0) for window in windows]
        color = matplotlib.colormaps["viridis"](1.0 if event == "oxygen" else i / len(events))
        x = np.arange(len(windows)) - 0.4 + width * (i + 0.5)
        axes.bar(x, heights, width, color=color, label=f" {format_event(event)}")
    axes.set(xticks=range(len(windows)), xticklabels=windows)
    axes.set(xlabel="Window after the scan", ylabel="Scans followed by the event")
    axes.locator_params("y", integer=True)


def _read_training_curves(study: Study, styles: Mapping[str, Row]) -> Iterator[Row]:
    """Yield the epochs and values of each of LOG_TITLES, for each run or fold."""
    for model, runs in study.models.items():
        for log in (read_log(path.parent) for run in runs for path in run.validation_files):
            for key, title in LOG_TITLES.items():
                points = [(line["epoch"], line[key]) for line in log if line.get(key) is not None]
                if any(epoch for epoch, _ in points):  # a solved classifier has only epoch 0
                    yield dict(panel=title, points=np.transpose(points), style=styles[model])


def _plot_training_curves(axes: Axes, rows: Sequence[Row]) -> None:
    for row in rows:
        axes.plot(*row["points"], marker=".", linewidth=1, **row["style"])
    axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.set_xlabel("Epoch")
