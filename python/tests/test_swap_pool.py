"""ferry.torch.SwapPool. Only a real GPU can give PyTorch such memory."""

import gc
import random

import pytest
from models import Network, language_model, nbytes, nn, seeded, tokens, torch
from support import assert_same_state, run_python

import ferry.torch


def captured(run):
    """A graph of `run`, and the tensor that it writes."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        return graph, run()


@pytest.mark.parametrize(("has_gpu", "words"), [(True, "name a GPU"), (False, "leave the pool")])
def test_there_is_no_pool_on_the_cpu(has_gpu, words, monkeypatch):
    monkeypatch.setattr("ferry.torch._swap_pool.sees_gpu", lambda _: has_gpu)
    with pytest.raises(ValueError, match=words):
        ferry.torch.SwapPool(device="cpu")


@torch.no_grad()
def test_a_captured_model_gives_the_same_bits_after_a_thousand_swaps(cuda_torch):
    with ferry.torch.SwapPool() as pool:
        model = language_model().bfloat16().cuda()
    plain, x, choose = language_model().bfloat16().cuda(), tokens("cuda"), random.Random(0)
    options = {"use_cache": False, "attention_mask": torch.zeros(2, 1, 9, 9).bfloat16().cuda()}
    graph, logits = captured(lambda: model(x, **options).logits)
    pairs = list(zip(model.parameters(), plain.parameters(), strict=True))
    for swap in range(1000):
        pair, value = choose.choice(pairs), choose.gauss(0, 0.1)
        position = choose.randrange(pair[0].numel())
        for weight in pair:
            weight.data.view(-1)[position] = value
        holders = (pool, model) if swap % 20 == 0 else (pool,)
        ferry.torch.sleep(*holders)
        ferry.torch.wake(*holders)
        if swap % 50 == 49:
            graph.replay()
            assert_same_state(logits, plain(x, **options).logits)
    assert_same_state(model.state_dict(), plain.state_dict())


def test_training_compiled_code_and_views_go_on(cuda_torch):
    def train(pool):
        with pool or torch.device("cpu"):
            model = seeded(Network, 2).cuda()
            row = model.embed.weight.detach()[3]
        optimizer, address = torch.optim.AdamW(model.parameters()), row.data_ptr()
        compiled = torch.compile(model, backend="aot_eager")
        for step in range(3):
            compiled(tokens("cuda", step)).square().mean().backward()
            if pool:
                ferry.torch.sleep(pool, model, optimizer)
                for action in lambda: model(tokens("cuda")), row.sum, optimizer.step:
                    with pytest.raises(RuntimeError, match=r"asleep.*wake\(\)"):
                        action()
                ferry.torch.wake(pool, model, optimizer)
            optimizer.step()
            row.mul_(0.5)
        assert row.data_ptr() == address
        return model.state_dict()

    assert_same_state(train(ferry.torch.SwapPool()), train(None))


def test_nested_pools_and_one_that_discards(cuda_torch):
    with ferry.torch.SwapPool() as weights:
        before = torch.ones(99, device="cuda")
        with ferry.torch.SwapPool(discard=True) as cache:
            inner = torch.ones(99, device="cuda")
        after = torch.ones(99, device="cuda")
        product = after.view(9, 11) @ before.view(11, 9)
    ferry.torch.sleep(cache)
    assert before.sum() + after.sum() == 198
    ferry.torch.sleep(weights, cache)
    assert (torch.ones(64, 64, device="cuda") @ torch.ones(64, 64, device="cuda"))[0, 0] == 64
    ferry.torch.wake(weights, cache)
    assert [each.sum() for each in (before, inner, after, product)] == [99, 0, 99, 81 * 11]


def test_another_process_can_have_the_memory(cuda_torch):
    gc.collect()
    torch.cuda.empty_cache()
    size = torch.cuda.mem_get_info()[0] * 2 // 3
    with ferry.torch.SwapPool(discard=True) as pool:
        cache = torch.ones(size, dtype=torch.uint8, device="cuda")
    ferry.torch.sleep(pool)
    other = run_python(f"import ferry; print(ferry.empty({size}, 'uint8').nbytes)")
    assert other.stdout == f"{size}\n", other.stderr
    blocker = torch.empty(size, dtype=torch.uint8, device="cuda")
    with pytest.raises(MemoryError, match="GiB"):
        ferry.torch.wake(pool)
    del blocker
    ferry.torch.wake(pool)
    assert cache[:: 1 << 20].sum() == 0
    del cache
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info()[0] > size


def test_a_pool_keeps_no_temporaries_and_outlives_its_handle(cuda_torch):
    with ferry.torch.SwapPool() as pool:
        model = nn.Linear(4096, 4096, device="cuda").bfloat16()
    assert pool._memory.sizes()[0] < 1.2 * nbytes(model)
    expected = model.weight.clone()
    ferry.torch.sleep(pool, model)
    del pool
    ferry.torch.wake(model)
    assert torch.equal(model.weight, expected)


def test_misuse_is_refused(cuda_torch):
    with ferry.torch.SwapPool() as pool:
        model = nn.Linear(4, 4, device="cuda")
        other = torch.ones(4, device="cuda")
        with pytest.raises(RuntimeError, match="block is open"):
            ferry.torch.sleep(pool)
    with pytest.raises(ValueError, match="pass that pool too"):
        ferry.torch.sleep(model)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        other.add_(1)
        with pytest.raises(RuntimeError, match="being captured"):
            ferry.torch.sleep(pool)
    for _ in range(2):
        ferry.torch.sleep(pool)
    ferry.torch.sleep(model)
    with pytest.raises(ValueError, match="swapped out"):
        ferry.to_host(other)
    with pytest.raises(RuntimeError, match="pool is asleep"), pool:
        pass
    ferry.torch.wake(pool)
    assert model(other).isfinite().all()
