"""RayExecutor on real Ray: a node on each of two hosts, with GPUs that exist only in its books."""

import secrets
from textwrap import dedent

import pytest

from harness.network import ADDRESSES, CABLE
from harness.programs import Programs, environment
from hvdbind.bootstrap.settings import with_alias

START = """
import json, os, pathlib, socket, sys, time, numpy as np, pytest, ray, hvdbind, hvdbind.numpy as hvd
from hvdbind.ray import RayExecutor
ray.init("auto")
settings = RayExecutor.create_settings(timeout_s=60)
"""
CLUSTER = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_worker_niceness": "0",
    "GLOO_SOCKET_IFNAME": "",
}


@pytest.fixture(scope="module")
def driver(network, tmp_path_factory):
    head = f"{ADDRESSES['alpha']}:6379"
    with Programs(tmp_path_factory.mktemp("ray"), "shm") as programs:

        def add_node(host, *role):
            sizes = ["--num-cpus=4", "--num-gpus=2", f"--object-store-memory={80 << 20}"]
            command = ["ray", "start", "--block", *role, f"--node-ip-address={ADDRESSES[host]}"]
            # A trainer starts its own actors, so the alias must be on for the whole node.
            aliased = with_alias(environment())["PYTHONPATH"]
            node = programs.start(
                # Linux shares the cores among sessions, and each rank of another suite has one.
                ["setsid", *network.on(host), *command, *sizes],
                PYTHONUNBUFFERED="1",
                PYTHONPATH=aliased,
                **CLUSTER,
            )
            assert any(b"--block" in line for line in node.stdout), node.stderr.read()

        def drive(source, grows=False, **variables):
            command = [*network.on("alpha"), *programs.script(START + dedent(source))]
            job = programs.start(command, RAY_ADDRESS=head, **CLUSTER, **variables)
            if grows and any(line == b"grow\n" for line in job.stdout):
                add_node("host3", f"--address={head}")
            programs.finish(job)

        add_node("alpha", "--head", "--include-dashboard=false")
        add_node("beta", f"--address={head}")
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
        trace = pathlib.Path("trace").absolute()
        job.start(Trainer, [100], dict(scale=10), dict(EXTRA=5, HOROVOD_TIMELINE=trace))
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
        job.run(lambda: hvd.allreduce(np.ones(1), name="last"))
        job.shutdown()
        names = [event["name"] for event in json.loads(trace.read_text())]
        assert names.count("allreduce last") == 8
        """,
        HOROVOD_MINE="a $b",
    )


def test_workers_by_count_under_the_alias_with_callbacks_and_failures(driver):
    driver(
        """
        hvdbind.alias_horovod()
        import horovod.ray
        from horovod.ray import ray_logger

        def start():
            import horovod.common
            horovod.common.init()
            return hvd.engine_name(), hvd.allgather_object(hvd.rank())

        job = horovod.ray.RayExecutor(settings, num_workers=2)
        job.start()
        assert job.run(start) == [("shm", [0, 1])] * 2

        def log_and_await_the_driver(answer):
            ray_logger.log(hvd.rank())
            while not os.path.exists(answer):
                time.sleep(0.01)
            ray_logger.log(hvd.rank() + 10)

        heard, answer = [], pathlib.Path("answer").absolute()
        callbacks = [heard.append, lambda _: answer.touch()]
        job.run(log_and_await_the_driver, [answer], callbacks=callbacks)
        job.run(ray_logger.log, ["to nobody"])
        job.execute(lambda _: ray_logger.log(20), callbacks=[heard.append])
        assert sorted(heard) == [0, 1, 10, 11, 20, 20]

        with pytest.raises(ZeroDivisionError):
            job.run(lambda: 1 / 0 if hvd.rank() else time.sleep(0.3))
        assert job.run(hvd.rank) == [0, 1]
        with pytest.raises(ZeroDivisionError):
            job.run(lambda: 1 / 0 if hvd.rank() else hvd.allreduce(np.ones(1)))
        settings.timeout_s = 0.2
        with pytest.raises(RuntimeError, match="1 of 2 ranks are still in the last call"):
            job.run(lambda: hvd.allreduce(np.zeros(1)))
        job.shutdown()
        settings.timeout_s = 60
        job.start()
        job.run(start)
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
        with pytest.raises(ValueError, match="past the limit of 1,000,000"):
            RayExecutor(settings, 4_000_000_000)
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


