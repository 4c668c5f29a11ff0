"""`abreast check --cpu`, for scripts that were written for GPUs."""

import pytest
from checks import check
from jobs import launch, line_of

FOR_GPUS = """
    assert torch.cuda.is_available() and torch.cuda.device_count() == 2
    rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
    model = nn.SyncBatchNorm.convert_sync_batchnorm(network(nn.BatchNorm1d(6))).cuda(rank).to(rank)
    model = nn.parallel.DistributedDataParallel(model, device_ids=[rank])
    optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cuda")
    began, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    began.record()
    for x, y in DataLoader(table(), 8, pin_memory=True):  # loader
        with torch.autocast("cuda"), torch.cuda.device(rank):
            loss = F.cross_entropy(model(x.cuda(non_blocking=True)), y.to(f"cuda:{rank}"))
        scaler.scale(loss + torch.zeros((), device="cuda")).backward()
        scaler.step(optimizer)
    ended.record()
    torch.cuda.synchronize()
    dist.barrier(device_ids=[rank])
    print(began.elapsed_time(ended), torch.cuda.max_memory_allocated())
"""


def test_a_script_for_gpus_runs_on_the_cpu():
    report, _ = check(FOR_GPUS, "--cpu", status=1)
    assert (report["found"], report["ending"]) == ([("same-data", "error", line_of("# loader"))], "finished")
    assert any("SyncBatchNorm" in words for words in report["stand_ins"])


@pytest.mark.parametrize(("flags", "words"), [([], "add --cpu"), (["--cpu"], "--cpu cannot stand in")])
def test_what_needs_a_gpu_is_said(flags, words):
    assert words in check("torch.cuda.get_rng_state()", *flags, status=2)[0]["obstacle"]


THROUGH_THE_ACCELERATOR = """
    if not torch.accelerator.is_available() or torch.accelerator.device_count() < 2:
        raise SystemExit("This needs two GPUs.")
    rank, kind = int(os.environ["LOCAL_RANK"]), torch.accelerator.current_accelerator()
    torch.accelerator.set_device_index(rank)
    device = torch.device(f"{kind}:{rank}")
    dist.init_process_group(dist.get_default_backend_for_device(kind), device_id=device)
    model = network().cuda(kind)
    if kind.type == "cuda":
        model = nn.parallel.DistributedDataParallel(model, device_ids=[torch.accelerator.current_device_index()])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for x, y in sharded(table(), pin_memory=True):
        step(model, optimizer, x.to(kind, non_blocking=True), y.to(device))
    torch.accelerator.synchronize()
    print(flat(model.parameters()))
"""


@pytest.mark.slow
def test_a_script_that_asks_torch_accelerator_takes_its_branch_for_gpus_under_check_and_run():
    report, _ = check(THROUGH_THE_ACCELERATOR, "--cpu")
    assert (report["found"], report["ending"]) == ([], "finished")
    assert "This needs two GPUs" in launch("-n", 2, "train.py", status=1).err
    job = launch("-n", 2, "--cpu", "train.py")
    first, second = (line.partition("] ")[2] for line in job.out.splitlines())
    assert first == second
    assert job.err.count("Gloo stood in for NCCL") == 1
