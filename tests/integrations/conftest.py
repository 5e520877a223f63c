import pytest

import riffle8 as r8
from riffle8.ops.storage import Storage


@pytest.fixture
def enabled():
    from riffle8.integrations.transformers import _claims_8_bit

    r8.enable()
    yield
    _claims_8_bit.clear()


@pytest.fixture
def shuffles(monkeypatch):
    """One entry for each time that a weight is put into a layout."""
    seen, packed_as = [], Storage.packed_as

    def counted(self, layout):
        seen.append(self.shape)
        return packed_as(self, layout)

    monkeypatch.setattr(Storage, "packed_as", counted)
    return seen
