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
        "none", "Model", "The model whose defaults an unknown file of Bonsai's shape gets, such as a fine-tune."
    )
    model_type: WeightType | None = setting(None, "Model", "Quantize or repack the model to this type, once.")
    convert_type: WeightType = setting("Q8_0", "Model", "What safetensors are converted to, if no other type is named.")
    head: Text | None = setting(None, "Model", "An MTP head to graft on a model that has none, once.", is_path=True)
    head_type: DenseType | None = setting(None, "Model", "Quantize that head to this type.")
    head_norms: Literal["auto", "raw", "shifted"] = setting(
        "auto", "Model", "Whether a safetensors head's norms have their +1 yet."
    )
    repack_cache: Literal["auto", "on", "off"] = setting(
        "auto", "Model", "Write the weights to disk in kernel order, for quick starts; auto skips small local files."
    )
    model_draft: Text | None = setting(
        None,
        "Drafting",
        "A DFlash drafter, or a smaller model with the same vocabulary.",
        "-md",
        "--spec-draft-model",
        is_path=True,
    )
    draft_type: DenseType | None = setting(None, "Drafting", "Quantize that drafter to this type, once.")
