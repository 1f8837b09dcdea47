"""The losses that have names, and which loss and kernel a table gets by default."""

from typing import Literal

from jaxhllm._util.messages import approximately
from jaxhllm.factors.basis import Basis
from jaxhllm.losses.base import Loss, NodewiseLoss
from jaxhllm.losses.conditional import ConditionalFieldKernel, ConditionalStateKernel
from jaxhllm.losses.exact import Exact, count_completions
from jaxhllm.losses.fields import FieldKernel
from jaxhllm.losses.pseudo import Pseudo
from jaxhllm.losses.rows import Rows
from jaxhllm.losses.states import MAX_STATES, StateKernel

LOSSES: dict[str, Loss] = {"exact": Exact(), "pseudo": Pseudo()}
LossName = Literal["auto", "exact", "pseudo"]

# loss="auto" is the exact loss up to this many states, and completions of the incomplete rows.
_QUICK_STATES, _QUICK_COMPLETIONS = 2**18, 2**20
# With covariates every row has its own sum over states. This limits the multiplications for all of them.
_QUICK_PRODUCTS = 2**28
# Where the terms depend on the covariates, each state of each row also takes an exponential: this many more.
_EXPONENTIAL_PRODUCTS = 64
# The two kernels are equally fast at about this many states for each level of each column in each row.
_STATES_PER_CONDITIONAL = 8


def choose_loss(asked: str | Loss, basis: Basis, rows: Rows, copies: int) -> Loss:
    """The loss that was asked for, or for "auto" the exact loss where it is quick."""
    if asked == "auto":
        per_state = len(rows.counts) * (1 if copies == 1 else copies + _EXPONENTIAL_PRODUCTS)
        quick = (
            basis.grid_cells <= _QUICK_STATES
            and count_completions(rows.codes, basis.sizes) <= _QUICK_COMPLETIONS
            and (rows.covariates is None or basis.grid_cells * per_state <= _QUICK_PRODUCTS)
        )
        asked = "exact" if quick else "pseudo"
    loss = LOSSES[asked] if isinstance(asked, str) else asked
    if not isinstance(loss, NodewiseLoss) and basis.grid_cells > MAX_STATES:
        labels = "" if basis.channels == 1 else f" for each of {basis.channels} labels"
        raise ValueError(
            f"loss={loss.name!r} would sum over {approximately(basis.states)} joint states of {len(basis.sizes)} "
            f"columns{labels}, and the limit is {MAX_STATES:,}. Use loss='pseudo'."
        )
    return loss


def choose_kernel(loss: Loss, basis: Basis, rows: Rows, row_count: int) -> type[StateKernel | FieldKernel]:
    """The faster kernel that can compute this loss on so many rows."""
    if rows.covariates is not None:
        if isinstance(loss, NodewiseLoss):
            return ConditionalFieldKernel
        if type(loss) is Exact:
            return ConditionalStateKernel
        raise ValueError(
            f"With features, the loss must be 'exact' or a NodewiseLoss, and {loss.name} is not."
        )
    if not isinstance(loss, NodewiseLoss):
        return StateKernel
    # Fewer rows than 256 take no less time than that many.
    break_even = _STATES_PER_CONDITIONAL * sum(basis.sizes) * max(row_count, 256)
    # The fields of a standardized basis are few, and their programs serve other tables too.
    few_states = basis.grid_cells <= min(
        max(break_even, 1), _QUICK_STATES if basis.is_standardized else MAX_STATES
    )
    # Only the kernel of fields can impute cells, or divide the rows among devices.
    return StateKernel if few_states and not rows.has_gaps and rows.mesh is None else FieldKernel
