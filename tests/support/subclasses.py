"""A tensor subclass and an optimizer such as a user would write. The subclass has hardly any operators."""

import dataclasses
import enum

import torch


class Rounding(enum.Enum):
    NEAREST = "nearest"
    DOWN = "down"


@dataclasses.dataclass(frozen=True)
class Scheme:
    levels: int = 127
    rounding: Rounding = Rounding.NEAREST


class Scaled(torch.Tensor):
    @staticmethod
    def __new__(cls, codes, scale, scheme):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32, device=codes.device)

    def __init__(self, codes, scale, scheme):
        self.codes, self.scale, self.scheme = codes, scale, scheme

    @classmethod
    def of(cls, values, scheme=Scheme(), nested=False):
        scale = values.abs().amax(-1, keepdim=True).clamp(min=1e-9) / scheme.levels
        return cls((values / scale).round().to(torch.int8), cls.of(scale) if nested else scale, scheme)

    def plain(self):
        return self.codes * (self.scale.plain() if isinstance(self.scale, Scaled) else self.scale)

    def __tensor_flatten__(self):
        return ["codes", "scale"], {"scheme": self.scheme}

    @classmethod
    def __tensor_unflatten__(cls, inner, context, shape, strides):
        return cls(inner["codes"], inner["scale"], context["scheme"])

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.detach.default:
            return cls(args[0].codes, args[0].scale, args[0].scheme)
        raise NotImplementedError(func)

    def __repr__(self):
        return f"Scaled({list(self.shape)})"


class ScaledMomentum(torch.optim.Optimizer):
    def __init__(self, parameters, lr=0.1):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state[parameter]
                moment = parameter.grad + (0.9 * state["moment"].plain() if state else 0)
                state["moment"] = Scaled.of(moment, Scheme(63, Rounding.DOWN))
                parameter -= group["lr"] * state["moment"].plain()


def parts_of(value):
    """Copies of the innermost tensors of a nest of containers and subclasses, with those classes' names."""
    if isinstance(value, dict):
        return {name: parts_of(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(parts_of, value))
    if hasattr(value, "to_local"):
        return parts_of(value._local_tensor)
    if hasattr(value, "__tensor_flatten__"):
        names = value.__tensor_flatten__()[0]
        return type(value).__name__, {name: parts_of(getattr(value, name)) for name in names}
    return value.detach().clone() if torch.is_tensor(value) else value
