"""Loads a model from its folder straight into a budget of GPU memory."""

import os
import pathlib
from collections.abc import Mapping
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub.errors import HFValidationError, LocalEntryNotFoundError

from ferry._io import _files
from ferry._io._stored import StoredArray
from ferry.torch import _absent, _compat, _models, _offload
from ferry.torch._placement import Source
from ferry.transformers import _deferred
from ferry.transformers._deferred import Deferred

_HUB_OPTIONS = ("revision", "token", "cache_dir", "local_files_only", "force_download")


def _folder_of(name: str | os.PathLike[str], hub_options: dict[str, Any]) -> pathlib.Path:
    if os.path.exists(name) or not isinstance(name, str):
        return pathlib.Path(name)

    def download(*patterns: str) -> pathlib.Path:
        return pathlib.Path(
            huggingface_hub.snapshot_download(name, allow_patterns=list(patterns), **hub_options)
        )

    try:
        folder = download("*config.json", "model*.safetensors*")
    except (HFValidationError, LocalEntryNotFoundError) as error:
        raise FileNotFoundError(
            f"ferry.transformers.from_pretrained: '{name}' is no folder here, and could not be "
            f"fetched from the Hub; check the name. {error}"
        ) from error
    # Many repositories hold the weights in both formats.
    return folder if any(folder.glob("model*.safetensors")) else download("pytorch_model*.bin*")


def _class_of(config: Any, model_class: Any, trust_remote_code: Any) -> Any:
    if model_class is None:
        [name] = (config.architectures or ["AutoModelForCausalLM"])[:1]
        model_class = getattr(transformers, name, transformers.AutoModelForCausalLM)
    if issubclass(model_class, transformers.PreTrainedModel):
        return model_class
    with torch.device("meta"):
        return type(model_class.from_config(config, trust_remote_code=trust_remote_code))


def _deferred_state(folder: pathlib.Path, variant: str | None) -> dict[str, Deferred]:
    stored = _files._read(folder, variant).state
    if not isinstance(stored, Mapping):
        raise ValueError(f"ferry.transformers.from_pretrained: '{folder}' holds no state_dict")
    return {
        key: Deferred.of(
            torch.empty(array.shape, dtype=getattr(torch, array._view.dtype), device="meta"), array
        )
        for key, array in stored.items()
        if isinstance(array, StoredArray)
    }


def _put_on_meta(model: torch.nn.Module) -> dict[int, Deferred]:
    """Replaces each deferred weight by one on the meta device, and returns it by that one's id."""
    replacements: dict[int, torch.Tensor] = {}
    origins = {}
    for module in model.modules():
        for _, table, name, is_weight in _models.slots_of([module]):
            if not isinstance(deferred := table[name], Deferred):
                continue
            if not is_weight:
                table[name] = _deferred.evaluate(deferred, deferred.device)
                continue
            if id(deferred) not in replacements:
                kind = (
                    torch.nn.Parameter if isinstance(deferred, torch.nn.Parameter) else torch.Tensor
                )
                meta = _compat.with_class(
                    kind, torch.empty_like(deferred.meta), deferred.requires_grad
                )
                flags = _absent.attributes_of(deferred).items()
                vars(meta).update({key: each for key, each in flags if key.startswith("_is_hf")})
                replacements[id(deferred)], origins[id(meta)] = meta, deferred
            table[name] = replacements[id(deferred)]
    return origins


def from_pretrained(
    name: str | os.PathLike[str],
    *,
    budget: int | str,
    device: Any = None,
    model_class: Any = None,
    variant: str | None = None,
    **options: Any,
) -> Any:
    """Loads a transformers model so that it runs with at most `budget` of its weights on the GPU.

    Each block goes from the file to the GPU, and stays there or is compressed to the host. So the
    uncompressed model is never in RAM. The model is as after `ferry.torch.offload`.

    Args:
        name: A model's folder, or its name on the Hub.
        budget: As for `ferry.torch.offload`.
        device: As for `ferry.torch.offload`.
        model_class: A model's class or an `Auto` class. By default it is the one that was saved.
        variant: Such as "fp16", for weights that have it in their names.
        **options: As for transformers' `from_pretrained`, such as `dtype` or `revision`.

    Returns:
        The model, in evaluation mode. Its attribute `ferry_handle` is what `offload` returns.

    Raises:
        FileNotFoundError: If there is no such folder, and the Hub cannot be asked for that name.
        TypeError: For a quantised model, or `device_map`.
        ValueError: If weights are missing, which it names, or the budget is too small.
        MemoryError: If the host has no room. That is checked before any weight is read.
    """
    if "device_map" in options:
        raise TypeError("ferry.transformers.from_pretrained: pass device= in place of device_map=")
    handle_options = _offload.checked_options(budget, device)
    hub_options = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    folder = _folder_of(name, hub_options) / options.pop("subfolder", "")
    trust_remote_code = options.pop("trust_remote_code", None)
    if (config := options.pop("config", None)) is None:
        config, options = transformers.AutoConfig.from_pretrained(
            folder, trust_remote_code=trust_remote_code, return_unused_kwargs=True, **options
        )
        options.pop("name_or_path", None)
    if getattr(config, "quantization_config", None) or options.get("quantization_config"):
        raise TypeError(
            f"ferry.transformers.from_pretrained: '{name}' is quantised, which only transformers "
            "can load; do that, and then call ferry.torch.offload()"
        )
    model, report = _class_of(config, model_class, trust_remote_code).from_pretrained(
        None,
        config=config,
        state_dict=_deferred_state(folder, variant),
        output_loading_info=True,
        **options,
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(
            f"ferry.transformers.from_pretrained: '{name}' lacks {', '.join(missing[:20])} of "
            f"{type(model).__name__}; pass the model_class that it was saved from. To add a new "
            "head, load the model with transformers, and call ferry.torch.offload"
        )
    model.name_or_path = model.config.name_or_path = os.fspath(name)
    if "generation_config" not in options and (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)

    origins = _put_on_meta(model)
    total = sum(each.nbytes for each in origins.values())
    with transformers.utils.logging.tqdm(
        total=total, unit="B", unit_scale=True, desc="Reading weights"
    ) as bar:

        def write(pairs: list[tuple[Deferred, torch.Tensor]]) -> None:
            _deferred.write(pairs)
            bar.update(sum(target.nbytes for _, target in pairs))

        model.ferry_handle = _offload.start(model, *handle_options, Source(origins, write))
    return model
