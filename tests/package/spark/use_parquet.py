"""The checks of examples/spark_parquet.py, for a driver that has started Spark."""

import copy
import io
import runpy
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch

import hvdbind.spark
import hvdbind.torch as hvd
from harness.programs import ROOT

EPOCHS = 2
# The number of rows in each file. A row group has up to 20, and a rank's batch 32.
LAYOUTS = {
    "uneven files": [150, 0, 3, 47],
    "fewer files than ranks": [100],
    "one row more than a step takes": [60, 5],
    "fewer rows than ranks": [1],
}


def write(folder, counts):
    """Returns all the rows, of which no two are equal."""
    rows = np.random.default_rng(0).normal(size=(sum(counts), 3)).astype("float32")
    folder.mkdir()
    for number, part in enumerate(np.split(rows, np.cumsum(counts)[:-1])):
        table = pa.table({"y": part[:, 2], "unused": -part[:, 0], "b": part[:, 1], "a": part[:, 0]})
        pyarrow.parquet.write_table(table, folder / f"{number}.parquet", row_group_size=20)
    return rows


def coefficients(model):
    return np.array([*model.weight[0].tolist(), model.bias.item()])


def descend(weights, steps):
    """Least squares by SGD in one process, on each step's rows."""
    for rows in steps:
        inputs = np.column_stack([rows[:, :2], np.ones(len(rows))])
        weights = weights - 0.1 * 2 * inputs.T @ (inputs @ weights - rows[:, 2]) / len(rows)
    return weights


def check_layouts(recipe, run):
    written = {name: write(Path(name), counts) for name, counts in LAYOUTS.items()}
    write(Path("no rows"), [0])
    model, folder = torch.nn.Linear(2, 1), Path.cwd()
    train, batches, row_groups = recipe["train"], recipe["batches"], recipe["row_groups"]

    def work():
        outcomes = {}
        for name in LAYOUTS:
            path = str(folder / name)
            trained = train(copy.deepcopy(model), path, EPOCHS)
            groups = row_groups(path)
            seen = [[batch.numpy() for batch in batches(groups, epoch)] for epoch in range(EPOCHS)]
            outcomes[name] = trained, hvd.allgather_object(seen)
        with pytest.raises(ValueError, match="no rows"):
            train(model, str(folder / "no rows"), 1)
        return outcomes

    for name, (trained, seen) in run(work)[0].items():
        weights, orders = coefficients(model), set()
        for shares in zip(*seen):
            assert len({len(share) for share in shares}) == 1, f"{name}: the ranks' steps differ"
            steps = [np.concatenate(parts) for parts in zip(*shares)]
            rows = np.concatenate(steps)
            assert sorted(rows.tolist()) == sorted(written[name].tolist()), name
            weights = descend(weights, steps)
            orders.add(rows.tobytes())
        assert len(orders) == min(EPOCHS, len(written[name])), f"{name}: an order came twice"
        np.testing.assert_allclose(coefficients(trained), weights, atol=1e-5, err_msg=name)


def check_the_recipe():
    recipe = runpy.run_path(str(ROOT / "examples" / "spark_parquet.py"))
    check_layouts(recipe, hvdbind.spark.run)
    with redirect_stdout(io.StringIO()) as output:
        recipe["main"]()
    assert "y = 2.00 a -3.00 b +1.00" in output.getvalue(), output.getvalue()
