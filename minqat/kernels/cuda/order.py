"""Put a program's jobs in an order that needs few launches.

A training step is one long chain, with hundreds of small jobs beside it: a grid for each weight, a range for
each activation, an update for each parameter. The chain goes first. Whatever is ready and runs the same
kernel joins its launch, and the rest piles up until it is needed, and then shares launches too.
"""

from __future__ import annotations

import heapq
from collections.abc import Hashable, Sequence
from typing import NamedTuple


class Access(NamedTuple):
    start: int
    stop: int
    written: bool


def _followers(accesses: Sequence[Sequence[Access]]) -> list[list[int]]:
    """For each job, those that must wait for it directly: they touch its bytes, and at least one of the two writes."""
    edges = sorted({edge for touched in accesses for access in touched for edge in (access.start, access.stop)})
    span_at = {edge: span for span, edge in enumerate(edges)}
    # For each span between two edges: the job that wrote it last, if any, and those that have read it since.
    writer: list[list[int]] = [[] for _ in edges]
    readers: list[list[int]] = [[] for _ in edges]
    followers: list[list[int]] = [[] for _ in accesses]
    for job, touched in enumerate(accesses):
        awaited: set[int] = set()
        for start, stop, written in touched:
            for span in range(span_at[start], span_at[stop]):
                awaited.update(writer[span])
                if written:
                    awaited.update(readers[span])
                    writer[span], readers[span] = [job], []
                else:
                    readers[span].append(job)
        for earlier in awaited - {job}:
            followers[earlier].append(job)
    return followers


def group_jobs(kinds: Sequence[Hashable], accesses: Sequence[Sequence[Access]]) -> list[list[int]]:
    """Groups of independent jobs of one kind. Running the groups in turn equals running the jobs in turn."""
    if len(kinds) < 2:
        return [[job] for job in range(len(kinds))]
    followers = _followers(accesses)
    waits_for, chain = [0] * len(kinds), [0] * len(kinds)
    for job in reversed(range(len(kinds))):
        for follower in followers[job]:
            waits_for[follower] += 1
            chain[job] = max(chain[job], chain[follower] + 1)
    ready: dict[Hashable, list[int]] = {}  # by kind
    longest: list[tuple[int, int]] = []  # a heap of the ready jobs, by the length of their chains

    def release(job: int) -> None:
        ready.setdefault(kinds[job], []).append(job)
        heapq.heappush(longest, (-chain[job], job))

    for job in (job for job, count in enumerate(waits_for) if not count):
        release(job)
    groups: list[list[int]] = []
    done: set[int] = set()
    while longest:
        if (job := heapq.heappop(longest)[1]) not in done:
            groups.append(ready.pop(kinds[job]))
            done.update(groups[-1])
            for follower in (follower for member in groups[-1] for follower in followers[member]):
                waits_for[follower] -= 1
                if not waits_for[follower]:
                    release(follower)
    return groups
