"""The policy's network. At each step it sums up the subject and the choices so far, and scores the options."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from farm.search.policy.tokens import Bag
from ptxopt.features import NAMES

_WIDTH, _HIDDEN = 32, 64


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """More would gain nothing on tensors this small, and would disturb a kernel that is being timed."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@dataclass(frozen=True)
class Bags:
    """Bags of tokens, as `embedding_bag` takes them."""

    rows: Tensor
    starts: Tensor
    weights: Tensor

    def of(self, table: Tensor) -> Tensor:
        return nn.functional.embedding_bag(self.rows, table, self.starts, mode="sum", per_sample_weights=self.weights)


class PolicyNetwork(nn.Module):
    """The policy's neural network, which scores each choice's options. Untrained, it scores all alike."""

    def __init__(self, tokens: Sequence[str] = (), seed: int = 0) -> None:
        super().__init__()
        self.tokens = {token: row for row, token in enumerate(tokens)}
        self.heard = nn.Parameter(torch.zeros(len(tokens), _WIDTH))  # what a token adds to the state
        self.scored = nn.Parameter(torch.zeros(len(tokens), _WIDTH + 1))  # how an option is scored, with a bias
        with torch.random.fork_rng(devices=[]):  # a user's program may depend on torch's own generator
            torch.default_generator.manual_seed(seed)
            self.features = nn.Linear(len(NAMES), _WIDTH, bias=False)
            self.body = nn.Sequential(nn.Linear(_WIDTH, _HIDDEN), nn.GELU(), nn.Linear(_HIDDEN, _WIDTH))
        self._seed = seed

    def meet(self, bags: Iterable[Bag], spread: float) -> None:
        """Add the tokens that are new. One with no `spread` changes nothing until it is trained."""
        new = [token for token in dict.fromkeys(token for bag in bags for token in bag) if token not in self.tokens]
        generator = torch.Generator().manual_seed(self._seed + len(self.tokens))
        self.tokens |= {token: len(self.tokens) + at for at, token in enumerate(new)}
        heard = spread * torch.randn(len(new), _WIDTH, generator=generator)
        self.heard = nn.Parameter(torch.cat([self.heard.detach(), heard]))
        self.scored = nn.Parameter(torch.cat([self.scored.detach(), torch.zeros(len(new), _WIDTH + 1)]))

    def bags(self, bags: Sequence[Bag]) -> Bags:
        sizes = torch.tensor([0, *map(len, bags[:-1])])
        rows = torch.tensor([self.tokens[token] for bag in bags for token in bag])
        return Bags(rows, sizes.cumsum(0), torch.tensor([weight for bag in bags for weight in bag.values()]))

    def forward(self, states: Tensor, options: Tensor) -> Tensor:
        """The logits of `options`, which are rows of `scored`, in each of `states`."""
        logits: Tensor = self.body(states) @ options[:, :-1].T + options[:, -1]
        return logits
