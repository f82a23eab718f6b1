"""ROS parameters, declared from frozen dataclasses and checked by them."""

from collections.abc import Callable
from dataclasses import Field, fields, replace
from typing import Any, TypeVar

from rcl_interfaces.msg import FloatingPointRange, IntegerRange, ParameterDescriptor, SetParametersResult
from rclpy.exceptions import ParameterException
from rclpy.node import Node
from rclpy.parameter import Parameter

from liver_completion_ros.errors import InputError
from liver_completion_ros.nodes.settings import Setup

Group = TypeVar("Group")


class Parameters:
    """`parameters[CropSettings]` is always the current, valid settings of that class."""

    def __init__(self, node: Node, groups: tuple[type, ...], is_configured: Callable[[], bool]) -> None:
        self._is_configured = is_configured
        self._groups = {
            group: group(**{declared.name: _declare(node, declared) for declared in fields(group)}) for group in groups
        }
        node.add_on_set_parameters_callback(self._on_set)

    def __getitem__(self, group: type[Group]) -> Group:
        return next(settings for settings in self._groups.values() if isinstance(settings, group))

    def _on_set(self, parameters: list[Parameter]) -> SetParametersResult:
        given = {parameter.name: parameter.value for parameter in parameters}
        try:
            self._groups = {group: self._changed(settings, given) for group, settings in self._groups.items()}
        except InputError as error:
            return SetParametersResult(successful=False, reason=str(error))
        return SetParametersResult(successful=True)

    def _changed(self, settings: Any, given: dict[str, Any]) -> Any:
        changes = {each.name: _typed(each, given[each.name]) for each in fields(settings) if each.name in given}
        changed = replace(settings, **changes)
        if isinstance(settings, Setup) and changed != settings and self._is_configured():
            raise InputError(f"{', '.join(changes)} is read when the node is configured: deactivate and clean up first")
        return changed


def _declare(node: Node, declared: Field) -> Any:
    default = list(declared.default) if isinstance(declared.default, tuple) else declared.default
    try:
        return _typed(declared, node.declare_parameter(declared.name, default, _descriptor(declared)).value)
    except ParameterException as error:
        raise InputError(str(error)) from None


def _descriptor(declared: Field) -> ParameterDescriptor:
    # Dynamic, because people type 1 for 1.0. `_typed` checks the type instead.
    is_dynamic = isinstance(declared.default, float | tuple)
    descriptor = ParameterDescriptor(description=declared.metadata["description"], dynamic_typing=is_dynamic)
    if choices := declared.metadata.get("choices"):
        descriptor.additional_constraints = f"one of: {', '.join(choices)}"
    if limits := declared.metadata.get("range"):
        low, high = limits
        if isinstance(declared.default, int):
            descriptor.integer_range = [IntegerRange(from_value=low, to_value=high, step=1)]
        else:
            descriptor.floating_point_range = [FloatingPointRange(from_value=float(low), to_value=float(high))]
    return descriptor


def _typed(declared: Field, value: Any) -> Any:
    def number(each: Any) -> float:
        if type(each) not in (int, float):
            raise InputError(f"{declared.name} must be like {declared.default}, not {value!r}")
        return float(each)

    if isinstance(declared.default, tuple):
        return tuple(map(number, value if hasattr(value, "__iter__") else [value]))
    return number(value) if isinstance(declared.default, float) else value
