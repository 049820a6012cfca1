import gc
import weakref

import torch

from crosscard.sync.codec.sums import TensorSums


def test_a_flipped_bit_changes_its_own_tensors_sum_and_no_other(device):
    torch.manual_seed(0)
    shapes = [(300, 4096), (7,), (), (0, 3), (64, 64)]
    tensors = [torch.randn(shape, device=device).bfloat16() for shape in shapes]
    tensors += [torch.randn(33, 65, device=device).T, torch.randn(5001, device=device).half()[1:], torch.randn(9)]
    sums = TensorSums(60)
    before = sums.start(tensors)()
    for index, tensor in enumerate(tensors):
        for place in {tuple(end % size for size in tensor.shape) for end in (0, -1)} if tensor.numel() else ():
            word = tensor.data[place].view(torch.int16 if tensor.itemsize == 2 else torch.int32)
            word ^= 1
            assert (sums.start(tensors)() != before).nonzero()[0].tolist() == [index]
            word ^= 1
    assert (sums.start([tensor.clone() for tensor in tensors[:5]] + tensors[5:])() == before).all()


def test_no_tensor_is_kept(device):
    tensor, sums = torch.ones(1 << 16, device=device), TensorSums(60)
    sums.start([tensor])()
    storage = weakref.ref(tensor.untyped_storage())
    del tensor
    gc.collect()
    assert storage() is None
