"""The operators that graphs use besides aten's. The target "colo.linear" names `linear` in this module, and so on.

To add one, import it here, emit it in `colo.planner.capture`, and give it a handler in `colo.planner.handlers`.
"""

from colo.kernels.activations import gated_silu as gated_silu
from colo.kernels.attention import attention as attention
from colo.kernels.elementwise import add as add
from colo.kernels.elementwise import widen as widen
from colo.kernels.embedding import Window as Window
from colo.kernels.embedding import embedding as embedding
from colo.kernels.experts import count_choices as count_choices
from colo.kernels.experts import expert_load as expert_load
from colo.kernels.experts import experts as experts
from colo.kernels.loss_head import linear_cross_entropy
from colo.kernels.loss_head import linear_cross_entropy_argmax as linear_cross_entropy_argmax
from colo.kernels.norms import batch_norm as batch_norm
from colo.kernels.norms import residual_rms_norm as residual_rms_norm
from colo.kernels.norms import rms_norm as rms_norm
from colo.kernels.paired_heads import linear_divergence as linear_divergence
from colo.kernels.paired_heads import linear_log_probs as linear_log_probs
from colo.kernels.products import linear as linear
from colo.kernels.reductions import cross_entropy as cross_entropy
from colo.kernels.reductions import share_of_mean as share_of_mean
from colo.kernels.rotary import rotate as rotate

__all__ = ["linear_cross_entropy"]  # the others are internal
