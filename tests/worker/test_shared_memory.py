"""The room that a worker needs in /dev/shm."""

import pytest

from transom.errors import SetupError
from transom.worker.shared_memory import require_shared_memory


def test_too_little_shared_memory_is_named_at_start_up(caplog):
    with pytest.raises(SetupError, match=r"64 MiB free in /dev/shm.*sharedMemory"):
        require_shared_memory(64 << 20, uses_nccl=True)
    require_shared_memory(64 << 20, uses_nccl=False)
    assert caplog.text == ""
    require_shared_memory(1 << 20, uses_nccl=False)
    assert "1 MiB free in /dev/shm" in caplog.text
