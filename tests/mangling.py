"""Damage to nested plain data, for hypothesis."""

import copy

from hypothesis import strategies as st

from fastdet import models

_SCALARS = st.one_of(
    st.sampled_from(
        [None, True, False, 0, -1, 1, 0.5, 50_000, 10**30, 10**400, "", "caffe", "\ud800", *models.NAMES[:2]]
    ),
    st.floats(),
    st.text(max_size=3),
)
_KEYS = st.sampled_from(["type", "name", "num_classes", "class_names", "pretrained", "backbone", "width", "depth"])
_VALUES = st.recursive(_SCALARS, lambda own: st.lists(own, max_size=3) | st.dictionaries(_KEYS, own), max_leaves=4)


def places(value):
    """Give each container with each of its keys."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@st.composite
def mangled(draw, original):
    """With up to three of its values, at any depth, replaced or removed; perhaps the whole."""
    root = [copy.deepcopy(original)]
    for _ in range(draw(st.integers(1, 3))):
        every = list(places(root))
        container, key = every[draw(st.integers(0, len(every) - 1))]
        if container is not root and draw(st.booleans()):
            del container[key]
        else:
            container[key] = draw(_VALUES)
    return root[0]
