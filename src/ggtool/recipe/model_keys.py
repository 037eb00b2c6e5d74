"""Settings that name the files to run."""

from dataclasses import dataclass
from typing import Literal

from ggtool.recipe.setting import Text, setting

WeightType = Literal["F32", "F16", "BF16", "Q8_0", "Q4_0", "PTQ1_0", "PQ2_0", "TQ1_0", "TQ2_0", "Q2_0"]


@dataclass(frozen=True)
class ModelKeys:
    model: Text | None = setting(
        None, "Model", "A GGUF file, a Hugging Face folder, or hf:OWNER/REPO.", "-m", is_path=True
    )
    convert_type: WeightType = setting("Q8_0", "Model", "What a Hugging Face model is converted to, once.")
    model_draft: Text | None = setting(
        None, "Drafting", "A DFlash drafter, or a smaller model with the same vocabulary.", "-md", is_path=True
    )
