"""Small functions that a GPU runs as one kernel. On a CPU, compiling costs more than it gains."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled_on_gpus(function: Function) -> Function:
    """The first argument is a tensor. Sizes are symbolic, so a new length compiles nothing."""
    compiled = cache(lambda: torch.compile(function, dynamic=True, fullgraph=True))

    @wraps(function)
    def run(*arguments: Any) -> Any:
        return (compiled() if arguments[0].is_cuda else function)(*arguments)

    return cast(Function, run)
