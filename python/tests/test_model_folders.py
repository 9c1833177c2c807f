"""ferry reads from a folder what transformers or diffusers, which wrote it, reads from it."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy
from support import require

import ferry

WHOLE = "1GB"
SHARDED = "4KB"


def tiny_transformer():
    transformers = require("transformers")
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    return transformers.LlamaForCausalLM(config)


def tiny_autoencoder():
    return require("diffusers").AutoencoderKL(block_out_channels=[8], norm_num_groups=2)


class Folder:
    def __init__(self, path, make_model):
        self.path = path
        self.make_model = make_model

    def save(self, size, variant=None, to=None):
        """Saves a model whose values differ from those of every other."""
        model = self.make_model()
        for parameter in model.parameters():
            parameter.data.normal_()
        model.save_pretrained(to or self.path, max_shard_size=size, variant=variant)
        return model

    def assert_loads(self, model, **options):
        expected = {name: value.numpy() for name, value in model.state_dict().items()}
        np.testing.assert_equal(ferry.load(self.path, device="cpu", **options), expected)

    def assert_agrees(self, variant=None):
        model = type(self.make_model()).from_pretrained(self.path, variant=variant)
        self.assert_loads(model, variant=variant)

    def shards(self):
        found = sorted(self.path.glob("*-of-*.safetensors"))
        assert len(found) > 1
        return found


@pytest.fixture(params=[tiny_transformer, tiny_autoencoder], ids=["transformers", "diffusers"])
def folder(request, tmp_path):
    return Folder(tmp_path / "model", request.param)


@pytest.mark.parametrize("variant", [None, "fp16"])
@pytest.mark.parametrize("size", [WHOLE, SHARDED])
def test_a_saved_model_loads_whatever_lies_beside_it(folder, size, variant):
    model = folder.save(size, variant)
    for other in ["adapter_model", "consolidated", "optimizer"]:
        safetensors.numpy.save_file({other: np.ones(1)}, folder.path / f"{other}.safetensors")
    folder.assert_agrees(variant)
    folder.assert_loads(model)


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_a_single_file_beside_shards_and_their_index(folder, variant, tmp_path):
    folder.save(SHARDED, variant)
    folder.save(WHOLE, variant, to=tmp_path / "newer")
    shutil.copytree(tmp_path / "newer", folder.path, dirs_exist_ok=True)
    assert folder.shards()
    folder.assert_agrees(variant)


def test_a_model_saved_in_shards_and_then_whole(folder):
    folder.save(SHARDED)
    [index] = folder.path.glob("*.index.json")
    old_index = index.read_text()
    model = folder.save(WHOLE)
    # Whether a release removes the old index or not, folders that have one exist.
    index.write_text(old_index)
    folder.assert_loads(model)


def test_a_model_saved_whole_and_then_in_shards(folder):
    folder.save(WHOLE)
    folder.save(SHARDED)
    folder.assert_agrees()


def test_variant_chooses_among_several(folder):
    folder.save(SHARDED, "fp16")
    folder.save(WHOLE, "ema")
    folder.assert_agrees("fp16")
    folder.assert_agrees("ema")
    with pytest.raises(ValueError, match=r"variants 'ema', 'fp16'.*variant="):
        ferry.open(folder.path)
    with pytest.raises(ValueError, match="no variant 'bf16'; it has 'ema', 'fp16'"):
        ferry.open(folder.path, variant="bf16")
    folder.save(WHOLE)
    folder.assert_agrees()


def test_an_index_only_says_which_shards_to_read(folder):
    folder.save(SHARDED)
    first, *_, last = folder.shards()
    copies = {name: value + 1 for name, value in safetensors.numpy.load_file(first).items()}
    tensors = safetensors.numpy.load_file(last) | copies
    safetensors.numpy.save_file(tensors, last, metadata={"format": "pt"})
    folder.assert_agrees()


@pytest.mark.filterwarnings("ignore:This serialization format is now deprecated")
def test_the_older_index_name_of_diffusers(tmp_path, monkeypatch):
    # diffusers finds this index only in a path without dots.
    monkeypatch.chdir(tmp_path)
    folder = Folder(tmp_path.relative_to(tmp_path) / "model", tiny_autoencoder)
    folder.save(SHARDED, "fp16")
    index = folder.path / "diffusion_pytorch_model.safetensors.index.fp16.json"
    index.rename(folder.path / "diffusion_pytorch_model.safetensors.fp16.index.json")
    folder.assert_agrees("fp16")


def test_the_config_of_transformers_can_name_the_weights(tmp_path):
    folder = Folder(tmp_path, tiny_transformer)
    folder.save(WHOLE)
    (tmp_path / "model.safetensors").rename(tmp_path / "chosen.safetensors")
    folder.save(WHOLE)
    config = json.loads((tmp_path / "config.json").read_text())
    config["transformers_weights"] = "chosen.safetensors"
    (tmp_path / "config.json").write_text(json.dumps(config))
    folder.assert_agrees()


def test_a_pipeline_is_refused_with_the_parts_that_do_load(tmp_path):
    diffusers = require("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    unet = diffusers.UNet2DModel(block_out_channels=[8], norm_num_groups=2, **blocks)
    diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"subfolders \('unet'\)"):
        ferry.open(tmp_path)
    Folder(tmp_path / "unet", None).assert_loads(unet)
