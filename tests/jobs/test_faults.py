"""Hurting real jobs. MPI's launchers end a job at once when a rank dies, so less is said there."""

import re
import signal
import time

import psutil
import pytest

from harness.forks import preloaded
from harness.programs import START, Programs, eventually, is_alive, launcher

without_mpi = pytest.mark.engines("shm", "gloo")
# Rank 1 notes the time and goes, while all are in the middle of large ops.
HURT = """
    import ctypes, pathlib, signal
    def go(*_):
        pathlib.Path("gone").write_text(repr(time.time()))
        {how}
    hvd.init()
    large, rank = np.empty(1 << 22), hvd.rank()
    if rank == 1:
        signal.signal(signal.SIGALRM, go)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
    try:
        while True:
            large[:] = rank
            assert (hvd.allreduce_(large, name="large", op=hvd.Sum)[::999] == 3).all()
    except hvd.HorovodInternalError as error:
        print(f"told after {{time.time() - float(pathlib.Path('gone').read_text()):.2f}} s:", error)
        raise
    """


@without_mpi
@pytest.mark.parametrize(
    ("how", "status", "last_words"),
    [
        ("os.kill(os.getpid(), 9)", 137, "rank 1 failed first: it was ended by signal 9 (Killed)."),
        pytest.param(
            *("ctypes.string_at(0)", 139, "it was ended by signal 11 (Segmentation fault)."),
            marks=pytest.mark.engines("shm"),  # to a transport it is the same as a kill
        ),
        ("raise KeyError('the cause')", 1, "KeyError: 'the cause'"),
    ],
    ids=["killed", "crashes", "raises"],
)
def test_a_rank_that_goes_is_named_at_once(job, programs, how, status, last_words):
    ran = job(3, HURT.format(how=how), status=status)
    assert time.time() - float((programs.folder / "gone").read_text()) < 5
    told = re.findall(r"told after ([\d.]+) s: allreduce 'large' needs rank 1,", ran.stdout)
    assert len(told) == 2 and max(map(float, told)) < 1, ran.stdout
    assert any(last_words in line for line in ran.stderr.splitlines()[-2:]), ran.stderr


@pytest.mark.engines("gloo")
def test_all_ops_name_the_dead_rank_however_long_its_transfer_takes_to_abandon(job):
    source = """
        import psutil, signal, threading
        from hvdbind.transports.gloo import GlooLibrary
        close = GlooLibrary.close
        GlooLibrary.close = lambda library: (time.sleep(0.5), close(library))
        hvd.init()
        def submit(name): return hvd.allreduce_async(np.ones(1 << 20), name=name)
        victim = psutil.Process(hvd.broadcast_object(os.getpid(), 1))
        first = submit("both" if hvd.rank() else "only here")
        hvd.barrier()
        if hvd.rank():
            victim.suspend()
        while victim.status() != "stopped":
            time.sleep(0.01)
        threading.Timer(0.3, victim.kill).start()
        for handle in submit("both"), first:
            with pytest.raises(hvd.HorovodInternalError) as caught:
                hvd.synchronize(handle)
            print(caught.value)
        """
    told = job(2, source, status=137).stdout.splitlines()
    assert len(told) == 2 and all(re.search("rank 1(, which)? has died", text) for text in told)


@pytest.mark.engines("mpi", "openmpi")
@pytest.mark.parametrize(
    ("how", "message"),
    [("os.kill(os.getpid(), 9)", "ignal 9"), ("raise KeyError('the cause')", "the cause")],
    ids=["killed", "raises"],
)
def test_a_rank_that_goes_ends_an_mpi_job(job, how, message):
    ran = job(3, HURT.format(how=how), status=None)
    assert message in ran.stdout + ran.stderr


# One job goes through all the faults that it can survive. Stopped ranks go on once a report is out.
SURVIVOR = """
import logging, psutil, signal, threading
from harness.clock import hurrying
pair = hvd.ProcessSet([0, 1])
hvd.init(process_sets=[pair])
rank, pids = hvd.rank(), hvd.allgather_object(os.getpid())
timers = []

def on_report(record):
    if f"'{name}'" in record.getMessage():  # after time enough for a second report
        timers.append(threading.Timer(linger, lambda: [os.kill(p, signal.SIGCONT) for p in pids]))
        timers[-1].start()
    return True
logging.getLogger("hvdbind").addFilter(on_report)

def submit():
    return hvd.allreduce_async(np.full(1 << 20, rank + 1), name=name, op=hvd.Sum)
def here(handle): return hvd.synchronize(handle)
def there(handle): return hvd.synchronize(handle)

for name, early, stopped, linger in [
    ("late", [0, 2], [1], 0.7),
    ("lowest stopped", [0], [0, 1], 0),
    ("in transfer", [1], [1], 0.7),
    ("lowest stopped in transfer", [0, 1], [0, 1], 0),
]:
    hvd.barrier()
    handle = submit() if rank in early else None
    hvd.barrier()  # so the early ones are announced
    if rank in stopped:
        os.kill(os.getpid(), signal.SIGSTOP)
    elif not handle:
        while any(psutil.Process(pids[r]).status() != "stopped" for r in stopped):
            time.sleep(0.01)
    with hurrying():
        assert (there if rank else here)(handle or submit())[-1] == 6
    for timer in timers:
        timer.join()
print("stalls survived")
if rank == 2:
    sys.exit()
with pytest.raises(hvd.HorovodInternalError) as caught:
    hvd.allreduce(np.ones(1), name="x")
print(caught.value)

ours, theirs = "ab" if rank else "ba"
def call(name): return hvd.allreduce(np.array(rank + 1), name=name, op=hvd.Sum, process_set=pair)
with hurrying(), pytest.raises(hvd.HorovodInternalError) as caught:
    call(ours)
print(caught.value)
if rank:
    threading.Timer(0.8, call, [theirs]).start()
with hurrying():
    assert call(ours) == 3 and (rank or call(theirs) == 3)
print("no false deadlock")

for number in range(20):
    hvd.allreduce_async_(np.ones(1 << 20), name=f"{number}.{number % 2 and rank}", process_set=pair)
"""


