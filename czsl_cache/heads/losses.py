"""The loss of a label column."""

import torch.nn.functional as F
from torch import Tensor

from ..data.schema import UNKNOWN


def compute_column_loss(logits: Tensor, targets: Tensor, use_sigmoid: bool = False) -> Tensor:
    """Return the mean loss of `logits` [images, members, values], to which a blank cell adds 0.

    `targets` is padded with UNKNOWN. Under a softmax, the values of a cell share its weight equally.
    """
    is_value = (targets != UNKNOWN)[:, None].float()
    value_counts = is_value.sum(2)
    indices = targets.clamp(min=0)[:, None].expand(-1, logits.shape[1], -1)
    positive_sums = (logits.gather(2, indices) * is_value).sum(2)
    if use_sigmoid:
        return (F.softplus(logits).sum(2) * value_counts.clamp(max=1) - positive_sums).mean()
    return (logits.logsumexp(2) * value_counts.clamp(max=1) - positive_sums / value_counts.clamp(min=1)).mean()
