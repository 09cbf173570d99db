"""Draw the report's figures, as PNG and PDF."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import metrics
from cohort.labels import TASKS, WINDOWS
from cohort.manifest import get_label_names, get_task_mask
from metrics import Sample
from reporting.analysis import Analysis, Row
from reporting.runs import RunsByModel
from reporting.study import Study, get_event
from reporting.tables import format_event, format_label, format_window
from utils.files import read_json, read_log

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
    "training": "Loss and validation AUC by epoch, from before training. A sweep has a line for each fold.",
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
Style = dict[str, Any]  # a model's colour and dashes, and its name for the legend


class Series(NamedTuple):
    row: Row  # of metrics.csv
    sample: Sample
    style: Style


def write_figures(
    analysis: Analysis, metric_rows: Sequence[Row], labels: Sequence[str], directory: Path
) -> dict[str, str]:
    """Write each figure that has data, with a panel for each of `labels`. Return their captions by name."""
    study = analysis.study
    styles = {  # the leading space stops Matplotlib from omitting a name that starts with _ from the legend
        model: {"color": f"C{index}", "dashes": DASHES[index % len(DASHES)], "label": f" {model}"}
        for index, model in enumerate(study.scores)
    }
    rows = [row for label in labels for row in metric_rows if row["label"] == label and not np.isnan(row["auc"])]
    curve_labels = [label for label in labels if label != "mean"][:4]
    all_series = [Series(row, row["sample"], styles[row["model"]]) for row in rows if row["label"] in curve_labels]
    risk_series = [series for series in all_series if metrics.are_probabilities(series.sample.scores)]
    calibration_series = [series for series in risk_series if metrics.compute_calibration_curve(series.sample).size]

    with matplotlib.rc_context(STYLE):
        figures = {
            "forest": _draw_forest_plot(rows, styles),
            "event_counts": _draw_event_counts(study),
            "roc": _draw_label_panels(plot_roc, all_series),
            "calibration": _draw_label_panels(plot_calibration, calibration_series),
            "decision_curve": _draw_label_panels(plot_decision_curve, _share_scans(analysis, risk_series)),
            "risk_by_outcome": _draw_label_panels(plot_risk_by_outcome, risk_series),
            "training": _draw_training_curves(study.models, styles),
        }
        for name, figure in figures.items():
            if figure:
                dpi = 250 if name == "forest" else 150
                figure.savefig(directory / f"{name}.png", dpi=dpi, pil_kwargs={"compress_level": 3})
                figure.savefig(directory / f"{name}.pdf", metadata={"CreationDate": None})
    return {name: CAPTIONS[name] for name, figure in figures.items() if figure}


def _draw_forest_plot(rows: Sequence[Row], styles: Mapping[str, Style]) -> Figure | None:
    labels = list(dict.fromkeys(row["label"] for row in rows))
    models = [model for model in styles if any(row["model"] == model for row in rows)]
    if not rows:
        return None
    name_inches = 0.3 + CHARACTER_INCHES * max(map(len, models))
    width, height = name_inches + max(3, 1.4 * len(labels)), 0.75 + 0.27 * len(models)
    figure = Figure((width, height))
    figure.subplots_adjust(name_inches / width, 0.45 / height, 1 - 0.15 / width, 1 - 0.25 / height, wspace=0.2)
    panels = dict(zip(labels, figure.subplots(1, len(labels), sharey=True, squeeze=False).flat, strict=True))
    for row in rows:
        axes, y, color = panels[row["label"]], models.index(row["model"]), styles[row["model"]]["color"]
        axes.plot([row["low"], row["high"]], [y, y], color=color)
        axes.plot(row["auc"], y, "o", color=color, markersize=4.5, clip_on=False)
        axes.text(row["auc"], y - 0.2, f"{row['auc']:.2f}", horizontalalignment="center", fontsize=7)
    lowest = np.nanmin([0.45, *(row[name] for row in rows for name in ("auc", "low"))])
    for label, axes in panels.items():
        axes.axvline(0.5, zorder=0, **REFERENCE_LINE)
        axes.set(
            title=format_window(label), xticks=[0, 0.25, 0.5, 0.75, 1], xticklabels=["0", "0.25", "0.5", "0.75", "1"]
        )
        axes.set(xlim=(lowest - 0.02, 1), ylim=(len(models) - 0.6, -0.7), yticks=range(len(models)), yticklabels=models)
        axes.spines["left"].set_visible(False)
        axes.tick_params(left=False)
        axes.grid(axis="y", color="0.93")
    event = f" for the outcome '{format_event(get_event(labels[0]))}'" if get_event(labels[0]) else ""
    figure.supxlabel(f"AUC (95% CI){event}", x=(1 + name_inches / width) / 2, y=0.05 / height, fontsize=8)
    return figure


def _share_scans(analysis: Analysis, all_series: Sequence[Series]) -> list[Series]:
    """Restrict the series of each label to the scans that all of them have, where those include both classes."""
    shared_series = []
    for series in all_series:
        model, label = series.row["model"], series.row["label"]
        models = [other.row["model"] for other in all_series if other.row["label"] == label]
        sample, _ = analysis.build_sample(model, label, analysis.study.get_label_mask(label, *models), [model])
        if sample.y.any() and not sample.y.all():
            shared_series.append(series._replace(sample=sample))
    return shared_series


def _draw_label_panels(plot: Callable[[Axes, Sequence[Series]], None], all_series: Sequence[Series]) -> Figure | None:
    labels = list(dict.fromkeys(series.row["label"] for series in all_series))
    if not labels:
        return None
    figure = _create_figure(len(labels))
    for axes, label in zip(figure.axes, labels, strict=True):
        axes.set_title(format_label(label))
        plot(axes, [series for series in all_series if series.row["label"] == label])
    return _add_legend(figure)


def plot_roc(axes: Axes, series_list: Sequence[Series]) -> None:
    axes.plot([0, 1], [0, 1], **REFERENCE_LINE)
    for row, sample, style in series_list:
        axes.plot(*metrics.compute_roc_curve(sample, are_sites="sites" in row), **style)
    axes.set(xlabel="False positive rate", ylabel="True positive rate (sensitivity)")


def plot_calibration(axes: Axes, series_list: Sequence[Series]) -> None:
    curves = [metrics.compute_calibration_curve(series.sample) for series in series_list]
    limit = min(1.0, 1.15 * max(curve[:2].max() for curve in curves))
    for (_, sample, style), (risks, rates, low, high) in zip(series_list, curves, strict=True):
        axes.fill_between(risks, low, high, color=style["color"], alpha=0.5 / (2 + len(curves)), linewidth=0)
        axes.plot(risks, rates, **style)
        counts, edges = np.histogram(sample.scores, 30, (0, limit), weights=sample.weights)
        heights = limit * (0.17 * counts / counts.max() - 0.2)  # the histogram lies below an event rate of 0
        axes.stairs(heights, edges, baseline=-0.2 * limit, fill=True, color=style["color"], alpha=0.3)
    axes.plot([0, limit], [0, limit], **REFERENCE_LINE)
    axes.axhline(0, color="0.8", linewidth=0.6)
    axes.set(xlabel="Predicted risk", ylabel="Observed event rate", xlim=(0, limit))
    axes.set(yticks=axes.get_xticks(), ylim=(-0.2 * limit, limit))


def plot_decision_curve(axes: Axes, series_list: Sequence[Series]) -> None:
    """Plot the curves from one prevalence: the mean of the estimates that the models' censoring weights give."""
    prevalence = float(np.mean([np.average(sample.y, weights=sample.weights) for _, sample, _ in series_list]))
    thresholds = np.linspace(0, np.clip(4 * prevalence, 0.2, 0.95), 100)
    for _, sample, style in series_list:
        axes.plot(thresholds, metrics.compute_net_benefit(sample, thresholds, prevalence), **style)
    axes.plot(thresholds, (prevalence - thresholds) / (1 - thresholds), label="treat all", **REFERENCE_LINE)
    axes.axhline(0, label="treat none", color="0.6", linewidth=1, linestyle=":")
    axes.set(xlabel="Risk threshold", ylabel="Net benefit", ylim=(-0.25 * prevalence, 1.1 * prevalence))


