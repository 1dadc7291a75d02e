"""A tiny model of any of transformers' types, and a batch for it."""

import contextlib
import copy
import inspect
import re

import torch
import transformers as hf

TASKS = {
    "causal": ["AutoModelForCausalLM"],
    "sequence-to-sequence": ["AutoModelForSeq2SeqLM"],
    "vision": ["AutoModelForImageClassification", "AutoModelForSemanticSegmentation"],
    "audio": ["AutoModelForCTC", "AutoModelForAudioClassification", "AutoModelForSpeechSeq2Seq"],
}
VOCABULARY, MOST_PARAMETERS = 64, 25_000_000

SIZES = {
    r"vocab_size(_per_layer_input)?": VOCABULARY,
    r"hidden_size|d_model|n_embd|emb_dim|embed_dim|word_embed_proj_dim|embedding_size": 32,
    r"attention_hidden_size|lru_width|mamba_d_ssm|hidden_size_global": 32,
    r".*intermediate_size.*|.*ffn_dim|d_ff|dff|n_inner|d_inner|.*ffn_hidden_size|dim_ff": 24,
    r"(num_|n_)(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers": 2,
    r".*(attention|key_value|kv|query)_heads|n_heads?|num_heads|linear_num_.*_heads": 2,
    r"(global_|swa_|attention_|linear_key_|linear_value_|v_|index_)?head_dim|d_kv|d_head": 16,
    r"qk_(nope|rope)_head_dim|rotary_dim|.*_lora_rank|.*d_state|state_size|.*chunk_size": 8,
    r"qk_head_dim": 16,
    r"(num_|n_|moe_num_)(local_|routed_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts|mamba_n_heads|n_mamba_heads": 2,
    r"(mamba_)?n_groups?|topk_group|first_k_dense_replace": 1,
    r"mamba_(d_head|headdim|head_dim)": 32,
    r"mamba_num_heads": 2,
    r"num_kv_shared_layers": 0,
}
"""By pattern, the settings that are made small."""


