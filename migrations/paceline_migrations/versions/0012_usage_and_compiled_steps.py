"""Device time, in a table that outlasts the jobs and is filled from their attempts. Also jobs' compiled steps."""

import sqlalchemy as sa
from alembic import op

revision = "0012"
down_revision = "0011"

_INTO = "INSERT INTO stints (job_id, worker_id, owner, project, device, devices, began_at, ended_at)"
# A lost attempt was ended when the loss was noticed, which is days later if the service itself was down.
_LAST_SIGN = """(
    SELECT max(time) FROM (
        SELECT coalesce(a.started_at, a.placed_at) AS time
        UNION ALL SELECT max(time) FROM log_lines WHERE job_id = a.job_id AND attempt = a.number
        UNION ALL SELECT max(created_at) FROM checkpoints WHERE job_id = a.job_id AND attempt = a.number
    ) AS signs
)"""
_ENDED = f"""{_INTO}
SELECT j.id, '', j.owner, j.project, coalesce(j.platform, ''), a.ranks, a.placed_at,
    CASE WHEN a.outcome = 'vanished' THEN {_LAST_SIGN} ELSE a.ended_at END
FROM attempts AS a JOIN jobs AS j ON j.id = a.job_id
WHERE a.ended_at IS NOT NULL AND a.outcome != 'unclaimed'
"""
_LIVE = f"""{_INTO}
SELECT j.id, s.worker_id, j.owner, j.project, coalesce(j.platform, ''), json_array_length(s.devices), s.placed_at, NULL
FROM shares AS s JOIN jobs AS j ON j.id = s.job_id
WHERE s.claim IS NOT NULL
"""


def upgrade() -> None:
    stints = op.create_table(
        "stints",
        sa.Column("number", sa.BigInteger().with_variant(sa.Integer(), "sqlite"), nullable=False),
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("worker_id", sa.Text(), nullable=False),
        sa.Column("owner", sa.Text(), nullable=False),
        sa.Column("project", sa.Text()),
        sa.Column("device", sa.Text(), nullable=False),
        sa.Column("devices", sa.BigInteger(), nullable=False),
        sa.Column("began_at", sa.Double(), nullable=False),
        sa.Column("ended_at", sa.Double()),
        sa.PrimaryKeyConstraint("number", name="pk_stints"),
    )
    op.execute(_ENDED)
    op.execute(_LIVE)
    if platforms := op.get_bind().scalars(sa.select(stints.c.device).distinct()).all():
        devices = {platform: _device(platform) for platform in platforms}
        op.execute(stints.update().values(device=sa.case(devices, value=stints.c.device)))
    op.create_index("ix_stints_ended_at_job_id", "stints", ["ended_at", "job_id"])
    op.create_table(
        "compiled_steps",
        sa.Column("job_id", sa.Text(), nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("maker", sa.Text(), nullable=False),
        sa.Column("platform", sa.Text(), nullable=False),
        sa.Column("file", sa.JSON(none_as_null=True), nullable=False),
        sa.PrimaryKeyConstraint("job_id", "name", "maker", name="pk_compiled_steps"),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name="fk_compiled_steps_job_id", ondelete="CASCADE"),
    )


def _device(platform: str) -> str:
    """A CPU's model ends in its instruction set, such as "(AVX2)"."""
    model = platform.partition(" with torch ")[0]
    return "cpu" if not model or model.endswith(")") else model
