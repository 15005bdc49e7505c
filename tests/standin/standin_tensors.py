"""As `standin_torch`, but a tensor's `data_ptr` is its address on the stand-in, for code that never asks for that."""

import standin_torch
import torch

_on_the_host = torch.Tensor.data_ptr


def data_ptr(tensor):
    address = _on_the_host(tensor)
    return (tensor.is_cuda and standin_torch.map_storage(address)) or address


torch.Tensor.data_ptr = data_ptr
