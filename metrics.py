"""Compute AUCs, their intervals and tests, censoring weights, calibration, operating points and reader agreement.

sample = Sample(y, scores, groups=patient_ids)
low, high = compute_auc_interval(sample, bootstrap_auc(sample))

Undefined results are NaN. scikit-learn and SciPy's subpackages take a second to load, so they load on first use.
"""

import functools
import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
import scipy

Z_95 = NormalDist().inv_cdf(0.975)
NAN = math.nan
SMALL_SAMPLE = 20  # with fewer groups than this in a class, percentile intervals are too narrow
CERTAINTY_TOLERANCE = 1e-12  # a risk this close to 0 or 1 has no usable logit
MAX_WEIGHT = 100  # of a scan that stands for censored ones
COX_PRIOR_STDS = (2.0, 0.25, 0.25)  # of the linear, quadratic and cubic term: curvature needs many censored scans
CURVE_PENALTY = 0.01  # L2, on the coefficients of a calibration curve
MIN_SLOPE = 0.05  # of a recalibration, which must keep the ranking


class Sample:
    """A sample holds one model's scores for one label. `y` is 0 or 1, and a higher score means positive.

    groups: each scan's patient. A patient's scans are correlated, so groups are the sampling unit of every interval.
    folds: each scan's cross-validation fold. Scans are ranked only within a fold. Pooling folds biases the AUC
        downward, because a test fold with more events leaves fewer in its training set.
    weights: each scan's weight, such as from `compute_censoring_weights`.
    se_factor: multiplies every standard error; see `compute_cv_se_factor`.
    """

    def __init__(
        self,
        y: np.ndarray,
        scores: np.ndarray,
        groups: np.ndarray | None = None,
        folds: np.ndarray | None = None,
        weights: np.ndarray | None = None,
        se_factor: float = 1,
    ) -> None:
        y, scores = np.asarray(y), np.asarray(scores, np.float64)
        if not (np.isfinite(scores).all() and ((y == 0) | (y == 1)).all()):
            raise ValueError("labels must be 0 or 1, and scores finite")
        self.y, self.scores = y == 1, scores
        self.se_factor = se_factor
        self.group_ids, self.groups = np.unique(np.arange(len(y)) if groups is None else groups, return_inverse=True)
        self.folds = np.zeros(len(y), int) if folds is None else np.asarray(folds)
        self.weights = np.ones(len(y)) if weights is None else np.asarray(weights, np.float64)

    def split_by_fold(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return the indices of the positives and of the negatives, for each fold that has both."""
        masks = [self.folds == fold for fold in np.intersect1d(self.folds[self.y], self.folds[~self.y])]
        return [(np.flatnonzero(mask & self.y), np.flatnonzero(mask & ~self.y)) for mask in masks]

    @functools.cached_property
    def pair_counts(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each scan's weighted number of concordant positive-negative pairs, and of all such pairs."""
        scores, weights = self.scores, self.weights
        concordant, total = np.zeros((2, len(scores)))
        for positives, negatives in self.split_by_fold():
            concordant[positives] = count_lower_scores(scores[positives], scores[negatives], weights[negatives])
            concordant[negatives] = count_lower_scores(-scores[negatives], -scores[positives], weights[positives])
            total[positives], total[negatives] = weights[negatives].sum(), weights[positives].sum()
        return weights * concordant, weights * total

    @property
    def auc(self) -> float:
        """Return the probability that a positive has a higher score than a negative of the same fold."""
        concordant, total = self.pair_counts
        return min(1.0, float(concordant.sum() / total.sum())) if total.any() else NAN

    @functools.cached_property
    def effective_sizes(self) -> tuple[float, float]:
        """Return Kish's effective number of groups with positives, and of groups with negatives."""
        _, total = self.pair_counts
        if not total.any():
            return 0, 0
        positive, negative = np.bincount(self.groups, total * self.y), np.bincount(self.groups, total * ~self.y)
        return positive.sum() ** 2 / (positive @ positive), negative.sum() ** 2 / (negative @ negative)

    @property
    def has_variance(self) -> bool:
        """Return whether the AUC depends on at least two groups of each class."""
        return min(self.effective_sizes) > 1 + 1e-9


class Interval(NamedTuple):
    """An interval holds an estimate and its 95% limits."""

    value: float = NAN
    low: float = NAN
    high: float = NAN


def count_lower_scores(scores: np.ndarray, reference: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return for each score the total weight of the lower values in `reference`; a tie counts half."""
    order = reference.argsort()
    cumulative = np.append(0, weights[order].cumsum())
    below, below_or_tied = (np.searchsorted(reference[order], scores, side) for side in ("left", "right"))
    return (cumulative[below] + cumulative[below_or_tied]) / 2


def compute_auc(y: np.ndarray, scores: np.ndarray, folds: np.ndarray | None = None) -> float:
    return Sample(y, scores, folds=folds).auc


def compute_label_aucs(y: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the AUC of each column of [scans, labels], excluding scans whose label is NaN."""
    known = ~np.isnan(y)
    return np.array([compute_auc(y[rows, label], scores[rows, label]) for label, rows in enumerate(known.T)])


def select_common_labels(y: np.ndarray) -> np.ndarray:
    """Return the indices of the columns of [scans, labels] with at least ten scans in each class.

    Rarer labels have noisy AUCs. If no column has ten, return those with the largest minority class.
    """
    minority_counts = np.minimum((y == 1).sum(0), (y == 0).sum(0))
    return np.flatnonzero(minority_counts >= np.clip(minority_counts.max(), 1, 10))


def compute_roc_curve(sample: Sample, are_sites: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """Return false and true positive rates. Folds are averaged by their pair counts, as in the AUC; sites equally."""
    from sklearn.metrics import roc_curve

    false_rates = np.linspace(0, 1, 1001)
    folds = [np.concatenate(fold) for fold in sample.split_by_fold()]
    curves = [roc_curve(sample.y[rows], sample.scores[rows], sample_weight=sample.weights[rows]) for rows in folds]
    true_rates = [np.interp(false_rates, *curve[:2]) for curve in curves]
    fold_weights = None if are_sites else [sample.pair_counts[1][rows].sum() for rows in folds]
    return np.append(0, false_rates), np.append(0, np.average(true_rates, 0, fold_weights))


def compute_auprc(sample: Sample) -> float:
    """Return the average precision: the mean, over positives, of the precision within their fold at their score."""
    from sklearn.metrics import average_precision_score

    y, scores, weights = sample.y, sample.scores, sample.weights
    folds = [np.concatenate(fold) for fold in sample.split_by_fold()]
    precisions = [average_precision_score(y[rows], scores[rows], sample_weight=weights[rows]) for rows in folds]
    return float(np.average(precisions, weights=[weights[rows][y[rows]].sum() for rows in folds])) if folds else NAN


# Censoring


def compute_censoring_weights(
    y: np.ndarray, hours: np.ndarray, scores: np.ndarray | None = None, are_midpoints: bool = False
) -> np.ndarray:
    """Return for each scan the inverse probability that its label was observed, or 0 where `y` is NaN.

    hours: the time at which `y` became known or, where `y` is NaN, was censored. A scan with NaN hours is outside the
        censoring model: it has a weight of 1 if `y` is known, and is unknown, not censored, if it is not.
    scores: the covariate of a Cox model of the censoring time. Without them, the estimate is Kaplan-Meier's.
    are_midpoints: `hours` are the midpoints of windows, so half of a window's censoring precedes its events, as in an
        actuarial life table. Otherwise an outcome precedes censoring at the same time.
    """
    y, hours = np.asarray(y, np.float64), np.asarray(hours, np.float64)
    is_blank = np.isnan(y)
    has_time = ~np.isnan(hours)
    weights = np.where(is_blank, 0.0, 1.0)
    if not (is_blank & has_time).any():
        return weights
    hours, is_censored = hours[has_time], is_blank[has_time]
    scores = np.zeros(len(y)) if scores is None else np.nan_to_num(scores)
    # Legendre polynomials of the ranks are bounded, and independent of the score's scale.
    quantiles = (scipy.stats.rankdata(scores[has_time]) - 0.5) / len(hours)
    covariates = np.polynomial.legendre.legvander(2 * quantiles - 1, len(COX_PRIOR_STDS))[:, 1:] * COX_PRIOR_STDS
    if are_midpoints:  # add a copy of the cohort in which censoring comes first
        hours = np.append(hours, np.where(is_censored, np.nextafter(hours, -np.inf), hours))
        is_censored, covariates = np.tile(is_censored, 2), np.tile(covariates, (2, 1))
    hazards = _fit_cumulative_hazards(hours, is_censored, covariates)[: has_time.sum()]
    weights[has_time] *= np.exp(hazards.clip(max=math.log(MAX_WEIGHT)))
    return weights


def _fit_cumulative_hazards(hours: np.ndarray, is_censored: np.ndarray, covariates: np.ndarray) -> np.ndarray:
    """Return each scan's cumulative hazard of censoring before its `hours`, from a Cox model with Efron's ties."""
    times, tie_counts = np.unique(hours[is_censored], return_counts=True)
    passed_counts = np.searchsorted(times, hours)  # how many of the censoring `times` precede each scan's hours
    time_indices = np.arange(len(times)).repeat(tie_counts)  # one element for each censored scan
    tie_fractions = (tie_counts.cumsum()[time_indices] - np.arange(len(time_indices))) / tie_counts[time_indices]

    def sum_risk_sets(ratios: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return for each time the total hazard ratio of the scans that are censored then, and of those that remain."""
        remaining = np.bincount(passed_counts, ratios, len(times) + 1)[:0:-1].cumsum()[::-1]
        return np.bincount(passed_counts[is_censored], ratios[is_censored]), remaining

    def compute_loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        log_ratios = (covariates @ coefficients).clip(-100, 100)
        ratios = np.exp(log_ratios)
        censored, remaining = sum_risk_sets(ratios)
        at_risk = remaining[time_indices] + tie_fractions * censored[time_indices]
        hazards = np.append(0, np.bincount(time_indices, 1 / at_risk).cumsum())[passed_counts]
        hazards[is_censored] += np.bincount(time_indices, tie_fractions / at_risk)[passed_counts[is_censored]]
        loss = np.log(at_risk).sum() - log_ratios[is_censored].sum() + coefficients @ coefficients / 2
        return loss / len(at_risk), ((ratios * hazards - is_censored) @ covariates + coefficients) / len(at_risk)

    fit = scipy.optimize.minimize(compute_loss_and_gradient, np.zeros(covariates.shape[1]), jac=True)
    ratios = np.exp((covariates @ fit.x).clip(-100, 100))
    censored, remaining = sum_risk_sets(ratios)
    increments = tie_counts / censored * np.log1p(censored / remaining.clip(1e-200))  # Kaplan-Meier's, for ratios of 1
    return ratios * np.append(0, increments.cumsum())[passed_counts]


def compute_represented_fraction(weights: np.ndarray, hours: np.ndarray) -> float:
    """Return the fraction of the scans with `hours` that those observed with a probability of 5% or more stand for."""
    timed_weights = weights[~np.isnan(hours)]
    return float(np.mean(timed_weights * (timed_weights <= 20))) if len(timed_weights) else 1.0


# Corrections for cross-validation and multiple tests


def compute_cv_se_factor(fold_count: int) -> float:
    """Return the factor by which variation in training increases the standard error of a cross-validated statistic.

    Resampling fixed scores treats K folds as independent, with variance s^2 / K. As their training sets overlap, it
    is (1 / K + n_test / n_train) s^2 (Nadeau and Bengio 2003), where n_test / n_train = 1 / (K - 1).
    """
    return math.sqrt(1 + fold_count / (fold_count - 1)) if fold_count > 1 else 1.0


def adjust_holm(p_values: Sequence[float]) -> np.ndarray:
    """Return Holm's (1979) step-down adjustment. A NaN stays NaN and does not count as a test."""
    adjusted = np.array(p_values, float)
    test_count = np.sum(~np.isnan(adjusted))
    order = adjusted.argsort()[:test_count]
    adjusted[order] = np.maximum.accumulate(adjusted[order] * np.arange(test_count, 0, -1)).clip(max=1)
    return adjusted


# The bootstrap (4.3)


class Bootstrap(NamedTuple):
    """A bootstrap holds an AUC, or a mean or difference of AUCs, with its replicates."""

    value: float
    replicates: np.ndarray  # NaN where a resample has one class only
    size: float  # the effective number of groups in the smaller class

    @property
    def defined(self) -> np.ndarray:
        return self.replicates[~np.isnan(self.replicates)]

    @property
    def standard_error(self) -> float:
        """Return the replicates' standard deviation, with Bessel's correction for `size`."""
        if len(self.defined) < 2:
            return NAN
        return float(self.defined.std(ddof=1)) * math.sqrt(self.size / (self.size - 1))

    def subtract_replicates(self, other: "Bootstrap") -> "Bootstrap":
        """Return the paired difference. Both must come from the same population and seed."""
        return Bootstrap(self.value - other.value, self.replicates - other.replicates, min(self.size, other.size))


@functools.lru_cache(maxsize=2)
def _draw_resample_counts(group_count: int, replicate_count: int, seed: int) -> np.ndarray:
    """Return [groups, replicates]: how often each group is drawn. Equal arguments give equal draws."""
    rng = np.random.default_rng(seed)
    counts = np.empty((replicate_count, group_count), np.uint8)
    for row in counts:
        row[:] = np.bincount(rng.integers(group_count, size=group_count), minlength=group_count)
    return np.ascontiguousarray(counts.T)


def bootstrap_auc(
    sample: Sample, replicate_count: int = 1000, seed: int = 0, population: np.ndarray | None = None
) -> Bootstrap:
    """Resample groups. That only reweights scans, so scores are sorted once and pairs counted by cumulative sums.

    population: the sorted ids of the groups to draw from. Samples with the same population and seed are paired.
    """
    if not sample.has_variance:
        return Bootstrap(sample.auc, np.full(replicate_count, NAN), NAN)
    population = sample.group_ids if population is None else population
    scores, weights = sample.scores, sample.weights
    groups = np.searchsorted(population, sample.group_ids)[sample.groups]
    counts = _draw_resample_counts(len(population), replicate_count, seed)
    twice_concordant, total = np.zeros((2, replicate_count))
    for positives, negatives in sample.split_by_fold():
        # Bin the negatives between the ranks at which a positive's lower, or lower and tied, negatives end.
        negatives = negatives[scores[negatives].argsort()]
        ranks = [np.searchsorted(scores[negatives], scores[positives], side) for side in ("left", "right")]
        edges = np.unique(ranks)
        below, below_or_tied = np.searchsorted(edges, ranks)
        bins = np.searchsorted(edges, np.arange(len(negatives)), "right")
        shape = len(edges) + 1, len(counts)
        bin_weights = scipy.sparse.csr_array((weights[negatives], (bins, groups[negatives])), shape)
        chunk_size = max(16, 2**17 // len(scores))  # bounds the memory
        for start in range(0, replicate_count, chunk_size):
            chunk = slice(start, start + chunk_size)
            positive_weights = counts[groups[positives], chunk] * weights[positives, None]
            cumulative = (bin_weights @ counts[:, chunk]).cumsum(0)  # the negatives' weight below each edge, and in all
            twice_lower = cumulative[below] + cumulative[below_or_tied]
            twice_concordant[chunk] += np.einsum("ij,ij->j", positive_weights, twice_lower)
            total[chunk] += positive_weights.sum(0) * cumulative[-1]
    replicates = twice_concordant / np.where(total > 0, 2 * total, NAN)
    replicates += (sample.se_factor - 1) * (replicates - sample.auc)
    return Bootstrap(sample.auc, replicates, min(sample.effective_sizes))


def compute_interval(bootstrap: Bootstrap, minimum: float = -1.0) -> tuple[float, float]:
    """Return the 95% percentile interval within `minimum`..1, widened to the t interval for a small sample."""
    if not len(bootstrap.defined):
        return NAN, NAN
    limits = np.percentile(bootstrap.defined, [2.5, 97.5])
    if bootstrap.size < SMALL_SAMPLE:
        margin = scipy.special.stdtrit(bootstrap.size - 1, 0.975) * bootstrap.standard_error
        limits = np.append(limits, [bootstrap.value - margin, bootstrap.value + margin])
    return max(minimum, float(np.nanmin(limits))), min(1.0, float(np.nanmax(limits)))


def compute_auc_interval(sample: Sample, bootstrap: Bootstrap) -> tuple[float, float]:
    """Return the 95% percentile interval, widened to Newcombe's (2006) score interval for a small sample."""
    if not len(bootstrap.defined):
        return NAN, NAN
    limits = np.percentile(bootstrap.defined, [2.5, 97.5])
    if bootstrap.size < SMALL_SAMPLE:
        candidates = np.linspace(0, 1, 10_001)
        accepted = np.abs(candidates - sample.auc) <= Z_95 * _compute_newcombe_se(sample, candidates)
        limits = np.append(limits, candidates[accepted])
    return max(0.0, float(limits.min())), min(1.0, float(limits.max()))


def _compute_newcombe_se(sample: Sample, auc: np.ndarray | float) -> np.ndarray:
    """Return the AUC's standard error if its true value is `auc` (Newcombe's method 5). At 0.5 it is Mann-Whitney's."""
    m, n = sample.effective_sizes
    pair_correlation = (1 - auc) / (2 - auc) + auc / (1 + auc)
    variance = auc * (1 - auc) * (1 + ((m + n) / 2 - 1) * pair_correlation) / (m * n)
    return sample.se_factor * np.sqrt(variance)


def compute_percentile_p(difference: Bootstrap) -> float:
    """Return twice the smaller tail beyond 0. The sample counts as one replicate, so p is never 0."""
    defined = difference.defined
    if not len(defined):
        return NAN
    smaller_tail = int(min((defined <= 0).sum(), (defined >= 0).sum()))
    return min(1.0, 2 * (1 + smaller_tail) / (1 + len(defined)))


def compute_t_test_p(bootstrap: Bootstrap, null: float = 0) -> float:
    """Return the two-sided p of a t-test on the bootstrap standard error, with `size` - 1 degrees of freedom."""
    # The replicates of a few groups can agree by chance, so the error is at least what one group can change.
    minimum_error = 0.5 / bootstrap.size if bootstrap.size < SMALL_SAMPLE else 1e-12
    t = abs(bootstrap.value - null) / np.maximum(bootstrap.standard_error, minimum_error)
    return float(2 * scipy.special.stdtr(bootstrap.size - 1, -t))


def compute_chance_p(sample: Sample, bootstrap: Bootstrap) -> float:
    """Return the two-sided p against an AUC of 0.5: the larger of the t-test's and Mann-Whitney's.

    The t-test alone fails where a few positives happen to have equal or similar scores.
    """
    if not sample.has_variance:
        return NAN
    z = abs(sample.auc - 0.5) / _compute_newcombe_se(sample, 0.5)
    return float(np.maximum(compute_t_test_p(bootstrap, 0.5), math.erfc(z / math.sqrt(2))))


def compute_detectable_difference(difference: Bootstrap) -> float:
    """Return the smallest true difference that the two-sided t-test at the 5% level detects with 80% power."""
    return float(scipy.special.stdtrit(difference.size - 1, [0.975, 0.8]).sum() * difference.standard_error)


# Held-out sites


class SiteSummary(NamedTuple):
    interval: Interval
    p_value: float  # two-sided, against an AUC of 0.5 or a difference of 0
    site_count: int


def summarize_sites(bootstraps: Sequence[Bootstrap], are_aucs: bool) -> SiteSummary | None:
    """Return the random-effects mean of the sites' logit AUCs or differences; None unless two have a standard error."""
    sites = [(site.value, site.standard_error, site.size) for site in bootstraps if len(site.defined) > 1]
    if len(sites) < 2:
        return None
    values, errors, sizes = np.transpose(sites)
    errors = np.maximum(errors, 0.5 / sizes)  # what one group can change, since a perfect AUC has no variance
    if are_aucs:
        aucs = values.clip(0.25 / sizes, 1 - 0.25 / sizes)
        values, errors = scipy.special.logit(aucs), errors / (aucs * (1 - aucs))
    summary = estimate_random_effects_mean(values, errors)
    return summary._replace(interval=Interval(*scipy.special.expit(summary.interval))) if are_aucs else summary


def estimate_random_effects_mean(values: np.ndarray, errors: np.ndarray) -> SiteSummary:
    """Return the REML estimate with Hartung and Knapp's (2001) interval, but none narrower than Wald's."""

    def compute_restricted_deviance(between_std: float) -> float:
        weights = 1 / (errors**2 + between_std**2)
        residuals = values - np.average(values, weights=weights)
        return math.log(weights.sum()) - np.log(weights).sum() + weights @ residuals**2

    between_std = scipy.optimize.minimize_scalar(compute_restricted_deviance, bounds=(0, np.ptp(values))).x
    weights = 1 / (errors**2 + between_std**2)
    mean = float(np.average(values, weights=weights))
    degrees = len(values) - 1
    t_95 = scipy.special.stdtrit(degrees, 0.975)
    error = math.sqrt(max(weights @ (values - mean) ** 2 / degrees, (Z_95 / t_95) ** 2) / weights.sum())
    p_value = float(2 * scipy.special.stdtr(degrees, -abs(mean) / error))
    return SiteSummary(Interval(mean, mean - t_95 * error, mean + t_95 * error), p_value, len(values))


# DeLong's method, in Obuchowski's (1997) form for clustered data; with one scan per group the two are equal


def _compute_delong_components(sample: Sample) -> np.ndarray:
    """Return [2, groups]: the centred structural components, summed over each group's positives and negatives."""
    concordant, total = sample.pair_counts
    excess = (concordant - sample.auc * total) / total[sample.y].sum()
    return np.array([np.bincount(sample.groups, excess * in_class) for in_class in (sample.y, ~sample.y)])


def _get_bessel_factor(groups: np.ndarray) -> float:
    count = int(np.count_nonzero(np.bincount(groups)))
    return count / (count - 1)


def compute_delong_variance(sample: Sample, minus: Sample | None = None) -> float:
    """Return the variance of the AUC or, with `minus`, of its difference from another model's AUC on the same scans."""
    if not sample.has_variance:
        return NAN
    d10, d01 = _compute_delong_components(sample) - (_compute_delong_components(minus) if minus else 0)
    variance = _get_bessel_factor(sample.groups[sample.y]) * (d10 @ d10)
    variance += _get_bessel_factor(sample.groups[~sample.y]) * (d01 @ d01)
    variance += 2 * _get_bessel_factor(sample.groups) * (d10 @ d01)
    return max(0.0, float(variance)) * sample.se_factor**2


def compute_delong_interval(sample: Sample) -> tuple[float, float]:
    margin = Z_95 * math.sqrt(compute_delong_variance(sample))
    low, high = np.clip([sample.auc - margin, sample.auc + margin], 0, 1)
    return float(low), float(high)


def run_delong_test(a: Sample, b: Sample) -> tuple[float, float]:
    """Return z and its two-sided p for AUC(a) - AUC(b) on the same scans."""
    difference = a.auc - b.auc
    variance = NAN if math.isnan(difference) else compute_delong_variance(a, minus=b)
    if difference == 0 and not math.isnan(variance):
        return 0.0, 1.0
    z = difference / math.sqrt(variance) if variance > 0 else NAN
    return z, math.erfc(abs(z) / math.sqrt(2))


# Calibration, for scores that are probabilities


class Calibration(NamedTuple):
    brier: Interval = Interval()
    observed_expected: Interval = Interval()  # above 1, risks are too low
    intercept: Interval = Interval()  # with the slope fixed at 1; above 0, risks are too low
    slope: Interval = Interval()  # below 1, risks are too extreme


def are_probabilities(scores: np.ndarray) -> bool:
    return bool(len(scores) and np.min(scores) >= 0 and np.max(scores) <= 1)


def has_infinite_log_loss(sample: Sample) -> bool:
    """Return whether a positive has a risk of 0 or a negative a risk of 1, which no logistic recalibration can fit."""
    return are_probabilities(sample.scores) and bool(np.any(np.abs(sample.y - sample.scores) > 1 - CERTAINTY_TOLERANCE))


def compute_calibration(sample: Sample) -> Calibration:
    """Return the calibration statistics. Their cluster-robust (sandwich) intervals need no refitting."""
    if not are_probabilities(sample.scores):
        return Calibration()
    y, risks, weights = sample.y, sample.scores, sample.weights / sample.weights.sum()
    errors = (risks - y) ** 2
    brier_score = weights @ errors
    brier = Interval(*np.clip(_add_sandwich_limits(brier_score, weights * (errors - brier_score), sample), 0, 1))

    observed, expected = weights @ y, weights @ risks
    ratio = Interval(observed / expected if expected else NAN)
    if observed and expected:
        log_ratio = _add_sandwich_limits(math.log(ratio.value), weights * (y / observed - risks / expected), sample)
        ratio = Interval(*np.exp(log_ratio))
    if has_infinite_log_loss(sample):
        return Calibration(brier, ratio)
    return Calibration(brier, ratio, *_estimate_intercept_and_slope(sample))


def fit_recalibration(
    log_odds: np.ndarray, y: np.ndarray, weights: np.ndarray, has_slope: bool, is_regularized: bool = True
) -> tuple[float, float]:
    """Return the slope and intercept of a logistic regression on `log_odds`. Without `has_slope`, the slope is 1.

    is_regularized: the slope is at least MIN_SLOPE, and Platt's (1999) smoothed targets keep the fit finite where a
    class is absent or the classes are separable. Otherwise this is the maximum-likelihood fit.
    """
    log_odds, y, weights = (np.asarray(values, np.float64)[weights > 0] for values in (log_odds, y, weights))
    targets = np.where(y == 1, 1 - 1 / (y.sum() + 2), 1 / ((1 - y).sum() + 2)) if is_regularized else y
    slope = 1.0
    ones = np.ones((len(y), 1))
    if has_slope and np.ptp(log_odds) > 1e-9:
        mean, std = log_odds.mean(), log_odds.std()
        coefficients = _fit_logistic_regression(np.column_stack([(log_odds - mean) / std, ones]), targets, weights)
        slope = float(coefficients[0] / std)
        if slope >= MIN_SLOPE or not is_regularized:
            return slope, float(coefficients[1] - slope * mean)
        slope = MIN_SLOPE
    return slope, float(_fit_logistic_regression(ones, targets, weights, offsets=slope * log_odds)[0])


def _fit_logistic_regression(
    inputs: np.ndarray, targets: np.ndarray, weights: np.ndarray, offsets: np.ndarray | float = 0, penalty: float = 0
) -> np.ndarray:
    """Return the coefficients of `inputs`. Unlike scikit-learn's, this fit takes `offsets` and fractional `targets`."""

    def compute_loss_and_gradient(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        logits = inputs @ coefficients + offsets
        softplus = logits.clip(0) + np.log1p(np.exp(-np.abs(logits)))  # np.logaddexp is several times slower
        loss = np.sum(weights * (softplus - targets * logits)) + penalty * coefficients @ coefficients / 2
        gradient = (weights * (scipy.special.expit(logits) - targets)) @ inputs + penalty * coefficients
        return loss / weights.sum(), gradient / weights.sum()

    return scipy.optimize.minimize(compute_loss_and_gradient, np.zeros(inputs.shape[1]), jac=True, tol=1e-8).x


def _estimate_intercept_and_slope(sample: Sample) -> tuple[Interval, Interval]:
    # A correct risk of 0 or 1 adds nothing to the likelihood of either fit.
    uncertain = np.abs(sample.y - sample.scores) > CERTAINTY_TOLERANCE
    y, weights = sample.y, sample.weights * uncertain
    logits = _compute_log_odds(sample.scores)
    positive_logits, negative_logits = logits[uncertain & y], logits[uncertain & ~y]
    if not (len(positive_logits) and len(negative_logits)):
        return Interval(), Interval()

    def estimate_coefficient(has_slope: bool) -> Interval:
        slope, intercept = fit_recalibration(logits, y, weights, has_slope, is_regularized=False)
        fitted = scipy.special.expit(slope * logits + intercept)
        inputs = np.vander(logits - logits[uncertain].mean(), 1 + has_slope)  # the estimated coefficient comes first
        influence = _compute_influence(inputs, y, fitted, weights)[:, 0]
        return _add_sandwich_limits(slope if has_slope else intercept, influence, sample)

    are_separated = positive_logits.min() >= negative_logits.max() or negative_logits.min() >= positive_logits.max()
    return estimate_coefficient(False), Interval() if are_separated else estimate_coefficient(True)


def _compute_influence(
    inputs: np.ndarray, y: np.ndarray, fitted: np.ndarray, weights: np.ndarray, penalty: float = 0
) -> np.ndarray:
    """Return [scans, coefficients]: each scan's influence on a logistic regression with the `fitted` risks."""
    information = (inputs.T * weights * fitted * (1 - fitted)) @ inputs + penalty * np.eye(inputs.shape[1])
    return (weights * (y - fitted))[:, None] * (inputs @ np.linalg.pinv(information))


def _add_sandwich_limits(value: float, influence: np.ndarray, sample: Sample) -> Interval:
    """Return `value` with 95% limits from each scan's `influence` on it, clustered by group."""
    if not sample.has_variance:
        return Interval(value)
    variance = _get_bessel_factor(sample.groups) * np.sum(np.bincount(sample.groups, influence) ** 2)
    margin = Z_95 * sample.se_factor * math.sqrt(variance)
    return Interval(value, value - margin, value + margin)


def _compute_log_odds(risks: np.ndarray) -> np.ndarray:
    risks = risks.clip(CERTAINTY_TOLERANCE, 1 - CERTAINTY_TOLERANCE)
    return np.log(risks / (1 - risks))


def compute_calibration_curve(sample: Sample) -> np.ndarray:
    """Return [4, points]: risks from the 1st to 99th percentile, their event rates, and pointwise 95% limits.

    The curve is a logistic regression on a natural cubic spline of the logit. It is empty for a small sample.
    """
    logits = _compute_log_odds(sample.scores)
    knots = np.unique(np.percentile(logits, [1, 35, 65, 99] if min(sample.effective_sizes) >= 100 else [1, 50, 99]))
    minority_count = min(sample.y.sum(), (~sample.y).sum())
    if len(knots) < 2 or minority_count < SMALL_SAMPLE or min(sample.effective_sizes) < SMALL_SAMPLE / 4:
        return np.empty((4, 0))
    basis = scipy.interpolate.CubicSpline(knots, np.eye(len(knots)), bc_type="natural")
    inputs = basis(logits.clip(knots[0], knots[-1]))
    grid = np.linspace(knots[0], knots[-1], 200)
    coefficients = _fit_logistic_regression(inputs, sample.y, sample.weights, penalty=CURVE_PENALTY)
    fitted = scipy.special.expit(inputs @ coefficients)
    influence = _compute_influence(inputs, sample.y, fitted, sample.weights, CURVE_PENALTY)
    by_group = np.array([np.bincount(sample.groups, column) for column in influence.T])
    variances = np.einsum("pi,ij,pj->p", basis(grid), by_group @ by_group.T, basis(grid))
    curve = basis(grid) @ coefficients
    margin = Z_95 * sample.se_factor * np.sqrt(variances)
    return scipy.special.expit([grid, curve, curve - margin, curve + margin])


# Operating points


def compute_net_benefit(sample: Sample, thresholds: np.ndarray, prevalence: float) -> np.ndarray:
    """Return the decision curve: true positives per scan, minus false positives weighted by each threshold's odds."""
    flagged = sample.scores >= thresholds[:, None]
    sensitivity, false_rate = (np.average(flagged, 1, sample.weights * mask) for mask in (sample.y, ~sample.y))
    return prevalence * sensitivity - (1 - prevalence) * false_rate * thresholds / (1 - thresholds)


def find_threshold(sensitivity: float, positive_scores: np.ndarray, weights: np.ndarray | None = None) -> float:
    """Return the highest threshold that flags a weighted fraction `sensitivity` of `positive_scores`."""
    if not len(positive_scores):
        return NAN
    weights = np.ones(len(positive_scores)) if weights is None else weights
    return -float(np.quantile(-positive_scores, sensitivity, weights=weights, method="inverted_cdf"))


def estimate_proportion(sample: Sample, successes: np.ndarray, mask: np.ndarray) -> Interval:
    """Return the mean of the 0/1 `successes` within `mask`, with Wilson's interval on the effective sample size.

    A bootstrap interval would have zero width for a sensitivity of 5/5.
    """
    if not mask.any():
        return Interval()
    successes, groups, weights = successes[mask], sample.groups[mask], sample.weights[mask]
    p = float(np.average(successes, weights=weights))
    variance = np.sum(np.bincount(groups, weights * (successes - p)) ** 2) / weights.sum() ** 2
    n = min(len(successes), p * (1 - p) / variance) if variance > 1e-20 else len(np.unique(groups))
    n /= sample.se_factor**2
    centre = (n * p + Z_95**2 / 2) / (n + Z_95**2)
    margin = Z_95 * math.sqrt(n * p * (1 - p) + Z_95**2 / 4) / (n + Z_95**2)
    return Interval(p, max(0.0, centre - margin), min(1.0, centre + margin))


# Agreement between readers (4.6)


def estimate_icc(ratings: np.ndarray, groups: np.ndarray, replicate_count: int = 1000, seed: int = 0) -> Interval:
    """Return Shrout and Fleiss's (1979) ICC(2,1) of [scans, readers], with an interval from resampled groups.

    It measures the absolute agreement of single readers. For two, it is close to the quadratically weighted kappa.
    """
    group_ids, groups = np.unique(groups, return_inverse=True)
    value = _compute_icc(ratings)
    if math.isnan(value) or len(group_ids) < 2:
        return Interval(value)
    counts = _draw_resample_counts(len(group_ids), replicate_count, seed)
    replicates = np.array([_compute_icc(ratings.repeat(draw[groups], axis=0)) for draw in counts.T])
    return Interval(value, *np.nanpercentile(replicates, [2.5, 97.5]))


def _compute_icc(ratings: np.ndarray) -> float:
    """Return the ICC from the mean squares of a two-way analysis of variance of n scans by k readers."""
    n, k = ratings.shape
    if n < 2 or np.ptp(ratings) == 0:
        return NAN
    scan_means, reader_means = ratings.mean(1, keepdims=True), ratings.mean(0)
    between_scans, between_readers = k * scan_means.var(ddof=1), n * reader_means.var(ddof=1)
    residual = np.sum((ratings - scan_means - reader_means + ratings.mean()) ** 2) / ((n - 1) * (k - 1))
    total = between_scans + (k - 1) * residual + k * (between_readers - residual) / n
    return float((between_scans - residual) / total) if total > 0 else NAN
