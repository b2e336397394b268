"""End the job when a rank is dead or stuck, and say which one."""

import json
import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from nemo_mm.config.schema import TrainerConfig
from nemo_mm.engine.ranks import Ranks
from nemo_mm.errors import JobError
from nemo_mm.utils.workers import being_read

log = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_ROLL_CALL_SECONDS = 8 * _POLL_SECONDS
_MARGIN_SECONDS = 3 * _POLL_SECONDS  # a loader that gives up its worker raises on all ranks first
_ROLL_CALL = "roll call"
_RESUME = "The same command resumes the run from its last checkpoint."


class _Place(NamedTuple):
    number: int
    """All ranks pass the same places in the same order, so the lowest holds up the others."""
    doing: str
    patience: float
    data: str = ""
    """What the rank was reading when the roll was called."""


class Watchdog:
    """Inside this context, a rank that stalls or loses a peer calls the roll through the store.

    The main thread may be inside a collective for good, so the process is ended from another. A
    user's own process is never ended: there it warns, and the backend's timeout raises.
    """

    def __init__(
        self,
        store: Any,
        ranks: Ranks,
        trainer: TrainerConfig,
        may_exit: bool = False,
        before_exit: Callable[[str], None] = lambda cause: None,
    ) -> None:
        self._before_exit = before_exit
        self._store, self._ranks, self._trainer, self._may_exit = store, ranks, trainer, may_exit
        self._place = _Place(0, "starting", trainer.startup_timeout_seconds)
        self._idle_seconds = 0.0  # counted, not measured: a suspended job is not stuck
        self._alarm, self._closed = threading.Event(), threading.Event()
        self._answers: dict[int, _Place] = {}
        # All use of the store is in one thread, since a frozen host blocks it.
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._watcher = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> "Watchdog":
        self._listener.start()
        self._watcher.start()
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if _is_lost_peer(error):
            self._alarm.set()
            self._watcher.join()
            raise JobError(f"{self._diagnosis()} {_RESUME}") from error
        self._closed.set()
        for thread in (self._watcher, self._listener):
            thread.join(_ROLL_CALL_SECONDS)
        if isinstance(error, torch.OutOfMemoryError):
            raise JobError(
                f"Rank {self._ranks.rank} ran out of memory while {self._place.doing}. Lower "
                "model.micro_batch_tokens, set model.activations_checkpoint_granularity=full, or "
                "choose a layout with `nemo-mm plan`."
            ) from error

    def now(self, doing: str, is_slow: bool = False) -> None:
        """Note what this rank begins, as all ranks do. Reading and writing weights is slow."""
        trainer = self._trainer
        patience = trainer.startup_timeout_seconds if is_slow else trainer.timeout_seconds
        self._place = _Place(self._place.number + 1, doing, patience)
        self.tick()

    def tick(self) -> None:
        """Note that this rank has made progress."""
        self._idle_seconds = 0.0

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_SECONDS):
            self._idle_seconds += _POLL_SECONDS
            if self._idle_seconds > self._place.patience + _MARGIN_SECONDS or self._alarm.is_set():
                self._sound_alarm()
                return

    def _listen(self) -> None:
        with suppress(RuntimeError):  # the store's host is gone, perhaps because it has finished
            while not self._alarm.is_set() and not self._store.check([_ROLL_CALL]):
                if self._closed.wait(_POLL_SECONDS):
                    return
            self._alarm.set()
            place = self._place._replace(data=being_read())
            self._store.append(_ROLL_CALL, json.dumps([self._ranks.rank, *place]) + "\n")
            time.sleep(3 * _POLL_SECONDS)
            answers = map(json.loads, self._store.get(_ROLL_CALL).splitlines())
            self._answers = {rank: _Place(*place) for rank, *place in answers}
            time.sleep(2 * _POLL_SECONDS)  # this process may host the store that others still read

    def _sound_alarm(self) -> None:
        self._alarm.set()
        self._listener.join(_ROLL_CALL_SECONDS)
        if self._closed.is_set():  # the run has ended meanwhile, and has said why
            return
        if not self._may_exit:
            log.warning("%s", self._diagnosis(), extra={"every_rank": True})
            return
        log.error("%s %s", self._diagnosis(), _RESUME)
        self._before_exit(self._diagnosis())
        os._exit(1)

    def _diagnosis(self) -> str:
        ranks, answers = self._ranks, self._answers
        if not answers:
            return f"The host of rank 0, at {ranks.address}, has died or does not answer."
        if silent := [rank for rank in range(ranks.size) if rank not in answers]:
            return f"{_named(silent)} died or does not answer. Its own log may tell why."
        last = min(answers.values())
        behind = sorted(rank for rank, place in answers.items() if place.number == last.number)
        if readers := [rank for rank in behind if answers[rank].data]:
            cause = f"{_named(readers)} got stuck while {last.doing}, at {answers[readers[0]].data}"
        else:
            cause = f"{_named(behind)} got stuck while {last.doing}"
            cause += ", or lost the network" if ranks.size > 1 else ""
        is_slow = last.patience != self._trainer.timeout_seconds
        key = "startup_timeout_seconds" if is_slow else "timeout_seconds"
        return f"{cause}. If that takes over {last.patience:g} s, raise trainer.{key}."


def _is_lost_peer(error: BaseException | None) -> bool:
    is_from_gloo = isinstance(error, RuntimeError) and "gloo/transport" in str(error)
    return is_from_gloo or isinstance(error, dist.DistNetworkError | dist.DistStoreError)


def _named(ranks: list[int]) -> str:
    more = f" and {len(ranks) - 16} more" * (len(ranks) > 16)
    return f"Rank {', '.join(map(str, ranks[:16]))}{more}"
