"""The ranks meet at one address, before any process group exists, and say who is missing."""

import itertools
import json
import os
import resource
import socket
import time
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import cached_property
from ipaddress import ip_address
from typing import Any

import psutil
import torch.distributed as dist

from nemo_mm.engine.ranks import Ranks
from nemo_mm.errors import JobError, first_line

_MEETINGS = itertools.count()
# The connection serves all runs of a launched job. If rank 0 closed its server between two of
# them, a quicker rank could reach the old one just before it went.
_STORES: dict[tuple[str, int], dist.TCPStore] = {}


class Rendezvous:
    """It connects at its first use, so that mistakes found before then need no other rank."""

    def __init__(self, ranks: Ranks, seconds: float) -> None:
        self._ranks, self._seconds = ranks, seconds

    @cached_property
    def store(self) -> dist.Store:
        ranks = self._ranks
        if ranks.size == 1:
            return dist.HashStore()
        _raise_open_file_limit()
        serves = ranks.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        # torchrun's store outlives a run and a restart of the workers, and with it their old keys.
        meeting = f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/run{next(_MEETINGS)}"
        try:
            return self._connect(meeting, serves)
        except dist.DistError as error:
            raise JobError(
                f"Rank {ranks.rank} of {ranks.size} cannot {'listen on' if serves else 'reach'} "
                f"{ranks.address}:{ranks.port} ({first_line(error)}). Set MASTER_ADDR and "
                "MASTER_PORT alike on all nodes."
            ) from error

    def _connect(self, meeting: str, serves: bool) -> dist.Store:
        ranks, patience = self._ranks, timedelta(seconds=self._seconds)
        if (address := (ranks.address, ranks.port)) not in _STORES:
            # Being multi-tenant, it shares the port with a store that the user's script opened.
            _STORES[address] = dist.TCPStore(
                *address, None, serves, patience, wait_for_workers=False, multi_tenant=True
            )
        _STORES[address].set_timeout(patience)
        return dist.PrefixStore(meeting, _STORES[address])

    def all_gather(self, topic: str, value: Any) -> list[Any]:
        """Return every rank's value, which must be JSON, once all have given theirs."""
        try:
            self._arrive(topic, json.dumps(value), waits=True)
            texts = self.store.multi_get([f"{topic}/{rank}" for rank in range(self._ranks.size)])
            # Rank 0 may serve the store, and must not end over a mistake while others still read.
            self._arrive(f"{topic}, read", "", waits=self._ranks.rank == 0)
        except dist.DistError as error:
            raise JobError(
                f"Rank 0, at {self._ranks.address}, ended while the ranks were meeting "
                f"({first_line(error)}). Its own log may tell why."
            ) from error
        return [json.loads(text) for text in texts]

    def _arrive(self, topic: str, text: str, waits: bool) -> None:
        ranks, deadline = self._ranks, time.monotonic() + self._seconds
        names = [f"{topic}/{rank}" for rank in range(ranks.size)]
        self.store.set(names[ranks.rank], text)
        while waits and not self.store.check(names):
            if time.monotonic() > deadline:
                missing = [rank for rank, name in enumerate(names) if not self.store.check([name])]
                raise JobError(
                    f"Expected {ranks.size} ranks at {ranks.address}:{ranks.port}, but after "
                    f"{self._seconds:g} s these have not come: {missing}. Look at their logs, or "
                    "raise trainer.startup_timeout_seconds."
                )
            time.sleep(0.05)

    def placed_ranks(self) -> Ranks:
        """Count the ranks on each node by their host names, if the launcher has not said."""
        ranks = self._ranks
        if ranks.knows_nodes:
            return ranks
        hosts = self.all_gather("host", socket.gethostname())
        local = hosts[ranks.rank]
        return replace(
            ranks,
            local_rank=int(os.environ.get("LOCAL_RANK", hosts[: ranks.rank].count(local))),
            local_size=hosts.count(local),
            nodes=len(set(hosts)),
            knows_nodes=True,
        )

    def choose_gloo_interface(self) -> None:
        """Wait for all ranks, and bind gloo to the interface over which they reach each other.

        By itself gloo binds to what the host's name resolves to. That is a loopback address on
        many clusters, and nothing at all in many containers.
        """
        local = _source_address(self._ranks.address)
        outside = [address for address in self.all_gather("address", local) if _is_outside(address)]
        if outside and not _is_outside(local):  # the master's own name led it to its loopback
            local = _source_address(outside[0])
        for interface, entries in psutil.net_if_addrs().items():
            if any(entry.address == local for entry in entries):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _source_address(host: str) -> str | None:
    """Return this machine's address on the route to `host`. A UDP socket connects silently."""
    with suppress(OSError):  # without a route, gloo is left to its own choice
        family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return probe.getsockname()[0]
    return None


def _is_outside(address: str | None) -> bool:
    return address is not None and not ip_address(address).is_loopback


def _raise_open_file_limit() -> None:
    """The store and each gloo group hold a socket per rank, and the usual soft limit is 1,024."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # an unlimited hard limit is refused as a soft one
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
