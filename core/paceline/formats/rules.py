"""The versions of the rules by which data is read and prepared. A job and its model keep those that they began with."""

RULES = 5
"""Today's. Release 0.1.0 had version 1, 0.2.0 had version 2, and 0.3.0 had version 3."""


class Since:
    """The version that brought each change. Every branch on a job's rules compares them with one of these."""

    SPACED_TABLES = 2  # spaces may separate cells
    RECURRING_ROWS = 2  # a first line whose cells recur below it is no header
    NOTATIONS = 2  # cells may hold lists, durations, and numbers with units
    LITERAL_CODES = 2  # 007, 1.10 and NA stay as written in categories and classes
    CONSTANT_COLUMNS = 2
    DEEP_IMAGES = 2  # images of over 8 bits get a window
    IMAGE_METADATA = 2  # a metadata.csv gives targets, and folders that are no classes are refused

    STRICT_TABLES = 3  # units, centuries, prose and stray quotes are heeded, and how training read a column
    FAINT_IMAGES = 3  # dark colours are stretched, and a transparent ground never hides the shape
    HELD_OUT_THRESHOLDS = 3  # a row is scored with the threshold of the other rows
    CHAT_FORMATS = 3  # ShareGPT, Alpaca, tools and reasoning; answers are found by markers
    LONG_TEXTS = 3  # files of prose, windows over long texts, and a `max_tokens` that grows
    EXPERTS = 3  # a router has a loss, and adapters heed stacked experts and Mamba layers
    EXACT_POSITIONS = 3  # a deterministic backward pass through resized position embeddings, on a CPU too

    SHARDS = 4  # one tar may be a WebDataset, and Parquet may hold images

    PACKING = 5  # plain text is packed, and a language model's loss is computed in pieces
    ALIGNED_WEIGHTS = 5  # weights that are mapped from a file at odd addresses are copied