def test_hosts_are_sought_in_the_callers_placement_group(driver):
    """The group holds every CPU, as that of a trial of Ray Tune may."""
    driver(
        """
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
        hvdbind.alias_horovod()
        from horovod.ray.strategy import create_placement_group

        @ray.remote(num_cpus=0)
        def trial():
            settings.placement_group_timeout_s = 1
            job = RayExecutor(settings, num_hosts=2, cpus_per_worker=4)
            job.start()
            try:
                return job.run(socket.gethostname)
            finally:
                job.shutdown()

        group, bundles = create_placement_group(dict(CPU=4), 2, 60, "STRICT_SPREAD")
        assert bundles == group.bundle_specs
        in_the_group = trial.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group))
        assert sorted(ray.get(in_the_group.remote())) == ["alpha", "beta"]
        """
    )


def test_ray_trains_horovod_trainer(driver):
    driver(
        """
        hvdbind.alias_horovod()
        from ray.train import RunConfig, ScalingConfig
        from ray.train.horovod import HorovodTrainer

        def loop():
            import horovod.torch as hvd, ray.train
            from harness.torch_training import assert_same_weights, train, twins
            hvd.init()
            ours, reference = twins(hvd)
            for twin in (ours, reference):
                train(*twin)
            assert_same_weights(ours, reference)
            assert hvd.rank() == ray.train.get_context().get_world_rank()
            ray.train.report(dict(size=hvd.size(), hosts=hvd.cross_size()))

        scaling = ScalingConfig(num_workers=2, resources_per_worker=dict(CPU=3))
        storage = RunConfig(storage_path=os.getcwd(), verbose=0)
        metrics = HorovodTrainer(loop, scaling_config=scaling, run_config=storage).fit().metrics
        assert (metrics["size"], metrics["hosts"]) == (2, 2)
        """,
        RAY_TRAIN_V2_ENABLED="0",
    )


def test_an_elastic_executor_with_hosts_of_its_own_and_its_errors(driver):
    driver(
        f"""
        hvdbind.alias_horovod()
        from horovod.ray import ElasticRayExecutor
        from horovod.ray.elastic_v2 import TestDiscovery
        from horovod.runner.elastic.discovery import FixedHosts

        changing = TestDiscovery(min_hosts=1, max_hosts=2, change_frequency_s=0, cpus_per_worker=2)
        offers = [list(changing.find_available_hosts_and_slots().values()) for _ in range(4)]
        assert offers == [[2, 2], [2], [2, 2], [2]]

        def work():
            hvd.init()
            return hvd.rank(), hvd.size(), os.environ["EXTRA"]

        def fail():
            hvd.init()
            raise KeyError("no such column")

        rules = ElasticRayExecutor.create_settings(min_np=2, elastic_timeout=1, timeout_s=60)
        rules.discovery = FixedHosts({{"{ADDRESSES["beta"]}": 2}})
        job = ElasticRayExecutor(rules, env_vars=dict(EXTRA=5), override_discovery=False)
        job.start()
        assert job.run(work) == [(0, 2, "5"), (1, 2, "5")]
        with pytest.raises(KeyError, match="no such column"):
            job.run(fail)
        rules.discovery.set({{}})
        with pytest.raises(TimeoutError, match="there are 0 slots"):
            job.run(work)
        """
    )


def test_an_elastic_job_loses_an_actor_and_gains_a_node(driver):
    """It comes last, since it leaves the cluster larger. A node has room for one worker."""
    driver(
        """
        from harness.resizing import rows_for
        from hvdbind.ray import ray_logger
        from hvdbind.common import elastic
        SIZES = [2, 2, 3, 3, 2, 2]

        def gradient(weights, step, rank, size):
            rows = rows_for(step, rank, size)
            return rows.T @ (rows @ weights - 1) / len(rows)

        @elastic.run
        def train(state):
            while (step := state.step) < len(SIZES):
                if hvd.size() > SIZES[step] and hvd.rank() == 0:
                    ray_logger.log(ray.get_runtime_context().current_actor)
                elif hvd.size() < SIZES[step] and hvd.rank() == 0:
                    ray_logger.log("grow")
                while hvd.size() != SIZES[step]:
                    time.sleep(0.1)
                    state.check_host_updates()
                own = gradient(state.weights, step, hvd.rank(), hvd.size())
                state.weights, state.step = state.weights - 0.1 * hvd.allreduce(own), step + 1
                state.commit()

        def work(length):
            hvd.init()
            start = dict(weights=np.zeros(length), step=0)
            train(state := elastic.ObjectState(hvd.broadcast_object, hvd.rank, **start))
            return state.weights

        def obey(wish):
            print("grow", flush=True) if wish == "grow" else ray.kill(wish)

        job = RayExecutor(settings, min_workers=2, max_workers=3, cpus_per_worker=4)
        job.start()
        results, expected = job.run(work, [4], callbacks=[obey]), np.zeros(4)
        for step in range(len(SIZES)):
            expected -= 0.1 * gradient(expected, step, 0, 1)
        np.testing.assert_allclose(results, [expected] * 2, 1e-6)
        """,
        grows=True,
    )
