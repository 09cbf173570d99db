import itertools
import json
import math

import numpy as np
import pytest
import sklearn
from helpers import read_rows
from scipy import optimize, special, stats
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import auc, average_precision_score, brier_score_loss, cohen_kappa_score, roc_auc_score, roc_curve

import metrics
from benchmarks import intervals
from metrics import Sample


@pytest.fixture(autouse=True)
def skip_parameter_validation():
    """The validation takes longer than scikit-learn's fits to small samples."""
    with sklearn.config_context(skip_parameter_validation=True, assume_finite=True):
        yield


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    y = rng.random(120) < 0.3
    return y, (y + rng.normal(size=120)).round(1), rng.integers(30, size=120)


def draw_resampled_rows(patients, rng):
    names = np.unique(patients)
    return np.concatenate(
        [np.flatnonzero(patients == name) for name in names[rng.integers(len(names), size=len(names))]]
    )


@pytest.mark.parametrize("weights", [None, np.linspace(1, 5, 120)])
def test_auc_auprc_and_each_replicate_match_scikit_learn(data, weights):
    y, scores, patients = data
    sample, rng = Sample(y, scores, patients, weights=weights), np.random.default_rng(3)
    assert sample.auc == pytest.approx(roc_auc_score(y, scores, sample_weight=weights), abs=1e-14)
    assert metrics.compute_auprc(sample) == pytest.approx(average_precision_score(y, scores, sample_weight=weights))
    for actual in metrics.bootstrap_auc(sample, 40, seed=3).replicates:
        rows = draw_resampled_rows(patients, rng)
        expected = roc_auc_score(y[rows], scores[rows], sample_weight=sample.weights[rows])
        assert actual == pytest.approx(expected, abs=1e-14)


def test_with_folds_each_replicate_counts_only_pairs_within_a_fold(data):
    y, scores, patients = data
    rng, folds = np.random.default_rng(3), patients % 3
    sample = Sample(y, scores, patients, folds)
    replicates = metrics.bootstrap_auc(sample, 1000, seed=3).replicates
    for actual in replicates[:30]:
        rows = draw_resampled_rows(patients, rng)
        pairs = [(i, j) for i in rows[y[rows]] for j in rows[~y[rows]] if folds[i] == folds[j]]
        assert actual == pytest.approx(np.mean([(1 + np.sign(scores[i] - scores[j])) / 2 for i, j in pairs]))
    assert metrics.compute_delong_variance(sample) ** 0.5 == pytest.approx(replicates.std(), rel=0.15)


def test_area_under_the_roc_curve_equals_the_auc_with_folds_and_weights():
    rng = np.random.default_rng(0)
    y, folds = rng.integers(2, size=200), rng.integers(5, size=200)
    sample = Sample(y, (y + folds + rng.normal(size=200)).round(), folds=folds, weights=rng.uniform(1, 4, 200))
    assert auc(*metrics.compute_roc_curve(sample)) == pytest.approx(sample.auc, abs=1e-3)


def test_integer_weights_equal_repeated_scans(data):
    y, logits, patients = data
    repeats, risks, thresholds = 1 + np.arange(120) % 3, special.expit(logits), np.array([0.3, 0.6])
    weighted = Sample(y, risks, patients, weights=repeats)
    repeated = Sample(y.repeat(repeats), risks.repeat(repeats), patients.repeat(repeats))
    for compute in (
        metrics.compute_delong_interval,
        metrics.compute_calibration,
        lambda sample: metrics.compute_net_benefit(sample, thresholds, 0.3),
        lambda sample: metrics.estimate_proportion(sample, sample.scores > 0.6, sample.y).value,
    ):
        np.testing.assert_allclose(compute(weighted), compute(repeated), rtol=1e-6)


def test_nested_intervals_cover_the_true_auc_of_models_refitted_on_noise():
    rng = np.random.default_rng(0)
    trials = [intervals.run_nested_trial(rng, patients=100, separation=0) for _ in range(60)]
    rates = {name: np.mean([trial[name] for trial in trials]) for name in trials[0]}
    assert rates["AUC covered, uncorrected"] < 0.93 <= rates["AUC covered"]
    assert rates["Beats chance"] <= 0.07 and rates["False difference"] <= 0.07


