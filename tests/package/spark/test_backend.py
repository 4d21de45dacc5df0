"""`hvdbind.spark.run` on real PySpark. One driver runs all the cases, as Spark is slow to start."""

import shutil
import sys
from pathlib import Path

import pytest

from harness.programs import require


@pytest.mark.parametrize("master", ["local[2]", "local-cluster[2,1,512]"])
def test_spark(programs, master):
    require(not shutil.which("java") and "install Java (default-jre-headless)")
    command = [sys.executable, Path(__file__).with_name("use_spark.py"), master]
    ran = programs.run(
        command,
        SPARK_LOCAL_IP="127.0.0.1",
        PYSPARK_PYTHON=sys.executable,
        JAVA_TOOL_OPTIONS="-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",  # for a short life
    )
    assert "all checks passed" in ran.stdout
