"""Where a classifier starts: the solved regression, clinical columns, label order, --init, and recalibration."""

import shutil

import numpy as np
import pytest
import torch
from helpers import (
    FINETUNING_SCRIPTS,
    RESNET_RUN_FLAGS,
    build_linear_probe_argv,
    compute_max_score_difference,
    get_error_message,
    get_prediction_error,
    read_log,
    read_rows,
    read_state_dict,
    read_summary,
    run_prediction,
    run_script,
    write_rows,
)
from PIL import Image
from scipy.special import logit
from scipy.stats import rankdata
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, roc_auc_score

import models

OUTCOME_COLUMNS = ["any_96h", "oxygen_24h", "icu", "Days to death", "length_of_stay", "fold"]
pytestmark = pytest.mark.usefixtures("tiny_resnet")

CLINICAL_FLAGS = ["--clinical", "temperature", "smoking"]


@pytest.mark.parametrize("column", OUTCOME_COLUMNS)
def test_outcomes_are_rejected_as_clinical_inputs(column, manifest, tmp_path):
    table = write_rows(tmp_path / "m.csv", [row | {column: row.get(column, 1)} for row in read_rows(manifest)])
    message = get_error_message(*build_linear_probe_argv(table, tmp_path / "run"), "--clinical", column)
    assert "cannot be an input" in message


def test_finding_is_an_input_unless_it_is_a_label_and_an_outcome_like_name_can_be_renamed(manifest, tmp_path):
    rows = [row | {"emphysema": i % 2, "prior_icu_stay": 0} for i, row in enumerate(read_rows(manifest))]
    argv = build_linear_probe_argv(write_rows(tmp_path / "m.csv", rows), tmp_path / "run")
    assert "rename" in get_error_message(*argv, "--clinical", "prior_icu_stay")
    assert "is a label" in get_error_message(*argv, "--clinical", "emphysema", "--labels", "emphysema")
    run_script(*argv, "--clinical", "emphysema")
    assert models.load(tmp_path / "run").clinical_columns[0]["name"] == "emphysema"


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """An image's brightness gradient, a temperature and a category each contribute to the outcome."""
    directory, rng, rows = tmp_path_factory.mktemp("clinical"), np.random.default_rng(0), []
    distance = np.abs(np.linspace(-1, 1, 32))
    for i in range(700):
        slope, fever, smoking = rng.normal(), rng.normal(), rng.choice(["Never", "former", "current"])
        pixels = 128 + 30 * slope * (distance - distance[:, None]) + rng.normal(0, 15, (32, 32))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(directory / f"{i}.png")
        sick = int(rng.logistic() < 1.6 * slope + 1.3 * fever + 2 * (smoking == "former") - 1)
        row = dict(path=directory / f"{i}.png", patient_id=i, hours=0, split=["train", "train", "val", "test"][i % 4])
        row |= dict(temperature=round(37.5 + fever / 2, 1) if i % 20 else "", smoking=smoking)
        rows.append(row | dict(sick=sick, was_moved=sick))
    return write_rows(directory / "m.csv", rows)


def train_classifier(script, cohort, name, *flags):
    """Runs beside `cohort` share its cached features."""
    run = cohort.parent / f"{script}-{name}"
    common_flags = [*RESNET_RUN_FLAGS, *"--mode cl --labels sick".split()]
    run_script(script, "--data", cohort, *common_flags, *flags, "--out", run)
    return run


def compute_test_auc(run):
    rows = read_rows(run / "test.csv")
    return roc_auc_score([int(row["sick"]) for row in rows], [float(row["sick_score"]) for row in rows])