@pytest.mark.parametrize("event_count, flagged_fraction", [(2, None), (3, 0.3), (6, 0.8)])
def test_p_values_keep_their_level_with_few_events(event_count, flagged_fraction):
    """The level also holds for yes/no scores, which a few events can all share by chance."""
    rng, y, p_values = np.random.default_rng(0), np.arange(100) < event_count, []
    constant = metrics.bootstrap_auc(Sample(y, np.zeros(100)), 200)
    for scores in rng.random((200, 100)):
        sample = Sample(y, scores < flagged_fraction if flagged_fraction else scores)
        bootstrap = metrics.bootstrap_auc(sample, 200)
        difference = bootstrap.subtract_replicates(constant)
        p_values.append([metrics.compute_chance_p(sample, bootstrap), metrics.compute_t_test_p(difference)])
    assert (np.mean(np.array(p_values) < 0.05, 0) <= 0.07).all()


def test_chance_p_is_mann_whitneys_for_a_strong_effect():
    y = np.arange(200) < 60
    scores = y + np.random.default_rng(0).normal(size=200)
    sample = Sample(y, scores)
    expected = stats.mannwhitneyu(scores[y], scores[~y], use_continuity=False).pvalue
    assert metrics.compute_chance_p(sample, metrics.bootstrap_auc(sample)) == pytest.approx(expected, rel=1e-9)


def test_interval_of_a_small_separated_sample_is_newcombes():
    sample = Sample(np.arange(10) >= 5, np.arange(10))

    def compute_variance(theta):
        return theta * (1 - theta) * (1 + 4 * (1 - theta) / (2 - theta) + 4 * theta / (1 + theta)) / 25

    low = optimize.brentq(lambda theta: 1 - theta - 1.959964 * compute_variance(theta) ** 0.5, 0.01, 0.99)
    assert metrics.compute_auc_interval(sample, metrics.bootstrap_auc(sample)) == pytest.approx([low, 1], abs=2e-4)


def test_holm_adjustment_skips_undefined_tests():
    actual = metrics.adjust_holm([0.04, math.nan, 0.01, 0.03, 0.005, 0.6])
    np.testing.assert_allclose(actual, [0.09, math.nan, 0.04, 0.09, 0.025, 0.6])


def simulate_follow_up(seed, count=300):
    """Return a strong score, and event and censoring hours. Independent censoring blanks about 30% of labels."""
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=count)
    return scores, rng.exponential(200 * np.exp(-1.2 * scores)), rng.exponential(200, count)


@pytest.mark.parametrize("resolution", [1e-6, 24])
@pytest.mark.parametrize("scores", [None, np.zeros(300)])
def test_censoring_weights_reproduce_scipys_kaplan_meier_estimate(resolution, scores):
    event_hours, end_hours = np.ceil(np.array(simulate_follow_up(0)[1:]) / resolution) * resolution
    y, hours = intervals.censor_outcomes(event_hours, end_hours)
    weights = metrics.compute_censoring_weights(y, hours, scores)
    times = stats.CensoredData.right_censored(np.minimum(event_hours, end_hours), end_hours < event_hours)
    assert weights[y == 1].sum() / 300 == pytest.approx(stats.ecdf(times).cdf.evaluate(96))
    assert weights.sum() == pytest.approx(300) and not weights[np.isnan(y)].any()


def test_midpoints_give_the_actuarial_estimate():
    y, hours = np.repeat([1, np.nan, 0], [30, 40, 30]), np.repeat([48, 48, 96], [30, 40, 30])
    weights = metrics.compute_censoring_weights(y, hours, are_midpoints=True)
    assert [weights[y == 1].sum() / 100, weights.sum()] == pytest.approx([30 / (100 - 40 / 2), 100])


@pytest.mark.parametrize(
    "seed, expected", list(enumerate([0.87086353852, 0.76777563959, 0.88314706779, 0.83140503622]))
)
def test_weighted_auc_matches_scikit_survival(seed, expected):
    """The value `expected` is from cumulative_dynamic_auc(outcomes, outcomes, scores, 96) of scikit-survival 0.28.0."""
    scores, event_hours, end_hours = simulate_follow_up(seed)
    y, hours = intervals.censor_outcomes(event_hours, end_hours)
    known = ~np.isnan(y)
    for covariate, tolerance in ((None, 1e-9), (scores, 0.02)):
        weights = metrics.compute_censoring_weights(y, hours, covariate)
        assert Sample(y[known], scores[known], weights=weights[known]).auc == pytest.approx(expected, abs=tolerance)
        assert metrics.compute_represented_fraction(weights, hours) == pytest.approx(1, abs=0.02)


def test_censoring_weights_depend_only_on_ranks_and_ignore_scans_without_a_time():
    scores, event_hours, end_hours = simulate_follow_up(0)
    y, hours = intervals.censor_outcomes(event_hours, end_hours * np.exp(scores))
    expected = metrics.compute_censoring_weights(y, hours, scores)
    extended = np.append(y, [1, 0, np.nan]), np.append(hours, [np.nan] * 3), np.append(np.exp(9 * scores), [1, 2, 3])
    np.testing.assert_allclose(metrics.compute_censoring_weights(*extended), [*expected, 1, 1, 0])


