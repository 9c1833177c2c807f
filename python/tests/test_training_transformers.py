"""Trains real models of transformers and PEFT, offloaded and resident, to the same bits."""

import pathlib
import re

import pytest
from gradients import assert_same_weights, needs_training
from models import language_model, nbytes, seeded, tokens, torch
from support import assert_same_state, require

import ferry.torch
import ferry.transformers
from ferry.torch import _absent

transformers = require("transformers")
peft = require("peft")
pytestmark = needs_training


def llama():
    # Fused attention's backward pass is not repeatable on a GPU.
    model = language_model(hidden_size=64, intermediate_size=128, attn_implementation="eager")
    return model.bfloat16().train()


def experts():
    sizes = {"hidden_size": 64, "moe_intermediate_size": 16, "num_hidden_layers": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen3MoeConfig(
        **sizes, **heads, vocab_size=100, num_experts=16, attn_implementation="eager"
    )
    model = seeded(transformers.Qwen3MoeForCausalLM, config)
    model.set_experts_implementation("eager")
    return model.train()


def with_lora(model):
    torch.manual_seed(1)
    options = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
    return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.1, **options))


def prepared(build, device, how, is_offloaded):
    model = with_lora(build()) if how == "LoRA, then offload" else build()
    if is_offloaded:
        ferry.torch.offload(model, nbytes(model) // 2, device=device)
    else:
        model.to(device)
    model = with_lora(model) if how == "offload, then LoRA" else model
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2)
    if is_offloaded and "LoRA" not in how:
        ferry.torch.offload_optimizer(optimizer, in_backward=how == "in backward")
    return model, optimizer


@pytest.mark.parametrize(("build", "recomputes"), [(llama, False), (llama, True), (experts, True)])
@pytest.mark.parametrize("how", ["LoRA, then offload", "offload, then LoRA", "all", "in backward"])
def test_a_plain_loop(device, how, build, recomputes, monkeypatch, loaded):
    monkeypatch.setattr("ferry.torch._rows._SMALLEST_TABLE_BYTES", 1024)

    def train(is_offloaded):
        model, optimizer = prepared(build, device, how, is_offloaded)
        if recomputes:
            model.gradient_checkpointing_enable()
        losses = []
        torch.manual_seed(2)
        for seed in range(3):
            loaded.reset()
            given = tokens(device, seed)
            losses.append(model(given, labels=given).loss)
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        # This budget cannot hold a layer's experts and their step at once.
        assert loaded.device_waits <= (build is experts and how == "in backward")
        return model, [each.detach() for each in losses]

    (model, losses), (resident, expected) = train(True), train(False)
    absent = [each for each in model.parameters() if _absent.owner_of(each)]
    assert sum(each.nbytes for each in absent) >= nbytes(resident) / 2
    assert "LoRA" not in how or not any(each.requires_grad for each in absent)
    assert_same_state(losses, expected)
    assert_same_weights(model, resident)


@pytest.mark.parametrize("how", ["LoRA, then offload", "all", "in backward"])
def test_under_trainer_and_across_a_checkpoint(device, how, tmp_path):
    rows = [{"input_ids": row, "labels": row} for n in range(8) for row in tokens("cpu", n)]
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=4,
        save_steps=2,
        logging_steps=1,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=1 if how == "in backward" else 2,
        max_grad_norm=0 if how == "in backward" else 0.5,
        gradient_checkpointing=True,
        use_cpu=device.type == "cpu",
        report_to=[],
    )

    def train(is_offloaded, checkpoint=None):
        model, optimizer = prepared(llama, device, how, is_offloaded)
        optimizers = optimizer, None
        trainer = transformers.Trainer(model, arguments, train_dataset=rows, optimizers=optimizers)
        trainer.train(checkpoint)
        return model, [
            (e["loss"], e["grad_norm"]) for e in trainer.state.log_history if "loss" in e
        ]

    resident, expected = train(False)
    for model, losses in train(True), train(True, str(tmp_path / "checkpoint-2")):
        assert losses == expected
        assert_same_weights(model, resident)


def test_the_manuals_recipe(tmp_path, monkeypatch):
    if torch.cuda.is_available() and ferry._core.is_simulated():
        pytest.skip("the recipe would choose a GPU, which the host back end cannot use")
    page = (pathlib.Path(__file__).parents[2] / "docs/training.md").read_text()
    [program] = re.findall(r"## LoRA under Trainer\n.*?```python\n(.*?)```", page, re.S)
    monkeypatch.chdir(tmp_path)
    llama().save_pretrained("my-model")
    exec(program.replace('"8G"', '"200K"'), names := {})
    adapter = ferry.load("my-adapter/adapter_model.safetensors", like=torch, device="cpu")
    assert all(each.any() for each in adapter.values())
    assert "streamed" in repr(names["model"].ferry_handle)
