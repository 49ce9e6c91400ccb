"""The benchmarks' inputs, as numpy arrays or scipy matrices. docs/benchmarks.md credits them."""

import gzip
from pathlib import Path

import numpy as np
from sklearn.datasets import load_svmlight_file
from sklearn.feature_extraction.text import TfidfVectorizer

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
WORDNET = Path("/usr/share/wordnet")  # Debian's wordnet-base


def libsvm(folder, name):
    """A LIBSVM file as a CSR matrix and labels in {0, 1}."""
    X, y = load_svmlight_file(str(Path(folder) / name))
    X.indices, X.indptr = X.indices.astype(np.int32), X.indptr.astype(np.int32)  # as peers need
    return X, (y > 0).astype(float)


def fashion_mnist(part="train"):
    """Pixels in [0, 1] and the ten classes; `part` is "train" or "t10k"."""

    def read(name, header):
        with gzip.open(FASHION_MNIST / f"{part}-{name}-ubyte.gz") as file:
            return np.frombuffer(file.read(), np.uint8, offset=header)

    return read("images-idx3", 16).reshape(-1, 784) / 255, read("labels-idx1", 8).astype(int)


def fashion_mnist_binary():
    """T-shirts, pullovers, coats and shirts against the rest."""
    X, y = fashion_mnist()
    return X, np.isin(y, (0, 2, 4, 6)).astype(float)


def tall(loss="logistic", n=1_000_000, d=100, seed=0):
    """Gaussian rows whose covariance has singular values from 1 to 0.01, in a random basis."""
    rng = np.random.default_rng(seed)
    basis = np.linalg.qr(rng.standard_normal((d, d)))[0]
    X = rng.standard_normal((n, d)) @ (np.geomspace(1, 0.01, d)[:, None] * basis)
    z = X @ rng.standard_normal(d)
    if loss == "logistic":
        return X, (z + rng.logistic(size=n) > 0).astype(float)
    if loss == "poisson":
        return X, rng.poisson(np.exp(z / z.std())).astype(float)
    return X, z + rng.standard_normal(n)


def housing(folder):
    """The eight numeric columns, unscaled, of the rows that have no missing value."""
    table = np.genfromtxt(
        Path(folder) / "housing.csv", delimiter=",", skip_header=1, usecols=range(9)
    )
    table = table[~np.isnan(table).any(axis=1)]
    return np.ascontiguousarray(table[:, :8]), table[:, 8].copy()


def definitions():
    """WordNet's definitions, and whether each is a noun's."""
    texts, labels = [], []
    for part in ("noun", "verb", "adj", "adv"):
        lines = (WORDNET / f"data.{part}").read_text(encoding="latin-1").splitlines()
        found = [line.split("|", 1)[1] for line in lines if not line.startswith(" ")]
        texts += found
        labels += [part == "noun"] * len(found)
    return texts, labels


def glosses(pairs=False, rows=None):
    """The definitions as tf-idf rows, with word pairs if asked; nouns against the rest."""
    texts, labels = map(np.array, definitions(), (object, float))
    chosen = np.random.default_rng(0).permutation(len(texts))[:rows] if rows else slice(None)
    return TfidfVectorizer(ngram_range=(1, 1 + pairs)).fit_transform(texts[chosen]), labels[chosen]