def plot_risk_by_outcome(axes: Axes, series_list: Sequence[Series]) -> None:
    for i, (_, sample, style) in enumerate(series_list):
        x = np.array([0, 1]) + 0.6 * ((i + 0.5) / len(series_list) - 0.5)  # one horizontal offset for each model
        by_outcome = [
            np.percentile(sample.scores[mask], [5, 25, 50, 75, 95], weights=sample.weights[mask], method="inverted_cdf")
            for mask in (~sample.y, sample.y)
        ]
        p5, p25, median, p75, p95 = np.transpose(by_outcome)
        axes.vlines(x, p5, p95, style["color"], linewidth=1, label=style["label"])
        axes.vlines(x, p25, p75, style["color"], linewidth=min(14, 40 / len(series_list)))
        axes.plot(x, median, "o", color="white", markeredgecolor=style["color"], markersize=4)
    axes.set(xticks=[0, 1], xticklabels=["No event", "Event"], xlim=(-0.5, 1.5), ylabel="Predicted risk")


def _count_events(study: Study) -> dict[str, dict[str, dict[str, int]]]:
    """Return the manifest's number of positive scans by task, event and window. Tasks with equal counts are merged."""
    manifest = study.manifest
    if manifest is None:
        return {}
    panels: dict[str, tuple[list[str], int, dict[str, dict[str, int]]]] = {}
    has_oxygen = any(label.startswith("oxygen_") for label in study.labels)
    for task in [task for task in TASKS if task in manifest and (task != "orp" or has_oxygen)] or ["cohort"]:
        in_task, counts = get_task_mask(manifest, task), defaultdict[str, dict[str, int]](dict)
        for label in get_label_names(manifest, task):
            y = manifest.read_flags(label, uncertain=np.nan)[in_task]
            if not np.isnan(y).all():
                counts[get_event(label)][label.rpartition("_")[2]] = int(np.nansum(y))
        tasks, _, _ = panels.setdefault(f"{in_task.sum()} {counts}", ([], in_task.sum(), counts))
        tasks.append(task.upper() if task in TASKS else "Cohort")
    return {f"{', '.join(tasks)}: {total:,} scans": counts for tasks, total, counts in panels.values() if counts}


