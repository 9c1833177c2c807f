"""Runs the Python programs of docs/recipes.md, and checks what they leave behind."""

import pathlib
import re

import pytest
from support import assert_same, require

import ferry

PAGE = (pathlib.Path(__file__).parents[2] / "docs/recipes.md").read_text()
SECTIONS = dict(section.split("\n", 1) for section in PAGE.split("\n## "))


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def usable_torch(torch):
    if torch.cuda.is_available() and ferry._core.is_simulated():
        pytest.skip("the recipes would choose a GPU, which the host back end cannot use")
    return torch


@pytest.fixture
def expected_tokens(usable_torch):
    """Saves a small model with tied weights, and returns what it generates."""
    torch, transformers = usable_torch, require("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=4,
        num_attention_heads=4,
        initializer_range=0.5,
        tie_word_embeddings=True,
    )
    saved = transformers.LlamaForCausalLM(config).bfloat16()
    saved.generation_config.repetition_penalty = 1.5
    saved.save_pretrained("my-model")
    model = transformers.AutoModelForCausalLM.from_pretrained("my-model", dtype=torch.bfloat16)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    prompt = torch.tensor([[1, 2, 3]], device=device)
    return model.to(device).generate(prompt, max_new_tokens=8).tolist()


def run(title, change=("", "")):
    names = {}
    [program] = re.findall(r"^```python\n(.*?)^```", SECTIONS[title], re.M | re.S)
    exec(program.replace(*change), names)
    return names


@pytest.mark.parametrize(
    "title", ["Load a Hugging Face model", "Load its weights straight to the GPU"]
)
def test_loading_a_model(expected_tokens, title):
    require("accelerate")
    model = (names := run(title))["model"]
    assert names["tokens"].tolist() == expected_tokens
    assert model.generation_config.repetition_penalty == 1.5


def test_feeding_a_loop(cuda_torch):
    names = run("Feed a training loop")
    assert names["inputs"].is_cuda
    assert names["model"].weight.isfinite().all()


def test_resuming(usable_torch):
    assert run("Checkpoint and resume")["first"] == 0
    names = run("Checkpoint and resume")
    assert names["first"] == 100
    assert names["optimizer"].state_dict()["state"][0]["step"] == 200


def test_a_model_larger_than_its_budget(expected_tokens):
    names = run("Run a model larger than the GPU", ('"8G"', '"200K"'))
    assert names["tokens"].tolist() == expected_tokens


def test_swapping_blocks():
    names = run("Swap KV-cache blocks")
    expected = names["values"].astype("f4").astype(require("ml_dtypes").bfloat16)
    expected[[11, 12, 40]] = expected[[7, 30, 2]]
    assert_same(ferry.to_host(names["cache"]), expected)
