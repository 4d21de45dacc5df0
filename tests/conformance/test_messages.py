"""sendrecv and `like`, and messages in compiled code. In the mixed case, rank 1 stays eager."""

import tempfile

import numpy as np
import pytest

from harness.gradients import gradient_of
from harness.inputs import dtypes, everyone, process_sets, total

with_pairs = pytest.mark.min_ranks(2)
differentiating = pytest.mark.frameworks("torch", "cuda", "tensorflow", "jax")
compiling = pytest.mark.frameworks("torch", "tensorflow", "jax")


def ring(hvd):
    if hvd.engine_name() == "horovod" and hvd.size() > 2:
        pytest.skip("Horovod needs a set of each two")
    return (hvd.rank() + 1) % hvd.size(), (hvd.rank() - 1) % hvd.size()


def chain(hvd):
    after, before = ring(hvd)
    return after or None, before if hvd.rank() else None


def compilers(hvd, fw, torch_backends=("aot_eager",)):
    """Each way in which the framework compiles, as a decorator."""
    if fw.name == "jax":
        return [fw.jax.jit]
    if fw.name == "tensorflow":
        from hvdbind.tensorflow.compiled import obstacle

        choices = [False] if obstacle() else [False, True]
        return [fw.tf.function(jit_compile=choice, autograph=False) for choice in choices]
    if fw.torch.__version__ < "2.10":
        pytest.skip("this torch cannot order custom ops")
    fw.torch.compiler.reset()
    return [fw.torch.compile(backend=backend, fullgraph=True) for backend in torch_backends]


def mixed(hvd, compiler, function):
    return function if hvd.rank() == 1 else compiler(function)


def test_a_ring_and_a_chain_of_any_size(hvd, fw):
    rank, (after, before) = hvd.rank(), ring(hvd)
    cases = [(dtype, (2, 3)) for dtype in dtypes(hvd, fw)] + [("float32", (300_001,))]
    cases += [("int32", shape) for shape in [(), (0, 2)] if fw.name != "mxnet"]
    for dtype, shape in cases:
        values = everyone(hvd, shape, dtype)
        own = fw.tensor(values[rank], dtype)
        around, along = hvd.sendrecv(own, after, before), hvd.sendrecv(own, *chain(hvd), name="a")
        fw.check(around, values[before])
        fw.check(along, values[before] if rank else np.zeros(shape))
        fw.check(kept := hvd.sendrecv(own, rank, rank), values[rank])
        assert kept is not own
        assert {fw.dtype(around), fw.dtype(along), fw.dtype(kept)} == {dtype}


@with_pairs
def test_sendrecv_pairs_with_send_and_recv(hvd, fw):
    (after, before), own = ring(hvd), fw.tensor([hvd.rank()], "int32")
    if hvd.rank() == 0:
        hvd.send(own, after)
        fw.check(hvd.synchronize(hvd.recv_async(before, like=own)), [before])
    else:
        fw.check(hvd.sendrecv(own, after, before), [before])


@pytest.mark.native
@with_pairs
def test_mistakes_are_named_and_the_next_messages_are_in_step(hvd, fw):
    rank, (after, before) = hvd.rank(), ring(hvd)
    own = fw.tensor([rank, rank], "int32")
    with pytest.raises(ValueError, match="source_rank must be None or one of the global ranks"):
        hvd.sendrecv(own, after, -1)
    with pytest.raises(ValueError, match="itself only if it also receives from itself"):
        hvd.sendrecv(own, rank, before)
    with pytest.raises(TypeError, match="source_rank must be an integer"):
        hvd.recv(None, like=own)
    sending = hvd.send_async(own, after)
    with pytest.raises(ValueError, match=r"sent int32\[2\] .* recv has float32\[2\] as its `like`"):
        hvd.recv(before, like=fw.tensor([0, 0], "float32"))
    hvd.synchronize(sending)
    with pytest.raises(ValueError, match=rf"Rank {before} has sent int32\[{before + 1}\]"):
        hvd.sendrecv(fw.tensor([1] * (rank + 1), "int32"), after, before)
    if rank == 0:
        with pytest.raises(TypeError):
            hvd.sendrecv(object(), after, before)
    elif 0 in (after, before):
        with pytest.raises(fw.failure, match="failed on rank 0: TypeError"):
            hvd.sendrecv(own, after, before)
    else:
        hvd.sendrecv(own, after, before)
    fw.check(hvd.sendrecv(own + 10, after, before), [before + 10] * 2)


