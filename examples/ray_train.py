"""Predict flight delays on two Ray Train workers, and resume mid-epoch after one of them dies.

    pip install "ray[train]"
    python examples/ray_train.py

Ray starts the workers and their process group; `shard=True` divides the rows. The loader stays
out of `ray.train.torch.prepare_data_loader`, which would replace it with torch's.
"""

import argparse
import os
import tempfile
from pathlib import Path

import polars as pl
import torch
import torch.distributed as dist

import tabload as tl


def flights(source: str, cache: str) -> tl.TableDataset:
    return (
        tl.scan_parquet(source)
        .filter(pl.col("arr_delay").is_not_null())
        .select(
            x=tl.stack(pl.col("dep_delay") / 60, pl.col("distance") / 1000, dtype=pl.Float32),
            y=(pl.col("arr_delay") / 60).cast(pl.Float32),
        )
        .cache(cache)  # built by the first worker that needs it
    )


def train(config: dict) -> None:
    import ray.train
    import ray.train.torch

    loader = tl.DataLoader(
        flights(config["source"], f"{config['scratch']}/cache"),
        batch_size=1024,
        shuffle=True,
        seed=0,
        shard=True,
        device=ray.train.torch.get_device(),
    )
    torch.manual_seed(0)
    model = ray.train.torch.prepare_model(torch.nn.Linear(2, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}

    step, failed = 0, Path(config["scratch"], "failed")
    if (resumed := ray.train.get_checkpoint()) is not None:
        with resumed.as_directory() as folder:
            saved = torch.load(Path(folder, "state.pt"), map_location="cpu", weights_only=True)
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])  # rank 0's copy restores every rank
        print(f"resuming after step {step}")

    def report(loss: float) -> None:
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = None
            if dist.get_rank() == 0:
                state = {name: part.state_dict() for name, part in parts.items()}
                torch.save(state | {"step": step}, Path(folder, "state.pt"))
                checkpoint = ray.train.Checkpoint.from_directory(folder)
            weights = [value for p in model.parameters() for value in p.flatten().tolist()]
            ray.train.report({"step": step, "loss": loss, "weights": weights}, checkpoint)

    for _ in range(loader.epoch, config["epochs"]):
        for batch in loader:
            loss = torch.nn.functional.mse_loss(model(batch["x"]).squeeze(1), batch["y"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step % 100 == 0 or step == config["epochs"] * len(loader):
                report(loss.item())
            if step == config["fail_at"] and dist.get_rank() == 1 and not failed.exists():
                ray.train.get_all_reported_checkpoints()  # waits until Ray has recorded them
                failed.touch()
                os._exit(1)


def keep_ray_local(home: Path) -> None:
    """For the trial cluster only: loopback, no usage statistics, no look-up of cloud metadata."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # without it, Ray asks which cloud it is
    os.environ.update(
        HOME=str(home),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # on Linux too, this selects 127.0.0.1
        GLOO_SOCKET_IFNAME="lo",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--source", default=str(Path(__file__).parents[1] / "data" / "flights"))
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--fail-at", type=int, help="end one worker abruptly after this step")
    config = vars(parser.parse_args())

    with tempfile.TemporaryDirectory() as scratch:
        keep_ray_local(Path(scratch))
        import ray  # it reads the environment on import
        from ray.train import FailureConfig, RunConfig, ScalingConfig
        from ray.train.torch import TorchTrainer

        ray.init(address="local", num_cpus=2, include_dashboard=False)
        try:
            result = TorchTrainer(
                train,
                train_loop_config=config | {"scratch": scratch},
                scaling_config=ScalingConfig(num_workers=2),
                run_config=RunConfig(
                    storage_path=scratch, failure_config=FailureConfig(max_failures=1)
                ),
            ).fit()
        finally:
            ray.shutdown()
    print(result.metrics)


if __name__ == "__main__":
    main()