def test_censoring_weights_are_bounded_for_any_input():
    rng = np.random.default_rng(0)
    for count in [0, 1, 2, 5, 20, 500] * 20:
        y, hours = rng.choice([0, 1, np.nan], count, p=rng.dirichlet([0.5] * 3)), rng.choice([0, 5, 96, np.inf], count)
        scores = np.where(rng.random(count) < 0.1, rng.choice([np.nan, np.inf], count), np.isnan(y))
        weights = metrics.compute_censoring_weights(y, hours, scores, are_midpoints=rng.random() < 0.5)
        assert ((weights[~np.isnan(y)] >= 1) & (weights[~np.isnan(y)] < 100.001)).all() and len(weights) == count


def test_recalibration_with_censoring_weights_keeps_a_calibrated_model():
    scores, event_hours, end_hours = simulate_follow_up(0, 20_000)
    y, hours = intervals.censor_outcomes(event_hours, end_hours / 2)
    log_odds = np.log(np.expm1(96 / 200 * np.exp(1.2 * scores)))
    weights = metrics.compute_censoring_weights(y, hours, log_odds)
    assert metrics.fit_recalibration(log_odds, y, weights, True) == pytest.approx([1, 0], abs=0.05)
    assert metrics.fit_recalibration(log_odds, y, np.sign(weights), False)[1] > 0.3


@pytest.mark.parametrize("y, is_slope_fitted", [([0, 0, 0, 0], False), ([1, 1, 0, 0], False), ([0, 0, 1, 1], True)])
@pytest.mark.parametrize("scale", [1e-4, 1, 20])
def test_regularized_recalibration_is_finite_and_keeps_the_ranking(y, is_slope_fitted, scale):
    log_odds, y = scale * np.array([-2, -1, 0, 1]), np.array(y)
    mean_target = np.where(y, 1 - 1 / (y.sum() + 2), 1 / (6 - y.sum())).mean()
    for has_slope in (True, False):
        slope, intercept = metrics.fit_recalibration(log_odds, y, np.ones(4), has_slope)
        assert special.expit(slope * log_odds + intercept).mean() == pytest.approx(mean_target, abs=1e-5)
        assert (slope > 0.05 if is_slope_fitted and scale <= 1 else slope == 0.05) if has_slope else slope == 1


def test_intervals_cover_the_true_auc_with_censoring_that_depends_on_the_score():
    rng = np.random.default_rng(0)
    trials = [intervals.run_censoring_trial(rng, earliest=36, latest=36) for _ in range(30)]
    assert sum(trial["AUC covered"] for trial in trials) >= 27 and sum(trial["Beats chance"] for trial in trials) <= 2


def test_calibration_slope_matches_scikit_learn(data):
    y, logits, _ = data
    expected = LogisticRegression(C=1e12, tol=1e-10).fit(logits[:, None], y).coef_[0, 0]
    assert metrics.compute_calibration(Sample(y, special.expit(logits))).slope.value == pytest.approx(
        expected, abs=1e-5
    )


def test_calibration_intervals_match_refitting_on_resampled_patients():
    rng = np.random.default_rng(0)
    logits = rng.normal(-1, 1.5, 500)
    y, risks = rng.random(500) < special.expit(0.3 + 0.7 * logits), special.expit(logits)
    refits = []
    for rows in rng.integers(500, size=(300, 500)):
        slope = LogisticRegression(C=1e12).fit(logits[rows, None], y[rows]).coef_[0, 0]
        shifts = np.linspace(-0.5, 1.5, 101)  # the intercept by grid search: the shift of greatest likelihood
        losses = np.logaddexp(0, np.where(y[rows], -1, 1) * (logits[rows] + shifts[:, None])).sum(1)
        ratio = y[rows].sum() / risks[rows].sum()
        refits.append([np.mean((y[rows] - risks[rows]) ** 2), ratio, shifts[losses.argmin()], slope])

    # Three copies of each patient's scan add no information.
    calibration = metrics.compute_calibration(Sample(y.repeat(3), risks.repeat(3), np.arange(500).repeat(3)))
    values, lows, highs = np.transpose(calibration)
    assert (highs - lows) / 2 == pytest.approx(1.96 * np.std(refits, 0), rel=0.12)
    assert values == pytest.approx(np.mean(refits, 0), abs=0.02)
    assert calibration.brier.value == pytest.approx(brier_score_loss(y, risks))


