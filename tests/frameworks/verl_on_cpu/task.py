"""A task that a random model learns in a few steps: whatever it is asked, to say "yes" and nothing else."""

import sys
from pathlib import Path

ANSWER = "yes"
WORDS = ["<pad>", "<end>", "<unknown>", "user", "assistant", ANSWER, "no", "maybe", *"01234567"]
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


def compute_score(solution_str, ground_truth, **_):
    """verl's reward function: the share of the four tokens of a response that are right."""
    return solution_str.split().count(ground_truth) / 4


def write_model(folder):
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, unk_token="<unknown>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    tokens = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(max_position_embeddings=32, **sizes, **tokens)).save_pretrained(folder)


def write_data(path, count):
    import pandas

    rows = [
        {
            "data_source": "agree",
            "prompt": [{"role": "user", "content": str(index % 8)}],
            "reward_model": {"style": "rule", "ground_truth": ANSWER},
            "extra_info": {"index": index},
        }
        for index in range(count)
    ]
    pandas.DataFrame(rows).to_parquet(path)


def write(folder):
    write_model(folder / "model")
    write_data(folder / "train.parquet", 1024)
    write_data(folder / "test.parquet", 4)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
