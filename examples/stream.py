"""GPT-2 saved as a step that takes one token and remembers all those before it.

pip install ".[generate]"
python -m examples.stream save build/stream
python -m examples.stream play build/stream "The best way to learn" --temperature 0.8

`play` needs the folder alone: the key and value cache, the position and the random key are the
saved model's state.
"""

import argparse
import shutil
import sys
from pathlib import Path

import jax

import dy2st
from dy2st import InputSpec

SPEC = [InputSpec([], "int32", "token"), InputSpec([], "float32", "temperature")]


class Step:
    """Reads one token, and returns a choice of the next. A temperature of 0 is greedy."""

    def __init__(self, model, seed=0):
        self.model, self.position, self.key = model, 0, jax.random.key(seed)
        for block in model.blocks:
            block.clear_cache(model.context)

    def __call__(self, token, temperature):
        if self.position == self.model.context:
            raise ValueError(f"the context of {self.model.context} tokens is full")
        logits = self.model.next_logits(jax.numpy.atleast_1d(token), self.position)
        self.position += 1
        if temperature == 0:
            return logits.argmax()
        self.key, draw = jax.random.split(self.key)
        return jax.random.categorical(draw, logits / temperature)


def stream(step, prompt, count, temperature=0.0):
    """Yields the tokens after `prompt`. `step` is a `Step`, or a loaded one."""
    for token in prompt[:-1]:
        step(token, 0.0)
    token = prompt[-1]
    for _ in range(count):
        token = int(step(token, temperature))
        yield token


def save(options):
    from examples import generate

    source = generate.find_folder(options.model or generate.DEFAULT_MODEL)
    dy2st.save(Step(generate.read_model(source), options.seed), options.folder, SPEC, stateful=True)
    shutil.copyfile(source / "tokenizer.json", options.folder / "tokenizer.json")


def play(options):
    from tokenizers import Tokenizer

    step = dy2st.load(options.folder)
    tokenizer = Tokenizer.from_file(str(options.folder / "tokenizer.json")).compile()
    if not (tokens := list(tokenizer.encode(options.prompt).ids)):
        raise ValueError("the prompt is empty")
    shown = ""
    for token in stream(step, tokens[:], options.tokens, options.temperature):
        tokens.append(token)
        text = tokenizer.decode(tokens).rstrip("\ufffd")  # A character may take several tokens.
        print(text[len(shown) :], end="", flush=True)
        shown = text
    print()


def main():
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=layout)
    commands = parser.add_subparsers(required=True)
    saving, playing = commands.add_parser("save"), commands.add_parser("play")
    for command, action in ((saving, save), (playing, play)):
        command.add_argument("folder", type=Path)
        command.set_defaults(action=action)
    saving.add_argument("--model", help="a name on the hub, or a folder (default: distilgpt2)")
    saving.add_argument("--seed", type=int, default=0)
    playing.add_argument("prompt")
    playing.add_argument("--tokens", type=int, default=40, help="how many to generate")
    playing.add_argument("--temperature", type=float, default=0.0, help="0 is greedy")
    options = parser.parse_args()
    options.action(options)


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError, dy2st.LoadError) as error:
        sys.exit(f"error: {error}")