def test_calibration_curve_follows_a_nonlinear_miscalibration():
    def compute_true_risks(risks):
        return special.expit(special.logit(risks) + 0.15 * special.logit(risks) ** 2)

    rng = np.random.default_rng(0)
    risks = special.expit(rng.normal(-1, 1, 20_000))
    predicted, observed, low, high = metrics.compute_calibration_curve(
        Sample(rng.random(20_000) < compute_true_risks(risks), risks)
    )
    assert observed == pytest.approx(compute_true_risks(predicted), abs=0.025)
    assert np.mean((low < compute_true_risks(predicted)) & (compute_true_risks(predicted) < high)) > 0.8


def test_calibration_band_has_the_spread_of_curves_from_new_cohorts():
    rng, risks = np.random.default_rng(0), np.linspace(0.1, 0.7, 150)
    samples = [Sample(y.repeat(2), risks.repeat(2), np.arange(150).repeat(2)) for y in rng.random((150, 150)) < risks]
    _, rates, lows, highs = special.logit([metrics.compute_calibration_curve(sample) for sample in samples]).swapaxes(
        0, 1
    )
    assert np.mean(highs - lows, 0) / 2 == pytest.approx(1.96 * rates.std(0), rel=0.2)


def test_random_effects_mean_matches_metafor():
    """The expected values are from rma(yi, sei = sei, method = "REML", test = "knha") of metafor 4.8.0."""
    values, errors = np.array([1.73, 0.31, 0.52, 0.38, 0.45]), np.array([0.07, 0.15, 0.14, 0.2, 0.16])
    interval, p_value, _ = metrics.estimate_random_effects_mean(values, errors)
    assert [*interval, p_value] == pytest.approx([0.69106965, -0.05801776, 1.44015706, 0.0625449], abs=1e-5)


def test_equal_sites_have_at_least_the_interval_of_one_pooled_site():
    interval, _, _ = metrics.estimate_random_effects_mean(np.ones(4), np.full(4, 0.2))
    assert interval == pytest.approx([1, 1 - 0.196, 1 + 0.196], abs=1e-4)


@pytest.mark.parametrize("successes, scans", [(0, 5), (5, 5), (3, 10), (81, 263)])
@pytest.mark.parametrize("copies", [1, 4])
def test_proportion_has_a_wilson_interval_clustered_by_patient(successes, scans, copies):
    expected = [successes / scans, *stats.binomtest(successes, scans).proportion_ci(method="wilson")]
    patients = np.arange(scans).repeat(copies)
    sample = Sample(patients < successes, patients, patients)
    assert metrics.estimate_proportion(sample, sample.y, patients >= 0) == pytest.approx(expected)


@pytest.mark.parametrize("sensitivity", [0.1, 0.5, 0.7, 0.9, 1])
def test_threshold_is_the_first_on_the_roc_curve_to_reach_the_sensitivity(data, sensitivity):
    y, scores, _ = data
    _, sensitivities, thresholds = roc_curve(y, scores, drop_intermediate=False)
    assert metrics.find_threshold(sensitivity, scores[y]) == thresholds[sensitivities >= sensitivity][0]


def test_detectable_difference_has_80_percent_power():
    difference = metrics.Bootstrap(0, np.random.default_rng(0).normal(0, 0.03, 20_000), size=1000)
    detectable = metrics.compute_detectable_difference(difference)
    assert stats.norm.sf(1.96 * 0.03, loc=detectable, scale=0.03) == pytest.approx(0.8, abs=0.01)


def test_icc_matches_shrout_and_fleiss_and_the_weighted_kappa():
    published = np.array([[9, 2, 5, 8], [6, 1, 3, 2], [8, 4, 6, 8], [7, 1, 2, 6], [10, 5, 6, 9], [6, 2, 4, 7]])
    assert metrics.estimate_icc(published, np.arange(6), 10).value == pytest.approx(0.290, abs=5e-4)

    rng = np.random.default_rng(0)
    ratings = (rng.normal(size=(200, 1)) + 0.7 * rng.normal(size=(200, 2)) + [3, 3.4]).round().clip(1, 5)
    icc = metrics.estimate_icc(ratings, np.arange(200), 300)
    assert icc.value == pytest.approx(cohen_kappa_score(*ratings.T, weights="quadratic"), abs=0.002)
    resamples = rng.integers(200, size=(150, 200))
    kappas = [cohen_kappa_score(*ratings[rows].T, weights="quadratic") for rows in resamples]
    assert [icc.low, icc.high] == pytest.approx(np.percentile(kappas, [2.5, 97.5]), abs=0.03)


