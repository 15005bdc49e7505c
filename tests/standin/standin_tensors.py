"""As `standin_torch`, but a tensor's `data_ptr` is its address on the stand-in, for code that never asks for that."""

import standin_torch
import torch

_on_the_host = torch.Tensor.data_ptr
torch.Tensor.data_ptr = lambda self: standin_torch.map_storage(_on_the_host(self)) if self.is_cuda else _on_the_host(self)
