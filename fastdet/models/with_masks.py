"""Detections with masks. They unpack as those without do, so that one program serves every model."""

from collections.abc import Iterable
from typing import Any, ClassVar, TypeVar

from torch import Tensor
from torch.utils import _pytree as pytree

T = TypeVar("T", bound="WithMasks")


class WithMasks(tuple[Any, ...]):
    """Gives a named tuple a last field, `masks`, which is not among its items but which every copy keeps."""

    masks: Tensor
    __match_args__: ClassVar[tuple[str, ...]]  # the named tuple's fields

    def __new__(cls, *values: Any, **named: Any) -> Any:
        names = (*cls.__match_args__, "masks")
        given = dict(zip(names, values, strict=False), **named)
        if len(values) + len(named) != len(names) or given.keys() != set(names):
            raise TypeError(f"{cls.__name__} takes each of {', '.join(names)} once")
        own = tuple.__new__(cls, (given[name] for name in cls.__match_args__))
        own.masks = given["masks"]
        return own

    def __init_subclass__(cls) -> None:
        pytree.register_pytree_node(
            cls,
            lambda own: (list(own._asdict().values()), None),
            lambda values, _: cls(*values),
            serialized_type_name=f"{cls.__module__}.{cls.__name__}",
            flatten_with_keys_fn=lambda own: (
                [(pytree.GetAttrKey(name), value) for name, value in own._asdict().items()],
                None,
            ),
        )

    @property
    def _fields(self) -> tuple[str, ...]:
        """Not on the class: torch would take that for a plain named tuple, and map its items alone."""
        return self.__match_args__

    @classmethod
    def _make(cls: type[T], values: Iterable[Any]) -> T:
        return cls(*values)

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True), masks=self.masks)

    def _replace(self, **changes: Any) -> Any:
        return type(self)(**self._asdict() | changes)

    __replace__ = _replace  # for copy.replace

    def __getnewargs__(self) -> tuple[Any, ...]:
        return (*self, self.masks)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self._asdict().items())})"
