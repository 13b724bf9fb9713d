"""A workload that is no training: it counts the words of a dataset's files, and resumes at the next file."""

import json
from collections import Counter

from paceline.formats.checkpoint import list_files
from paceline.spec import WorkloadSpec
from paceline_worker.messages import CheckpointReport, Ended, MetricsReport, ProgressReport, Started
from paceline_worker.processes import ForkedRanks


class WordCountSpec(WorkloadSpec):
    runner = "word_count:WordCount"

    count_words: str

    @property
    def kind(self):
        return "word_count"

    def uploads(self):
        return {"count_words": self.count_words}


class WordCount(ForkedRanks):
    function = "word_count:count"


def count(rank):
    launch, send = rank.launch, rank.channel.send
    if rank.number:
        return Ended(outcome="finished")
    files = [path for _, path in sorted(launch.datasets["count_words"].files.items())]
    state = json.loads((launch.resume / "counts/state.json").read_text()) if launch.resume else {"done": 0, "words": {}}
    words = Counter(state["words"])
    send(Started(progress=ProgressReport(step=state["done"], total_steps=len(files))))
    for step, path in enumerate(files[state["done"] :], start=state["done"] + 1):
        if rank.channel.stop_requested:
            return Ended(outcome="stopped")
        words.update(path.read_text().split())
        folder = launch.checkpoints / str(step)
        (folder / "counts").mkdir(parents=True)
        (folder / "counts/state.json").write_text(json.dumps({"done": step, "words": words}))
        values = {"words": words.total()}
        send(MetricsReport(step=step, values=values))
        send(ProgressReport(step=step, total_steps=len(files)))
        send(CheckpointReport(folder=folder, files=list_files(folder), step=step, metrics=values))
    return Ended(outcome="finished")