UNSET = {"head_dim": 16, "num_key_value_heads": 2, "num_experts_per_tok": 2, "n_routed_experts": 4}
UNSET |= {"n_shared_experts": 1, "vocab_size": VOCABULARY}
"""Settings that some configs leave as None, and their models need."""
BY_TYPE = {
    "bailing_hybrid": {"n_group": 1, "num_experts": 16},
    # With larger blocks these two build a new attention, which draws random numbers.
    "big_bird": {"block_size": 1, "num_random_blocks": 1},
    "bigbird_pegasus": {"block_size": 1, "num_random_blocks": 1},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "deit": {"architectures": ["DeiTForImageClassification"]},
    "gpt_neo": {
        "attention_types": [[["global", "local"], 1]],
        "attention_layers": ["global", "local"],
    },
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "hiera": {"image_size": [64, 64]},
    "kolibri1_1": {"index_num_heads": 1},
    "levit": {"architectures": ["LevitForImageClassification"], "image_size": 224},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "pegasus_x": {"block_size": 4, "num_global_tokens": 2},
    "qwen4_moe_text": {"indexer_kv_heads": 1},
    "qwen4_text": {"indexer_kv_heads": 1},
    # It seeds its dropout from the system, so no two runs would agree.
    "reformer": {"is_decoder": True, "axial_pos_embds": False, "attn_layers": ["local"] * 2}
    | {"hidden_dropout_prob": 0.0, "local_attention_probs_dropout_prob": 0.0},
    "roc_bert": {"shape_vocab_size": 8, "pronunciation_vocab_size": 8},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def types_of(task):
    """Each model type of a task, with the first of the task's auto classes that has it."""
    found = {}
    for auto in (getattr(hf, name) for name in TASKS[task]):
        for kind in auto._model_mapping._model_mapping:
            found.setdefault(kind, auto.__name__)
    return found


def _shrunk(config, sizes, depth):
    """The arguments for a small config like `config`."""
    changes = {}
    for name, value in vars(config).items():
        size = next((n for pattern, n in sizes.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, hf.PreTrainedConfig):
            changes[name] = {"model_type": value.model_type} | _shrunk(value, sizes, depth)
        elif size is not None and type(value) is int and value:
            changes[name] = depth if re.search("layers?$", name) and size == 2 else size
        elif re.search("token_(id|index)$", name) and type(value) is int and value >= VOCABULARY:
            changes[name] = 1 if re.match("pad|bos|eos|dec", name) else VOCABULARY - 1
        elif name in ("depths", "layers_per_block") and isinstance(value, list | tuple):
            changes[name] = [1] * len(value)
        elif name in ("hidden_sizes", "conv_dim", "tdnn_dim") and sizes:
            changes[name] = [min(n, 32) for n in value]
        elif name == "image_size" and type(value) is int and sizes:
            changes[name] = 64
    known = {"pad_token_id": 1, "decoder_start_token_id": 1} | (UNSET if sizes is SIZES else {})
    unset = {k: x for k, x in known.items() if getattr(config, k, 0) is None}
    return unset | changes | BY_TYPE.get(config.model_type, {})


def candidates(kind, auto):
    """Models of one type, the smallest first. Not every one can be built, or runs."""
    heads = {pattern: n for pattern, n in SIZES.items() if "head_dim" not in pattern}
    for sizes, depth in [(SIZES, 2), (SIZES, 6), (heads, 2), ({}, 2)]:
        with contextlib.suppress(Exception):
            options = _shrunk(hf.AutoConfig.for_model(kind), sizes, depth)
            config = hf.AutoConfig.for_model(kind, **options)
            with torch.device("meta"):
                outline = getattr(hf, auto).from_config(copy.deepcopy(config))
            if sum(x.numel() for x in outline.state_dict().values()) <= MOST_PARAMETERS:
                torch.manual_seed(0)
                yield getattr(hf, auto).from_config(config).float().train()


def batch_for(model, seed):
    generator, config = torch.Generator().manual_seed(seed), model.config
    takes = inspect.signature(model.forward).parameters
    ids = torch.randint(4, VOCABULARY - 2, (2, 8), generator=generator)
    name = model.main_input_name
    if name == "pixel_values":
        side = getattr(config, "image_size", 64)
        side = side if isinstance(side, int) else 64
        shape = 2, getattr(config, "num_channels", 3), side, side
    elif name == "input_values":
        shape = (2, config.max_length, config.num_mel_bins) if "max_length" in config else (2, 4000)
    elif name == "input_features":
        inner = getattr(config, "encoder_config", config)
        names = ["feature_projection_input_dim", "input_feat_per_channel", "num_mel_bins"]
        bins = next((getattr(inner, name) for name in names if name in inner), 80)
        whisper = config.model_type == "whisper"
        shape = (2, bins, 2 * config.max_source_positions) if whisper else (2, 64, bins)
    batch = {name: ids if name == "input_ids" else torch.randn(shape, generator=generator)}
    if config.is_encoder_decoder and "decoder_input_ids" in takes:
        batch["decoder_input_ids"] = ids.flip(1)
    return batch | ({"use_cache": False} if "use_cache" in takes else {})


_TEXT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 16}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}
_QWEN = {"layer_types": ["full_attention"]}
_QWEN_VISION = {"depth": 1, "num_heads": 2, "out_hidden_size": 16, "num_position_embeddings": 16}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_LLAMA_VISION = {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 4}
_LLAMA_VISION |= {f"{x}_dim": 16 for x in ("vision_output", "projector_input", "projector_output")}
MULTIMODAL = {
    "qwen3_5": (_QWEN, _QWEN_VISION),
    "qwen3_5_moe": (_QWEN | _EXPERTS | {"shared_expert_intermediate_size": 8}, _QWEN_VISION),
    "llama4": ({"num_local_experts": 2, "intermediate_size_mlp": 16}, _LLAMA_VISION),
}
"""Types of which `AutoModelForCausalLM` loads only the language model."""
_LOADED_WHOLE = {"gemma3": ({}, {"num_hidden_layers": 1, "num_attention_heads": 2})}


def save_multimodal(kind, folder, vocabulary=VOCABULARY):
    text, vision = (MULTIMODAL | _LOADED_WHOLE)[kind]
    config = hf.AutoConfig.for_model(
        kind,
        text_config=_TEXT | text | {"vocab_size": vocabulary},
        vision_config=vision | {"hidden_size": 16, "intermediate_size": 16, "patch_size": 2},
    )
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(folder)
    return model
