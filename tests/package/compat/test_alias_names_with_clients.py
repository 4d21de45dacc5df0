"""The helpers that programs take from Horovod's bindings, beside the documented API."""

import sys

PROGRAM = """
    import tensorflow as tf, horovod.tensorflow as hvd, horovod.torch
    from horovod.tensorflow import elastic, mpi_ops
    from horovod.tensorflow.util import refs_to_vars, vars_to_refs
    from horovod.torch.mpi_ops import Compression, handle_average_backwards_compatibility

    assert elastic.HorovodInternalError is horovod.common.exceptions.HorovodInternalError
    assert Compression is horovod.torch.Compression and hvd._executing_eagerly()
    assert hvd.gpu_available("tensorflow") == bool(tf.config.list_physical_devices("GPU"))
    assert hvd.check_num_rank_power_of_2(4) and not mpi_ops.check_num_rank_power_of_2(6)
    assert hvd.split_list([1, 2, 3], 2) == [[1, 2], [3]]
    assert handle_average_backwards_compatibility(None, False) == hvd.Sum
    assert hvd.handle_average_backwards_compatibility(None, None) == hvd.Average
    a, b = tf.Variable(1.0), tf.Variable(2.0)
    first, (second,) = refs_to_vars(*{vars_to_refs([a, [b]])})
    assert first is a and second is b
    """


def test_the_bindings_have_horovods_helpers_under_the_alias(programs):
    programs.run([sys.executable, "-m", "hvdbind", "--as-horovod", programs.script(PROGRAM)[1]])
