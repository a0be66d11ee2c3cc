"""Measures the coordinator alone, on a private Redis: python -m tools.bench_barrier.

Two workers are two processes. Larger groups are threads spread over one process a core, so on a
small machine their times are mostly the clients' own Python.
"""

import concurrent.futures
import multiprocessing
import os
import pathlib
import statistics
import tempfile
import time

from trainer.cluster.coordinator import RedisCoordinator
from trainer.cluster.private_redis import PrivateRedis
from trainer.cluster.store import Store

_LOCAL_LIMIT_SECONDS = 0.005
_CALLS = {2: 2000, 4: 500, 64: 50, 256: 20}


def _member(url: str, size: int, rank: int) -> float:
  """Returns the median seconds of a barrier."""
  store = Store(url, f"bench:{size:03}", timeout_seconds=60, socket_seconds=30)
  coordinator = RedisCoordinator(store, [f"worker:{i}" for i in range(size)], rank)
  coordinator.barrier("first")
  seconds = []
  for _ in range(_CALLS[size]):
    start = time.perf_counter()
    coordinator.barrier("timed")
    seconds.append(time.perf_counter() - start)
  return statistics.median(seconds)


def _members(url: str, size: int, ranks: range) -> list[float]:
  with concurrent.futures.ThreadPoolExecutor(len(ranks)) as threads:
    return list(threads.map(lambda rank: _member(url, size, rank), ranks))


def measure() -> dict[int, tuple[float, float]]:
  """Returns the seconds and Redis's bytes, in and out, per barrier, by the size of the group."""
  results = {}
  with tempfile.TemporaryDirectory() as scratch:
    server = PrivateRedis(pathlib.Path(scratch) / "redis.log")
    store = Store(server.url, "bench", timeout_seconds=10)
    try:
      for size, calls in _CALLS.items():
        store.persist(store.client.config_resetstat, "the benchmark")
        count = min(size, max(2, os.cpu_count() or 2))
        with multiprocessing.get_context("spawn").Pool(count) as pool:
          shares = [(server.url, size, range(first, size, count)) for first in range(count)]
          seconds = [each for share in pool.starmap(_members, shares, 1) for each in share]
        stats = store.client.info("stats")
        traffic = stats["total_net_input_bytes"] + stats["total_net_output_bytes"]
        results[size] = (statistics.median(seconds), traffic / (calls + 1))
    finally:
      server.close()
  return results


def _row(name: str, ours: float, peer: float, target: float) -> dict:
  return {"name": name, "ours": ours, "peer": peer, "ratio": ours / peer, "target": target}


def rows() -> list[dict]:
  """Returns rows for `make bench`. The peer is a limit, or linear scaling from four clients."""
  results = measure()
  seconds_of_4, bytes_of_4 = results[4]
  name = "barriers/s, two local workers, against one in 5 ms"
  found = [_row(name, 1 / results[2][0], 1 / _LOCAL_LIMIT_SECONDS, 1.0)]
  name = "barriers/s, 4 clients, against one in 5 ms"
  found.append(_row(name, 1 / seconds_of_4, 1 / _LOCAL_LIMIT_SECONDS, 1.0))
  for size in (64, 256):
    name = f"barriers/s, {size} clients, against 4 scaled linearly"
    found.append(_row(name, 1 / results[size][0], 4 / size / seconds_of_4, 0.5))
    name = f"barriers/MB of Redis traffic, {size} clients, against 4 scaled linearly"
    found.append(_row(name, 1e6 / results[size][1], 4e6 / size / bytes_of_4, 0.8))
  return found


def main() -> None:
  print("clients  ms/barrier  bytes/barrier  bytes/client")
  for size, (seconds, traffic) in measure().items():
    print(f"{size:7}  {1000 * seconds:10.2f}  {traffic:13.0f}  {traffic / size:12.0f}")


if __name__ == "__main__":
  main()
