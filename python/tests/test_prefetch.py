import gc
import itertools
import threading
import time
import weakref

import numpy as np
import pytest
from support import baseline_stats

import ferry


def uploaders():
    return [thread for thread in threading.enumerate() if thread.name == "ferry.prefetch"]


def test_batches_arrive_in_order_from_a_loader_that_reuses_its_buffer():
    def loader():
        reused = np.empty(300_000)
        for step in range(9):
            reused[:] = step
            yield {"x": reused, "step": step, "names": np.array(["a"]), "path": b"p"}

    batches = list(ferry.prefetch(loader(), dtype="float32"))
    assert [batch["step"] for batch in batches] == list(range(9))
    for batch in batches:
        assert (batch["x"].kind, batch["x"].dtype) == ("device", np.float32)
        assert (ferry.to_host(batch["x"]) == batch["step"]).all()
        assert (batch["names"][0], batch["path"]) == ("a", b"p")


def test_values_that_hold_no_array_pass_through():
    values = [None, 0, "text", [1, 2], {}]
    assert list(ferry.prefetch(values)) == values


def test_the_loaders_exception_comes_after_its_batches():
    def loader():
        yield np.zeros(1)
        raise KeyError("lost")

    batches = ferry.prefetch(loader())
    assert next(batches).shape == (1,)
    with pytest.raises(KeyError, match="lost"):
        next(batches)
    assert not uploaders()


def test_it_stays_only_depth_ahead_and_leaving_early_frees_everything():
    before = baseline_stats().device_in_use
    drawn = []
    loader = (drawn.append(step) or np.zeros(2**20) for step in itertools.count())
    for _ in ferry.prefetch(loader, depth=3):
        while len(drawn) < 4:
            time.sleep(0.01)
        # The delay stands for a slow step, during which no fifth batch may be drawn. The test
        # passes whatever its length.
        time.sleep(0.1)
        break
    del _
    assert len(drawn) == 4
    assert not uploaders()
    ferry.trim()
    assert ferry.stats().device_in_use == before


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(ValueError, match="at least 1"):
        ferry.prefetch([], depth=0)
    with pytest.raises(ValueError, match="device 99"):
        ferry.prefetch([], device=99)
    with pytest.raises(TypeError, match="iterable"):
        ferry.prefetch(5)


@pytest.mark.parametrize("batches_left", [0, 100])
def test_an_object_that_holds_its_own_prefetch_is_released(batches_left):
    class Trainer:
        def __init__(self):
            self.it = ferry.prefetch(self.batches())

        def batches(self):
            for _ in range(1 + batches_left):
                yield np.zeros(2**20)
            raise KeyError(self)

    before = baseline_stats().device_in_use
    trainer = Trainer()
    next(trainer.it)
    alive, threads = weakref.ref(trainer), uploaders()
    del trainer
    # Nothing can be collected while the thread is still inside the loader.
    for _ in range(600):
        gc.collect()
        for thread in threads:
            thread.join(0.05)
        if alive() is None and not uploaders():
            break
    assert (alive(), uploaders()) == (None, [])
    ferry.trim()
    assert ferry.stats().device_in_use == before
