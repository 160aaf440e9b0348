"""One record for each library that dy2st knows. A new library is a file, and a line here."""

from dy2st.libraries import equinox, flax, jax, own, scientific, standard, tools
from dy2st.state.libraries import register

register(
    *standard.RECORDS,
    own.Own(),
    jax.Jax(),
    jax.Helpers(),
    jax.Optax(),
    flax.Flax(),
    equinox.Equinox(),
    scientific.Numpy(),
    scientific.Scipy(),
    tools.Tools(),
)
