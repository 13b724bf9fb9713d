"""One peer's loader, feeding a plain loop with Paceline's network for one epoch. It is timed from its first batch."""

import io
import os
import time

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from benchmarks.speed.race.peers.contest import OPTIONS, mlp, report

URL, BATCH, SIDE, WORKERS = OPTIONS.url, OPTIONS.batch_size, OPTIONS.side, OPTIONS.workers
KEY, SECRET, ENDPOINT = (os.environ[f"AWS_{each}"] for each in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "ENDPOINT_URL"))
FSSPEC = {"key": KEY, "secret": SECRET, "endpoint_url": ENDPOINT}
BOTO = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET, "endpoint_url": ENDPOINT}
SHUFFLED = 10_000 if SIDE is None else 1000
"""The rows in a buffer. Paceline shuffles far more at once."""

if OPTIONS.peer == "litdata":  # here, so that its spawned workers do it too
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # it has no setting for S3 without TLS


def pixels(content):
    return np.asarray(Image.open(io.BytesIO(content)).resize((SIDE, SIDE), Image.Resampling.BILINEAR))


def of_images(contents, labels):
    return torch.from_numpy(np.stack(list(map(pixels, contents)))), torch.tensor(list(map(int, labels)))


def of_rows(rows):
    """Torch's own collating takes several times as long."""
    if SIDE:
        return of_images([row["image"]["bytes"] for row in rows], [row["label"] for row in rows])
    values = torch.from_numpy(np.array([list(row.values()) for row in rows], np.float32))
    return values[:, :-1], values[:, -1].long()


def of_columns(columns):
    if SIDE:
        images, labels = (columns[each] for each in (("jpg", "cls") if "jpg" in columns else ("image", "label")))
        return of_images([each["bytes"] for each in images], labels)
    values = torch.from_numpy(np.column_stack([each.to_numpy() for each in columns.columns]).astype(np.float32))
    return values[:, :-1], values[:, -1].long()


def litdata():
    import litdata
    from litdata.streaming.item_loader import ParquetLoader

    litdata.index_parquet_dataset(URL, storage_options=FSSPEC)
    loader = ParquetLoader(low_memory=OPTIONS.low_memory)
    rows = litdata.StreamingDataset(URL, "litdata", loader, shuffle=True, storage_options=BOTO, max_cache_size="50GB")
    spawned = {"multiprocessing_context": "spawn", "persistent_workers": True} if WORKERS else {}  # as it demands
    return litdata.StreamingDataLoader(rows, batch_size=BATCH, num_workers=WORKERS, collate_fn=of_rows, **spawned)


def webdataset():
    import webdataset

    urls = [f"pipe:curl -sf '{url}'" for url in OPTIONS.signed]
    rows = webdataset.WebDataset(urls, shardshuffle=len(urls)).shuffle(SHUFFLED).to_tuple("jpg", "cls")
    batches = rows.batched(BATCH, collation_fn=lambda samples: of_images(*zip(*samples, strict=True)))
    return DataLoader(batches, batch_size=None, num_workers=WORKERS)


def datasets():
    import datasets
    import fsspec
    import s3fs

    class S3(s3fs.S3FileSystem):
        def __init__(self, block_size=None, **options):  # for a tar it passes this, which s3fs refuses
            super().__init__(**options)

    fsspec.register_implementation("s3", S3, clobber=True)
    kind, files = ("webdataset", f"{URL}/*.tar") if URL.endswith("tars") else ("parquet", f"{URL}/*.parquet")
    rows = datasets.load_dataset(kind, data_files=files, split="train", streaming=True, storage_options=FSSPEC)
    rows = (rows.decode(False) if SIDE else rows.with_format("arrow")).shuffle(seed=0, buffer_size=SHUFFLED)

    class Batches(torch.utils.data.IterableDataset):
        def __iter__(self):
            return map(of_columns, rows.batch(BATCH) if SIDE else rows.iter(BATCH))

    return DataLoader(Batches(), batch_size=None, num_workers=WORKERS)


if __name__ == "__main__":
    model = mlp(OPTIONS.inputs, OPTIONS.hidden)  # first, as the loader would work ahead while this imports for seconds
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.001, fused=True)
    began, rows = None, 0
    for inputs, targets in globals()[OPTIONS.peer]():
        began = began or time.perf_counter()
        optimizer.zero_grad()
        cross_entropy(model((inputs.float() - 128) / 64 if SIDE else inputs), targets).backward()
        optimizer.step()
        rows += len(targets)
        if (seconds := time.perf_counter() - began) > OPTIONS.seconds:
            break
    report(rate=rows / seconds, parameters=sum(each.numel() for each in model.parameters()))
