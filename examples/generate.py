"""Text from GPT-2, written as plain Python and compiled into one XLA program.

pip install ".[generate]"
python examples/generate.py "The best way to learn" --temperature 0.8 --save build/gpt2
python examples/generate.py "The best way to learn" --saved build/gpt2
"""

import argparse
import json
import shutil
import sys
import time
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
from safetensors.numpy import load_file

import dy2st
from dy2st import InputSpec

DEFAULT_MODEL = "distilbert/distilgpt2"
FILES = ["config.json", "model.safetensors", "tokenizer.json"]


class Linear:
    def __init__(self, weights, name):
        self.weight, self.bias = weights[f"{name}.weight"], weights[f"{name}.bias"]

    def __call__(self, x):
        return x @ self.weight + self.bias


class LayerNorm:
    def __init__(self, weights, name, epsilon):
        self.weight, self.bias = weights[f"{name}.weight"], weights[f"{name}.bias"]
        self.epsilon = epsilon

    def __call__(self, x):
        x = x - x.mean(-1, keepdims=True)
        return (
            x / jnp.sqrt((x * x).mean(-1, keepdims=True) + self.epsilon) * self.weight + self.bias
        )


class Block:
    def __init__(self, weights, name, config):
        self.heads, self.width = config["n_head"], config["n_embd"]
        self.norm1 = LayerNorm(weights, f"{name}.ln_1", config["layer_norm_epsilon"])
        self.norm2 = LayerNorm(weights, f"{name}.ln_2", config["layer_norm_epsilon"])
        self.qkv = Linear(weights, f"{name}.attn.c_attn")
        self.out = Linear(weights, f"{name}.attn.c_proj")
        self.up = Linear(weights, f"{name}.mlp.c_fc")
        self.down = Linear(weights, f"{name}.mlp.c_proj")
        self.keys = self.values = None

    def clear_cache(self, context):
        self.keys = jnp.zeros((context, self.heads, self.width // self.heads))
        self.values = jnp.zeros_like(self.keys)

    def __call__(self, x, positions):
        qkv = self.qkv(self.norm1(x)).reshape(-1, 3, self.heads, self.width // self.heads)
        self.keys = self.keys.at[positions].set(qkv[:, 1])
        self.values = self.values.at[positions].set(qkv[:, 2])
        scores = jnp.einsum("qhd,khd->hqk", qkv[:, 0], self.keys) / qkv.shape[-1] ** 0.5
        is_visible = jnp.arange(len(self.keys)) <= positions[:, None]
        attention = jax.nn.softmax(jnp.where(is_visible, scores, -jnp.inf))
        x = x + self.out(jnp.einsum("hqk,khd->qhd", attention, self.values).reshape(x.shape))
        return x + self.down(jax.nn.gelu(self.up(self.norm2(x))))


class GPT2:
    def __init__(self, config, weights, context=256):
        self.embeddings, self.places = weights["wte.weight"], weights["wpe.weight"]
        self.blocks = [Block(weights, f"h.{i}", config) for i in range(config["n_layer"])]
        self.norm = LayerNorm(weights, "ln_f", config["layer_norm_epsilon"])
        self.end_of_text = config["eos_token_id"]
        self.context = min(context, config["n_positions"])

    def next_logits(self, tokens, start):
        positions = start + jnp.arange(len(tokens))
        x = self.embeddings[tokens] + self.places[positions]
        for block in self.blocks:
            x = block(x, positions)
        return self.embeddings @ self.norm(x[-1])

    @dy2st.to_static(full_graph=True)
    def generate(self, prompt, limit, temperature, seed):
        """The tokens that follow `prompt`. A temperature of 0 is greedy."""
        if len(prompt) + limit > self.context:
            raise ValueError(f"{len(prompt)} + {limit} tokens do not fit in {self.context}")
        for block in self.blocks:
            block.clear_cache(self.context)
        logits, key = self.next_logits(prompt, 0), jax.random.key(seed)
        tokens = []
        while len(tokens) < limit:
            if temperature > 0:
                key, draw = jax.random.split(key)
                token = jax.random.categorical(draw, logits / temperature)
            else:
                token = logits.argmax()
            tokens.append(token)
            if token == self.end_of_text or len(tokens) == limit:
                break
            logits = self.next_logits(token[None], len(prompt) + len(tokens) - 1)
        return jnp.array(tokens)


def find_folder(model):
    """A folder as it is, and any other name from the Hugging Face hub."""
    if not Path(model).is_dir():
        from huggingface_hub import snapshot_download

        model = snapshot_download(model, allow_patterns=FILES)
    if missing := [name for name in FILES if not Path(model, name).is_file()]:
        sys.exit(f"{model} is not a GPT-2 folder: it lacks {', '.join(missing)}")
    return Path(model)


def read_model(folder, context=256):
    stored = load_file(folder / "model.safetensors")
    weights = {name.removeprefix("transformer."): jnp.asarray(w) for name, w in stored.items()}
    return GPT2(json.loads((folder / "config.json").read_bytes()), weights, context)


def save(model, folder):
    spec = [
        InputSpec([None], "int32", "prompt"),
        InputSpec([], "int32", "limit"),
        InputSpec([], "float32", "temperature"),
        InputSpec([], "int32", "seed"),
    ]
    with warnings.catch_warnings():  # Each call clears the cache, so it need not be kept.
        warnings.filterwarnings("ignore", ".*the model changes")
        dy2st.save(model.generate, folder, spec, max_list_length=model.context)


def main():
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    parser.add_argument("prompt")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--tokens", type=int, default=40, help="the most to generate")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 is greedy")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--eager", action="store_true", help="turn translation off")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="also save the generator")
    parser.add_argument("--saved", type=Path, metavar="FOLDER", help="run a saved generator")
    options = parser.parse_args()
    if options.save and options.saved:
        parser.error("--save needs the original model, so it does not go with --saved")

    from tokenizers import Tokenizer

    folder = options.saved or find_folder(options.model)
    if options.saved:
        generate = dy2st.load(folder)
    else:
        model = read_model(folder, context=256 + options.tokens)
        generate = model.generate
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    if not (prompt := tokenizer.encode(options.prompt).ids):
        parser.error("the prompt is empty")
    if options.save:
        save(model, options.save)
        shutil.copyfile(folder / "tokenizer.json", options.save / "tokenizer.json")

    arguments = jnp.array(prompt), options.tokens, options.temperature, options.seed
    with dy2st.enable_to_static_guard(not options.eager):
        generate(*arguments).block_until_ready()  # Compiles, in any mode.
        start = time.perf_counter()
        tokens = generate(*arguments).tolist()
    speed = len(tokens) / (time.perf_counter() - start)
    print(tokenizer.decode(prompt + tokens))
    print(f"{len(tokens)} tokens, {speed:.1f} a second", file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError, dy2st.LoadError) as error:
        sys.exit(f"error: {error}")
