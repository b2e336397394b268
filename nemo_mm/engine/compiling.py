"""Compile small functions into one GPU kernel. On a CPU, compiling costs more than it gains."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled_on_gpus(function: Function) -> Function:
    """Compile a function whose tensors, the first argument among them, are [tokens, ...].

    It gives no gradients, so call it inside an `autograd.Function`. Only the number of tokens is
    symbolic, and the tensors are detached: Dynamo would else compile again for each kind of view.
    """

    @wraps(function)
    def run(*arguments: Any) -> Any:
        # Dynamo would make graphs of their own for 0 and 1 tokens.
        if arguments[0].is_cpu or len(arguments[0]) < 2:
            return function(*arguments)
        plain = [value.detach() if torch.is_tensor(value) else value for value in arguments]
        for tensor in filter(torch.is_tensor, plain):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        with torch.no_grad():
            return _compiled(function)(*plain)

    return cast(Function, run)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)
