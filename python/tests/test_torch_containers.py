"""The containers and tensor subclasses of PyTorch's libraries, against their own `.to()`."""

import numpy as np
import pytest
from support import require

import ferry
from ferry import _core

pytestmark = pytest.mark.filterwarnings("error:ferry")


@pytest.fixture(params=["to_host", "to_device", "prefetch"])
def move(request, torch):
    """A function that moves a batch as tensors, and the device where they arrive."""
    if request.param == "to_host":
        return lambda x, **options: ferry.to_host(x, like=torch, **options), "cpu"
    request.getfixturevalue("cuda_torch")
    if request.param == "to_device":
        return lambda x, **options: ferry.to_device(x, like=torch, **options), "cuda:0"
    return lambda x, **options: next(ferry.prefetch([x], like=torch, **options)), "cuda:0"


def assert_copy(result, original, device):
    assert (str(result.device), result.dtype) == (device, original.dtype)
    assert result.data_ptr() != original.data_ptr()
    assert result.tolist() == original.tolist()


class Movable:
    def __init__(self, x, lengths):
        self.x, self.lengths = x, lengths

    def to(self, device):
        self.x = self.x.to(device, non_blocking=True)
        return self


def test_an_object_moves_through_its_own_to(torch, move):
    move, device = move
    x, lengths = torch.rand(3), torch.tensor([2, 1])
    original = Movable(x, lengths)
    for moved in (move(original), move({"deep": [original]})["deep"][0]):
        assert type(moved) is Movable
        assert_copy(moved.x, x, device)
        assert moved.lengths is lengths
    assert original.x is x
    assert_copy(move(original, dtype="float16").x, x.half(), device)


def test_to_may_compute_and_return_a_new_object(torch, move):
    class Image(Movable):
        def to(self, device):
            return Image(self.x.to(device=device, dtype=torch.float32) / 2, None)

    move, device = move
    assert_copy(move(Image(torch.tensor([2, 4]), None)).x, torch.tensor([1.0, 2.0]), device)


def test_an_error_inside_to_names_the_object(torch):
    with pytest.raises(TypeError, match=r"x\['a'\]\[1\].*sparse"):
        ferry.to_host({"a": [np.ones(1), Movable(torch.eye(2).to_sparse(), None)]})


def test_a_module_and_an_unrelated_to_pass_with_a_warning(torch):
    class Length:
        def to(self, unit):
            return {"m": 1}[unit]

    for other in (Length(), torch.nn.Linear(1, 1)):
        with pytest.warns(UserWarning, match=type(other).__name__):
            assert ferry.to_device([np.ones(1), other])[1] is other


def test_a_class_in_the_pytree_registry_is_opened(torch, move):
    class Pair:
        def __init__(self, x, label):
            self.x, self.label = x, label

    torch.utils._pytree.register_pytree_node(
        Pair, lambda pair: ([pair.x], pair.label), lambda members, label: Pair(*members, label)
    )
    move, device = move
    original, target = Pair(torch.rand(3), "cat"), Pair(torch.zeros(3), "dog")
    moved = move(original)
    assert (type(moved), moved.label) == (Pair, "cat")
    assert_copy(moved.x, original.x, device)
    ferry.copy(moved, target)
    assert_copy(target.x, original.x, "cpu")


def packed_sequence(torch, *lengths):
    sequences = [torch.rand(length, 2) for length in lengths]
    return torch.nn.utils.rnn.pack_sequence(sequences, enforce_sorted=False)


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_cpu(torch, move):
    move, device = move
    packed = packed_sequence(torch, 1, 3)
    moved = move(packed)
    assert type(moved) is type(packed)
    assert (moved.batch_sizes.device.type, moved.batch_sizes.tolist()) == ("cpu", [2, 1, 1])
    for name in ("data", "sorted_indices", "unsorted_indices"):
        assert_copy(getattr(moved, name), getattr(packed, name), device)


def test_a_copy_into_a_packed_sequence_fills_its_batch_sizes(torch):
    source = packed_sequence(torch, 4, 1, 1)
    target = packed_sequence(torch, 4, 1, 1)
    target.batch_sizes.zero_()
    ferry.copy(source, target)
    assert all(map(torch.equal, source, target))


def graphs(torch):
    data = require("torch_geometric.data")
    edges = torch.tensor([[0, 1], [1, 2]])
    return data.Batch.from_data_list(
        [data.Data(x=torch.rand(3, 2), edge_index=edges, name=name) for name in "ab"]
    )


