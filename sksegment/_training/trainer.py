"""The training loop."""

import math
import time
import warnings
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from tqdm import tqdm

from sksegment._data.loader import BatchLoader, TrainingBatch
from sksegment._devices.config import DeviceConfig, is_out_of_memory
from sksegment._devices.distributed import DistributedContext
from sksegment._devices.memory_format import move_module
from sksegment._models.layers import Network, pad_to_multiple
from sksegment._training.averaging import WeightAverager
from sksegment._training.batch_statistics import override_batch_norm
from sksegment._training.casting import WeightCaster
from sksegment._training.checkpoint import (
    Checkpoint,
    CheckpointData,
    flatten_optimizer_state,
    load_optimizer_state,
)
from sksegment._training.cuda_graph import CUDAGraphRunner, RNGContext
from sksegment._training.loss_tracker import DivergenceError, LossTracker
from sksegment._training.module_changes import ModuleSnapshot, set_frozen_parameters
from sksegment._training.optimizers import (
    OptimizerConfig,
    set_learning_rate,
    step_optimizer,
    transfer_optimizer_state,
)
from sksegment._training.running_statistics import BatchNormController
from sksegment._training.state import HistoryRow, StoppingCriteria, TrainerState
from sksegment._utils.progress import progress_bar
from sksegment._utils.types import Verbosity

_LOSS_FLUSH_INTERVAL = 50  # in steps; on a GPU, reading the losses drains the kernel queue
_MAX_RECALIBRATION_BATCHES = 24  # more batches do not change the score
_FORWARD_TIME_FRACTION = 0.5  # the maximum duration of a recalibration batch, relative to a step
_FINAL_DIVERGENCE_FACTOR = 1000  # times the first loss; large because it applies to a single batch
_MIN_PROGRESS = 1e-3  # with only a time limit, the progress of the first step is unknown
_BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"


class _StepInputs[Target](NamedTuple):
    images: Tensor
    target: Target
    #: The pixels from which batch norm computes its statistics. None means all pixels.
    labelled_mask: Tensor | None


