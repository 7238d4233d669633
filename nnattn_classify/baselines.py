"""Linear baselines: logistic regression on an image's mean colour, and on a report's TF-IDF."""

from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from nnattn_classify.data.partitioning import CollectionMetadata
from nnattn_classify.data.text import tokenize_text
from nnattn_classify.plans import Plan

FEATURE_SCALE = 10**0.5  # weakens the L2 penalty tenfold; scikit-learn's parameter for that differs between releases


def predict_baselines(
    metadata: CollectionMetadata, plan: Plan, train_indices: list[int], val_indices: list[int]
) -> dict[str, np.ndarray]:
    """Return the probabilities (`val_indices`, classes) of each baseline that has the same input as the network."""
    targets, probabilities = metadata.targets[train_indices], {}
    if plan.uses_images:
        colours = np.array([item.mean for item in metadata.image_metadata])
        colours = StandardScaler().fit(colours[train_indices]).transform(colours)
        probabilities["mean colour"] = _fit_and_predict(colours[train_indices], targets, colours[val_indices])
    if plan.requires_reports:
        reports = np.array([case.report for case in metadata.dataset.cases], object)
        vectorizer = TfidfVectorizer(tokenizer=tokenize_text, token_pattern=None, ngram_range=(1, 2), sublinear_tf=True)
        probabilities["TF-IDF"] = _fit_and_predict(
            vectorizer.fit_transform(reports[train_indices]), targets, vectorizer.transform(reports[val_indices])
        )
    return probabilities


def _fit_and_predict(train_features: Any, targets: np.ndarray, val_features: Any) -> np.ndarray:
    model = LogisticRegression(class_weight="balanced", max_iter=1000)
    train_features, val_features = FEATURE_SCALE * train_features, FEATURE_SCALE * val_features
    constant = np.zeros(val_features.shape[0])
    columns = [
        model.fit(train_features, column).predict_proba(val_features)[:, 1] if column.std() else constant
        for column in targets.T
    ]
    return np.stack(columns, 1)
