"""Per-family special cases of a tiny checkpoint's processor: its settings, its tokens and its chat template."""

from __future__ import annotations

from typing import Any

PROCESSOR_OF = {"glm_ocr": "glm46v"}
"""The model type whose processor a type uses, where transformers does not list one."""

_KIMI_PATCHES = 64
_KIMI_MEDIA = {"patch_size": 14, "merge_kernel_size": 2, "temporal_merge_kernel_size": 4, "fixed_output_tokens": None}
_KIMI_MEDIA |= {f"in_patch_limit{of}": _KIMI_PATCHES for of in ("", "_each_frame", "_video")}
_KIMI_MEDIA |= {"patch_limit_on_one_side": 112}
ENGINES_IMAGE_SETTINGS = {
    "kimi_k25": {"media_proc_cfg": _KIMI_MEDIA | dict.fromkeys(("image_mean", "image_std"), [0.5] * 3)}
}
"""Settings of the image processor that only the engines' own processors read."""

IMAGE_SETTINGS: dict[str, dict[str, Any]] = {
    "cosmos3_edge": {"size": {"shortest_edge": 256**2, "longest_edge": 4096**2}},  # SGLang reads no other
    "ernie4_5_vl_moe": {"draw_on_frames": False},  # it would need a font file
    "gemma4": {"max_soft_tokens": 70},
    "gemma4_unified": {"max_soft_tokens": 70},
    "inkling2": {"size": {"height": 40, "width": 40}},
    "kimi_k25": {"max_patches": _KIMI_PATCHES},
    # SGLang enlarges an image until its short side has 112 pixels. For the default image, this area does the same.
    "minimax_m3_vl": {"size": {"shortest_edge": 27_000, "longest_edge": 672**2}},
    "molmo2": {"max_crops": 1},
    "qianfan_ocr": {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]},
    "step3p7": {"patch_size": 504},  # the side of a crop
}
"""Settings of the image processor that do not follow from the config."""

_GLM_MARKS = {f"{kind}_start_token_id": f"<|begin_of_{kind}|>" for kind in ("image", "video")}
_GLM_MARKS |= {f"{kind}_end_token_id": f"<|end_of_{kind}|>" for kind in ("image", "video")}

TOKEN_OF: dict[str, dict[str, str]] = {
    **dict.fromkeys(("glm4v", "glm4v_moe", "glm46v"), _GLM_MARKS),
    "llama4": {"image_token_index": "<|patch|>", "boi_token_index": "<|image_start|>"}
    | {"eoi_token_index": "<|image_end|>"},
    "minicpmv4_7": {f"image_{end}_id": token for end, token in (("start", "<image>"), ("end", "</image>"))}
    | {"slice_start_id": "<slice>", "slice_end_id": "</slice>", "newline_id": "\u010a"},  # a newline, as a byte token
    "molmo2": {"image_patch_id": "<im_patch>", "image_start_token_id": "<im_start>", "image_end_token_id": "<im_end>"}
    | {"low_res_image_start_token_id": "<low_res_im_start>", "image_col_id": "<im_col>"}
    | {"image_low_res_id": "<im_low>"},
}
"""The token whose id a config key holds, where the processor has it under another name."""

_MINICPM = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
_MINICPM |= {"image_start_token": "<image>", "image_end_token": "</image>"}
_MINICPM |= {"slice_start_token": "<slice>", "slice_end_token": "</slice>"}
_MINICPM |= {"image_id_start_token": "<image_id>", "image_id_end_token": "</image_id>"}
_GEMMA4 = {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>"}
_GEMMA4 |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
_MEDIA = ("image", "video", "audio")
_OMNI_ENDS = {"vision_bos_token": "<|vision_start|>", "vision_eos_token": "<|vision_end|>"}
_OMNI_ENDS |= {"audio_bos_token": "<|audio_start|>", "audio_eos_token": "<|audio_end|>"}
_INTERNVL = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}

TOKENS: dict[str, dict[str, str]] = {
    "AriaProcessor": {"image_token": "<|img|>"},
    "Ernie4_5_VLMoeProcessor": {"image_token": "<|IMAGE_PLACEHOLDER|>", "video_token": "<|VIDEO_PLACEHOLDER|>"}
    | {f"{kind}_{end}_token": f"<|{kind}_{end}|>".upper() for kind in ("image", "video") for end in ("start", "end")},
    "Gemma3Processor": {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    },
    **dict.fromkeys(("Gemma4Processor", "Gemma4UnifiedProcessor"), _GEMMA4),
    "HunYuanVLProcessor": {"image_start_token": "<|image_start|>", "image_end_token": "<|image_end|>"},
    "InternVLProcessor": _INTERNVL | {"video_token": "<video>"},
    "Lfm3VlProcessor": {"image_token": "<|image|>"},
    **dict.fromkeys(("MiniCPMOcrProcessor", "MiniCPMV4_6Processor", "MiniCPMV4_7Processor"), _MINICPM),
    "PaddleOCRVLProcessor": {"image_token": "<|IMAGE_PLACEHOLDER|>"}
    | {"vision_start_token": "<|IMAGE_START|>", "vision_end_token": "<|IMAGE_END|>"},
    "QianfanOCRProcessor": _INTERNVL,
    "Qwen2_5OmniProcessor": _OMNI_ENDS | {f"{kind}_token": f"<|{kind.upper()}|>" for kind in _MEDIA},
    "Qwen3OmniMoeProcessor": _OMNI_ENDS | {f"{kind}_token": f"<|{kind}_pad|>" for kind in _MEDIA},
}
"""Tokens that a processor reads from the tokenizer and that the engines hard-code, by processor class."""

WITHOUT_BOS = (
    *("Gemma4Processor", "Gemma4UnifiedProcessor", "HunYuanVLProcessor", "MiniCPMV4_6Processor"),
    *("MiniCPMV4_7Processor", "MuseGlimmerProcessor", "MuseSparkProcessor", "PaliGemmaProcessor"),
)
"""The processors whose published tokenizers leave the BOS token to the chat template."""

ENCLOSED = ("HunYuanVLProcessor", "HYV4VLProcessor", "Ernie4_5_VLMoeProcessor")
"""The processors whose chat templates put an image's placeholder between its start and end tokens."""

VIDEO_MARKS = dict.fromkeys(("Glm4vProcessor", "Glm46VProcessor"), "<|begin_of_video|>{}<|end_of_video|>")
"""What a chat template puts around a video's placeholder, by processor class."""

UNNAMED_TOKENS = {
    **{name: [*_GLM_MARKS.values()] for name in VIDEO_MARKS},
    "Gemma3Processor": ["\n" * length for length in range(1, 5)],
    "PaliGemmaProcessor": ["\n"],
    "Step3p7Processor": ["<im_start>", "<im_end>", "<patch_start>", "<patch_end>"],
}
"""Tokens that only the engines look up, by processor class."""
