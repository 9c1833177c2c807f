"""Checks what ferry assumes of each of PyTorch's private names."""

import pathlib
import re
import sys

import pytest
from models import Quantised, nn, torch
from support import run_python

import ferry.torch
from ferry.torch import _absent, _compat, _spans


def test_no_other_module_uses_a_private_name():
    private = re.compile(
        r"\btorch\.(\w+\.)*_[a-zA-Z]|(?<!self)\._(base|version|cdata|modules|parameters)\b"
    )
    for path in pathlib.Path(ferry.torch.__file__).parent.glob("*.py"):
        text = path.read_text().replace("ferry.torch.", "")
        assert path.name == "_compat.py" or not private.search(text), path.name


def test_an_old_version_is_refused():
    result = run_python("import torch; torch.__version__ = '2.5.1+cu121'; import ferry.torch")
    assert "ImportError: ferry.torch needs PyTorch 2.6 or later, and this is 2.5.1" in result.stderr


def test_a_program_that_does_not_compile_does_not_import_the_compiler():
    program = """
import sys, torch, ferry.torch
model = torch.nn.Sequential(*[torch.nn.Linear(8, 8) for _ in range(8)])
with ferry.torch.offload_activations():
    model(torch.ones(8)).sum()
handle = ferry.torch.offload(model, 600, device="cpu")
with torch.no_grad():
    model(model[3].bias), torch.as_tensor(model[3].bias, dtype=torch.float64), model.state_dict()
handle.remove()
print("torch._dynamo" in sys.modules)
"""
    result = run_python(program)
    assert result.stdout == "False\n", result.stderr


def test_every_kind_of_user_of_a_storage_counts():
    tensor = torch.ones(4)
    leaf = torch.ones(4, requires_grad=True)
    for hold in [
        tensor.detach,
        tensor.numpy,
        tensor.untyped_storage,
        lambda: tensor.detach().__dlpack__(),
        lambda: leaf * tensor[:],
    ]:
        held = hold()
        assert _compat.other_users(tensor) > 0
        del held
        assert _compat.other_users(tensor) == 0
    assert _compat.storage_id(tensor) == _compat.storage_id(tensor[1:]) != _compat.storage_id(leaf)
    address = _compat.storage_id(tensor)
    assert _compat._read_use_count(address) == _compat._use_count(address)


def test_views_and_versions():
    tensor = torch.ones(4)
    view = tensor[1:]
    view.zero_()
    assert (_compat.base_of(view) is tensor, _compat.version_of(tensor)) == (True, 1)
    assert list(map(_compat.cpp_references, (tensor, view))) == [1, 0]
    _compat.drop_base(view)
    assert (_compat.base_of(view), view.data_ptr()) == (None, tensor.data_ptr() + 4)


@pytest.mark.parametrize("is_inference", [False, True])
def test_a_placeholder_has_a_layout_and_no_values(is_inference):
    values = torch.rand(3, 5)[1:].T
    with torch.inference_mode(is_inference):
        tensor = torch.empty(1)
    geometry = _spans.Geometry.of(values)
    _compat.set_data(tensor, _compat.placeholder(geometry, values.device, _absent.NO_ADDRESS))
    assert (_spans.Geometry.of(tensor), type(tensor)) == (geometry, torch.Tensor)
    uses = [tensor.sum, lambda: torch.as_tensor(tensor, dtype=torch.float64)]
    for use in uses + [tensor.data_ptr] * (torch.version.cuda is not None):
        with pytest.raises(RuntimeError, match="no address"):
            use()
    _compat.set_data(tensor, values)
    assert torch.equal(tensor.mul_(1), values)


def test_operators_and_tensors_without_memory():
    add, add_in_place = torch.ops.aten.add.Tensor, torch.ops.aten.add_.Tensor
    assert (_compat.is_operator(add), _compat.is_operator(torch.add)) == (True, False)
    assert (_compat.writes_argument(add), _compat.writes_argument(add_in_place)) == (False, True)
    made = _compat.without_memory(Quantised, torch.ones(2, 3).T, torch.device("cpu"))
    assert (type(made), made.stride()) == (Quantised, (1, 3))
    seen = []
    torch.func.grad(lambda x: seen.extend([x, _compat.on_bare_tensors(torch.ones)(1)]) or x)(
        torch.ones(())
    )
    assert list(map(_compat.is_transformed, seen)) == [True, False]


def test_a_recent_cuda_build_takes_an_allocator_for_one_thread():
    if torch.version.cuda is None or torch.__version__ < "2.8":
        pytest.skip("this PyTorch has no such pools")
    assert _compat.HAS_POOLS_FOR_ONE_THREAD
    assert "Allocator" in type(_compat.allocator_of(*ferry._core.swap_allocator())).__name__


def test_the_backward_pass_and_its_saved_tensors():
    passes = []
    weight, x = (torch.ones(2, 2, requires_grad=True) for _ in range(2))
    weight.register_hook(lambda _: passes.append(_compat.backward_pass()))
    output = x @ weight.T
    shown = {_compat.storage_id(each) for each in _compat.saved_by(output.grad_fn)}
    assert shown == {*map(_compat.storage_id, (weight, x))} or torch.__version__ < "2.9"
    for _ in range(2):
        output.sum().backward(retain_graph=True)
    assert len({*passes, _compat.backward_pass()} - {None}) == 2


