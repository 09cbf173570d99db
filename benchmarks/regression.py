"""Frozen models against scikit-learn's LogisticRegressionCV, on the same features and the same outer folds.

python -m benchmarks.regression --data manifest.csv --cache runs/image-cache runs/single runs/mip

The arguments are nested sweeps with --mode cl and one encoder. Results are means over outer folds and labels.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import GroupKFold
from sklearn.preprocessing import StandardScaler

import models
from cohort import manifest
from cohort.splits import FOLDS
from imaging.cache import ImageReader, get_cache_side
from inference.features import FeatureCache
from pretrained.sources import compute_encoder_digest
from utils.tables import read_table


def fit_reference(h: np.ndarray, y: np.ndarray, patients: np.ndarray, h_test: np.ndarray) -> np.ndarray:
    scaler, folds = StandardScaler().fit(h), list(GroupKFold().split(h, y, patients))
    regression = LogisticRegressionCV(Cs=np.geomspace(1e-5, 1e-1, 9), cv=folds, scoring="neg_log_loss")
    return regression.fit(scaler.transform(h), y).predict_proba(scaler.transform(h_test))[:, 1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sweeps", type=Path, nargs="+")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--cache", type=Path, required=True, help="the sweeps' image cache")
    args = parser.parse_args()
    model = models.load(args.sweeps[0] / "outer-0/best")
    scans = manifest.read_task(args.data, str(model.task), model.labels, [], manifest.SplitOptions())
    scans = scans.select_rows(np.flatnonzero(scans.in_task))
    images = ImageReader(args.cache, get_cache_side(model.encoder), 0, False).fill_cache(scans.paths.tolist())
    feature_cache = FeatureCache(model.encoder, compute_encoder_digest(model.encoder), images)
    h = feature_cache.read_features(np.arange(len(images)))

    results: dict[str, list[tuple[float, float]]] = {}
    for fold in range(FOLDS):
        tables = {str(sweep): read_table(sweep / f"outer-{fold}/best/test.csv", ["scan_id"]) for sweep in args.sweeps}
        is_test = np.isin(scans.scan_ids, tables[str(args.sweeps[0])]["scan_id"])
        is_train = ~np.isin(scans.patient_ids, scans.patient_ids[is_test])
        for label, y in zip(scans.labels, scans.y.T, strict=True):
            risks = {name: table.read_numbers(f"{label}_score") for name, table in tables.items()}
            risks["scikit-learn"] = fit_reference(h[is_train], y[is_train], scans.patient_ids[is_train], h[is_test])
            for name, p in risks.items():
                results.setdefault(name, []).append((roc_auc_score(y[is_test], p), log_loss(y[is_test], p)))
    for name, values in results.items():
        print("{}: AUC {:.3f}, log loss {:.4f}".format(name, *np.mean(values, 0)))


if __name__ == "__main__":
    main()
