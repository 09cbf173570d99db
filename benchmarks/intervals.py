"""Print the coverage of the 95% intervals and the rate of false significance, on seeded synthetic cohorts.

python -m benchmarks.intervals
python -m benchmarks.intervals --only nested --cohorts 200
"""

import argparse
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import NormalDist

import numpy as np
from scipy import special, stats
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold

import metrics
from cohort.labels import infer_observed_hours
from metrics import Sample

TRUE_AUC = 0.77
PREVALENCE = 0.15
SEPARATION = 2**0.5 * NormalDist().inv_cdf(TRUE_AUC)  # the difference between the class means, in standard deviations
FEATURE_COUNT = 20
TIME_SOURCES = {"exact times": True, "windows only": False}
SITE_SIZES = {
    "2,000 and 4 of 300": [2000] + [300] * 4,
    "3 of 300": [300] * 3,
    "8 of 60": [60] * 8,
    "20 of 17": [17] * 20,
}
Trial = Callable[[np.random.Generator], Mapping[str, bool]]


def contains_value(interval: Sequence[float], true_value: float) -> bool:
    *_, low, high = interval
    return low <= true_value <= high


def check_auc_inference(a: Sample, b: Sample, true_auc: float) -> dict[str, bool]:
    """`a` and `b` are equally good models, so a significant difference is a false positive."""
    bootstrap = metrics.bootstrap_auc(a)
    difference = bootstrap.subtract_replicates(metrics.bootstrap_auc(b))
    results = {
        "AUC covered": contains_value(metrics.compute_auc_interval(a, bootstrap), true_auc),
        "Difference covered": contains_value(metrics.compute_interval(difference), 0),
        "False difference": metrics.compute_t_test_p(difference) < 0.05,
    }
    return results | {"Beats chance": a.auc > 0.5 and metrics.compute_chance_p(a, bootstrap) < 0.05}


def simulate_test_set(rng: np.random.Generator, scans: int = 2205, patients: int = 438) -> tuple[np.ndarray, ...]:
    """Return patients, labels and the scores of two equally good models, by default at the paper's MIP test size."""
    scan_rates = rng.exponential(size=patients)
    patient = np.repeat(np.arange(patients), 1 + rng.multinomial(scans - patients, scan_rates / scan_rates.sum()))

    def draw_noise(correlation: float) -> np.ndarray:
        return correlation**0.5 * rng.normal(size=patients)[patient] + (1 - correlation) ** 0.5 * rng.normal(size=scans)

    y = draw_noise(0.8) > NormalDist().inv_cdf(1 - PREVALENCE)
    return patient, y, SEPARATION * y + draw_noise(0.7), SEPARATION * y + draw_noise(0.7)


def run_test_set_trial(rng: np.random.Generator, by_patient: bool) -> dict[str, bool]:
    patients, y, scores, other_scores = simulate_test_set(rng)
    groups = patients if by_patient else None
    risks = special.expit(special.logit(PREVALENCE) + SEPARATION * scores - SEPARATION**2 / 2)  # by Bayes' rule
    sample = Sample(y, risks, groups)
    calibration = metrics.compute_calibration(sample)
    flagged = scores >= SEPARATION + NormalDist().inv_cdf(0.1)  # the true sensitivity is 0.9
    return check_auc_inference(sample, Sample(y, other_scores, groups), TRUE_AUC) | {
        "DeLong covered": contains_value(metrics.compute_delong_interval(sample), TRUE_AUC),
        "O/E covered": contains_value(calibration.observed_expected, 1),
        "Intercept covered": contains_value(calibration.intercept, 0),
        "Slope covered": contains_value(calibration.slope, 1),
        "Sensitivity covered": contains_value(metrics.estimate_proportion(sample, flagged, y), 0.9),
    }


def cross_validate(
    rng: np.random.Generator, y: np.ndarray, folds: np.ndarray, separation: float
) -> tuple[np.ndarray, float]:
    """Draw features, and refit a logistic regression for each fold. Return the scores and the fits' mean true AUC."""
    x = rng.normal(size=(len(y), FEATURE_COUNT))
    x[:, 0] += separation * y
    scores, true_aucs = np.empty(len(y)), []
    for fold in np.unique(folds):
        model = LogisticRegression(C=0.1).fit(x[folds != fold], y[folds != fold])
        scores[folds == fold] = model.decision_function(x[folds == fold])
        direction = model.coef_[0] / np.linalg.norm(model.coef_)
        true_aucs.append(stats.norm.cdf(separation * direction[0] / 2**0.5))
    return scores, float(np.mean(true_aucs))


