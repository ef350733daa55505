"""Splitting a fitted model into its steps and its final estimator, without scikit-learn."""

import sys
from typing import Any

from sksegment._utils.params import InvalidParameterError


def _is_sklearn_instance(value: object, module_name: str, class_name: str) -> bool:
    """No instance can exist before its module is imported, so this does not import it."""
    return isinstance(value, getattr(sys.modules.get(f"sklearn.{module_name}"), class_name, ()))


def split_pipeline(model: Any) -> tuple[list[Any], Any]:
    """Return the steps and the final estimator, with every meta-estimator unwrapped.

    Those are Pipelines, fitted searches and frozen estimators, nested in any order.
    """
    if _is_sklearn_instance(model, "frozen", "FrozenEstimator"):
        return split_pipeline(model.estimator)
    if hasattr(model, "best_estimator_"):
        return split_pipeline(model.best_estimator_)
    if not _is_sklearn_instance(model, "pipeline", "Pipeline"):
        return [], model
    parts = []
    for _, step in model.steps:
        inner_steps, last_step = split_pipeline(step)
        parts += [*inner_steps, last_step]
    return [step for step in parts[:-1] if step not in (None, "passthrough")], parts[-1]


def split_fitted_pipeline(model: Any) -> tuple[list[Any], Any]:
    """Return the result of `split_pipeline`, or raise if it ends in a search without a model."""
    steps, estimator = split_pipeline(model)
    if hasattr(estimator, "refit"):
        from sklearn.utils.validation import check_is_fitted

        check_is_fitted(estimator)
        raise InvalidParameterError(
            f"This {type(estimator).__name__} has no best_estimator_, because it was fitted with "
            "refit=False. Fit its estimator with best_params_, or search with refit=True."
        )
    return steps, estimator