# A halo exchange. Each rank has some rows of a field, which takes steps of a nonlinear stencil.

ROWS, STEPS = 3, 2


def stencil(fw, above, rows, below):
    join = fw.jax.numpy.concatenate if fw.name == "jax" else None
    join = join or (fw.tf.concat if fw.name == "tensorflow" else fw.torch.cat)
    padded = join([above, rows, below], 0)
    return rows + padded[:-2] * rows / 4 - padded[2:] / 2


def check_halo(hvd, fw, prepare, is_ring):
    """Against the same steps on the whole field, with no message. Every rank has its own loss."""
    after, before = ring(hvd) if is_ring else chain(hvd)
    own = slice(ROWS * hvd.rank(), ROWS * (hvd.rank() + 1))
    field, weights = np.random.default_rng(0).normal(size=(2, ROWS * hvd.size(), 2))
    own_weights = fw.tensor(weights[own])

    def in_parts(rows):
        for _ in range(STEPS):
            above = hvd.sendrecv(rows[-1:], after, before)
            below = hvd.sendrecv(rows[:1], before, after)
            rows = stencil(fw, above, rows, below)
        return rows * own_weights

    def whole(rows):
        for _ in range(STEPS):
            rows = stencil(fw, rows[-1:] * is_ring, rows, rows[:1] * is_ring)
        return rows * fw.tensor(weights)

    values = fw.numpy(whole(fw.tensor(field)))
    grads = fw.numpy(gradient_of(fw, whole, fw.tensor(field)))
    function = prepare(in_parts)
    for _ in range(2):  # the core repeats a compiled message by itself
        fw.check(function(fw.tensor(field[own])), values[own], 1e-12)
        fw.check(gradient_of(fw, function, fw.tensor(field[own])), grads[own], 1e-12)


@differentiating
def test_a_halo_exchange_and_its_gradient_equal_one_process(hvd, fw):
    for is_ring in (1.0, 0.0):
        check_halo(hvd, fw, lambda function: function, is_ring)


@compiling
@pytest.mark.slow
def test_so_do_compiled_ones(hvd, fw):
    for compiler in compilers(hvd, fw):
        check_halo(hvd, fw, compiler, 0.0)
        check_halo(hvd, fw, lambda function, how=compiler: mixed(hvd, how, function), 1.0)


@differentiating
@with_pairs
@pytest.mark.slow
def test_gradients_do_not_swap_when_the_ranks_use_results_in_different_orders(hvd, fw):
    (after, before), is_odd = ring(hvd), hvd.rank() % 2

    def two_fields(x):
        first, second = hvd.sendrecv(x * 2, after, before), hvd.sendrecv(x * 3, after, before)
        return first * 10 + (second + 0 + 0) if is_odd else second + (first * 10 + 0 + 0)

    graphs = compilers(hvd, fw)[:1] if fw.name == "tensorflow" else []
    for function in [two_fields, *(compiler(two_fields) for compiler in graphs)]:
        fw.check(gradient_of(fw, function, fw.tensor([1.0])), [23])


@pytest.mark.frameworks("tensorflow")
@pytest.mark.native
@with_pairs
def test_gradients_that_inner_functions_would_swap_are_an_error(hvd, fw):
    if hvd.rank() > 1:
        return
    tf, peer = fw.tf, 1 - hvd.rank()
    for compiler in compilers(hvd, fw):
        swap = compiler(lambda x: hvd.sendrecv(x, peer, peer))
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(fields := [fw.tensor([1.0]), fw.tensor([2.0])])
            results = list(map(swap, fields))
        fw.check(tape.gradient(results[0], fields[0]), [1])
        with pytest.raises(Exception, match="the gradient of another sendrecv"):
            tape.gradient(results[hvd.rank()], fields[hvd.rank()])


