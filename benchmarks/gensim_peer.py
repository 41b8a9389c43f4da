"""gensim's LDA. It builds on Python 3.13 at the latest, so it runs as a program of its own."""

import json
import sys
import time

import numpy as np
from gensim.models import LdaModel

if __name__ == "__main__":
    counts, (size, sweeps) = np.load(sys.argv[1])["counts"], map(int, sys.argv[2:])
    documents = [[(int(word), float(row[word])) for word in row.nonzero()[0]] for row in counts]
    words, start = {n: str(n) for n in range(counts.shape[1])}, time.perf_counter()
    options = {"chunksize": size, "iterations": sweeps, "eval_every": None, "random_state": 0}
    topics = LdaModel(documents, 50, words, passes=5, **options).state.get_lambda()
    print(json.dumps({"seconds": time.perf_counter() - start, "topics": topics.tolist()}))
