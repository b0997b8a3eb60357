"""Seeded clusters that the tests, the benchmarks and the picture in the docs share."""

from typing import NamedTuple

import numpy as np


class Layout(NamedTuple):
    hosts: int = 200
    groups: int = 1000
    replicas: int = 3
    slack: float = 0.1
    zipf: bool = False
    unlocated: float = 0.0
    by_host: bool = False

    def matrix(self, parents=100_000, seed=0):
        """Return each parent's distinct host numbers, or a row of -1."""
        # RandomState's streams are frozen, so answers recorded for these inputs stay valid.
        random = np.random.RandomState(seed)
        popularity = 1 / np.arange(1, self.hosts + 1) ** self.zipf
        matrix = np.empty((parents, self.replicas), np.int32)
        redraw = np.arange(parents)
        while len(redraw):
            matrix[redraw] = random.choice(self.hosts, matrix[redraw].shape, p=popularity / popularity.sum())
            redraw = redraw[(np.diff(np.sort(matrix[redraw])) == 0).any(axis=1)]
        matrix[random.random_sample(parents) < self.unlocated] = -1
        if self.by_host:  # Equal runs of parents for each host, with copies on the next hosts round a ring.
            matrix[:] = (
                np.add.outer(np.arange(parents) * self.hosts // parents, range(self.replicas)) % self.hosts
            )
        return matrix


LAYOUTS = {
    "uniform": Layout(),
    "slack 0": Layout(slack=0.0),
    "1 replica": Layout(replicas=1),
    "Zipf hosts": Layout(zipf=True),
    "half unlocated": Layout(unlocated=0.5),
    "sorted by host": Layout(by_host=True),
    "100 groups": Layout(groups=100),
    "sorted by host, 100 groups": Layout(by_host=True, groups=100),
    "2,000 hosts": Layout(hosts=2000),
}


def named(matrix):
    """Return lists of host names. Each name is an object of its own, as when it is read from a file."""
    return [[f"node-{host}.example" for host in row if host >= 0] for row in matrix.tolist()]


def log_normal(parents=100_000, sigma=1.2, seed=0):
    """Return sizes in bytes around 64 MiB."""
    return (np.random.RandomState(seed).lognormal(0, sigma, parents) * 2**26).astype(np.int64)