@compiling
@with_pairs
@pytest.mark.slow
def test_compiled_messages_are_kept_and_stay_in_order_with_collectives(hvd, fw):
    rank, (after, before) = hvd.rank(), ring(hvd)
    is_graph = fw.name == "tensorflow"  # whose collectives pair with those of no other kind of code

    def run(x):
        if rank == 0:
            hvd.send(x, after)
            hvd.send(x, after)  # which equals the one before, and has no result
            hvd.send(x * 2, after)
        if rank == 1:
            hvd.recv(0, like=x), hvd.recv(0, like=x)
            x = x + hvd.recv(0, like=x)
        hvd.sendrecv(x * 0, after, before)
        summed = hvd.allreduce(x, op=hvd.Sum, name="sum")  # Horovod would name it after `x`
        return summed, hvd.sendrecv(x, after, before, name="last")

    for compiler in compilers(hvd, fw, ["inductor" if hvd.size() == 2 else "aot_eager"]):
        function = compiler(run) if is_graph or rank != 2 else run
        for scale in (1.0, 10.0, 100.0):
            summed, passed = function(fw.tensor([scale * (rank + 1)], "float32"))
            fw.check(summed, [scale * (total(hvd) + 2)])
            fw.check(passed, [scale * (before + 1 + 2 * (before == 1))])


@compiling
@with_pairs
@pytest.mark.slow
def test_a_compiled_recv_refuses_any_other_message_and_goes_on(hvd, fw):
    ring(hvd)
    right = np.arange(50_000, dtype="float32")
    wrong = [right.astype("int32"), right.reshape(2, -1), right[:1], np.tile(right, 3)]
    for compiler in compilers(hvd, fw):
        receive = compiler(lambda x: hvd.recv(0, like=x))
        for message in [wrong[0], right, right + 1, *wrong, right + 2]:
            if hvd.rank() == 0:
                hvd.send(fw.tensor(message), 1)
            elif hvd.rank() == 1 and any(message is each for each in wrong):
                with pytest.raises(Exception, match=r"recv has float32\[50000\] as its `like`"):
                    fw.numpy(receive(fw.tensor(right)))
            elif hvd.rank() == 1:
                fw.check(receive(fw.tensor(right)), message)
        with pytest.raises(Exception, match=r"recv\(source_rank, like=x\)"):
            compiler(lambda: hvd.recv(0))()


@compiling
@pytest.mark.native
@with_pairs
@pytest.mark.slow
def test_a_gradient_that_a_compiled_message_would_cut_is_refused(hvd, fw):
    peer = 1 - hvd.rank()

    def times_the_peers(x):
        hvd.send(x, peer)
        return x * hvd.recv(peer, like=x)

    for compiler in compilers(hvd, fw) if hvd.rank() < 2 else ():
        own, function = fw.tensor([2.0]), compiler(times_the_peers)
        if fw.name == "jax" or hvd.rank() == 0:
            with pytest.raises(Exception, match="No gradient passes through send and recv"):
                gradient_of(fw, function, own)
        else:
            fw.check(hvd.recv(0), [2])
            hvd.send(own.requires_grad_() if fw.name == "torch" else own, 0)
    hvd.barrier()


@pytest.mark.frameworks("torch")
@with_pairs
@pytest.mark.slow
def test_a_gradient_goes_only_to_a_rank_that_wants_one(hvd, fw):
    rank, (after, before) = hvd.rank(), chain(hvd)

    def shifted(x):
        return hvd.sendrecv(x, after, before) * (rank + 1)

    for function in [shifted, *(compiler(shifted) for compiler in compilers(hvd, fw))]:
        if rank == 0:
            assert not function(fw.tensor([1.0])).requires_grad
        else:
            fw.check(gradient_of(fw, function, fw.tensor([1.0])), [rank + 2 if after else 0])


@pytest.mark.frameworks("torch")
@with_pairs
@pytest.mark.slow
def test_torch_may_end_its_graph_at_a_recv_without_like(hvd, fw):
    if fw.torch.__version__ < "2.2":
        pytest.skip("compiling would end the optimizers' step hooks for the job's later tests")
    ring(hvd)
    fw.torch.compiler.reset()
    if hvd.rank() == 0:
        fw.torch.compile(lambda x: hvd.send(x + 1, 1), backend="eager")(fw.tensor([1, 2]))
    elif hvd.rank() == 1:
        scaled = fw.torch.compile(lambda x: hvd.recv(0) * x, backend="eager")
        fw.check(scaled(fw.tensor([10])), [20, 30])


