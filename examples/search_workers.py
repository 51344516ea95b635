"""A search service whose worker processes share one 8-bit checkpoint.

attn8 convert sentence-transformers/all-MiniLM-L6-v2 minilm-8bit
python examples/search_workers.py minilm-8bit
"""

import multiprocessing
import sys

import torch
from sentence_transformers import SentenceTransformer

import attn8.integrations.transformers  # noqa: F401  Lets transformers read the checkpoint.

DOCUMENTS = ["Steep green tea for two minutes.", "Tyres lose pressure in the cold."]
QUERIES = ["how long to brew tea", "why is my wheel flat in winter"]

encoder = None


def start(folder):
    global encoder
    torch.set_num_threads(1)  # One core for each worker.
    encoder = SentenceTransformer(folder)


def embed(text):
    return encoder.encode(text, normalize_embeddings=True)


def main(folder):
    with multiprocessing.Pool(2, start, [folder]) as workers:
        index = workers.map(embed, DOCUMENTS)
        for query, vector in zip(QUERIES, workers.map(embed, QUERIES), strict=True):
            scores = [float(vector @ each) for each in index]
            print(f"{query}: {DOCUMENTS[scores.index(max(scores))]}")


if __name__ == "__main__":
    main(sys.argv[1])
