"""What hvdbind adds to Keras's list of callbacks for the length of one `fit`."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hvdbind.common.basics import size
from hvdbind.common.collectives import Call, run
from hvdbind.common.process_sets import ProcessSet, global_process_set, members_of
from hvdbind.contract.ops import ALLREDUCE, Sum
from hvdbind.keras.callbacks import (
    BroadcastGlobalVariablesCallback,
    MetricAverageCallback,
    average_metrics,
)
from hvdbind.keras.distribution import distributions_of, optimizers_of, outer_of
from hvdbind.keras.elastic import (
    CommitStateCallback,
    KerasState,
    Progress,
    UpdateBatchStateCallback,
)
from hvdbind.keras.library import backend, framework, keras
from hvdbind.keras.variables import read, steps_per_execution
from hvdbind.training.rules import may_have_peers


class Addition(keras.callbacks.Callback):
    """A callback that the program did not list."""


def arrange(listed: Any) -> None:
    """Takes the CallbackList of a `fit` that is about to begin."""
    _remove_additions(listed)
    _agree_on_decisions(listed)
    _resume_after_resets(listed)
    if any(map(outer_of, optimizers_of(getattr(listed, "model", None)))):
        listed.callbacks.insert(0, _SyncHosts(listed.model))


class _SyncHosts(Addition):
    """Ends the round that is under way, so that `fit` leaves all hosts with one model."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._trained = model

    def on_train_end(self, logs: Any = None) -> None:
        for optimizer in filter(outer_of, optimizers_of(self._trained)):
            optimizer.sync_hosts()


def _remove_additions(listed: Any) -> None:
    """A program may give the same CallbackList to `fit` again."""
    listed.callbacks = [each for each in listed.callbacks if not isinstance(each, Addition)]
    for name in ("on_train_batch_begin", "on_train_batch_end"):
        vars(listed).pop(name, None)


def find(listed: Any, kind: type) -> list[Any]:
    return [callback for callback in listed.callbacks if isinstance(callback, kind)]


def monitor_of(callback: Any) -> str | None:
    """The metric that a callback decides by, as EarlyStopping and its kin name it."""
    monitor = getattr(callback, "monitor", None)
    return (
        monitor if isinstance(monitor, str) and getattr(callback, "save_best_only", True) else None
    )


def steps_of(listed: Any) -> int | None:
    """The length of an epoch, if Keras knows it."""
    steps: int | None = (getattr(listed, "params", None) or {}).get("steps")
    return steps


# Makes callbacks such as EarlyStopping and ReduceLROnPlateau decide alike on all ranks.
#
# The ranks' lists of callbacks differ, as only one of them saves checkpoints. So they compare lists
# when `fit` begins, and all add the same collectives. They can do so only if they list one of our
# callbacks that communicate: nothing else says that every rank is in this `fit`.


class _Monitor(NamedTuple):
    position: int  # in the list of callbacks
    metric: str


class _Needs(NamedTuple):
    """What one rank's callbacks decide by."""

    monitors: list[_Monitor]
    watches_for_nan: bool
    steps: int | None


def _agree_on_decisions(listed: Any) -> None:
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


# Lets the `fit` after an elastic reset go on where the interrupted one stopped.
#
# Keras itself would begin the epoch again, and have its callbacks forget what they have counted.

_SWAPPED = "_ema_weights_in_model"  # of SwapEMAWeights
_COUNTERS = ("best", "best_epoch", "best_weights", "cooldown_counter", "wait", _SWAPPED)


def _resume_after_resets(listed: Any) -> None:
    if not (commits := find(listed, CommitStateCallback)):
        return
    others = [each for each in listed.callbacks if not isinstance(each, CommitStateCallback)]
    state = commits[0].state
    keepers = [_ProgressKeeper(listed, state)] if isinstance(state, KerasState) else []
    listed.callbacks = [*others, *keepers, *commits]


class _ProgressKeeper(Addition):
    def __init__(self, listed: Any, state: KerasState) -> None:
        super().__init__()
        self._listed = listed
        self._state = state
        self._steps = steps_of(listed)
        # The ranks' lists differ, so a callback is known by what it does.
        self._counting: dict[str, Any] = {}
        numbers = Counter[str]()
        for callback in listed.callbacks:
            if monitor_of(callback) or hasattr(callback, _SWAPPED):
                kind = f"{type(callback).__name__} of {monitor_of(callback)}"
                numbers[kind] += 1
                self._counting[f"{kind} {numbers[kind]}"] = callback

    def on_train_begin(self, logs: Any = None) -> None:
        earlier, finished = self._state.fit_progress, 0
        if earlier and earlier.interrupted:
            for name, callback in self._counting.items():
                vars(callback).update(earlier.counters.get(name, {}))
            finished = self._finished_batches(earlier)
        if finished:
            self._state.batch = finished - 1
            _pass_over(self._listed, finished)
        self._note(finished)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._note(batch + 1)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._note(0)

    def on_train_end(self, logs: Any = None) -> None:
        self._state.fit_progress = None

    def _note(self, batches: int) -> None:
        counters = {
            name: {key: vars(callback)[key] for key in _COUNTERS if key in vars(callback)}
            for name, callback in self._counting.items()
        }
        self._state.fit_progress = Progress(counters, self._steps, size(), batches)

    def _finished_batches(self, earlier: Progress) -> int:
        """None count if the program may leave them out by itself, or has set `state.batch`."""
        steps, batch = self._steps, getattr(self._state, "batch", None)
        is_tracked = find(self._listed, UpdateBatchStateCallback) and batch == earlier.batches - 1
        if not (is_tracked and steps and earlier.steps):
            return 0
        # The same data, divided among another number of ranks, differs only by rounding.
        difference = abs(steps * size() - earlier.steps * earlier.ranks)
        is_redivided = size() != earlier.ranks and difference < size() + earlier.ranks
        if steps != earlier.steps and not is_redivided:
            return 0
        finished: int = earlier.batches * steps // earlier.steps
        # A reset drops the gradients of passes that have not yet made a step.
        passes = max(
            (each.options.passes for each in distributions_of(self._state.model)), default=1
        )
        return finished - finished % passes


def _pass_over(listed: Any, batches: int) -> None:
    """Has `fit` draw the first batches of its first epoch, with no training and no callbacks."""
    model, begin, end = listed.model, listed.on_train_batch_begin, listed.on_train_batch_end
    train, together = model.train_function, steps_per_execution(model)
    executions, is_passing = batches // together, False

    def draw(*arguments: Any) -> Any:
        """On JAX the function also takes and returns the model's state."""
        model.train_function = train
        *state, data = arguments
        if isinstance(data, Iterator):  # the other backends draw for an execution at once
            list(itertools.islice(data, together if keras.backend.backend() == "tensorflow" else 1))
        return ({}, *state) if state else {}

    def on_train_batch_begin(batch: int, logs: Any = None) -> None:
        nonlocal executions, is_passing
        if is_passing := executions > 0:
            executions -= 1
            model.train_function = draw
        else:
            begin(batch, logs)

    def on_train_batch_end(batch: int, logs: Any = None) -> None:
        if not is_passing:
            end(batch, logs)

    listed.on_train_batch_begin, listed.on_train_batch_end = (
        on_train_batch_begin,
        on_train_batch_end,
    )