@pytest.mark.parametrize("script", FINETUNING_SCRIPTS)
def test_clinical_columns_match_logistic_regression_and_the_image_adds_to_them(script, cohort):
    rows = read_rows(cohort)
    x = np.array([[float(r["temperature"] or 37.5), r["smoking"] == "former", r["smoking"] == "Never"] for r in rows])
    y, split = np.array([int(row["sick"]) for row in rows]), np.array([row["split"] for row in rows])
    regression = LogisticRegression().fit(x[split == "train"], y[split == "train"])
    expected_auc = roc_auc_score(y[split == "test"], regression.decision_function(x[split == "test"]))

    without_image = ["--initialization", "zero", "--keep-epoch", 0]
    clinical_auc = compute_test_auc(train_classifier(script, cohort, "clinical", *CLINICAL_FLAGS, *without_image))
    image_auc = compute_test_auc(train_classifier(script, cohort, "image"))
    combined_auc = compute_test_auc(train_classifier(script, cohort, "both", *CLINICAL_FLAGS))
    assert clinical_auc == pytest.approx(expected_auc, abs=0.02)
    assert combined_auc > max(clinical_auc, image_auc) + 0.02


@pytest.mark.parametrize("script", FINETUNING_SCRIPTS)
def test_prediction_encodes_columns_like_training_or_rejects_them(script, cohort, tmp_path):
    run, rows = train_classifier(script, cohort, "both", *CLINICAL_FLAGS), read_rows(cohort)
    values = [float(row["temperature"]) for row in rows if row["split"] == "train" and row["temperature"]]
    assert read_state_dict(run / "model.pt")["head.clinical_mean"][0].item() == pytest.approx(np.mean(values))
    test_rows = [row for row in rows if row["split"] == "test"][:30]
    table, out = tmp_path / "scans.csv", tmp_path / "risks.csv"

    run_prediction(run, write_rows(table, [row | {"smoking": row["smoking"].upper()} for row in test_rows]), out)
    assert compute_max_score_difference(out, run / "test.csv") < 1e-4
    run_prediction(run, write_rows(table, [test_rows[0] | {"temperature": "", "smoking": "pipe"}]), out)
    assert len(read_rows(out)) == 1
    for invalid_rows, expected in [
        ([row | {"temperature": 99.1} for row in test_rows], "'temperature' in the range 36."),
        ([row | {"temperature": ""} for row in test_rows], "'temperature' in the range 36."),
        ([test_rows[0] | {"temperature": 99.1}], "median is 99.1"),
        ([row | {"smoking": "?"} for row in test_rows], "current, former, never"),
        ([{"path": test_rows[0]["path"], "patient_id": 1, "hours": 0}], "no column 'temperature'"),
    ]:
        assert expected in get_prediction_error(run, write_rows(table, invalid_rows), out)


def test_auc_of_a_column_that_leaks_the_outcome_is_printed(cohort, capsys):
    train_classifier("finetune_single", cohort, "leak", "--clinical", "was_moved")
    assert "1.000  was_moved, for sick" in capsys.readouterr().out


def test_text_in_a_numeric_column_is_rejected_by_line(cohort, tmp_path):
    first, *rest = read_rows(cohort)
    table = write_rows(tmp_path / "m.csv", [first | {"temperature": "hypothermic"}, *rest])
    flags = ["--labels", "sick", "--clinical", "temperature"]
    assert "line 2" in get_error_message(*build_linear_probe_argv(table, tmp_path / "run"), *flags)


def test_rare_informative_missing_value_raises_the_risk(cohort):
    rows = read_rows(cohort)
    patients = [row["patient_id"] for row in rows if row["sick"] == "1"][:24]
    rows = [row | {"weight": "" if row["patient_id"] in patients else 70} for row in rows]
    table = write_rows(cohort.with_name("weights.csv"), rows)
    run = train_classifier(
        "finetune_single", table, "missing", "--clinical", "weight", "--initialization", "zero", "--keep-epoch", 0
    )
    assert min(float(row["sick_score"]) for row in read_rows(run / "test.csv") if row["patient_id"] in patients) > 0.9


