"""As `standin_torch`, but a tensor's `data_ptr` is its address on the stand-in, for code that does not ask the driver."""

import standin_torch
import torch
from torch.overrides import TorchFunctionMode


class _Addresses(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return standin_torch.map_storage(result) if function is torch.Tensor.data_ptr and args[0].is_cuda else result


_Addresses().__enter__()
