"""A Spark driver, whose argument is the master. In a cluster, each executor has a GPU on paper."""

import importlib
import io
import os
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pyspark
import pytest

import hvdbind
from harness.programs import eventually, is_alive

hvdbind.alias_horovod()
import horovod.spark  # noqa: E402

IS_CLUSTER = "cluster" in sys.argv[1]


def start_spark():
    settings = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.driver.host": "127.0.0.1",
        "spark.stage.maxConsecutiveAttempts": "1",
    }
    if IS_CLUSTER:
        script = Path("gpus.sh").absolute()
        script.write_text("""#!/bin/sh\necho '{"name": "gpu", "addresses": ["5"]}'\n""")
        script.chmod(0o755)
        settings["spark.worker.resource.gpu.discoveryScript"] = str(script)
        settings.update(
            {f"spark.{who}.resource.gpu.amount": "1" for who in ("worker", "executor", "task")}
        )
        settings["spark.executor.memory"] = "512m"
        os.environ["SPARK_HOME"] = os.path.dirname(pyspark.__file__)
        os.environ["SPARK_SCALA_VERSION"] = "2.13"
        os.environ["SPARK_WORKER_DIR"] = os.getcwd()
    configuration = pyspark.SparkConf().setAll(settings.items())
    return pyspark.SparkContext(sys.argv[1], "hvdbind", conf=configuration)


class SlowAsciiStream(io.StringIO):
    encoding = "ascii"

    def write(self, text):
        time.sleep(1.5)
        return super().write(text.encode("ascii").decode())


def check_results():
    def work(base, scale):
        import horovod.numpy as hvd
        from horovod.spark.task import get_available_devices

        hvd.init()
        print("héllo from", hvd.rank())
        summed = hvd.allreduce(np.full(99_999, base + scale * hvd.rank()), op=hvd.Sum)[-1]
        variables = list(map(os.environ.get, ["EXTRA", "HOROVOD_MINE", "CUDA_VISIBLE_DEVICES"]))
        return hvd.rank(), hvd.local_size(), summed, variables, get_available_devices()

    os.environ["HOROVOD_MINE"], output = "a $b", SlowAsciiStream()
    options = {"env": {"EXTRA": 1}, "stdout": output, "start_timeout": 90}
    results = horovod.spark.run(work, [100], {"scale": 10}, 2, **options)
    rest = (["1", "a $b", "5"], ["0"]) if IS_CLUSTER else (["1", "a $b", None], [])
    assert results == [(rank, 2, 210, *rest) for rank in range(2)], results
    assert all(f"[{r}]<stdout>:h\\xe9llo from {r}\n" in output.getvalue() for r in range(2))


def check_a_failure():
    def work():
        import horovod.numpy as hvd

        hvd.init()
        if hvd.rank() == 1:
            raise KeyError("no such column")
        hvd.barrier()

    with pytest.raises(KeyError, match="no such column") as caught:
        horovod.spark.run(work)
    assert "on rank 1" in str(caught.value.__cause__) and "in work" in str(caught.value.__cause__)


def check_too_few_slots():
    with pytest.raises(ValueError, match="num_proc is 3, but Spark can run only 2"):
        horovod.spark.run(print, num_proc=3, start_timeout=0.5 if IS_CLUSTER else None)


def check_cancelling(context):
    folder = Path.cwd()

    def work():
        (folder / f"{os.getpid()}.pid").touch()
        time.sleep(600)

    def cancel():
        eventually(lambda: len(list(folder.glob("*.pid"))) == 2)
        context.cancelJobGroup("mine")

    context.setJobGroup("mine", "to be cancelled")
    threading.Thread(target=cancel, daemon=True).start()
    with pytest.raises(RuntimeError, match=r"Spark has ended the job.*cancelled"):
        horovod.spark.run(work)
    eventually(lambda: not any(is_alive(int(path.stem)) for path in folder.glob("*.pid")), 10)


def check_what_is_missing():
    with pytest.raises(NotImplementedError, match="no elastic jobs on Spark"):
        horovod.spark.run_elastic(print)
    for package in ("horovod", "hvdbind"):
        for module in ("torch", "keras.estimator", "lightning", "common.store"):
            with pytest.raises(ImportError, match=r"Petastorm.*examples/spark_parquet\.py"):
                importlib.import_module(f"{package}.spark.{module}")


with pytest.raises(RuntimeError, match="no active SparkContext"):
    horovod.spark.run(print)
with start_spark() as context:
    check_results()
    check_a_failure()
    check_too_few_slots()
    check_what_is_missing()
    if not IS_CLUSTER:
        from use_parquet import check_the_recipe

        check_the_recipe()
    check_cancelling(context)
print("all checks passed")