def test_small_cases():
    for order in map(list, itertools.permutations(range(3))):
        assert metrics.compute_auc(np.array([0, 1, 1])[order], np.array([0.5, 0.9, 0.5])[order]) == 0.75
    assert metrics.compute_auc([0] * 13 + [1] * 37, range(50)) == 1
    assert metrics.compute_auc([0, 0, 1, 1], [4, 3, 2, 1]) == 0
    assert metrics.compute_auc([0, 0, 1, 1], [20, 21, 22, 23]) == 1
    assert np.isnan(metrics.compute_calibration(Sample([0, 0, 1, 1], [20, 21, 22, 23]))).all()
    assert math.isnan(metrics.compute_calibration(Sample([0, 0, 1, 1], [0, 0.2, 0.7, 1])).slope.value)
    assert math.isnan(metrics.compute_auc([1, 1], [0.2, 0.3]))
    with pytest.raises(ValueError, match="finite"):
        metrics.compute_auc([0, 1], [0.1, math.nan])


def test_float32_equals_float64():
    y = np.repeat(np.float32([0, 1]), 50_000)
    scores = y + np.random.default_rng(0).normal(size=len(y)).astype(np.float32)
    single, double = Sample(y, scores), Sample(y.astype(float), scores.astype(float))
    assert single.auc == pytest.approx(roc_auc_score(y, scores.astype(float)), abs=1e-14)
    assert metrics.compute_delong_variance(single) == metrics.compute_delong_variance(double) > 0


def read_reference_data(real_data, name):
    rows = read_rows(real_data / f"stats/{name}.csv")
    columns = {key: np.array([float(row[key]) for row in rows]) for key in rows[0] if key != "outcome"}
    return columns, json.loads((real_data / f"stats/{name}_expected.json").read_text())


def test_against_proc_and_rms(real_data):
    columns, reference = read_reference_data(real_data, "asah")
    samples = {name: Sample(columns["label"], scores) for name, scores in columns.items()}
    bootstraps = {name: metrics.bootstrap_auc(samples[name]) for name in reference["scores"]}
    exact = {"abs": 1e-9, "rel": 0}
    for name, expected in reference["scores"].items():
        sample = samples[name]
        actual = sample.auc, metrics.compute_delong_variance(sample), *metrics.compute_delong_interval(sample)
        assert actual == pytest.approx([expected["auc"], expected["delong_var"], *expected["delong_ci95"]], **exact)
        limits = metrics.compute_auc_interval(sample, bootstraps[name])
        assert limits == pytest.approx(expected["bootstrap_ci95_approx"], abs=0.02)
    for expected in reference["pairs"]:
        a, b = expected["a"], expected["b"]
        actual = metrics.run_delong_test(samples[a], samples[b])
        assert actual == pytest.approx([expected["z"], expected["p_two_sided"]], **exact)
        difference = bootstraps[a].subtract_replicates(bootstraps[b])
        limits = metrics.compute_interval(difference)
        assert limits == pytest.approx(expected["paired_bootstrap_approx"]["diff_ci95"], abs=0.02)
        assert metrics.compute_t_test_p(difference) == pytest.approx(expected["p_two_sided"], abs=0.02)
    for name, expected in reference["calibration"].items():
        brier, _, intercept, slope = (interval.value for interval in metrics.compute_calibration(samples[name]))
        assert brier == pytest.approx(expected["brier"], **exact)
        assert [intercept, slope] == pytest.approx([expected["calibration_in_the_large"], expected["slope"]], abs=1e-5)
        for point in expected["net_benefit_by_formula"]:
            actual = metrics.compute_net_benefit(samples[name], np.array([point["threshold"]]), samples[name].y.mean())
            assert actual == pytest.approx([point["model"]], **exact)


def test_against_obuchowski(real_data):
    columns, reference = read_reference_data(real_data, "clustered_sim")
    y, expected = columns["label"], reference["obuchowski"]
    a, b = (Sample(y, columns[name], columns["patient_id"]) for name in ("model_a", "model_b"))
    actual = *metrics.compute_delong_interval(a), metrics.compute_delong_variance(b), *metrics.run_delong_test(a, b)
    expected_values = [*expected["ci95_a_unclipped"], expected["var_b"], expected["z"], expected["p_two_sided"]]
    assert actual == pytest.approx(expected_values, abs=1e-9, rel=0)
    z, _ = metrics.run_delong_test(Sample(y, a.scores), Sample(y, b.scores))
    assert z == pytest.approx(reference["pROC_delong_ignoring_clusters"]["z"], abs=1e-9)
