import gc

import numpy as np
import pytest
from support import ADDED_TYPES, NUMPY_TYPES, assert_same, baseline_stats, random_array

import ferry

needs_dlpack_1 = pytest.mark.skipif(
    np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="NumPy has DLPack 1 since 2.1"
)


class OnlyDLPack:
    def __init__(self, array):
        self.array = array
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, **options):
        self.stream = options["stream"]
        return self.array.__dlpack__(**options)


class OldDLPack(OnlyDLPack):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


class OnlyCudaInterface:
    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = array.__cuda_array_interface__ | changes


@pytest.mark.parametrize("dtype", NUMPY_TYPES + ADDED_TYPES)
def test_arrays_cross_each_protocol(dtype):
    x = random_array(np.random.default_rng(1), (5, 6), dtype)
    gpu = ferry.to_device(x)[::-1, 1::2]
    for wrapper in [OnlyDLPack, OldDLPack] + [OnlyCudaInterface] * (dtype in NUMPY_TYPES):
        assert_same(ferry.to_host(wrapper(gpu)), x[::-1, 1::2])
    assert hasattr(gpu, "__cuda_array_interface__") == (dtype in NUMPY_TYPES)


@pytest.mark.parametrize("kind", ["host", "pinned"])
@pytest.mark.parametrize("borrow", [np.asarray, np.from_dlpack])
def test_numpy_shares_host_memory_and_keeps_it_alive(kind, borrow):
    own = ferry.empty((2, 3), "int16", kind=kind)
    shared = borrow(own.T)
    ferry.copy(np.arange(6, dtype="i2").reshape(2, 3), own)
    del own
    gc.collect()
    assert shared.tolist() == [[0, 3], [1, 4], [2, 5]]
    assert borrow(ferry.empty((3, 0), kind=kind)).shape == (3, 0)


def test_an_unused_capsule_gives_its_memory_back():
    before = baseline_stats().device_in_use
    capsule = ferry.empty(2**20).__dlpack__(max_version=(1, 0))
    assert ferry.stats().device_in_use > before
    del capsule
    ferry.trim()
    assert ferry.stats().device_in_use == before


@needs_dlpack_1
def test_a_producer_is_told_the_stream_and_its_flags_are_heeded():
    side = ferry._core.Stream(0)
    producer = OnlyDLPack(ferry.empty(3))
    ferry.to_host(producer, stream=side)
    assert producer.stream == side.handle
    ferry.to_host(producer)
    assert producer.stream == 1
    with pytest.raises(ValueError, match="read-only"):
        ferry.copy(np.ones(1, "u1"), OnlyDLPack(np.frombuffer(b"x", "u1")))
    gpu = ferry.empty(1)
    frozen = OnlyCudaInterface(gpu, data=(gpu.__cuda_array_interface__["data"][0], True))
    with pytest.raises(ValueError, match="read-only"):
        ferry.copy(np.ones(1, "f4"), frozen)


@pytest.mark.parametrize("protocol", ["dlpack", "interface", "named stream"])
def test_a_consumer_sees_a_copy_that_is_still_in_flight(protocol):
    side = ferry._core.Stream(0)
    source = ferry.empty(2**24, "int32", kind="pinned", like=np)
    source[:] = 7
    target = ferry.to_device(np.zeros(2**24, "i4"))
    early = OnlyCudaInterface(target[-1], stream=side.handle)
    transfer = ferry.copy_async(source, target, stream=side)
    wrappers = {
        "dlpack": OnlyDLPack,
        "interface": OnlyCudaInterface,
        "named stream": lambda _: early,
    }
    assert ferry.to_host(wrappers[protocol](target[-1])) == 7
    transfer.wait()


@needs_dlpack_1
def test_device_memory_reaches_the_host_only_by_a_copy():
    gpu = ferry.to_device(np.arange(3))
    with pytest.raises(TypeError, match="to_host"):
        np.asarray(gpu)
    with pytest.raises(BufferError):
        gpu.__dlpack__(dl_device=(1, 0), copy=False)
    with pytest.raises(ValueError, match="stream 0"):
        gpu.__dlpack__(stream=0)
    assert np.from_dlpack(gpu, device="cpu").tolist() == [0, 1, 2]


def test_slicing_refuses_what_numpy_refuses():
    gpu = ferry.empty((2, 3))
    assert gpu[None, ..., -1].shape == (1, 2)
    for key in (2, (0, 0, 0), (..., ...)):
        with pytest.raises(IndexError):
            gpu[key]
    with pytest.raises(TypeError, match="src_index"):
        gpu[[0, 1]]


@pytest.mark.parametrize(
    "scalar", [np.datetime64("2020-01-01"), np.timedelta64(1, "s"), np.str_("a"), np.void(b"ab")]
)
def test_a_scalar_is_refused_as_an_array_of_its_type_is(scalar, tmp_path):
    with pytest.raises(TypeError) as expected:
        ferry.to_host(np.array([scalar]))
    for use in (
        ferry.to_host,
        ferry.to_device,
        lambda x: ferry.copy(x, np.zeros(8, "u1")),
        lambda x: ferry.save(tmp_path / "a.npy", x),
    ):
        with pytest.raises(TypeError) as caught:
            use(scalar)
        assert str(caught.value) == str(expected.value)


@pytest.mark.parametrize("dtype", NUMPY_TYPES + ADDED_TYPES)
def test_a_scalar_keeps_its_type_and_is_no_destination(dtype):
    x = np.ones((), dtype)
    assert_same(ferry.to_host(x[()]), x)
    with pytest.raises(ValueError, match="read-only"):
        ferry.copy(x, x[()])


@pytest.mark.parametrize("address", [0, 16])
def test_a_null_address_is_refused(address):
    freed = OnlyCudaInterface(ferry.empty(3), data=(address, False))
    for use in (ferry.to_host, lambda x: ferry.copy(np.ones(3, "f4"), x)):
        with pytest.raises(ValueError, match="null"):
            use(freed)


def test_a_pinned_array_is_still_offered_as_pinned_on_request():
    own = ferry.empty(3, kind="pinned")

    class AsPinned(OnlyDLPack):
        def __dlpack__(self, **options):
            return own.__dlpack__(dl_device=(3, 0), copy=False)

    assert np.shares_memory(np.from_dlpack(AsPinned(own)), np.asarray(own))
