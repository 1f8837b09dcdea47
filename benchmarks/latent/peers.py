"""StepMix's latent classes, for speed.py: python peers.py FILE CLASSES STARTS"""

import sys
import time

import numpy as np
from stepmix import StepMix

codes, start = np.load(sys.argv[1]), time.perf_counter()
model = StepMix(
    n_components=int(sys.argv[2]),
    measurement="categorical",
    n_init=int(sys.argv[3]),
    # This is our tolerance, which is a share of the log-likelihood for every three steps.
    abs_tol=0,
    rel_tol=1e-7 / 3,
    random_state=0,
    progress_bar=0,
).fit(codes)
print(time.perf_counter() - start, model.score(codes) * len(codes))