@pytest.mark.frameworks("jax")
def test_jax_transforms_sendrecv(hvd, fw):
    jax, rank, (after, before) = fw.jax, hvd.rank(), ring(hvd)
    values = everyone(hvd, (2, 3), "float64")
    own = fw.tensor(values[rank])

    def shift(x):
        return hvd.sendrecv(x, after, before)

    def with_a_boundary(x):
        arrived = hvd.sendrecv(x, *chain(hvd))
        return (arrived * (rank + 1) if rank else x * 0).sum()

    def in_a_loop(x):
        return jax.lax.scan(jax.checkpoint(lambda x, _: (shift(x) * 2, None)), x, length=3)[0].sum()

    for wrap in (lambda function: function, jax.jit):
        fw.check(wrap(lambda x: jax.jvp(shift, (x,), (x * 2,))[1])(own), values[before] * 2)
        fw.check(wrap(jax.vmap(shift, rank % 2, rank % 2))(own.T if rank % 2 else own),
                 values[before].T if rank % 2 else values[before])  # fmt: skip
        fw.check(wrap(jax.grad(with_a_boundary))(own), np.full((2, 3), (rank + 2) * bool(after)))
        fw.check(wrap(jax.grad(in_a_loop))(own), np.full((2, 3), 8))
    fw.check(jax.jit(jax.hessian(lambda x: shift(x) ** 3))(own[0, 0]), 6 * values[rank, 0, 0])
    if after != rank:
        with pytest.raises(NotImplementedError, match="send cannot run under vmap"):
            jax.vmap(lambda x: hvd.send(x, after))(own)
    if rank == 0 and after:
        hvd.send(own, 1)
    elif rank == 1:
        like = jax.ShapeDtypeStruct(own.shape, own.dtype)
        scaled = jax.checkpoint(lambda x: (jax.numpy.sin(x) * hvd.recv(0, like=like)).sum())
        fw.check(jax.jit(jax.grad(scaled))(own * 0), values[0])  # and it receives only once


@pytest.mark.frameworks("tensorflow")
@pytest.mark.native
@with_pairs
def test_a_saved_function_of_unknown_rows_has_its_messages_and_their_gradient(hvd, fw):
    tf, rank, (after, before) = fw.tf, hvd.rank(), ring(hvd)

    def three_steps(x):
        step = lambda x: [hvd.sendrecv(x, after, before) * 2]  # noqa: E731
        return tf.while_loop(lambda _: True, step, [x], maximum_iterations=3)[0]

    def two_loops(x):
        return three_steps(x * 2) * 10 + three_steps(x * 3)

    for is_for_xla, compiler in enumerate(compilers(hvd, fw)):
        module, signature = tf.Module(), tf.TensorSpec([None], tf.float64)
        module.shift = compiler(lambda x: hvd.sendrecv(x, after, before) * (rank + 1))
        module.shift.get_concrete_function(signature)
        with tempfile.TemporaryDirectory() as folder:
            tf.saved_model.save(module, folder)
            loaded = tf.saved_model.load(folder)
        for rows in (1, 3):
            fw.check(loaded.shift(fw.tensor([float(rank)] * rows)), [before * (rank + 1)] * rows)
        if rank == 0:
            compiler(lambda x: hvd.send(x, 1)).get_concrete_function(signature)(fw.tensor([7.0]))
        elif rank == 1:
            fw.check(hvd.recv(0), [7])
        if not is_for_xla:  # whose gradient cannot be saved, nor taken from outside a loop
            fw.check(gradient_of(fw, loaded.shift, fw.tensor([1.0])), [after + 1])
            fw.check(gradient_of(fw, compiler(two_loops), fw.tensor([1.0])), [8 * 23])
        fw.check(compiler(lambda x: gradient_of(fw, two_loops, x))(fw.tensor([1.0])), [8 * 23])


@compiling
@pytest.mark.native
@pytest.mark.min_ranks(3)
@pytest.mark.slow
def test_a_compiled_message_follows_its_process_set_and_a_join(hvd, fw):
    rank, compiler = hvd.rank(), compilers(hvd, fw)[-1]
    with process_sets(hvd, [0, 2]) as (pair,):
        swap = compiler(lambda x: hvd.sendrecv(x, 2 - rank, 2 - rank, process_set=pair))
        for _ in range(2):
            for step in range(2) if pair.included() else ():
                fw.check(swap(fw.tensor([rank + step], "int32")), [2 - rank + step])
            hvd.join()
        if rank == 0:
            with pytest.raises(Exception, match=r"rank 2 called join"):
                fw.numpy(swap(fw.tensor([0], "int32")))
        hvd.join()
