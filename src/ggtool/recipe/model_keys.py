"""Settings that name the files to run, and how to prepare them."""

from dataclasses import dataclass
from typing import Literal

from ggtool.recipe.setting import Text, setting
from ggtool.weights.weight_types import DenseType, WeightType


@dataclass(frozen=True)
class ModelKeys:
    model: Text | None = setting(
        None,
        "Model",
        "A GGUF file, a Hugging Face folder, hf:OWNER/REPO[/FILE][@REV], bonsai-2.5 or bonsai-2.",
        "-m",
        is_path=True,
    )
    fallback_card: Literal["none", "bonsai-2.5", "bonsai-2"] = setting(
        "none", "Model", "Give a fine-tune of Bonsai this model's sampling defaults and image encoder."
    )
    model_type: WeightType | None = setting(None, "Model", "Convert the model to this type, and cache the result.")
    convert_type: WeightType = setting("Q8_0", "Model", "The type for safetensors, if --model-type names none.")
    head: Text | None = setting(None, "Model", "An MTP head to graft on a model that has none.", is_path=True)
    head_type: DenseType | None = setting(None, "Model", "Quantize that head to this type.")
    head_norms: Literal["auto", "raw", "shifted"] = setting(
        "auto", "Model", "Whether a safetensors head stores its norm weights as w (raw) or 1 + w (shifted)."
    )
    repack_cache: Literal["auto", "on", "off"] = setting(
        "auto", "Model", "Keep repacked weights on disk, so that later starts are quick."
    )
    model_draft: Text | None = setting(
        None,
        "Drafting",
        "A DFlash drafter, or a smaller model with the same vocabulary.",
        "-md",
        "--spec-draft-model",
        is_path=True,
    )
    draft_type: DenseType | None = setting(None, "Drafting", "Quantize that file to this type.")
