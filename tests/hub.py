"""Tiny Hugging Face models with random weights, and files for them."""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["[PAD]", "[UNK]", *(f"w{number}" for number in range(46)), "café", '"']
SIZES = {"vocab_size": 50, "num_hidden_layers": 3, "num_attention_heads": 4, "hidden_size": 16}
WIDE = SIZES | {"intermediate_size": 32, "initializer_range": 0.2}
_MODELS = {
    "Llama": ("LlamaForCausalLM", WIDE | {"num_key_value_heads": 2, "tie_word_embeddings": True}),
    "Phi-3": ("Phi3ForCausalLM", WIDE | {"pad_token_id": 0, "eos_token_id": 0}),
    "GPT-2": ("GPT2LMHeadModel", SIZES | {"bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.2}),
    "OPT": ("OPTForCausalLM", SIZES | {"ffn_dim": 32, "word_embed_proj_dim": 16, "init_std": 0.2}),
    "BERT": ("BertForSequenceClassification", WIDE | {"id2label": {0: "bad", 1: "good"}}),
    "DistilBERT": ("DistilBertForSequenceClassification", SIZES | {"hidden_dim": 32, "initializer_range": 0.2}),
    "T5": ("T5ForConditionalGeneration", {"vocab_size": 50, "d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 2}),
    "ViT": ("ViTForImageClassification", WIDE | {"image_size": 8, "patch_size": 4}),
}
NAMES = list(_MODELS)


def build(name):
    torch.manual_seed(0)
    kind = getattr(transformers, _MODELS[name][0])
    return kind(kind.config_class(**_MODELS[name][1])).eval()


def batches(name, count=4, seed=0):
    generator = torch.Generator().manual_seed(seed)
    if name == "ViT":
        return [{"pixel_values": torch.randn(16, 3, 8, 8, generator=generator)} for _ in range(count)]
    keys = ["input_ids", "decoder_input_ids"][: 1 + (name == "T5")]
    return [{key: torch.randint(2, 50, (16, 9), generator=generator) for key in keys} for _ in range(count)]


def tokenizer():
    words = Tokenizer(models.WordLevel({word: place for place, word in enumerate(WORDS)}, "[UNK]"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", unk_token="[UNK]")


def save_all(folder):
    rng = np.random.default_rng(0)
    for name, place in ("Llama", "language-model"), ("BERT", "classifier"):
        build(name).save_pretrained(folder / place)
        tokenizer().save_pretrained(folder / place)
    for name in "valid", "test":
        lines = [" ".join(rng.choice(WORDS[2:], rng.integers(2, 12))) for _ in range(90)]
        (folder / f"{name}.txt").write_text("\n".join(lines), "utf-8")
        rows = [f"{line}\t{rng.integers(2)}" for line in lines]
        (folder / f"{name}.tsv").write_text("\n".join(["sentence\tlabel", *rows]), "utf-8")
