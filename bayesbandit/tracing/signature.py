"""Which of a function's arguments are features, and whether a table can supply them."""

import dis
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from bayesbandit.data import checks
from bayesbandit.data.schema import Schema
from bayesbandit.tracing.program import (
    ModelError,
    Source,
)


def named_features(function: Callable[..., Any], params: Mapping[str, Any]) -> tuple[str, ...]:
    """The arguments after the first that have no default, and are not `params`, x or reward."""
    return tuple(
        name
        for name, argument in list(inspect.signature(function).parameters.items())[1:]
        if argument.default is argument.empty
        and argument.kind in (argument.POSITIONAL_OR_KEYWORD, argument.KEYWORD_ONLY)
        and name not in (*params, "x", "reward")
    )


def check_signature(source: Source, params: Mapping[str, Any]) -> None:
    """Check that the function can be called as `fn(arm, x=..., **params)`."""
    signature = inspect.signature(source.function)
    for name in ("arm", "x", "reward"):
        if name in params:
            raise ModelError(f"params cannot hold {name!r}, which is passed with the rows.")
    try:
        matrix = {"x": 0} if source.takes("x") else {}
        signature.bind(0, **params, **matrix, **dict.fromkeys(source.features))
    except TypeError as error:
        raise ModelError(
            f"{source.name}{signature} cannot be called with params {list(params)}: {error}. Write "
            "it as fn(arm, reward=None, **params), with any features by name or as x before "
            "reward, which needs its default."
        ) from None


def _text_compared_with(function: Callable[..., Any], name: str) -> str | None:
    """The text in a line such as `region == "west"`, which JAX takes to be False in silence."""
    steps = list(dis.get_instructions(function)) if hasattr(function, "__code__") else []
    for first, second, third in zip(steps, steps[1:], steps[2:], strict=False):
        for variable, constant in ((first, second), (second, first)):
            loaded = variable.argval if isinstance(variable.argval, tuple) else (variable.argval,)
            is_text = constant.opname == "LOAD_CONST" and isinstance(constant.argval, str)
            if third.opname == "COMPARE_OP" and is_text and loaded[-1:] == (name,):
                return constant.argval
    return None


def check_features(source: Source, schema: Schema) -> None:
    features = {feature.name: feature for feature in schema.features}
    if missing := [name for name in source.features if name not in features]:
        given = f"the features are {list(features)}" if features else "the features have no names"
        raise ModelError(
            f"{source.name} takes the feature {missing[0]!r}, but {given}. Give a table with "
            "that column, or if it is a setting, put it in params=."
        )
    for name, own in source.levels.items():
        theirs = features[name].levels if name in features else ()
        if not source.encodes and not (theirs and set(theirs) <= set(own)):
            raise ModelError(
                f"The levels of {name!r} in {source.name} are {checks.brief(list(own))}, but the "
                f"features' are {checks.brief(list(theirs))}. List all of them in levels=, in this "
                "model and in that of any environment."
            )
    for name in (name for name in source.features if features[name].levels):
        if (label := _text_compared_with(source.function, name)) is not None:
            raise ModelError(
                f"{source.name} compares {name!r} with {label!r}, but it gets codes, so that is "
                f"never true. With levels={{{name!r}: labels}}, compare it with "
                f"labels.index({label!r})."
            )
    if source.encodes or not source.takes("x"):
        return
    for name, _, levels, _ in schema.categories:
        if name not in source.features and any(isinstance(level, str) for level in levels):
            raise ModelError(
                f"Feature {name!r} is text, and {source.name} takes x as numbers. Name it, as in "
                f"fn(arm, {name}, reward=None), to get its codes, or encode it by pd.get_dummies."
            )