def test_modules_keep_their_weights_and_methods_under_these_names():
    module = nn.BatchNorm1d(2)
    assert [next(iter(vars(module)[each])) for each in _compat.WEIGHT_TABLES] == [
        "weight",
        "running_mean",
    ]
    called = []
    for name in _compat.SAVE_METHOD, _compat.APPLY_METHOD:
        vars(module)[name] = lambda *_, name=name: called.append(name)
    module.state_dict(), module.half()
    assert called == [_compat.SAVE_METHOD, _compat.APPLY_METHOD]
    assert _compat.IncompatibleKeys is type(nn.ReLU().load_state_dict({}))
    assert type(_compat.with_class(nn.Parameter, torch.ones(1), True)) is nn.Parameter
    assert not _compat.is_compiled(module)
    assert _compat.is_compiled(torch.compile(module, backend="eager"))


def test_the_compiler_leaves_marked_functions_alone():
    seen = []

    def inner(x):
        seen.append(torch.compiler.is_compiling())
        return x + 1

    skipped = _compat.not_compiled(lambda x: inner(x) * (1 + torch.compiler.is_compiling()))
    hidden = _compat.outside_compiler(inner)
    torch.compiler.reset()
    assert torch.compile(lambda x: hidden(skipped(x)), backend="eager")(torch.zeros(())) == 2
    assert seen == [True, False]


def test_the_hooks_for_saved_tensors_can_be_seen():
    assert (torch.__version__ >= (2, 8)) == _compat.SHOWS_SAVING_HOOKS
    assert _compat.allows_saving_hooks()
    assert torch.func.grad(lambda x: x * _compat.allows_saving_hooks())(torch.ones(())) == 0
    if _compat.SHOWS_SAVING_HOOKS:
        assert _compat.saving_hooks() is None
        with torch.autograd.graph.saved_tensors_hooks(abs, max):
            assert tuple(_compat.saving_hooks()) == (abs, max)


def test_a_call_comes_at_the_end_of_the_backward_pass():
    first, second, seen = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True), []

    def note():
        seen.append([first.grad.item(), second.grad.item()])

    for each in first, second:
        each.register_post_accumulate_grad_hook(lambda _: _compat.after_backward_pass(note))
    (2 * first + 3 * second).backward()
    assert seen == [[2, 3]] * 2


def test_clipping_makes_the_two_calls_that_ferry_knows():
    class Recording(_absent.Owner):
        def call(self, function, args, kwargs):
            calls.append((function, type(args[0]), type(args[1]), any(kwargs.values())))
            limits.append(_compat.norm_being_clipped_to())
            return [torch.ones(())]

    weight, calls, limits = nn.Parameter(torch.ones(4)), [], []
    weight.grad = torch.ones(4)
    _absent.mark_absent(weight.grad, Recording())
    nn.utils.clip_grad_norm_([weight], 1)
    norm, multiply = _compat.norm_of_each, _compat.multiply_each
    assert calls == [(norm, list, float, False), (multiply, list, torch.Tensor, False)]
    assert limits == [None, 1]
    assert _compat.works_on_each(norm)
    assert _compat.works_on_each(torch.ops.aten._fused_adamw_.default)


@pytest.mark.filterwarnings("error")
def test_a_replaced_step_runs_the_hooks_once_and_satisfies_schedulers():
    optimizer, calls = torch.optim.SGD([nn.Parameter(torch.ones(1))]), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("hook"))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert not _compat.has_foreign_step(optimizer)
    _compat.replace_step(optimizer, lambda own, _: _compat.step_without_hooks(type(own))(own))
    optimizer.step()
    scheduler.step()
    assert calls == ["hook"]
    optimizer.step = print
    assert _compat.has_foreign_step(optimizer)


def test_an_optimizer_chooses_the_same_kernels_for_an_absent_weight(monkeypatch):
    module, weight = sys.modules["torch.optim.optimizer"], nn.Parameter(torch.ones(1))
    monkeypatch.setattr(module, "_get_foreach_kernels_supported_devices", lambda: ["cpu"])
    _absent.mark_absent(weight, None)
    assert module._default_to_fused_or_foreach([weight], False) == (False, True)


@pytest.mark.skipif(not _compat.SHOWS_SAVING_HOOKS, reason="needs PyTorch 2.8")
def test_each_run_of_a_checkpoint_has_hooks_of_its_own():
    hooks = []

    def function(x):
        hooks.append(_compat.saving_hooks()[0])
        return x.sin()

    x = torch.ones(2, requires_grad=True)
    torch.utils.checkpoint.checkpoint(function, x, use_reentrant=False).sum().backward()
    with torch.autograd.graph.save_on_cpu():
        function(x)
    assert list(map(_compat.is_checkpoint_hook, hooks)) == [True, True, False]
    assert hooks[0] is not hooks[1]
    assert list(map(_compat.supports_foreach, (nn.Parameter, Quantised))) == [True, False]


def test_inference_mode_is_left_and_lists_are_copied():
    targets = [torch.zeros(2), torch.zeros(3)]
    _compat.copy_each(targets, [torch.ones(2), torch.full((3,), 2.0)])
    assert torch.cat(targets).tolist() == [1, 1, 2, 2, 2]
    with torch.inference_mode():
        with _compat.outside_inference_mode():
            assert not torch.ones(1).is_inference()
        assert torch.ones(1).is_inference()


@pytest.mark.skipif(torch.version.cuda is None, reason="needs a CUDA build of PyTorch")
def test_a_cuda_build_has_the_calls_for_streams():
    assert callable(torch._C._cuda_getCurrentStream)
    assert callable(torch._C._cuda_getDevice)