def test_a_graph_batch_moves_and_can_be_taken_apart(torch, move):
    move, device = move
    batch = graphs(torch)
    x = batch.x
    moved = move(batch)
    assert (type(moved), moved.name, moved.num_graphs) == (type(batch), ["a", "b"], 2)
    assert batch.x is x
    for name in ("x", "edge_index", "batch", "ptr"):
        assert_copy(moved[name], batch[name], device)
    assert moved[1].x.tolist() == batch[1].x.tolist()


def test_a_heterogeneous_graph_moves(torch, move):
    move, device = move
    graph = require("torch_geometric.data").HeteroData()
    graph["user"].x = torch.rand(2)
    graph["user", "knows", "user"].edge_index = torch.tensor([[0], [1]])
    moved = move(graph)
    assert_copy(moved["user"].x, graph["user"].x, device)
    assert_copy(moved["knows"].edge_index, graph["knows"].edge_index, device)
    graph["user"].x = torch.eye(2).to_sparse()
    with pytest.raises(TypeError, match=r"\['user'\]\.x"):
        move(graph)


def test_prefetch_leaves_nothing_on_the_host_without_like(torch):
    batch = [graphs(torch), packed_sequence(torch, 2), Movable(torch.rand(3), None)]
    [(graph, packed, movable)] = ferry.prefetch([batch])
    assert (graph.x.kind, packed.data.kind) == ("device", "device")
    assert movable.x.kind == "device" if _core.is_simulated() else movable.x.is_cuda
    assert ferry.to_host(movable.x).tolist() == batch[2].x.tolist()


def test_a_tensordict_keeps_its_class_batch_size_and_names(torch, move):
    tensordict = require("tensordict")
    move, device = move
    members = {"x": torch.rand(2, 3), "next": {"y": torch.arange(2)}, "note": "text"}
    original = tensordict.TensorDict(members, batch_size=[2], device="cpu", names=["time"])
    moved = move(original)
    assert (type(moved), moved.batch_size, moved.names) == (type(original), (2,), ["time"])
    assert (str(moved.device), moved["note"]) == (device, "text")
    assert_copy(moved["next", "y"], original["next", "y"], device)
    stack = tensordict.lazy_stack([original, original.clone()])
    assert type(move(stack)) is type(stack)
    assert_copy(move(stack)[1]["x"], original["x"], device)


def test_a_tensordict_holds_tensors_without_like_and_pairs_with_a_dict(torch):
    tensordict = require("tensordict")

    @tensordict.tensorclass
    class Step:
        x: torch.Tensor

    x = torch.rand(2, 3).bfloat16()
    original = tensordict.TensorDict({"x": x}, batch_size=[2])
    assert_copy(ferry.to_host(original)["x"], x, "cpu")
    step = ferry.to_host(Step(x=x, batch_size=[2]))
    assert (type(step), step.batch_size) == (Step, (2,))
    assert_copy(step.x, x, "cpu")
    ferry.copy({"x": torch.ones_like(x)}, original)
    assert (x == 1).all()


def test_a_tensordict_that_cannot_hold_the_results_says_so(torch):
    if not _core.is_simulated():
        pytest.skip("PyTorch can hold a real GPU's arrays")
    original = require("tensordict").TensorDict({"a": {"x": torch.ones(2)}})
    with pytest.warns(UserWarning, match="TensorDict cannot hold"):
        assert ferry.to_device(original)["a"]["x"].kind == "device"


def test_bounding_boxes_keep_their_class_and_are_still_flipped(torch, move):
    tv_tensors, transforms = require("torchvision.tv_tensors"), require("torchvision.transforms.v2")
    move, device = move
    boxes = tv_tensors.BoundingBoxes([[1, 2, 3, 4]], format="XYXY", canvas_size=(10, 20))
    expected = boxes.to(device)
    for moved in (move(boxes), move({"boxes": boxes})["boxes"]):
        assert (type(moved), vars(moved)) == (type(expected), vars(expected))
        assert_copy(moved, boxes, device)
        assert transforms.functional.horizontal_flip(moved).tolist() == [[17, 2, 19, 4]]
    assert type(move(torch.nn.Parameter(torch.ones(1)))) is torch.Tensor


def test_transformers_containers_keep_their_class(torch, move):
    move, device = move
    ids = torch.arange(3)
    encoding = require("transformers").BatchEncoding({"input_ids": ids})
    output = require("transformers.modeling_outputs").BaseModelOutput(last_hidden_state=ids)
    moved = move([encoding, output])
    assert [type(each) for each in moved] == [type(encoding), type(output)]
    assert_copy(moved[0].input_ids, ids, device)
    assert_copy(moved[1].last_hidden_state, ids, device)
    assert encoding.input_ids is output.last_hidden_state is ids
