"""RayExecutor on real Ray: a node on each of two hosts, with GPUs that exist only in its books."""

import secrets
from textwrap import dedent

import pytest

from harness.network import ADDRESSES, CABLE
from harness.programs import Programs

START = """
import os, socket, sys, time, numpy as np, pytest, ray, hvdbind, hvdbind.numpy as hvd
from hvdbind.ray import RayExecutor
ray.init("auto")
settings = RayExecutor.create_settings(timeout_s=60)
"""
CLUSTER = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "GLOO_SOCKET_IFNAME": "",
}


@pytest.fixture(scope="module")
def driver(network, tmp_path_factory):
    head = f"{ADDRESSES['alpha']}:6379"
    roles = {"alpha": ["--head", "--include-dashboard=false"], "beta": [f"--address={head}"]}
    with Programs(tmp_path_factory.mktemp("ray"), "shm") as programs:
        for host, role in roles.items():
            sizes = ["--num-cpus=4", "--num-gpus=2", f"--object-store-memory={80 << 20}"]
            command = ["ray", "start", "--block", *role, f"--node-ip-address={ADDRESSES[host]}"]
            node = programs.start(
                [*network.on(host), *command, *sizes], PYTHONUNBUFFERED="1", **CLUSTER
            )
            assert any(b"--block" in line for line in node.stdout), node.stderr.read()

        def drive(source, **variables):
            script = programs.script(START + dedent(source))
            programs.run([*network.on("alpha"), *script], RAY_ADDRESS=head, **CLUSTER, **variables)

        yield drive


def test_workers_per_host(driver):
    driver(
        f"""
        class Trainer:
            def __init__(self, base, scale):
                hvd.init()
                self.value = base + scale * hvd.rank()

        def report():
            place = hvd.rank(), hvd.local_rank(), hvd.cross_rank()
            assert place == hvdbind.topology()[::2]
            names = "OMP_NUM_THREADS HOROVOD_GLOO_IFACE HOROVOD_MINE EXTRA CUDA_VISIBLE_DEVICES"
            *values, gpus = map(os.environ.get, names.split())
            return place, hvd.engine_name(), values, sorted(gpus.split(","))

        job = RayExecutor(
            settings, num_hosts=2, num_workers_per_host=2, cpus_per_worker=2, use_gpu=True
        )
        job.start(Trainer, [100], dict(scale=10), extra_env_vars=dict(EXTRA=5))
        places = [(0, 0, 0), (1, 1, 0), (2, 0, 1), (3, 1, 1)]
        same = "gloo", ["2", "{CABLE}", "a $b", "5"], ["0", "1"]
        assert job.run(report) == [(place, *same) for place in places]
        hosts = job.run(socket.gethostname)
        assert hosts[0] == hosts[1] != hosts[2] == hosts[3]
        summed = lambda t: hvd.allreduce(np.full(99_999, t.value), op=hvd.Sum)[-1]
        assert job.execute(summed) == [460] * 4
        assert job.execute_single(lambda trainer: trainer.value) == 100
        pending = job.run_remote(lambda a, b: a * hvd.rank() + b, [2], dict(b=1))
        assert ray.get(pending) == [1, 3, 5, 7]
        job.shutdown()
        """,
        HOROVOD_MINE="a $b",
    )


def test_workers_by_count_under_the_alias_and_a_dead_one(driver):
    driver(
        """
        hvdbind.alias_horovod()
        import horovod.ray

        def start():
            import horovod.common
            horovod.common.init()
            return hvd.engine_name(), hvd.allgather_object(hvd.rank())

        job = horovod.ray.RayExecutor(settings, num_workers=2)
        job.start()
        assert job.run(start) == [("shm", [0, 1])] * 2
        with pytest.raises(ray.exceptions.RayActorError):
            job.run(lambda: os._exit(1) if hvd.rank() else hvd.barrier())
        job.shutdown()
        """
    )


def test_what_cannot_be_had(driver):
    driver(
        """
        with pytest.raises(ValueError, match="exactly one of"):
            RayExecutor(settings)
        with pytest.raises(ValueError, match="contradicts use_gpu"):
            RayExecutor(settings, 1, gpus_per_worker=1)
        with pytest.raises(RuntimeError, match="Call start"):
            RayExecutor(settings, 1).run(print)
        hasty = RayExecutor.create_settings(placement_group_timeout_s=0.5)
        with pytest.raises(TimeoutError, match="no room .* 3 x .* host of its own"):
            RayExecutor(hasty, num_hosts=3).start()
        with pytest.raises(ValueError, match="has no network interface eth9"):
            RayExecutor(settings, num_hosts=2).start()
        """,
        HOROVOD_GLOO_IFACE="eth9",
    )
