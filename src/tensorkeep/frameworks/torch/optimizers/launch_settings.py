"""Reads from optimizers and schedulers what the program had set at its launch, as far as that can be known.

A restore compares these settings with those of the saved run's launch. See `objects/settings.py`.
"""

from __future__ import annotations

import copy
import dis
import inspect
import re
from contextlib import suppress
from functools import lru_cache, partial
from itertools import pairwise
from types import FunctionType
from typing import Any, NamedTuple

import torch

from tensorkeep.frameworks.torch import private
from tensorkeep.objects.settings import (
    NOT_PLAIN,
    Launch,
    Values,
    as_plain,
    exactly,
    launch_of,
    without_computed,
)

MEMBER_FIELDS = ("params", "param_names")
"""The entries of a group that list its parameters."""
KERNEL_OPTIONS = ("fused", "foreach", "capturable")
"""The entries of a group that depend on the hardware, and so keep their live values."""
SCHEDULER_FIELDS = {"initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}
"""The entries that schedulers add to a group."""
FUNCTIONS = "lr_lambdas"
"""The attribute in which a scheduler keeps the user's functions of the step."""
FUNCTION_NAME = "__name__"
DEFAULT_RATE = "lr/default"
"""The name of the optimizer's default rate, which a scheduler may have replaced with one of its own."""

_NOT_SETTINGS = {"self", "optimizer", "last_epoch", "verbose", "base_lrs", "schedulers", FUNCTIONS}
_CONFIGS = re.compile(r"(?i)args|cfg|conf(ig)?|flags|hparams|opt(ion)?s?")
_LIBRARIES = ("transformers.", "diffusers.")
_MOST_CALLS = 5


class Start(NamedTuple):
    """A scheduler's state, and its optimizer's groups, before the scheduler's first step."""

    state: dict[str, Any]
    groups: list[dict[str, Any]]


def group_launch(optimizer: Any, number: int, *, is_late: bool) -> Launch:
    """Returns the launch settings of one parameter group. `is_late` says that training may have begun."""
    group = optimizer.param_groups[number]
    is_late = is_late or bool(optimizer.state)
    return launch_of(optimizer, lambda: Launch(_group_values(optimizer, group, is_late)), number)


def settings_in(group: dict[str, Any]) -> dict[str, Any]:
    """Returns a group's hyperparameters as they were before a scheduler changed them."""
    values = {name: each for name, each in group.items() if name not in (*MEMBER_FIELDS, *KERNEL_OPTIONS)}
    if "initial_lr" in values:
        values["lr"] = values.pop("initial_lr")
    if "base_momentum" in values:
        values.pop("momentum", None)
        if "betas" in values:
            values["betas/1"] = values.pop("betas")[1]
    return values


def _group_values(optimizer: Any, group: dict[str, Any], is_late: bool) -> Values:
    """Returns what each of a group's settings may have been at the launch. It leaves out unknown ones."""
    defaults, arguments = getattr(optimizer, "defaults", {}), _arguments_of(optimizer.__class__)
    # What the constructor puts into every group by itself is state, such as a count of steps.
    given = {
        name: each for name, each in settings_in(group).items() if name in arguments or name not in defaults
    }
    values = exactly(given | ({DEFAULT_RATE: defaults.get("lr")} if "initial_lr" in group else {}))
    if not is_late:
        return values
    for name in list(values):
        if name in (*SCHEDULER_FIELDS, "betas/1", DEFAULT_RATE) or (name == "lr" and "initial_lr" in group):
            continue
        # In mid-run, a value that differs from the default is ambiguous: the group may have been given its
        # own, or training may have moved it.
        # A tensor default is shared with the group, so a change in place has erased the launch value.
        is_overwritten = torch.is_tensor(defaults.get(name)) and private.writes_to(defaults[name])
        if is_overwritten or (default := as_plain(defaults.get(name, NOT_PLAIN))) is NOT_PLAIN:
            del values[name]
        elif default == values[name][0]:
            continue
        elif len(optimizer.param_groups) == 1 or name in without_computed(values):
            values[name].insert(0, default)
        else:
            del values[name]
    return values


def scheduler_launch(scheduler: Any) -> Launch:
    """Returns a scheduler's launch settings, with its `Start` as the snapshot if it has not yet stepped."""

    def read() -> Launch:
        # A ChainedScheduler has no count of its own.
        first = getattr(scheduler, private.SCHEDULER_PARTS, [None])[0]
        is_late = getattr(scheduler, "last_epoch", getattr(first, "last_epoch", 0)) > 0
        start = None
        if not is_late:
            # If it cannot be copied, there is no snapshot, and its schedule cannot be computed anew.
            with suppress(Exception):
                groups = [{**group, "params": []} for group in scheduler.optimizer.param_groups]
                start = copy.deepcopy(Start(scheduler.state_dict(), groups))
        return Launch(exactly(_scheduler_values(scheduler, is_late)), start)

    return launch_of(scheduler, read)


def _scheduler_values(scheduler: Any, is_late: bool) -> dict[str, Any]:
    """Returns the settings of a scheduler, its functions and its parts, by their paths."""
    cls = scheduler.__class__
    arguments, moved = _arguments_of(cls), _assigned_in_training(cls)
    is_torchs = cls.__module__.startswith("torch.")
    values = {}
    for name, value in vars(scheduler).items():
        is_argument = name.lstrip("_") in arguments and name.lstrip("_") not in _NOT_SETTINGS
        is_fixed = (
            name not in moved and name not in _NOT_SETTINGS and name not in private.SCHEDULER_BOOKKEEPING
        )
        # An attribute that never changes is taken to be derived from the arguments.
        is_derived = is_fixed and (is_torchs or type(value) in (int, float))
        if is_derived or (is_argument and (is_fixed or is_torchs or not is_late)):
            values[name] = value
    for number, function in enumerate(getattr(scheduler, FUNCTIONS, ())):
        values |= {f"{FUNCTIONS}/{number}/{name}": each for name, each in _constants_of(function).items()}
    for number, part in enumerate(getattr(scheduler, private.SCHEDULER_PARTS, ())):
        values |= {
            f"{private.SCHEDULER_PARTS}/{number}/{name}": each
            for name, each in _scheduler_values(part, is_late).items()
        }
    return values


def _constants_of(function: Any, callers: tuple[Any, ...] = ()) -> dict[str, Any]:
    """Returns the numbers that a function of the step was made with, and its name if it is a library's.

    Those of the functions that it calls have names such as `helper.total`.
    """
    inner = getattr(function, "func", function)
    is_known = isinstance(inner, FunctionType) and str(inner.__module__).startswith(_LIBRARIES)
    found: dict[str, Any] = {FUNCTION_NAME: inner.__qualname__} if is_known else {}
    if isinstance(function, partial):
        found |= function.keywords
        values = {f"args.{number}": each for number, each in enumerate(function.args)}
        if not is_known:
            values["func"] = inner
    elif isinstance(function, FunctionType):
        values = _variables_of(function)
    else:
        moved = _assigned_in_training(function.__class__)
        values = {name: each for name, each in getattr(function, "__dict__", {}).items() if name not in moved}
    callers = (*callers, function)
    for name, each in values.items():
        if type(each) in (int, float):
            found[name] = each
        elif _is_helper(each, function) and each not in callers and len(callers) < _MOST_CALLS:
            found |= {f"{name}.{inside}": value for inside, value in _constants_of(each, callers).items()}
    return found


def _is_helper(value: Any, caller: Any) -> bool:
    """Says whether a value is a function that may hold settings. One that is merely imported holds none."""
    if not isinstance(value, FunctionType):
        return isinstance(value, partial)
    is_made = "<locals>" in value.__qualname__
    return is_made or value.__globals__ is getattr(caller, "__globals__", value.__globals__)


def _variables_of(function: FunctionType) -> dict[str, Any]:
    """Returns the outer variables that a function only reads, its defaults, and its fields of a config."""
    code, uses = function.__code__, [(each.opname, each.argval) for each in dis.get_instructions(function)]
    loaded = [value if type(value) is tuple else (value,) for name, value in uses if "LOAD" in name]
    if not code.co_argcount or not any(code.co_varnames[0] in each for each in loaded):
        return {}  # It ignores the step, so the loop must be moving one of its variables.
    try:
        found = inspect.getclosurevars(function)
    except ValueError:
        # A variable has no value yet.
        return {}
    defaults = zip(
        code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1], strict=False
    )
    variables = {**found.globals, **found.nonlocals, **dict(defaults)}
    for (_, owner), (_, field) in pairwise(uses):
        if type(owner) is type(field) is str and owner in variables and _CONFIGS.fullmatch(owner):
            config = variables[owner]
            value = config.get(field) if isinstance(config, dict) else getattr(config, field, None)
            variables[f"{owner}.{field}"] = value
    assigned = {value for name, value in uses if name.startswith("STORE")}
    return {name: each for name, each in variables.items() if name.rpartition(".")[2] not in assigned}


@lru_cache
def _arguments_of(cls: type) -> frozenset[str]:
    """Returns the names of the parameters of a class's constructor, and of those of its bases."""
    constructors = (vars(base).get("__init__") for base in cls.__mro__)
    signatures = (inspect.signature(each) for each in constructors if isinstance(each, FunctionType))
    return frozenset(name for each in signatures for name in each.parameters)


@lru_cache
def _assigned_in_training(cls: type) -> frozenset[str]:
    """Returns the attributes that any method but the constructor assigns to."""
    methods = (each for base in cls.__mro__ for name, each in vars(base).items() if name != "__init__")
    return frozenset(
        each.argval
        for method in map(inspect.unwrap, filter(inspect.isfunction, methods))
        for each in dis.get_instructions(method)
        if each.opname == "STORE_ATTR"
    )
