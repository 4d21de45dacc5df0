"""Trains a torch model from Parquet files on Spark, in place of Horovod's estimators.

spark-submit --master local[2] examples/spark_parquet.py

The ranks divide rows and not files, so they take equally many steps whatever the files' sizes.
"""

import math
import tempfile
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import torch
from pyspark.sql import SparkSession

import hvdbind.spark
import hvdbind.torch as hvd

FEATURES, LABEL = ["a", "b"], "y"
BATCH = 32  # rows of each rank


def row_groups(path: str) -> list[pyarrow.dataset.ParquetFileFragment]:
    """In the same order on every rank. It reads only the files' footers."""
    files = sorted(pyarrow.dataset.dataset(path).get_fragments(), key=lambda file: file.path)
    return [group for file in files for group in file.split_by_row_group()]


def read(groups: list, start: int, stop: int) -> Iterator[pa.Table]:
    """The rows from `start` to `stop` of all the groups together, one group at a time."""
    for group in groups:
        rows = group.row_groups[0].num_rows
        if start < rows and stop > 0:
            yield group.to_table(columns=[*FEATURES, LABEL])[max(start, 0) : stop]
        start, stop = start - rows, stop - rows


def batches(groups: list, epoch: int) -> Iterator[torch.Tensor]:
    """This rank's share of an epoch. Its last batch may be short, or even empty."""
    total = sum(group.row_groups[0].num_rows for group in groups)
    if not total:
        raise ValueError("The Parquet files have no rows.")
    random = np.random.default_rng(epoch)  # the same on every rank
    shuffled = [groups[index] for index in random.permutation(len(groups))]
    start, stop = (total * rank // hvd.size() for rank in (hvd.rank(), hvd.rank() + 1))
    tables = read(shuffled, start, stop)
    held = np.empty((0, len(FEATURES) + 1), "float32")
    for _ in range(math.ceil(total / (hvd.size() * BATCH))):
        while len(held) < BATCH and (table := next(tables, None)) is not None:
            rows = np.column_stack([column.to_numpy() for column in table.columns])
            held = np.concatenate([held, random.permutation(rows)], dtype="float32")
        yield torch.from_numpy(held[:BATCH])
        held = held[BATCH:]


def train(model: torch.nn.Module, path: str, epochs: int) -> torch.nn.Module | None:
    """Every rank starts from a copy of the driver's model, and rank 0 returns the trained one."""
    hvd.init()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters(), op=hvd.Sum)
    groups = row_groups(path)
    for epoch in range(epochs):
        for batch in batches(groups, epoch):
            # Summed over the ranks, this loss is the mean over their rows, however many each has.
            rows = hvd.allreduce(torch.tensor(len(batch)), op=hvd.Sum)
            loss = (model(batch[:, :-1]) - batch[:, -1:]).square().sum() / rows
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return model if hvd.rank() == 0 else None


def main() -> None:
    spark = SparkSession.builder.getOrCreate()
    points = spark.range(1000, numPartitions=3).selectExpr("randn(1) AS a", "randn(2) AS b")
    # On a cluster, give a path that every executor can read.
    with tempfile.TemporaryDirectory() as path:
        points.selectExpr("*", "2 * a - 3 * b + 1 AS y").write.parquet(path, mode="overwrite")
        model = hvdbind.spark.run(train, args=(torch.nn.Linear(2, 1), path, 5), num_proc=2)[0]
    print("y = {:.2f} a {:+.2f} b {:+.2f}".format(*model.weight[0].tolist(), model.bias.item()))


if __name__ == "__main__":
    main()
