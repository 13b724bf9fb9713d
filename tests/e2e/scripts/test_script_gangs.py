"""Scripts that span two workers, on PostgreSQL, Redis and S3."""

import signal

import psutil

from tests.e2e.commands import await_line, folder_of, log, output_of, paused, points, python, run
from tests.harness.compose import ROOT
from tests.harness.processes import until
from tests.harness.results import succeed, train

THREE = {"resources": {"devices": 3}}


def test_a_distributed_script_that_knows_nothing_of_us_runs_on_two_workers(cluster):
    client = cluster.client
    job = client.submit(ROOT / "examples/scripts/torchrun/job.yaml", overrides={"resources.devices": 3})
    job = succeed(client, job["id"])
    assert sorted(job["workers"]) == ["east", "west"]
    assert await_line(client, job["id"], "epoch 10").startswith("epoch 10 on 3 ranks")
    assert [step for step, _ in points(client, job["id"])] == list(range(1, 11))
    assert (job["metrics"]["val/accuracy"] > 0.95, list(output_of(client, job["id"]))) == (True, ["model.pt"])


def ranks(source, tmp_path, **more):
    """Three ranks, started as torchrun would, without the seconds that torch takes to import."""
    launch = """
        first=$((PET_NODE_RANK == 0 ? 0 : 3 - PET_NPROC_PER_NODE))
        for n in $(seq 0 $((PET_NPROC_PER_NODE - 1))); do RANK=$((first + n)) WORLD_SIZE=3 python a.py & done
        for each in $(jobs -p); do wait $each || exit; done
    """
    whole_lines = "sys.stdout.reconfigure(write_through=False, line_buffering=True)"  # as the ranks share a pipe
    script = python(source)["command"][-1].replace("\nout,", f'\n{whole_lines}\nrank = int(os.environ["RANK"])\nout,')
    return {"command": launch, "code": folder_of({"a.py": script}, tmp_path)} | THREE | more


SHARDS = """
    print("found", rank, sorted(os.listdir(out)), {path.read_text() for path in out.glob("shard*")})
    if attempt > 1:
        if rank == 2:
            (out / "shard-2").write_text("last")
            (out / "shard-0").unlink()
        sys.exit()
    for step in range(1, 10**6):
        time.sleep(0.01 * rank)
        job.report({"rank": rank, f"only/{rank}": step}, step=step)
        stop = job.should_stop()
        if stop or step % 10 == 0:
            time.sleep(0.05 * rank)
            (out / f"shard-{rank}").write_text(str(step))
            job.save(step)
            print("saved", rank, step)
        if stop:
            break
"""


def test_all_ranks_stop_at_one_step_and_the_checkpoint_is_the_union_of_their_folders(cluster, tmp_path):
    client = cluster.client
    job_id = client.submit(ranks(SHARDS, tmp_path))["id"]
    await_line(client, job_id, "saved", 6)
    paused(client, job_id)
    step = client.checkpoints(job_id)[-1]["step"]
    last_saves = dict(line.split()[1:] for line in log(client, job_id) if line.startswith("saved"))
    assert last_saves == dict.fromkeys("012", str(step))
    assert points(client, job_id)[-1] == (step, {"rank": 0, "only/0": step, "only/1": step, "only/2": step})

    succeed(client, client.resume(job_id)["id"])
    assert f"found 0 ['shard-0', 'shard-1', 'shard-2'] {{'{step}'}}" in log(client, job_id)
    kept = {file["sha256"] for each in client.checkpoints(job_id) for file in each["files"].values()}
    until(lambda: len(kept) <= len(cluster.objects(f"jobs/{job_id}")) <= 2 * len(kept))

    # Only now, as a download keeps its checkpoint's objects for a minute.
    *earlier, _ = client.checkpoints(job_id)
    assert [each["step"] for each in earlier][1:] == [step]
    for each in earlier:
        assert output_of(client, job_id, each["id"]) == {f"shard-{n}": b"%d" % each["step"] for n in range(3)}
    assert output_of(client, job_id) == {"shard-1": b"%d" % step, "shard-2": b"last"}


