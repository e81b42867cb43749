"""A rule as an `nn.Module`."""

from typing import Any

import torch
from torch import Tensor


class RuleModule(torch.nn.Module):
    """Applies `rule` with `options`. Each option is also an attribute, so it can be read and scheduled."""

    def __init__(self, rule: Any, options: dict[str, Any]) -> None:
        super().__init__()
        self.rule = rule
        self.options = {name: value for name, value in options.items() if not isinstance(value, Tensor)}
        # As buffers, tensors follow the module to another device.
        self.tensor_options = tuple(name for name in options if name not in self.options)
        for name in self.tensor_options:
            self.register_buffer(name, options[name], persistent=False)

    def forward(self, *inputs: Any, **named: Any) -> Any:
        tensors = {name: getattr(self, name) for name in self.tensor_options}
        return self.rule.apply(*inputs, **{**self.options, **tensors, **named})

    def __getattr__(self, name: str) -> Any:
        options = self.__dict__.get("options", {})
        return options[name] if name in options else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("options", ()) and name not in self.__dict__:
            self.options[name] = value
        elif name in self.__dict__.get("tensor_options", ()) and isinstance(value, (int, float, complex)):
            super().__delattr__(name)
            self.tensor_options = tuple(each for each in self.tensor_options if each != name)
            self.options[name] = value
        else:
            super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        if name in self.options and name not in self.__dict__:
            del self.options[name]
            self.tensor_options += (name,)  # It is about to become a buffer or an ordinary attribute.
        else:
            super().__delattr__(name)

    def extra_repr(self) -> str:
        options = [f"{name}={value!r}" for name, value in self.options.items()]
        return ", ".join([self.rule.__name__, *options, *self.tensor_options])