def read_column(file, name):
    return np.array([float(row[name]) for row in read_rows(file)])


def relabel_cohort(cohort, name, **compute_labels):
    """A copy of the manifest, with columns computed from each row and its index."""
    rows = [row | {key: f(row, i) for key, f in compute_labels.items()} for i, row in enumerate(read_rows(cohort))]
    return write_rows(cohort.with_name(f"{name}.csv"), rows)


def use_held_out_patients(row, _):
    """Return a split in which only the former validation patients are for training."""
    return {"train": "val", "val": "train", "test": "test"}[row["split"]]


def test_frozen_default_equals_scikit_learns_regression_on_standardised_features(cohort, capsys):
    run = train_classifier("finetune_single", cohort, "solved")
    penalty = float(capsys.readouterr().out.partition("L2 penalty ")[2].split()[0])
    run_script("predict", "--model", run, "--data", cohort, "--embeddings", run / "h.npz", "--precision", "fp32")
    h, y = np.load(run / "h.npz")["features"].astype(float), read_column(cohort, "sick")
    split = np.array([row["split"] for row in read_rows(cohort)])
    h = h[:, (h[split == "train"] != 0).sum(0) >= 10]
    h = (h - h[split == "train"].mean(0)) / h[split == "train"].std(0)
    expected = LogisticRegression(C=1 / penalty, tol=1e-8, max_iter=1000).fit(h[split == "train"], y[split == "train"])
    actual = read_column(run / "test.csv", "sick_score")
    np.testing.assert_allclose(actual, expected.predict_proba(h[split == "test"])[:, 1], atol=3e-3)
    assert actual.std() > 0.1 and read_summary(run)["kept_epoch"] == 0


@pytest.mark.parametrize("script, flags", [("train_mip", []), ("finetune_single", ["--lr", 0.1])])
def test_training_from_the_solution_never_raises_the_validation_loss(script, flags, cohort):
    solved_loss = read_summary(train_classifier("finetune_single", cohort, "image"))["val_loss"]
    run = train_classifier(script, cohort, "continued", *flags)
    assert read_log(run)[0]["epoch"] == 1 and read_summary(run)["val_loss"] <= solved_loss + 1e-6


@pytest.mark.parametrize("script", FINETUNING_SCRIPTS)
def test_solution_from_a_run_on_the_same_patients_does_not_depend_on_row_order(script, cohort):
    init_flags = ["--init", train_classifier("finetune_single", cohort, "image"), "--keep-epoch", 0]
    by_split = write_rows(cohort.with_name("by_split.csv"), sorted(read_rows(cohort), key=lambda row: row["split"]))
    actual, expected = (train_classifier(script, table, table.stem, *init_flags) for table in (cohort, by_split))
    assert compute_max_score_difference(actual / "test.csv", expected / "test.csv") < 2e-3


def test_hazard_head_is_solved_with_missing_labels(cohort):
    windows = dict(
        icu_24h=lambda row, i: int(row["sick"] == "1" and i % 3 == 0),
        icu_96h=lambda row, i: "" if i % 7 == 1 else row["sick"],
    )
    table = relabel_cohort(cohort, "windows", **windows)
    run = train_classifier("finetune_single", table, "hazard", "--head", "hazard", "--labels", *windows)
    short, long = (read_column(run / "test.csv", f"{label}_score") for label in windows)
    y = read_column(cohort, "sick")[3::4]
    assert (short < long).all() and roc_auc_score(y, long) > 0.7 and long.mean() == pytest.approx(y.mean(), abs=0.08)


