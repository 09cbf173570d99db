"""The report's figures, as PNG and PDF."""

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
from reporting.analysis import Row
from reporting.study import WINDOWED_LABEL, RunsByModel, Study
from reporting.tables import EVENT_TITLES, format_label, select_main_labels
from utils.run_files import read_log

CAPTIONS = {  # by file name
    "event_counts": "Numbers of scans followed by each event within each window, among all scans of each task.",
    "roc": "ROC curves of the evaluated scans. The dashed line is chance.",
    "calibration": (
        "Observed event rate against predicted risk. Curves are logistic regressions on a natural cubic spline of the "
        "logit, from the 1st to the 99th percentile of the risks. Points are quantile bins, with 95% CIs. The dashed "
        "line is perfect calibration."
    ),
    "decision_curve": (
        "Net benefit of acting on the scans whose risk is at or above each threshold: true positives per scan, minus "
        "false positives weighted by the threshold's odds."
    ),
    "risk_by_outcome": "Predicted risks without and with the event: median, quartiles, and 5th to 95th percentile.",
    "training": "Loss and validation AUC by epoch. A sweep has a line for each fold of its selected setting.",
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
    "lines.linewidth": 1.3,
}
REFERENCE_LINE: dict[str, Any] = {"color": "0.6", "linewidth": 1, "linestyle": "--"}
PANEL_INCHES = 3.5  # a journal's column
LOG_TITLES = {"loss": "Training loss", "val_loss": "Validation loss", "val_auc": "Validation AUC, mean over labels"}
Style = dict[str, Any]  # a model's colour, and its name for the legend


class Series(NamedTuple):
    row: Row  # of metrics.csv
    sample: Sample
    style: Style


def write_figures(study: Study, metric_rows: Sequence[Row], models: RunsByModel, directory: Path) -> dict[str, str]:
    """Write each figure that has data, and return their captions by name."""
    # The leading space stops Matplotlib from omitting a name that starts with an underscore from the legend.
    styles = {model: {"color": f"C{i}", "label": f" {model}"} for i, model in enumerate(study.scores)}
    labels = select_main_labels(metric_rows, 4)
    rows = [row for label in labels for row in metric_rows if row["label"] == label and not np.isnan(row["auc"])]
    all_series = [Series(row, row["sample"], styles[row["model"]]) for row in rows]
    risk_series = [series for series in all_series if metrics.are_probabilities(series.sample.scores)]

    with matplotlib.rc_context(STYLE):
        figures = {
            "event_counts": _draw_event_counts(study),
            "roc": _draw_label_panels(plot_roc, all_series),
            "calibration": _draw_label_panels(plot_calibration, risk_series),
            "decision_curve": _draw_label_panels(plot_decision_curve, risk_series),
            "risk_by_outcome": _draw_label_panels(plot_risk_by_outcome, risk_series),
            "training": _draw_training_curves(models, styles),
        }
        for name, figure in figures.items():
            if figure:
                figure.savefig(directory / f"{name}.png", dpi=150, pil_kwargs={"compress_level": 3})
                figure.savefig(directory / f"{name}.pdf")
    return {name: CAPTIONS[name] for name, figure in figures.items() if figure}


def _draw_label_panels(plot: Callable[[Axes, Sequence[Series]], None], all_series: Sequence[Series]) -> Figure | None:
    labels = list(dict.fromkeys(series.row["label"] for series in all_series))
    if not labels:
        return None
    figure = _create_figure(len(labels))
    for axes, label in zip(figure.axes, labels, strict=True):
        axes.set_title(format_label(label))
        plot(axes, [series for series in all_series if series.row["label"] == label])
    return figure


def plot_roc(axes: Axes, series_list: Sequence[Series]) -> None:
    axes.plot([0, 1], [0, 1], **REFERENCE_LINE)
    for row, sample, style in series_list:
        interval = "" if np.isnan(row["low"]) else f" ({row['low']:.2f} to {row['high']:.2f})"
        label = f"{style['label']}: {row['auc']:.2f}{interval}"
        axes.plot(*metrics.compute_roc_curve(sample), color=style["color"], label=label)
    axes.set(xlabel="False positive rate", ylabel="True positive rate (sensitivity)")
    axes.legend(loc="lower right", title="AUC (95% CI)", title_fontsize=7)


