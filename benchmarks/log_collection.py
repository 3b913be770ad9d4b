"""A 1 GiB log, from a stub of a node's agent through the history service to `rayward logs`."""

import hashlib
import os
import subprocess
import time
from contextlib import ExitStack

from benchmarks.operators import BenchmarkEnvironment
from tests.cli.commands import build_argv
from tests.harness.client import BlockingKubeClient
from tests.harness.history import HistoryProcess
from tests.harness.kubelet import FakeKubelet
from tests.history.test_job_collector import LoggingJobs

_BLOCK_COUNT, _BLOCK_BYTES = 1024, 1 << 20


def measure_large_log(environment: BenchmarkEnvironment) -> dict[str, float]:
    kube, directory = BlockingKubeClient(environment.cluster, "default"), environment.cluster.directory / "large-log"
    with HistoryProcess(environment.cluster, directory, "--max-log-size=2Gi") as service, ExitStack() as stack:
        process = BenchmarkEnvironment(environment.operator, environment.cluster, service.process.pid)
        jobs = LoggingJobs(kube, FakeKubelet(kube), stack, directory)
        jobs.create_job()
        ray, job_id, write_log = jobs.start_attempt()
        idle_mebibytes, expected_digest = process.read_peak_mebibytes(), hashlib.sha256()
        started = time.perf_counter()
        with subprocess.Popen(build_argv(kube, "logs", "train", "-f"), stdout=subprocess.PIPE) as logs_process:
            for _ in range(_BLOCK_COUNT):
                write_log(block := os.urandom(_BLOCK_BYTES))
                expected_digest.update(block)
            ray.set_status(job_id, "SUCCEEDED")
            assert hashlib.file_digest(logs_process.stdout, "sha256").digest() == expected_digest.digest()
            usage = os.wait4(logs_process.pid, 0)[2]
        return {
            "1 GiB log: written, stored and printed (s)": time.perf_counter() - started,
            "1 GiB log: the service's peak memory before it (MiB)": idle_mebibytes,
            "1 GiB log: the service's peak memory (MiB)": process.read_peak_mebibytes(),
            "1 GiB log: peak memory of rayward logs (MiB)": usage.ru_maxrss / 1024,
        }