@dataclass(kw_only=True)
class Trainer[Target]:
    module: Network
    loader: BatchLoader
    #: Returns the training target of a batch.
    encode_targets: Callable[[TrainingBatch], Target]
    #: Computes the loss from the module or its DDP wrapper, (n, bands, *size) images and a target.
    compute_loss: Callable[[nn.Module, Tensor, Target], Tensor]
    optimizer_config: OptimizerConfig
    criteria: StoppingCriteria
    device_config: DeviceConfig
    distributed: DistributedContext
    seed: int
    #: Returns the validation score for each history row.
    compute_validation_score: Callable[[], float] | None = None
    #: Is called with the history after each new row, and returns True to stop training.
    run_callbacks: Callable[[list[HistoryRow]], bool] | None = None
    checkpoint: Checkpoint | None = None
    #: The checkpoint data to resume from.
    resume_from: CheckpointData | None = None
    #: Whether batch norm computes its statistics from labelled pixels only.
    use_labelled_statistics: bool = False
    average_weights: bool = False
    verbose: Verbosity = False

    def __post_init__(self) -> None:
        device, dtype = self.device_config.device, self.device_config.dtype
        #: Whether `run` raised but left a usable, partly trained module.
        self.is_interrupted = False
        self.state = TrainerState(self.criteria.batch_size)
        if self.resume_from is not None and self.resume_from.frozen_names is not None:
            set_frozen_parameters(self.module, self.resume_from.frozen_names)
        self._bind_module()
        self._scaler = self._create_scaler()
        self._epoch_length = self.loader.get_epoch_length(self.criteria.batch_size)
        self._best_weights: dict[str, Tensor] = {}
        self._learning_rate = 0.0
        self._validation_seconds = 0.0
        self._is_step_running = False
        if self.resume_from is not None:
            self._restore_checkpoint(self.resume_from)
            self.resume_from = None  # it is as large as the module and its optimizers
        self._losses = LossTracker(self.state, dtype, self.optimizer_config.learning_rate)
        self._parallel_module = self.distributed.wrap_module(self.module)
        self._snapshot = ModuleSnapshot.from_module(self.module)
        self._graph_runner = CUDAGraphRunner[_StepInputs[Target]](self.module, device)
        # A user's module may have Python control flow, which a graph would not re-run.
        self._can_use_graph = (
            device.type == "cuda" and self.distributed.world_size == 1 and self.module.is_builtin
        )

    def _bind_module(self) -> None:
        """Build the components that refer to the module's present layers and parameters."""
        dtype = self.device_config.dtype
        move_module(self.module, self.device_config.device)
        self._optimizers = self.optimizer_config.build_optimizers(self.module, dtype)
        self._averager = WeightAverager(self.module)
        self._batch_norms = BatchNormController(self.module)
        # Encoders have most of the layers. Under DDP, sending each gradient early saves more time.
        cast_modules = self.module.get_encoder_modules() if self.distributed.world_size == 1 else []
        self._weight_caster = WeightCaster(cast_modules, dtype)

    def _create_scaler(self) -> torch.amp.GradScaler:
        config = self.device_config
        return torch.amp.GradScaler(config.device.type, enabled=config.dtype == torch.float16)

    def run(self) -> None:
        """Train until a stopping criterion is met, and leave the module ready to predict.

        After KeyboardInterrupt or an error in data loading, validation, a callback or a checkpoint,
        the module is also left ready, `is_interrupted` is set, and the exception is re-raised.
        """
        self._start_time = time.monotonic() - self.state.seconds
        try:
            verbose = self.verbose if self.distributed.rank == 0 else False
            initial = self._compute_progress()
            with progress_bar(
                "Training", 1.0, verbose, bar_format=_BAR_FORMAT, initial=initial
            ) as bar:
                self._run_epochs(bar)
        except (KeyboardInterrupt, Exception) as error:
            is_corrupt = isinstance(error, DivergenceError) or self._is_step_running
            if self.state.steps and (isinstance(error, KeyboardInterrupt) or not is_corrupt):
                self._finalize_interrupted_fit()
            raise
        finally:
            self._graph_runner.close()
            if self._best_weights:
                self.module.load_state_dict(self._best_weights)
            self._batch_norms.restore_momenta()
            self.module.zero_grad()
            self.module.eval()

    def _run_epochs(self, bar: tqdm) -> None:
        state = self.state
        while not state.done:
            try:
                is_last = self._run_steps(bar)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                self._halve_batch_size(error)
                continue
            if state.offset >= self._epoch_length or (
                is_last and self.criteria.validation_interval is None
            ):
                state.epoch += 1
                state.offset = 0
            is_row_due = (
                is_last or self.criteria.validation_interval is None or self._is_interval_end()
            )
            if is_row_due and self._record_history_row(is_last):
                break

    def _is_interval_end(self) -> bool:
        return (
            self.criteria.validation_interval is not None
            and self.state.steps % self.criteria.validation_interval == 0
        )

    def _run_steps(self, bar: tqdm) -> bool:
        """Train to the end of the epoch or interval. Return True at the epoch or time limit."""
        state = self.state
        progress = self._compute_progress()
        self._batch_norms.set_training_mode()
        self._graph_runner.request_module_check()
        with self._open_batches(state.epoch + 1, state.offset, self._epoch_length) as batches:
            for batch in batches:
                self._train_on_batch(batch, progress)
                state.offset += state.batch_size
                state.steps += 1
                if (
                    self.device_config.device.type == "cpu"
                    or state.steps % _LOSS_FLUSH_INTERVAL == 1
                ):
                    self._losses.flush_pending()
                    status = f"epoch {state.epoch + 1}, loss {self._losses.get_latest_mean():.3f}"
                    bar.set_postfix_str(status, refresh=False)
                progress = self._compute_progress()
                if self.average_weights:
                    self._averager.update_means(state.steps, progress)
                bar.update(progress - bar.n)
                if progress >= 1 or self._is_interval_end():
                    break
                self._save_checkpoint(has_new_row=False)
        return progress >= 1

    def _open_batches(
        self, epoch: int, start: int, length: int
    ) -> "closing[Generator[TrainingBatch]]":
        batch_size = self.state.batch_size
        return closing(
            self.loader.iter_batches(self.seed, epoch, length, start, batch_size, self.distributed)
        )

    def _halve_batch_size(self, error: RuntimeError) -> None:
        self._graph_runner.reset_graph()
        self._discard_partial_step()
        if self.state.batch_size <= self.criteria.min_batch_size:
            raise torch.OutOfMemoryError(
                f"Training ran out of memory with batch_size={self.state.batch_size}. Lower "
                "batch_size, patch_size or image_size."
            ) from error
        self.state.batch_size = max(self.criteria.min_batch_size, self.state.batch_size // 2)

    def _discard_partial_step(self) -> None:
        """Free the gradients, and replace the scaler, which records who has stepped."""
        self.module.zero_grad()
        scaler_state = self._scaler.state_dict()
        self._scaler = self._create_scaler()
        self._scaler.load_state_dict(scaler_state)

    def _train_on_batch(self, batch: TrainingBatch, progress: float) -> None:
        self._is_step_running = True
        # Evaluating the schedule at the step's midpoint keeps the first and last rates nonzero.
        midpoint = progress + self._estimate_step_progress(progress) / 2
        self._learning_rate = self.optimizer_config.compute_learning_rate(
            max(midpoint, _MIN_PROGRESS)
        )
        self._batch_norms.update_momenta(self.state.steps)
        for optimizer in self._optimizers:
            set_learning_rate(optimizer, self._learning_rate)
        rng_context = self.device_config.fork_rng(int(batch.rng.integers(2**31)))
        inputs = self._prepare_inputs(batch)
        if self._can_use_graph and not self._batch_norms.is_warming_up(self.state.steps):
            loss = self._graph_runner.run_step(
                self._run_training_step, inputs, rng_context, self._discard_partial_step
            )
        else:
            loss = self._run_training_step(inputs, rng_context)
        self._losses.pending.append(self.distributed.all_reduce_mean(loss))
        self._is_step_running = False

    def _prepare_inputs(self, batch: TrainingBatch) -> _StepInputs[Target]:
        images, masks = batch.samples.images, batch.samples.masks
        assert isinstance(images, Tensor)
        target = self.encode_targets(batch)
        labelled_mask = None
        if self.use_labelled_statistics:
            assert isinstance(masks, Tensor)
            # The network pads its input in the same way.
            labelled_mask = pad_to_multiple(
                (masks >= 0)[:, None].float(), self.module.size_multiple
            )
        return _StepInputs(images.movedim(-1, 1), target, labelled_mask)

    def _run_training_step(self, inputs: _StepInputs[Target], rng_context: RNGContext) -> Tensor:
        """Run the forward pass, backward pass and optimizer step. Return the detached loss."""
        for optimizer in self._optimizers:
            optimizer.zero_grad()
        with torch.enable_grad():
            with rng_context:
                loss = self._compute_loss(self._parallel_module, inputs)
            self._scaler.scale(loss).backward()
        for optimizer in self._optimizers:
            step_optimizer(optimizer, self._scaler, self.device_config.device)
        self._scaler.update()
        return loss.detach()

    def _compute_loss(self, module: nn.Module, inputs: _StepInputs[Target]) -> Tensor:
        """Return the local loss, weighted so that its mean over processes is the batch loss."""
        with (
            self.device_config.autocast(),
            self._weight_caster.use_cast_weights(),
            override_batch_norm(self.distributed, inputs.labelled_mask),
        ):
            loss = self.compute_loss(module, inputs.images, inputs.target)
        if self.distributed.world_size == 1:
            return loss
        return loss * (len(inputs.images) * self.distributed.world_size / self.state.batch_size)

    def _estimate_step_progress(self, progress: float) -> float:
        if self.state.steps:
            return progress / self.state.steps
        return self.state.batch_size / self._epoch_length / (self.criteria.max_epochs or math.inf)

    def _get_fractional_epoch(self) -> float:
        return self.state.epoch + min(self.state.offset / self._epoch_length, 1)

    def _compute_progress(self) -> float:
        """Update `state.seconds`, and return the completed fraction of training."""
        state = self.state
        state.seconds = time.monotonic() - self._start_time
        epoch_progress = self._get_fractional_epoch() / (self.criteria.max_epochs or math.inf)
        if self.criteria.max_seconds is None or not state.steps:
            return epoch_progress
        recalibration_steps = _FORWARD_TIME_FRACTION * self._count_recalibration_batches()
        reserved = recalibration_steps * state.seconds / state.steps + self._validation_seconds
        time_progress = (state.seconds + reserved) / self.criteria.max_seconds
        return self.distributed.broadcast_object(min(1.0, max(epoch_progress, time_progress)))

    def _record_history_row(self, is_last: bool) -> bool:
        """Add a row, validate, run callbacks and save. Return True if a callback stops the fit."""
        state = self.state
        row: HistoryRow = {"epoch": state.epoch}
        if self.criteria.validation_interval is not None:
            row = {"epoch": float(self._get_fractional_epoch()), "step": state.steps}
        row |= {"loss": math.nan, "learning_rate": self._learning_rate}
        if self.compute_validation_score is not None:
            row["val_score"] = math.nan
        row["seconds"] = time.monotonic() - self._start_time
        state.history.append(row)
        self._losses.pending.append(row)
        if is_last or self.compute_validation_score is not None or self.run_callbacks is not None:
            self._losses.flush_pending()
        if is_last:
            self._averager.apply_means()
            self._recalibrate_batch_norm()
        if self.compute_validation_score is not None:
            validation_start = time.monotonic()
            self.distributed.broadcast_buffers(self.module)
            score = self._graph_runner.run_inference(self.compute_validation_score)
            row["val_score"] = self.distributed.broadcast_object(score)
            self._validation_seconds = time.monotonic() - validation_start
        row["seconds"] = state.seconds = time.monotonic() - self._start_time
        if self.criteria.n_iter_no_change is not None and state.has_new_best_score():
            state.best_epoch = row["epoch"]
            weights = self.module.state_dict()
            self._best_weights = {key: value.clone() for key, value in weights.items()}

        is_done = is_last or state.should_stop_early(self.criteria)
        is_stopped = False
        if self.run_callbacks is not None:
            self._graph_runner.release_scarce_memory()
            # The task may have replaced layers too, which a resumed fit repeats by itself.
            self._snapshot = ModuleSnapshot.from_module(self.module)
            is_stopped = self.distributed.broadcast_object(self.run_callbacks(state.history))
            self._apply_module_changes()
        state.done = is_done
        # A stopped fit is saved before recalibration, so that it resumes exactly.
        self._save_checkpoint(has_new_row=True, force=state.done or is_stopped)
        if (is_stopped or state.done) and not is_last and not self._best_weights:
            self._recalibrate_batch_norm()
        return is_stopped

    def _apply_module_changes(self) -> None:
        """Train the layers that a callback has unfrozen, added or replaced."""
        snapshot = ModuleSnapshot.from_module(self.module)
        if snapshot == self._snapshot:
            return
        if snapshot.structure != self._snapshot.structure:
            self._best_weights = {}
            self.state.best_epoch = None
            self._stop_checkpointing()
        self._graph_runner.reset_graph()
        self._batch_norms.restore_momenta()
        self.module.zero_grad()
        previous_optimizers = self._optimizers
        self._bind_module()
        transfer_optimizer_state(previous_optimizers, self._optimizers)
        self._parallel_module = self.distributed.wrap_module(self.module)
        self._snapshot = ModuleSnapshot.from_module(self.module)

    def _stop_checkpointing(self) -> None:
        """A resumed fit builds the initial network, so it must run the callback again."""
        if self.checkpoint is not None:
            self.checkpoint = None
            warnings.warn(
                "A callback changed the type or shape of a layer, so no further checkpoint is "
                "written to checkpoint_dir. A rerun resumes before this change.",
                stacklevel=2,
            )

    def _count_recalibration_batches(self) -> int:
        # The count grows with the steps, so that short fits stay short.
        return min(_MAX_RECALIBRATION_BATCHES, 3 + self.state.steps // 32)

    @torch.no_grad()
    def _recalibrate_batch_norm(self) -> None:
        """Recompute the running statistics for the final weights, and check for divergence."""
        self._graph_runner.reset_graph()
        self._batch_norms.set_training_mode()
        count = self._count_recalibration_batches() if self._batch_norms.has_trainable_layers else 1
        with self._open_batches(0, 0, count * self.state.batch_size) as batches:
            for index, batch in enumerate(batches):
                self._batch_norms.use_cumulative_average(index)
                inputs = self._prepare_inputs(batch)
                with self.device_config.fork_rng(index):
                    loss = self._compute_loss(self.module, inputs)
        self.distributed.broadcast_buffers(self.module)
        totals = torch.stack([value.sum().float() for value in self.module.state_dict().values()])
        max_loss = _FINAL_DIVERGENCE_FACTOR * (1 + (self.state.first_loss or math.inf))
        if not (totals.isfinite().all() and self.distributed.all_reduce_mean(loss) < max_loss):
            raise self._losses.make_divergence_error()

    def _finalize_interrupted_fit(self) -> None:
        self._losses.flush_pending()
        self.is_interrupted = True
        # Other processes may have exited, in which case a collective would block.
        if self._best_weights or self.state.done or self.distributed.world_size > 1:
            return
        try:
            self._recalibrate_batch_norm()
        except DivergenceError:
            self.is_interrupted = False
            raise
        except Exception:  # the data is no longer readable, so keep the running statistics
            pass

    def _save_checkpoint(self, has_new_row: bool, force: bool = False) -> None:
        if self.checkpoint is None or self.distributed.rank != 0:
            return
        if force or self.checkpoint.is_write_due(has_new_row):
            self._losses.flush_pending()
            data = CheckpointData(
                state=self.state,
                weights=self.module.state_dict(),
                best_weights=self._best_weights,
                averages={} if self.state.done else self._averager.get_state(),
                optimizers=list(map(flatten_optimizer_state, self._optimizers)),
                scaler=self._scaler.state_dict(),
                frozen_names=self._snapshot.frozen_names,
            )
            self.checkpoint.write(data)

    def _restore_checkpoint(self, data: CheckpointData) -> None:
        self.state = data.state
        # Older checkpoints also set `done` when a callback stopped the fit.
        self.state.done = self.distributed.broadcast_object(
            data.state.done and data.state.can_be_final(self.criteria)
        )
        self._best_weights = data.best_weights
        self.module.load_state_dict(data.weights)
        self._averager.load_state(data.averages)
        if data.scaler:
            self._scaler.load_state_dict(data.scaler)
        for optimizer, optimizer_state in zip(self._optimizers, data.optimizers):
            load_optimizer_state(optimizer, optimizer_state)
