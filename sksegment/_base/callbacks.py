"""scikit-learn's callback protocol, in which each row of `history_` is a subtask of the fit."""

import copy
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from sklearn import get_config
from sklearn.callback import CallbackContext
from sklearn.utils.metadata_routing import process_routing

from sksegment._base.state import is_fitted_attribute
from sksegment._utils.types import ImagesLike, TargetLike

if TYPE_CHECKING:
    from sksegment._base.estimator import BaseImageEstimator

_FIT_ARGUMENTS = ("sample_weight", "X_val", "y_val")


class CallbackNotifier:
    """Calls the hooks of the callbacks that were given to `set_callbacks`."""

    def __init__(
        self,
        estimator: "BaseImageEstimator",
        X: ImagesLike,
        y: TargetLike,
        metadata: Mapping[str, object],
    ) -> None:
        """`metadata` has the other arguments of `fit`."""
        metadata = {name: value for name, value in metadata.items() if value is not None}
        self._begin_metadata = self._end_metadata = metadata
        if get_config()["enable_metadata_routing"]:
            routed = process_routing(estimator, "fit", **metadata).callback
            self._begin_metadata = routed.on_fit_task_begin
            self._end_metadata = routed.on_fit_task_end
        elif unknown_names := metadata.keys() - _FIT_ARGUMENTS:
            raise TypeError(
                f"fit got the unexpected arguments {sorted(unknown_names)}. To pass metadata to "
                "callbacks, call sklearn.set_config(enable_metadata_routing=True)."
            )
        self._estimator = estimator
        self._X = X
        self._y = y
        self.has_callbacks = hasattr(estimator, "_skl_callbacks")
        # The number of rows is known only once the data is read, if at all.
        self._root = estimator._init_callback_context(max_subtasks=None)
        self._subtask: CallbackContext | None = None
        self._begin_task(self._root)

    def begin_subtask(self) -> None:
        self._subtask = self._root.subcontext(task_name="epoch")
        self._begin_task(self._subtask)

    def end_subtask(self, fitted: "BaseImageEstimator") -> bool:
        """Report the state of `fitted`, and begin the next subtask. Return whether to stop."""
        assert self._subtask is not None
        should_stop = self._end_task(self._subtask, lambda: _snapshot_attributes(fitted))
        self._subtask = None
        if not should_stop:
            self.begin_subtask()
        return should_stop

    def end_fit(self) -> None:
        # As in scikit-learn's L-BFGS fits, the last subtask that began is empty.
        if self._subtask is not None:
            self._end_task(self._subtask, None)
        self._end_task(self._root, {})

    def propagate_to(self, estimator: "BaseImageEstimator") -> AbstractContextManager[object]:
        """Make the fit of `estimator` a subtask, which gets the auto-propagated callbacks."""
        return self.create_fit_context().propagate_callback_context(estimator)

    def create_fit_context(self) -> CallbackContext:
        """Return the context of another estimator's fit, which can be sent to a worker process."""
        return self._root.subcontext(task_name="fit")

    def _begin_task(self, context: CallbackContext) -> None:
        context.call_on_fit_task_begin(
            estimator=self._estimator, X=self._X, y=self._y, metadata=self._begin_metadata
        )

    def _end_task(self, context: CallbackContext, attributes: object) -> bool:
        return context.call_on_fit_task_end(
            estimator=self._estimator,
            X=self._X,
            y=self._y,
            metadata=self._end_metadata,
            reconstruction_attributes=attributes,
        )


def _snapshot_attributes(estimator: "BaseImageEstimator") -> dict[str, object]:
    """Return the fitted attributes, with a network that further training does not change."""
    names = filter(is_fitted_attribute, vars(estimator))
    attributes = {name: getattr(estimator, name) for name in names}
    return attributes | {"module_": copy.deepcopy(estimator.module_).eval()}
