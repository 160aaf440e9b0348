"""A small classifier of handwritten digits, run eagerly and compiled.

The data is scikit-learn's copy of the UCI optical digits (E. Alpaydin and C. Kaynak).
"""

import time

import jax
import jax.numpy as jnp
from sklearn.datasets import load_digits

import dy2st


class Classifier:
    """Compares an image with each digit's mean, then sharpens the vote until one digit wins."""

    def __init__(self, images, labels):
        self.means = jnp.stack([images[labels == digit].mean(0) for digit in range(10)])
        self.confidence = 0.9

    @dy2st.to_static(full_graph=True)
    def forward(self, image):
        def votes(sharpness):
            return jax.nn.softmax(-sharpness * ((self.means - image) ** 2).sum(-1))

        if image.max() > 1:  # Raw pixels run from 0 to 16.
            image = image / 16
        sharpness, rounds = 0.01, 0
        while votes(sharpness).max() < self.confidence and rounds < 30:
            sharpness *= 1.5
            rounds += 1
        return votes(sharpness).argmax(), rounds


def classify(model, images):
    model.forward(images[0])  # Compiles, in either mode.
    start = time.perf_counter()
    digits = jax.block_until_ready([model.forward(image)[0] for image in images])
    seconds = time.perf_counter() - start
    return jnp.stack(digits), seconds


def main():
    pixels, labels = load_digits(return_X_y=True)
    pixels, labels = jnp.asarray(pixels, jnp.float32), jnp.asarray(labels)
    model = Classifier(pixels[:1500] / 16, labels[:1500])
    images, answers = list(pixels[1500:]), labels[1500:]

    print("The rewritten code:\n", model.forward.code, sep="\n")
    print("Both modes on one image:\n", dy2st.compare(model.forward, images[0]), "", sep="\n")

    with dy2st.enable_to_static_guard(False):
        eager, eager_seconds = classify(model, images)
    static, static_seconds = classify(model, images)
    for mode, digits, seconds in (
        ("eager", eager, eager_seconds),
        ("static", static, static_seconds),
    ):
        accuracy = (digits == answers).mean()
        print(f"{mode:>6}: {len(images)} digits in {seconds * 1e3:7.1f} ms, {accuracy:.1%} right")
    print(f"Same answers: {bool((eager == static).all())}")
    print(f"Speed-up: {eager_seconds / static_seconds:.0f} times")


if __name__ == "__main__":
    main()
