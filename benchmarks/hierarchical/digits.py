"""The USPS digits under the hierarchical penalty, under the three-way group penalty, and by default.

python -m benchmarks hierarchical.digits DATA_FOLDER
"""

import sys
from pathlib import Path

import numpy as np

import jaxhllm as hllm
from benchmarks.harness import read

ISING = {"loss": "pseudo", "parameterization": "weighted_ising", "tolerance": 1e-3}
FITS = {
    "three-way group": {"lam": 0.008, "max_order": 3, "penalty": "group", **ISING},
    "hierarchical": {"lam": 0.008, **ISING},
    "hierarchical, as many terms": {"lam": 0.0073, **ISING},
    "default": {},
}

if __name__ == "__main__":
    table = (read(Path(sys.argv[1]), "usps.train").drop(columns="digit") // 64).astype("category")
    trains = np.random.default_rng(0).permutation(len(table)) < 2000
    for name, options in FITS.items():
        model = hllm.fit(table[trains], **options)
        pairs, triples = np.bincount([len(term) for term in model.terms], minlength=4)[2:4]
        loss = -model.pseudo_log_prob(table[~trains]).sum()
        print(
            f"{name}: lam {model.lam:.2g}, {pairs:,} pairs, {triples:,} triples, loss {loss:,.0f}", flush=True
        )
