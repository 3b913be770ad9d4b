"""Sends requests to one address, without retries, until stdin closes. Prints running totals as JSON lines.

The arguments are the address, and the seconds that each client pauses between requests.
"""

import http.client
import json
import statistics
import sys
import threading
import time
from collections import Counter

CLIENTS = ["fresh"] * 2 + ["keep-alive"] * 4 + ["streaming"] * 2
MAX_REQUESTS, MAX_SECONDS = 200_000, 600

stop, lock = threading.Event(), threading.Lock()
response_counts, errors, first_response_times, replicas = Counter(), [], {}, {}
latencies, replica_spans = [], {}


def send_request(connection, kind):
    connection.request("POST", "/stream" if kind == "streaming" else "/")
    response = connection.getresponse()
    body = response.read()
    if response.status != 200 or (kind == "streaming" and body.count(b"\n") != 5):
        raise ValueError(f"{response.status} {body[:200]!r}")
    return json.loads(body.splitlines()[-1])


def run_client(address, kind, pause_seconds):
    connection = http.client.HTTPConnection(address, timeout=60)
    while not stop.wait(pause_seconds):
        sent_at = time.time()
        try:
            response = send_request(connection, kind)
        except (OSError, ValueError, http.client.HTTPException) as error:
            errors.append(f"{time.time():.1f} {kind}: {error!r}")
            connection.close()
            stop.wait(0.1)
            continue
        if kind == "fresh":
            connection.close()
        with lock:
            response_counts[f"{kind} {response['cluster']} {response['word']}"] += 1
            first_response_times.setdefault(response["cluster"], time.time())
            replicas.setdefault(response["cluster"], set()).add(response["started_at"])
            replica_spans.setdefault(f"{response['cluster']} {response['started_at']}", [sent_at, 0])[1] = time.time()
            if kind != "streaming":
                latencies.append(time.time() - sent_at)


def print_totals():
    with lock:
        start_times = {cluster: sorted(times) for cluster, times in replicas.items()}
        totals = {
            "responses": response_counts,
            "errors": errors[:20],
            "first_response_times": first_response_times,
            "replicas": start_times,
            "replica_spans": replica_spans,
            "latency_percentiles": statistics.quantiles(latencies, n=100) if stop.is_set() and latencies[1:] else [],
        }
        print(json.dumps(totals), flush=True)
        return response_counts.total() + len(errors)


def main(address, pause_seconds):
    threading.Thread(target=lambda: (sys.stdin.read(), stop.set()), daemon=True).start()
    clients = [threading.Thread(target=run_client, args=(address, kind, pause_seconds)) for kind in CLIENTS]
    for thread in clients:
        thread.start()
    deadline = time.monotonic() + MAX_SECONDS
    while not stop.wait(0.25):
        if print_totals() >= MAX_REQUESTS or time.monotonic() > deadline:
            stop.set()
    for thread in clients:
        thread.join()
    print_totals()


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