@pytest.mark.parametrize("head", ["linear", "hazard"])
@pytest.mark.parametrize("labels", [("any_ever", "home_ever"), ("event_free_96h", "event_free_24h")])
def test_risks_are_sorted_only_where_the_training_labels_are(labels, head, cohort):
    first, second = labels
    is_other = (
        (lambda row, i: 1 - int(row["sick"]))
        if first == "any_ever"
        else (lambda row, i: int(row["sick"] == "1" or i % 5 > 0))
    )
    table = relabel_cohort(cohort, first, **{first: lambda row, i: row["sick"], second: is_other})
    run = train_classifier("finetune_single", table, f"{first}-{head}", "--labels", *labels, "--head", head)
    for label in labels:
        risks, y = (read_column(run / "test.csv", name) for name in (f"{label}_score", label))
        assert risks.mean() == pytest.approx(y.mean(), abs=0.08)
    assert roc_auc_score(read_column(run / "test.csv", first), read_column(run / "test.csv", f"{first}_score")) > 0.7


@pytest.mark.parametrize("script", FINETUNING_SCRIPTS)
def test_init_gives_its_image_size_and_classifier(script, cohort, tmp_path):
    source = train_classifier(script, cohort, "image")
    table = write_rows(tmp_path / "m.csv", read_rows(cohort)[:16])
    flags = "--labels sick --lr 0 --epochs 1 --keep-epoch last --precision fp32".split()
    run_script(script, "--data", table, "--init", source, *flags, "--out", tmp_path / "run")
    expected, actual = models.load(source), models.load(tmp_path / "run")
    assert actual.image_size == 32
    for name, value in expected.state_dict().items():
        assert name.startswith("encoder.") or torch.equal(value, actual.state_dict()[name])


@pytest.mark.parametrize("script", FINETUNING_SCRIPTS)
def test_init_gives_its_clinical_weights_only_for_the_same_columns(script, cohort, tmp_path):
    source = train_classifier(script, cohort, "both", *CLINICAL_FLAGS)
    table = write_rows(tmp_path / "m.csv", read_rows(cohort)[:40])
    argv = [script, "--data", table, "--init", source, *"--labels sick --keep-epoch 0 --precision fp32".split()]
    run_script(*argv, *CLINICAL_FLAGS, "--out", tmp_path / "same")
    run_script(*argv, "--out", tmp_path / "other")
    expected, same, other = map(models.load, [source, tmp_path / "same", tmp_path / "other"])
    torch.testing.assert_close(same.head.state_dict(), expected.head.state_dict(), atol=0, rtol=0)
    assert torch.equal(other.get_image_weight(), expected.get_image_weight())
    assert "other clinical columns" in read_summary(tmp_path / "other")["stored_classifier_note"]


@pytest.mark.parametrize("script", FINETUNING_SCRIPTS)
def test_small_second_cohort_is_shrunk_toward_the_stored_classifier(script, cohort):
    source = train_classifier(script, cohort, "image")
    table = relabel_cohort(
        cohort, "second", split=lambda row, i: "test" if i % 4 == 3 else "train" if i % 80 in (2, 6) else ""
    )
    table = write_rows(table, [row for row in read_rows(table) if row["split"]])  # 18 patients of the former val split
    adapted = train_classifier(script, table, "adapted", "--init", source, "--fold", "none")
    alone = train_classifier(script, table, "alone", "--fold", "none")
    assert compute_test_auc(adapted) > compute_test_auc(source) - 0.02
    y = read_column(adapted / "test.csv", "sick")
    adapted_loss, alone_loss = (log_loss(y, read_column(run / "test.csv", "sick_score")) for run in (adapted, alone))
    assert adapted_loss < alone_loss


