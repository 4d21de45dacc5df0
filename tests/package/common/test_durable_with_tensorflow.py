"""A TensorFlowState on disk."""

from harness.durable import interrupt_and_resume

SOURCE = """
    import tensorflow as tf, hvdbind.tensorflow as hvd
    from harness.durable import end_if_due
    hvd.init()
    weight = tf.Variable(float(hvd.rank()))
    own = tf.Variable([float(hvd.rank())] * (hvd.rank() + 1))
    state = hvd.elastic.TensorFlowState([weight, own], own=own, step=0)
    state.mark_local("own")

    @hvd.elastic.run
    def train(state):
        print("from step", state.step)
        while state.step < 5:
            weight.assign(2 * weight + hvd.allreduce(tf.constant(hvd.rank() + 0.5)))
            own.assign(3 * own + 1)
            state.step += 1
            end_if_due(state.step)
            state.commit()

    train(state)
    assert weight.numpy() == 31 and (own.numpy() == 243 * hvd.rank() + 121).all()
    """


def test_shared_and_local_variables_are_resumed(programs):
    assert interrupt_and_resume(programs, SOURCE, (2, 2)).count("from step 3") == 2
