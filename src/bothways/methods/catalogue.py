"""The registry of built-in methods, and the resolution of the `methods` argument."""

import inspect
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, fields, is_dataclass, replace
from typing import Any

from bothways import methods
from bothways.core.errors import InputError, build_unknown_name_error, format_list
from bothways.core.signatures import get_signature
from bothways.methods.absorbed_costs import list_slow_methods
from bothways.methods.base import BuiltIn
from bothways.methods.function_method import FunctionMethod
from bothways.models.batches import Batch, Feature, Regression, get_functional
from bothways.models.effects import AverageEffect
from bothways.models.observations import Observations
from bothways.models.priors import has_only_normal_priors
from bothways.models.registry import MODELS

BUILT_INS: dict[str, type[BuiltIn]] = {
    cls.name: cls
    for cls in (getattr(methods, name) for name in methods.__all__)
    if issubclass(cls, BuiltIn)
}


def list_method_names(kind: str | None) -> list[str]:
    return sorted(name for name, cls in BUILT_INS.items() if kind is None or kind in cls.kinds)


def validate_method_kind(method: BuiltIn, kind: str) -> None:
    if kind not in method.kinds:
        raise InputError(
            f'method "{method.name}" is not for {MODELS[kind].subject}. '
            f"The choices are {format_list(list_method_names(kind))}."
        )


def _find_feature_conflict(method: BuiltIn | type[BuiltIn], data: Batch) -> str:
    """Return why `method` cannot analyse `data`, or "" if it can."""
    features = data.features if isinstance(data, Regression) else frozenset()
    if not method.handles_clusters:  # its results get the caution on ignored clusters
        features -= {Feature.TWO_WAY}
    if unsupported := features - method.features:
        return f"does not support {format_list(sorted(unsupported))}"
    functional = get_functional(data)
    if functional and functional.matrix is None and method.averaging is None:
        return (
            "needs a linear contrast of the coefficients, and this effect is an average over rows"
        )
    missing = method.required_features - features
    return f"needs {format_list(sorted(missing))}" if missing else ""


def supports_data(method: type[BuiltIn], data: Batch) -> bool:
    return data.kind in method.kinds and not _find_feature_conflict(method, data)


def validate_method_support(method: BuiltIn, data: Batch) -> None:
    """Raise InputError unless `method` supports the kind and the features of `data`."""
    validate_method_kind(method, data.kind)
    if conflict := _find_feature_conflict(method, data):
        names = list_method_names(data.kind)
        choices = [name for name in names if not _find_feature_conflict(BUILT_INS[name], data)]
        raise InputError(
            f'method "{method.name}" {conflict}. For this model the choices are '
            f"{format_list(choices)}."
        )


def select_default_methods(data: Batch, prior: Any = None) -> list[str]:
    """Return the names of the default methods for `data`, with the primary first."""
    if isinstance(data, Observations):
        return data.list_default_methods(has_prior=prior is not None)
    names = MODELS[data.kind].default_methods
    if isinstance(data, Regression):
        is_effect = isinstance(data.functional, AverageEffect)
        if data.cluster is not None or data.weights is not None or is_effect:
            names = ("jackknife", "robust", *names)
        if prior is not None:
            if not has_only_normal_priors(prior, data):
                names = tuple(name for name in names if not hasattr(BUILT_INS[name], "prior"))
            names = (*names, "bayes_robust")
        slow_names = list_slow_methods(data)
        names = tuple(name for name in names if name not in slow_names)
        if data.second_cluster is not None:
            names = (*(name for name in names if BUILT_INS[name].handles_clusters), "hc1")
    return [n for n in dict.fromkeys(names) if not _find_feature_conflict(BUILT_INS[n], data)]


