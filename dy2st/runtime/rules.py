"""All modules that only register rules. A new kind of value adds its own here."""

# ruff: noqa: F401
import dy2st.runtime.builtin_functions.combinators
import dy2st.runtime.builtin_functions.iterables
import dy2st.runtime.builtin_functions.reductions
import dy2st.runtime.builtin_functions.reflection
import dy2st.runtime.builtin_functions.scalars
import dy2st.runtime.foreign.calls
import dy2st.runtime.foreign.gradients
import dy2st.runtime.kinds.arrays
import dy2st.runtime.kinds.bounded_arrays
import dy2st.runtime.kinds.bounded_lists
import dy2st.runtime.kinds.choices
import dy2st.runtime.kinds.exact
import dy2st.runtime.kinds.free_sizes
import dy2st.runtime.kinds.joins
import dy2st.runtime.kinds.layers
import dy2st.runtime.kinds.math_functions
import dy2st.runtime.kinds.numbers
import dy2st.runtime.kinds.numpy_indexing
import dy2st.runtime.kinds.numpy_rules
import dy2st.runtime.kinds.numpy_strides
import dy2st.runtime.kinds.ranges
import dy2st.runtime.kinds.recurrences
import dy2st.runtime.kinds.stand_ins
import dy2st.runtime.objects.calls
import dy2st.runtime.objects.items
