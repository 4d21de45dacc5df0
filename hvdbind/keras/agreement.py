"""Makes callbacks such as EarlyStopping and ReduceLROnPlateau decide alike on all ranks.

The ranks' lists of callbacks differ, as only one of them saves checkpoints. So they compare lists
when `fit` begins, and all add the same collectives. They can do so only if they list one of our
callbacks that communicate: nothing else says that every rank is in this `fit`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hvdbind.common.collectives import Call, run
from hvdbind.common.process_sets import ProcessSet, global_process_set, members_of
from hvdbind.contract.ops import ALLREDUCE, Sum
from hvdbind.keras.additions import Addition, find, monitor_of, steps_of
from hvdbind.keras.callbacks import (
    BroadcastGlobalVariablesCallback,
    MetricAverageCallback,
    average_metrics,
)
from hvdbind.keras.distribution import distributions_of
from hvdbind.keras.library import backend, framework, keras
from hvdbind.keras.values import read
from hvdbind.training.rules import may_have_peers


class _Monitor(NamedTuple):
    position: int  # in the list of callbacks
    metric: str


class _Needs(NamedTuple):
    """What one rank's callbacks decide by."""

    monitors: list[_Monitor]
    watches_for_nan: bool
    steps: int | None


def arrange(listed: Any) -> None:
    averaging = find(listed, MetricAverageCallback)
    broadcasting = find(listed, BroadcastGlobalVariablesCallback)
    # One that has broadcast no longer communicates, unless it has found that the ranks must.
    calling = [each for each in broadcasting if each.is_due() or each.ranks_must_agree]
    if not ((averaging or calling) and may_have_peers()):
        return
    end = listed.callbacks.index(averaging[-1]) if averaging else len(listed.callbacks)
    model = getattr(listed, "model", None)  # a loop of the program's own need not give one
    everyone = backend.hvd.allgather_object(_needs_of(listed, end))
    for callback in broadcasting:
        callback.ranks_must_agree = any(each.monitors or each.watches_for_nan for each in everyone)
    if averaging:
        monitors = {monitor for each in everyone for monitor in each.monitors}
        _average_before(listed, end, monitors, global_process_set)
        listed.callbacks.append(_StopTogether(model))
    rules = [each.options.rule for each in distributions_of(model)]
    if not (rules and rules[0].is_shared()):
        return
    process_set = rules[0].process_set
    members = [everyone[rank] for rank in members_of(process_set).ranks]
    if not averaging:
        _average_before(listed, end, _common_monitors(members), process_set)
    if any(each.watches_for_nan for each in members):
        _share_nan(listed, process_set)


def _needs_of(listed: Any, end: int) -> _Needs:
    metrics = map(monitor_of, listed.callbacks[:end])
    monitors = [_Monitor(position, metric) for position, metric in enumerate(metrics) if metric]
    return _Needs(monitors, bool(find(listed, keras.callbacks.TerminateOnNaN)), steps_of(listed))


def _common_monitors(members: Sequence[_Needs]) -> set[_Monitor]:
    """A metric that only some ranks monitor is their own affair, and so are uneven epochs."""
    if len({each.steps for each in members}) > 1:
        return set()
    common = set.intersection(*({monitor.metric for monitor in each.monitors} for each in members))
    return {monitor for each in members for monitor in each.monitors if monitor.metric in common}


def _average_before(
    listed: Any, end: int, monitors: set[_Monitor], process_set: ProcessSet
) -> None:
    """Each average comes as late as it can, since an earlier callback may compute the metric."""
    for position, metric in sorted(monitors, reverse=True):
        listed.callbacks.insert(min(position, end), _Average(metric, process_set))


class _Average(Addition):
    def __init__(self, metric: str, process_set: ProcessSet) -> None:
        super().__init__()
        self._metric = metric
        self._process_set = process_set

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs = {} if logs is None else logs
        logs.update(average_metrics({self._metric: logs.get(self._metric)}, self._process_set))


class _StopTogether(Addition):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self._trained = model

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if _on_any_rank(getattr(self._trained, "stop_training", False), global_process_set):
            self._trained.stop_training = True


def _share_nan(listed: Any, process_set: ProcessSet) -> None:
    """This goes around the list, which may call its callbacks on a thread, or not at all."""
    model, dispatch = listed.model, listed.on_train_batch_end

    def on_train_batch_end(batch: int, logs: Any = None) -> None:
        loss = (logs or {}).get("loss", 0.0)
        is_finite = np.isfinite(loss if np.isscalar(loss) else read(loss)).all()
        if _on_any_rank(not is_finite, process_set):
            logs = {**(logs or {}), "loss": np.nan} if is_finite else logs
            model.stop_training = True
        dispatch(batch, logs)

    listed.on_train_batch_end = on_train_batch_end


def _on_any_rank(flag: bool, process_set: ProcessSet) -> bool:
    own = framework.from_numpy(np.array([flag], np.int32))
    (count,) = run(framework, Call(ALLREDUCE, None, process_set, Sum), [own])
    return bool(framework.to_numpy(count)[0])
