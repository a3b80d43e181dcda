from types import SimpleNamespace

import pytest
import torch

LAYER = SimpleNamespace(_k_scale=torch.tensor(0.5), _v_scale=torch.tensor(2.0))


@pytest.mark.parametrize(
    ("name", "one", "largest"), [("fp8", 0x38, 448), ("fp8_e4m3", 0x38, 448), ("fp8_e5m2", 0x3C, 57344)]
)
def test_keys_and_values_have_their_own_scales_and_saturate(portable_cpu, name, one, largest):
    from kvgrid.engine.portable_cpu.fp8 import Fp8Codec

    codec = Fp8Codec(name)
    stored = codec.encode(LAYER, torch.tensor([[0.5, 1e9, 2.0, -1e9]]))
    assert stored.dtype == torch.uint8
    assert stored[0, [0, 2]].tolist() == [one, one]
    assert codec.decode(LAYER, stored, torch.float32).tolist() == [[0.5, largest * 0.5, 2.0, -largest * 2.0]]
