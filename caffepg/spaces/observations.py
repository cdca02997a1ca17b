"""Converts between an env's observations and the arrays that a net's inputs take."""

from __future__ import annotations

import math
from typing import Any, Dict, Iterable, Mapping, Sequence, Tuple

import numpy as np
from gymnasium import spaces

from caffepg import kernels, limits
from caffepg.errors import CaffePGError
from caffepg.spaces import structure
from caffepg.spaces.batches import column
from caffepg.spaces.images import channels_last, image_shape, is_byte_image
from caffepg.spaces.structure import NESTED, children, choices, leaves, same_layout

Inputs = Dict[str, np.ndarray]  # It has an array for each input of a net, with the rows first.
Shape = Tuple[int, ...]


class Indices:
    """Converts observations to the indices that an Embed layer takes.

    A discrete value counts from its space's `start`, and a value in a Box counts from 0.
    """

    def __init__(self, space: Any) -> None:
        starts, highest = [], []
        for leaf in leaves(space):
            if not isinstance(leaf, spaces.Box):
                sizes, own_starts = choices(leaf)
                starts.append(own_starts)
                highest.append(sizes - 1)
            elif np.dtype(leaf.dtype).kind in "iu" and leaf.is_bounded() and leaf.low.min() >= 0:
                starts.append(np.zeros(leaf.high.size))
                highest.append(leaf.high.ravel())
            else:
                raise CaffePGError(
                    f"Embed takes indices, and the observation is a {leaf}. It must be discrete, "
                    "or a Box of integers with bounds from 0 up"
                )
        self.starts, self.highest = np.concatenate(starts), np.concatenate(highest)

    def encode(self, values: np.ndarray) -> np.ndarray:
        """Return the indices of (rows, entries) values."""
        indices = values - self.starts
        wrong = ~((indices >= 0) & (indices <= self.highest) & (indices % 1 == 0))
        if wrong.any():
            raise ValueError(f"{values[wrong][0]:g} is not one of its values")
        return indices.astype(np.float32)


class ObservationError(CaffePGError):
    """An observation does not belong to its space."""


def width(space: Any) -> int:
    """Return the length of one flattened observation, in which discrete values are one-hot."""
    return sum(
        math.prod(leaf.shape) if is_numeric(leaf) else int(choices(leaf)[0].sum())
        for leaf in leaves(space)
    )


def is_numeric(space: Any) -> bool:
    return isinstance(space, (spaces.Box, spaces.MultiBinary))


def input_shape(
    space: Any, declared: Shape = (), as_image: bool = False, as_indices: bool = False
) -> Shape:
    """Return the shape of one row of the input for `space`, where the prototxt says `declared`."""
    size = len(Indices(space).highest) if as_indices else width(space)
    if size == 0:
        raise CaffePGError(f"the observation space {space} is empty")
    limits.check("an observation", size, limits.DIMENSION, "values")
    if as_image or (is_byte_image(space) and not as_indices):
        return image_shape(space)
    if declared and min(declared) > 0 and math.prod(declared) == size:
        return declared
    if is_numeric(space) and len(space.shape) > 1 and len(declared) != 1:
        return (1,) * (len(declared) - len(space.shape)) + space.shape
    return (size,)


