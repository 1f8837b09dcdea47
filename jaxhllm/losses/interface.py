"""What a loss offers to the layers above."""

from collections.abc import Callable
from typing import Protocol

from jaxtyping import Array, Float

from jaxhllm.losses.rows import Rows

ValueAndGrad = Callable[
    [Float[Array, " coefficients"]], tuple[Float[Array, ""], Float[Array, " coefficients"]]
]

# From the name of an axis and the length that it needs, to the length that it is padded to.
Room = Callable[[str, int], int]


def no_padding(axis: str, length: int) -> int:
    """The room for a list of terms that will not change. No axis is left empty."""
    return max(length, 1)


class Loss(Protocol):
    """A mean loss in nats, as a function of the coefficients of one layout. It follows their dtype."""

    def on(self, rows: Rows) -> ValueAndGrad:
        """The loss on these rows. Work that needs no coefficients is done here, once."""
        ...

    def row_losses(self, coefficients: Float[Array, " coefficients"], rows: Rows) -> Float[Array, " rows"]:
        """The loss of each row, with no pseudo-count."""
        ...
