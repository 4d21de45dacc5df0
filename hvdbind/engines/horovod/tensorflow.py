"""Submissions as Horovod's own TensorFlow ops.

Those ops block in eager code, and go by the name of their node, which eager code does not have. So
a named op outside a graph gets a graph, a session and a thread to itself.
"""

from __future__ import annotations

import re
import threading
from concurrent.futures import Future
from types import ModuleType
from typing import Any, Callable

import numpy as np
import tensorflow as tf

from hvdbind.contract.engine import Handle, Submission
from hvdbind.contract.framework import Spec, Tensor
from hvdbind.contract.ops import ALLREDUCE, BARRIER
from hvdbind.engines.horovod.calls import Finished, call_part, in_submission_order, parts_of


class Calls:
    def __init__(self, horovod: ModuleType) -> None:
        self._ops = horovod.mpi_ops
        self._in_flight: dict[str, object] = {}

    def join(self, device: int) -> int:
        return int(_run_graph(lambda: (self._ops.join(), {})))

    def submit(self, submission: Submission, process_set: Any) -> Handle:
        if submission.kind == BARRIER:  # Horovod has none for TensorFlow
            token, spec = np.zeros(1, np.int32), Spec("int32", (1,), "cpu")
            submission = submission._replace(kind=ALLREDUCE, tensors=[token], specs=(spec,))
        if "node" in submission.hints:
            return Finished(self._build(submission, process_set, **submission.hints["node"]))
        if not submission.named and all(map(tf.is_tensor, submission.tensors)):
            return _Outcome(lambda: self._build(submission, process_set, name=None)).here()
        return self._start_by_name(submission, process_set)

    def _start_by_name(self, submission: Submission, process_set: Any) -> Handle:
        escaped = re.sub("[^A-Za-z0-9.]", lambda found: f"_{ord(found[0]):x}_", submission.name)
        name = f"{submission.kind}.{submission.members.id}.{escaped}"
        if self._in_flight.setdefault(name, submission) is not submission:
            raise ValueError(
                f"Duplicate name: {submission.kind} {submission.name!r} is still in flight."
            )
        # TensorFlow cannot give a bfloat16 scalar as an array.
        values = [np.asarray(t.numpy() if tf.is_tensor(t) else t) for t in submission.tensors]

        def build() -> tuple[list[Tensor], dict[Tensor, Any]]:
            inputs = [tf.compat.v1.placeholder(value.dtype, value.shape) for value in values]
            outputs = self._build(submission._replace(tensors=inputs), process_set, name)
            return outputs, dict(zip(inputs, values))

        def work() -> list[Tensor]:
            try:
                return list(map(np.asarray, _run_graph(build)))
            finally:
                del self._in_flight[name]

        return _Outcome(work).in_background()

    def _build(
        self, submission: Submission, process_set: Any, name: str | None, **options: Any
    ) -> list[Tensor]:
        def find(function: str) -> Any:
            return getattr(self._ops, function, None) or getattr(self._ops, f"_{function}")

        parts, outputs = parts_of(submission), []
        for part in parts:
            tensors = [_widened(submission.tensors[index]) for index in part.indices]
            options.update(name=name and name + part.suffix, process_set=process_set)
            outputs.append(call_part(find, submission, tensors, **options))
        results = in_submission_order(parts, outputs)
        narrowed = [tf.cast(r, t.dtype.base_dtype) for r, t in zip(results, submission.tensors)]
        return narrowed + results[len(narrowed) :]


def _widened(tensor: Tensor) -> Tensor:
    return tf.cast(tensor, tf.float32) if tensor.dtype == tf.bfloat16 else tensor


def _run_graph(build: Callable[[], tuple[Any, dict[Tensor, Any]]]) -> Any:
    """On the calling thread, and without claiming a GPU's memory."""
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0}, inter_op_parallelism_threads=-1)
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        return session.run(*build())


class _Outcome:
    def __init__(self, work: Callable[[], list[Tensor]]) -> None:
        self._work = work
        self._future: Future[list[Tensor]] = Future()

    def here(self) -> _Outcome:
        try:
            self._future.set_result(self._work())
        except Exception as error:
            self._future.set_exception(error)
        return self

    def in_background(self) -> _Outcome:
        threading.Thread(target=self.here, daemon=True).start()
        return self

    def poll(self) -> bool:
        return self._future.done()

    def wait(self) -> list[Tensor]:
        return self._future.result()