class Observations:
    """The converter between the observations of one space and the inputs of one net.

    Args:
        space: The observation space.
        shapes: The shape of one row of each input.
        per_key: Whether each input takes the key of a Dict that it is named after. Otherwise the
            input `obs` takes the whole observation.
        float_images: The inputs that are images although their values are not bytes.
        indexed: The inputs that take whole numbers as indices. Other inputs of bytes are images.
        float64_inputs: The inputs that keep all their digits until a normaliser has centred them.
    """

    def __init__(
        self,
        space: Any,
        shapes: Mapping[str, Shape],
        per_key: bool,
        float_images: Iterable[str] = (),
        indexed: Iterable[str] = (),
        float64_inputs: Iterable[str] = (),
    ) -> None:
        if per_key:  # A key that no input takes may hold anything, such as text.
            supported = [
                (key, part) for key, part in children(space) if structure.is_supported(part)
            ]
            space = spaces.Dict(supported)
        self.space, self.shapes, self.per_key = space, dict(shapes), per_key
        self.spaces = {name: space[name] if per_key else space for name in shapes}
        self.float_images = sorted(float_images)
        self.indices = {name: Indices(self.spaces[name]) for name in sorted(indexed)}
        self._of_bytes = {name for name, part in self.spaces.items() if is_byte_image(part)}
        self._of_bytes.difference_update(self.indices)
        self.images = {*self._of_bytes, *self.float_images}
        self.transposed = {name for name in self.images if channels_last(self.spaces[name])}
        self.float64_inputs = sorted(float64_inputs)
        self.dtypes: dict[str, Any] = dict.fromkeys(
            shapes, np.dtype(np.float32)
        )  # of what `encode` returns
        self.dtypes.update(dict.fromkeys(self._of_bytes, np.dtype(np.uint8)))
        self.dtypes.update(dict.fromkeys(self.float64_inputs, np.dtype(np.float64)))
        self.row_bytes = sum(math.prod(shapes[x]) * self.dtypes[x].itemsize for x in shapes)
        # In the usual case, the input `obs` is just the stacked observations, of this shape.
        is_special = self.images or self.indices
        plain = is_numeric(space) and not is_special and space.shape == self.shapes["obs"]
        self.plain_shape = space.shape if plain else None

    @property
    def numeric_inputs(self) -> list[str]:
        """The inputs that hold neither images nor indices, which a normaliser scales."""
        return [x for x in self.shapes if x not in self.images and x not in self.indices]

    def for_normalizer(self) -> Observations:
        """Return a converter that keeps in float64 whatever float32 would round."""

        def is_rounded(leaf: Any) -> bool:
            return isinstance(leaf, spaces.Box) and not np.can_cast(leaf.dtype, np.float32)

        names = [x for x in self.numeric_inputs if any(map(is_rounded, leaves(self.spaces[x])))]
        return Observations(
            self.space, self.shapes, self.per_key, self.float_images, self.indices, names
        )

    def fits(self, space: Any) -> bool:
        if self.per_key and isinstance(space, spaces.Dict):
            return all(
                key in space.spaces and same_layout(space[key], self.space[key])
                for key in self.shapes
            )
        return same_layout(self.space, space)

    def encode(self, batch: Sequence[Any]) -> Inputs:
        """Return new arrays with a row for each observation, in the types of `dtypes`."""
        try:
            if self.plain_shape:
                array = np.array(batch, self.dtypes["obs"])
                if array.shape[1:] == self.plain_shape:
                    return {"obs": array}
            return {
                name: self._encode(name, column(batch, name) if self.per_key else batch)
                for name in self.shapes
            }
        except (ValueError, TypeError, LookupError) as error:
            cause = f"it has no key {error}" if isinstance(error, KeyError) else error
            raise ObservationError(f"an observation does not fit {self.space}: {cause}") from None

    def _encode(self, name: str, batch: Sequence[Any]) -> np.ndarray:
        space = self.spaces[name]
        if name in self._of_bytes:
            array = _stacked(space, batch, None)
            if array.dtype != np.uint8 and not (array.astype(np.uint8) == array).all():
                raise ValueError("its pixels are not whole numbers from 0 to 255")
            array = array.astype(np.uint8, copy=False)
        elif name in self.indices:
            array = self.indices[name].encode(_flattened(space, batch, np.float64, one_hot=False))
        elif name in self.images:
            array = _stacked(space, batch, np.float32)
        else:
            array = _flattened(space, batch, self.dtypes[name])
        if name in self.transposed:
            array = np.ascontiguousarray(np.moveaxis(array, -1, -3))
        return array.reshape(len(batch), *self.shapes[name])

    def decode(self, inputs: Inputs) -> Any:
        """Undo `encode`, and return an array, or a dict or tuple of them as a vector env does."""
        parts = {name: self._decoded(name, inputs[name]) for name in self.spaces}
        return parts if self.per_key else parts["obs"]

    def decode_key(self, key: str, values: np.ndarray) -> Any:
        """Undo `encode` for one key of a Dict, given that key's columns of the inputs."""
        return self._decoded(key, values) if self.per_key else _unflattened(self.space[key], values)

    def _decoded(self, name: str, array: np.ndarray) -> Any:
        space = self.spaces[name]
        if name in self.transposed:
            *frames, height, across, channels = space.shape
            planes = array.reshape(len(array), *frames, channels, height, across)
            return np.moveaxis(planes, -3, -1)
        if name in self.indices:
            values = array.reshape(len(array), -1) + self.indices[name].starts
            return _unflattened(space, values, one_hot=False)
        return _unflattened(space, array.reshape(len(array), -1))

    def unbatch(self, obs: Any) -> tuple[Sequence[Any], bool]:
        """Return the observations in `obs`, and whether it was a single one.

        A batch is an array or a list of observations, or a vector env's dict or tuple of arrays.
        """
        space = self.space
        if self.per_key and isinstance(obs, dict):  # It needs only the keys of the inputs.
            space = spaces.Dict([(key, part) for key, part in children(space) if key in obs])
        try:
            if _extra_axes(space, obs) <= 0:
                return [obs], True
            return _items(space, obs), False
        except (ValueError, TypeError, LookupError, AttributeError):
            return (obs, False) if isinstance(obs, list) else ([obs], True)