def run_nested_trial(rng: np.random.Generator, patients: int, separation: float) -> dict[str, bool]:
    y, folds = rng.random(patients) < 0.3, np.empty(patients, int)
    for fold, (_, rows) in enumerate(StratifiedKFold(5).split(y, y)):
        folds[rows] = fold
    scores, true_auc = cross_validate(rng, y, folds, separation)
    other_scores, _ = cross_validate(rng, y, folds, separation)
    se_factor = metrics.compute_cv_se_factor(5)
    a, b = (Sample(y, values, folds=folds, se_factor=se_factor) for values in (scores, other_scores))
    uncorrected = metrics.bootstrap_auc(Sample(y, scores, folds=folds)).defined
    is_covered = contains_value(np.percentile(uncorrected, [2.5, 97.5]).tolist(), true_auc)
    return check_auc_inference(a, b, true_auc) | {"AUC covered, uncorrected": is_covered}


def run_few_events_trial(rng: np.random.Generator, event_count: int, true_auc: float) -> dict[str, bool]:
    y = np.arange(100) < event_count
    scores, other_scores = 2**0.5 * NormalDist().inv_cdf(true_auc) * y + rng.normal(size=(2, len(y)))
    return check_auc_inference(Sample(y, scores), Sample(y, other_scores), true_auc)


def censor_outcomes(
    event_hours: np.ndarray, end_hours: np.ndarray, window: float = 96
) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels of a window, NaN where follow-up ended before it, and the hours for which each was observed."""
    y = np.where(event_hours <= np.minimum(window, end_hours), 1, np.where(end_hours < window, np.nan, 0))
    return y, np.minimum(np.minimum(event_hours, end_hours), window)


def weight_scans(y: np.ndarray, hours: np.ndarray, scores: np.ndarray, has_times: bool) -> np.ndarray:
    """Return the censoring weights. Without `has_times`, only the four windows' labels are known."""
    if not has_times:
        is_event = y == 1
        event_hours, end_hours = np.where(is_event, hours, np.inf), np.where(is_event, np.inf, hours)
        labels = {f"icu_{window}h": censor_outcomes(event_hours, end_hours, window)[0] for window in (24, 48, 72, 96)}
        hours = infer_observed_hours(labels, "icu_96h")
    return metrics.compute_censoring_weights(y, hours, scores, are_midpoints=not has_times)


def run_censoring_trial(
    rng: np.random.Generator, earliest: float, latest: float, has_times: bool = True
) -> dict[str, bool]:
    """The score says only whether a patient is censored with probability 0.1 or 0.75, so its true AUC is 0.5."""
    scores, event_hours = rng.random(2000), rng.exponential(300, 2000)
    is_censored = rng.random(2000) < np.where(scores < 0.5, 0.1, 0.75)
    y, hours = censor_outcomes(event_hours, np.where(is_censored, rng.uniform(earliest, latest, 2000), np.inf))
    known, weights = ~np.isnan(y), weight_scans(y, hours, scores, has_times)
    sample, unweighted = Sample(y[known], scores[known], weights=weights[known]), Sample(y[known], scores[known])
    bootstrap = metrics.bootstrap_auc(sample, 200)
    return {
        "AUC covered": contains_value(metrics.compute_auc_interval(sample, bootstrap), 0.5),
        "Beats chance": sample.auc > 0.5 and metrics.compute_chance_p(sample, bootstrap) < 0.05,
        "AUC within 0.05": abs(sample.auc - 0.5) < 0.05,
        "AUC within 0.05, unweighted": abs(unweighted.auc - 0.5) < 0.05,
    }