@pytest.mark.parametrize("script", FINETUNING_SCRIPTS)
def test_calibration_restores_the_event_rate_and_keeps_the_ranking(script, cohort):
    source = train_classifier(script, cohort, "both", *CLINICAL_FLAGS)
    table = relabel_cohort(
        cohort, "rare", sick=lambda row, i: int(row["sick"] == "1" and i % 3 == 0), split=use_held_out_patients
    )
    run = cohort.with_name(f"{script}-calibrated")
    run_script(script, "--data", table, "--init", source, "--mode", "calibrate", "--precision", "fp32", "--out", run)
    before, after = (read_column(directory / "test.csv", "sick_score") for directory in (source, run))
    y = read_column(run / "test.csv", "sick")
    assert y.sum() / before.sum() < 0.45 and y.sum() / after.sum() == pytest.approx(1, abs=0.25)
    np.testing.assert_array_equal(rankdata(before), rankdata(after))

    train_rows = write_rows(run / "train.csv", [row for row in read_rows(table) if row["split"] == "train"])
    log_odds = logit(read_column(run_prediction(source, train_rows, run / "risks.csv"), "sick_score"))
    expected = LogisticRegression(C=1e9).fit(log_odds[:, None], read_column(train_rows, "sick"))
    np.testing.assert_allclose(after, expected.predict_proba(logit(before)[:, None])[:, 1], atol=0.03)


def test_calibration_with_few_events_fits_only_an_intercept(cohort, tmp_path):
    argv = ["finetune_single", "--init", train_classifier("finetune_single", cohort, "image"), "--mode", "calibrate"]
    rows = [row | {"split": "train"} for row in read_rows(cohort)[2:80:4]]
    argv += ["--data", write_rows(tmp_path / "m.csv", rows), "--out", tmp_path / "run"]
    assert "omit --lr" in get_error_message(*argv, "--lr", 0.1)
    assert "use finetune_single.py" in get_error_message("train_mip", *argv[1:])
    run_script(*argv)
    head = models.load(tmp_path / "run").head
    assert head.calibration_slope.item() == 1 and head.calibration_intercept.item() != 0


def test_calibration_has_a_finite_loss_for_extreme_logits_and_keeps_a_label_without_a_column(cohort, tmp_path):
    source = train_classifier("finetune_single", cohort, "two-labels", "--labels", "sick", "was_moved")
    model = models.load(shutil.copytree(source, tmp_path / "source"))
    model.head.linear.weight.data *= 300
    models.save(model, tmp_path / "source")
    rows = [row | {"split": "val" if i % 8 == 2 else "train"} for i, row in enumerate(read_rows(cohort)) if i % 4 > 1]
    rows = [{name: value for name, value in row.items() if name != "was_moved"} for row in rows if row["split"]]
    rows = [row for row in rows if row["split"] == "val"] + [row for row in rows if row["split"] == "train"][:20]
    flags = ["--init", tmp_path / "source", "--mode", "calibrate", "--cache", cohort.with_name("image-cache")]
    flags.append("--disjoint-patients")
    run_script("finetune_single", "--data", write_rows(tmp_path / "m.csv", rows), *flags, "--out", tmp_path / "run")
    head = models.load(tmp_path / "run").head
    assert 0 < read_summary(tmp_path / "run")["val_loss"] < 37
    assert (head.calibration_intercept != 0).tolist() == [True, False]


STORED_FLAGS = "--lr 0 --epochs 1 --keep-epoch last --precision fp32 --workers 0".split()


@pytest.mark.parametrize("script", FINETUNING_SCRIPTS)
def test_shared_labels_keep_their_stored_classifier_beside_a_new_label(script, cohort, tmp_path):
    source, table = (
        train_classifier("finetune_single", cohort, "image"),
        write_rows(tmp_path / "m.csv", read_rows(cohort)[:16]),
    )
    flags = ["--init", source, "--labels", "was_moved", "sick", *STORED_FLAGS]
    run_script(script, "--data", table, *flags, "--out", tmp_path / "run")
    expected, actual = models.load(source), models.load(tmp_path / "run")
    assert torch.equal(actual.get_image_weight()[1], expected.get_image_weight()[0])
    assert actual.head.linear.bias[1] == expected.head.linear.bias[0] and not actual.get_image_weight()[0].any()
    summary = read_summary(tmp_path / "run")
    assert (summary["initialization"], summary["stored_labels"], summary["regression_solved"]) == (
        "stored",
        ["sick"],
        False,
    )