def _extra_axes(space: Any, obs: Any) -> int:
    if isinstance(space, spaces.Tuple) and isinstance(obs, (list, np.ndarray)):
        # Unlike a tuple, a list holds observations, unless it can only be one itself.
        first = obs[0] if len(obs) else ()
        if isinstance(first, tuple) or np.ndim(first) > len(space[0].shape or ()):
            raise ValueError("a list of observations")
    if isinstance(space, NESTED):
        key, child = children(space)[0]
        return _extra_axes(child, obs[key])
    return 1 if np.shape(obs) == (0,) else np.ndim(obs) - len(space.shape)


def _items(space: Any, batch: Any) -> Sequence[Any]:
    if not isinstance(space, NESTED):
        return batch
    keys, parts = zip(*((key, _items(part, batch[key])) for key, part in children(space)))
    if len(set(map(len, parts))) > 1:
        raise ValueError("parts of unequal length")
    return [dict(zip(keys, item)) for item in zip(*parts)]


def _stacked(space: Any, batch: Sequence[Any], dtype: Any) -> np.ndarray:
    array = np.array(batch, dtype)
    if [n for n in array.shape[1:] if n != 1] != [n for n in space.shape if n != 1]:
        raise ValueError(f"its shape is {array.shape[1:]}, not {space.shape}")
    return array.reshape(len(batch), *space.shape)


def _flattened(space: Any, batch: Sequence[Any], dtype: Any, one_hot: bool = True) -> np.ndarray:
    """Do what gymnasium.spaces.flatten does, but for a whole batch at once, and with checks."""
    if isinstance(space, NESTED):
        parts = [_flattened(x, column(batch, key), dtype, one_hot) for key, x in children(space)]
        return np.concatenate(parts, axis=1)
    if is_numeric(space) or not one_hot:
        return _stacked(space, batch, dtype).reshape(len(batch), -1)
    sizes, starts = choices(space)
    indices = _stacked(space, batch, np.float64).reshape(len(batch), -1) - starts
    wrong = ~((indices >= 0) & (indices < sizes) & (indices % 1 == 0))
    if wrong.any():
        raise ValueError(f"{(indices + starts)[wrong][0]:g} is not a value of {space}")
    hot = np.zeros((len(batch), sizes.sum()), dtype)
    np.put_along_axis(hot, indices.astype(np.intp) + sizes.cumsum() - sizes, 1, axis=1)
    return hot


def _unflattened(space: Any, array: np.ndarray, one_hot: bool = True) -> Any:
    """Undo `_flattened`."""
    if isinstance(space, NESTED):
        parts = list(leaves(space))
        ends = np.cumsum([width(leaf) if one_hot else structure.entries(leaf) for leaf in parts])
        own = zip(parts, np.split(array, ends[:-1], axis=1))
        return structure.nested(space, (_unflattened(leaf, part, one_hot) for leaf, part in own))
    if one_hot and not is_numeric(space):
        sizes, starts = choices(space)
        hot = array.nonzero()[1].reshape(len(array), len(sizes))
        array = hot - (sizes.cumsum() - sizes) + starts
    return array.reshape(len(array), *space.shape).astype(space.dtype, copy=False)


def count_rows(inputs: Inputs) -> int:
    return len(next(iter(inputs.values())))


def first_bad_row(inputs: Inputs) -> int | None:
    """Return the first row that holds NaN or infinity, if there is one."""
    for array in inputs.values():
        if array.itemsize > 1 and not kernels.all_finite(array):
            return int(np.nonzero(~np.isfinite(array))[0][0])
    return None