def run_calibration_trial(
    rng: np.random.Generator, patients: int, dependence: float, has_times: bool
) -> dict[str, bool]:
    """The scores are the true 96-hour risks. With `dependence`, patients at a low risk are censored earlier."""
    severity = rng.normal(size=patients)
    risks, event_hours = -np.expm1(-96 / 250 * np.exp(severity)), rng.exponential(250 * np.exp(-severity))
    end_hours = rng.exponential(120 * np.exp(dependence * severity)) if dependence else rng.uniform(0, 130, patients)
    y, hours = censor_outcomes(event_hours, end_hours)
    known, weights = ~np.isnan(y), weight_scans(y, hours, risks, has_times)
    calibration = metrics.compute_calibration(Sample(y[known], risks[known], weights=weights[known]))
    all_risks = -np.expm1(-96 / 250 * np.exp(special.ndtri(np.linspace(0.0005, 0.9995, 1000))))
    return {
        "O/E covered": contains_value(calibration.observed_expected, 1),
        "Intercept covered": contains_value(calibration.intercept, 0),
        "Slope covered": contains_value(calibration.slope, 1),
        "Brier covered": contains_value(calibration.brier, np.mean(all_risks * (1 - all_risks))),
    }


def run_sites_trial(rng: np.random.Generator, sizes: Sequence[int], logit_std: float) -> dict[str, bool]:
    """Each site's true logit AUC is normal around that of TRUE_AUC, and is drawn separately for two models."""
    bootstraps, differences = [], []
    for size in sizes:
        y, aucs = rng.random(size) < 0.3, special.expit(rng.normal(special.logit(TRUE_AUC), logit_std, (2, 1)))
        all_scores = 2**0.5 * special.ndtri(aucs) * y + rng.normal(size=(2, size))
        a, b = (metrics.bootstrap_auc(Sample(y, scores), 200) for scores in all_scores)
        bootstraps.append(a)
        differences.append(a.subtract_replicates(b))
    auc, difference = metrics.summarize_sites(bootstraps, True), metrics.summarize_sites(differences, False)
    assert auc and difference
    return {"AUC covered": contains_value(auc.interval, TRUE_AUC), "False difference": difference.p_value < 0.05}


DESIGNS: dict[str, dict[str, Trial]] = {
    "test-set": {
        "Resampling patients": partial(run_test_set_trial, by_patient=True),
        "Resampling scans": partial(run_test_set_trial, by_patient=False),
    },
    "nested": {
        f"{signal} signal, {patients} patients": partial(run_nested_trial, patients=patients, separation=separation)
        for signal, separation in (("No", 0.0), ("Weak", 0.6), ("Strong", 2.0))
        for patients in (100, 300)
    },
    "few-events": {
        f"{event_count} events, AUC {true_auc}": partial(
            run_few_events_trial, event_count=event_count, true_auc=true_auc
        )
        for true_auc in (0.5, 0.85)
        for event_count in (2, 5, 10, 20)
    },
    "censoring": {
        f"{name}, {source}": partial(run_censoring_trial, earliest=earliest, latest=latest, has_times=has_times)
        for source, has_times in TIME_SOURCES.items()
        for name, earliest, latest in (("At 48 h", 48, 48), ("At 36 h", 36, 36), ("Uniform over 96 h", 0, 96))
    },
    "censored-calibration": {
        f"{name}, {patients} patients, {source}": partial(
            run_calibration_trial, patients=patients, dependence=dependence, has_times=has_times
        )
        for source, has_times in TIME_SOURCES.items()
        for name, dependence in (("Independent", 0), ("By risk", 0.5))
        for patients in (300, 2000)
    },
    "sites": {
        f"{name}, SD {logit_std}": partial(run_sites_trial, sizes=sizes, logit_std=logit_std)
        for name, sizes in SITE_SIZES.items()
        for logit_std in (0, 0.5)
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cohorts", type=int, default=1000, help="the number of cohorts for each row")
    parser.add_argument("--only", nargs="+", choices=DESIGNS, default=list(DESIGNS), help="the tables to compute")
    args = parser.parse_args()
    for design in args.only:
        for index, (name, run_trial) in enumerate(DESIGNS[design].items()):
            rng = np.random.default_rng(index)
            results = [run_trial(rng) for _ in range(args.cohorts)]
            if index == 0:
                print(f"\n| {design} | {' | '.join(results[0])} |\n" + "|---" * (len(results[0]) + 1) + "|")
            rates = np.mean([list(result.values()) for result in results], 0)
            print(f"| {name} | " + " | ".join(f"{rate:.1%}" for rate in rates) + " |", flush=True)


if __name__ == "__main__":
    main()