@pytest.fixture(scope="module")
def survivor(request, tmp_path_factory):
    engine = request.config.getoption("--engine")
    folder = tmp_path_factory.mktemp("survivor")
    with Programs(folder, engine, preloaded("numpy", engine)) as programs:
        return programs.job(3, START + SURVIVOR)


def reports_of(name, ran):
    return [line for line in ran.stderr.splitlines() if f"allreduce '{name}'" in line]


@pytest.mark.parametrize(
    ("name", "missing"),
    [
        ("late", "1"),
        ("lowest stopped", "1"),
        ("in transfer", "1"),
        ("lowest stopped in transfer", "[01]"),
    ],
)
def test_a_stall_is_reported_once_whoever_is_stopped_and_the_job_goes_on(survivor, name, missing):
    (report,) = reports_of(name, survivor)
    expected = f"stalled for 60 s: waiting for rank {missing} in allreduce '{name}'; called by rank"
    assert re.search(expected, report)
    assert survivor.stdout.count("stalls survived") == 3


def test_a_stall_report_gives_each_caller(survivor):
    (report,) = reports_of("late", survivor)
    assert re.search("rank 0 at .*program.py:19 in here; .* 2 at .*program.py:20 in there", report)


def test_a_rank_that_exits_early(survivor):
    assert survivor.stdout.count("allreduce 'x' needs rank 2, which has shut down or exited") == 2


def test_a_certain_deadlock_is_an_error_and_an_uncertain_one_is_not(survivor):
    error = r"Deadlock: rank 0 is at .*:\d+ in call, waiting for rank 1 in allreduce 'b'; rank 1 is"
    assert len(re.findall(error, survivor.stdout)) == 2
    assert survivor.stdout.count("no false deadlock") == 2


def test_exit_with_ops_in_flight_is_quiet(survivor):
    of_a_stall = re.compile(r'waiting for|:Rank \d is |:  File "')
    assert not [line for line in survivor.stderr.splitlines() if not of_a_stall.search(line)]


def test_a_stall_can_end_the_job_and_the_stopped_rank(job, programs):
    source = """
        import psutil, signal
        from harness.clock import hurrying
        hvd.init()
        def submit(): return hvd.allreduce_async(np.ones(1 << 20), name="late")
        handle = hvd.rank() and submit()
        _, pid = hvd.allgather_object(os.getpid())
        if hvd.rank():
            open(f"{pid}.pid", "w").close()
            os.kill(pid, signal.SIGSTOP)
        while psutil.Process(pid).status() != "stopped":
            time.sleep(0.01)
        with hurrying():
            hvd.synchronize(submit())
        """
    ran = job(2, source, status=None, HOROVOD_STALL_SHUTDOWN_TIME_SECONDS="80")
    assert "SHUTDOWN_TIME_SECONDS: waiting for rank 1 in allreduce 'late'" in ran.stderr
    eventually(lambda: not is_alive(*programs.pids(1)), 5)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "SIGKILL"])
def test_a_signal_to_the_launcher_ends_a_busy_job(programs, number):
    source = """
hvd.init()
open(f"{os.getpid()}.pid", "w").close()
while True:
    hvd.allreduce(np.ones(1 << 20))
"""
    process = programs.start([*launcher(programs.engine, 2), *programs.script(START + source)])
    ranks = programs.pids(2)
    family = ranks + [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
    process.send_signal(number)
    eventually(lambda: not any(map(is_alive, family)), seconds=5)


@pytest.mark.parametrize("call", ["hvd.send(np.ones(1), peer)", "hvd.recv(peer)"])
def test_two_ranks_that_both_send_or_both_receive_are_named(job, call):
    source = f"""
        from harness.clock import hurrying
        hvd.init()
        peer = 1 - hvd.rank()
        both = "Deadlock: rank 0 .* waiting for rank 1 in send .* rank 1 .* waiting for rank 0"
        with hurrying(), pytest.raises(hvd.HorovodInternalError, match=both):
            {call}
        hvd.barrier()
        if hvd.rank():
            os._exit(0)
        with pytest.raises(hvd.HorovodInternalError, match="from rank . to rank .* needs rank 1"):
            {call}
        """
    job(2, source)
