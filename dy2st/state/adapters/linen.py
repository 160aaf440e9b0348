"""The hidden arguments of all libraries."""

from dy2st.state.libraries import running_objects

running_modules = running_objects