def resolve_methods(requested: Any, kind: str | None) -> dict[str, BuiltIn | FunctionMethod]:
    """Return the methods by label. `kind` is None if it is unknown until data are generated."""
    if isinstance(requested, Mapping):
        labelled = [(str(label), _resolve_method(item, kind)) for label, item in requested.items()]
    else:
        is_collection = isinstance(requested, Iterable) and not isinstance(requested, str)
        resolved = [
            _resolve_method(item, kind) for item in (requested if is_collection else [requested])
        ]
        labelled = [(method.name, method) for method in resolved]
    if not labelled:
        raise InputError(
            f"no method was given. The choices are {format_list(list_method_names(kind))}."
        )
    labels = [label for label, _ in labelled]
    for label in labels:
        if labels.count(label) > 1:
            raise InputError(
                f'two methods are labelled "{label}". Give the methods as a dict with distinct '
                "labels."
            )
    return dict(labelled)


def _resolve_method(item: Any, kind: str | None) -> BuiltIn | FunctionMethod:
    if isinstance(item, str):
        if item not in BUILT_INS:
            raise build_unknown_name_error("method", item, list_method_names(kind))
        item = BUILT_INS[item]
    if isinstance(item, type) and issubclass(item, BuiltIn):
        try:
            get_signature(item).bind()
        except TypeError as error:
            raise InputError(
                f"the method class {item.__name__} has required settings ({error}). Pass an "
                f"instance, as in {item.__name__}(...)."
            ) from None
        item = item()
    if isinstance(item, BuiltIn):
        if kind is not None:
            validate_method_kind(item, kind)
        return item
    if isinstance(item, FunctionMethod):
        return item
    if not callable(item):
        raise InputError(f"a method is a name, a built-in or a function, not {item!r}.")
    if _has_batch_interface(item):
        name = getattr(item, "__name__", type(item).__name__)
        raise InputError(
            f"the method {name} has the batch interface (kinds and __call__(data, context)) but "
            "is not a BuiltIn. Derive its class from bothways.methods.base.BuiltIn."
        )
    return FunctionMethod(item)


def _has_batch_interface(item: Any) -> bool:
    if not hasattr(item, "kinds"):
        return False
    parameters = get_signature(item.__call__ if isinstance(item, type) else item).parameters
    return hasattr(item, "school") or "context" in parameters


def apply_prior(labelled: Mapping[str, Any], prior: Any) -> dict[str, BuiltIn | FunctionMethod]:
    """Set `prior` on every method whose own `prior` is None."""
    accepting_labels = [
        label for label, method in labelled.items() if getattr(method, "prior", False) is None
    ]
    return {
        label: replace(method, prior=prior) if label in accepting_labels else method
        for label, method in labelled.items()
    }


def describe_method(method: BuiltIn | FunctionMethod) -> str:
    """Return one sentence on `method`, with the settings that differ from its defaults."""
    if isinstance(method, FunctionMethod):
        docstring = inspect.getdoc(method.function) if inspect.isfunction(method.function) else None
        return " ".join(
            (docstring or f"The user's function {method.name}.").split("\n\n")[0].split()
        )
    text = " ".join((inspect.getdoc(method) or "").split("\n\n")[0].split()).replace("`", "")
    defaults: dict[str, Any] = (
        {field.name: field.default for field in fields(method) if field.repr}
        if is_dataclass(method)
        else {name: MISSING for name in vars(method) if not name.startswith("_")}
    )
    changed = [
        f"{name} = {value}"
        for name, default in defaults.items()
        if (value := format_setting(getattr(method, name, default))) != format_setting(default)
    ]
    return f"{text} Here {format_list(changed)}." if changed else text


def format_setting(value: Any) -> str:
    """Format a setting without interpreting it, and without a memory address."""
    if isinstance(value, str):
        return repr(value)
    if isinstance(value, Mapping):
        return str(dict(value))
    if hasattr(value, "dist") and hasattr(value, "kwds"):  # a frozen SciPy distribution
        arguments = [*map(str, value.args), *(f"{k}={v}" for k, v in value.kwds.items())]
        return f"{value.dist.name}({', '.join(arguments)})"
    text = str(value)
    return getattr(value, "__name__", type(value).__name__) if " at 0x" in text else text
