"""What a user of transformers would run in place of each command, in a process without JAX.

python -m benchmarks.breadth.their_commands NAME JSON_ARGUMENTS
"""

import io
import json
import os
import sys
from pathlib import Path

import numpy as np


def read_lines(file):
    with Path(file).open() as stream:
        return list(map(json.loads, stream))


def sync(folder):
    for file in Path(folder).iterdir():
        with file.open("rb") as stream:
            os.fsync(stream.fileno())


def load_model(folder, dtype):
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def load_tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder, padding_side="left")


def tokenize(folder, file):
    texts = [line["text"] for line in read_lines(file)]
    rows = load_tokenizer(folder)(texts, return_attention_mask=False).input_ids
    return np.concatenate(rows)


def batches(folder, file, shape):
    import torch

    tokens = torch.tensor(tokenize(folder, file))
    return tokens[: np.prod(shape)].reshape(shape)


def their_lora(rank):
    import peft

    return peft.LoraConfig(
        r=rank,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )


def adamw_step(model, rate=1e-8):
    """A step on some token ids, which returns their loss."""
    import torch

    trained = [x for x in model.parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(trained, rate, fused=True)

    def step(ids):
        (loss := model(ids, labels=ids, use_cache=False).loss).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def data(folder, file, out):
    (tokens := tokenize(folder, file)).astype(np.uint16).tofile(Path(out, "tokens.bin"))
    sync(out)
    print(f"{len(tokens):,} tokens are trained on")


def generate(folder, dtype, file, batch, new_tokens, out):
    model, tokenizer = load_model(folder, dtype), load_tokenizer(folder)
    prompts = [line["prompt"] for line in read_lines(file)]
    with Path(out, "answers.jsonl").open("w") as stream:
        for first in range(0, len(prompts), batch):
            inputs = tokenizer(prompts[first : first + batch], padding=True, return_tensors="pt")
            for row in model.generate(**inputs, max_new_tokens=new_tokens)[:, -new_tokens:]:
                print(json.dumps({"generated": tokenizer.decode(row)}), file=stream)


def evaluate(folder, dtype, file, shape, out):
    model = load_model(folder, dtype).requires_grad_(False)
    losses = [model(ids, labels=ids, use_cache=False).loss for ids in batches(folder, file, shape)]
    print(f"loss {sum(losses) / len(losses):.6f}")


def train(folder, dtype, file, shape, rank, out):
    import peft

    model = peft.get_peft_model(load_model(folder, dtype), their_lora(rank))
    step = adamw_step(model)
    for ids in batches(folder, file, shape):
        loss = step(ids)
    model.save_pretrained(out)
    sync(out)
    print(f"loss {loss:.6f}")


def export(folder, dtype, out):
    load_model(folder, dtype).save_pretrained(out)
    load_tokenizer(folder).save_pretrained(out)
    sync(out)


def report(folder, charts, out):
    """A limit: it parses the logs, and draws as many charts of one short line each."""
    from matplotlib.figure import Figure

    for log in Path(folder).glob("*.jsonl"):
        read_lines(log)
    for _ in range(charts):
        (figure := Figure()).subplots().plot(range(200))
        figure.savefig(io.BytesIO(), format="svg")


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))
