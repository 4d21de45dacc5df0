"""A JaxState on disk."""

from harness.durable import interrupt_and_resume

SOURCE = """
    import jax, jax.numpy as jnp, optax, hvdbind.jax as hvd
    from harness.durable import end_if_due
    hvd.init()
    optimizer = hvd.DistributedOptimizer(optax.sgd(1.0, momentum=1.0))
    params, count, own = {"w": jnp.zeros(2)}, jax.new_ref(0), jax.new_ref(hvd.rank())
    state = hvd.elastic.JaxState(params=params, slots=optimizer.init(params), count=count, own=own)
    state.mark_local("own")

    @hvd.elastic.run
    def train(state):
        print("from step", count[...])
        while count[...] < 5:
            grads = {"w": jnp.full(2, -hvd.rank() - 0.5)}
            updates, state.slots = optimizer.update(grads, state.slots)
            state.params = optax.apply_updates(state.params, updates)
            count[...], own[...] = count[...] + 1, 3 * own[...] + 1
            end_if_due(int(count[...]))
            state.commit()

    train(state)
    assert state.params["w"].tolist() == [15, 15] and own[...] == 243 * hvd.rank() + 121
    """


def test_pytrees_and_shared_and_local_references_are_resumed(programs):
    assert interrupt_and_resume(programs, SOURCE, (2, 2)).count("from step 3") == 2
