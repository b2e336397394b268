"""Run a function as the ranks of a job. They fork from a process that has imported Megatron."""

import multiprocessing
import os
import shutil
import time
import traceback
import warnings
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

import psutil
import torch

from nemo_mm.config import load_config
from nemo_mm.errors import UserError
from nemo_mm.training.launcher import free_port
from nemo_mm.utils.files import read_metrics

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.support.preload"])
GPU_CONTEXT = multiprocessing.get_context("spawn")  # CUDA does not survive a fork


def _rank_main(environment, folder, function, arguments, pipe):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    warnings.simplefilter("ignore")
    try:
        pipe.send(function(*arguments))
    except UserError as error:
        pipe.send(error)
    except BaseException:
        pipe.send(RuntimeError(traceback.format_exc()))


def _as_own_node(rank):
    """NCCL lets ranks share a GPU if it takes them for different nodes. They talk over loopback."""
    nccl = {"NCCL_HOSTID": f"node{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    return nccl | {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}


class Group:
    def __init__(self, size, function, *arguments, environment=None):
        job = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        job |= {"LOCAL_WORLD_SIZE": str(size)}
        self.processes, self._pipes = [], []
        on_gpu = os.environ.get("CUDA_VISIBLE_DEVICES") != ""
        context = GPU_CONTEXT if on_gpu else CONTEXT
        for rank in range(size):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank), **(environment or {})}
            own |= _as_own_node(rank) if on_gpu and size > torch.cuda.device_count() else {}
            receiver, sender = context.Pipe(duplex=False)
            call = (os.environ | job | own, Path.cwd(), function, arguments, sender)
            self.processes.append(context.Process(target=_rank_main, args=call))
            self.processes[-1].start()
            sender.close()
            self._pipes.append(receiver)

    def outcomes(self, seconds=300):
        """Each rank's result or exception; None for a rank that died."""
        results, deadline = {}, time.monotonic() + seconds
        try:
            while waiting := [pipe for pipe in self._pipes if pipe not in results]:
                ready = wait(waiting, deadline - time.monotonic())
                assert ready, f"a rank hangs; the others gave {list(results.values())}"
                for pipe in ready:
                    try:
                        results[pipe] = pipe.recv()
                    except EOFError:
                        results[pipe] = None
                    if isinstance(results[pipe], RuntimeError):
                        raise results[pipe]
        finally:
            self.kill()
        return [results[pipe] for pipe in self._pipes]

    def kill(self):
        for process in self.processes:
            with suppress(psutil.NoSuchProcess):  # Megatron's own save leaves a helper behind
                for child in (
                    psutil.Process(process.pid).children(True) if process.is_alive() else ()
                ):
                    child.kill()
            process.kill()
            process.join()


def run_ranks(size, function, *arguments):
    outcomes = Group(size, function, *arguments).outcomes()
    for outcome in outcomes:
        if isinstance(outcome, Exception):
            raise outcome
    return outcomes


def _without_launcher(function, *arguments):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    return function(*arguments)


def run_alone(function, *arguments):
    """In a process of its own that no launcher has started, as a user's script is."""
    return run_ranks(1, _without_launcher, function, *arguments)[0]


def train_rank(overrides):
    from nemo_mm.training import run

    run.train_rank(load_config(overrides), owns_process=True)
    return "done"


def settings(run, data, *more):
    """Five steps of the demo's model."""
    return [
        "+conf=demo",
        "trainer.accelerator=cpu",
        "trainer.max_steps=5",
        "trainer.timeout_seconds=120",
        f"exp_manager.explicit_log_dir={run}",
        "exp_manager.create_tensorboard_logger=false",
        f"model.data.data_path={data}",
        "model.data.num_workers=0",
        "model.global_batch_size=8",
        "model.micro_batch_tokens=256",
        "model.optim.sched.warmup_steps=1",
        *more,
    ]


def train(run, data, *more, ranks=1):
    """Returns the lines of `metrics.jsonl`."""
    assert run_ranks(ranks, train_rank, settings(run, data, *more)) == ["done"] * ranks
    return read_metrics(Path(run) / "metrics.jsonl")


def curve(metrics):
    return [
        line[name] for line in metrics for name in ("loss", "grad_norm", "val_loss") if name in line
    ]


TP2 = "model.tensor_model_parallel_size=2"
SP = "model.sequence_parallel=true"
CP2 = "model.context_parallel_size=2"
SPREAD = "model.spread_tower=true"
PP2 = "model.pipeline_model_parallel_size=2"
INTERLEAVED = "model.virtual_pipeline_model_parallel_size=2"
RECOMPUTE = "model.activations_checkpoint_granularity=full"
OVERLAP = ("model.optim.overlap_grad_sync=true", "model.optim.bucket_cap_mb=0.05")
TIED = "model.share_embeddings_and_output_weights=true"
LORA = (
    "model.peft.peft_scheme=lora",
    "model.peft.lora_tuning.target_modules=[all]",
    "model.peft.lora_tuning.adapter_dim=4",
    "model.peft.lora_tuning.alpha=12",
)
EXPERTS = ("model.num_moe_experts=4", "model.moe_aux_loss_coeff=0")
EP2 = "model.expert_model_parallel_size=2"
AUDIO = tuple(
    f"model.mm_cfg.audio_encoder.{option}"
    for option in (
        "hidden_size=32",
        "num_layers=1",
        "num_attention_heads=2",
        "window_seconds=1",
        "freeze=false",
    )
)
FROZEN_LLM = "model.mm_cfg.llm.freeze=true"
FROZEN_TOWER = "model.mm_cfg.vision_encoder.freeze=true"
FROZEN_PROJECTOR = "model.mm_cfg.freeze_mm_mlp_adapter=true"


def roll_back(run, step, to):
    """A copy of a run as it would be after a stop at `step`."""
    name = f"checkpoints/step_{step:08d}"
    shutil.copytree(Path(run, name), Path(to, name))
    shutil.copy(Path(run, "metrics.jsonl"), to)
    return to
