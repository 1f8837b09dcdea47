"""One of Python's imputers, for peers.py: python imputers.py jaxhllm|miceforest-STRATEGY GAPS.csv OUT.csv M"""

import sys

import pandas as pd

name, source, target, count = sys.argv[1:]
table = pd.read_csv(source, keep_default_na=False, na_values=[""])
if name == "jaxhllm":
    import jaxhllm as hllm

    frames = hllm.multiple_impute(table, int(count))
else:
    import miceforest

    strategy = name.removeprefix("miceforest-")
    table = table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), "category"))
    kernel = miceforest.ImputationKernel(
        table, num_datasets=int(count), random_state=1, mean_match_strategy=strategy
    )
    # It has no default. Its manual's examples use two or three.
    kernel.mice(2)
    frames = [kernel.complete_data(number) for number in range(int(count))]
pd.concat(list(frames)).to_csv(target, index=False)
