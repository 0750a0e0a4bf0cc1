"""One of two processes that share tables: `python -m tests.tables.two_processes PORT RANK`."""

import sys

import jax

from tests.core.meshes import join_two_processes


def main(port, rank):
    join_two_processes(port, rank)
    # Importing these creates the devices, which must happen after joining.
    import jax_ascend_ops as jao
    from tests.support import assert_matches
    from tests.tables.support import ALIKE, CLOSE

    def train(tables):
        optimizer, outputs = jao.optim.rowwise_adagrad(0.25), []
        state = optimizer.init(tables)
        for seed in range(2):
            cotangent, *batch = ALIKE.batch(seed)
            outputs.append(tables.lookup(*batch))
            tables, state = optimizer.step(tables, state, cotangent, *batch, donate=True)
        return outputs, jax.tree.leaves((tables, state))

    y, arrays = train(ALIKE.make(mesh=jax.make_mesh((2,), ("rows",)), axis_name="rows"))
    expected_y, expected_arrays = train(ALIKE.make())
    assert_matches(y, expected_y, CLOSE)
    for array, expected in zip(arrays, expected_arrays, strict=True):
        (shard,) = array.addressable_shards
        assert shard.data.shape[:1] in ((), (24,))
        assert_matches(shard.data, jax.device_get(expected)[shard.index], CLOSE)
    print(f"{len(y)} steps agree")
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
