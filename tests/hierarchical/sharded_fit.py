"""Run by test_devices.py: fit with four virtual devices, or as one of two processes, and print the results."""

import json
import sys

import jax

import jaxhllm as hllm
from tests.oracles import noisy_xor

LAMS = [0.2, 0.05]


def table():
    """The first 300 rows lack a level that the others have."""
    rows = noisy_xor(24, rows=1003)
    return rows.assign(x5=rows["x5"] + 2 * (rows.index > 900) * rows["x6"] * (1 - rows["x5"]))


def summary(path):
    return [
        [model.report.objective, model.terms, model.pseudo_log_prob(table()[:5]).tolist()] for model in path
    ]


def chosen(rows, **options):
    """A fit that chooses its lam, on rows with gaps."""
    rows = rows[[f"x{column}" for column in range(5)]].assign(x0=rows["x0"].mask(rows.index % 9 == 0))
    model = hllm.fit(rows, loss="pseudo", select="holdout", max_order=3, **options)
    return [model.lam, model.report.objective, model.report.incomplete, len(model.terms)]


def held_out_gradient(**options):
    with jax.enable_x64(True):
        problem = hllm.Problem(table().iloc[:701, :8], max_order=3, loss="pseudo", **options)
        held_out = problem.with_data(table().iloc[701:900])
        return float(jax.grad(lambda lam: held_out.mean_loss(hllm.solve(problem, lam).params))(0.03))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4 if len(sys.argv) == 1 else 2)
    if len(sys.argv) == 1:
        devices = jax.devices()
        results = {
            "rows": summary(hllm.fit_path(table(), lams=LAMS, devices=devices)),
            "lams": summary(hllm.sweep(table(), lams=LAMS, devices=devices)),
            "chosen": hllm.fit(
                table().iloc[:, :7], loss="pseudo", select="holdout", tolerance=1e-5, devices=devices
            ).lam,
            "gradient": held_out_gradient(devices=devices),
        }
    else:
        address, process = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
        jax.distributed.initialize(
            address, 2, process, coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
        own = table().iloc[:300] if process == 0 else table().iloc[300:, ::-1]
        results = {"rows": summary(hllm.fit_path(own, lams=LAMS, devices=jax.devices()))}
        results["chosen"] = chosen(own, devices=jax.devices())
    print(json.dumps(results))
