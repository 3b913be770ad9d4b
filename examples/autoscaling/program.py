"""Draws the Mandelbrot set and estimates its area, on three actors that need a CPU each."""

import socket
from collections import Counter

import numpy as np
import ray

RENDERER_COUNT = 3
COLUMNS, ROWS, SAMPLES = 62, 21, 24  # each character stands for SAMPLES x SAMPLES points
X_MIN, X_MAX, Y_MIN, Y_MAX = -2.05, 0.55, -1.15, 1.15
SHADES = " .:-=+*#%@"


@ray.remote(num_cpus=1)
class RowRenderer:
    def render_row(self, row):
        """Return the fraction of each character's points that are in the set, and the host that computed it."""
        xs = np.linspace(X_MIN, X_MAX, COLUMNS * SAMPLES)
        ys = np.linspace(Y_MAX, Y_MIN, ROWS * SAMPLES)[row * SAMPLES : (row + 1) * SAMPLES]
        c = xs + 1j * ys[:, None]
        z = np.zeros_like(c)
        with np.errstate(all="ignore"):  # points outside the set overflow
            for _ in range(1000):
                z = z * z + c
            inside = abs(z) <= 2
        return inside.reshape(SAMPLES, COLUMNS, SAMPLES).mean(axis=(0, 2)), socket.gethostname()


ray.init(logging_level="error", log_to_driver=False)
print(f"Asking for {RENDERER_COUNT} CPUs. The cluster has {ray.cluster_resources().get('CPU', 0):g}.", flush=True)

renderers = [RowRenderer.remote() for _ in range(RENDERER_COUNT)]
results = ray.get([renderers[row % RENDERER_COUNT].render_row.remote(row) for row in range(ROWS)])
shares = np.array([share for share, _ in results])

for row in shares:
    print("".join(SHADES[int(np.ceil(share * (len(SHADES) - 1)))] for share in row).rstrip())
for worker, count in sorted(Counter(worker for _, worker in results).items()):
    print(f"{worker} painted {count} rows.")
print(f"The area of the Mandelbrot set is about {shares.mean() * (X_MAX - X_MIN) * (Y_MAX - Y_MIN):.2f}.")
