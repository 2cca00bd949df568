import psutil
import pytest

from tests.support import rows, train


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_logs_at_its_frequency(tmp_path, device):
    train(tmp_path / "run", device=device, hooks=[dict(type="ResourceUtilizationLogger", log_frequency=3, prefix="r")])
    logged = [row for row in rows(tmp_path / "run") if "r/cpu_percent" in row]
    assert [row["step"] for row in logged] == [3, 6]
    assert logged[-1]["r/process_memory_gib"] == pytest.approx(psutil.Process().memory_info().rss / 2**30, rel=0.2)
    assert (logged[-1].get("r/gpu_peak_gib", 0) > 0) == (device == "cuda")
