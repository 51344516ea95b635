"""TabICL or TabPFN on 20,000 rows, on a CPU.

Usage: tables.py tabicl|tabpfn [CHECKPOINT]    (after pip install tabicl, or tabpfn)
"""

import sys

from sklearn.datasets import make_classification
from sklearn.model_selection import train_test_split

import attn8


def classifier(library, checkpoint=None):
    options = {"n_estimators": 1} | ({"model_path": checkpoint} if checkpoint else {})
    if library == "tabicl":
        from tabicl import TabICLClassifier

        return TabICLClassifier(**options)
    if library == "tabpfn":
        from tabpfn import TabPFNClassifier

        return TabPFNClassifier(ignore_pretraining_limits=True, **options)  # Its limit on a CPU.
    sys.exit(__doc__)


def main(estimator, rows=20_000):
    features, labels = make_classification(rows + 1000, n_features=10, random_state=0)
    train, test, known, truth = train_test_split(features, labels, train_size=rows, random_state=0)
    attn8.apply(estimator).fit(train, known)
    print(f"accuracy {estimator.score(test, truth):.1%}\n{attn8.stats(estimator)}")


if __name__ == "__main__":
    main(classifier(*sys.argv[1:3] or [None]))
