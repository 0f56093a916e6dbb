import pytest
import torch


@pytest.fixture(autouse=True)
def offline_on_one_thread(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # the models are tiny, so more would only spin
    yield
    torch.set_num_threads(threads)
