"""A model's folder as transformers saves it."""

from dataclasses import replace
from pathlib import Path

from fastload.weights import classifiers, descriptions, folders, layouts, processors
from fastload.weights.configs import Config
from fastload.weights.weights import Weights

# Any model of transformers may have these keys. They record its origin, or concern its head, how its results are
# returned, or generating text. The precision is the user's choice, whatever the weights were saved in.
COMMON_KEYS = {
    *("architectures", "model_type", "transformers_version", "transformers_weights", "name_or_path", "torch_dtype"),
    *("dtype", "use_bfloat16", "attn_implementation", "torchscript", "tf_legacy_loss", "chunk_size_feed_forward"),
    *("return_dict", "output_attentions", "output_hidden_states", "output_scores", "return_dict_in_generate"),
    *("id2label", "label2id", "num_labels", "problem_type", "finetuning_task", "task_specific_params"),
    *("initializer_range", "gradient_checkpointing", "use_cache", "is_encoder_decoder", "is_decoder"),
    *("add_cross_attention", "tie_encoder_decoder", "tie_word_embeddings", "max_length", "min_length", "do_sample"),
    *("early_stopping", "num_beams", "num_beam_groups", "diversity_penalty", "temperature", "top_k", "top_p"),
    *("typical_p", "repetition_penalty", "length_penalty", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"),
    *("num_return_sequences", "remove_invalid_values", "transformers.js_config"),
}


def read(path: Path, whole: Config) -> Weights:
    """`path` is the model's file or index, and `whole` is the configuration beside it."""
    # A model for depth or segmentation nests its backbone's configuration. The other keys are then its head's.
    config = whole.section("backbone_config") if "backbone_config" in whole else whole
    kind = layouts.type_in_transformers(config, path.parent)
    for key, what in {"auto_map": "run a model's own code", "quantization_config": "read quantised weights"}.items():
        if key in whole:
            raise whole.refusal(key, f"fastload does not {what}. Name a plain DINOv2 or DINOv3.")
    tensors = folders.read_tensors(path)
    weights, bands = layouts.from_transformers(kind, config, tensors, path)
    config.refuse_others({*COMMON_KEYS, *descriptions.OWN_KEYS})
    weights = replace(weights, **descriptions.own_fields(config.values, config.origin))
    weights.require_band_count(bands, path.parent)
    if weights.pixels.recipe_bands:  # The bands' own statistics hold if the processor's file was left behind.
        weights = replace(weights, mean=weights.pixels.mean, std=weights.pixels.std)
    weights = classifiers.from_transformers(weights, tensors, whole.values, whole.origin)
    return replace(weights, **processors.read(path.parent, weights.pixels))


def write(weights: Weights, path: Path, out: Path) -> list[str]:
    tensors, config, notes = layouts.translate(weights, "huggingface")
    if weights.head:
        tensors, config = classifiers.to_transformers(weights, tensors, config)
    config = config | descriptions.own_entries(weights)
    folders.write(path, tensors, {folders.CONFIG: config, "preprocessor_config.json": processors.written(weights)})
    kind = "AutoModelForImageClassification" if weights.head else "AutoModel"
    loading = f"Load it with transformers.{kind}.from_pretrained({str(out)!r})."
    return [loading, *processors.advice(weights.pixels), *processors.differences(weights), *notes]