def test_head_is_inherited_and_another_head_is_reported(cohort, tmp_path):
    table = relabel_cohort(cohort, "ever", icu_ever=lambda row, i: row["sick"])
    source = train_classifier("finetune_single", table, "ever", "--head", "hazard", "--labels", "icu_ever")
    flags = ["--init", source, "--labels", "icu_ever"]
    inherited = train_classifier("finetune_single", table, "inherited", *flags)
    assert models.load(inherited).options["head"] == "hazard" and read_summary(inherited)["stored_labels"] == [
        "icu_ever"
    ]
    summary = read_summary(train_classifier("finetune_single", table, "linear", *flags, "--head", "linear"))
    assert summary["stored_labels"] == [] and "hazard head" in summary["stored_classifier_note"]


def test_summary_and_last_line_say_whether_a_multi_image_model_uses_earlier_scans(cohort, capsys):
    for epoch in (0, 1):
        summary = read_summary(train_classifier("train_mip", cohort, f"epoch-{epoch}", "--keep-epoch", epoch))
        assert (summary["uses_history"], summary["trained_epochs"]) == (bool(epoch), epoch)
        last_line = capsys.readouterr().out.splitlines()[-1]
        assert f"kept epoch {epoch}" in last_line and ("the transformer is unused" in last_line) == (epoch == 0)


@pytest.mark.parametrize("value", [0, 1])
def test_label_with_one_class_in_training_is_omitted(value, cohort, capsys):
    table = relabel_cohort(cohort, f"constant-{value}", constant=lambda row, i: value if i % 3 else "")
    run = train_classifier("finetune_single", table, table.stem, "--labels", "sick", "constant")
    assert models.load(run).labels == ["sick"] and "both classes: constant" in capsys.readouterr().out
    both = train_classifier("finetune_single", cohort, "two-labels", "--labels", "sick", "was_moved")
    ensemble = run_prediction([both, run], write_rows(run / "m.csv", read_rows(cohort)[:4]), run / "risks.csv")
    assert [name for name in read_rows(ensemble)[0] if name.endswith("_score")] == ["sick_score"]


@pytest.mark.parametrize("head", ["linear", "hazard"])
@pytest.mark.parametrize("is_covered", [True, False])
def test_any_is_at_most_the_sum_of_the_events_that_cover_it(is_covered, head, cohort):
    """`any` is known mostly where it is positive, so that its own fit is far too high."""
    labels = dict(
        icu_ever=lambda row, i: int(row["sick"] == "1" and i % 3 == 0),
        mortality_ever=lambda row, i: int(row["sick"] == "1" and i % 3 == 1),
        any_ever=lambda row, i: 1 if row["sick"] == "1" and (i % 3 < 2 or not is_covered) else "" if i % 25 else 0,
    )
    table = relabel_cohort(cohort, f"covered-{is_covered}", **labels)
    run = train_classifier("finetune_single", table, f"{table.stem}-{head}", "--labels", *labels, "--head", head)
    icu, mortality, any_event = (read_column(run / "test.csv", f"{label}_score") for label in labels)
    assert (any_event <= icu + mortality + 1e-6).all() == is_covered and (any_event >= icu).all()


def test_fine_tuning_starts_from_the_base_rates_and_solves_no_regression(cohort, capsys):
    flags = [*RESNET_RUN_FLAGS, *"--labels sick --lr 0".split(), "--out", run := cohort.with_name("base-rates")]
    run_script("finetune_single", "--data", cohort, *flags)
    assert "Solved" not in capsys.readouterr().out and read_summary(run)["kept_epoch"] == 1
    train_rate = np.mean([int(row["sick"]) for row in read_rows(cohort) if row["split"] == "train"])
    np.testing.assert_allclose(read_column(run / "test.csv", "sick_score"), train_rate, atol=1e-5)
