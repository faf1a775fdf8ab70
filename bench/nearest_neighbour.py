"""The demo's search in one NumPy process, to compare with. NumPy should use the BLAS that Coterie was built with.

On Debian: apt install python3-numpy, then /usr/bin/python3 bench/nearest_neighbour.py [DIRECTORY].
Like the demo, it times everything from the bytes in memory to the predicted labels.
The data is Fashion-MNIST, by Zalando Research.
"""

import gzip
import sys
import time
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

BATCH = 1000


def load_idx(path: Path) -> NDArray[np.uint8]:
    raw = gzip.decompress(path.read_bytes())
    rank = raw[3]
    shape = np.frombuffer(raw, ">u4", count=rank, offset=4)
    return np.frombuffer(raw, np.uint8, offset=4 + 4 * rank).reshape(shape[0], -1)


def predict(train: NDArray[np.uint8], labels: NDArray[np.uint8], test: NDArray[np.uint8]) -> NDArray[np.uint8]:
    rows = train.astype(np.float32)
    squared_norms = np.einsum("ij,ij->i", rows, rows)
    rows *= 2
    buffer = np.empty((BATCH, len(rows)), np.float32)
    nearest = []
    for begin in range(0, len(test), BATCH):
        queries = test[begin : begin + BATCH].astype(np.float32)
        scores = np.matmul(queries, rows.T, out=buffer[: len(queries)])
        scores -= squared_norms
        nearest.append(scores.argmax(axis=1))
    return labels.take(np.concatenate(nearest), axis=0)


def main() -> None:
    directory = Path(sys.argv[1] if len(sys.argv) > 1 else "/usr/share/datasets/fashion-mnist")
    names = ["train-images-idx3", "train-labels-idx1", "t10k-images-idx3", "t10k-labels-idx1"]
    train, labels, test, truth = (load_idx(directory / f"{name}-ubyte.gz") for name in names)
    start = time.perf_counter()
    predictions = predict(train, labels, test)
    print(f"the search took {time.perf_counter() - start:.2f} s")
    print(f"{np.count_nonzero(predictions == truth)} of {len(truth)} right")


if __name__ == "__main__":
    main()