def _draw_event_counts(study: Study) -> Figure | None:
    """Draw the paper's Figure 1."""
    counts = _count_events(study)
    if not counts:
        return None
    figure = _create_figure(len(counts))
    for axes, (title, by_event) in zip(figure.axes, counts.items(), strict=True):
        windows = [window for window in WINDOWS if any(window in by_window for by_window in by_event.values())]
        width = 0.8 / len(by_event)
        for i, (event, by_window) in enumerate(by_event.items()):
            x = np.array([windows.index(window) for window in by_window]) - 0.4 + width * (i + 0.5)
            color = matplotlib.colormaps["viridis"](i / len(by_event))  # distinct from the models' colours
            axes.bar(x, list(by_window.values()), width, color=color, label=f" {format_event(event)}")
        axes.set(xticks=range(len(windows)), xticklabels=windows, ylim=(0, 1.3 * axes.get_ylim()[1]))
        axes.set(xlabel="Window after the scan", ylabel="Scans followed by the event", title=title)
        axes.locator_params("y", integer=True)
        axes.legend(loc="upper left")
    return figure


def _draw_training_curves(models: RunsByModel, styles: Mapping[str, Style]) -> Figure | None:
    logs = []
    for model, runs in models.items():
        for directory in (directory for run in runs for directory in run.validation_directories):
            log = read_log(directory)
            if any(line.get("epoch") for line in log):  # a solved classifier has only epoch 0
                epoch_zero = read_json(directory / "summary.json").get("epoch_zero")
                logs.append((model, [epoch_zero, *log] if epoch_zero else log))
    keys = [key for key in LOG_TITLES if any(line.get(key) is not None for _, log in logs for line in log)]
    if not keys:
        return None
    figure = _create_figure(len(keys))
    for axes, key in zip(figure.axes, keys, strict=True):
        for model, log in logs:
            if points := [(line["epoch"], line[key]) for line in log if line.get(key) is not None]:
                axes.plot(*np.transpose(points), marker=".", linewidth=1, **styles[model])
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.set(xlabel="Epoch", title=LOG_TITLES[key])
    return _add_legend(figure)


def _add_legend(figure: Figure) -> Figure:
    """Widen the figure for one legend to the right of its panels, where it hides no curve."""
    handles = {handle.get_label(): handle for axes in figure.axes for handle in axes.get_legend_handles_labels()[0]}
    margins, width = figure.subplotpars, figure.get_figwidth()
    scale = width / (width + 0.6 + CHARACTER_INCHES * max(len(str(label)) for label in handles))
    figure.set_figwidth(width / scale)
    figure.subplots_adjust(left=margins.left * scale, right=margins.right * scale)
    figure.legend(handles=list(handles.values()), loc="upper left", bbox_to_anchor=(margins.right, margins.top))
    return figure


def _create_figure(panel_count: int) -> Figure:
    """Return a row of panels, or a square of four. Margins are fixed, since a layout engine is slow."""
    rows, columns = (2, 2) if panel_count == 4 else (1, panel_count)
    figure = Figure((PANEL_INCHES * columns, PANEL_INCHES * rows))
    figure.subplots_adjust(0.18 / columns, 0.14 / rows, 1 - 0.05 / columns, 1 - 0.09 / rows, wspace=0.3, hspace=0.3)
    for axes in figure.subplots(rows, columns, squeeze=False).flat:
        axes.locator_params(nbins=5)
    return figure