def test_one_node_fails_and_the_other_is_ended_and_the_error_is_the_first_ones(cluster, tmp_path):
    source = """
        print("pid", os.getpid())
        if rank == 0:
            sys.exit("RuntimeError: Connection closed by peer")
        time.sleep(1 if rank == 2 else 600)
        print("the true cause")
        os.killpg(0, signal.SIGABRT)
    """
    job = run(cluster.client, ranks(source, tmp_path))
    assert (job["attempt"], job["error"]["kind"]) == (1, "user_code")
    assert ("on node 1" in job["error"]["message"], job["error"]["message"][-14:]) == (True, "the true cause")
    line = """
        if [ $PET_NODE_RANK = 0 ]; then echo pid $$; touch $BEGUN; exec sleep 600; fi
        until [ -e $BEGUN ]; do sleep 0.1; done; echo "no data"; exit 2
    """
    job = run(cluster.client, {"command": line, "env": {"BEGUN": str(tmp_path / "begun")}} | THREE)
    assert job["error"]["message"] == "The command exited with status 2 on node 1. Its last lines were:\nno data"
    assert not psutil.pid_exists(int(await_line(cluster.client, job["id"], "pid").split()[1]))


def test_a_killed_worker_takes_its_script_with_it_and_the_job_goes_on_from_rank_zeros_save(cluster, tmp_path):
    source = """
        print("pid", os.getpid(), os.listdir(out))
        if rank == 0 and attempt == 1:
            (out / "model").write_text("saved")
            job.save(7)
            (out / "model").write_text("torn")
        time.sleep(600 if attempt == 1 else 0)
    """
    client = cluster.client
    job_id = client.submit(ranks(source, tmp_path))["id"]
    until(lambda: client.checkpoints(job_id))
    await_line(client, job_id, "pid", 3)
    pids = [int(line.split()[1]) for line in log(client, job_id)]
    cluster.workers[client.job(job_id)["workers"][1]].stop(signal.SIGKILL)
    until(lambda: not any(map(psutil.pid_exists, pids)), 20)
    cluster.await_workers()
    succeed(client, job_id)
    assert [line.split(" ", 2)[2] for line in log(client, job_id)[-3:]] == ["['model']"] * 3
    assert (client.attempts(job_id)[-1]["first_step"], output_of(client, job_id)) == (7, {"model": b"saved"})


def test_two_workers_that_write_one_file_differently_lose_neither_and_small_files_share_an_object(cluster):
    line = """
        cd $PACELINE_OUTPUT; echo node $NODE_RANK >> state; echo same > config
        if [ $PACELINE_ATTEMPT = 1 ]; then for n in $(seq 40); do echo $n > $n.txt; done; echo ready; sleep 600; fi
    """
    client = cluster.client
    job_id = client.submit({"command": line} | THREE)["id"]
    await_line(client, job_id, "ready", 2)
    succeed(client, client.resume(paused(client, job_id)["id"])["id"])
    expected = {"state": b"node 0\n" * 2, "node-1/state": b"node 1\n" * 2, "config": b"same\n"}
    assert output_of(client, job_id) == expected | {f"{n}.txt": b"%d\n" % n for n in range(1, 41)}
    assert len(cluster.objects(f"jobs/{job_id}")) < 10


def test_a_secret_reaches_a_worker_that_shares_only_the_database_and_the_store(cluster):
    cluster.client.set_secret("TOKEN", "abcdef")
    job = train(cluster.client, {"command": "echo ${#TOKEN} $TOKEN", "secrets": "TOKEN"})
    assert log(cluster.client, job["id"]) == ["6 ***"]


def test_a_script_that_is_stopped_amid_its_writes_before_its_first_save_starts_afresh(cluster, tmp_path):
    source = """
        print("found", os.listdir(out) if attempt > 1 else "")
        for step in range(10**6 if attempt == 1 else 0):
            with open(out / f"model-{rank}", "a") as file:  # to empty it would wait for a busy disk
                file.write(str(step))
            print("wrote") if step == 0 else time.sleep(0.01)
    """
    client = cluster.client
    job_id = client.submit(ranks(source, tmp_path))["id"]
    await_line(client, job_id, "wrote", 3)
    succeed(client, client.resume(paused(client, job_id)["id"])["id"])
    assert log(client, job_id)[-3:] == ["found []"] * 3


def test_a_script_that_first_polls_after_the_request_to_stop_is_told_so(cluster, tmp_path):
    source = """
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        print("ready")
        signal.sigwait([signal.SIGTERM])
        (out / f"told-{rank}").write_text(str(job.should_stop()))
        job.save(1)
    """
    client = cluster.client
    job_id = client.submit(ranks(source, tmp_path))["id"]
    await_line(client, job_id, "ready", 3)
    paused(client, job_id)
    assert output_of(client, job_id) == {f"told-{n}": b"True" for n in range(3)}
