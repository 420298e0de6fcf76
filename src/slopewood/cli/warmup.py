"""`slopewood warmup`: cache every kernel that was not precompiled."""

import time

from slopewood.warmup import warm_up


def run() -> None:
    start = time.perf_counter()
    print("Compiling the kernels. This can take a few minutes.", flush=True)
    warm_up("all")
    print(f"The kernels are compiled and cached, after {time.perf_counter() - start:.0f} s.")
