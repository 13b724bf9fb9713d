"""What a job produced, in a form that can be compared."""


def result_of(client, job_id):
    """The hashes of the final and the best weights, and each epoch's metrics."""
    checkpoints = client.checkpoints(job_id)
    (best,) = (each for each in checkpoints if each["best"])
    return {
        "final": (checkpoints[-1]["step"], checkpoints[-1]["files"]["model.safetensors"]["sha256"]),
        "best": (best["step"], best["files"]["model.safetensors"]["sha256"]),
        "metrics": [(each["epoch"], each["step"], each["values"]) for each in client.metrics(job_id)],
    }


def largest_difference(weights, others):
    assert weights.keys() == others.keys()
    return max(float(abs(weights[key] - others[key]).max()) for key in weights)


def succeed(client, job_id, seconds=120):
    job = client.wait(job_id, seconds)
    assert job["state"] == "succeeded", (job["state"], [event["message"] for event in client.events(job_id)])
    return job


def train(client, spec, seconds=120):
    return succeed(client, client.submit(spec)["id"], seconds)