def plot_calibration(axes: Axes, series_list: Sequence[Series]) -> None:
    for _, sample, style in series_list:
        bins = metrics.assign_quantile_bins(sample.scores)
        masks = bins == np.unique(bins)[:, None]
        predicted = [np.average(sample.scores[mask], weights=sample.weights[mask]) for mask in masks]
        observed, low, high = np.transpose([metrics.estimate_proportion(sample, sample.y, mask) for mask in masks])
        axes.vlines(predicted, low, high, style["color"], linewidth=0.6, alpha=0.5)
        axes.plot(predicted, observed, "o", markersize=2.5, color=style["color"])
        axes.plot(*metrics.compute_calibration_curve(sample), **style)
    limit = min(1.0, 1.05 * max(axes.dataLim.x1, axes.dataLim.y1))
    axes.plot([0, limit], [0, limit], **REFERENCE_LINE)
    axes.set(xlabel="Predicted risk", ylabel="Observed event rate")
    axes.legend(loc="lower right")


def plot_decision_curve(axes: Axes, series_list: Sequence[Series]) -> None:
    largest = max((series.sample for series in series_list), key=lambda sample: len(sample.y))
    prevalence = max(np.average(sample.y, weights=sample.weights) for _, sample, _ in series_list)
    thresholds = np.linspace(0.005, np.clip(4 * prevalence, 0.2, 0.95), 100)
    for _, sample, style in series_list:
        axes.plot(thresholds, metrics.compute_net_benefit(sample, thresholds), **style)
    treat_all = Sample(largest.y, np.ones(len(largest.y)), weights=largest.weights)
    axes.plot(thresholds, metrics.compute_net_benefit(treat_all, thresholds), label="treat all", **REFERENCE_LINE)
    axes.axhline(0, label="treat none", color="0.6", linewidth=1, linestyle=":")
    axes.set(xlabel="Risk threshold", ylabel="Net benefit", ylim=(-0.25 * prevalence, 1.1 * prevalence))
    axes.legend(loc="upper right")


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
    axes.set(xticks=[0, 1], xticklabels=["No event", "Event"], xlim=(-0.5, 1.5), ylim=(0, 1.2 * axes.get_ylim()[1]))
    axes.set(ylabel="Predicted risk")
    axes.legend(loc="upper left")


def _count_events(study: Study) -> dict[str, dict[str, dict[str, int]]]:
    """The manifest's number of positive scans by task title, then event, then window. Unrecorded labels are omitted."""
    manifest = study.manifest
    if manifest is None:
        return {}
    counts: dict[str, dict[str, dict[str, int]]] = {}
    has_oxygen = any(label.startswith("oxygen_") for label in study.labels)
    for task in [task for task in TASKS if task in manifest and (task != "orp" or has_oxygen)] or ["cohort"]:
        in_task = get_task_mask(manifest, task)
        title = f"{task.upper() if task in TASKS else 'Cohort'}: {in_task.sum():,} scans"
        for label in get_label_names(manifest, task):
            y, match = manifest.read_flags(label, uncertain=np.nan)[in_task], WINDOWED_LABEL.fullmatch(label)
            if match and not np.isnan(y).all():
                window = label.removeprefix(f"{match['event']}_")
                counts.setdefault(title, {}).setdefault(match["event"], {})[window] = int(np.nansum(y))
    return counts


def _draw_event_counts(study: Study) -> Figure | None:
    """The paper's Figure 1."""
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
            axes.bar(x, list(by_window.values()), width, color=color, label=f" {EVENT_TITLES.get(event, event)}")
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
                logs.append((model, log))
    keys = [key for key in LOG_TITLES if any(line.get(key) is not None for _, log in logs for line in log)]
    if not keys:
        return None
    figure = _create_figure(len(keys))
    for axes, key in zip(figure.axes, keys, strict=True):
        handles = {}
        for model, log in logs:
            if points := [(line["epoch"], line[key]) for line in log if line.get(key) is not None]:
                [handles[model]] = axes.plot(*np.transpose(points), ".-", linewidth=0.7, markersize=2, **styles[model])
        axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.set(xlabel="Epoch", title=LOG_TITLES[key])
        axes.legend(handles=list(handles.values()))
    return figure


def _create_figure(panel_count: int) -> Figure:
    """Four panels make a square. Margins are fixed, since a layout engine takes longer than all of the statistics."""
    rows, columns = (2, 2) if panel_count == 4 else (1, panel_count)
    figure = Figure((PANEL_INCHES * columns, PANEL_INCHES * rows))
    figure.subplots_adjust(0.18 / columns, 0.14 / rows, 1 - 0.05 / columns, 1 - 0.09 / rows, wspace=0.3, hspace=0.3)
    for axes in figure.subplots(rows, columns, squeeze=False).flat:
        axes.locator_params(nbins=5)
    return figure
