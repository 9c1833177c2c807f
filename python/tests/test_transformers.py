"""ferry.transformers, and the rows of experts and embeddings, against transformers' own results."""

import copy
import os

import pytest
from models import nbytes, seeded, tokens, torch
from support import assert_same_state, require, run_python

import ferry.torch

transformers = require("transformers")
require("ferry.transformers")

SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "vocab_size": 100}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "eos_token_id": None}
KINDS = {
    "dense": ("llama", {"tie_word_embeddings": True}),
    "experts": (
        "qwen3_moe",
        {"num_experts": 64, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    ),
    "renamed experts": ("mixtral", {"num_local_experts": 4}),
    "sliding": ("gemma2", {"sliding_window": 6, "head_dim": 8}),
}


def build(kind):
    name, options = KINDS[kind]
    config = transformers.AutoConfig.for_model(name, **SMALL, **options, initializer_range=0.3)
    return seeded(transformers.AutoModelForCausalLM.from_config, config, dtype=torch.bfloat16)


def generate(model, **options):
    options = {"max_new_tokens": 10, "input_ids": tokens(model.device)} | options
    result = model.generate(
        **options, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    return [result.sequences, *result.logits]


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr("ferry.torch._rows._SMALLEST_TABLE_BYTES", 1024)
    monkeypatch.setattr("ferry.transformers._cache._CHUNK_TOKENS", 3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_from_pretrained_gives_the_resident_models_logits(device, tmp_path, kind, dtype):
    saved = build(kind)
    saved.generation_config.repetition_penalty = 1.5
    saved.save_pretrained(tmp_path, max_shard_size="100KB")
    options = {} if dtype is None else {"dtype": dtype, "attn_implementation": "eager"}
    resident = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options).to(device)
    budget = nbytes(resident) // 2
    model = ferry.transformers.from_pretrained(tmp_path, budget=budget, device=device, **options)
    assert (type(model), model.dtype, model.training) == (type(resident), resident.dtype, False)
    assert_same_state(generate(model), generate(resident))
    assert_same_state(model.state_dict(), resident.state_dict())
    assert (
        model.lm_head.weight is model.model.embed_tokens.weight
    ) == saved.config.tie_word_embeddings
    assert "streamed" in repr(model.ferry_handle)


def test_bad_folders_are_refused_before_any_weight_is_read(tmp_path, monkeypatch):
    saved = build("dense")
    saved.model.save_pretrained(tmp_path)
    monkeypatch.setattr("ferry.transformers._deferred.write", None)

    def refused(error, words, **options):
        with pytest.raises(error, match=words):
            ferry.transformers.from_pretrained(
                tmp_path, **{"budget": "40K", "device": "cpu"} | options
            )

    refused(
        ValueError,
        "lacks score.weight",
        model_class=transformers.AutoModelForSequenceClassification,
    )
    refused(RuntimeError, "mismatch", intermediate_size=16)
    refused(ValueError, "budget of 9 bytes", budget=9)
    refused(TypeError, "device_map", device_map="auto")
    refused(TypeError, "quantised", quantization_config={"quant_method": "fp8"})
    monkeypatch.setattr("ferry.torch._host_memory.available_bytes", lambda: 1024)
    refused(MemoryError, "KiB of host memory")


@pytest.mark.parametrize("name", ["my-modle", "models/my-modle", "./runs/1/my-modle"])
def test_a_mistyped_folder_is_named(name, tmp_path):
    with pytest.raises(FileNotFoundError, match=f"'{name}' is no folder"):
        ferry.transformers.from_pretrained(
            name, budget="1G", device="cpu", cache_dir=tmp_path, local_files_only=True
        )


@pytest.mark.skipif(not os.environ.get("FERRY_TEST_MODEL"), reason="it downloads a model")
def test_a_model_from_the_hub(device):
    name = os.environ["FERRY_TEST_MODEL"]
    resident = transformers.AutoModelForCausalLM.from_pretrained(name).to(device)
    model = ferry.transformers.from_pretrained(name, budget="220M", device=device)
    assert_same_state(*(generate(each, max_new_tokens=2) for each in (model, resident)))


@pytest.mark.parametrize("kernel", ["grouped_mm", "batched_mm", "eager"])
@torch.no_grad()
def test_only_the_used_rows_cross_the_link(device, kernel):
    if kernel == "grouped_mm" and torch.__version__ < "2.9":
        pytest.skip("this PyTorch has no grouped product")
    model, resident = build("experts"), build("experts").to(device)
    for each in model, resident:
        each.set_experts_implementation(kernel)
    experts = nbytes(resident.model.layers[0].mlp.experts)
    streamer = ferry.torch.offload(model, 2 * experts, device=device)._placement.streamer
    one, many = tokens(device)[:1, :1], torch.arange(100, device=device).view(4, 25)
    for x in many, one, one, one + 1:
        assert_same_state(model(x).logits, resident(x).logits)
        if x is many or kernel == "eager":
            assert streamer.bytes_this_pass >= 3 * experts
    if kernel != "eager":
        assert 0 < streamer.bytes_this_pass <= 4 * experts * 2 // 64 + 32 * 2
    for each in model, resident:
        each.model.embed_tokens.weight.data.mul_(2)
        each.model.layers[1].mlp.experts.down_proj.data.neg_()
    state = model.state_dict()
    assert_same_state(model(one).logits, resident(one).logits)
    assert_same_state(state, resident.state_dict())


@torch.no_grad()
def test_spare_budget_keeps_the_experts_that_are_used_most(device):
    model, resident = build("experts"), build("experts").to(device)
    for each in model, resident:
        each.set_experts_implementation("batched_mm")
    experts = nbytes(resident.model.layers[0].mlp.experts)
    handle = ferry.torch.offload(model, 7 * experts // 2, device=device)
    streamer, embedding_row = handle._placement.streamer, 32 * 2

    def uploaded(*tokens):
        x = torch.tensor([tokens], device=device)
        assert_same_state(model(x).logits, resident(x).logits)
        assert streamer.rows.nbytes <= streamer.room - experts // 2
        return streamer.bytes_this_pass

    assert uploaded(7) > embedding_row
    for token in range(10, 60):
        assert uploaded(7) == uploaded(7) == embedding_row
        uploaded(token)
    assert "of experts" in repr(handle)
    for each in model, resident:
        each.model.layers[1].mlp.experts.down_proj.data.neg_()
    assert uploaded(7) > embedding_row
    uploaded(*range(100))
    uploaded(7)


@pytest.mark.parametrize("kind", ["dense", "sliding"])
@pytest.mark.parametrize("has_config", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3}, {"prefill_chunk_size": 4}, {"prompt_lookup_num_tokens": 3}],
    ids=str,
)
def test_the_cache_gives_the_usual_caches_logits(device, kind, has_config, options):
    model = build(kind).to(device)
    config = model.config if has_config else None
    if "prompt_lookup_num_tokens" in options:
        options = options | {"input_ids": tokens(device)[:1, :4].repeat(1, 3)}
    expected = generate(model, past_key_values=transformers.DynamicCache(config=config), **options)
    ferry.torch.offload(model, nbytes(model) // 2, device=device)
    cache = ferry.transformers.OffloadedCache(config)
    assert_same_state(generate(model, past_key_values=cache, **options), expected)
    assert cache.layers[1]._newest[0].shape[-2] < 3 <= cache.get_seq_length(1)


@torch.no_grad()
def test_a_prompts_cache_is_copied_cropped_and_repeated(device):
    model = build("dense").to(device)

    def program(cache):
        model(tokens(device), past_key_values=cache)
        model(tokens(device, 1)[:, :4], past_key_values=cache)
        other = copy.deepcopy(cache)
        other.crop(-6)
        other.batch_repeat_interleave(2)
        other.batch_select_indices(torch.tensor([3, 0]))
        logits = [model(tokens(device, 2), past_key_values=each).logits for each in (other, cache)]
        return logits, other.layers[2].keys

    assert_same_state(
        program(ferry.transformers.OffloadedCache()), program(transformers.DynamicCache())
    )
    with torch.enable_grad(), pytest.raises(RuntimeError, match="no gradient"):
        model(tokens(device), past_key_values=ferry.transformers.OffloadedCache())


def test_the_rest_of_ferry_needs_no_transformers():
    program = "import sys, ferry, ferry.torch; print('transformers' in sys.modules)"
    assert run_python(program).stdout == "False\n"
