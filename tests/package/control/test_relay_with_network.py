"""Relays and a coordinator that are stopped or killed, and a rank that does not read.

On MPI, whose ranks start quickly. Gloo's use them in the same way.
"""

import re

from harness.programs import START, launcher


def run(programs, size, source, **variables):
    return programs.run([*launcher("mpi", size), *programs.script(START + source)], **variables)


def test_a_rank_may_hold_the_gil_for_longer_than_the_link_timeout(programs):
    source = """
import ctypes
hvd.init()
noise = [np.random.default_rng(rank).integers(1 << 60, size=(200, 8000)) for rank in range(2)]
handles = []
for own in noise[hvd.rank()] if hvd.rank() else ():
    handles.append(hvd.allreduce_async(own, name=str(len(handles)), op=hvd.Sum))
    time.sleep(0.003)  # so that each goes by itself, with its data
hvd.barrier()
if hvd.rank():
    ctypes.PyDLL(None).system(b"while [ ! -e done ]; do sleep 0.1; done; sleep 1.6")
    assert all((hvd.synchronize(h) == total).all() for h, total in zip(handles, sum(noise)))
else:  # 12 MB of results then wait for rank 1 to read them
    for number, own in enumerate(noise[0]):
        handles.append(hvd.allreduce_async(own, name=str(number), op=hvd.Sum))
        time.sleep(0.003)
    open("done", "w").close()
    assert all((hvd.synchronize(h) == total).all() for h, total in zip(handles, sum(noise)))
"""
    run(programs, 2, source, HOROVOD_GLOO_TIMEOUT_SECONDS="1")


# Each rank passes for a host. The root is on host0, and host1's relay serves ranks 1 and 5.
HURTING = """
import logging, psutil, signal, socket, threading
from mpi4py import MPI
rank, together = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.barrier
socket.gethostname = lambda: f"host{rank}"
near, far = hvd.ProcessSet([0, 2]), hvd.ProcessSet([1, 5])

def start(**settings):
    hvd.shutdown()
    os.environ.update(settings)
    together()
    earlier = set(psutil.Process().children())
    hvd.init(process_sets=[near, far])
    started = set(psutil.Process().children()) - earlier
    daemons.update({child.cmdline()[-1].split(".")[2]: child for child in started})
    assert total() == 21  # so that the plan is warm

def hurt(host, daemon, number):
    together()
    if rank == host:
        daemons[daemon].send_signal(number)
    together()

def total(**options):
    return hvd.allreduce(np.array(rank + 1), name="x", op=hvd.Sum, **options)

def failing(message):
    return pytest.raises(hvd.HorovodInternalError, match=message)

def go_on(record):
    if "allreduce 'x'" in record.getMessage() and rank == stopped:
        threading.Timer(0.5, daemons["relay"].resume).start()
    return True

daemons = {}
logging.getLogger("hvdbind").addFilter(go_on)
start(HOROVOD_STALL_CHECK_TIME_SECONDS="0.5")
for stopped in (0, 1):
    hurt(stopped, "relay", signal.SIGSTOP)
    assert total() == 21

hurt(0, "coordinator", signal.SIGSTOP)
assert total() == 21
hurt(0, "coordinator", signal.SIGCONT)

hurt(1, "relay", signal.SIGKILL)
with failing("relay on host1"):
    total()
if near.included():
    assert total(process_set=near) == 4

del os.environ["HOROVOD_STALL_CHECK_TIME_SECONDS"]
stopped = None
start()
hurt(0, "relay", signal.SIGKILL)
with failing("the relay on host0 is lost. The relay has ended"):
    total()

start()
hurt(0, "coordinator", signal.SIGKILL)
with failing("The coordinator has ended"):
    time.sleep(0.5)
    total()
"""


def test_a_relay_that_is_stopped_or_killed_is_named_and_other_sets_go_on(programs):
    said = run(programs, 6, HURTING).stderr
    report = r"host(\d), which is stopped or overloaded, in allreduce 'x'; called by ranks? (\d)"
    reports = set(re.findall(report, said))
    assert {("0", "0"), ("0", "5"), ("1", "5")} <= reports, said
    assert reports & {("1", beside) for beside in "0234"} and "waiting for rank" not in said, said


def test_the_shutdown_limit_applies_to_a_stopped_relay(programs):
    source = """
import psutil
from mpi4py import MPI
from harness.clock import hurrying
hvd.init()
relays = [child for child in psutil.Process().children() if "relay" in child.cmdline()[-1]]
MPI.COMM_WORLD.barrier()
for relay in relays:
    relay.suspend()
try:
    MPI.COMM_WORLD.barrier()
    named = "TIME_SECONDS: waiting for the relay on"
    with hurrying(), pytest.raises(hvd.HorovodInternalError, match=named):
        hvd.barrier()
    MPI.COMM_WORLD.barrier()
finally:
    for relay in relays:
        relay.kill()
"""
    run(programs, 2, source, HOROVOD_STALL_SHUTDOWN_TIME_SECONDS="150")
