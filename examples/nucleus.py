"""GPT-2 decoded in the naive way: a cache that is concatenated on each step, and top-p sampling.

pip install ".[generate]"
python -m examples.nucleus "The best way to learn" "Once upon a time, there was" --check

The prompt, the cache and the nucleus all have lengths that change. None is padded or masked by
hand, and prompts of many lengths share a program.
"""

import argparse
import sys

import jax
import jax.numpy as jnp

import dy2st
from examples import generate


def attend(block, x, keys, values):
    """One layer. Gives its output, and the cache with the new tokens added."""
    qkv = block.qkv(block.norm1(x)).reshape(len(x), 3, block.heads, block.width // block.heads)
    keys = jnp.concatenate([keys, qkv[:, 1]])
    values = jnp.concatenate([values, qkv[:, 2]])
    scores = jnp.einsum("qhd,khd->hqk", qkv[:, 0], keys) / qkv.shape[-1] ** 0.5
    is_visible = jnp.tri(len(x), len(keys), len(keys) - len(x), dtype=bool)
    attention = jax.nn.softmax(jnp.where(is_visible, scores, -jnp.inf))
    x = x + block.out(jnp.einsum("hqk,khd->qhd", attention, values).reshape(x.shape))
    return x + block.down(jax.nn.gelu(block.up(block.norm2(x)))), (keys, values)


def read(model, tokens, cache):
    """The logits of the token that follows, and the new cache."""
    past = len(cache[0][0])
    x = model.embeddings[tokens] + model.places[past : past + len(tokens)]
    grown = []
    for block, (keys, values) in zip(model.blocks, cache, strict=True):
        x, layer = attend(block, x, keys, values)
        grown.append(layer)
    return model.embeddings @ model.norm(x[-1]), grown


def top_p(key, logits, mass):
    order = jnp.argsort(-logits)
    count = (jax.nn.softmax(logits)[order].cumsum() < mass).sum() + 1
    nucleus = order[:count]
    return nucleus[jax.random.categorical(key, logits[nucleus])]


@dy2st.to_static(full_graph=True)
def sample(model, prompt, limit, mass, key):
    """The prompt and at most `limit` tokens after it."""
    block = model.blocks[0]
    nothing = jnp.zeros((0, block.heads, block.width // block.heads))
    logits, cache = read(model, prompt, [(nothing, nothing)] * len(model.blocks))
    tokens = prompt
    while len(tokens) < len(prompt) + limit:
        key, draw = jax.random.split(key)
        token = top_p(draw, logits, mass)
        tokens = jnp.append(tokens, token)
        if token == model.end_of_text:
            break
        logits, cache = read(model, token[None], cache)
    return tokens


def main():
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--model", default=generate.DEFAULT_MODEL, help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=20, help="the most to generate")
    parser.add_argument("--top-p", type=float, default=0.9)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--check", action="store_true", help="compare with eager mode")
    options = parser.parse_args()

    from tokenizers import Tokenizer

    folder = generate.find_folder(options.model)
    model = generate.read_model(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    for text in options.prompts:
        prompt = tokenizer.encode(text).ids
        if not 0 < len(prompt) <= len(model.places) - options.tokens:
            parser.error(f"{text!r} is empty, or leaves no room for {options.tokens} tokens")
        key = jax.random.key(options.seed)
        arguments = model, jnp.array(prompt), options.tokens, options.top_p, key
        tokens = sample(*arguments).tolist()
        print(tokenizer.decode(tokens))
        if options.check and tokens != sample.__wrapped__(*arguments).tolist():
            sys.exit("eager mode gives other tokens")
    print(sample.explain().partition("\n\n")[0], file=sys.stderr)


if __name__ == "__main__":
    try:
        main()
    except OSError as error:
        sys.exit(f"error: {error}")
