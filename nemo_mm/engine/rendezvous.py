"""The ranks meet at one address, and say who is missing if they do not."""

import os
import socket
import time
from datetime import timedelta

import torch.distributed as dist

from nemo_mm.engine.ranks import Ranks
from nemo_mm.errors import JobError, first_line


def meet(ranks: Ranks, seconds: float) -> dist.Store:
    """Returns once every rank has come."""
    if ranks.nodes == 1 and "lo" in dict(socket.if_nameindex()).values():
        # Otherwise gloo goes by the host's name, which laptops and containers often cannot resolve.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if ranks.size == 1:
        return dist.HashStore()
    place = f"{ranks.address}:{ranks.port}"
    deadline = time.monotonic() + seconds
    serves = ranks.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    try:
        server = dist.TCPStore(
            ranks.address,
            ranks.port,
            None,
            serves,
            timedelta(seconds=seconds),
            wait_for_workers=False,
        )
    except dist.DistError as error:
        raise JobError(
            f"Rank {ranks.rank} of {ranks.size} cannot {'listen on' if serves else 'reach'} "
            f"{place} ({first_line(error)}). Set MASTER_ADDR and MASTER_PORT alike on all nodes."
        ) from error
    # torchrun's store outlives a restart of the workers, and with it their old keys.
    store = dist.PrefixStore(f"attempt{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", server)
    names = [f"came/{rank}" for rank in range(ranks.size)]
    store.set(names[ranks.rank], "")
    while not store.check(names):
        if time.monotonic() > deadline:
            missing = [rank for rank, name in enumerate(names) if not store.check([name])]
            raise JobError(
                f"Expected {ranks.size} ranks on {ranks.nodes} node(s) at {place}, but after "
                f"{seconds:g} s these have not come: {missing}. Look at their logs, or raise "
                "trainer.startup_timeout_seconds."
            )
        time.sleep(0.1)
    return store
