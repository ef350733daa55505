"""Segmentation losses, computed in float32. Unlabelled pixels are ignored."""

from collections.abc import Collection

import torch
from torch import Tensor
from torch.nn import functional

LOSSES = ("cross_entropy", "dice", "focal")

#: Keeps Dice defined for a class that is neither present nor predicted in a batch.
_DICE_SMOOTHING = 1e-3
#: In log odds. A full test image has many more pixels that can be false positives than a training
#: patch has, so their probability is pushed well below 0.5.
_FALSE_ALARM_MARGIN = 2.0


def compute_segmentation_loss(
    logits: Tensor, targets: Tensor, class_weights: Tensor, terms: Collection[str]
) -> Tensor:
    """Sum the loss `terms` of (n, k, *size) `logits` and (n, *size) `targets` (-1: unlabelled)."""
    targets = targets.flatten(1)
    labelled_mask = (targets >= 0).float()
    class_indices = targets.clamp_min(0)
    log_probs = logits.float().flatten(2).log_softmax(1)
    target_log_probs = log_probs.gather(1, class_indices[:, None])[:, 0]
    losses = []
    if "cross_entropy" in terms:
        losses.append(_reduce_loss(-target_log_probs, class_weights[class_indices] * labelled_mask))
    if "focal" in terms:
        focal_losses = -target_log_probs * (1 - target_log_probs.exp()).square()
        losses.append(_reduce_loss(focal_losses, class_weights[class_indices] * labelled_mask))
    if "dice" in terms:
        zeros = log_probs.new_zeros(log_probs.shape[:2])
        true_area = zeros.scatter_add(1, class_indices, labelled_mask).sum(0)
        overlap = zeros.scatter_add(1, class_indices, target_log_probs.exp() * labelled_mask).sum(0)
        predicted_area = torch.sum(log_probs.exp() * labelled_mask[:, None], (0, 2))
        dice_losses = 1 - 2 * overlap / (true_area + predicted_area + _DICE_SMOOTHING)
        losses.append(_reduce_loss(dice_losses, (true_area > 0) & (class_weights > 0)))
    return sum(losses[1:], losses[0])


def compute_false_alarm_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the maximum pixel loss of each patch that has only class 0, averaged over the batch.

    One false positive pixel misclassifies a clean image, but barely changes a mean over pixels.
    """
    targets = targets.flatten(1)
    logits = logits.float().flatten(2)
    log_odds = logits[:, 1:].logsumexp(1) - logits[:, 0]
    pixel_losses = functional.softplus(log_odds + _FALSE_ALARM_MARGIN) * (targets == 0)
    return (pixel_losses.amax(1) * (targets <= 0).all(1)).mean()


def weight_channels(channels: Tensor, positive_weights: Tensor) -> Tensor:
    """Return the weight of each value of (n, k, pixels) `channels`, which sum to 1 for each class.

    Unlabelled values, and all values of a class whose weight is 0, get 0.
    """
    positive_weights = positive_weights[:, None]
    weights = (channels > 0) * positive_weights + (channels == 0) * positive_weights.sign()
    return weights / weights.sum((0, 2), keepdim=True).clamp_min(1e-12)


def compute_multilabel_loss(
    logits: Tensor, targets: Tensor, class_weights: Tensor, terms: Collection[str]
) -> Tensor:
    """Sum the loss `terms` of (n, k, *size) `logits` and `targets` (1, 0, or -1: unlabelled).

    Pixel losses are summed over the classes. A pixel is seldom wrong in more than two, so their
    ratio to the Dice loss is about that of exclusive classes.
    """
    logits = logits.float().flatten(2)
    channels = targets.flatten(2)
    is_positive = (channels > 0).float()
    losses = []
    if "cross_entropy" in terms or "focal" in terms:
        weights = weight_channels(channels, class_weights)
        errors = functional.binary_cross_entropy_with_logits(logits, is_positive, reduction="none")
        if "cross_entropy" in terms:
            losses.append((weights * errors).sum())
        if "focal" in terms:
            losses.append((weights * errors * (1 - (-errors).exp()).square()).sum())
    if "dice" in terms:
        probabilities = logits.sigmoid() * (channels >= 0)
        true_area = is_positive.sum((0, 2))
        overlap = (probabilities * is_positive).sum((0, 2))
        dice_losses = 1 - 2 * overlap / (true_area + probabilities.sum((0, 2)) + _DICE_SMOOTHING)
        losses.append(_reduce_loss(dice_losses, (true_area > 0) & (class_weights > 0)))
    return sum(losses[1:], losses[0])


def compute_multilabel_false_alarm_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return `compute_false_alarm_loss` for the patches in which `targets` has no class."""
    channels = targets.flatten(1)
    losses = functional.softplus(logits.float().flatten(1) + _FALSE_ALARM_MARGIN) * (channels == 0)
    return (losses.amax(1) * (channels <= 0).all(1)).mean()


def _reduce_loss(values: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted mean of `values`, or 0 if all `weights` are 0."""
    return (weights * values).sum() / weights.sum().float().clamp_min(1e-12)
